"""Traces `nn.TransformerEncoder` as eager PyTorch runs it for inference.

Eager PyTorch leaves the padding out, by way of a nested tensor, and gives zeros there. A tracer cannot follow that, so
PyTorch's `forward` computes the padding when it is traced. While we trace, another `forward` masks it.
"""

import functools
import math
import types
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any, NoReturn
from unittest import mock

import torch
from torch import Tensor, nn
from torch._dynamo.callback import callback_handler
from torch._dynamo.convert_frame import compile_lock
from torch._dynamo.exc import TensorifyScalarRestartAnalysis
from torch._dynamo.symbolic_convert import InstructionTranslator
from torch._guards import ChainedSource, Source, TracingContext
from torch.nn import functional

from kernelgen_client.torch.patches import is_ours

_FORWARD: Any = nn.TransformerEncoder.forward
_pytorchs = types.FunctionType(_FORWARD.__code__, _FORWARD.__globals__)  # a copy, which Dynamo does not redirect
_REDIRECT = "_torchdynamo_inline"  # Dynamo traces this attribute of a function in its place; calls do not see it


def _leaves_padding_out(encoder: Any, src: Tensor, mask: Tensor | None) -> bool:
    """Test those of eager PyTorch's conditions that do not depend on the padding's values."""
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
    if src_key_padding_mask is None or not _leaves_padding_out(self, src, mask):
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
def masked_in_export() -> Iterator[None]:
    """`torch.export` runs a module's code without Dynamo, so the method itself is replaced. Only our trace masks."""

    @functools.wraps(_FORWARD)
    def forward(*args: Any, **kwargs: Any) -> Any:
        return (_forward if is_ours() else _FORWARD)(*args, **kwargs)

    with compile_lock, mock.patch.object(nn.TransformerEncoder, "forward", forward):
        yield


def masked_in_dynamo() -> AbstractContextManager[object]:
    """The caller holds Dynamo's lock, so no other trace sees this."""
    return mock.patch.object(_FORWARD, _REDIRECT, _forward, create=True)


def correct_trace() -> None:
    """See that the graph which Dynamo is compiling masks the padding, and that its guards outlast the redirection."""
    context = TracingContext.get()
    if _FORWARD.__code__ in context.traced_code and not hasattr(_FORWARD, _REDIRECT):
        _trace_again()
    if _forward.__code__ in context.traced_code:
        output = InstructionTranslator.current_tx().output
        guards = context.guards_context.dynamo_guards
        for guard in list(guards):
            if _is_redirected(guard.originating_source, output):
                guards.inner.discard(guard)


def _trace_again() -> NoReturn:
    """`torch.compile` first calls a backend after its trace. Redirect until this compilation ends, and restart it."""
    stack = ExitStack()

    def restore(_: object) -> None:
        stack.close()
        # Dynamo is walking the old list, so that must stay as it is.
        callback_handler.end_callbacks = [x for x in callback_handler.end_callbacks if x is not restore]

    stack.enter_context(masked_in_dynamo())
    callback_handler.register_end_callback(restore)
    InstructionTranslator.current_tx().speculation_log.clear()
    raise TensorifyScalarRestartAnalysis  # the one kind of restart that a backend may ask for


def _is_redirected(source: Source, output: Any) -> bool:
    """True if this source reaches its value through our `forward`."""
    while isinstance(source, ChainedSource):
        if getattr(source, "member", None) == _REDIRECT and output.resolve_source_value(source) is _forward:
            return True
        source = source.base
    return False
