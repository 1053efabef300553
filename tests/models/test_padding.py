"""Padded positions are skipped where no result depends on them, and results stay those of the whole model."""

import numpy as np
import pytest

from kernelgen.config import parse
from kernelgen.hardware.targets import TARGETS
from kernelgen.planning import linking, tuning
from kernelgen.planning import plan as planning
from kernelgen.schedules.graph import UNFUSED, kernel_name
from kernelgen_client import ConfigError
from support.encoders import ATTENTIONS, LOWEST, WIDTH, encoder, linear, spelled_out, texts
from support.graphs import (
    Net,
    assert_close,
    by_onnxruntime,
    check,
    config_of,
    floats,
    plan,
    run_guarded,
    session,
    thorough,
)

BATCHES = [
    texts("xxxxxxxxxxxxxxxxxxx", "xxx................", "x..................", "xxxxxxxxxxxxxxxxx.."),
    texts("....xxxx", "xx..x.x.", "...xx..."),
    texts("xxxxx"),
]
EMPTY_ROW = texts("xx..", "....", "xxx.")
SKIPS = "run on real tokens only"


def remarks(model, **fields):
    return {remark["text"] for remark in plan(model, **fields)["model"]["remarks"] if remark["field"] == "padding"}


def usual_or_thorough(values, *usual):
    return [value if value in usual else thorough(value) for value in values]


def some_pairs(heads, *usual):
    """Each attention with the first two heads, and each other head with two of them."""
    pairs = [(mask, head) for mask in ATTENTIONS for head in heads if head in heads[:2] or mask in ("lowest", "causal")]
    return pytest.mark.parametrize(("mask", "head"), [x if not usual or x in usual else thorough(*x) for x in pairs])


def tolerance(mask):
    """Where a row hides all its keys, adding -10000 rounds its scores."""
    return {"additive": 2e-3, "microsoft": 2e-3, "halves": 1e-2}.get(mask, 2e-5)


@some_pairs(["first", "mean", "last", "max", "product"])
def test_padding_is_found_and_the_batch_is_sliced(mask, head):
    assert {remark["text"] for remark in plan(encoder(mask, head))["model"]["remarks"]} == {SKIPS}


@some_pairs(["first", "mean", "last", "max", "product", "plain mean"], ("additive", "first"), ("grouped", "mean"))
def test_results_stay(mask, head):
    check(encoder(mask, head), *BATCHES, EMPTY_ROW, oracle=by_onnxruntime, tolerance=tolerance(mask))


@pytest.mark.thorough
@pytest.mark.parametrize("masks", [["window", "lowest"], ["weak", "lowest"], ["causal", "one head"]], ids=str)
def test_layers_may_have_different_masks(masks):
    check(encoder(masks, "mean"), *BATCHES, EMPTY_ROW, oracle=by_onnxruntime, tolerance=2e-5)


@pytest.mark.thorough
@pytest.mark.parametrize("mask", ["filled", "both ways", "by content"])
def test_a_batch_of_one_has_only_the_digit_of_its_positions(mask):
    model = encoder(mask, "mean", shape=(1, "length"))
    assert remarks(model) == {SKIPS}
    check(model, texts("..xx.x.."), texts("..."), oracle=by_onnxruntime, tolerance=2e-5)


HIDING = [x for x in ATTENTIONS if x not in ("weak", "one head", "only earlier")]


@pytest.mark.parametrize("mask", usual_or_thorough(HIDING, "causal"))
def test_skipped_positions_are_zero(mask):
    model, all_feeds = encoder(mask, "tokens"), [*BATCHES, EMPTY_ROW]
    for feeds, results in zip(all_feeds, run_guarded(model, all_feeds, padding="skip"), strict=True):
        (right,) = by_onnxruntime(model, feeds)
        assert_close(results, [np.where(feeds["mask"][..., None] == 1, right, 0)], tolerance(mask))


@pytest.mark.parametrize("shape", [(1, "length"), thorough((3, 8)), thorough(("batch", 8)), thorough((None, None))])
def test_any_sizes_may_be_fixed(shape):
    model = encoder("lowest", "mean", shape=shape)
    assert remarks(model) == {SKIPS}
    check(model, {name: x[: 1 if shape[0] == 1 else 3] for name, x in BATCHES[1].items()}, oracle=by_onnxruntime)


@pytest.mark.parametrize("mask", ["lowest", thorough("flat gather")])
def test_tokens_and_a_mask_whose_sizes_have_different_names_may_still_broadcast(mask):
    model = encoder(mask, "first")
    for axis, size in enumerate(model.graph.input[1].type.tensor_type.shape.dim):
        size.dim_param = f"other{axis}"
    assert [remark["text"] for remark in plan(model)["model"]["remarks"]] == [SKIPS] * 2
    other = BATCHES[1]["mask"][:1] if mask == "lowest" else np.tile(BATCHES[1]["mask"], 2)
    own = session(model)
    for feeds in (BATCHES[1], BATCHES[1] | {"mask": other}):
        assert_close(own.run(None, feeds), by_onnxruntime(model, feeds))
    assert len(own.variants.programs) == 2


def two_sequences(second_is_masked):
    """A second sequence of the same shape attends to itself, and then to the first, which is padded."""
    net = Net()
    shape = [3, 8]
    table = floats(8, WIDTH)
    first, second = (net.Add(net.input(name, [*shape, WIDTH]), table) for name in ("first", "second"))

    def attend(x, keys, mask, seed):
        def hide(net, scores):
            return net.Where(net.Unsqueeze(mask, [1, 2]), scores, LOWEST) if mask else scores

        projections = (linear(net, each, seed + i) for i, each in enumerate((x, keys, keys)))
        return net.Add(x, spelled_out(net, *projections, hide))

    first = attend(first, first, net.input("mask", shape, bool), 0)
    second = attend(second, second, net.input("own", shape, bool) if second_is_masked else None, 3)
    return net.model(first, attend(second, first, "mask", 6))


@pytest.mark.parametrize("second_is_masked", [False, thorough(True)])
def test_each_of_two_sequences_is_zero_only_at_its_own_padding(second_is_masked):
    model, mask = two_sequences(second_is_masked), BATCHES[1]["mask"] == 1
    feeds = {"first": floats(3, 8, WIDTH), "second": floats(3, 8, WIDTH, seed=1), "mask": mask}
    own = feeds["own"] = mask[::-1, ::-1].copy() if second_is_masked else np.ones_like(mask)
    feeds = {x.name: feeds[x.name] for x in model.graph.input}
    first, second = by_onnxruntime(model, feeds)
    (results,) = run_guarded(model, [feeds], padding="skip")
    assert_close(results, [first * mask[..., None], second * own[..., None]], 2e-5)


@pytest.mark.thorough
def test_nan_stays_in_its_entry():
    model, feeds = encoder("lowest", "mean"), texts("xxx.", "xx..", "xxxx")
    feeds["ids"] = np.where(feeds["ids"] == 1, 2, feeds["ids"])
    feeds["ids"][1, 0] = 1
    table = next(x for x in model.graph.initializer if x.dims[0] == 11)
    row = np.full(WIDTH, np.nan, np.float32).tobytes()
    table.raw_data = table.raw_data[: len(row)] + row + table.raw_data[2 * len(row) :]
    (result,) = check(model, feeds, oracle=by_onnxruntime)
    assert np.isnan(result).any(axis=(1, 2)).tolist() == [False, True, False]


def test_tuning_cannot_unfuse_the_skipping_away():
    config, target = parse(config_of(encoder("lowest", "tokens")) | {"padding": "skip"}), TARGETS["avx2"]
    planned = planning.plan(config, target)
    (attention,) = (kernel for kernel in linking.configs(planned) if kernel.op == "attention")
    assert UNFUSED not in tuning.candidates(planned, target)[kernel_name(attention)]
    unfused = planning.plan(config, target, unfused=range(len(config.nodes)))
    assert [remark["text"] for remark in unfused["model"]["remarks"]] == [SKIPS] * 2


@pytest.mark.thorough
def test_a_token_that_does_not_see_itself_is_no_padding():
    model, feeds = encoder("only earlier", "tokens"), texts("xxxx..", "xx....")
    ((result,),) = run_guarded(model, [feeds], padding="skip")
    assert_close([result], [by_onnxruntime(model, feeds)[0] * feeds["mask"][..., None].astype(np.float32)], 2e-5)


def test_the_mask_is_not_stored_by_query_and_key():
    net = Net(23)
    x, mask = net.input("x", ["batch", "length", WIDTH]), net.input("mask", ["batch", 1, 1, "length"], bool)
    y = net.Attention(*(linear(net, x, i) for i in range(3)), mask, is_causal=1, q_num_heads=2, kv_num_heads=2)
    planned = plan(net.model(y), padding="skip", sizes={"length": {"typical": 8192}})["model"]
    assert [remark["text"] for remark in planned["remarks"]] == [SKIPS]
    assert sum(size for *_, size in planned["memory"]["buffers"]) < 8192**2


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
