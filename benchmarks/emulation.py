"""Sessions on a target that this host lacks. They give its results, bit for bit in integers, and not its speed."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from benchmarks.record import Unavailable
from kernelgen.building import compiler
from kernelgen.building.recipe import Recipe
from kernelgen.config import parse
from kernelgen.hardware.targets import TARGETS
from kernelgen_client import Client, host_targets
from kernelgen_client.fetching.artifact import Artifact
from kernelgen_client.loading import runtime


class Emulating(Client):
    """Builds every model in this process, for one x86 target, with AVX2's instructions in place of its own."""

    def __init__(self, target: str, **options: Any) -> None:
        if "avx2" not in host_targets():
            raise Unavailable(f"emulating {target} needs AVX2")
        super().__init__(**options)
        self._target = replace(TARGETS[target], emulated=True)

    def graph(
        self, config: Mapping[str, Any], target: str | None = None, schedule: Mapping[str, Any] | None = None
    ) -> tuple[Artifact, runtime.Runtime]:
        return Artifact(*compiler.build(Recipe.of(parse(dict(config)), self._target))), runtime.load(*self._runtime())
