"""Which of a model's inputs and outputs are a stream's state, and how that begins.

The compiler finds a decoder's state. Names serve for what it does not find, such as a cache that slides.
"""

import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from kernelgen_client.calling.arguments import Array
from kernelgen_client.errors import ArgumentError
from kernelgen_client.models.decoder import Decoder
from kernelgen_client.models.tensors import dtype_of
from kernelgen_client.models.variants import Variants

_CACHE = re.compile(r"^(?:past|present)(?:_key_values)?")
_OF_THE_ENCODER = re.compile("encoder|cross")
_USUAL_FLAG = "use_cache_branch"


def _pairs_by_name(outputs: Iterable[str], inputs: Iterable[str]) -> dict[str, str]:
    """Pair each output `present*` with the input `past*` whose name ends in the same way."""
    pasts = {_CACHE.sub("", name): name for name in inputs if name.startswith("past")}
    presents = {name: _CACHE.sub("", name) for name in outputs if name.startswith("present")}
    return {name: pasts[ending] for name, ending in presents.items() if ending in pasts}


class StateRoles:
    def __init__(self, variants: Variants, outputs: Sequence[str], given: Mapping[str, str] | None) -> None:
        """`given` maps outputs to inputs. The default is a decoder's pairs."""
        self.outputs = outputs
        self._inputs = variants.inputs
        decoder = next(map(Decoder, variants.programs.values()), None)
        named = _pairs_by_name(outputs, self._inputs)
        found = decoder.pairs if decoder else {}
        if decoder and {named.get(x) for x in decoder.kept} == set(decoder.kept.values()):
            found |= {x: named[x] for x in decoder.kept}  # the compiler had only their order to go by
        named = {x: name for x, name in named.items() if name not in found.values()}
        self.pairs = named | found if given is None else dict(given)
        if not (self.pairs and all(x in outputs and name in self._inputs for x, name in self.pairs.items())):
            raise ArgumentError(
                f"state: expected a dict from some of the outputs {outputs} to inputs among {list(self._inputs)}"
            )
        self.is_decoders = given is None
        # The input with which a merged decoder asks whether there is a past
        self.flag = (decoder and decoder.flag) or (_USUAL_FLAG if _USUAL_FLAG in self._inputs else None)
        # The inputs whose outputs the compiler has found not to change, but in a merged decoder's first call
        self.kept = {found[x] for x in decoder.kept if self.pairs.get(x) == found[x]} if decoder else set()
        self._fed_once = self.kept & decoder.fed_once if decoder else set()
        # The axis along which a past starts empty
        self._axes = {name: self._last_free_axis(name) for name in self.pairs.values() if self.is_decoders}
        self._axes = {name: axis for name, axis in self._axes.items() if axis}
        if decoder:
            self._axes |= {x.past["name"]: x.axis for x in decoder.caches if self.is_decoders}

    def _last_free_axis(self, name: str) -> int:
        shape = self._inputs[name]["shape"]
        return max((axis for axis, size in enumerate(shape or ()) if not isinstance(size, int)), default=0)

    def is_of_the_encoder(self, name: str) -> bool:
        return name in self.kept or bool(_OF_THE_ENCODER.search(name))

    def growing_axes(self, names: Iterable[str]) -> dict[str, int]:
        """The axis along which each of these states grows with the tokens, if it does."""
        return {name: self._axes[name] for name in names if name in self._axes and not self.is_of_the_encoder(name)}

    def flag_value(self, has_past: bool) -> Array:
        assert self.flag
        return np.full([1] * len(self._inputs[self.flag]["shape"] or ()), has_past)

    def guess(self, name: str, feeds: Mapping[str, Any]) -> list[int]:
        """Guess a state's shape. A free size is the one of the same name in the feeds, or else the batch."""
        declared = self._inputs[name]["shape"]
        if declared is None:
            raise ArgumentError(f"the model does not declare the shape of {name!r}, so the first call must feed it")
        shapes = (np.shape(value) for each, value in feeds.items() if each in self._inputs)
        batch = next((shape[0] for shape in shapes if len(shape) > 1), 1)
        named = self._named(feeds)
        return [size if isinstance(size, int) else named.get(size, batch) for size in declared]

    def _named(self, feeds: Mapping[str, Any]) -> dict[str, int]:
        """The feeds' sizes, by the names that the model declares for them."""
        named: dict[str, int] = {}
        for name, value in feeds.items():
            declared = self._inputs[name]["shape"] if name in self._inputs else None
            named |= {a: b for a, b in zip(declared or (), np.shape(value), strict=False) if isinstance(a, str)}
        return named

    def zeros(self, feeds: Mapping[str, Any]) -> dict[str, Array]:
        """Zeros for each state that is not fed, and that the first call can do without. A past starts empty."""
        state = {}
        for name in set(self.pairs.values()) - feeds.keys() - self._fed_once:
            sizes = self.guess(name, feeds)
            axis = self._axes.get(name)
            # The code may take a kept length and a feed's as one, if they have one name.
            if axis is not None and not (name in self.kept and self._inputs[name]["shape"][axis] in self._named(feeds)):
                sizes[axis] = 0
            state[name] = np.zeros(sizes, dtype_of(self._inputs[name]["dtype"]))
        return state
