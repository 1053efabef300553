"""Linear models and support vector machines. As in ONNX Runtime, they compute in f32 whatever their input."""

from kernelgen.graph.operators.call import Call
from kernelgen.graph.operators.elementwise import power
from kernelgen.graph.operators.ml.features import as_rows
from kernelgen.graph.operators.ml.scores import best_label, either_label, of_both_classes, transform_of, transformed
from kernelgen.graph.operators.reductions import squared_distances
from kernelgen.graph.primitives import clip, iota, where
from kernelgen.graph.products import matmul
from kernelgen.ir.algebra import Shape
from kernelgen.ir.errors import Refused
from kernelgen.ir.nodes import OwnKernel
from kernelgen.ir.tensors import Tensor, primitive
from kernelgen.ir.views import expand_to, pick

_LEAST_PROBABILITY = 1e-7


@primitive
class Coupled(OwnKernel):
    """The probability of each class, from the probability in each pair of classes that the earlier one wins."""

    pairs: Tensor

    kernel = "couple"
    is_by_rows = True

    def sizes(self) -> Shape:
        return *self.pairs.shape, self.shape[1]


def _features(x: Tensor, weights: Tensor) -> Tensor:
    x.builder.require_equal(x.shape[-1], weights.shape[0], "its input has another number of features than it takes")
    return as_rows(x).to("f32")


def _affine(x: Tensor, coefficients: Tensor, intercepts: Tensor) -> Tensor:
    product = matmul(_features(x, coefficients), coefficients)
    return product + expand_to(intercepts, product.shape)


def regress_linear(n: Call, x: Tensor, coefficients: Tensor, intercepts: Tensor) -> Tensor:
    return transformed(n, _affine(x, coefficients, intercepts))


def classify_linear(n: Call, x: Tensor, coefficients: Tensor, intercepts: Tensor, labels: Tensor) -> tuple[Tensor, ...]:
    scores = _affine(x, coefficients, intercepts)
    if scores.shape[1] == 1 and labels.count == 2:
        return either_label(scores > 0, labels), of_both_classes(n, scores, 1)
    return best_label(scores, labels), transformed(n, scores)


def _kernel_values(n: Call, x: Tensor, vectors: Tensor | None, parameters: Tensor | None) -> Tensor:
    """By row and support vector. A linear kernel has none, as they are multiplied into the coefficients."""
    kind = n.choice("kernel_type", ("LINEAR", "POLY", "RBF", "SIGMOID"), "LINEAR")
    if kind == "LINEAR":
        return x
    if not (vectors and parameters and parameters.count == 2):
        raise Refused(f"the kernel {kind} needs support vectors, gamma and coef0")
    x = _features(x, vectors)
    gamma, coef0 = pick(parameters, 0, 0), pick(parameters, 0, 1)
    if kind == "RBF":
        return (squared_distances(x, vectors) * -gamma).apply("exp")
    inner = matmul(x, vectors) * gamma + coef0
    return inner.apply("tanh") if kind == "SIGMOID" else power(n, inner, n.builder.like(n.get("degree", 0.0), inner))


def regress_svm(
    n: Call, x: Tensor, coefficients: Tensor, rho: Tensor, vectors: Tensor | None, parameters: Tensor | None
) -> Tensor:
    y = _affine(_kernel_values(n, x, vectors, parameters), coefficients, rho)
    return where(y > 0, 1, n.builder.like(-1, y)) if n["one_class"] else y


def classify_svm(
    n: Call,
    x: Tensor,
    coefficients: Tensor,
    rho: Tensor,
    vectors: Tensor | None,
    parameters: Tensor | None,
    labels: Tensor,
    ballots: Tensor | None,
    prob_a: Tensor | None,
    prob_b: Tensor | None,
) -> tuple[Tensor, Tensor]:
    """Each pair of classes has a column of coefficients, and votes for the earlier class if its decision is positive.

    The pair's row of `ballots` has 1 for the earlier class, and −1 for the later. The votes decide the label, even
    where another class is more probable. With no ballots, each column is the score of one class.
    """
    decisions = _affine(_kernel_values(n, x, vectors, parameters), coefficients, rho)
    if not ballots:
        return best_label(decisions, labels), transformed(n, decisions)
    rows, pairs = decisions.shape
    classes = labels.count
    n.builder.require_equal(2 * pairs, classes * (classes - 1), "it needs a decision for each pair of classes")
    if pairs == 1:
        label = either_label(~(decisions > 0), labels)
    else:
        as_the_later = iota(n.builder, classes).to("f32")  # the votes of a class if no decision is positive
        label = best_label(matmul((decisions > 0).to("f32"), ballots) + as_the_later, labels)
    if prob_a and prob_b:
        odds = decisions * expand_to(prob_a, decisions.shape) + expand_to(prob_b, decisions.shape)
        wins = clip((-odds).apply("logistic"), _LEAST_PROBABILITY, 1 - _LEAST_PROBABILITY)
        return label, transformed(n, n.builder.add(Coupled(wins, shape=(rows, classes), dtype="f32")))
    if pairs == 1:
        return label, of_both_classes(n, decisions, 0 if transform_of(n) == "NONE" else 1)
    return label, transformed(n, decisions)
