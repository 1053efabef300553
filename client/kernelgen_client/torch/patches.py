"""Replaces three of the functions by which PyTorch traces an op, for the length of one of our own traces.

PyTorch's versions leave guards that fix a size which our code leaves free. Without these patches the results are the
same, but a new size may need a new graph. The tables are private, so they are only touched in tested versions.
"""

import warnings
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch._dynamo.convert_frame import compile_lock
from torch._prims_common import is_contiguous_or_false
from torch._subclasses import fake_impls

from kernelgen_client.torch.nodes import known

TESTED_VERSIONS = ("2.13", "2.14")
_COMPOSITE = torch._C.DispatchKey.CompositeImplicitAutograd
_is_ours = ContextVar("is_ours", default=False)

Function = Callable[..., Any]


def is_ours() -> bool:
    """True while this thread traces for `optimize`, `export` or the backend."""
    return _is_ours.get()


@contextmanager
def our_trace() -> Iterator[None]:
    """Mark this thread's trace as ours, and patch the tables until it ends.

    Dynamo's lock keeps its other traces out meanwhile. A thread that traces without Dynamo gets the original functions.
    """
    if is_ours():
        yield
        return
    with compile_lock, ExitStack() as stack:
        stack.callback(_is_ours.reset, _is_ours.set(True))
        if ".".join(torch.__version__.split(".")[:2]) in TESTED_VERSIONS:
            _patch_tables(stack)
        else:
            warnings.warn(
                f"kernelgen has been tested with PyTorch {' and '.join(TESTED_VERSIONS)}, and this is "
                f"{torch.__version__}: a new size of an input may need a new trace, or be refused by a model file",
                stacklevel=1,
            )
        yield


def _patch_tables(stack: ExitStack) -> None:
    aten = torch.ops.aten
    fakes = fake_impls.op_implementations_dict
    stack.enter_context(_replaced(fakes, aten.convolution.default, _convolve, fakes[aten.convolution.default]))
    for op, patch in ((aten.matmul.default, _multiply), (aten.scaled_dot_product_attention.default, _attend)):
        original = op.py_kernels.get(_COMPOSITE) or partial(op._op_dk, _COMPOSITE)
        stack.callback(op._dispatch_cache.clear)
        stack.enter_context(_replaced(op.py_kernels, _COMPOSITE, patch, original))
        op._dispatch_cache.clear()


@contextmanager
def _replaced(table: dict[Any, Any], key: object, patch: Function, original: Function) -> Iterator[None]:
    """Put `patch` in a table. It gets `original` as its first argument, and is only called in our trace."""

    def choose(*args: Any, **kwargs: Any) -> Any:
        return patch(original, *args, **kwargs) if is_ours() else original(*args, **kwargs)

    before = table.get(key)
    table[key] = choose
    try:
        yield
    finally:
        if before is None:
            del table[key]
        else:
            table[key] = before


def _convolve(original: Function, mode: Any, op: Any, *args: Any, **kwargs: Any) -> Any:
    """A fake convolution asks which library would run it, and the answer comes with guards such as `batch < 16`."""
    if not mode.shape_env or len(args) != len(op._schema.arguments):
        return original(mode, op, *args, **kwargs)
    x, weight, *_, transposed, _, groups = args
    shape = [int(size) for size in weight.shape]  # this fixes them: a kernel is built for one window
    torch._check(x.shape[1] == (shape[0] if transposed else shape[1] * groups))
    with mode.shape_env.suppress_guards():
        return original(mode, op, *args, **kwargs)


def _multiply(original: Function, x: Tensor, y: Tensor, **options: Any) -> Any:
    """Rows with gaps between them would be traced as a batch of products, or with a guard on the batch's size."""
    if x.ndim > 2 and y.ndim == 2 and not is_contiguous_or_false(x):
        x = x.clone(memory_format=torch.contiguous_format)
    return original(x, y, **options)


def _attend(
    original: Function, query: Tensor, key: Tensor, value: Tensor, attn_mask: Tensor | None = None, *args: Any,
    **kwargs: Any,
) -> Any:  # fmt: skip
    """PyTorch compares a mask's batch with the queries' before it allows 1, which leaves a guard."""
    if attn_mask is not None and attn_mask.ndim == query.ndim == 4 and known(attn_mask.shape[0]) == 1:
        attn_mask = attn_mask.expand(query.shape[0], -1, -1, -1)
    return original(query, key, value, attn_mask, *args, **kwargs)
