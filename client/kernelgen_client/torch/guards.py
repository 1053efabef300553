"""Which calls a graph of Dynamo's serves. Dynamo decides that, but for the few corrections that are here."""

import functools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import torch
import torch.fx.experimental._config as shape_config
from torch import Tensor
from torch._dynamo.guards import GuardBuilder
from torch._guards import Guard, TracingContext
from torch._prims_common import is_contiguous_or_false
from torch._subclasses import fake_impls

from kernelgen_client.torch.nodes import known

_is_ours = ContextVar("is_ours", default=False)  # whether the trace is for `optimize`, `export` or the backend
Undo = Callable[[], None]


def is_ours() -> bool:
    return _is_ours.get()


@contextmanager
def ours() -> Iterator[None]:
    token = _is_ours.set(True)
    try:
        yield
    finally:
        _is_ours.reset(token)


def tracing(*, ones_are_free: bool, may_break: bool = False) -> Callable[[], Undo]:
    """A function that sets Dynamo up for this thread, and gives one that undoes it.

    Dynamo fixes a size that is 0 or 1 in the example, and keeps any other from becoming so. Where `ones_are_free`, it
    takes the general way through PyTorch's own ops instead, and guards only what the model's code asks about.
    """
    dynamo: Any = torch._dynamo.config
    patches = (
        dynamo._make_closure_patcher(
            specialize_float=True, allow_rnn=True, skip_nnmodule_hook_guards=False, suppress_errors=may_break
        ),
        shape_config._make_closure_patcher(use_duck_shape=False, backed_size_oblivious=ones_are_free),  # type: ignore[attr-defined]
    )

    def begin() -> Undo:
        token, first, second = _is_ours.set(True), patches[0](), patches[1]()

        def undo() -> None:
            first(), second()
            _is_ours.reset(token)

        return undo

    return begin


def fix_ones(tensor: Tensor) -> None:
    """Only a batch of 1 stays free. Any other 1 is most likely there to be broadcast, or is a decoder's one token."""
    for size in tensor.shape[1:]:
        if isinstance(size, torch.SymInt) and size.node.hint == 1:
            int(size)


def correct_guards() -> None:
    """Of the graph that Dynamo is compiling."""
    guards = TracingContext.get().guards_context.dynamo_guards
    for guard in list(guards):
        if guard.create_fn in (GuardBuilder.CONSTANT_MATCH, GuardBuilder.EQUALS_MATCH):
            guards.add(Guard(guard.originating_source, _same_zeros), collect_debug_stack=False)
        elif guard.create_fn is GuardBuilder.GLOBAL_STATE and _is_ours.get():
            guards.inner.discard(guard)
            guards.add(Guard(guard.originating_source, _same_state), collect_debug_stack=False)


def _has_zero(value: object) -> bool:
    if isinstance(value, list | tuple):
        return any(map(_has_zero, value))
    return isinstance(value, complex) or (isinstance(value, float) and value == 0)


def _same_zeros(builder: Any, guard: Guard) -> None:
    """0.0 and -0.0 are equal, and give different results."""
    if _has_zero(value := builder.get(guard)):
        text = repr(value)
        builder.get_guard_manager(guard).add_lambda_guard(lambda x: repr(x) == text, [f"{guard.name} is {text}"], None)


def _same_state(builder: Any, _: Guard) -> None:
    """PyTorch's global state but for the number of threads, which a part reads at each call."""
    manager = builder.check_fn_manager
    state = manager.global_state = manager.output_graph.global_state_guard
    builder.guard_manager.root.add_lambda_guard(
        lambda _: state.check() or state.reason().split() == ["num_threads"], ["the global state is the same"], None
    )


def _without_guards(convolve: Callable[..., Any]) -> Callable[..., Any]:
    """A fake convolution asks which library would run it, and the answer comes with guards such as `batch < 16`."""

    @functools.wraps(convolve)
    def fake(mode: Any, op: Any, *args: Any, **kwargs: Any) -> Any:
        if not (_is_ours.get() and mode.shape_env and len(args) == 9):
            return convolve(mode, op, *args, **kwargs)
        x, weight, *_, transposed, _, groups = args
        list(map(int, weight.shape))  # a kernel is built for one window
        torch._check(x.shape[1] == (weight.shape[0] if transposed else weight.shape[1] * groups))
        with mode.shape_env.suppress_guards():
            return convolve(mode, op, *args, **kwargs)

    return fake


def _with_dense_rows(multiply: Callable[..., Any]) -> Callable[..., Any]:
    """Rows with gaps between them would be traced as a batch of products, or with a guard on the batch's size."""

    @functools.wraps(multiply)
    def matmul(x: Tensor, y: Tensor, **options: Any) -> Any:
        if _is_ours.get() and x.ndim > 2 and y.ndim == 2 and not is_contiguous_or_false(x):
            x = x.clone(memory_format=torch.contiguous_format)
        return multiply(x, y, **options)

    return matmul


def _attend(query: Tensor, key: Tensor, value: Tensor, attn_mask: Tensor | None = None, *more: Any, **rest: Any) -> Any:
    """PyTorch compares a mask's batch with the queries' before it allows 1, which leaves a guard."""
    if (
        _is_ours.get()
        and attn_mask is not None
        and attn_mask.ndim == query.ndim == 4
        and known(attn_mask.shape[0]) == 1
    ):
        attn_mask = attn_mask.expand(query.shape[0], -1, -1, -1)
    return _ATTENTION._op_dk(_COMPOSITE, query, key, value, attn_mask, *more, **rest)


_FAKES, _CONVOLUTION = fake_impls.op_implementations_dict, torch.ops.aten.convolution.default
_FAKES[_CONVOLUTION] = _without_guards(_FAKES[_CONVOLUTION])
_MATMUL, _COMPOSITE = torch.ops.aten.matmul.default, torch._C.DispatchKey.CompositeImplicitAutograd
_MATMUL.py_kernels[_COMPOSITE] = _with_dense_rows(_MATMUL.py_kernels[_COMPOSITE])
_MATMUL._dispatch_cache.clear()
_ATTENTION = torch.ops.aten.scaled_dot_product_attention.default
_ATTENTION.py_impl(_COMPOSITE)(_attend)
