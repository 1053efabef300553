"""The configs that a session asks for as it opens, found without running any code, and so for any target."""

from collections.abc import Callable, Mapping
from typing import Any, NoReturn, cast

from kernelgen_client import Client
from kernelgen_client.fetching.artifact import Artifact

from .inputs import UsageError
from .model import Model
from .text import printable

Config = Mapping[str, Any]


class _Opened(Exception):
    """The session has the code, and wants to load it."""


class _Listener:
    """Stands in for a session's client, and for the runtime that the client would give it."""

    def __init__(self, answer: Callable[[Config], Artifact]) -> None:
        self._answer = answer
        self.exchanges: list[tuple[Config, Artifact]] = []

    def graph(self, config: Config, target: str | None = None) -> tuple[Artifact, "_Listener"]:
        self.exchanges.append((config, self._answer(config)))
        return self.exchanges[-1][1], self

    @property
    def entries(self) -> NoReturn:
        raise _Opened


def exchanges(
    model: Model, sizes: Mapping[str, int], answer: Callable[[Config], Artifact]
) -> list[tuple[Config, Artifact]]:
    """Each config with its answer. The last one has the code; an earlier one may only name what it `needs`."""
    listener, unknown = _Listener(answer), {x["name"] for x in model.config.get("weights", ())} - model.weights.keys()
    model.make_up_weights()
    try:
        session = model.open(cast(Client, listener), None, sizes)
        if missing := sorted(session.variants.required - model.feeds.keys()):
            raise UsageError(
                f"the code of {model.name} depends on the rank or the value of an input: "
                f"give --input NAME=FILE for {printable(', '.join(missing))}"
            )
        session.variants.program(model.feeds)
    except _Opened:
        pass
    if sent := [x["name"] for x in listener.exchanges[-1][0].get("constants", ()) if x["name"] in unknown]:
        raise UsageError(f"the code depends on these weights: give --input NAME=FILE for {printable(', '.join(sent))}")
    return listener.exchanges
