"""Writing a model as a compiled file, and checking one."""

import os
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from typing import Any

from kernelgen_client.base_client import BaseClient
from kernelgen_client.fetching.files import StrPath
from kernelgen_client.fetching.trust import Trust
from kernelgen_client.kgm.compiling import Compilation, Cpus, check_path, shipping_targets
from kernelgen_client.kgm.opening import CompiledFile
from kernelgen_client.onnx.sources import BuildOptions, source_of
from kernelgen_client.tolerance.choice import PrecisionChoice


def compile_model(
    model: Any,
    path: StrPath,
    *,
    targets: str | Iterable[str] | None = None,
    client: BaseClient | None = None,
    cpu: Cpus = None,
    feeds: Mapping[str, Any] | Iterable[Mapping[str, Any]] = (),
    sign: Callable[[str, str], str] | None = None,
    initializers: Mapping[str, Any] | None = None,
    **build_options: Any,
) -> PrecisionChoice | None:
    """Writes the code and the packed weights for each of the `targets` to `path`, which ends with .kgm.

    `model`, `initializers` and the options are those of `InferenceSession`. By default the file runs on any CPU of
    this host's architecture. `cpu` names the CPU model whose tuned schedules to take, or one for each target; by
    default the host's.
    `feeds` has a sample of each kind of call that needs a program of its own. The code keeps the service's signatures,
    unless `sign` makes others from the digests of a request and an artifact. It returns what `tolerance` chose.
    """
    check_path(path)
    options = BuildOptions.of("compile_model", build_options)
    targets = shipping_targets(targets)
    client = client or BaseClient()
    compilation = Compilation(client, cpu, sign)
    source = source_of(model, partial(compilation.ask, target=targets[0]), initializers)
    source = options.applied_to(source, client, targets)
    samples = [feeds] if isinstance(feeds, Mapping) else list(feeds)
    compilation.write(path, source, targets, samples)
    return source.choice


def trust_for_compiled(client: BaseClient | None, compiled_key: str | Iterable[str] | None) -> Trust:
    """Who may have signed a compiled file: `compiled_key` or KERNELGEN_COMPILED_KEY, or else the client's keys."""
    if compiled_key is None and not (client and client.trust.keys):
        compiled_key = os.environ.get("KERNELGEN_COMPILED_KEY") or None
    if compiled_key is not None:
        return Trust(compiled_key)
    return client.trust if client else Trust.of()


def verify_model(
    path: StrPath, *, client: BaseClient | None = None, compiled_key: str | Iterable[str] | None = None
) -> list[str]:
    """Checks every byte of a compiled file and, given a public key, every signature. Gives its targets."""
    file = CompiledFile(path, trust_for_compiled(client, compiled_key))
    file.check_all()
    return file.index.targets
