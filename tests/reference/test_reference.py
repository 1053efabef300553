"""The reference judges every kernel, so it is itself held to PyTorch and to results worked out on paper."""

from random import Random

import numpy as np
import pytest

from kernelgen.config import parse
from kernelgen.reference import evaluate, example, mismatch
from support import needs
from support.configs import FAMILIES, conv2d, runtime_sizes


@pytest.fixture(scope="module")
def torch():
    return needs.module("torch")


def tensors(torch, arguments):
    return {name: torch.from_numpy(value) for name, value in arguments.items()}


def test_quantised_product_worked_on_paper():
    config = parse({
        "op": "matmul", "m": 1, "n": 3, "k": 2, "bias": "f32",
        "src": {"dtype": "u8", "zero_point": "tensor"},
        "weights": {"dtype": "s4", "scale": "channel"},
        "dst": {"dtype": "s8", "scale": "tensor", "zero_point": "tensor"},
    })  # fmt: skip
    arguments = {
        "src": np.array([[12, 7]], np.uint8),
        "src_zero_point": 10,  # leaves 2 and -3
        "weights": np.array([[0xF1, 0x07], [0x82, 0x00]], np.uint8),  # 1 -1 7, and 2 -8 0
        "weights_scale": np.array([1, 0.5, 100], np.float32),
        "bias": np.array([9, 0, 0], np.float32),  # gives 5, 11 and 1400
        "dst_scale": 2,
        "dst_zero_point": -2,
    }
    assert evaluate(config, arguments)["dst"].tolist() == [[0, 4, 127]]


def test_padded_rows_may_lie_outside_the_array():
    config = parse({"op": "brgemm", "m": 2, "n": 1, "k": 1, "addressing": "offset", "virtual_padding": True})
    arguments = {"src": np.float32([3]), "src_offsets": [-1, 0], "pad_top": [1, 0], "pad_bottom": [0, 1]}
    arguments |= {"weights": np.float32([10, 100]), "weights_offsets": [1, 0]}
    assert evaluate(config, arguments)["dst"].tolist() == [[30], [300]]


@pytest.mark.parametrize("family", [*FAMILIES.values(), conv2d])
def test_arithmetic_in_f32_is_within_the_bounds(family):
    for seed in range(20):
        r = Random(seed)
        config = family(r)
        parsed = parse(config)
        arguments = example(parsed, seed, **runtime_sizes(r, config))
        assert mismatch(parsed, arguments, evaluate(parsed, arguments, np.float32)) is None, config


@pytest.mark.parametrize(
    ("config", "spoil"),
    [
        ({"op": "matmul", "m": 5, "n": 7, "k": 64}, lambda x: x + 1e-4),
        ({"op": "matmul", "m": 5, "n": 7, "k": 64, "post_ops": ["gelu"]}, lambda x: np.nan),
        ({"op": "brgemm", "m": 5, "n": 7, "k": 999, "src": "u8", "weights": "u8", "dst": "s32"}, lambda x: x + 1),
        ({"op": "conv2d", "shape": [1, 3, 5, 5], "out_channels": 3, "kernel": 3, "layout": "nChw4c"}, lambda x: 1e-30),
        ({"op": "conv2d", "shape": [1, 3, 5, 5], "out_channels": 3, "kernel": 3, "layout": "nChw4c"}, lambda x: -0.0),
        ({"op": "shuffle", "shape": [1, 6], "groups": 2, "layout": "nChw8c"}, lambda x: -0.0),
        ({"op": "rnn_postgemm", "batch": 2, "hidden": 3, "copy": True}, lambda x: x * (1 + 2e-5)),
        ({"op": "rnn", "cell": "lstm", "steps": 2, "batch": 2, "input": 3, "hidden": 4}, lambda x: x + 2e-4),
    ],
)
def test_one_slightly_wrong_element_is_found(config, spoil):
    config = parse(config)
    arguments = example(config)
    outputs = evaluate(config, arguments)
    assert mismatch(config, arguments, outputs) is None
    name, last = outputs.popitem()
    last.flat[-1] = spoil(last.flat[-1])
    assert mismatch(config, arguments, outputs | {name: last}).startswith(f"{name}: 1 of {last.size} wrong")


def test_example_refuses_a_size_that_is_not_left_to_the_call():
    with pytest.raises(ValueError, match=r"n is not a runtime size.*: m"):
        example(parse({"op": "matmul", "m": None, "n": 2, "k": 2}), n=3)


def test_activations_match_pytorch(torch):
    f = torch.nn.functional
    peers = [
        ({"op": "relu", "alpha": 0.25}, lambda x: f.leaky_relu(x, 0.25)),
        ({"op": "soft_relu", "alpha": 2}, lambda x: f.softplus(x, 2)),
        ("gelu_tanh", lambda x: f.gelu(x, approximate="tanh")),
        *((name, getattr(f, name)) for name in ("elu", "gelu", "silu", "mish", "hardsigmoid", "hardswish", "sigmoid")),
    ]
    src = np.linspace(-9, 9, 181, dtype=np.float32)[None]
    for activation, peer in peers:
        config = parse({"op": "rnn_postgemm", "batch": 1, "hidden": None, "bias": None, "activation": activation})
        assert mismatch(config, {"src": src}, {"dst": peer(torch.from_numpy(src).double()).float().numpy()}) is None


def test_convolution_and_shuffle_match_pytorch(torch):
    window = {"stride": [2, 1], "dilation": [1, 2], "padding": [1, 2], "groups": 2}
    config = parse({"op": "conv2d", "shape": [2, 6, 9, 8], "out_channels": 4, "kernel": [3, 2], "bias": "f32"} | window)
    arguments = example(config)
    expected = torch.nn.functional.conv2d(*tensors(torch, arguments).values(), **window)
    assert mismatch(config, arguments, {"dst": expected.numpy()}) is None

    config = parse({"op": "shuffle", "shape": [2, 6, 9, 8], "groups": 2})
    expected = torch.nn.functional.channel_shuffle(torch.from_numpy(arguments["src"]), 2)
    assert mismatch(config, arguments, {"dst": expected.numpy()}) is None


@pytest.mark.parametrize(("src", "weights"), [("bf16", "bf16"), ("f16", "f8_e4m3"), ("f32", "s8")])
def test_convolutions_of_other_floats_match_pytorch(torch, src, weights):
    window = {"stride": [1, 2], "padding": [2, 1]}
    config = parse({
        "op": "conv2d", "shape": [None, 5, None, None], "out_channels": 4, "kernel": 3, "algorithm": "direct", **window,
        "src": src, "weights": {"dtype": weights, "scale": "channel"}, "dst": "f16", "layout": "nhwc",
    })  # fmt: skip
    arguments = example(config, n=2, h=6, w=9)
    x, w, scale = tensors(torch, {name: value.astype(np.float32) for name, value in arguments.items()}).values()
    expected = torch.nn.functional.conv2d(x.permute(0, 3, 1, 2), w * scale[:, None, None, None], **window)
    assert mismatch(config, arguments, {"dst": expected.permute(0, 2, 3, 1).half().numpy()}) is None


INT8_CONV = {
    "op": "conv2d", "shape": [1, 4, None, 5], "out_channels": 6, "kernel": [3, 2], "groups": 2, "stride": [2, 1],
    "padding": 1, "src": {"dtype": "u8", "zero_point": "tensor"}, "weights": {"dtype": "s8", "zero_point": "channel"},
}  # fmt: skip


def integer_sums(arguments):
    """INT8_CONV's sums, a product at a time. The padding stands for zero, so it adds nothing."""
    src, weights = arguments["src"][0].tolist(), arguments["weights"].tolist()
    sums = np.zeros((1, 6, (len(src[0]) + 1) // 2, 6), np.int32)
    for _, out, y, x, channel, i, j in np.ndindex(*sums.shape, 2, 3, 2):
        row, column = 2 * y + i - 1, x + j - 1
        if 0 <= row < len(src[0]) and 0 <= column < 5:
            pixel = src[out // 3 * 2 + channel][row][column] - int(arguments["src_zero_point"])
            sums[0, out, y, x] += pixel * (weights[out][channel][i][j] - int(arguments["weights_zero_point"][out]))
    return sums


def test_an_integer_convolution_is_exact():
    config = parse(INT8_CONV | {"dst": "s32"})
    arguments = example(config, h=7)
    sums = integer_sums(arguments)
    assert mismatch(config, arguments, {"dst": sums}) is None
    sums[0, 0, 0, 0] += 1
    assert mismatch(config, arguments, {"dst": sums}).startswith("dst: 1 of")


@pytest.mark.parametrize("seed", range(5))
def test_a_kernel_may_combine_the_scales_and_multiply_by_a_reciprocal(seed):
    scaled = {name: INT8_CONV[name] | {"scale": kind} for name, kind in (("src", "tensor"), ("weights", "channel"))}
    config = parse(INT8_CONV | scaled | {"dst": {"scale": "tensor"}, "bias": "f32"})
    given = example(config, seed, h=7)
    scale, bias = (x[:, None, None] for x in (given["src_scale"] * given["weights_scale"], given["bias"]))
    dst = (integer_sums(given).astype(np.float32) * scale + bias) * (np.float32(1) / given["dst_scale"])
    assert mismatch(config, given, {"dst": dst}) is None
    assert mismatch(config, given, {"dst": dst * np.float32(1 + 2e-5)}) is not None


def test_lanes_past_the_channels_hold_zero_and_not_the_zero_point():
    config = parse(INT8_CONV | {"layout": "nChw4c", "dst": {"dtype": "u8", "zero_point": "tensor"}})
    dst = evaluate(config, example(config))["dst"]
    assert dst[:, 1, :, :, :2].any() and not dst[:, 1, :, :, 2:].any()


@pytest.mark.parametrize(("cell", "layer"), [("vanilla", "RNN"), ("lstm", "LSTM"), ("gru", "GRU")])
def test_recurrent_layers_match_pytorch(torch, cell, layer):
    config = parse({"op": "rnn", "cell": cell, "steps": 5, "batch": 2, "input": 3, "hidden": 4})
    arguments = example(config)
    given, peer = tensors(torch, arguments), getattr(torch.nn, layer)(3, 4).requires_grad_(False)
    peer.load_state_dict({name: given[name[:-3].replace("weight", "weights")] for name in peer.state_dict()})
    if cell == "lstm":
        dst, states = peer(given["src"], (given["h0"][None], given["c0"][None]))
    else:
        dst, *states = peer(given["src"], given["h0"][None])
    outputs = {name: state[0].numpy() for name, state in zip(("h_n", "c_n"), states, strict=False)}
    assert mismatch(config, arguments, outputs | {"dst": dst.numpy()}) is None
