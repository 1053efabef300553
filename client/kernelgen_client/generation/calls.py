"""Feeds tokens to a decoder's streams, whichever inputs its exporter gave it."""

from collections.abc import Generator, Iterable, Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

import numpy as np

from kernelgen_client.calling.arguments import Array
from kernelgen_client.errors import ArgumentError, ConfigError
from kernelgen_client.models.decoder import Decoder
from kernelgen_client.models.stream import Stream
from kernelgen_client.models.tensors import dtype_of
from kernelgen_client.onnx import InferenceSession

T = TypeVar("T")
_KEEP = frozenset({"logits_to_keep", "num_logits_to_keep"})  # inputs that take a list of places, or a count


class TokenCall(NamedTuple):
    stream: Stream
    past: int  # how many tokens the stream has had
    tokens: Sequence[int]
    kept: int  # for how many of the last tokens the logits are wanted
    source: Mapping[str, Array]  # the encoder's input, if there is an encoder
    optional: int = 0  # how many of the last tokens are guesses, which a busy batch may leave out

    def with_guesses(self, most: int) -> "TokenCall":
        cut = max(0, self.optional - most)
        return self._replace(tokens=self.tokens[: len(self.tokens) - cut], kept=self.kept - cut) if cut else self


# A coroutine that yields calls, and is sent the logits [kept, vocabulary] of each.
Calling = Generator[list[TokenCall], list[Array], T]


class DecoderCalls:
    def __init__(self, session: InferenceSession) -> None:
        self.session = session
        self._inputs = session.variants.inputs
        outputs = {each.name: each.shape for each in session.get_outputs()}
        if "input_ids" not in self._inputs or "logits" not in outputs:
            raise ConfigError("the model is no decoder: it must take `input_ids` and give `logits`")
        try:
            session.stream()
        except ArgumentError:
            raise ConfigError("the model has no KV cache; export it with its past keys and values") from None
        shape = outputs["logits"]
        self.vocabulary = shape[-1] if shape and isinstance(shape[-1], int) else None
        self.encoder_input = next((x for x in ("encoder_input_ids", "input_features") if x in self._inputs), None)
        ids = next(each.shape for each in session.get_inputs() if each.name == "input_ids")
        gives_all_logits = not self._inputs.keys().isdisjoint(_KEEP) or (len(shape) == 3 and shape[1:2] == ids[1:2])
        self.can_rewind = _appends_to_every_cache(session, outputs)
        self.can_check_guesses = gives_all_logits and self.can_rewind and _has_independent_rows(session)

    def run(self, calls: Sequence[TokenCall]) -> list[Array]:
        feeds = [self._feed(call) for call in calls]
        if len(calls) == 1:
            results = [calls[0].stream.run(["logits"], feeds[0])]
        else:
            results = self.session.run_streams([call.stream for call in calls], ["logits"], feeds)
        rows = [logits.reshape(-1, logits.shape[-1]) for (logits,) in results]
        if any(len(own) < call.kept for own, call in zip(rows, calls, strict=True)):
            raise ConfigError("the model gives fewer logits than it declares; pass prompt_lookup_num_tokens=0")
        return [np.asarray(own[len(own) - call.kept :], np.float32) for own, call in zip(rows, calls, strict=True)]

    def _feed(self, call: TokenCall) -> dict[str, Array]:
        inputs = self._inputs
        total = call.past + len(call.tokens)
        values: dict[str, Any] = {"input_ids": [call.tokens]}
        if "attention_mask" in inputs:
            values["attention_mask"] = np.ones((1, total), np.int64)
        if "position_ids" in inputs:
            values["position_ids"] = np.arange(call.past, total)[None]
        if "cache_position" in inputs:
            values["cache_position"] = np.arange(call.past, total)
        for name in inputs.keys() & _KEEP:
            values[name] = np.arange(-call.kept, 0) if inputs[name]["shape"] else max(call.kept, 1)
        return {name: np.asarray(x, dtype_of(inputs[name]["dtype"])) for name, x in values.items()} | dict(call.source)


def _appends_to_every_cache(session: InferenceSession, outputs: Iterable[str]) -> bool:
    """False for a cache that slides, or other state from which tokens cannot be taken back."""
    decoder = next(map(Decoder, session.variants.programs.values()), None)
    if not (decoder and decoder.caches):
        return False
    return all(name in decoder.pairs for name in outputs if name.startswith("present"))


def _has_independent_rows(session: InferenceSession) -> bool:
    """True if a token's logits are known not to depend on the later tokens of its call."""
    if session.source is None:
        return "generation_config.json" in session.attachments  # it was compiled from Transformers
    return not _has_shared_range(session.source.config)


def _has_shared_range(graph: Mapping[str, Any]) -> bool:
    """Dynamic quantisation takes one range over all the tokens of a call."""
    for node in graph["nodes"]:
        bodies = [x for x in node.get("attributes", {}).values() if isinstance(x, Mapping) and "nodes" in x]
        if node["op"].startswith("DynamicQuantize") or any(map(_has_shared_range, bodies)):
            return True
    return False
