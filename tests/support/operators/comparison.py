"""Holding a case to ONNX Runtime, or to ONNX's reference code where that runtime has no kernel for it."""

import copy
import functools

import numpy as np

from support import needs
from support.graphs import by_reference, run_guarded
from support.operators.differences import KEPT, is_nearest

TOLERANCES = {2: 4e-3, 4: 2e-5, 8: 1e-6}  # by a float's bytes. Attributes and some of the peer's f64 are only f32
COMPLETE_OPSETS, PEERS_NEWEST_OPSET = (25, 21), 28
NO_KERNEL = ("NOT_IMPLEMENTED", "ValidateOpsetForDomain", "layout == 1")


def _peer(model):
    """A function from feeds to results, or None if ONNX Runtime finds the model invalid.

    That runtime takes some opsets for which it has few kernels yet. Their operators only add to the earlier ones, so it
    judges those in an earlier opset.
    """
    peer = needs.module("onnxruntime")
    options = peer.SessionOptions()
    options.graph_optimization_level = peer.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    each, own, errors = copy.deepcopy(model), model.opset_import[0].version, []
    for opset in [own, *(x for x in COMPLETE_OPSETS if x < own <= PEERS_NEWEST_OPSET)]:
        each.opset_import[0].version = opset
        try:
            return functools.partial(peer.InferenceSession(each.SerializeToString(), options).run, None)
        except Exception as error:  # its errors share no other base class
            errors.append(str(error))
    return functools.partial(by_reference, model) if any(x in errors[0] for x in NO_KERNEL) else None


def judged_calls(case):
    """The number, and the right results, of each call that has a judge."""
    peer = _peer(case.model)
    for number, (feeds, inputs) in enumerate(zip(case.feeds, case.inputs, strict=True)) if peer else ():
        judges = [x.judge for x in KEPT if case.op in x.operators and x.applies(case.attributes, inputs)]
        if None in judges:
            continue
        try:
            results = judges[0](case, feeds, inputs, peer) if judges else peer(feeds)
        except Exception:  # the judge refuses these inputs
            continue
        yield number, [np.asarray(x) for x in results]


def is_rounded_sum(case):
    return "QLinear" in case.op or (case.op in ("Resize", "Upsample") and not is_nearest(case.attributes))


def compare(case, calls, **options):
    all_results = run_guarded(case.model, [case.feeds[number] for number, _ in calls], **options)
    for (number, expected), results in zip(calls, all_results, strict=True):
        narrowest = min(
            x.itemsize for x in [*case.inputs[number].values(), np.float64(0)] if x is not None and x.dtype.kind == "f"
        )
        for place, (result, right) in enumerate(zip(results, expected, strict=True)):
            where = f"call {number}, output {place}"
            assert (result.dtype, result.shape) == (right.dtype, right.shape), where
            if case.is_random:
                moments = ([np.mean(x, dtype=float), np.std(x, dtype=float)] for x in (result, right))
                np.testing.assert_allclose(*moments, atol=0.06, err_msg=where)
            elif right.dtype.kind == "f":
                _compare_floats(case, result, right, TOLERANCES[min(narrowest, right.itemsize)], where)
            elif is_rounded_sum(case):  # one on the edge between two integers may take either
                np.testing.assert_allclose(result.astype(int), right.astype(int), atol=1, err_msg=where)
                assert (result != right).sum() <= 1 + right.size // (100 if "QLinear" in case.op else 3), where
            else:
                np.testing.assert_array_equal(result, right, where)


def _compare_floats(case, result, right, tolerance, where):
    result, right = result.astype(float), right.astype(float)
    scale = 0.1 if case.is_elementwise else np.abs(right[np.isfinite(right)]).max(initial=1)
    np.testing.assert_allclose(result, right, tolerance, tolerance * scale, err_msg=where)
