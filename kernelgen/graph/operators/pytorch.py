"""The domain `pytorch`: operators with ONNX's inputs and attributes, whose rare cases give what PyTorch gives."""

from kernelgen.graph.operators.call import Call, operator
from kernelgen.graph.operators.images import max_pool
from kernelgen.graph.operators.reductions import precise, softmax
from kernelgen.ir.tensors import Tensor

DOMAIN = "pytorch"


@operator(f"{DOMAIN}.MaxPool")
def _max_pool(n: Call, x: Tensor) -> tuple[Tensor, ...]:
    """A window with a NaN gives NaN."""
    return max_pool(n, x, "max")


@operator(f"{DOMAIN}.Softmax")
def _softmax(n: Call, x: Tensor) -> Tensor:
    """A row that is all minus infinity gives zeros, as in attention."""
    return softmax(precise(x), [n["axis"]], empty_rows_are_zero=True).to(x.dtype)
