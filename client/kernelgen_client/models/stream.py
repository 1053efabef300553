"""Calls of one model that hand state on from each to the next."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from kernelgen_client.calling.arguments import Array
from kernelgen_client.errors import ArgumentError, ArgumentTypeError
from kernelgen_client.models.cache import KVStore
from kernelgen_client.models.cache_types import as_stored
from kernelgen_client.models.decoder import Decoder, StreamCall, labelled, run_together
from kernelgen_client.models.frames import RankDiffers
from kernelgen_client.models.program import Program, SizesDiffer
from kernelgen_client.models.state import StateRoles
from kernelgen_client.models.tensors import as_feed, dtype_of
from kernelgen_client.models.variants import Variants


class _Held(NamedTuple):
    """What a stream holds. Nothing writes the arrays, so forks share them."""

    arrays: Mapping[str, Array]  # the state that is not in the store, by the names of its inputs
    masks: Mapping[str, Array]  # the last call's counted masks, if they had a column for each token
    decoder: Decoder | None = None
    store: KVStore | None = None


class Stream:
    """A model's state between calls, for one thread at a time. A call that fails leaves the state as it was."""

    def __init__(self, variants: Variants, roles: StateRoles) -> None:
        self._variants = variants
        self._roles = roles
        self.reset()

    def reset(self) -> None:
        self._held = _Held({}, {})

    @property
    def length(self) -> int:
        """The number of tokens in the cache."""
        arrays, _, _, store = self._held
        lengths = [arrays[name].shape[axis] for name, axis in self._roles.growing_axes(arrays).items()]
        return max([*lengths, *(store.lengths if store else ())], default=0)

    def fork(self) -> "Stream":
        """Returns an independent stream with the same state. The two share the memory of what both have."""
        other = Stream(self._variants, self._roles)
        store = self._held.store
        other._held = self._held._replace(store=store.fork() if store else None)
        return other

    __copy__ = fork

    def truncate(self, length: int) -> None:
        """Cuts the cache back to its first tokens."""
        arrays, masks, decoder, store = self._held
        axes = self._roles.growing_axes(arrays)
        if any(name not in axes and not self._roles.is_of_the_encoder(name) for name in arrays):
            raise ArgumentError("this stream has state that is no cache, and can only be reset")
        if not (isinstance(length, int | np.integer) and 0 <= length <= self.length):
            raise ArgumentError(f"length: expected a number from 0 to {self.length}, got {length!r}")
        if store:
            store.truncate(int(length))
        cut = {name: np.split(arrays[name], [length], axis)[0] for name, axis in axes.items()}
        self._held = _Held({**arrays, **cut}, {name: x[:, :length] for name, x in masks.items()}, decoder, store)

    def run(self, output_names: Sequence[str] | None, input_feed: Mapping[str, Any]) -> list[Array]:
        """Return the named outputs, by default all that are not state. A state that is fed replaces the stream's."""
        return _run(self._variants, [self], output_names, [input_feed], [""])[0]

    def _names(self, output_names: Sequence[str] | None) -> Sequence[str]:
        outputs = self._roles.outputs
        names = output_names or [name for name in outputs if name not in self._roles.pairs]
        if isinstance(names, str) or not all(name in outputs for name in names):
            raise ArgumentError(f"output_names: expected a list of some of {outputs}, got {names!r}")
        return names

    def _new_call(self, label: str, names: Sequence[str], given: Mapping[str, Any]) -> StreamCall:
        if not isinstance(given, Mapping):
            raise ArgumentError(f"input_feed: expected a dict of names and arrays, got a {type(given).__name__}")
        roles = self._roles
        arrays, masks, decoder, store = self._held
        feeds = {**arrays, **given}
        for name in roles.kept & given.keys():  # the caller may change its array later
            feeds[name] = as_feed(name, given[name], dtype_of(self._variants.inputs[name]["dtype"])).copy()
        if roles.flag and roles.flag not in feeds:
            feeds[roles.flag] = roles.flag_value(self.length > 0)
        starts_again = bool(roles.flag and not np.any(feeds[roles.flag]))
        call = StreamCall(label, feeds, set(names), decoder, store, masks)
        if decoder and (not feeds.keys().isdisjoint(decoder.pasts) or (starts_again and self.length > 0)):
            _leave_store(call)
            self._begin(call)
        elif not (store or arrays):
            self._begin(call)
        call.wanted |= {x for x in self._loose_outputs(call) if starts_again or roles.pairs[x] not in roles.kept}
        return call

    def _loose_outputs(self, call: StreamCall) -> set[str]:
        """The outputs that are state, and are not in the call's store."""
        return self._roles.pairs.keys() - (call.decoder.presents if call.decoder else ())

    def _begin(self, call: StreamCall) -> None:
        """Makes the first state. The call gets a store if all of the model's caches are state."""
        given = call.feeds
        guessed = self._roles.zeros(given)
        call.feeds = feeds = {**guessed, **given}
        if not self._variants.required <= feeds.keys() <= self._variants.inputs.keys():
            return
        program = self._variants.program(feeds)
        if len(program.model["inputs"]) < len(feeds):  # it is built for an input's value, which may change
            return
        decoder = Decoder(program)
        pasts = {}
        for past, present, axis, _, _ in decoder.caches:
            name = past["name"]
            if self._roles.pairs.get(present["name"]) != name:
                return
            if name in guessed:  # its present may fix a size that it leaves free
                guess = self._roles.guess(name, given)
                sizes = [a if isinstance(a, int) else b for a, b in zip(present["shape"], guess, strict=True)]
                sizes[axis] = 0
                pasts[name] = np.zeros(sizes, dtype_of(past["dtype"]))
            else:
                pasts[name] = as_stored(feeds[name], past)
        if pasts:
            call.decoder = decoder
            call.store = decoder.new_store(pasts)
            call.feeds = {name: x for name, x in feeds.items() if name not in pasts}

    def _held_after(self, call: StreamCall) -> _Held:
        roles = self._roles
        arrays = {}
        for output in self._loose_outputs(call):
            name = roles.pairs[output]
            result = call.results[output] if output in call.wanted else None
            # A merged decoder gives its encoder's keys and values once, and empty tensors from then on.
            if result is None or (roles.is_decoders and not result.size and name in {*self._held.arrays, *roles.kept}):
                result = call.feeds[name]
            arrays[name] = result
        masks = {name: np.array(call.feeds[name]) for name in (call.decoder.counted_masks if call.decoder else ())}
        masks = {name: x for name, x in masks.items() if x.shape[1] == max(call.lengths)}
        return _Held(arrays, masks, call.decoder, call.store)

    def _output(self, call: StreamCall, name: str) -> Array:
        if call.decoder and call.store and name in call.decoder.presents:
            number = call.decoder.presents[name]
            return call.decoder.copy_of(call.store, number, call.lengths[number])
        return call.results[name].copy() if name in self._roles.pairs else call.results[name]


def _leave_store(call: StreamCall) -> None:
    """Makes a plain call of it, with copies of the caches among its feeds."""
    if call.decoder and call.store:
        copies = {
            name: call.decoder.copy_of(call.store, i, call.store.lengths[i]) for name, i in call.decoder.pasts.items()
        }
        call.feeds = copies | call.feeds
        call.wanted |= call.decoder.presents.keys()
    call.decoder = None
    call.store = None
    call.masks = {}


def run_streams(variants: Variants, streams: Any, output_names: Sequence[str] | None, feeds: Any) -> list[list[Array]]:
    """Checks that these are different streams of those variants, each with a feed, and runs them."""
    for what, given in (("streams", streams), ("input_feeds", feeds)):
        if not isinstance(given, Sequence) or isinstance(given, str):
            raise ArgumentTypeError(f"{what}: expected a list, got a {type(given).__name__}")
    if len(feeds) != len(streams):
        raise ArgumentError(f"input_feeds: expected one for each of {len(streams)} streams, got {len(feeds)}")
    places: dict[Stream, int] = {}
    for place, stream in enumerate(streams):
        if not isinstance(stream, Stream):
            raise ArgumentTypeError(f"streams[{place}]: expected a stream, got a {type(stream).__name__}")
        if stream._variants is not variants:
            raise ArgumentError(f"streams[{place}]: it belongs to another session")
        if places.setdefault(stream, place) != place:
            raise ArgumentError(f"streams[{place}]: it is streams[{places[stream]}] again; fork it to run it twice")
    return _run(variants, streams, output_names, feeds, [f"streams[{place}]: " for place in places.values()])


def _run(
    variants: Variants,
    streams: Sequence[Stream],
    output_names: Sequence[str] | None,
    feeds: Sequence[Mapping[str, Any]],
    labels: Sequence[str],
) -> list[list[Array]]:
    """No stream changes until nothing can fail any more."""
    names = [stream._names(output_names) for stream in streams]
    calls = []
    for stream, label, own_names, given in zip(streams, labels, names, feeds, strict=True):
        with labelled(label):
            calls.append(stream._new_call(label, own_names, given))
    by_program: dict[Program, list[StreamCall]] = {}
    for call in calls:
        if call.decoder:
            by_program.setdefault(call.decoder.program, []).append(call)
    for program, group in by_program.items():
        _run_in_place(program, group)
    for stream, call in zip(streams, calls, strict=True):
        if not call.decoder:
            with labelled(call.label):
                call.results = dict(zip(stream._roles.outputs, variants.run(call.feeds), strict=True))
    results = [
        [stream._output(call, name) for name in own] for stream, call, own in zip(streams, calls, names, strict=True)
    ]
    states = [stream._held_after(call) for stream, call in zip(streams, calls, strict=True)]
    for stream, call, held in zip(streams, calls, states, strict=True):
        if call.store:
            call.store.advance(call.lengths, call.first_written)
        stream._held = held
    return results


def _run_in_place(program: Program, calls: Sequence[StreamCall]) -> None:
    """A call that needs another program becomes a plain one, and is left to run."""
    try:
        run_together(program, calls)
    except (RankDiffers, SizesDiffer) as error:
        # A merged decoder may be fed anything for the side that is not taken. For any other, it is a mistake.
        if isinstance(error, SizesDiffer) and not (calls[0].decoder and calls[0].decoder.flag):
            raise
        if len(calls) == 1:
            _leave_store(calls[0])
            return
        for call in calls:
            _run_in_place(program, [call])
