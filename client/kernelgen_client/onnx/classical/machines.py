"""Support vector machines, as a matrix of coefficients with a row for each vector and a column for each decision."""

import math
from typing import Any

import numpy as np

from kernelgen_client.calling.arguments import Array
from kernelgen_client.onnx.attributes import Kind
from kernelgen_client.onnx.classical.reading import Learned, NodeData, padded, room_for

_KERNELS = ("LINEAR", "POLY", "RBF", "SIGMOID")
_MOST_COEFFICIENTS = 1 << 26


def _mixed(groups: Array) -> Array:
    """An order in which each group's members are evenly spread.

    A class's coefficients have one sign. Taken class by class, a sum would grow large and lose its result's digits.
    """
    counts = np.bincount(groups)
    ranks = np.empty(groups.size)
    ranks[np.argsort(groups, kind="stable")] = np.arange(groups.size) - np.repeat(counts.cumsum() - counts, counts)
    return np.argsort((ranks + 0.5) / counts[groups], kind="stable")


def _expansion(node: NodeData, coefficients: Array, groups: Array) -> tuple[list[Array | None], dict[str, Any]]:
    """The weights that every SVM has, and the settings of its kernel."""
    count, decisions = coefficients.shape
    vectors = node.matrix("support_vectors", count)
    rho = node.floats("rho")
    node.require_lengths(decisions, rho=rho[:decisions])
    kind = node.choice("kernel_type", _KERNELS, "LINEAR")
    if kind == "LINEAR":
        folded = vectors.T.astype(np.float64) @ coefficients.astype(np.float64)
        return [folded.astype(np.float32), rho[:decisions], None, None], {}
    parameters = node.array("kernel_params").astype(np.float32)
    node.require_lengths(3, kernel_params=parameters)
    unit = room_for(count, 256) // 8  # so at most a fifth of the work is on padding
    length = -(-count // unit) * unit
    order = _mixed(groups)
    vectors = vectors[np.pad(order, (0, length - count), "edge")]
    settings = {"kernel_type": kind, "degree": float(parameters[2])} if kind == "POLY" else {"kernel_type": kind}
    return [padded(coefficients[order], length), rho[:decisions], vectors.T, parameters[:2]], settings


def regressor(node: NodeData) -> Learned:
    """With no support vectors it is a linear model. ONNX Runtime applies no `post_transform`."""
    coefficients = node.floats("coefficients")[:, None]
    count = node.value("n_supports", Kind.INT, 0)
    one_class = {"one_class": node.value("one_class", Kind.INT, 0)}
    if not count:
        return Learned([coefficients, node.floats("rho")[:1]], one_class)
    node.require_lengths(count, coefficients=coefficients)
    weights, settings = _expansion(node, coefficients, (coefficients[:, 0] > 0).astype(np.int64))
    return Learned(weights, settings | one_class)


def classifier(node: NodeData) -> Learned:
    """A vector has a coefficient against each other class. With no vectors, each class has a linear score."""
    labels = node.labels()
    counts = node.integers("vectors_per_class")
    if not counts.any():
        coefficients = node.matrix("coefficients", labels.size).T
        return Learned([coefficients, node.floats("rho")[:1], None, None, labels], node.transform())
    node.require_lengths(labels.size, vectors_per_class=counts)
    against = node.matrix("coefficients", labels.size - 1)
    if counts.min() < 0 or sum(counts.tolist()) != against.shape[1]:
        raise node.fault(f"its vectors_per_class do not add up to the {against.shape[1]} that have coefficients")
    rows = max(against.shape[1], labels.size)
    node.require_at_most(rows * math.comb(labels.size, 2), _MOST_COEFFICIENTS, "coefficients, by vector and pair")
    earlier, later = np.triu_indices(labels.size, 1)
    classes = np.repeat(np.arange(labels.size), counts)
    coefficients = np.zeros((classes.size, earlier.size), np.float32)
    for own in range(labels.size):
        pairs = np.flatnonzero((earlier == own) | (later == own))  # in the order of the other classes
        coefficients[np.ix_(classes == own, pairs)] = against[:, classes == own].T
    ballots = np.eye(labels.size, dtype=np.float32)
    weights, settings = _expansion(node, coefficients, classes)
    weights += [labels, ballots[earlier] - ballots[later]]
    if node.array("prob_a", "prob_b").size:
        prob_a, prob_b = node.floats("prob_a"), node.floats("prob_b")
        node.require_lengths(earlier.size, prob_a=prob_a, prob_b=prob_b)
        weights += [prob_a, prob_b]
    return Learned(weights, settings | node.transform())
