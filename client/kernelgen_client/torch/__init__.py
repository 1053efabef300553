"""Runs a PyTorch model on the graph compiler. Importing this registers the backend "kernelgen" for `torch.compile`.

fast = optimize(model, example_inputs)
print(report(fast))
"""

from collections.abc import Iterable, Mapping
from typing import Any, TypeVar

try:
    import torch
    from torch import nn
except ModuleNotFoundError as error:
    error.add_note("kernelgen_client.torch needs PyTorch: install the package with its extra, [torch]")
    raise

from kernelgen_client import ArgumentError, Client, ConfigError
from kernelgen_client.fetching.files import StrPath
from kernelgen_client.onnx.sources import BuildOptions
from kernelgen_client.tolerance.choice import PrecisionChoice
from kernelgen_client.torch.backend import kernelgen
from kernelgen_client.torch.encoder import masked_in_export
from kernelgen_client.torch.model import Arguments, Forward, optimised
from kernelgen_client.torch.reports import Entry, Report
from kernelgen_client.torch.settings import SharedSettings, compression
from kernelgen_client.torch.tolerance import choose_level, outputs_of
from kernelgen_client.torch.weights import move_to_file

__all__ = ["Entry", "Report", "export", "offload", "optimize", "report"]

M = TypeVar("M", bound=nn.Module)

if "kernelgen" not in torch.compiler.list_backends():  # an installed package has an entry point for it
    torch._dynamo.register_backend(kernelgen)


def optimize(
    model: M,
    example_inputs: Any,
    *,
    precision: str | None = None,
    tolerance: float | None = None,
    samples: Iterable[Any] | None = None,
    weights: str | Mapping[str, Any] | None = None,
    padding: str | None = None,
    client: Client | None = None,
) -> M:
    """Return a copy of `model` for inference, of the same class. `model` is not changed.

    `example_inputs` is a tuple of positional arguments, a mapping of keyword arguments, or the one argument.
    `precision` is a session's. By default each call follows `torch.get_float32_matmul_precision()`.
    `tolerance` chooses it by the error on `samples`, a list of calls like `example_inputs`, which is the default.
    `weights` compresses the linear layers' weights, as for a session: a type such as "s8", or a mapping of options.
    With `padding="skip"`, positions that the attention mask hides are not computed, and are 0 in the results.
    """
    args, kwargs = _arguments(model, example_inputs)
    calls = _samples(model, example_inputs, samples, tolerance, precision)
    settings = SharedSettings(client, weights, Report(), padding, "highest" if calls else precision)
    settings.check()
    fast = optimised(model, settings)
    settings.needs_service = True
    if tolerance is not None:
        exact = fast
        if weights is not None:
            exact = optimised(model, SharedSettings(client, None, Report(), padding, "highest"))
        settings.report.choice = choose_level(fast, settings, calls, outputs_of(exact, calls), float(tolerance))
    fast(*args, **kwargs)
    settings.needs_service = False
    if settings.skips_padding and not settings.has_mask:
        raise ConfigError(
            'padding="skip" needs an attention mask that depends on an input, and the call with example_inputs has none'
        )
    return fast


def report(model: nn.Module) -> Report:
    """Tell what `optimize` replaced in the model that it returned, and why it left the rest."""
    return _settings(model).report


def offload(model: nn.Module) -> None:
    """Frees the memory of an optimised model's parameters, which calls do not read once they are packed.

    They move to a file in the client's cache folder, and stay usable. Workspaces that no call is using are freed too.
    """
    settings = _settings(model)
    move_to_file(model.parameters(), settings.client.cache_dir)
    for runner in list(settings.runners.values()):
        runner.release()


def export(
    model: nn.Module,
    example_inputs: Any,
    path: StrPath,
    *,
    precision: str | None = None,
    tolerance: float | None = None,
    samples: Iterable[Any] | None = None,
    weights: str | Mapping[str, Any] | None = None,
    padding: str | None = None,
    cache: str | None = None,
    targets: str | Iterable[str] | None = None,
    client: Client | None = None,
) -> PrecisionChoice | None:
    """Writes a .kgm file, which `kernelgen_client.onnx.InferenceSession` runs without PyTorch.

    The options are those of `optimize`, but `tolerance` chooses a level for each layer. It returns that choice.
    `cache` is the type of a decoder's KV cache, as for a session.
    """
    from kernelgen_client.onnx import compile_model
    from kernelgen_client.torch.exporting import feed_of, source_of

    arguments = _arguments(model, example_inputs)
    calls = _samples(model, example_inputs, samples, tolerance, precision)
    settings = SharedSettings(client, None, Report(), padding, precision)
    with masked_in_export():
        source = source_of(optimised(model, settings), arguments)
    options: dict[str, Any] = {"weights": compression(weights), "padding": padding, "cache": cache}
    if calls:
        options |= {"tolerance": tolerance, "samples": [feed_of(model, call) for call in calls]}
    else:
        options["precision"] = settings.precision
    return compile_model(source, path, targets=targets, client=client, **options)


def _samples(
    model: nn.Module, example_inputs: Any, samples: Any, tolerance: float | None, precision: str | None
) -> list[Arguments]:
    """The calls on which to measure the error. With no tolerance there are none."""
    BuildOptions(precision=precision, tolerance=tolerance, samples=samples if tolerance is None else None)  # to check
    if tolerance is None:
        return []
    if samples is None:
        samples = [example_inputs]
    if isinstance(samples, torch.Tensor | Mapping | tuple | str) or not isinstance(samples, Iterable):
        raise ArgumentError(f"samples: expected a list of calls like example_inputs, got a {type(samples).__name__}")
    calls = [_arguments(model, sample) for sample in samples]
    if not calls:
        raise ArgumentError("samples: the list is empty, and `tolerance` needs at least one call")
    return calls


def _arguments(model: object, example_inputs: Any) -> Arguments:
    if not isinstance(model, nn.Module):
        raise ArgumentError(f"model: expected a torch.nn.Module, got {type(model).__name__}")
    if isinstance(example_inputs, Mapping):
        return (), dict(example_inputs)
    args = example_inputs if type(example_inputs) is tuple else (example_inputs,)
    return args, {}


def _settings(model: nn.Module) -> SharedSettings:
    forward = getattr(model, "forward", None)
    if not isinstance(forward, Forward):
        raise ArgumentError("model: expected one that optimize returned")
    return forward.settings
