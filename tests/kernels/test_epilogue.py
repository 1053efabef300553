"""The epilogue as a graph, and the functions that an op's callers share."""

import numpy as np
import pytest

from kernelgen.config.signature import Signature
from kernelgen.hardware.dtypes import POINTER
from kernelgen.ir.formulas import Apply, Formula, Read, Result
from kernelgen.ops.epilogue import Epilogue, Fetcher
from kernelgen.ops.program import Arguments
from support.functions import execute, unbuilt
from support.guard import blank
from support.machines import DISTINCT


def apply(function, *operands):
    return Apply(function, operands, "f32")


def gated():
    """No chain can say this: y is used three times."""
    gain = apply("mul", Read("gain", "channel", "f32"), Read("all", "tensor", "f32"))
    y = apply("fma", Result("f32"), gain, Read("shift", "row", "f32"))
    skip = apply("max", y, Read("skip", "full", "f32"))
    return Epilogue(Formula(apply("add", apply("mul", y, apply("logistic", y)), skip)))


@pytest.mark.parametrize("on", DISTINCT)
def test_a_graph_with_shared_nodes_and_every_broadcast(on):
    def finish(f, x, dst, **views):
        fetcher = Fetcher.of(gated(), views.get, (views | {"dst": dst}).get)
        shared = fetcher.for_all_rows(lambda view: view.load(4))
        assert len(shared) == 3  # gain, all and their product
        for row in f.loop(3):
            here = fetcher.at(row)
            here.dst.store(here.finish(x[row].load(4), lambda view: view.load(4), shared))

    shapes = {"x": (3, 4), "gain": 4, "all": 1, "shift": 3, "skip": (3, 4)}
    given = {
        name: np.random.default_rng(i).standard_normal(shape, "f4") for i, (name, shape) in enumerate(shapes.items())
    }
    y = given["x"] * given["gain"] * given["all"] + given["shift"][:, None]
    dst = execute(finish, on, dst=blank((3, 4), "f4"), **given)["dst"]
    np.testing.assert_allclose(dst, y / (1 + np.exp(-y)) + np.maximum(y, given["skip"]), rtol=0, atol=1e-5)


def test_a_shared_node_counts_once_and_one_that_rows_share_not_at_all():
    x = Result("f32")
    for _ in range(60):
        x = apply("add", x, x)
    assert Epilogue(Formula(x)).cost == 61
    assert gated().cost == 1 + 4 + 22  # the store, four binary functions, and logistic


def test_calls_share_a_function_only_if_they_have_the_same_body():
    def store(args, out, constants):
        args.f.var(*constants)

    def store_both(f, out):
        args = Arguments(out.pointer, Signature(()))
        for i in range(2):

            def body(args, place, i=i):
                type(out)(place, out.dtype).set(i, i + 7)

            args.call(body, out.pointer)

    assert execute(store_both, out=blank(2, "i4"))["out"].tolist() == [7, 8]
    args = Arguments(unbuilt(POINTER).args[0], Signature(()))
    for parameter, number in ((0, 1), (5, 1), (0, 2), (0.5, 1)):
        args.call(store, parameter, (number,))
    assert len(args.subroutines) == 3


def test_a_view_passed_to_a_function_keeps_its_fixed_strides_and_passes_the_others():
    def mark(args, view):
        assert view.strides[1] == 1
        view.set((1, 1), 7)

    def mark_twice(f, out):
        args = Arguments(out.pointer, Signature(()))
        for pitch in (2, 4):
            args.call(mark, type(out)(out.pointer, out.dtype, (f.const(pitch), 1)))
        assert len(args.subroutines) == 1

    assert execute(mark_twice, out=np.zeros(6, "i4"))["out"].tolist() == [0, 0, 0, 7, 0, 7]
