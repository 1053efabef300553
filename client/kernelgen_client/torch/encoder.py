"""`nn.TransformerEncoder` as eager PyTorch runs it for inference.

Eager PyTorch leaves the padding out, by way of a nested tensor, and gives zeros there. A tracer cannot follow that, so
PyTorch's `forward` computes the padding when it is traced. Our traces get another `forward`, which masks it.
"""

import math
import threading
import types
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from unittest import mock

import torch
from torch import Tensor, nn
from torch._dynamo.symbolic_convert import InstructionTranslator
from torch.nn import functional

from kernelgen_client.torch import guards

_FORWARD: Any = nn.TransformerEncoder.forward
_pytorchs = types.FunctionType(_FORWARD.__code__, _FORWARD.__globals__)  # a copy, which Dynamo does not redirect
_exporting = threading.RLock()


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _is_our_trace() -> bool:
    """Whether it is for `optimize`, `export` or our backend. Other backends get PyTorch's own code."""
    if guards.is_ours():
        return True
    try:
        backend = InstructionTranslator.current_tx().output.compiler_fn
    except AttributeError:  # Dynamo is not tracing
        return False
    return getattr(backend, "__name__", None) == "kernelgen"


def _leaves_padding_out(encoder: Any, src: Tensor, mask: Tensor | None) -> bool:
    """The conditions of eager PyTorch that do not depend on the padding's values."""
    first = encoder.layers[0]
    if torch.is_grad_enabled() and (src.requires_grad or any(x.requires_grad for x in first.parameters())):
        return False
    is_allowed = torch.backends.mha.get_fastpath_enabled() and getattr(encoder, "use_nested_tensor", False)
    is_plain = src.dim() == 3 and not src.is_nested and mask is None and not torch.is_autocast_enabled()
    return is_allowed and is_plain and not first.training


def _forward(
    self: Any,
    src: Tensor,
    mask: Tensor | None = None,
    src_key_padding_mask: Tensor | None = None,
    is_causal: bool | None = None,
) -> Any:
    if src_key_padding_mask is None or not _is_our_trace() or not _leaves_padding_out(self, src, mask):
        return _pytorchs(self, src, mask, src_key_padding_mask, is_causal)
    added: Any = functional._canonical_mask(src_key_padding_mask, "src_key_padding_mask", None, "mask", src.dtype)
    is_token = added == 0
    is_dropped = torch.arange(src.shape[1], device=src.device) >= is_token.sum(1, keepdim=True)
    if getattr(self, "mask_check", True):  # then nothing is dropped unless every row has its padding at the end
        is_dropped = is_dropped & (is_dropped != is_token).all()
    else:
        added = torch.zeros_like(added)
    added = added.masked_fill(is_dropped, -math.inf)
    output = src.masked_fill(is_dropped[..., None], 0)
    for layer in self.layers:
        output = layer(output, src_mask=None, is_causal=bool(is_causal), src_key_padding_mask=added)
    output = output.masked_fill(is_dropped[..., None], 0)
    return output if self.norm is None else self.norm(output)


@contextmanager
def masking_padding() -> Iterator[None]:
    """For `torch.export`, which runs a module's code without Dynamo."""
    with _exporting, mock.patch.object(nn.TransformerEncoder, "forward", _forward):
        yield


_FORWARD._torchdynamo_inline = _forward  # Dynamo traces this in its place; eager calls and TorchScript do not see it
