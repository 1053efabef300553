"""Small models of ai.onnx.ml, and random ensembles of trees in both of ONNX's forms."""

from operator import eq, ge, gt, le, lt, ne

import numpy as np
from onnx import helper, numpy_helper

from support.graphs import Net

ML = "ai.onnx.ml"
MODES = ("LEQ", "LT", "GTE", "GT", "EQ", "NEQ", "MEMBER")
COMPARISONS = dict(zip(MODES, (le, lt, ge, gt, eq, ne), strict=False))
TRANSFORMS = ("NONE", "SOFTMAX", "LOGISTIC", "SOFTMAX_ZERO", "PROBIT")
WIDTH = 5
# Features and thresholds come from here, so that many meet exactly.
NUMBERS = np.float32([-np.inf, -3e38, -2.5, -1, -1e-40, -0.0, 0, 1e-40, 0.1, 0.5, 1, 2, 3, 7, 3e38, np.inf, np.nan])


class Pipeline(Net):
    def ml(self, op, *inputs, **attributes):
        return self.node(op, *inputs, domain=ML, **attributes)

    def model(self, *outputs, **more):
        model = super().model(*outputs, **more)
        is_newest = any(node.op_type == "TreeEnsemble" for node in self.nodes)
        for opset in model.opset_import:
            opset.version = (5 if is_newest else 4) if opset.domain == ML else opset.version
        return model


def one_node(op, dtype=np.float32, shape=("rows", WIDTH), **attributes):
    net = Pipeline()
    outputs = 2 if op.endswith("Classifier") else 1
    return net.model(*net.ml(op, net.input("x", shape, dtype), outputs=outputs, name="it", **attributes))


def features(rows, dtype=np.float32, seed=0):
    """Doubles also lie just beside the thresholds, where an f32 could not."""
    rng = np.random.default_rng([seed, rows])
    x = rng.choice(NUMBERS, (rows, WIDTH))
    return (x * rng.choice([1, 1, 1 + 1e-12, 1 - 1e-12], x.shape)).astype(dtype)


class RandomForest:
    """Branches and leaves are numbered apart, and a child below 0 is ~leaf. Equalities form chains, as sets do."""

    def __init__(self, trees, depth, modes=MODES[:6], seed=0):
        self.rng, self.modes = np.random.default_rng(seed), modes
        self.branches, self.trees_of_leaves = [], []
        self.roots = [self._grow(tree, depth if tree % 3 else min(depth, 2), True) for tree in range(trees)]

    def _grow(self, tree, depth, is_root=False, chain=None):
        rng = self.rng
        if not (is_root or chain) and (depth <= 0 or rng.random() < 0.15):
            self.trees_of_leaves.append(tree)
            return -len(self.trees_of_leaves)
        index = len(self.branches)
        branch = {"tree": tree, "mode": "EQ" if chain else rng.choice(self.modes), "tracks": int(rng.integers(2))}
        branch["value"] = float(rng.choice(NUMBERS))
        branch["set"] = rng.choice(NUMBERS[:-1], rng.integers(9))
        self.branches.append(branch)
        branch["feature"], branch["true"] = chain or (int(rng.integers(WIDTH)), self._grow(tree, depth - 1))
        goes_on = branch["mode"] == "EQ" and rng.random() < 0.6
        branch["false"] = self._grow(tree, depth - 1, chain=goes_on and (branch["feature"], branch["true"]))
        return index

    def weights(self, targets, spread, low=-1):
        """Each is a leaf, a target and a weight. `spread` is by "tree", by "leaf", or over "several" of each leaf."""
        rng, found = self.rng, []
        for leaf, tree in enumerate(self.trees_of_leaves):
            chosen = {"tree": [tree % targets], "leaf": [rng.integers(targets)]}.get(spread)
            chosen = chosen or rng.permutation(targets)[: rng.integers(1, 4)]
            found += [(leaf, int(target), rng.integers(8 * low, 9) / 8) for target in chosen]
        return found

    def leaves_of(self, row):
        """The leaf that a row reaches in each tree."""
        for node in self.roots:
            while node >= 0:
                branch = self.branches[node]
                x, mode = float(row[branch["feature"]]), branch["mode"]
                holds = x in branch["set"].tolist() if mode == "MEMBER" else COMPARISONS[mode](x, branch["value"])
                node = branch["true" if holds or (branch["tracks"] and x != x) else "false"]
            yield ~node

    def numbered(self, prefix, weights):
        """The attributes before opset 5, with each tree's nodes together and its root first."""
        nodes = [(x["tree"], index, x) for index, x in enumerate(self.branches)]
        nodes += [(tree, ~leaf, None) for leaf, tree in enumerate(self.trees_of_leaves)]
        nodes.sort(key=lambda node: node[0])
        numbers = {reference: place for place, (_, reference, _) in enumerate(nodes)}
        leaves, targets, values = zip(*weights, strict=True)
        return {
            "nodes_treeids": [tree for tree, _, _ in nodes],
            "nodes_nodeids": list(range(len(nodes))),
            "nodes_modes": [f"BRANCH_{x['mode']}" if x else "LEAF" for _, _, x in nodes],
            "nodes_featureids": [x["feature"] if x else 0 for _, _, x in nodes],
            "nodes_values": [x["value"] if x else 0.0 for _, _, x in nodes],
            "nodes_missing_value_tracks_true": [x["tracks"] if x else 0 for _, _, x in nodes],
            "nodes_truenodeids": [numbers[x["true"]] if x else 0 for _, _, x in nodes],
            "nodes_falsenodeids": [numbers[x["false"]] if x else 0 for _, _, x in nodes],
            f"{prefix}_treeids": [self.trees_of_leaves[leaf] for leaf in leaves],
            f"{prefix}_nodeids": [numbers[~leaf] for leaf in leaves],
            f"{prefix}_ids": list(targets),
            f"{prefix}_weights": list(map(float, values)),
        }

    def indexed(self, weights, dtype=np.float32):
        """The attributes of opset 5, which has one weight for each leaf."""
        branches = self.branches
        sets = [[*x["set"], np.nan] for x in branches if x["mode"] == "MEMBER"]
        attributes = {
            "tree_roots": self.roots,
            "nodes_modes": numpy_helper.from_array(np.uint8([MODES.index(x["mode"]) for x in branches])),
            "nodes_featureids": [x["feature"] for x in branches],
            "nodes_splits": numpy_helper.from_array(np.array([x["value"] for x in branches], dtype)),
            "nodes_missing_value_tracks_true": [x["tracks"] for x in branches],
            "leaf_targetids": [target for _, target, _ in weights],
            "leaf_weights": numpy_helper.from_array(np.array([weight for _, _, weight in weights], dtype)),
        }
        for side in ("true", "false"):
            attributes[f"nodes_{side}nodeids"] = [max(x[side], ~x[side]) for x in branches]
            attributes[f"nodes_{side}leafs"] = [int(x[side] < 0) for x in branches]
        if sets:
            attributes["membership_values"] = numpy_helper.from_array(np.concatenate(sets).astype(dtype))
        return attributes


def regressor(targets=1, spread="tree", trees=9, depth=8, dtype=np.float32, seed=0, **more):
    forest = RandomForest(trees, depth, seed=seed)
    attributes = forest.numbered("target", forest.weights(targets, spread)) | more
    return one_node("TreeEnsembleRegressor", dtype, n_targets=targets, **attributes)


def labelled(labels, seed=0):
    """A forest and its ZipMap, as skl2onnx writes them."""
    forest, net = RandomForest(5, 4, MODES[:1], seed), Pipeline()
    are_texts = isinstance(labels[0], str)
    given = {"classlabels_strings" if are_texts else "classlabels_int64s": labels}
    attributes = forest.numbered("class", forest.weights(len(labels), "several", low=0))
    x = net.input("x", ["rows", WIDTH])
    label, scores = net.ml("TreeEnsembleClassifier", x, outputs=2, base_values=[0.25] * 3, **attributes, **given)
    net.Identity(label, outputs=["label"])
    net.ml("ZipMap", scores, outputs=["scores"], **given)
    model = net.model("label", "scores")
    model.graph.output[0].CopyFrom(helper.make_tensor_value_info("label", 8 if are_texts else 7, ["rows"]))
    return model
