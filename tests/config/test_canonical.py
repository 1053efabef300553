import copy
import json
import pickle
from random import Random

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pydantic import TypeAdapter, ValidationError

from kernelgen.config import OPS, Config, parse, problems
from support.configs import FAMILIES, conv2d

MATMUL = {"op": "matmul", "m": 4, "n": 8, "k": 64}
ANY_SIZE = MATMUL | {"m": None, "n": None}
CONV = {"op": "conv2d", "shape": [1, 4, 8, 8], "out_channels": 6, "kernel": 3}
RNN = {"op": "rnn", "cell": "vanilla", "steps": 2, "batch": 2, "input": 3, "hidden": 4}
POSTGEMM = {"op": "rnn_postgemm", "batch": 2, "hidden": 3}
EXAMPLES = [example for op in OPS.values() for example in op.model_json_schema().get("examples", [])]

seeded = settings(derandomize=True, database=None, deadline=None, max_examples=300)


def text(config):
    return json.dumps(parse(config).canonical())


@pytest.mark.parametrize(
    ("base", "one", "other"),
    [
        (MATMUL, {}, {"op": "MatMul", "m": 4.0, "n": np.int64(8)}),
        (MATMUL, {}, {"src": "f32", "weights": {}, "bias": None, "post_ops": [], "batch_invariant": False}),
        (MATMUL, {}, {"dst": {"dtype": "float32", "scale": None, "const": False, "scale_dtype": "F32"}}),
        (MATMUL, {"src": "bf16", "bias": "s32"}, {"src": {"dtype": "BFloat16"}, "bias": "int32"}),
        (MATMUL, {"src": "f8_e4m3", "weights": "u8"}, {"src": "float8_e4m3fn", "weights": "uint8"}),
        (MATMUL, {"post_ops": ["logistic", "swish"]}, {"post_ops": ["Sigmoid", {"op": "silu", "alpha": 1}]}),
        (MATMUL, {"post_ops": ["gelu_erf", "soft_relu"]}, {"post_ops": [{"op": "GELU", "beta": None}, "softplus"]}),
        (MATMUL, {"post_ops": ["relu"]}, {"post_ops": [{"op": "relu", "alpha": -0.0}]}),
        (MATMUL, {"post_ops": ["hardswish"]}, {"post_ops": [{"op": "hardswish", "alpha": float(np.float32(1 / 6))}]}),
        (MATMUL, {"post_ops": ["sum"]}, {"post_ops": [{"op": "sum", "scale": 1.0, "zero_point": 0.0}]}),
        (MATMUL, {"op": "brgemm"}, {"op": "brgemm", "alpha": 1.0, "beta": 0, "addressing": "STRIDE"}),
        (CONV, {}, {"kernel": [3, 3], "stride": 1, "padding": [0, 0], "layout": "NCHW", "algorithm": "auto"}),
        (CONV, {"padding": [1, 2], "layout": "nchw8c"}, {"padding": [1, 2, 1, 2], "layout": "nChw8c"}),
        (CONV, {}, {"src": "f32", "weights": {"const": True}, "dst": {}, "sizes": {}}),
        (CONV, {"weights": "bf16"}, {"weights": {"dtype": "bfloat16", "const": True}}),
        (CONV | {"shape": [1, 4, None, 8]}, {}, {"sizes": {"h": {"min": 3}}}),
        (ANY_SIZE, {}, {"sizes": {"m": {}, "n": {"min": 0, "max": 2**31 - 1, "typical": None}}}),
        (ANY_SIZE, {"sizes": {"m": {"min": 4, "max": 4}}}, {"sizes": {"m": {"typical": 4, "max": 4.0, "min": 4}}}),
        (ANY_SIZE, {"sizes": {"m": {"max": 9}, "n": {"min": 1}}}, {"sizes": {"n": {"min": 1}, "m": {"max": 9}}}),
        (RNN, {}, {"cell": "Vanilla", "activation": {"op": "tanh"}}),
        (POSTGEMM, {}, {"activation": "tanh", "bias": "float32", "copy": False}),
    ],
)
def test_one_meaning_has_one_form(base, one, other):
    assert text(base | one) == text(dict(reversed((base | other).items())))


def test_other_meanings_have_other_forms():
    changes = [{}, {"batch": None}, {"batch": 0}, {"batch": 1}, {"m": None}, {"op": "brgemm"}, {"bias": "f32"}]
    changes += [{"post_ops": [{"op": "add", "arg": name}]} for name in "xX"]
    changes += [{"post_ops": chain} for chain in (["relu", "exp"], ["exp", "relu"])]
    changes += [ANY_SIZE | {"sizes": {name: {part: 4}}} for name in "mn" for part in ("min", "max", "typical")]
    configs = [MATMUL | change for change in changes] + [POSTGEMM, POSTGEMM | {"bias": None}, POSTGEMM | {"copy": True}]
    assert len({text(config) for config in configs}) == len({parse(config) for config in configs}) == len(configs)


def assert_round_trip(config):
    parsed = parse(config)
    assert parse(json.loads(text(config))) == parsed == pickle.loads(pickle.dumps(parsed))
    assert text(parsed.canonical()) == text(config)


@pytest.mark.parametrize("family", [*FAMILIES.values(), conv2d])
def test_the_canonical_form_parses_back(family):
    for seed in range(40):
        assert_round_trip(family(Random(seed)))


def test_a_convolution_names_only_the_operands_that_are_not_f32():
    geometry = {"op": "conv2d", "shape": [1, 4, 8, 8], "out_channels": 6, "kernel": [3, 3]}
    plain = geometry | {"groups": 2, "bias": "f32", "post_ops": [{"op": "exp"}], "layout": "nhwc"}
    assert text(plain) == json.dumps(plain)
    assert parse(CONV | {"weights": "s8"}).canonical() == geometry | {"weights": {"dtype": "s8"}}


def test_parsing_changes_nothing_and_freezes_the_result():
    config = MATMUL | {"batch": 2, "post_ops": [{"op": "SILU"}]}
    before = copy.deepcopy(config)
    with pytest.raises(ValidationError):
        parse(config).m = 5
    assert config == before


def test_the_schema_describes_every_op_with_a_valid_example():
    schema = TypeAdapter(Config).json_schema()
    assert set(schema["discriminator"]["mapping"]) == set(OPS) - {"runtime"}
    assert all(model["description"] for model in schema["$defs"].values())
    assert "batched" not in schema["$defs"]["Matmul"]["properties"]
    assert {parse(example).op for example in EXAMPLES} == set(OPS) - {"runtime"}


FIELDS = sorted({"dtype", "scale", "group", "arg", "copy"} | {name for op in OPS.values() for name in op.model_fields})
WORDS = st.sampled_from([*OPS, "f32", "u4", "s8", "group", "relu", "add", "sum", "gru", "offset", "nhwc"])
JSON = st.recursive(
    st.none() | st.booleans() | st.integers() | st.integers(0, 64) | st.floats() | WORDS | st.text(max_size=4),
    lambda inner: st.lists(inner, max_size=4) | st.dictionaries(st.sampled_from(FIELDS), inner, max_size=3),
    max_leaves=5,
)


@seeded
@given(st.sampled_from(EXAMPLES), st.data(), JSON)
def test_any_json_in_any_field_is_accepted_or_refused_cleanly(example, data, value):
    config = example | {data.draw(st.sampled_from(list(OPS[example["op"]].model_fields))): value}
    try:
        parse(config)
    except ValidationError as error:
        assert json.dumps(problems(error.errors()), allow_nan=False)
    else:
        assert_round_trip(config)


@seeded
@given(st.floats(width=32, allow_nan=False, allow_infinity=False))
def test_every_f32_parameter_keeps_its_value(alpha):
    config = MATMUL | {"post_ops": [{"op": "linear", "alpha": alpha}]}
    assert np.float32(parse(config).post_ops[0].alpha) == np.float32(alpha)
    assert_round_trip(config)
