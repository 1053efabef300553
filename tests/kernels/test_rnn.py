import random

import numpy as np
import pytest

from kernelgen.config import parse
from kernelgen.reference import example
from support import needs
from support.kernels import build, check, load, recipe, schedules
from support.machines import BEST, DISTINCT, EVERY

CELLS = ["vanilla", "lstm", "gru"]
CONSTANTS = ["weights_ih", "weights_hh", "bias_ih", "bias_hh"]


def rnn(cell, steps, batch, width, hidden, **fields):
    return {"op": "rnn", "cell": cell, "steps": steps, "batch": batch, "input": width, "hidden": hidden, **fields}


@pytest.mark.covering
@pytest.mark.parametrize("on", [*DISTINCT, *(name for name in ("avx",) if name in EVERY)])
@pytest.mark.parametrize("cell", CELLS)
def test_random_layers_under_any_schedule(cell, on):
    draw = random.Random(f"{cell} {on}")
    sizes = [draw.choice(values) for values in ([2, 5, 31], [1, 3, 7, 17], [1, 13, 40], [3, 16, 37, 100])]
    config = rnn(cell, *sizes, reverse=draw.random() < 0.5)
    check(config, on, schedule=draw.choice(schedules(config, on)))


@pytest.mark.covering
@pytest.mark.parametrize("reverse", [False, True])
@pytest.mark.parametrize("cell", CELLS)
def test_one_kernel_serves_every_length_and_batch(cell, reverse):
    """Lengths on both sides of a chunk of steps, with fenced scratch."""
    config = rnn(cell, None, None, 5, 21, reverse=reverse)
    for steps, batch in [(0, 2), (3, 0), (1, 1), (193, 1), (16, 12), (33, 13), (2, 200), (3, 800)]:
        check(config, f"{BEST}:driver", steps=steps, batch=batch)


@pytest.mark.parametrize(
    "sizes", [(0, 2, 3, 4), (2, 0, 3, 4), (2, 3, 0, 4), (2, 3, 4, 0), (50, 9, 8, 160), (2, 391, 3, 4)]
)
def test_fixed_sizes_that_are_zero_or_span_uneven_chunks(sizes):
    check(rnn("lstm", *sizes, reverse=True))


@pytest.mark.parametrize("cell", CELLS)
def test_streaming_in_place_follows_the_whole_sequence(cell):
    whole = rnn(cell, 9, 2, 11, 150)
    arguments = example(parse(whole))
    expected = check(whole, arguments=arguments)
    states = {name: arguments[name].copy() for name in ("h0", "c0") if name in arguments}
    in_place = states | {f"{name[0]}_n": array for name, array in states.items()}
    step = load(whole | {"steps": 1}).bind(**{name: arguments[name] for name in CONSTANTS}, **in_place)
    dst = np.concatenate([step(x[None])[0] for x in arguments["src"]])
    np.testing.assert_allclose(dst, expected["dst"], atol=1e-5)
    for name, array in states.items():
        np.testing.assert_allclose(array, expected[f"{name[0]}_n"], atol=1e-5)


@pytest.mark.parametrize(
    ("kind", "options", "fields"),
    [
        ("LSTM", {}, {"cell": "lstm"}),
        ("GRU", {}, {"cell": "gru"}),
        ("RNN", {}, {"cell": "vanilla"}),
        ("RNN", {"nonlinearity": "relu"}, {"cell": "vanilla", "activation": "relu"}),
    ],
)
def test_pytorch_state_dicts_give_pytorch_outputs(kind, options, fields):
    torch = needs.module("torch")
    torch.manual_seed(0)
    module = getattr(torch.nn, kind)(19, 45, bidirectional=True, **options)
    src, states = torch.randn(12, 3, 19), [torch.randn(2, 3, 45) for _ in range(2 if kind == "LSTM" else 1)]
    with torch.no_grad():
        dst, final = module(src, tuple(states) if kind == "LSTM" else states[0])
    for direction, suffix in enumerate(["_l0", "_l0_reverse"]):
        constants = {name: module.state_dict()[name.replace("weights", "weight") + suffix] for name in CONSTANTS}
        layer = load(rnn("", 12, 3, 19, 45, reverse=bool(direction)) | fields).bind(**constants)
        outputs = layer(src, **{name: state[direction] for name, state in zip(["h0", "c0"], states, strict=False)})
        expected = [dst.chunk(2, -1)[direction], *(x[direction] for x in (final if kind == "LSTM" else [final]))]
        for actual, wanted in zip(outputs, expected, strict=True):
            np.testing.assert_allclose(actual, wanted.numpy(), rtol=3e-5, atol=3e-5)


@pytest.mark.parametrize("batch", [1, 9])
def test_sums_longer_than_a_block_of_k(batch):
    check(rnn("vanilla", 2, batch, 2500, 1100), f"{BEST}:driver")


def test_code_does_not_grow_with_the_layer():
    assert len(build(recipe(rnn("lstm", 1000, 130, 3000, 4001))).image) < 16384
