"""Outputs that are texts or maps. A program gives numbers for them, and the caller keeps what those stand for."""

from collections.abc import Callable, Collection, Mapping, Sequence
from functools import cache, partial
from typing import Any, NamedTuple

import numpy as np

from kernelgen_client.calling.arguments import Array
from kernelgen_client.contract.frames import Described

Keys = Sequence[int] | Sequence[str]
Presenter = Callable[[Array], Any]
_MOST_SPELLED = 64  # keys of a map whose display is compiled
_MANY_ROWS = 16  # from which it pays to make no list for each


class Labels(NamedTuple):
    texts: Sequence[str] = ()
    in_texts: Sequence[str] = ()  # the names of the s64 tensors whose elements are places among the texts
    maps: Mapping[str, Keys] = {}  # by the name of an f32 matrix whose rows are maps: the key of each column

    def of(self, outputs: Collection[str]) -> "Labels":
        """Those that these outputs need."""
        in_texts = [name for name in self.in_texts if name in outputs]
        maps = {name: keys for name, keys in self.maps.items() if name in outputs}
        return Labels(self.texts, in_texts, maps) if in_texts else Labels(maps=maps)

    def by_output(self) -> dict[str, Keys]:
        """The texts or the keys of each."""
        return {**dict.fromkeys(self.in_texts, self.texts), **self.maps}

    def fit(self, outputs: Sequence[Described]) -> bool:
        """True if a program's outputs have the types and the widths that these labels need."""
        are_places = all(x["dtype"] == "s64" for x in outputs if x["name"] in self.in_texts)
        matrices = (x for x in outputs if x["name"] in self.maps)
        return are_places and all(x["shape"][1:] == [len(self.maps[x["name"]])] for x in matrices)

    def type_of(self, name: str) -> str | None:
        """ONNX Runtime's name for the type of an output, unless that is a tensor of numbers."""
        if name in self.maps:
            return f"seq(map({'string' if isinstance(self.maps[name][0], str) else 'int64'},tensor(float)))"
        return "tensor(string)" if name in self.in_texts else None

    def presenters(self, outputs: Sequence[str]) -> list[tuple[int, Presenter]]:
        """For each of these outputs that needs one, its place and the function that gives it ONNX Runtime's form."""
        texts = np.array(self.texts, object)
        found: dict[str, Presenter] = dict.fromkeys(self.in_texts, partial(_as_texts, texts))
        found |= {name: _as_maps(keys) for name, keys in self.maps.items()}
        return [(place, found[name]) for place, name in enumerate(outputs) if name in found]


def _as_texts(texts: Array, places: Array) -> Array:
    return texts.take(places, mode="clip") if places.ndim else texts.take([places], mode="clip").reshape(())


def _as_maps(keys: Keys) -> Presenter:
    """As in ONNX Runtime, a map's keys are in rising order."""
    order = sorted(range(len(keys)), key=keys.__getitem__)
    present = _maps_maker(len(keys))(*(keys[column] for column in order))
    return present if order == sorted(order) else lambda matrix: present(matrix[:, order])


@cache
def _maps_maker(count: int) -> Callable[..., Presenter]:
    """A function of so many keys, which gives the function from a matrix to its list of maps.

    Making the maps is most of a linear model's time. A display such as `{k0: v0, k1: v1}` is three times as fast as
    `dict(zip(keys, row))`. Its source depends only on the count.
    """
    if count > _MOST_SPELLED:
        return lambda *keys: lambda matrix: [dict(zip(keys, row, strict=True)) for row in matrix.tolist()]
    keys, values = ("".join(f"{letter}{i}, " for i in range(count)) for letter in "kv")
    display = ", ".join(f"k{i}: v{i}" for i in range(count))
    rows = f"matrix.tolist() if len(matrix) < {_MANY_ROWS} else zip(*[iter(matrix.ravel().data)] * {count})"
    maker: Callable[..., Presenter] = eval(f"lambda {keys}: lambda matrix: [{{{display}}} for {values} in ({rows})]")
    return maker
