"""Picks a few tests from a cross product, so that each value of each `parametrize` is still in one of them.

    @pytest.mark.covering(always=lambda dtype, on: (dtype, on) == ("f16", "avx"))  # or the bare mark
    @pytest.mark.parametrize("on", EVERY)
    @pytest.mark.parametrize("dtype", FLOATS)
    def test_stores(dtype, on): ...

About as many tests run as the longest list has values. Which values meet depends on the tests' names alone, so it
differs between functions and never between runs. `always` takes the parameters, and names combinations that must run.
"""

import hashlib
from collections import Counter


def _values(item):
    """The value that a test takes from each `parametrize`."""
    lists = (mark.args[0] for mark in item.iter_markers("parametrize"))
    lists = (names.replace(",", " ").split() if isinstance(names, str) else names for names in lists)
    return [repr({name: item.callspec.params[name] for name in names}) for names in lists]


def _is_required(item):
    always = item.get_closest_marker("covering").kwargs.get("always")
    return always is not None and always(**item.callspec.params)


def cover(points, required=()):
    """Keys of `points`, the required ones among them, whose lists together hold every value, and about evenly."""
    chosen, uses = set(required), Counter(value for key in required for value in points[key])
    left = sorted(points, key=lambda key: hashlib.sha256(key.encode()).digest())
    while left := [key for key in left if not all(uses[value] for value in points[key])]:
        best = min(left, key=lambda key: (-sum(not uses[x] for x in points[key]), sum(uses[x] for x in points[key])))
        chosen.add(best)
        uses.update(points[best])
    return chosen


def spare(items):
    """The ids of the marked tests that the cover of their function does without."""
    functions, left_out = {}, set()
    for item in items:
        if item.get_closest_marker("covering"):
            functions.setdefault(item.function, []).append(item)
    for tests in functions.values():
        points = {test.nodeid: _values(test) for test in tests}
        left_out |= points.keys() - cover(points, [test.nodeid for test in tests if _is_required(test)])
    return left_out
