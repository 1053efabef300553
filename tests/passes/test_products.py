"""The passes that decide what a product reads."""

import pytest

from kernelgen.passes import compress_layers, move_bytes, multiply_bytes, multiply_halves, tie_tables
from support.passes import changes, leaves_alone, result

SCALE = "s = Constant<value = float {0.5}>()  z = Constant<value = uint8 {3}>()"
TIED = "(int64[n] ids, float[512, 128] w) => (y)", "x = Gather(w, ids)  t = Transpose(w)  y = MatMul(x, t)"


def test_a_gather_moves_bytes():
    changes(
        move_bytes,
        "(uint8[9] x) => (y)",
        f"{SCALE}  r = DequantizeLinear(x, s, z)  i = Constant<value = int64[2] {{7, 1}}>()  y = Gather(r, i)",
        before="""
        %1: f32 = cast(x)
        %2: f32 = sub(%1, 3.0)
        %3: f32 = mul(%2, 0.5)
        %4: f32 = Take(%3, indices=[[7, 1]])
        return %4
        """,
        after="""
        %1: u8 = Take(x, indices=[[7, 1]])
        %2: f32 = cast(%1)
        %3: f32 = sub(%2, 3.0)
        %4: f32 = mul(%3, 0.5)
        return %4
        """,
    )


def test_padding_is_the_zero_point():
    changes(
        move_bytes,
        "(uint8[9] x) => (y)",
        f"{SCALE}  r = DequantizeLinear(x, s, z)  p = Constant<value = int64[2] {{0, 2}}>()  y = Pad(r, p)",
        before="""
        %1: f32 = cast(x)
        %2: f32 = sub(%1, 3.0)
        %3: f32 = mul(%2, 0.5)
        %4: f32 = Concat(%3, 0.0, axis=0)
        return %4
        """,
        after="""
        %1: u8 = Concat(x, 3, axis=0)
        %2: f32 = cast(%1)
        %3: f32 = sub(%2, 3.0)
        %4: f32 = mul(%3, 0.5)
        return %4
        """,
    )


def test_dequantised_factors_are_multiplied_as_bytes():
    changes(
        multiply_bytes,
        "(uint8[n, 8] x, int8[8, 4] w) => (y)",
        f"{SCALE}  a = DequantizeLinear(x, s, z)  b = DequantizeLinear(w, s)  y = MatMul(a, b)",
        before="""
        %1: f32 = cast(x)
        %2: f32 = sub(%1, 3.0)
        %3: f32 = mul(%2, 0.5)
        %4: f32 = cast(w)
        %5: f32 = mul(%4, 0.5)
        %6: f32 = MatMul(%3, %5, is_layer=True)
        return %6
        """,
        after="""
        %1: s32 = MatMul(x, w, src_zero_point=3, is_layer=True)
        %2: f32 = cast(%1)
        %3: f32 = mul(%2, 0.25)
        return %3
        """,
    )


def test_sums_that_could_overflow_are_taken_in_parts():
    nodes = "a = Cast<to = 1>(x)  b = Cast<to = 1>(w)  y = MatMul(a, b)"
    assert result(multiply_bytes, "(uint8[1, 70000] x, int8[70000, 4] w) => (y)", nodes).count("s32 = MatMul") == 2


def test_a_scale_that_varies_along_k_stays_before_the_product():
    nodes = "b = DequantizeLinear<axis = 0>(w, ws)  y = MatMul(x, b)"
    assert leaves_alone(multiply_bytes, "(float[n, 8] x, int8[8, 4] w, float[8] ws) => (y)", nodes)


def test_integers_that_are_not_bytes_have_no_kernel():
    changes(
        multiply_bytes,
        "(int32[2, 3] a, int32[3, 4] b) => (y)",
        "y = MatMul(a, b)",
        before="""
        %1: s32 = MatMul(a, b)
        return %1
        """,
        after="""
        %1: s32 = Reshape(a)
        %2: s32 = Reshape(b)
        %3: s32 = mul(%1, %2)
        %4: s32 = Reduce<add>(%3, axes=[1])
        %5: s32 = Reshape(%4)
        return %5
        """,
    )


def test_halves_stay_halves():
    changes(
        multiply_halves,
        "(float16[n, 8] x, float16[8, 4] w) => (y)",
        "y = MatMul(x, w)",
        before="""
        %1: f32 = cast(x)
        %2: f32 = cast(w)
        %3: f32 = MatMul(%1, %2, is_layer=True)
        %4: f16 = cast(%3)
        return %4
        """,
        after="""
        %1: f32 = MatMul(x, w, is_layer=True)
        %2: f16 = cast(%1)
        return %2
        """,
    )


def test_a_tied_table_is_read_from_its_layer():
    changes(
        tie_tables,
        *TIED,
        before="""
        %1: s64 = sub(ids, -512)
        %2: u64 = cast(%1)
        %3: u64 = Reduce<max>(%2, axes=[0])
        %4: s64 = cast(%3)
        %5: s64 = add(%4, -512)
        size ?1 = %5[0]
        %6: bool = less(ids, 0)
        %7: s64 = add(ids, 512)
        %8: s64 = where(%6, %7, ids)
        %9: s64 = Reshape(%8)
        %10: f32 = Take(w, indices=[%9, 1])
        %11: f32 = Permute(w, axes=[1, 0])
        %12: f32 = MatMul(%10, %11, is_layer=True)
        return %12
        """,
        after="""
        %1: s64 = sub(ids, -512)
        %2: u64 = cast(%1)
        %3: u64 = Reduce<max>(%2, axes=[0])
        %4: s64 = cast(%3)
        %5: s64 = add(%4, -512)
        size ?1 = %5[0]
        %6: bool = less(ids, 0)
        %7: s64 = add(ids, 512)
        %8: s64 = where(%6, %7, ids)
        %9: s64 = Reshape(%8)
        %10: f32 = Permute(w, axes=[1, 0])
        %11: s64 = Reshape(%9)
        %12: f32 = TiedRows(%11, %10, src_dtype=f32)
        %13: f32 = MatMul(%12, %10, is_layer=True)
        return %13
        """,
    )


def test_a_small_table_is_not_tied():
    assert leaves_alone(tie_tables, TIED[0].replace("512", "32"), TIED[1])


def test_a_layer_is_compressed():
    changes(
        compress_layers,
        "(float[n, 32] x, float[32, 64] w) => (y)",
        "y = MatMul(x, w)",
        compress="bf16",
        before="""
        %1: f32 = MatMul(x, w, is_layer=True)
        return %1
        """,
        after="""
        %1: bf16 = cast(w)
        %2: f32 = MatMul(x, %1, is_layer=True)
        return %2
        """,
    )


@pytest.mark.parametrize("dtype", ["s8", "u4"])
def test_a_compressed_table_stays_tied(dtype):
    lines = result(compress_layers, *TIED, compress=dtype).split("\n")
    rows, layer = (next(line for line in lines if f"= {name}(" in line) for name in ("TiedRows", "MatMul"))
    weights_and_coding = rows.split(", ", 1)[1].partition(", src_dtype")[0]
    assert f"code_type={dtype}" in weights_and_coding
    assert weights_and_coding in layer
