"""The domain `pytorch`: operators with ONNX's inputs and attributes, whose rare cases give what PyTorch gives."""

from kernelgen.graph.operators.call import Call, operator
from kernelgen.graph.operators.images import max_pool
from kernelgen.graph.operators.reductions import precise
from kernelgen.graph.primitives import reduce, where
from kernelgen.graph.rewrites import as_logits
from kernelgen.graph.tensors import Tensor

DOMAIN = "pytorch"


@operator(f"{DOMAIN}.MaxPool")
def _max_pool(n: Call, x: Tensor) -> tuple[Tensor, ...]:
    """A window with a NaN gives NaN."""
    return max_pool(n, x, "max")


@operator(f"{DOMAIN}.Softmax")
def _softmax(n: Call, x: Tensor) -> Tensor:
    """A row that is all minus infinity gives zeros, as in attention. Any other row's terms add up to at least 1."""
    y, axes = as_logits(precise(x)), [n["axis"]]
    top = reduce("larger", y, axes)
    terms = (y - where(top.eq(float("-inf")), 0, top)).apply("exp_of_negative")
    return (terms * (1 / reduce("add", terms, axes).apply("max", 1))).to(x.dtype)
