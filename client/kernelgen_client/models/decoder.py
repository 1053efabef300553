"""Calls of a program whose KV caches streams hold. Several such calls share one pass over the weights."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from kernelgen_client.calling.arguments import Array
from kernelgen_client.contract.frames import SPARABLE_OUTPUTS, BoundSizes, Described
from kernelgen_client.errors import ArgumentError
from kernelgen_client.models.cache import KVStore
from kernelgen_client.models.cache_types import as_own
from kernelgen_client.models.frames import Frame
from kernelgen_client.models.program import Program, match_sizes


class CachedTensor(NamedTuple):
    """An input and an output, as the manifest describes them, that share their memory and grow along an axis."""

    past: Described
    present: Described
    axis: int
    length: int  # the register with the number of tokens after the call
    most: int  # and that with a bound on it, which is known before the call


@dataclass
class StreamCall:
    """One stream's part of a call. Running it changes nothing that the stream can see."""

    label: str  # the start of an error's message
    feeds: dict[str, Any]  # without the caches
    wanted: set[str]  # the outputs. Caches are computed in any case
    decoder: "Decoder | None" = None
    store: KVStore | None = None
    masks: Mapping[str, Array] = field(default_factory=dict)  # the counted masks of the tokens in the cache
    results: dict[str, Array] = field(default_factory=dict)
    lengths: Sequence[int] = ()
    first_written: int = 0


@contextmanager
def labelled(label: str) -> Iterator[None]:
    try:
        yield
    except ArgumentError as error:
        error.args = (f"{label}{error}",)
        raise


class Decoder:
    """What the manifest says of a program's state. A stored one may lack `most` and `stream`."""

    def __init__(self, program: Program) -> None:
        self.program = program
        model = program.model
        self.caches = []
        for x in model["caches"]:
            present = model["outputs"][x["output"]]
            length = present["shape"][x["axis"]]["register"]
            past = model["inputs"][x["input"]]
            self.caches.append(CachedTensor(past, present, x["axis"], length, x.get("most", length)))
        self.pasts = {x.past["name"]: number for number, x in enumerate(self.caches)}
        self.presents = {x.present["name"]: number for number, x in enumerate(self.caches)}
        stream = model.get("stream", {})
        names = [x["name"] for x in model["inputs"]]
        self.kept = {model["outputs"][x["output"]]["name"]: names[x["input"]] for x in stream.get("kept", ())}
        self.fed_once = {names[x["input"]] for x in stream.get("kept", ()) if x["is_fed"]}
        self.flag: str | None = None if stream.get("flag") is None else names[stream["flag"]]
        self.counted_masks: Mapping[str, int] = stream.get("counted_masks", {})
        self._first_written: int | None = stream.get("first_written")
        self._inputs = [x for x in model["inputs"] if x["name"] not in self.pasts]
        self._input_names = {x["name"] for x in self._inputs}
        self._outputs = [x for x in model["outputs"] if x["name"] not in self.presents]
        self._bits: Counter[str] = Counter()  # of each output in the register `unwanted`
        for place, x in enumerate(model["outputs"][:SPARABLE_OUTPUTS]):
            self._bits[x["name"]] += 1 << place
        # A call sets and reads registers of all caches at once, since a loop over them would show in a token's time.
        self._address_registers = np.array([[x.past["address"], x.present["address"]] for x in self.caches], int).T
        self._past_sizes = [x.past["shape"][x.axis] for x in self.caches]
        self._past_registers = np.array([size["register"] for size in self._past_sizes], int)
        self._lowest = max((size["bounds"][0] for size in self._past_sizes), default=0)
        self._highest = min((size["bounds"][1] for size in self._past_sizes), default=0)
        self._length_registers = np.array([x.length for x in self.caches], int)
        self._most_registers = {x.most for x in self.caches}
        self._other_axes = np.zeros((2, 0), int)  # the registers of the caches' other free sizes, and their values
        self._fed_registers = {
            size["register"] for x in self._inputs for size in x["shape"] if not isinstance(size, int)
        }
        self._fed_lengths = [i for i, size in enumerate(self._past_sizes) if size["register"] in self._fed_registers]
        self._fed_axes: BoundSizes = {}  # those of the other sizes that a feed has too

    @property
    def pairs(self) -> dict[str, str]:
        """For each output that is state, the input that it feeds."""
        return {x.present["name"]: x.past["name"] for x in self.caches} | self.kept

    def copy_of(self, store: KVStore, number: int, length: int) -> Array:
        """The first tokens of a cache, in the model's own type."""
        return as_own(store.copy_of(number, length), self.caches[number].past)

    def new_store(self, pasts: Mapping[str, Array]) -> KVStore:
        """From then on, this decoder serves only that store and its forks."""
        arrays = [pasts[name] for name in self.pasts]
        sizes: BoundSizes = {}
        match_sizes([x.past for x in self.caches], [array.shape for array in arrays], sizes)
        self._other_axes = np.array([list(sizes), [size for _, size in sizes.values()]], int)
        self._fed_axes = {register: sizes[register] for register in sizes.keys() & self._fed_registers}
        return KVStore.holding(arrays, [x.axis for x in self.caches])

    def bind(self, frame: Frame, call: StreamCall) -> list[Array]:
        """Sets all of a frame's registers but the workspace. Returns the arrays that must live through the call."""
        assert call.store
        if call.feeds.keys() != self._input_names:
            raise ArgumentError(f"the stream takes {sorted(self._input_names)}, and got {list(call.feeds)}")
        program = self.program
        words = frame.words
        arrays = program.set_addresses(frame, self._inputs, call.feeds)
        sizes = self._set_past_sizes(frame, call.store)
        program.set_sizes(frame, self._inputs, [array.shape for array in arrays], sizes)
        self._resize(frame, call.store)
        self._check_masks(frame, call)
        roomy = call.store.with_room(max(words[register] for register in self._most_registers))
        if roomy is not call.store:
            call.store = roomy
            self._resize(frame, roomy)
        if self._first_written is None:
            self._check_other_axes(frame, roomy)
        frame.registers[self._address_registers] = roomy.pages.addresses
        if "unwanted" in frame.host:
            words[frame.host["unwanted"]] = self._bits.total() - sum(self._bits[name] for name in call.wanted)
        return arrays

    def _set_past_sizes(self, frame: Frame, store: KVStore) -> BoundSizes:
        """Writes the caches' sizes to the frame. Returns those that the feeds must have too."""
        lengths = store.lengths
        if min(lengths) < self._lowest or max(lengths) > self._highest:
            for size, length in zip(self._past_sizes, lengths, strict=True):
                if not size["bounds"][0] <= length <= size["bounds"][1]:
                    raise ArgumentError(
                        f"the cache holds {length} tokens, and {size['name']} must be within {size['bounds']}"
                    )
        frame.registers[self._other_axes[0]] = self._other_axes[1]
        frame.registers[self._past_registers] = lengths
        fed = {self._past_sizes[i]["register"]: (self.caches[i].past["name"], lengths[i]) for i in self._fed_lengths}
        return self._fed_axes | fed

    def _resize(self, frame: Frame, store: KVStore) -> None:
        frame.words[self.program.model["capacity"]] = store.pages.layout.capacity
        frame.walk("sizes")

    def _check_other_axes(self, frame: Frame, store: KVStore) -> None:
        """Code that has `stream` in its manifest checks this itself."""
        for x, form in zip(self.caches, store.pages.layout.forms, strict=True):
            shape = frame.shape(x.present)
            if (shape[: x.axis], shape[x.axis + 1 :]) != (form.outer, form.inner):
                raise ArgumentError(f"{x.present['name']!r} differs from {x.past['name']!r} along another axis")

    def _check_masks(self, frame: Frame, call: StreamCall) -> None:
        """A model that only counts a mask's ones takes for granted that the cached tokens' part has not changed."""
        for name, before in call.masks.items():
            mask = np.asarray(call.feeds[name])
            cached = before.shape[1]
            new = frame.words[self.counted_masks[name]]
            if mask.shape[1] != cached + new:
                raise ArgumentError(
                    f"input {name!r}: expected a column for each of {cached} cached and {new} new tokens, "
                    f"got {mask.shape[1]}"
                )
            if not np.array_equal(mask[:, :cached], before):
                raise ArgumentError(
                    f"input {name!r}: the model only counts its ones, so it cannot hide or show a token that is cached"
                )

    def outputs_for(self, call: StreamCall) -> list[Described]:
        """Those that the call must be given memory for, or that must be copied after it."""
        return [x for x in self._outputs if x["given"] or x["name"] in call.wanted]

    def read_lengths(self, frame: Frame, call: StreamCall) -> None:
        call.lengths = frame.registers[self._length_registers].tolist()
        call.first_written = 0 if self._first_written is None else frame.words[self._first_written]


def run_together(program: Program, calls: Sequence[StreamCall]) -> None:
    """Fills in the results of calls whose decoders all have this program."""
    # A frame keeps what a branch has allocated, so new streams, which may run an encoder there, take the same few.
    calls = sorted(calls, key=lambda call: bool(call.store and any(call.store.lengths)))
    decoders = [call.decoder for call in calls if call.decoder]
    with program.stream_frames(len(calls)) as frames:
        arrays = []
        for decoder, frame, call in zip(decoders, frames, calls, strict=True):
            with labelled(call.label):
                arrays.append(decoder.bind(frame, call))
        outputs = [decoder.outputs_for(call) for decoder, call in zip(decoders, calls, strict=True)]
        results = program.finish_together(frames, outputs, [call.label for call in calls])
        for decoder, frame, call, described, own in zip(decoders, frames, calls, outputs, results, strict=True):
            call.results = {output["name"]: result for output, result in zip(described, own, strict=True)}
            decoder.read_lengths(frame, call)
