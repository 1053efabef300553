"""Ensembles of trees, against ONNX Runtime. Their weights are eighths, so every sum is exact."""

import numpy as np
import pytest
from onnx import numpy_helper

from kernelgen.building import compiler
from kernelgen.building.recipe import Recipe
from kernelgen.config import parse
from kernelgen_client import ArgumentError, ConfigError
from kernelgen_client.contract.forests import HeaderWord
from kernelgen_client.models.source import Initializer
from kernelgen_client.onnx import SessionOptions
from kernelgen_client.onnx.classical import packing
from kernelgen_client.onnx.translate import read_model
from support import walker
from support.classical import MODES, TRANSFORMS, WIDTH, Pipeline, RandomForest, features, one_node, regressor
from support.graphs import by_onnxruntime, check, config_of, floats, run_guarded, session, slices_of, thorough
from support.machines import WIDTHS, machine

ROWS = (1, 3, 20, 130)  # alone, in part of a tile, and in several
STUMP = {
    "nodes_treeids": [0, 0, 0], "nodes_nodeids": [0, 1, 2], "nodes_modes": ["BRANCH_LEQ", "LEAF", "LEAF"],
    "nodes_featureids": [0, 0, 0], "nodes_values": [0.5, 0.0, 0.0], "nodes_truenodeids": [1, 0, 0],
    "nodes_falsenodeids": [2, 0, 0],
}  # fmt: skip
WEIGHED = {"target_treeids": [0, 0], "target_nodeids": [1, 2], "target_ids": [0, 0], "target_weights": [1.0, 2.0]}


def agree(model, dtype=np.float32, rows=ROWS, **options):
    return check(model, *({"x": features(count, dtype)} for count in rows), oracle=by_onnxruntime, **options)


@pytest.mark.parametrize(
    ("targets", "spread", "aggregate", "dtype"),
    [
        (1, "tree", "SUM", np.float32),
        (1, "tree", "AVERAGE", np.float32),
        (3, "tree", "SUM", np.float32),
        (3, "several", "AVERAGE", np.float32),
        thorough(3, "leaf", "MIN", np.float32),
        (1, "tree", "SUM", np.float64),
        (1, "tree", "MIN", np.float32),
        thorough(3, "tree", "MAX", np.float32),
        thorough(19, "several", "MAX", np.float64),
        thorough(19, "leaf", "SUM", np.float32),
    ],
)
def test_every_mode_and_aggregate(targets, spread, aggregate, dtype):
    """ONNX Runtime leaves the base value out of a target for which no leaf has a weight."""
    for seed in range(2):
        more = {"aggregate_function": aggregate, "base_values": floats(targets) if spread == "tree" else None}
        agree(regressor(targets, spread, dtype=dtype, seed=seed, **more), dtype, at_end=seed > 0)


def test_more_trees_than_walk_at_once():
    agree(regressor(trees=300, depth=2), rows=(0, 2, 70))


@pytest.mark.parametrize(("targets", "dtype"), [(3, np.float32), (1, np.float64)])
def test_the_form_of_opset_5_with_its_sets(targets, dtype):
    """ONNX Runtime takes only sets of integers, and no shared branch. So a plain walk is the judge."""
    forest = RandomForest(9, 6, MODES)
    weights = forest.weights(targets, "leaf")
    rows = np.array([np.eye(targets, dtype=dtype)[target] * weight for _, target, weight in weights], dtype)

    def walked(_, feeds):
        return [np.array([rows[list(forest.leaves_of(x))].sum(0) for x in feeds["x"]])]

    model = one_node("TreeEnsemble", dtype, n_targets=targets, **forest.indexed(weights, dtype))
    check(model, *({"x": features(count, dtype)} for count in ROWS), oracle=walked)


def test_integers_are_compared_as_floats_and_one_target_takes_the_first_weight_of_a_leaf():
    twice = {name: values * 2 for name, values in WEIGHED.items()}
    model = one_node("TreeEnsembleRegressor", np.int64, n_targets=1, **STUMP, **twice)
    assert session(model).run(None, {"x": np.eye(2, WIDTH, dtype=np.int64)})[0].tolist() == [[2], [1]]


def test_trees_that_share_nodes_and_an_empty_set():
    tensors = {"nodes_modes": np.uint8([0, 6, 6]), "nodes_splits": np.float32([0, 0, 0])}
    tensors |= {"leaf_weights": np.float32([1, 2, 4]), "membership_values": np.float32([np.nan, 1, 2.5])}
    model = one_node(
        "TreeEnsemble", n_targets=3, tree_roots=[0, 2], nodes_featureids=[0, 0, 1], leaf_targetids=[0, 1, 1],
        nodes_truenodeids=[0, 0, 1], nodes_trueleafs=[1, 1, 1], nodes_falsenodeids=[1, 2, 2],
        nodes_falseleafs=[0, 0, 1], **{name: numpy_helper.from_array(x) for name, x in tensors.items()},
    )  # fmt: skip
    (y,) = session(model).run(None, {"x": np.pad(np.float32([[0, 2.5], [1, 1], [1, 2]]), [(0, 0), (0, 3)])})
    assert y.tolist() == [[1, 2, 0], [0, 4, 0], [0, 8, 0]]


@pytest.mark.parametrize("transform", [TRANSFORMS[1], *map(thorough, TRANSFORMS[2:])])
def test_a_transform_of_three_classes(transform):
    forest = RandomForest(3, 3)
    weights = [(leaf, target, weight / 4) for leaf, target, weight in forest.weights(3, "several", low=0)]
    more = {"classlabels_int64s": [7, -2, 2**40], "post_transform": transform, "base_values": [0.0, 0.125, 0.0]}
    agree(one_node("TreeEnsembleClassifier", **forest.numbered("class", weights), **more), rows=[40], tolerance=1e-4)


@pytest.mark.parametrize(
    ("scored", "weights", "base", "transform"),
    [
        (0, [0.25, 0.75], None, "NONE"),
        (0, [0.5, 0.25], [0.125], "NONE"),
        (0, [-0.25, 0.25], None, "NONE"),
        (0, [-0.25, 0.25], [0.125], "LOGISTIC"),
        (0, [0.25, 0.75], None, "LOGISTIC"),
        thorough(0, [0.25, 0.75], None, "SOFTMAX"),
        thorough(0, [-0.25, 0.25], [0.125, 0.5], "LOGISTIC"),
        (1, [0.25, 0.75], None, "NONE"),
    ],
)
def test_two_classes_of_which_one_has_weights(scored, weights, base, transform):
    more = {"class_treeids": [0, 0], "class_nodeids": [1, 2], "class_ids": [scored] * 2, "class_weights": weights}
    more |= {"classlabels_int64s": [5, 7], "base_values": base, "post_transform": transform}
    label, _ = agree(one_node("TreeEnsembleClassifier", **STUMP, **more), rows=[20])
    assert set(label) == {5, 7}


def test_two_classes_that_both_have_weights_give_the_label_of_the_better():
    more = {"class_treeids": [0] * 4, "class_nodeids": [1, 1, 2, 2], "class_ids": [0, 1, 0, 1]}
    more |= {"class_weights": [0.75, 0.25, 0.25, 0.75], "classlabels_int64s": [5, 7]}
    label, _ = session(one_node("TreeEnsembleClassifier", **STUMP, **more)).run(None, {"x": np.eye(2, 5, dtype="f")})
    assert label.tolist() == [7, 5]


def test_a_tree_that_is_one_leaf_and_an_input_that_is_one_row():
    attributes = {name: values[1:2] for name, values in STUMP.items()} | {x: y[:1] for x, y in WEIGHED.items()}
    model = one_node("TreeEnsembleRegressor", shape=[WIDTH], n_targets=1, **attributes)
    assert session(model).run(None, {"x": floats(WIDTH)})[0].tolist() == [[1]]


def test_doubles_are_found_through_other_nodes():
    net = Pipeline()
    x = net.Add(net.Cast(net.input("x", ["rows", 1]), to=11), np.float64([1e-12]))
    model = net.model(net.ml("TreeEnsembleRegressor", x, n_targets=1, **STUMP, **WEIGHED))
    assert session(model).run(None, {"x": np.float32([[0.5], [0.25]])})[0].tolist() == [[2], [1]]


@pytest.mark.parametrize(("targets", "spread"), [(1, "tree"), (3, "tree"), (3, "several")])
def test_a_row_has_the_same_bits_in_any_batch_on_any_threads(targets, spread):
    forest = RandomForest(40, 7)
    weights = [(leaf, target, forest.rng.normal()) for leaf, target, _ in forest.weights(targets, spread)]
    model = one_node("TreeEnsembleRegressor", n_targets=targets, **forest.numbered("target", weights))
    x, results = features(2300), []
    for threads, size in ((1, 2300), (3, 2300), (2, 100), (1, 1)):
        options = SessionOptions()
        options.intra_op_num_threads = threads
        own = session(model, options)
        results.append(np.concatenate([own.run(None, {"x": x[i : i + size]})[0] for i in range(0, len(x), size)]))
    with slices_of(999):
        results += session(model).run(None, {"x": x})
    assert len({y.tobytes() for y in results}) == 1


def test_a_retrained_forest_is_the_same_graph():
    first, second = (regressor(3, "several", trees, 5, seed=trees) for trees in (8, 11))
    assert config_of(first) == config_of(second)


@pytest.mark.parametrize("on", [on if on == "avx512:emulated" else thorough(on) for on in WIDTHS])
@pytest.mark.parametrize("dtype", [np.float32, thorough(np.float64)])
def test_other_targets(on, dtype):
    model, feeds = regressor(3, "several", dtype=dtype), {"x": features(70, dtype)}
    weights = {name: x.array() for name, x in read_model(model).weights.items()}
    built = compiler.build(Recipe.of(parse(config_of(model)), machine(on).target))
    got = walker.first_output(machine(on).launcher or (), built, weights, feeds)
    np.testing.assert_array_equal(got, by_onnxruntime(model, feeds)[0].ravel())


CYCLE = {"nodes_modes": ["BRANCH_LEQ", "BRANCH_EQ", "LEAF"], "nodes_falsenodeids": [2, 2, 0]}


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"nodes_truenodeids": [0, 0, 0]}, "form a cycle"),
        (CYCLE, "form a cycle"),
        (CYCLE | {"nodes_truenodeids": [1, 2, 0], "nodes_falsenodeids": [2, 1, 0]}, "form a cycle"),
        ({"nodes_truenodeids": [3, 0, 0]}, "tree 0 refers to a node 3, and has none"),
        ({"nodes_truenodeids": [-1, 0, 0]}, "a node is -1"),
        ({"nodes_truenodeids": [2**32 + 1, 0, 0]}, "a node is 4294967297"),
        ({"nodes_treeids": [0, 0, 1]}, "tree 0 refers to a node 2"),
        ({"nodes_nodeids": [0, 1, 1]}, "two nodes with the number 1"),
        ({"nodes_featureids": [-1, 0, 0]}, "nodes_featureids is -1"),
        ({"nodes_featureids": [0, 0]}, "2 nodes_featureids, and needs 3"),
        ({"nodes_featureids": [0.5, 0.0, 0.0]}, "nodes_featureids are not integers"),
        ({"nodes_modes": ["BRANCH", "LEAF", "LEAF"]}, "nodes_modes are not all among BRANCH_LEQ"),
        ({"nodes_modes": None}, "or it has none"),
        ({"nodes_values": 0.5}, "nodes_values is neither a list nor a tensor"),
        ({"target_ids": [0, 1]}, "target_ids is 1, and must be from 0 to 0"),
        ({"target_nodeids": [1, 9]}, "refers to a node 9"),
        ({"base_values": [1.0, 2.0]}, "2 base_values, and needs 1"),
        ({"n_targets": 2**40}, "n_targets is"),
        ({"aggregate_function": "MEDIAN"}, "is none of AVERAGE, SUM"),
    ],
)
def test_a_malformed_tree_is_refused(change, message):
    model = one_node("TreeEnsembleRegressor", **{"n_targets": 1, **STUMP, **WEIGHED, **change})
    with pytest.raises(ConfigError, match=f"TreeEnsembleRegressor node 'it' is malformed: .*{message}"):
        read_model(model)


@pytest.mark.parametrize(
    ("name", "value", "message"),
    [
        ("tree_roots", 99, "tree_roots is 99"),
        ("nodes_truenodeids", 999, "nodes_truenodeids is 999"),
        ("leaf_targetids", -1, "leaf_targetids is -1"),
        ("membership_values", None, "hold 0 sets"),
    ],
)
def test_a_malformed_tree_of_opset_5_is_refused(name, value, message):
    forest = RandomForest(2, 2, ["MEMBER"])
    attributes = forest.indexed(forest.weights(1, "tree"))
    attributes[name] = value and [value, *attributes[name][1:]]
    with pytest.raises(ConfigError, match=message):
        read_model(one_node("TreeEnsemble", n_targets=1, **attributes))


def test_a_tree_that_is_too_deep(monkeypatch):
    monkeypatch.setattr(packing, "MOST_LEVELS", 5)
    with pytest.raises(ConfigError, match="too large: it needs more than 5 levels in a tree"):
        read_model(regressor())


def test_a_feature_that_the_input_lacks():
    model = one_node("TreeEnsembleRegressor", n_targets=1, **STUMP | {"nodes_featureids": [WIDTH, 0, 0]}, **WEIGHED)
    with pytest.raises(ArgumentError, match="'it': the feature 5 is out of range: it must be from 0 to 4"):
        session(model).run(None, {"x": features(1)})


@pytest.mark.parametrize(
    ("targets", "spread", "dtype"), [(3, "tree", "f4"), (3, "several", "f4"), thorough(1, "tree", "f8")]
)
def test_no_table_makes_a_walk_leave_its_arrays_or_go_on_for_ever(targets, spread, dtype):
    """A compiled file's weights are not signed, so they may be anything."""
    rng = np.random.default_rng(0)
    source = read_model(regressor(targets, spread, dtype=dtype))
    name = source.config["nodes"][0]["inputs"][1]
    sound = source.weights[name].array()
    limits = np.iinfo(sound.dtype)
    wild = rng.integers(limits.min, limits.max, sound.size, sound.dtype)
    near = rng.integers(-8, sound.size + 8, sound.size, sound.dtype)
    tables = [wild, near, near % 7, np.full_like(sound, -1), np.ones_like(sound)]
    tables += [np.where(rng.random(sound.size) < 0.1, each, sound) for each in (wild, near)]
    for number, table in enumerate(tables):
        table[HeaderWord.TREES] = 30 if number else -1
        source.weights[name] = Initializer.of(table, source.weights[name].dtype)
        feeds = [{"x": features(rows, dtype)} for rows in (1, 70)]
        results = run_guarded(source, feeds, at_end=number != 1)
        assert [y.shape for (y,) in results] == [(1, targets), (70, targets)]
