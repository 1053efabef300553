"""Everything that decides a kernel's bytes, and the key that names them. Importing this does not load LLVM."""

import hashlib
import json
import os
from collections.abc import Iterator, Mapping
from dataclasses import asdict, dataclass
from difflib import get_close_matches
from functools import cache, cached_property
from importlib.metadata import version
from typing import Any, NamedTuple

from kernelgen import schedules
from kernelgen.config import Config
from kernelgen.config.errors import Unsupported
from kernelgen.hardware.targets import TARGETS, Target
from kernelgen_client import contract

ABI = 1


def _sources(root: str) -> Iterator[tuple[str, bytes]]:
    """Each Python file's name below that folder, and its text. A checkout's line ends do not count."""
    for folder, subfolders, names in os.walk(root):
        subfolders[:] = sorted(set(subfolders) - {"__pycache__"})
        for path in (os.path.join(folder, name) for name in sorted(names) if name.endswith(".py")):
            with open(path, "rb", buffering=0) as file:
                yield path[len(root) + 1 :].replace(os.sep, "/"), file.read().replace(b"\r\n", b"\n")


@cache
def _digests() -> tuple[str, str]:
    kernels, graphs = (hashlib.sha256(version(package).encode()) for package in ("llvmlite", "onnx"))
    for root in (os.path.dirname(os.path.dirname(__file__)), os.path.dirname(contract.__file__)):
        for name, source in _sources(root):
            digest = graphs if name.startswith(("graph/", "passes/", "planning/")) else kernels
            digest.update(json.dumps([name, len(source)]).encode() + source)
    graphs.update(kernels.digest())
    return kernels.hexdigest(), graphs.hexdigest()


def compiler_digest(*, graphs: bool = True) -> str:
    """Hashes the compiler's source and llvmlite's version, which fixes LLVM's. With `graphs`, onnx's version and the
    graph compiler count too."""
    of_kernels, of_graphs = _digests()
    return of_graphs if graphs else of_kernels


def find_target(name: str) -> Target:
    if target := TARGETS.get(name.lower()):
        return target
    packed, host = (TARGETS.get(part) for part in name.lower().partition("@")[::2])
    if packed and host and not (packed.is_gpu or host.is_gpu):
        return packed.packing_on(host)
    nearest = "".join(f"; did you mean {match!r}?" for match in get_close_matches(name.lower(), TARGETS, 1))
    raise Unsupported(("target",), f"unknown target {name[:40]!r} (the targets are {', '.join(TARGETS)}){nearest}")


class Built(NamedTuple):
    manifest: dict[str, Any]
    image: bytes


@dataclass(frozen=True)
class Recipe:
    config: Config
    target: Target
    schedule: schedules.Schedule

    @classmethod
    def candidates(cls, config: Config, target: str | Target) -> list["Recipe"]:
        """One recipe for each schedule worth trying, best guess first."""
        found = find_target(target) if isinstance(target, str) else target
        return [cls(config, found, schedule) for schedule in schedules.candidates(config, found)]

    @classmethod
    def of(cls, config: Config, target: str | Target, schedule: Mapping[str, Any] | None = None) -> "Recipe":
        """The recipe with this schedule, which must be one of the candidates, or else with the best guess."""
        found = find_target(target) if isinstance(target, str) else target
        for candidate in schedules.candidates(config, found):
            if isinstance(candidate, schedules.GraphSchedule):  # `planning.tuning` checks the rest
                return cls(config, found, schedules.GraphSchedule.of(schedule or {}))
            if schedule is None or schedules.is_named_by(candidate, schedule):
                return cls(config, found, candidate)
        raise Unsupported(("schedule",), "not one of the candidate schedules for this config and target")

    @cached_property
    def key(self) -> str:
        parts = {
            "abi": ABI,
            "calling_convention": self.target.calling_convention,
            "compiler": compiler_digest(graphs=self.config.op == "graph"),
            "config": self.config.canonical(),
            "schedule": schedules.decisions(self.schedule),
            "target": asdict(self.target),
        }
        return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()

    def manifest(self, image: bytes, entries: Mapping[str, int]) -> dict[str, Any]:
        """The fields that every artifact has."""
        return {
            "key": self.key,
            "abi": ABI,
            "config": self.config.canonical(),
            "target": self.target.name,
            "arch": self.target.machine.arch,
            "features": list(self.target.machine.features),
            "calling_convention": self.target.machine.calling_convention,
            "schedule": asdict(self.schedule),
            "code_size": len(image),
            "entries": dict(entries),
            **self.config.signature().describe(),
        }
