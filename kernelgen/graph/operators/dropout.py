"""`Dropout`, which some models leave on for inference."""

from kernelgen.graph.operators.call import Call, operator
from kernelgen.graph.operators.randomness import uniform
from kernelgen.graph.operators.reductions import precise
from kernelgen.graph.primitives import full, is_zero, where
from kernelgen.graph.values import require_all
from kernelgen.ir.tensors import Tensor
from kernelgen.ir.views import reshape


@operator("Dropout")
def _dropout(n: Call, x: Tensor, ratio: Tensor | None = None, training: Tensor | None = None) -> tuple[Tensor, Tensor]:
    share = reshape(ratio, ()).to("f32") if ratio else n.builder.scalar(0.5, "f32")
    if training:
        share = where(reshape(training, ()), share, 0)
    if not training or is_zero(share):
        return x, full(n.builder, x.shape, 1, "bool" if n.opset >= 10 else x.dtype)
    require_all((share >= 0) & (share < 1), "its ratio must be at least 0, and less than 1")
    kept = uniform(n, x.shape) >= share
    y = precise(x)
    return (y * kept.to(y.dtype) * (1 / (1 - share.to(y.dtype)))).to(x.dtype), kept
