"""Chooses tokens from their scores. Nothing sorts a vocabulary, which takes as long as a small model's call."""

import math
import random

import numpy as np

from kernelgen_client.calling.arguments import Array
from kernelgen_client.errors import KernelgenError
from kernelgen_client.generation.settings import GenerationSettings

_BLOCK = 1024
_LEAST_EXPONENT = -60.0  # a lower score has no chance, and its exponential might be subnormal, which is slow
_NEGLIGIBLE = math.exp(_LEAST_EXPONENT + 1)
_LEAST_OF_HEAD = 1e-4  # of the likeliest token's weight
_LEAST_SCORE = float(np.finfo(np.float32).min)
_LEAST_TEMPERATURE = 1e-20  # its inverse must be finite in f32


def check_best(score: float) -> None:
    if score == -math.inf:
        raise KernelgenError("the generation settings rule out every token")
    if not math.isfinite(score):
        raise KernelgenError(f"the model's logits have the value {score}")


def largest(scores: Array, count: int) -> Array:
    """The places of the `count` largest scores, and of any that tie with those, in ascending order of place."""
    if count >= len(scores):
        return np.arange(len(scores))
    places = None
    width = max(_BLOCK, 4 * count)
    if len(scores) >= 4 * width:
        # Each column's maximum is a score, so `count` scores reach this bound. Few more do.
        maxima = scores[: len(scores) // width * width].reshape(-1, width).max(axis=0)
        places = np.flatnonzero(scores >= np.partition(maxima, -count)[-count])
        scores = scores[places]
    kept = np.flatnonzero(scores >= np.partition(scores, -count)[-count])
    return kept if places is None else places[kept]


def _exponentials(scores: Array, best: float, temperature: float = 1.0) -> Array:
    weights: Array = scores - np.float32(best)
    if temperature != 1:
        with np.errstate(over="ignore"):
            weights *= np.float32(1 / max(temperature, _LEAST_TEMPERATURE))
    np.maximum(weights, np.float32(_LEAST_EXPONENT), out=weights)
    np.exp(weights, out=weights)
    return weights


def log_sum_exp(scores: Array) -> float:
    best = float(scores.max())
    return best + math.log(_exponentials(scores, best).sum()) if math.isfinite(best) else best


class Sampler:
    """Each request has its own, so its text depends on no other request."""

    def __init__(self, settings: GenerationSettings) -> None:
        self._settings = settings
        self._random = random.Random(settings.seed)

    def choose(self, scores: Array) -> int:
        settings = self._settings
        token = int(scores.argmax())
        best = float(scores[token])
        check_best(best)
        if not settings.do_sample or settings.top_p == 0:
            return token
        if not settings.top_k:
            return self._draw_from_all(scores, best)
        tokens = largest(scores, settings.top_k)
        return int(tokens[self._draw(_exponentials(scores[tokens], best, settings.temperature))])

    def _draw_from_all(self, scores: Array, best: float) -> int:
        """Draws exactly as from all the weights, but usually computes only those of the *head*: the likely tokens.

        Each other token is proposed as if it weighed `_LEAST_OF_HEAD`, and accepted by its true share of that.
        """
        settings = self._settings
        least = max(settings.min_p, _LEAST_OF_HEAD)
        cut = np.float32(max(best + settings.temperature * math.log(least), _LEAST_SCORE))
        head = np.flatnonzero(scores >= cut)
        weights = _exponentials(scores[head], best, settings.temperature)
        sums = _block_sums(weights)
        head_mass = float(sums.sum())
        tail_bound = len(scores) * least if settings.min_p < least else 0
        while True:
            if self._random.random() * (head_mass + tail_bound) < head_mass:
                place = self._propose(weights, sums)
                token = int(head[place])
                heavier = float(weights[weights > weights[place]].sum())
                break
            token = self._random.randrange(len(scores))
            weight = math.exp((float(scores[token]) - best) / settings.temperature)
            if scores[token] < cut and weight >= settings.min_p and self._random.random() * least < weight:
                heavier = math.inf  # not known
                break
        if settings.top_p == 1 or heavier < settings.top_p * head_mass:  # whatever the tail weighs
            return token
        return self._draw(_exponentials(scores, best, settings.temperature), token)

    def _draw(self, weights: Array, proposed: int | None = None) -> int:
        """Draws from the nucleus by rejection, starting with `proposed` if that is given. The largest weight is 1.

        A token is in the nucleus if the heavier ones weigh less than `top_p` of all. If it is not, no lighter one is.
        """
        top_p = self._settings.top_p
        nucleus = top_p * float(weights.sum())
        weights *= weights >= max(self._settings.min_p, _NEGLIGIBLE)
        place = self._propose(weights, _block_sums(weights)) if proposed is None else proposed
        while top_p < 1 and weights[place] < 1:
            weights *= weights > weights[place]
            sums = _block_sums(weights)
            if float(sums.sum()) < nucleus:
                break
            place = self._propose(weights, sums)
        return place

    def _propose(self, weights: Array, block_sums: Array) -> int:
        start = _BLOCK * self._place_in(block_sums)
        return start + self._place_in(weights[start : start + _BLOCK])

    def _place_in(self, weights: Array) -> int:
        ends = weights.cumsum(dtype=np.float64)
        return int(ends.searchsorted(self._random.random() * ends[-1], side="right"))


def _block_sums(weights: Array) -> Array:
    sums: Array = np.add.reduceat(weights, np.arange(0, len(weights), _BLOCK))
    return sums
