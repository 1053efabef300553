"""What a search for a tolerance chose."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from kernelgen_client.kgm.shapes import Whole, check_shape

_SHAPE = {
    "precision": str,
    "mix": {str: [Whole]},
    "tolerance": float,
    "error": float,
    "samples": Whole,
    "target": str,
    "layers": Whole,
    "work": float,
    "untried": [str],
}


class PrecisionChoice(NamedTuple):
    precision: str
    mix: Mapping[str, Sequence[int]]  # empty, or the next faster level with its nodes
    tolerance: float
    error: float  # the largest of any output on any sample
    samples: int
    target: str  # on which that was measured
    layers: int = 0  # in the mix
    work: float = 0.0  # their share of all layers' work
    untried: Sequence[str] = ()  # the levels that round further on another of the targets

    @property
    def options(self) -> dict[str, Any]:
        """The arguments that give a session the same code with no search."""
        return {"precision": self.precision, "mix": self.mix}

    @classmethod
    def decode(cls, stored: Any) -> "PrecisionChoice":
        """Read the JSON of `_asdict`. Raises ValueError for any other."""
        check_shape(stored, _SHAPE, "the choice of precision")
        return cls(**{name: stored[name] for name in cls._fields})

    def __str__(self) -> str:
        text = f'tolerance {self.tolerance:g}: chose "{self.precision}"'
        for level in self.mix:
            text += f', with {self.layers} layer(s) at "{level}" ({self.work:.0%} of the work)'
        text += f"; the largest error on {self.samples} sample(s) is {self.error:.1e}, on {self.target}"
        if self.untried:
            text += f". Not tried, as another target rounds further: {', '.join(self.untried)}"
        return text
