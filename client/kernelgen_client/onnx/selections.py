"""Which outputs a call asks for. Programs ask for the same in every call, so the answer is kept."""

from collections.abc import Collection, Sequence
from typing import NamedTuple

from kernelgen_client.contract.frames import SPARABLE_OUTPUTS
from kernelgen_client.errors import ArgumentError, ArgumentTypeError
from kernelgen_client.models.labels import Labels, Presenter

_MOST_KEPT = 64


class Selection(NamedTuple):
    places: list[int] | None  # among the model's outputs. None stands for all, in their order
    unwanted: int  # a bit for each of the others
    presenters: list[tuple[int, Presenter]]  # of those that are texts or maps, by their places


class Selections:
    def __init__(self, outputs: Sequence[str], labels: Labels) -> None:
        self.all = Selection(None, 0, labels.presenters(outputs))
        self._count = len(outputs)  # a model may list one several times
        self._places = {name: place for place, name in enumerate(outputs)}
        self._kept: dict[tuple[str, ...], Selection] = {}

    def of(self, names: Sequence[str]) -> Selection:
        if not isinstance(names, str):
            try:
                return self._kept[tuple(names)]
            except (KeyError, TypeError):
                pass
        selection = self._new(names)
        if len(self._kept) < _MOST_KEPT:
            self._kept[tuple(names)] = selection
        return selection

    def _new(self, names: Sequence[str]) -> Selection:
        if not isinstance(names, Collection) or isinstance(names, str):
            raise ArgumentTypeError(self._expected(names))
        if not all(isinstance(name, str) and name in self._places for name in names):
            raise ArgumentError(self._expected(names))
        places = [self._places[name] for name in names]
        unwanted = sum(1 << place for place in range(min(self._count, SPARABLE_OUTPUTS)) if place not in places)
        return Selection(places, unwanted, [each for each in self.all.presenters if each[0] in places])

    def _expected(self, names: object) -> str:
        return f"output_names: expected a list of some of {list(self._places)}, got {names!r}"
