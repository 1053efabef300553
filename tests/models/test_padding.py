"""Padded positions are skipped where no result depends on them, and results stay those of the whole model."""

import numpy as np
import pytest

from kernelgen_client import ConfigError
from support.encoders import HEADS_OF_MODELS, MASKS, WIDTH, encoder, texts
from support.graphs import Net, assert_close, by_onnxruntime, check, floats, plan, run_guarded, session, thorough

BATCHES = [
    texts("xxxxxxxxxxxxxxxxxxx", "xxx................", "x..................", "xxxxxxxxxxxxxxxxx.."),
    texts("....xxxx", "xx..x.x.", "...xx..."),
    texts("xxxxx"),
]
EMPTY_ROW = texts("xx..", "....", "xxx.")
SKIPS = "run on real tokens only"


def remarks(model, **fields):
    return {remark["text"] for remark in plan(model, **fields)["model"]["remarks"]}


def usual_or_thorough(values, *usual):
    return [value if value in usual else thorough(value) for value in values]


@pytest.mark.parametrize("mask", [*MASKS, "microsoft"])
@pytest.mark.parametrize("head", ["first", "last", "mean", "max", "product"])
def test_padding_is_found(mask, head):
    assert remarks(encoder(mask, head)) == {SKIPS}


@pytest.mark.parametrize("mask", usual_or_thorough([*MASKS, "microsoft"], "additive"))
@pytest.mark.parametrize("head", usual_or_thorough([x for x in HEADS_OF_MODELS if x != "tokens"], "first", "mean"))
def test_results_stay(mask, head):
    check(
        encoder(mask, head), *BATCHES, EMPTY_ROW, oracle=by_onnxruntime, tolerance=2e-3 if mask == "additive" else 2e-5
    )


@pytest.mark.parametrize("mask", usual_or_thorough([x for x in [*MASKS, "microsoft"] if x != "weak"], "causal"))
def test_skipped_positions_are_zero(mask):
    model = encoder(mask, "tokens")
    for feeds, results in zip(
        [*BATCHES, EMPTY_ROW], run_guarded(model, [*BATCHES, EMPTY_ROW], padding="skip"), strict=True
    ):
        (right,) = by_onnxruntime(model, feeds)
        assert_close(results, [np.where(feeds["mask"][..., None] == 1, right, 0)], 2e-5)


@pytest.mark.parametrize("shape", [(1, "length"), thorough((3, 8)), thorough(("batch", 8)), thorough((None, None))])
def test_any_sizes_may_be_fixed(shape):
    model = encoder("lowest", "mean", shape=shape)
    assert remarks(model) == {SKIPS}
    check(model, {name: x[: 1 if shape[0] == 1 else 3] for name, x in BATCHES[1].items()}, oracle=by_onnxruntime)


def along_the_length(net, x):
    image = net.Conv(net.Transpose(x, perm=[0, 2, 1]), floats(WIDTH, WIDTH, 3) / 7, pads=[1, 1])
    return net.Transpose(image, perm=[0, 2, 1])


def with_a_dynamic_range(net, x):
    return net.DequantizeLinear(*net.DynamicQuantizeLinear(x, outputs=3))


@pytest.mark.parametrize("between", [along_the_length, thorough(with_a_dynamic_range)])
def test_what_mixes_positions_keeps_the_padding(between):
    model = encoder("lowest", "mean", between=between)
    assert "mix padded positions with real ones, so those are computed" in remarks(model)
    check(model, *BATCHES, oracle=by_onnxruntime, tolerance=1e-4)


def test_padded_outputs_are_computed_by_default():
    (remark,) = remarks(encoder("lowest", "tokens"))
    assert 'computed unless padding="skip"' in remark


def test_a_call_that_wants_only_the_pooled_output_skips_padding():
    """The padding's own embedding is NaN, which would spread to the whole row if it were computed."""
    model = encoder("lowest", "tokens", "mean")
    right = by_onnxruntime(model, BATCHES[0])
    assert_close(session(model).run(None, BATCHES[0]), right)
    table = next(x for x in model.graph.initializer if x.dims[0] == 11)
    table.raw_data = np.full(WIDTH, np.nan, np.float32).tobytes() + table.raw_data[4 * WIDTH :]
    poisoned = session(model)
    assert np.isnan(poisoned.run(None, BATCHES[0])[1]).any()
    assert_close(poisoned.run([model.graph.output[1].name], BATCHES[0]), right[1:])


def test_an_empty_batch():
    feeds = {name: np.zeros((0, 5), np.int64) for name in ("ids", "mask")}
    assert session(encoder("lowest", "mean")).run(None, feeds)[0].shape == (0, 1, WIDTH)


def test_skipping_needs_a_mask():
    net = Net()
    with pytest.raises(ConfigError, match="needs an attention mask"):
        session(net.model(net.Relu(net.input("x", ["n"]))), padding="skip")
