"""The default run leaves out combinations, and never a value."""

import itertools
import subprocess
import sys
from collections import Counter
from pathlib import Path

import pytest

from support.covering import cover

SAMPLE = """
import pytest

@pytest.mark.covering(always=lambda a, b, on: (a, on) in [(1, "x"), (1, "y")])
@pytest.mark.parametrize("on", "xyz")
@pytest.mark.parametrize(("a", "b"), [(1, 1), (1, 2), (2, 1), (2, 2)])
def test_marked(a, b, on): ...

@pytest.mark.parametrize("on", "xy")
@pytest.mark.parametrize("a", [1, 2])
def test_plain(a, on): ...
"""


@pytest.mark.parametrize("lengths", [(1,), (4,), (3, 3), (11, 3), (2, 5, 4)])
def test_the_longest_list_sets_the_count_and_the_others_take_turns(lengths):
    points = {str(point): list(enumerate(point)) for point in itertools.product(*map(range, lengths))}
    chosen = cover(points)
    assert len(chosen) == max(lengths) and chosen == cover(dict(reversed(points.items())))
    for axis, length in enumerate(lengths):
        uses = Counter(points[key][axis] for key in chosen).values()
        assert len(uses) == length and max(uses) - min(uses) <= 1


def test_what_pytest_selects(tmp_path):
    def selected(*options):
        command = [sys.executable, "-m", "pytest", "-p", "conftest", "--disable-plugin-autoload", "--co", "-q"]
        environment = {"PYTHONPATH": str(Path(__file__).parents[1])}
        done = subprocess.run([*command, *options], cwd=tmp_path, env=environment, capture_output=True, text=True)
        assert done.returncode == 0, done.stdout + done.stderr
        return {line.partition("::test_")[2] for line in done.stdout.splitlines() if "::" in line}

    (tmp_path / "test_sample.py").write_text(SAMPLE)
    everything, default = selected("--all"), selected()
    assert len(everything) == 12 + 4 and len(default) == 6 + 4
    assert default >= {f"marked[1-{b}-{on}]" for b in (1, 2) for on in "xy"}
    assert all(any(value in name for name in default) for value in ("[2-1-", "[2-2-", "-z]"))
    assert selected("-k", "z]") == {name for name in everything if name.endswith("z]")}
