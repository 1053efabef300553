"""Beam search with Transformers' results, as a coroutine of calls."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from kernelgen_client.calling.arguments import Array
from kernelgen_client.generation.calls import Calling
from kernelgen_client.generation.completion import FinishReason
from kernelgen_client.generation.rules import ScoreRules
from kernelgen_client.generation.sampling import check_best, largest, log_sum_exp
from kernelgen_client.generation.search import TokenSequence


class FinishedBeam(NamedTuple):
    score: float
    tokens: list[int]  # without the prompt
    reason: FinishReason


class _Continuation(NamedTuple):
    total: float  # the log probability of all its new tokens
    parent: int
    token: int


def search_beams(
    first: TokenSequence, rules: ScoreRules, stops: Callable[[Sequence[int]], bool]
) -> Calling[list[FinishedBeam]]:
    """Returns the finished beams, best first. `stops` says whether a beam with these new tokens has ended."""
    settings = rules.settings
    width = settings.num_beams
    count = width * max(2, 1 + len(settings.eos_token_id))  # so that `width` of them do not end
    if rules.start >= rules.end:
        return [FinishedBeam(0.0, [], "length")]
    yield from first.feed_chunks(settings.prefill_chunk_size)
    beams = [first]
    totals = [0.0]
    finished: list[FinishedBeam] = []
    while True:
        logits = yield [beam.call() for beam in beams]
        length = len(beams[0].tokens) + 1 - rules.start
        running: list[_Continuation] = []
        for rank, each in enumerate(_best_continuations(beams, totals, logits, rules, count)):
            tokens = [*beams[each.parent].tokens[rules.start :], each.token]
            is_stopped = stops(tokens)
            if not is_stopped and rules.start + length < rules.end:
                running.append(each)
            elif rank < width:
                score = each.total / length**settings.length_penalty
                finished.append(FinishedBeam(score, tokens, "stop" if is_stopped else "length"))
            if len(running) == width:
                break
        finished = sorted(finished, key=lambda beam: -beam.score)[:width]
        if not running or (len(finished) == width and not _may_improve(running[0].total, length, finished, rules)):
            return finished
        totals = [each.total for each in running]
        _advance(beams, running)


def _best_continuations(
    beams: Sequence[TokenSequence], totals: Sequence[float], logits: Sequence[Array], rules: ScoreRules, count: int
) -> list[_Continuation]:
    found = []
    for parent, (beam, total, (scores,)) in enumerate(zip(beams, totals, logits, strict=True)):
        _normalise(scores)
        rules.apply(scores, beam.tokens)
        if rules.settings.renormalize_logits:
            _normalise(scores)
        tokens = largest(scores, count)
        tokens = tokens[scores[tokens] > -np.inf]
        sums = scores[tokens] + np.float32(total)
        found += [_Continuation(x, parent, token) for x, token in zip(sums.tolist(), tokens.tolist(), strict=True)]
    if not found:
        check_best(-np.inf)
    return sorted(found, key=lambda each: -each.total)[:count]


def _normalise(scores: Array) -> None:
    total = log_sum_exp(scores)
    check_best(total)
    scores -= np.float32(total)


def _may_improve(total: float, length: int, finished: Sequence[FinishedBeam], rules: ScoreRules) -> bool:
    """Whether the best running beam is expected to overtake the worst finished one."""
    settings = rules.settings
    if settings.early_stopping is True:
        return False
    if settings.early_stopping == "never" and settings.length_penalty > 0:
        length = rules.end - rules.start
    return bool(total / length**settings.length_penalty > finished[-1].score)


def _advance(beams: list[TokenSequence], running: Sequence[_Continuation]) -> None:
    """Replaces the beams by their continuations. Dead ones go first, so that the forks can take their memory."""
    parents = {each.parent: beams[each.parent] for each in running}
    beams.clear()
    for each in running:
        parent = parents[each.parent]
        beams.append(parent.fork() if parent in beams else parent)
    for beam, each in zip(beams, running, strict=True):
        beam.tokens.append(each.token)
