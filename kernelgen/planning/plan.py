"""The graph compiler from end to end. It uses no LLVM."""

from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from typing import Any

from kernelgen.config.errors import Unsupported
from kernelgen.config.graph import GraphConfig
from kernelgen.config.sized import SizeHint
from kernelgen.graph.lowering import lower
from kernelgen.graph.numbering import NodeNumbering
from kernelgen.hardware.targets import Target
from kernelgen.ir import algebra
from kernelgen.ir.errors import NeedsValues, Refused
from kernelgen.ir.graphs import Graph
from kernelgen.ir.printing import text_of
from kernelgen.ir.verifying import verify
from kernelgen.passes import PASSES, run_passes
from kernelgen.passes.options import PassOptions
from kernelgen.passes.probe_layers import probed_layers
from kernelgen.planning.manifest import assembled
from kernelgen.planning.planner import Planner
from kernelgen.planning.writer import StepWriter

MOST_PLACES = 100  # in one refusal


def plan(
    config: GraphConfig, target: Target, unfused: Collection[int] = (), on_kernel: Callable[[str], None] | None = None
) -> dict[str, Any]:
    """JSON with the `kernels`' configs, the table's `words`, `relocations` and `data`, and the manifest's `model`.

    `at_load` has the numbers of the kernels that run in that section. The products of the `unfused` nodes get steps
    of their own. If the config must hold the values of some weights or inputs as constants, there is only `needs`.
    `on_kernel` gets each kernel's config as soon as it is known.
    """
    options = PassOptions.of(config, target, unfused)
    try:
        with _as_unsupported(config):
            lowered = lower(config)
            graph = run_passes(lowered, options)
            verify(graph)
            _set_typical_sizes(config, lowered)
            _set_typical_sizes(config, graph)
            with graph.builder.scope([]):
                planner = Planner(graph, options, StepWriter(on_kernel))
                planned = assembled(graph, config, planner.storage, planner.writer)
            if config.probe:
                planned["model"]["layers"] = probed_layers(graph)
            return planned
    except NeedsValues as error:
        return {"needs": error.names}


def explain_passes(config: GraphConfig, target: Target) -> list[tuple[str, str | None]]:
    """The graph as text after lowering and after each pass, or None after a pass that changed nothing."""
    with _as_unsupported(config):
        graph = lower(config)
        texts: list[tuple[str, str | None]] = [("lowering", text_of(graph))]
        for each in PASSES:
            changed = each(graph, PassOptions.of(config, target))
            verify(changed)
            texts.append((each.__name__, None if changed is graph else text_of(changed)))
            graph = changed
    return texts


@contextmanager
def _as_unsupported(config: GraphConfig) -> Iterator[None]:
    try:
        yield
    except Refused as error:
        numbering = NodeNumbering(config.nodes)
        places = [("config", *numbering.location(node)) for node in dict.fromkeys(error.nodes[:MOST_PLACES])]
        raise Unsupported(("config", "nodes"), str(error), places) from None
    except RecursionError:
        raise Unsupported(("config", "nodes"), "a chain of views or sizes is too long") from None


def _set_typical_sizes(config: GraphConfig, graph: Graph) -> None:
    """Only planning may ask for these, since it chooses among plans that all give the same results."""
    for given, x in zip(config.inputs, graph.inputs, strict=True):
        for axis, (declared, size) in enumerate(zip(given.shape, x.shape, strict=True)):
            if atom := algebra.as_atom(size):
                hint = config.sizes.get(declared, SizeHint()) if isinstance(declared, str) else SizeHint()
                length = 128 if x.rank < 4 else 224
                atom.usual = hint.typical or (1 if axis == 0 else length)
