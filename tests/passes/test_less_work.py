"""The passes that push slices up, mark a batch for slices, and skip padding."""

import pytest

from kernelgen.ir.nodes import InSlices
from kernelgen.ir.products import MatMul
from kernelgen.passes import push_slices, simplify_gathers, skip_padding, slice_batch
from support.passes import around, changes, leaves_alone, result

LAYER = "float[b, n, 8] x, float[8, 4] w"
FIRST = "zero = Constant<value_int = 0>()  y = Gather<axis = 1>(h, zero)"


def product_shapes(wanted, *model, **fields):
    graph = around(wanted, *model, **fields)[1]
    return [str(list(x.shape)) for x in graph.all_tensors() if isinstance(x, MatMul)]


def test_a_slice_moves_above_a_layer():
    changes(
        push_slices,
        f"({LAYER}) => (y)",
        f"m = MatMul(x, w)  h = Relu(m)  {FIRST}",
        before="""
        %1: f32 = MatMul(x, w, is_layer=True)
        %2: f32 = max(%1, 0.0)
        %3: f32 = Slice(%2, starts=[0, 0, 0], steps=[1, 1, 1])
        %4: f32 = Reshape(%3)
        return %4
        """,
        after="""
        %1: f32 = Slice(x, starts=[0, 0, 0], steps=[1, 1, 1])
        %2: f32 = MatMul(%1, w, is_layer=True)
        %3: f32 = max(%2, 0.0)
        %4: f32 = Reshape(%3)
        return %4
        """,
    )


@pytest.mark.parametrize(
    ("indices", "gather", "shape"),
    [
        ("[2]", "Gather<axis = 1>", "[b, 2, 4]"),
        ("[b, 1]", "GatherND<batch_dims = 1>", "[b, 1, 4]"),
        ("[40, 2]", "Gather<axis = 1>", "[b, n, 4]"),  # perhaps more than there are
    ],
)
def test_a_gather_of_few_rows_does_too(indices, gather, shape):
    model = f"({LAYER}, int64{indices} i) => (y)", f"h = MatMul(x, w)  y = {gather}(h, i)"
    assert product_shapes(push_slices, *model) == [shape]


def test_a_slice_moves_inside_a_body():
    then = f"a () => (y) {{ h = MatMul(x, w)  {FIRST} }}"
    otherwise = "b () => (z) { axes = Constant<value_ints = [1]>()  z = ReduceSum<keepdims = 0>(x, axes) }"
    model = f"({LAYER}, bool c) => (r)", f"r = If<then_branch = {then}, else_branch = {otherwise}>(c)"
    assert product_shapes(push_slices, *model) == ["[b, 1, 4]"]


def test_indices_for_each_column_are_not_taken_for_those_of_as_many_entries():
    nodes = "s = Constant<value_ints = [4, 1, 4]>()  e = Expand(i, s)  "
    nodes += "h = MatMul(x, w)  y = GatherElements<axis = 1>(h, e)"
    assert leaves_alone(push_slices, "(float[4, 9, 8] x, float[8, 4] w, int64[1, 1, 4] i) => (y)", nodes)


@pytest.mark.parametrize(
    ("outputs", "nodes"), [("y, h", "h = MatMul(x, w)"), ("y", "m = MatMul(x, w)  h = Softmax<axis = 1>(m)")]
)
def test_a_slice_stays_below_what_is_needed_whole(outputs, nodes):
    assert leaves_alone(push_slices, f"({LAYER}) => ({outputs})", f"{nodes}  {FIRST}")


@pytest.mark.parametrize(
    ("places", "last"),
    [("ArgMax<axis = 1, keepdims = 0>(x)", "indices=[0, %"), ("Identity(given)", "indices=[%")],
)
def test_a_flat_gather_is_parted_only_if_each_index_stays_in_its_entry(places, last):
    nodes = f"""
    zero = Constant<value_int = 0>()  one = Constant<value_int = 1>()  flat = Constant<value_ints = [-1]>()
    shape = Shape(x)  b = Gather(shape, zero)  n = Gather(shape, one)  entries = Range(zero, b, one)
    starts = Mul(entries, n)  places = {places}  i = Add(places, starts)  all = Reshape(x, flat)  y = Gather(all, i)
    """
    assert last in result(simplify_gathers, "(float[b, n] x, int64[b] given) => (y)", nodes).split("\n")[-2]


def test_a_batch_is_marked_with_the_size_of_its_slices():
    before, after = around(slice_batch, "(float[b, 8] x, float[8, 64] w) => (y)", "y = MatMul(x, w)")
    *same, mark = after.statements
    assert same == before.statements
    assert isinstance(mark, InSlices)
    assert (mark.batch.size, mark.most) == (before.inputs[0].shape[0], 2**22 // 64)


def test_a_batch_that_is_mixed_is_not_marked():
    assert leaves_alone(slice_batch, f"({LAYER}) => (y)", "h = MatMul(x, w)  y = Softmax<axis = 0>(h)")


MASKED = (
    f"({LAYER}, float[b, 1, n] mask) => (y)",
    "h = MatMul(x, w)  k = Transpose<perm = [0, 2, 1]>(h)  s = MatMul(h, k)  l = Add(s, mask)  p = Softmax(l)  "
    "y = MatMul(p, h)",
)


def test_layers_and_attention_run_on_packed_tokens():
    def work(text):
        lines = (line.split(" = ")[-1] for line in text.split("\n"))
        return [line.split("(")[0] for line in lines if line.startswith(("Take", "MatMul", "Attention"))]

    assert product_shapes(slice_batch, *MASKED, padding="skip") == ["[b, n, 4]"]
    assert product_shapes(skip_padding, *MASKED, padding="skip") == ["[1, ?, 4]"]
    after = result(skip_padding, *MASKED, padding="skip")
    assert work(after) == ["Take", "Take", "MatMul", "Attention", "Take"]  # each token's shift, and the tokens
    assert "query_stretches" in after


def test_padding_that_is_an_output_stays():
    assert leaves_alone(skip_padding, *MASKED)
