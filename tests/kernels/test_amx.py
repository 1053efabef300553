"""What only AMX does: tiles of any height, sums that wait for the next tile, and windows with their padding stored."""

import ctypes

import pytest

from kernelgen.config import parse
from kernelgen.reference import example
from kernelgen_client.loading.memory import Code
from support.kernels import check, load, schedules
from support.machines import EVERY

AMX = next(on for on in EVERY if on.startswith("amx"))
U8 = {"dtype": "u8", "scale": "tensor", "zero_point": "tensor"}
QUANTISED = {"src": U8, "weights": {"dtype": "s8", "scale": "channel"}, "dst": U8, "bias": "f32"}
CENTRED = {
    "src": {"dtype": "s8", "zero_point": "tensor"},
    "weights": {"dtype": "s8", "zero_point": "channel"},
    "dst": "s32",
}
BF16 = {"src": "bf16", "weights": "bf16"}


@pytest.mark.parametrize("m", [1, 16, 17, 49])
def test_rows_in_place_are_not_read_past_the_last(m):
    """Ten steps, so each tile also adds the last one's sums to dst, which must happen once."""
    config = {"op": "matmul", "m": None, "n": 70, "k": 320, "post_ops": [{"op": "sum"}]} | BF16
    check(config, AMX, m=m)


def test_zero_points_over_several_blocks_of_k():
    config = {"op": "matmul", "m": 35, "n": 40, "k": 4200} | CENTRED
    check(config, AMX, schedule=min(schedules(config, AMX), key=lambda each: each["block_k"]))


@pytest.mark.covering
@pytest.mark.parametrize("types", [QUANTISED, CENTRED, BF16], ids=["quantised", "centred", "bf16"])
@pytest.mark.parametrize(
    "window",
    [
        {"kernel": 3, "padding": 1},
        {"kernel": 3, "padding": [3, 1, 0, 2], "stride": 2, "layout": "nchw"},
        {"kernel": [2, 3], "padding": [4, 0], "dilation": [5, 2], "layout": "nChw8c"},
        {"kernel": 1, "stride": 2},
    ],
    ids=["same", "strided", "dilated", "shortcut"],
)
def test_windows(window, types):
    config = {"op": "conv2d", "shape": [1, 67, None, None], "out_channels": 35, "layout": "nhwc", "algorithm": "direct"}
    check(config | window | types, AMX, h=7, w=9)


@pytest.mark.skipif(AMX != "amx", reason="this CPU has no tile registers")
def test_another_librarys_configuration_is_left_as_it_was():
    def instruction(code):
        code = Code(bytes.fromhex(code + "c3"))  # ret
        return lambda room: ctypes.CFUNCTYPE(None, ctypes.c_char_p)(code.address)(room)

    ldtilecfg, sttilecfg = instruction("c4e2784907"), instruction("c4e2794907")  # of [rdi]
    config = {"op": "matmul", "m": 20, "n": 32, "k": 64} | BF16
    for theirs in (bytes([1, *[0] * 15, 32, *[0] * 31, 5, *[0] * 15]), bytes(64)):
        ldtilecfg(theirs)
        load(config, AMX)(**example(parse(config)))
        sttilecfg(after := ctypes.create_string_buffer(64))
        assert after.raw == theirs
