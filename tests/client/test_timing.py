"""The order of turns and the statistics, on made-up times."""

import itertools
from timeit import Timer

import pytest

from kernelgen_client import timing


@pytest.mark.parametrize(("has_time", "rounds"), [(False, 2), (True, 3)])
def test_turns_alternate_for_as_long_as_asked(has_time, rounds):
    tick = itertools.count().__next__
    first, second = timing.take_turns([tick, tick], lambda: has_time, least=2, most=3)
    assert (first, second) == ([0, 3, 4][:rounds], [1, 2, 5][:rounds])


@pytest.mark.parametrize(("seconds", "calls"), [(1, 2), (2**-10, 2 + 2 * 6)])
def test_a_cold_first_call_does_not_count_and_a_slow_call_is_not_repeated(seconds, calls):
    durations = []

    def call():
        durations.append(seconds if durations else 10 * seconds)

    assert timing.time_call(Timer(call, timer=lambda: sum(durations))) == seconds
    assert len(durations) == calls


def test_a_slow_spell_changes_no_ratio():
    rounds = [{"a": pace, "b": 3 * pace} for pace in (1, 1, 5, 1)] + [{"a": 9, "b": 3}]
    assert timing.steady(rounds) == pytest.approx({"a": 1, "b": 3})
