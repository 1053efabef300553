"""`optimize(tolerance=)`: the fastest level whose error on the samples is within the budget.

A module may be several graphs, and gets more for other calls. So all its layers get one level, and no mix.
"""

import copy
from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves, tree_map_only

from kernelgen_client import host_targets
from kernelgen_client.calling.arguments import Array
from kernelgen_client.onnx.sources import PRECISIONS
from kernelgen_client.tolerance.choice import PrecisionChoice
from kernelgen_client.tolerance.measures import Outputs, beyond_tolerance, check_measurable, margin, output_errors
from kernelgen_client.torch.model import Arguments
from kernelgen_client.torch.settings import SharedSettings


def outputs_of(model: nn.Module, samples: Sequence[Arguments]) -> Outputs:
    """Each call gets a copy of its sample, since it may change its arguments, as it does a KV cache."""
    detached = tree_map_only(Tensor, Tensor.detach, samples)  # another module's result cannot be copied with its graph
    results = (model(*args, **kwargs) for args, kwargs in map(copy.deepcopy, detached))
    return [[_as_array(x) for x in tree_leaves(result) if isinstance(x, Tensor)] for result in results]


def _as_array(x: Tensor) -> Array:
    return (x.float() if x.dtype == torch.bfloat16 else x).numpy(force=True)


def choose_level(
    fast: nn.Module, settings: SharedSettings, samples: Sequence[Arguments], expected: Outputs, tolerance: float
) -> PrecisionChoice:
    """Leaves the settings of the model `fast` at that level."""
    check_measurable(expected, tolerance)
    for level in reversed(PRECISIONS):
        settings.named_precision = level
        error = float(output_errors(outputs_of(fast, samples), expected).max())
        if error <= tolerance / margin(len(samples)):
            return PrecisionChoice(level, {}, tolerance, error, len(samples), host_targets()[0])
    raise beyond_tolerance(error, len(samples))
