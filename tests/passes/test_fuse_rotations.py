"""The pass that makes a view of a rotary embedding's swapped halves."""

import pytest

from kernelgen.passes import fuse_rotations
from support.passes import changes, leaves_alone


def halves(first, second, joined="minus, a"):
    bounds = zip("pqrs", (*first, *second), strict=True)
    constants = " ".join(f"{name} = Constant<value_ints = [{x}]>()" for name, x in (*bounds, ("axis", 1)))
    slices = "a = Slice(x, p, q, axis)  b = Slice(x, r, s, axis)  minus = Neg(b)"
    return "(float[n, 12] x) => (y)", f"{constants} {slices} y = Concat<axis = 1>({joined})"


def test_swapped_halves_are_a_view():
    changes(
        fuse_rotations,
        *halves((2, 6), (6, 10)),
        before="""
        %1: f32 = Slice(x, starts=[0, 2], steps=[1, 1])
        %2: f32 = Slice(x, starts=[0, 6], steps=[1, 1])
        %3: f32 = neg(%2)
        %4: f32 = Concat(%3, %1, axis=1)
        return %4
        """,
        after="""
        %1: f32 = Slice(x, starts=[0, 2], steps=[1, 1])
        %2: f32 = Reshape(%1)
        %3: f32 = Slice(%2, starts=[0, 1, 0], steps=[1, -1, 1])
        %4: f32 = mul(%3, [-1.0, 1.0])
        %5: f32 = Reshape(%4)
        return %5
        """,
    )


@pytest.mark.parametrize(
    "model", [halves((0, 4), (6, 10)), halves((0, 4), (4, 12)), halves((0, 4), (4, 8), "a, minus")]
)
def test_other_joins_stay(model):
    assert leaves_alone(fuse_rotations, *model)
