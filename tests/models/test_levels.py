"""Each level of `precision` where it meets a session's other features."""

import ml_dtypes
import numpy as np
import pytest

from kernelgen_client.tolerance.measures import relative_error
from support.dial import PROMISES, SIDE, rounding
from support.graphs import Net, floats, run_guarded, session, thorough

pytestmark = rounding
levels = pytest.mark.parametrize("level", [thorough("high"), thorough("medium"), "low"])


def tied(dtype=np.float32):
    """An embedding, a layer, and the embedding's table again as the last layer."""
    net = Net()
    table = net.constant(floats(512, SIDE).astype(dtype))
    rows = net.Gather(table, net.input("ids", ["length"], np.int64))
    hidden = net.MatMul(rows, (floats(SIDE, SIDE, seed=1) / 8).astype(dtype))
    return net.model(net.MatMul(hidden, net.Transpose(table))), {"ids": np.arange(3, 500, 29)}


def weights_bytes(own):
    (program,) = own.variants.programs.values()
    return sum(buffer.size for buffer in program.buffers())


@levels
def test_a_tied_table_is_stored_once_and_smaller(level):
    model, feed = tied()
    exact, own = session(model), session(model, precision=level)
    (result,) = own.run(None, feed)
    assert 0 < relative_error(result, exact.run(None, feed)[0]) < PROMISES[level]
    assert weights_bytes(own) < 0.6 * weights_bytes(exact)
    np.testing.assert_array_equal(own.run(None, {"ids": feed["ids"][3:9]})[0], result[3:9])


@pytest.mark.thorough
@pytest.mark.parametrize("level", PROMISES)
@pytest.mark.parametrize(
    ("dtype", "weights"),
    [(np.float16, None), (ml_dtypes.bfloat16, None), *((np.float32, x) for x in ("bf16", "f16", "s8", "u4", "nf4"))],
)
def test_narrow_models_and_compressed_weights_take_a_level(dtype, weights, level):
    model, feed = tied(dtype)
    ((expected,),), ((result,),) = (run_guarded(model, [feed], weights=weights, precision=x) for x in (None, level))
    last_bit = ml_dtypes.finfo(dtype).eps
    assert result.dtype == dtype and relative_error(result, expected) < PROMISES[level] + last_bit


@pytest.mark.thorough
@pytest.mark.parametrize("level", PROMISES)
def test_a_stream_gives_what_one_call_gives(level):
    net = Net(opset=23)
    x, past = net.input("x", [1, 1, "new", SIDE]), net.input("past", [1, 1, "old", SIDE])
    q, k = (net.MatMul(x, floats(SIDE, SIDE, seed=seed) / 12) for seed in (1, 2))
    (present,) = net.Concat(past, k, axis=2, outputs=["present"])
    model = net.model(net.Attention(q, present, present), present)
    tokens, empty = floats(1, 1, 70, SIDE), np.zeros((1, 1, 0, SIDE), np.float32)
    stream = session(model, precision=level).stream()
    stream.run(None, {"x": tokens[:, :, :-1]})
    last = stream.run([model.graph.output[0].name], {"x": tokens[:, :, -1:]})[0]
    expected = session(model).run(None, {"x": tokens, "past": empty})[0][:, :, -1:]
    assert 0 < relative_error(last, expected) < PROMISES[level]
