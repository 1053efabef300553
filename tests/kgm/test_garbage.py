"""Weights are not signed, so no value in them may take the code outside its buffers.

Each buffer of weights, and of the workspace, lies against a no-access page, and the weights are read-only.
"""

import contextlib

import numpy as np
import pytest

from kernelgen_client import ArgumentError
from kernelgen_client.onnx import InferenceSession
from support import guard
from support.graphs import MICROSOFT, Net, floats, guarded, thorough
from support.machines import DISTINCT, HOST
from support.random_graphs import random_graph

WORDS = [-1, -2, -(2**63), 2**63 - 1, 2**31, 1 << 20, 0x7F800000_7F800000, 0x0202020202020202, 1000, 1, 0]


def garbage(size, seed):
    """Each telling 64-bit word in turn, and then noise."""
    rng, count = np.random.default_rng(seed), size // 8 + 1
    words = (
        np.full(count, WORDS[seed]) if seed < len(WORDS) else rng.integers(-(2**63), 2**63, count) >> rng.integers(64)
    )
    return words.view(np.uint8)[:size]


def survives(model, all_feeds, **options):
    """Gives the number of calls whose results or errors showed that the garbage was read."""
    noticed = 0
    for at_end in (True, False):
        with guarded(at_end) as client:
            session = InferenceSession(model, client=client, **options)
            sound = [[x.tobytes() for x in session.run(None, feeds)] for feeds in all_feeds]
            (program,) = session.variants.programs.values()
            for seed in range(len(WORDS) + 5):
                for array in program.model["rooms"].values():
                    guard.refill(array, garbage(array.size, seed))
                for feeds, before in zip(all_feeds, sound, strict=True):
                    noticed += 1
                    with contextlib.suppress(ArgumentError):
                        noticed -= [x.tobytes() for x in session.run(None, feeds)] == before
    return noticed


def integers(low, high, *shape, dtype=np.int64):
    return np.random.default_rng(shape).integers(low, high, shape).astype(dtype)


def gathers(net, x):
    picked = net.GatherElements(x, integers(0, 5, 3, 70), axis=0)
    return net.Gather(x, integers(0, 70, 80), axis=1), picked, net.GatherND(x, integers(0, 5, 40, 2))


def scatters(net, x):
    return [net.ScatterElements(x, integers(0, 5, 5, 70), x, axis=0, reduction="add")]


def counts(net, x):
    """Their sizes are computed at load, and read from the weights in each call."""
    kept = net.Compress(x, floats(70) > 0, axis=1)
    return kept, net.Gather(x, net.Squeeze(net.NonZero(floats(70) > 1), [0]), axis=1), net.NonZero(floats(9, 9) > 1)


def distinct(net, x):
    values, first, inverse, _ = net.Unique(integers(0, 5, 70), outputs=4, sorted=0)
    return net.Gather(x, values), net.Gather(x, first, axis=1), inverse


def boxes(net, x):
    corners = np.abs(floats(1, 70, 4))
    fixed = net.NonMaxSuppression(corners, floats(1, 1, 70), [9], 0.5, 0.0)
    return fixed, net.NonMaxSuppression(corners, net.Unsqueeze(x, [0]), [9], 0.5, 0.0)


def ranks(net, x):
    return [net.Gather(x, net.TopK(floats(70), [9], outputs=2)[1], axis=1)]


def sizes(net, x):
    """A size and a condition that a call's own number picks from a table."""
    place = net.ArgMax(net.Reshape(net.Slice(x, [0, 0], [1, 3]), [-1]))
    length = net.Gather(integers(1, 9, 70), place)
    return net.Slice(x, [0], length, [1]), net.TopK(x, length, outputs=2)[0]


def resampled(net, x):
    image = net.Reshape(x, [1, 1, 5, 70])
    regions = net.RoiAlign(image, np.abs(floats(70, 4)), np.zeros(70, np.int64), sampling_ratio=2)
    grid = net.GridSample(image, floats(1, 9, 9, 2), padding_mode="reflection")
    return net.Resize(image, None, None, [1, 1, 80, 99], mode="cubic"), grid, regions


def masked_attention(net, x):
    heads = net.Reshape(x, [1, 1, 70, 5])
    scores = net.Where(floats(70, 70) > 0, net.MatMul(heads, net.Transpose(heads, perm=[0, 1, 3, 2])), -1e9)
    return [net.MatMul(net.Softmax(scores), heads)]


def quantised(net, x):
    """The headers of packed weights hold sums and zero points, and a convolution's a choice of algorithm."""
    codes, _, zero = net.DynamicQuantizeLinear(x, outputs=3)
    product = net.MatMulInteger(codes, integers(-99, 99, 70, 20, dtype="i1"), zero, integers(-9, 9, 20, dtype="i1"))
    image, weights = net.Reshape(codes, [1, 10, 5, 7]), integers(-99, 99, 20, 10, 3, 3, dtype="i1")
    nibbles, scales = integers(0, 256, 20, 3, 16, dtype="u1"), floats(60)
    small = net.MatMulNBits(x, nibbles, scales, K=70, N=20, bits=4, block_size=32, domain=MICROSOFT)
    return product, net.ConvInteger(image, weights, zero, pads=[1] * 4), small


def recurrent(net, x):
    steps, lengths = net.Reshape(x, [5, 70, 1]), integers(1, 6, 70, dtype="i4")
    forward = net.GRU(
        steps, floats(2, 12, 1), floats(2, 12, 4), None, lengths, hidden_size=4, direction="bidirectional"
    )
    return forward, net.ReverseSequence(x, lengths.astype(np.int64), batch_axis=1, time_axis=0)


CASES = [gathers, counts, sizes, *map(thorough, (scatters, distinct, boxes, ranks, resampled, masked_attention))]
CASES += map(thorough, (quantised, recurrent))


@pytest.mark.parametrize("target", [HOST[0], *(thorough(name) for name in DISTINCT[1:] if name in HOST)])
@pytest.mark.parametrize("case", CASES)
def test_values_that_decide_addresses_are_clamped_or_checked(case, target):
    net = Net()
    assert survives(net.model(*case(net, net.input("x", [5, 70]))), [{"x": floats(5, 70)}], target=target)


@pytest.mark.thorough
@pytest.mark.parametrize("how", ["s8", "u4", "nf4"])
def test_compressed_and_tied_weights(how):
    net = Net()
    table = net.constant(floats(70, 64))
    model = net.model(net.MatMul(net.Gather(table, net.input("ids", ["n"], np.int64)), net.Transpose(table)))
    assert survives(model, [{"ids": integers(0, 70, n)} for n in (1, 40)], weights=how)


@pytest.mark.thorough
def test_random_graphs():
    graphs = (random_graph(seed) for seed in range(7000, 7040))
    assert sum(bool(survives(model, all_feeds[:2])) for model, all_feeds, _ in graphs) > 5
