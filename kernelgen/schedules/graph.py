"""The schedule of a whole model: how each of its kernels departs from the default."""

import hashlib
import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from kernelgen.config import Config
from kernelgen.config.errors import Unsupported
from kernelgen.schedules.old_formats import as_recorded

UNFUSED = {"fused": False}  # in place of a kernel's schedule: its products and the rest become steps of their own


@dataclass(frozen=True)
class GraphSchedule:
    """Only the graph's plan tells which kernels it has. One that it lacks, as after an upgrade, is passed over."""

    kernels: dict[str, dict[str, Any]] = field(default_factory=dict, hash=False)

    @classmethod
    def of(cls, given: Mapping[str, Any]) -> "GraphSchedule":
        kernels = given.get("kernels", {})
        is_table = isinstance(kernels, dict) and all(isinstance(each, dict) for each in kernels.values())
        if given.keys() - {"kernels"} or not is_table:
            raise Unsupported(("schedule",), 'a graph\'s is {"kernels": {NAME: SCHEDULE, …}}')
        return cls(dict(sorted(kernels.items())))

    @property
    def for_planning(self) -> "GraphSchedule":
        """The part that changes the steps."""
        return GraphSchedule({name: each for name, each in self.kernels.items() if each == UNFUSED})


def kernel_name(config: Config) -> str:
    """Unlike a key, it outlasts an upgrade that leaves the kernel's config as it was."""
    return name_of_canonical(config.canonical())


def name_of_canonical(config: Mapping[str, Any]) -> str:
    return hashlib.sha256(json.dumps(as_recorded(config), sort_keys=True).encode()).hexdigest()[:16]
