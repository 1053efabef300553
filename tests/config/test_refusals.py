import json

import pytest
from pydantic import ValidationError

from kernelgen.config import parse, problems

MATMUL = {"op": "matmul", "m": 4, "n": 8, "k": 64}
ANY_ROWS = MATMUL | {"m": None}
BRGEMM = MATMUL | {"op": "brgemm"}
CONV = {"op": "conv2d", "shape": [1, 4, 8, 8], "out_channels": 6, "kernel": 3}
ANY_IMAGE = CONV | {"shape": [1, 4, None, None]}
SHUFFLE = {"op": "shuffle", "shape": [1, 6, 2], "groups": 2}
POSTGEMM = {"op": "rnn_postgemm", "batch": 2, "hidden": 3}
RNN = {"op": "rnn", "cell": "lstm", "steps": 2, "batch": 2, "input": 3, "hidden": 4}
GROUPED = {"dtype": "u4", "scale": "group", "group": 32}


def then(*post_ops, config=MATMUL):
    return config | {"post_ops": list(post_ops)}


def hinted(config=ANY_ROWS, **sizes):
    return config | {"sizes": sizes}


REFUSALS = [
    ([], "", "expected an object"),
    ({}, "op", "op is required"),
    ({"op": "matmull"}, "op", "did you mean 'matmul'"),
    ({"op": ["matmul"]}, "op", "not valid"),
    ({"op": "matmul", "m": 1, "n": 1}, "k", "required"),
    ({"op": "runtime", "abi": 2}, "abi", "should be 1"),
    ({"op": "runtime", "abi": True}, "abi", "whole number"),
    (MATMUL | {"postops": []}, "postops", "did you mean 'post_ops'"),
    (MATMUL | {"M": 1}, "M", "did you mean 'm'"),
    (MATMUL | {"batched": True}, "batched", "did you mean 'batch'"),
    (MATMUL | {"weights": {"transpose": True}}, "weights.transpose", "did you mean 'transposed'"),
    (MATMUL | {"m": True}, "m", "whole number"),
    (MATMUL | {"m": "4"}, "m", "whole number"),
    (MATMUL | {"m": 4.5}, "m", "whole number"),
    (MATMUL | {"m": float("inf")}, "m", "whole number"),
    (MATMUL | {"m": -1}, "m", "greater than or equal to 0"),
    (MATMUL | {"m": 2**31}, "m", "2147483647"),
    (MATMUL | {"m": 2**30, "n": 2**30}, "", "dst of shape"),
    (MATMUL | {"m": 0, "n": 2**30, "k": 2**30, "batch": 0}, "", "2**48"),
    (MATMUL | {"bias": True}, "bias", "valid: f32, bf16, f16, s32"),
    (MATMUL | {"bias": "s8"}, "bias", "valid: f32, bf16, f16, s32"),
    (MATMUL | {"src": "bfloat"}, "src.dtype", "did you mean 'bf16'"),
    (MATMUL | {"src": 3}, "src", "expected an object"),
    (MATMUL | {"src": {"transposed": 1}}, "src.transposed", "boolean"),
    (MATMUL | {"src": "u4"}, "src.dtype", "cannot be u4"),
    (MATMUL | {"src": "s32", "weights": "s8"}, "src.dtype", "cannot be s32"),
    (MATMUL | {"weights": "s32"}, "weights.dtype", "cannot be s32"),
    (MATMUL | {"src": "u8"}, "weights.dtype", "needs integer weights"),
    (MATMUL | {"src": "s8", "weights": "nf4"}, "weights.dtype", "needs integer weights"),
    (MATMUL | {"dst": "u4"}, "dst.dtype", "8 bits or more"),
    (MATMUL | {"src": {"const": True}}, "src.const", "cannot have const"),
    (MATMUL | {"src": {"scale": "channel"}}, "src.scale", "tensor or row"),
    (MATMUL | {"src": {"scale": "row", "scale_dtype": "f16"}}, "src.scale_dtype", "cannot have"),
    (MATMUL | {"src": {"dtype": "u8", "zero_point": "row"}, "weights": "s8"}, "src.zero_point", "may be tensor"),
    (MATMUL | {"dst": {"scale": "channel"}}, "dst.scale", "may be tensor"),
    (MATMUL | {"dst": {"zero_point": "tensor"}}, "dst.zero_point", "only integer types"),
    (MATMUL | {"weights": {"dtype": "nf4", "zero_point": "tensor"}}, "weights.zero_point", "only integer types"),
    (MATMUL | {"weights": {"scale_dtype": "f16"}}, "weights.scale_dtype", "no scale"),
    (MATMUL | {"weights": {"quantize": 32}}, "weights.quantize", "cannot have"),
    (MATMUL | {"weights": {"scale": "group"}}, "weights.group", "needs group"),
    (MATMUL | {"weights": {"scale": "channel", "group": 32}}, "weights.group", "nothing is grouped"),
    (MATMUL | {"weights": GROUPED | {"group": 24}}, "weights.group", "multiple of 16"),
    (MATMUL | {"weights": GROUPED | {"group": 0}}, "weights.group", "16"),
    (MATMUL | {"weights": GROUPED, "src": {"quantize": 64}}, "src.quantize", "does not divide"),
    (MATMUL | {"weights": "nf4", "src": {"quantize": 32}}, "src.quantize", "integer weights"),
    (MATMUL | {"weights": "s8", "src": {"dtype": "s8", "quantize": 32}}, "src.quantize", "float src"),
    (MATMUL | {"n": None, "weights": {"const": True}}, "n", "const weights"),
    (MATMUL | {"k": None, "weights": GROUPED}, "k", "grouped weights"),
    (MATMUL | {"n": None, "weights": "s4"}, "n", "4-bit weights"),
    (MATMUL | {"k": None, "weights": "s8", "src": {"quantize": 16}}, "k", "quantised src"),
    (MATMUL | {"batch_invariant": True}, "batch_invariant", "const weights"),
    (MATMUL | {"post_ops": {"op": "relu"}}, "post_ops", "expected a list"),
    (then(*["relu"] * 37), "post_ops", "at most 36"),
    (then("relu", "sigmod"), "post_ops.1.op", "did you mean 'logistic'"),
    (then({"alpha": 1}), "post_ops.0.op", "required"),
    (then({"op": "tanh", "alpha": 0}), "post_ops.0.alpha", "does not use alpha"),
    (then({"op": "relu", "beta": 0}), "post_ops.0.beta", "does not use beta"),
    (then({"op": "add", "arg": "x", "alpha": 1}), "post_ops.0.alpha", "unknown field"),
    (then({"op": "clip", "alpha": 0}), "post_ops.0.beta", "needs beta"),
    (then("pow"), "post_ops.0.beta", "needs beta"),
    (then({"op": "softplus", "alpha": 0}), "post_ops.0.alpha", "divides by alpha"),
    (then({"op": "softplus", "alpha": 1e-40}), "post_ops.0.alpha", "divides by alpha"),
    (then({"op": "relu", "alpha": float("nan")}), "post_ops.0.alpha", "finite"),
    (then({"op": "relu", "alpha": -3.5e38}), "post_ops.0.alpha", "range of f32"),
    (then({"op": "relu", "alpha": 10**400}), "post_ops.0.alpha", "range of f32"),
    (then({"op": "relu", "alpha": True}), "post_ops.0.alpha", "expected a number"),
    (then("sum", "relu", "sum"), "post_ops.2.op", "at most one sum"),
    (then({"op": "sum", "zero_point": 0.5}), "post_ops.0.zero_point", "whole number"),
    (then("add"), "post_ops.0.arg", "required"),
    *((then({"op": "add", "arg": name}), "post_ops.0.arg", "identifier") for name in ("", "1x", "a b", "é", "x\n")),
    (then({"op": "add", "arg": "x" * 65}), "post_ops.0.arg", "up to 64"),
    (then({"op": "add", "arg": "dst"}), "post_ops.0.arg", "already an argument"),
    (then({"op": "add", "arg": "bias"}) | {"bias": "f32"}, "post_ops.0.arg", "already an argument"),
    (then({"op": "add", "arg": "x"}, {"op": "mul", "arg": "x"}), "post_ops.1.arg", "already an argument"),
    (then({"op": "add", "arg": "x", "dtype": "u4"}), "post_ops.0.dtype", "not valid"),
    (then({"op": "add", "arg": "x", "broadcast": "row", "strided": True}), "post_ops.0.strided", "only a full"),
    (then({"op": "add", "arg": "x", "strided": True}, config=BRGEMM), "post_ops.0.strided", "only a matmul"),
    (then({"op": "add", "arg": "acc"}, config=BRGEMM) | {"beta": 1}, "post_ops.0.arg", "already an argument"),
    (then({"op": "add", "arg": "x", "broadcast": "row"}, config=CONV), "post_ops.0.broadcast", "no rows"),
    (hinted(M={}), "sizes.M", "did you mean 'm'"),
    (hinted(n={"max": 8}), "sizes.n", "valid: m"),
    (hinted(MATMUL, m={"max": 8}), "sizes.m", "no size is null"),
    (hinted(BRGEMM | {"addressing": "offset"}, src_size={}), "sizes.src_size", "valid: count"),
    (hinted(m=16), "sizes.m", "expected an object"),
    (hinted(m={"maximum": 8}), "sizes.m.maximum", "did you mean 'max'"),
    (hinted(m={"min": -1}), "sizes.m.min", "greater than or equal to 0"),
    (hinted(m={"typical": 1.5}), "sizes.m.typical", "whole number"),
    (hinted(m={"min": 9, "max": 8}), "sizes.m.max", "below the min of 9"),
    (hinted(m={"min": 2, "max": 8, "typical": 9}), "sizes.m.typical", "not between 2 and 8"),
    (hinted(ANY_IMAGE, out_h={"max": 8}), "sizes.out_h", "computed from other sizes, as h-2;"),
    (hinted(ANY_IMAGE, h={"max": 2}), "sizes.h.max", "3 or more"),
    (hinted(ANY_IMAGE, w={"typical": 2}), "sizes.w.typical", "3 or more"),
    (MATMUL | {"sizes": ["m"]}, "sizes", "expected an object"),
    ({"op": "runtime", "abi": 1, "sizes": {}}, "sizes", "unknown field"),
    (BRGEMM | {"m": None}, "m", "whole number"),
    (BRGEMM | {"batch": 2}, "batch", "unknown field"),
    (BRGEMM | {"weights": "u4"}, "weights.dtype", "no 4-bit"),
    (BRGEMM | {"weights": GROUPED | {"dtype": "u8"}}, "weights.group", "cannot have"),
    (BRGEMM | {"weights": "s8", "src": {"quantize": 16}}, "src.quantize", "cannot have"),
    (BRGEMM | {"addressing": "offset", "weights": {"const": True}}, "weights.const", "stride addressing"),
    (BRGEMM | {"addressing": "address", "src": {"strided": True}}, "src.strided", "stride addressing"),
    (CONV | {"shape": [1, None, 8, 8]}, "shape.1", "whole number"),
    (CONV | {"shape": [4, 8, 8]}, "shape", "[n, c, h, w]"),
    (CONV | {"shape": [1, 4, 8, 8, 8]}, "shape", "[n, c, h, w]"),
    (CONV | {"kernel": 0}, "kernel", "greater than or equal to 1"),
    (CONV | {"kernel": [3]}, "kernel", "a number or [h, w]"),
    (CONV | {"padding": [1, 1, 1]}, "padding", "top, left, bottom, right"),
    (CONV | {"dilation": [1, 4]}, "kernel", "more than the padded input"),
    (CONV | {"groups": 4}, "groups", "6 output channels"),
    (CONV | {"groups": 3}, "groups", "4 input channels"),
    (CONV | {"algorithm": "winograd_4x3", "stride": 2}, "stride", "winograd_4x3 needs stride"),
    (CONV | {"algorithm": "winograd_2x3", "groups": 2}, "groups", "winograd_2x3 needs groups"),
    (CONV | {"shape": [1, 4, None, 2]}, "kernel", "padded input's width of 2"),
    (CONV | {"src": "u8"}, "weights.dtype", "needs integer weights"),
    (CONV | {"src": "s32", "weights": "s8"}, "src.dtype", "cannot be s32"),
    (CONV | {"src": {"scale": "row"}}, "src.scale", "may be tensor"),
    (CONV | {"src": {"quantize": 16}, "weights": "s8"}, "src.quantize", "cannot have"),
    (CONV | {"weights": "u4"}, "weights.dtype", "no 4-bit"),
    (CONV | {"weights": GROUPED | {"dtype": "u8"}}, "weights.group", "cannot have"),
    (CONV | {"weights": {"const": False}}, "weights.const", "always const"),
    (CONV | {"weights": 3}, "weights", "expected an object"),
    *(
        (CONV | {name: {field: True}}, f"{name}.{field}", "cannot have")
        for name in ("src", "weights", "dst")
        for field in ("transposed", "strided")
    ),
    (CONV | {"src": "u8", "weights": "s8", "algorithm": "winograd_2x3"}, "layout", "needs layout nhwc"),
    (CONV | {"layout": "nChw32c"}, "layout", "nChw16c"),
    (SHUFFLE | {"shape": [6]}, "shape", "[n, c]"),
    (SHUFFLE | {"shape": [1, 6, 1, 1, 1, 1]}, "shape", "three spatial"),
    (SHUFFLE | {"shape": [None, None, 2]}, "shape.1", "c cannot be null"),
    (hinted(SHUFFLE | {"shape": [1, 6, None]}, h={"min": 1}), "sizes.h", "valid: w"),
    (SHUFFLE | {"groups": 4}, "groups", "do not divide"),
    (SHUFFLE | {"groups": 0}, "groups", "greater than or equal to 1"),
    (POSTGEMM | {"src": "bf16"}, "src.dtype", "f32 or s32"),
    (POSTGEMM | {"src": {"dtype": "s32", "zero_point": "tensor"}}, "src.zero_point", "can have none"),
    (POSTGEMM | {"activation": {"op": "sum"}}, "activation.op", "not valid"),
    (POSTGEMM | {"copied": True}, "copied", "did you mean 'copy'"),
    (RNN | {"activation": "relu"}, "activation", "only a vanilla cell"),
    (RNN | {"hidden": None}, "hidden", "whole number"),
]


def refusal(config):
    with pytest.raises(ValidationError) as caught:
        parse(config)
    return problems(caught.value.errors())


@pytest.mark.parametrize(("config", "loc", "reason"), REFUSALS)
def test_a_refusal_names_the_field_and_the_reason(config, loc, reason):
    problem = refusal(config)[0]
    assert ".".join(map(str, problem["loc"])) == loc
    assert reason in problem["msg"]


def test_independent_mistakes_are_reported_together():
    found = refusal(MATMUL | {"m": -1, "src": "f33", "post_ops": ["relu", "clip"]})
    assert sorted(problem["loc"][0] for problem in found) == ["m", "post_ops", "src"]


@pytest.mark.parametrize("text", ["\ud800", "\x1b[2J\n", "{reason}", "x" * 100_000], ids=range(4))
def test_odd_text_is_echoed_short_and_printable(text):
    for config in (
        MATMUL | {text: 1},
        MATMUL | {"src": text},
        MATMUL | {"m": text},
        then({"op": "add", "arg": text}),
        hinted(**{text: {}}),
        hinted(**{text: 1}),
    ):
        (problem,) = refusal(config)
        shown = problem["msg"] + "".join(map(str, problem["loc"]))
        assert shown.isascii() and shown.isprintable() and len(json.dumps(problem)) < 400
