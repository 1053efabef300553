"""The benchmarks' checks, tables and chart. Nothing here is timed."""

import re
import shutil

import numpy as np
import pytest

from benchmarks import __main__ as command
from benchmarks import (
    batches,
    chart,
    compare,
    frontier,
    frontier_chart,
    models,
    peers,
    read,
    record,
    suites,
    tables,
    tasks,
    zoo,
)
from benchmarks.parts import PARTS
from benchmarks.problem import Contender, Problem, WrongResult
from kernelgen.config import parse
from kernelgen_client import Client

CASE = suites.linear("small", 5, 7, 26)
MACHINE = {"date": "2026-01-02", "cpu": "a CPU", "target": "avx2", "versions": {"oneDNN": "3.1.0", "libxsmm": None}}
RECORD = {
    "f32-1": MACHINE
    | {
        "rows": [
            {"case": "won", "kernelgen": 10.0, "NumPy": 90.0, "oneDNN": 80.0},
            {"case": "lost", "kernelgen": 2000.0, "NumPy": 1000.0, "oneDNN": "wrong"},
            {"case": "alone", "kernelgen": 1.5},
        ]
    },
    "calls": MACHINE | {"rows": [{"call": "bound", "ns": 31.25}]},
}


@pytest.fixture(scope="module")
def client(tmp_path_factory):
    with Client(cache_dir=tmp_path_factory.mktemp("cache")) as client:
        yield client


@pytest.fixture
def root(tmp_path):
    for page in command.PAGES:
        (tmp_path / page).parent.mkdir(exist_ok=True)
        shutil.copy(command.ROOT / page, tmp_path / page)
    (tmp_path / "benchmarks").mkdir()
    record.save(RECORD, tmp_path / command.RECORD)
    return tmp_path


def off_by(error):
    def prepare(problem, threads):
        dst = problem.expected["dst"].copy()
        dst[-1, -1] += error
        return Contender(lambda: None, lambda: dst)

    return prepare


def test_a_wrong_peer_is_disqualified():
    rivals = {"NumPy": peers._load("NumPy").prepare, "close": off_by(1e-5), "far": off_by(0.1), "nan": off_by(np.nan)}
    right, wrong = compare.qualify(Problem(CASE), rivals | {"unable": lambda problem, threads: None})
    assert (list(right), wrong) == (["NumPy", "close"], ["far", "nan"])


def test_a_wrong_kernel_is_not_timed(client):
    with pytest.raises(WrongResult, match="small 5×7×26"):
        Problem(CASE).bind(client.kernel(CASE.config | {"post_ops": suites.RELU}))


def test_a_model_is_timed_only_where_it_is_right(monkeypatch):
    monkeypatch.setattr(models, "in_turns", lambda calls, **_: dict.fromkeys(calls, 0.5))
    right, wrong = (lambda feeds, factor=factor: [feeds["x"], feeds["x"] * factor] for factor in (1, 1.01))
    row = models.race("case", {"kernelgen": right, "A": wrong, "B": right}, right, {"x": np.ones(3)})
    assert row == {"case": "case", "kernelgen": 5e5, "A": "wrong", "B": 5e5}
    with pytest.raises(WrongResult, match=r"case: kernelgen is off by 0\.01"):
        models.race("case", {"kernelgen": wrong}, right, {"x": np.ones(3)})


def test_a_model_is_fetched_once_and_never_kept_in_part(monkeypatch, tmp_path):
    def interrupted(path):
        path.write_text("wh")
        raise ConnectionError("no network")

    monkeypatch.setenv("BENCHMARK_MODELS", str(tmp_path))
    with pytest.raises(record.Unavailable, match="no network"):
        zoo.Model("M", "m", interrupted, {}).path()
    assert zoo.Model("M", "m", lambda path: path.write_text("whole"), {}).path() == tmp_path / "m/model.onnx"
    assert zoo.Model("M", "m", interrupted, {}).path().read_text() == "whole"


def test_the_tables_of_models_mark_a_loss():
    one, two = ({"rows": [{"case": "M", "kernelgen": ours, "A": 3000.0, "B": "wrong"}]} for ours in (125.0, 4000.0))
    figures = {"models-1": one, "models-2": two}
    assert tables.table(figures, "models").splitlines()[::2] == [
        "| model | kernelgen, ms | A, ms | B, ms | speedup | 2 threads, ms | speedup on 2 |",
        "| M | 0.125 | 3.00 | wrong | 24.00× | 4.00 | **0.75×** |",
    ]
    assert tables.table(figures, "headline").endswith("| 24.00×, worst 24.00× | **0.75×**, worst **0.75×** |")


def test_padded_batches_are_compared_both_ways():
    row = {"case": "M", "kernelgen": 2e3, "A": 9e3, "B": 8e3, "A unpadded": 1.5e3, "B unpadded": "wrong"}
    peak = {"texts": 9, "tokens": 8, "peak memory, MB": 123.4, "its output, MB": 5.0}
    figures = {"batches-1": MACHINE | {"rows": [row]}, "batches-memory": MACHINE | {"rows": [peak]}}
    assert tables.table(figures, "batches").endswith(
        "| M | 1 | 2.00 | 9.00 | 8.00 | 1.50 | wrong | 4.00× | **0.75×** |"
    )
    headline = tables.table(figures, "batches-headline")
    for text in ("padded batch | 4.00×", "unpadded | **0.75×**", "on a CPU.", "9 texts of 8 tokens", "at 123 MB"):
        assert text in headline


@pytest.mark.parametrize("run", [lambda feeds: [feeds["x"][..., None]], lambda feeds: [feeds["x"][:, :1]]])
def test_texts_alone_give_the_padded_batchs_real_results(run):
    feeds = {"x": np.arange(6).reshape(2, 3), "attention_mask": np.array([[1, 1, 0], [1, 0, 0]])}
    assert batches.padded(run, feeds)[0].tolist() == batches.unpadded(run, feeds)[0].tolist()


FRONTIER = {
    "frontier-1": MACHINE
    | {
        "rows": [
            {"case": "M", "who": who, "ms": time, "error": error}
            for who, time, error in [
                ("highest", 8.0, 0.0), ("high", 5.0, 2e-3), ("medium", 5.0, 5e-3), ("low", 1.0, 0.05),
                ("OpenVINO", 10.0, 1e-6), ("OpenVINO as installed", 4.0, 1e-2),
                ("ONNX Runtime, int8 file", 3.0, 0.2), ("OpenVINO, int8 file", 0.5, 0.9),
            ]
        ]
    }
}  # fmt: skip


def test_a_level_is_held_to_the_peers_that_are_as_accurate():
    assert tables.table(FRONTIER, "frontier").splitlines()[2:7] == [
        "| `highest` | 1 | 8.00 (0e+00), 1.25× |",
        "| `high` | 1 | 5.00 (**2.0e-03**), 2.00× |",
        "| `medium` | 1 | 5.00 (5e-03), **0.80×** |",
        "| `low` | 1 | 1.00 (5e-02), 3.00× |",
        "| OpenVINO | 1 | 10.0 (1e-06) |",
    ]
    assert '| `"medium"` | 5.0e-03 | **0.80×**, worst **0.80×** |' in tables.table(FRONTIER, "frontier-headline")
    (axes,) = frontier_chart.figure(FRONTIER, 1).axes
    losses = [text.get_text() for text in axes.texts if text.get_color() == chart.LOSS]
    assert losses == ["medium 0.80×", "high 2.00×, error over 0.001"]


def test_the_frontier_times_any_error_but_a_wrong_f32(monkeypatch):
    monkeypatch.setattr(frontier, "in_turns", lambda calls, **_: dict.fromkeys(calls, 0.5))
    right, rounded = (lambda feeds, factor=factor: [feeds["x"] * factor] for factor in (1, 1.5))
    rows = frontier.race("M", {"highest": right, "low": rounded}, right, {"x": np.ones(3)})
    assert [(row["who"], row["ms"], row["error"]) for row in rows] == [("highest", 500, 0), ("low", 500, 0.5)]
    with pytest.raises(WrongResult):
        list(frontier.race("M", {"highest": rounded}, right, {"x": np.ones(3)}))


def test_orders_are_compared():
    scores, expected = np.array([[4, 2, 3, 1]]), np.array([[4, 3, 2, 1]])
    assert [tasks.shared_among_best(scores, expected, count).item() for count in (1, 2, 3)] == [1, 0.5, 1]
    assert tasks.pairs_in_order(scores, expected).mean() == 5 / 6


def test_a_range_covers_ratios_and_not_times():
    rows = [{"case": "a", "µs": 9.0, "to a copy": 0.5}, {"case": "b", "µs": 7.0, "to a copy": 8.0}]
    lines = tables.table({"copy": {"rows": rows}}, "copy-range").splitlines()
    assert lines[2:] == ["| to a copy | 2 | 0.50 | 2.00 | 8.00 |"]


def test_layers_are_grouped_by_window():
    times = {"1×1 1×8×4² → 8, nhwc": 0.5, "depthwise 3×3/2 1×8×4² → 8, nhwc": 3.0, "1×1 1×16×2² → 8, nhwc": 8.0}
    rows = [{"case": case, "kernelgen": 1.0, "oneDNN": time} for case, time in times.items()]
    assert tables.table({"resnet8-1": {"rows": rows}}, "resnet8-windows").splitlines()[2:] == [
        "| 1×1 | 2 | 2.00×, worst **0.50×** |",
        "| depthwise 3×3/2 | 1 | 3.00×, worst 3.00× |",
    ]


def test_a_missing_peer_is_named_and_left_out(monkeypatch, capsys):
    monkeypatch.setattr(peers, "_MODULES", {"NumPy": "numpy", "Absent": "absent"})
    assert list(peers.installed()) == ["NumPy"]
    assert peers.versions() == {"NumPy": np.__version__, "Absent": None}
    assert "Absent is left out" in capsys.readouterr().err


@pytest.mark.parametrize("suite", suites.SUITES.values(), ids=suites.SUITES)
def test_cases_are_valid_and_named_apart(suite):
    assert len({case.name for case in suite.cases}) == len(suite.cases)
    for case in suite.cases:
        assert parse(case.config).signature().sizes.keys() == case.sizes.keys()


@pytest.mark.parametrize("streams", read.STREAMS)
def test_the_plain_read_takes_in_every_word(streams):
    words, reader = read.buffer(100_000), read.Reader(streams, 1024)
    assert reader.read(words.ctypes.data, words.nbytes) == words.sum(dtype=np.int32)


def test_a_redraw_writes_the_tables_and_the_chart(root):
    assert command.main(["--redraw"], root) == 0
    page, picture = (root / command.PAGES[0]).read_text(), (root / command.CHART).read_text()
    for text in (
        "| f32 matmul | 2.00×, worst **0.50×** |",
        "| won | 10.0 | 8.00× oneDNN |",
        "| lost | 2,000 | **0.50×** NumPy (wrong: oneDNN) |",
        "| alone | 1.50 | no peer |",
        "| bound | 31.2 |",
        "- a CPU, target `avx2`, on 2026-01-02: oneDNN 3.1.0, libxsmm not installed.",
        "<!-- record: rnn -->\nNot measured.\n",
    ):
        assert text in page
    assert "loses (1 of 2)" in picture
    command.main(["--redraw"], root)
    assert ((root / command.PAGES[0]).read_text(), (root / command.CHART).read_text()) == (page, picture)


def test_the_chart_shows_a_loss_in_its_own_colour():
    (axes,) = chart.figure(RECORD).axes
    dots = {line.get_xdata()[0]: line.get_color() for line in axes.lines if line.get_marker() == "o"}
    assert dots == {8: chart.WIN, 0.5: chart.LOSS}
    assert axes.get_xlim()[0] < 0.5 and axes.get_xlim()[1] > 8


def test_a_part_replaces_its_own_figures_unless_it_fails(root, monkeypatch):
    def measure(name):
        if name == "f32-1":
            raise WrongResult(name)
        return MACHINE | {"rows": [{"call": "new", "ns": 1.23456}]}

    monkeypatch.setattr(command.worker, "measure", measure)
    assert command.main(["calls", "--dry-run"], root) == 0
    assert record.load(root / command.RECORD) == RECORD
    assert command.main(["f32-1", "calls"], root) == 1
    assert record.load(root / command.RECORD) == RECORD | {"calls": MACHINE | {"rows": [{"call": "new", "ns": 1.235}]}}


def test_the_pages_show_the_record_and_every_part():
    figures = record.load(command.ROOT / command.RECORD)
    pages = [(command.ROOT / page).read_text() for page in command.PAGES]
    assert [tables.fill(page, figures) for page in pages] == pages
    shown = set(re.findall(r"<!-- record: (\S+?)(?:-windows|-range)? -->", "".join(pages[:2])))
    assert [name for name in PARTS if not shown & {name, name.partition("-")[0]}] == []
