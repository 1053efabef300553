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
from kernelgen_client.torch.backend import kernelgen
from kernelgen_client.torch.encoder import masked_in_export
from kernelgen_client.torch.model import Arguments, Forward, optimised
from kernelgen_client.torch.reports import Entry, Report
from kernelgen_client.torch.settings import SharedSettings, compression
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
    weights: str | Mapping[str, Any] | None = None,
    padding: str | None = None,
    client: Client | None = None,
) -> M:
    """Return a copy of `model` for inference, of the same class. `model` is not changed.

    `example_inputs` is a tuple of positional arguments, a mapping of keyword arguments, or the one argument.
    `precision` is a session's. By default each call follows `torch.get_float32_matmul_precision()`.
    `weights` compresses the linear layers' weights, as for a session: a type such as "s8", or a mapping of options.
    With `padding="skip"`, positions that the attention mask hides are not computed, and are 0 in the results.
    """
    args, kwargs = _arguments(model, example_inputs)
    settings = SharedSettings(client, weights, Report(), padding, precision)
    settings.check()
    fast = optimised(model, settings)
    settings.needs_service = True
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
    weights: str | Mapping[str, Any] | None = None,
    padding: str | None = None,
    targets: str | Iterable[str] | None = None,
    client: Client | None = None,
) -> None:
    """Writes a .kgm file, which `kernelgen_client.onnx.InferenceSession` runs without PyTorch."""
    from kernelgen_client.onnx import compile_model
    from kernelgen_client.torch.exporting import source_of

    arguments = _arguments(model, example_inputs)
    settings = SharedSettings(client, None, Report(), padding, precision)
    with masked_in_export():
        source = source_of(optimised(model, settings), arguments)
    options: dict[str, Any] = {"weights": compression(weights), "padding": padding, "precision": settings.precision}
    compile_model(source, path, targets=targets, client=client, **options)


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
