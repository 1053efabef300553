"""Markers are planted all over a model, and the service sees only those that "What leaves the caller" lists."""

import json

import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper

from kernelgen.config.graph import Node
from kernelgen.graph.operators import refusal
from kernelgen_client import ConfigError, TrustError
from kernelgen_client.fetching.artifact import Artifact
from kernelgen_client.onnx import attributes
from kernelgen_client.onnx.translate import read_model
from support.classical import Pipeline, RandomForest
from support.graphs import MICROSOFT, OPSET, Local, Net, assert_close, config_of, floats, plan, session

MARKER = 7654321  # which f32 holds exactly
TEXT = f"secret {MARKER}"
FLOATS, INTEGERS = [float(MARKER), 1.0, 2.0], [MARKER] * 65
TENSOR = numpy_helper.from_array(np.float32(FLOATS), "tensor")
SPARSE = helper.make_sparse_tensor(TENSOR, numpy_helper.from_array(np.arange(3)), [4])


class Listening(Local):
    def __init__(self):
        super().__init__()
        self.heard = ""

    def graph(self, config, target=None):
        self.heard += json.dumps(config)
        return super().graph(config, target)


def planted(net):
    """The sum of tensors of every form that a graph can hold."""
    tensors = [
        net.constant(np.float32(FLOATS)),
        net.Constant(value=TENSOR),
        net.Constant(value=TENSOR, domain="ai.onnx"),
        net.Constant(value_floats=FLOATS),
        net.Constant(value_floats=FLOATS[:1]),
        net.Cast(net.Slice(net.Constant(value_ints=INTEGERS), [0], [3]), to=1),
        net.Cast(np.int32(FLOATS), to=1),
    ]
    net.nodes[-1].doc_string = net.initializers[0].doc_string = TEXT
    net.nodes[-1].metadata_props.add(key=TEXT, value=TEXT)
    return net.Sum(*tensors)


def test_tensors_stay_in_every_form_and_place():
    net, side, body = Net(), Net(prefix="side"), Net(prefix="body")
    branch = side.graph(planted(side))
    inner = body.If("flag", then_branch=branch, else_branch=branch)
    passed = [body.Constant(), body.Constant()]
    for node, name in zip(body.nodes[-2:], ("given", "default"), strict=True):
        node.attribute.add(name="value_floats", ref_attr_name=name, type="FLOATS")
    result, opsets = body.Sum(inner, *passed), [helper.make_opsetid("", OPSET)]
    default = helper.make_attribute("default", FLOATS, doc_string=TEXT)
    function = helper.make_function("own", "F", ["flag"], [result], body.nodes, opsets, ["given"], [default], TEXT)
    outputs = planted(net), net.F(net.input("flag", [], bool), domain="own", given=FLOATS)
    model = net.model(*outputs, functions=[function], doc_string=TEXT, producer_name=TEXT, model_version=MARKER)
    model.opset_import[1].version = OPSET  # of ai.onnx
    model.graph.name = model.graph.doc_string = model.graph.input[0].doc_string = TEXT
    model.metadata_props.add(key=TEXT, value=TEXT)
    model.training_info.add().initialization.initializer.append(TENSOR)
    results = session(model, client=(client := Listening())).run(None, {"flag": np.array(True)})
    each = 5 * np.float32(FLOATS) + 2 * MARKER
    assert_close(results, [each, each + 2 * np.float32(FLOATS)])
    assert "Sum" in client.heard and str(MARKER) not in client.heard


def test_a_list_of_any_length_is_a_weight():
    net, values = Net(), floats(5000)
    model = net.model(net.Neg(net.Constant(value_floats=values)), net.Neg(net.Constant(value_ints=range(5000))))
    assert_close(session(model).run(None, {}), [-values, -np.arange(5000)])


DATA = [
    ("Constant", "", {"value_string": TEXT}),
    ("Constant", "", {"value_strings": [TEXT]}),
    ("Constant", "", {"sparse_value": SPARSE}),
    ("Constant", "", {"value": TENSOR, "value_floats": FLOATS}),
    ("ConstantOfShape", "", {"value": TENSOR}),
    ("TfIdfVectorizer", "", {"weights": FLOATS, "pool_strings": [TEXT], "pool_int64s": INTEGERS}),
    ("StringNormalizer", "", {"stopwords": [TEXT]}),
    ("Relu", "", {"tensor": TENSOR, "tensors": [TENSOR], "floats": FLOATS, "integers": INTEGERS, "text": TEXT * 99}),
    ("EPContext", MICROSOFT, {"ep_cache_context": TEXT}),
    ("DictVectorizer", "ai.onnx.ml", {"string_vocabulary": [TEXT], "int64_vocabulary": [MARKER]}),
    ("Custom", "own", {"gain": float(MARKER), "key": MARKER, "scales": FLOATS, "vocabulary": TEXT}),
]


@pytest.mark.parametrize(("op", "domain", "given"), DATA, ids=[f"{op}-{next(iter(given))}" for op, _, given in DATA])
def test_data_in_attributes_stays_and_its_node_is_refused_if_it_is_needed(op, domain, given):
    net, client = Net(), Listening()
    x = net.input("x", [1], np.int64)
    y = net.node(op, *[x] * (op != "Constant"), domain=domain, name="holder", **given)
    with pytest.raises(ConfigError, match="'holder'"):
        session(net.model(y), client=client)
    assert session(net.model(net.Neg(x)), client=client).run(None, {"x": [1]})[0] == -1
    assert str(MARKER) not in client.heard


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"sparse_value": SPARSE}, "is a sparse tensor, which is not"),
        ({"value_strings": [TEXT]}, "value_strings is not"),
    ],
)
def test_a_constant_that_stays_is_refused_for_what_it_holds(given, message):
    net = Net()
    with pytest.raises(ConfigError, match=f"{message} supported"):
        session(net.model(net.Constant(**given)))


def test_a_model_that_the_client_refuses_sends_no_values():
    net, client = Net(), Listening()
    y = net.Add(planted(net), net.constant(np.array([TEXT], object)))
    model = net.model(y)
    model.graph.sparse_initializer.append(SPARSE)
    with pytest.raises(ConfigError, match="is sparse"):
        session(model, client=client)
    assert "Sum" in client.heard and str(MARKER) not in client.heard


def test_only_the_small_tensors_that_decide_a_size_are_asked_for():
    net, client = Net(), Listening()
    x = net.Mul(net.input("x", [1, 3]), np.float32(FLOATS))
    model = net.model(net.Resize(x, None, net.Constant(value_floats=[1.0, 2.25])))
    (y,) = session(model, client=client).run(None, {"x": np.float32([[MARKER, 0, 0]])})
    assert y.shape == (1, 6) and "2.25" in client.heard and str(MARKER) not in client.heard


def test_a_small_weight_is_not_asked_for_because_a_shape_passed_through_the_same_operator():
    net, client = Net(), Listening()
    shape = net.Cast(net.Reshape(np.int32([[1, 3]]), [2]), to=7)
    model = net.model(net.Add(net.Reshape(net.input("x", [3]), shape), net.Reshape(np.float32(FLOATS), [1, 3])))
    assert_close(session(model, client=client).run(None, {"x": np.zeros(3, "f")}), [np.float32([FLOATS])])
    assert str(MARKER) not in client.heard


def test_no_operator_that_can_be_built_needs_a_list_that_is_withheld():
    lists = onnx.AttributeProto.FLOATS, onnx.AttributeProto.STRINGS
    for schema in onnx.defs.get_all_schemas_with_history():
        config = Node(op=schema.name, domain=schema.domain, outputs=())
        is_classical = schema.domain == attributes.ML_DOMAIN  # their lists become weights
        if schema.name != "Constant" and not is_classical and not refusal(config, {"": max(schema.since_version, 7)}):
            node = onnx.NodeProto(op_type=schema.name, domain=schema.domain)
            for name, kind in ((name, int(x.type)) for name, x in schema.attributes.items() if int(x.type) in lists):
                assert attributes.is_setting(node, name, kind, [1]), (schema.name, name)


def test_a_split_into_many_parts_keeps_its_lengths():
    net = Net(11)
    parts = net.Split(net.input("x", [140]), outputs=70, split=[1, 3] * 35)
    x = floats(140)
    assert_close(session(net.model(parts[-1])).run(None, {"x": x}), [x[-3:]])


def chain_of_sizes(net, x, steps):
    """As tf2onnx and Paddle write shapes: from s32 weights, which do not travel unasked."""
    for _ in range(steps):
        rows = net.Cast(net.Slice(net.Shape(x), [0], [1]), to=6)
        shape = net.Concat(rows, np.int32([3]), np.int32([-1]), axis=0)
        x = net.Add(net.Reshape(x, net.Cast(shape, to=7)), net.Reshape(np.float32(FLOATS), [3, 1]))
        x = net.Slice(x, *(np.int32([number]) for number in (0, 9, 1, 1)))
    return x


def test_all_weights_that_decide_sizes_are_asked_for_at_once():
    net, side, client = Net(), Net(prefix="side"), Listening()
    x = chain_of_sizes(net, net.input("x", ["n", 3]), 3)
    branch = side.graph(chain_of_sizes(side, x, 2))
    model = net.model(net.If(net.input("flag", [], bool), then_branch=branch, else_branch=branch))
    (y,) = session(model, client=client).run(None, {"x": np.zeros((2, 3), "f"), "flag": np.array(True)})
    assert_close([y], [np.tile(5 * np.float32(FLOATS)[:, None], (2, 1, 1))])
    assert client.requests == 2 and str(MARKER) not in client.heard


@pytest.mark.parametrize("way", ["data", "shape", "type", "unused", "free size"])
def test_a_weight_that_no_known_size_needs_is_not_asked_for_with_the_others(way):
    net, marked = Net(), np.int32([MARKER])
    x = chain_of_sizes(net, net.input("x", ["n", 3]), 1)
    count = {
        "data": lambda: net.Min(net.Cast(net.ReduceMax(x, [1, 2], keepdims=0), to=6), marked),
        "shape": lambda: net.Shape(marked),
        "type": lambda: net.CastLike([2], marked),
        "unused": lambda: [net.Expand(x, net.Cast(marked, to=7)), net.constant([2])][1],
        "free size": lambda: net.Min(net.Cast(net.Shape(x, end=1), to=6), marked),
    }[way]()
    model = net.model(net.ConstantOfShape(net.Cast(net.Slice(count, [0], [1]), to=7)), x)
    source = read_model(model)
    asked = [source.weights[name].array().tolist() for name in plan(model)["needs"]]
    assert sorted(asked) == [[-1], [0], [1], [1], [3], [9]]


def classical_model():
    """Every attribute that holds something learned has a marker, and so have the tables that converters add."""
    net, one, three = Pipeline(), FLOATS[:1], FLOATS
    x = net.ml("Imputer", net.input("x", [1, 3]), imputed_value_floats=one, replaced_value_float=one[0])
    x = net.ml("Binarizer", net.ml("Scaler", x, offset=one, scale=one), threshold=one[0])
    svm = {"kernel_type": "RBF", "kernel_params": three, "support_vectors": three * 2, "coefficients": one * 2}
    svm |= {"vectors_per_class": [1, 1], "rho": one, "prob_a": one, "prob_b": one, "classlabels_ints": [MARKER, 0]}
    label, scores = net.ml("SVMClassifier", x, outputs=2, **svm)
    forest = RandomForest(1, 1)
    trees = forest.numbered("class", [(0, 0, MARKER)]) | {"base_values": one, "classlabels_strings": [TEXT, ""]}
    trees |= {name: [MARKER] * len(trees[name]) for name in ("nodes_featureids", "nodes_treeids", "class_treeids")}
    return net.model(
        *net.ml("TreeEnsembleClassifier", x, outputs=2, **trees),
        *net.ml("LinearClassifier", x, outputs=2, coefficients=three, intercepts=one, classlabels_ints=[MARKER, 0]),
        net.ml("ZipMap", scores, classlabels_int64s=[MARKER, 0]),
        net.ml("OneHotEncoder", label, cats_int64s=[MARKER]),
        net.ml("LabelEncoder", label, keys_int64s=[MARKER], values_int64s=[MARKER], default_int64=MARKER),
        net.ml("ArrayFeatureExtractor", [MARKER, 0], label),
        net.ml("ArrayFeatureExtractor", x, [MARKER, 0]),
    )


def test_nothing_that_a_classical_model_has_learned_is_sent():
    config = config_of(classical_model())
    assert "model" in plan(classical_model())  # so the service asks for nothing more
    assert str(MARKER) not in json.dumps(config) and not config["constants"]


def test_a_service_that_asks_for_what_a_classical_model_has_learned_is_refused():
    class Asking(Local):
        def graph(self, config, target=None):
            return Artifact({"needs": [config["weights"][0]["name"]]}, b""), None

    with pytest.raises(TrustError, match="never leave the caller"):
        session(classical_model(), client=Asking())
