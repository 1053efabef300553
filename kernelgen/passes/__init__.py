"""The passes: functions from a graph to a graph, one in each file. `PASSES` has their order."""

from collections.abc import Callable

from kernelgen.ir.graphs import Graph
from kernelgen.passes.centre_exactly import centre_exactly
from kernelgen.passes.coarsen_functions import coarsen_functions
from kernelgen.passes.compress_layers import compress_layers
from kernelgen.passes.convolve_before_upsampling import convolve_before_upsampling
from kernelgen.passes.expand_composites import expand_composites
from kernelgen.passes.find_attention import find_attention
from kernelgen.passes.find_caches import find_caches
from kernelgen.passes.find_windows import find_windows
from kernelgen.passes.fold_logits import fold_logits
from kernelgen.passes.fold_requantisation import fold_requantisation
from kernelgen.passes.fuse_rotations import fuse_rotations
from kernelgen.passes.join_sizes import join_sizes
from kernelgen.passes.mark_exact_convolutions import mark_exact_convolutions
from kernelgen.passes.move_bytes import move_bytes
from kernelgen.passes.multiply_bytes import multiply_bytes
from kernelgen.passes.multiply_halves import multiply_halves
from kernelgen.passes.note_gains import note_gains
from kernelgen.passes.options import PassOptions
from kernelgen.passes.probe_layers import probe_layers
from kernelgen.passes.push_slices import push_slices
from kernelgen.passes.replace_dynamic_ranges import replace_dynamic_ranges
from kernelgen.passes.require_layouts import require_layouts
from kernelgen.passes.round_at_source import round_at_source
from kernelgen.passes.scale_after_products import scale_after_products
from kernelgen.passes.set_precision import set_precision
from kernelgen.passes.simplify_gathers import simplify_gathers
from kernelgen.passes.skip_padding import skip_padding
from kernelgen.passes.slice_batch import slice_batch
from kernelgen.passes.tie_tables import tie_tables
from kernelgen.passes.type_caches import type_caches
from kernelgen.passes.unfuse_attention import unfuse_attention
from kernelgen.passes.use_reciprocals import use_reciprocals

Pass = Callable[[Graph, PassOptions], Graph]  # one that changes nothing gives the very graph that it got

PASSES: tuple[Pass, ...] = (
    join_sizes,
    # What the products read
    replace_dynamic_ranges,
    set_precision,
    probe_layers,
    move_bytes,
    multiply_bytes,
    multiply_halves,
    tie_tables,
    compress_layers,
    # The only changes to how a result is rounded
    centre_exactly,
    scale_after_products,
    mark_exact_convolutions,
    convolve_before_upsampling,
    use_reciprocals,
    fold_requantisation,
    fold_logits,
    coarsen_functions,
    # Larger units
    find_attention,
    find_caches,
    # Less work
    fuse_rotations,
    simplify_gathers,
    push_slices,
    slice_batch,
    skip_padding,
    push_slices,  # again, into what unpacks the tokens
    find_windows,
    round_at_source,
    note_gains,
    type_caches,
    # What planning takes for granted
    unfuse_attention,
    expand_composites,
    require_layouts,
)


def run_passes(graph: Graph, options: PassOptions) -> Graph:
    for each in PASSES:
        graph = each(graph, options)
    return graph
