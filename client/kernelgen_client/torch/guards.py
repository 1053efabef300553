"""Decides which calls a traced graph serves, where Dynamo's own guards would be too strict or too lax."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
import torch.fx.experimental._config as shape_config
from torch import Tensor
from torch._dynamo.guards import GuardBuilder
from torch._guards import Guard, TracingContext
from torch.fx import Graph

from kernelgen_client.torch.nodes import example, is_view, op_name
from kernelgen_client.torch.patches import is_ours, our_trace


@contextmanager
def tracing(*, ones_are_free: bool, may_break: bool = False) -> Iterator[None]:
    """Set PyTorch up for a trace of `optimize` or `export`. The settings hold for this thread alone.

    Dynamo fixes a size that is 0 or 1 in the example, and keeps any other from becoming so. Where `ones_are_free`, it
    takes the general way through PyTorch's own ops instead, and guards only what the model's code asks about.
    """
    with (
        torch._dynamo.config.patch(
            specialize_float=True, allow_rnn=True, skip_nnmodule_hook_guards=False, suppress_errors=may_break
        ),
        shape_config.patch(use_duck_shape=False, backed_size_oblivious=ones_are_free),  # type: ignore[attr-defined]
        our_trace(),
    ):
        yield


def fix_ones(tensor: Tensor) -> None:
    """Fix each size of 1 but the batch. It is most likely there to be broadcast, or is a decoder's one token."""
    for size in tensor.shape[1:]:
        if isinstance(size, torch.SymInt) and size.node.hint == 1:
            int(size)


def join_batches(graph: Graph) -> None:
    """Guard that a mask which is read as `mask[arange(batch), …]` has just that many rows, if it has in this call.

    Transformers reads its masks so. The two sizes are otherwise unrelated, and the batch could not be taken in slices.
    """
    for node in graph.find_nodes(op="call_function", target=torch.ops.aten.index.Tensor):
        source, index = node.all_input_nodes[:2]
        mask = example(source)
        if mask.dtype != torch.bool or node.args[1][0] is None:
            continue
        while is_view(index):
            index = index.all_input_nodes[0]
        if op_name(index) != "arange":
            continue
        rows = mask.shape[0]
        batch = example(index).shape[0]
        if isinstance(rows, torch.SymInt) and isinstance(batch, torch.SymInt) and rows.node.hint == batch.node.hint:
            bool(rows == batch)  # which guards it


def correct_guards() -> None:
    """Correct the guards of the graph that Dynamo is compiling."""
    guards = TracingContext.get().guards_context.dynamo_guards
    for guard in list(guards):
        if guard.create_fn in (GuardBuilder.CONSTANT_MATCH, GuardBuilder.EQUALS_MATCH):
            guards.add(Guard(guard.originating_source, _same_zeros), collect_debug_stack=False)
        elif guard.create_fn is GuardBuilder.GLOBAL_STATE and is_ours():
            guards.inner.discard(guard)
            guards.add(Guard(guard.originating_source, _same_state), collect_debug_stack=False)


def _has_zero(value: object) -> bool:
    if isinstance(value, list | tuple):
        return any(map(_has_zero, value))
    return isinstance(value, complex) or (isinstance(value, float) and value == 0)


def _same_zeros(builder: Any, guard: Guard) -> None:
    """Guard the sign of a zero: 0.0 and -0.0 are equal, and give different results."""
    value = builder.get(guard)
    if _has_zero(value):
        text = repr(value)
        builder.get_guard_manager(guard).add_lambda_guard(lambda x: repr(x) == text, [f"{guard.name} is {text}"], None)


def _same_state(builder: Any, _: Guard) -> None:
    """Guard PyTorch's global state, but for the number of threads, which a part reads at each call."""
    manager = builder.check_fn_manager
    state = manager.global_state = manager.output_graph.global_state_guard
    builder.guard_manager.root.add_lambda_guard(
        lambda _: state.check() or state.reason().split() == ["num_threads"], ["the global state is the same"], None
    )
