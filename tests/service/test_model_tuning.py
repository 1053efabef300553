"""Tuning a model: the search on made-up times, and the way of its winners through the service."""

import functools
import json
from types import SimpleNamespace

import numpy as np
import onnx
import pytest

from kernelgen_client import ArgumentError, Client, ConfigError, ServiceError
from kernelgen_client.fetching.protocol import Request
from kernelgen_client.onnx import InferenceSession, compile_model
from kernelgen_client.tuning import budget, search, workload
from kernelgen_client.tuning.search import UNFUSED, ModelStep, Search
from kernelgen_service.cli import main
from support.graphs import Net, config_of, floats
from support.services import isolated, shared  # noqa: F401


class Fake:
    """A model whose schedules say what they cost at each of two sizes. It has a clock of its own."""

    def __init__(self, monkeypatch, offered, whole=sum):
        self.offered, self.whole, self.now, self.choices = offered, whole, 0.0, []
        monkeypatch.setattr(budget, "time", SimpleNamespace(monotonic=lambda: self.now))

    def build(self, choice):
        self.now += len(choice)
        self.choices.append(choice)
        if any("fails" in each for each in choice.values()):
            raise ServiceError("the compiler failed")
        steps, costs = [], []
        for node, (name, (default, *_)) in enumerate(self.offered.items()):
            schedule = choice.get(name, default)
            parts = [("product", [0.3, 0.3]), ("rest", [0.4, 0.4])] if schedule == UNFUSED else [(name, schedule["s"])]
            steps += [ModelStep(kernel, "kind", [node]) for kernel, _ in parts]
            costs += [cost for _, cost in parts]

        def time_steps():
            self.now += 0.1
            return list(zip(*costs, strict=True))

        return SimpleNamespace(
            key=json.dumps(choice),
            steps=steps,
            outputs=[[np.float32([sum("wrong" in each for each in choice.values())])]] * 2,
            time_steps=time_steps,
            time_calls=lambda: [self.whole(seconds) for seconds in time_steps()],
        )

    def tune(self, budget=200, current=None):
        outcome = Search(self.build, budget, progress=False).run(self.offered, current or {})
        return outcome, {winner.name: winner.schedule for winner in outcome.winners}


def costs(*each):
    return [{"s": x if isinstance(x, list) else [x, x]} for x in each]


def test_each_kernel_gets_its_fastest_candidate(monkeypatch):
    offered = {
        "best": costs(4, 3, 2, 5),
        "small gain": costs(1, 0.99),
        "costs a size": costs(1, [0.5, 1.1]),
        "apart": [*costs(1), UNFUSED],
        "together": [*costs(0.5), UNFUSED],
    }
    fake = Fake(monkeypatch, offered)
    outcome, winners = fake.tune()
    assert winners == json.loads(outcome.key) == {"best": {"s": [2, 2]}, "apart": UNFUSED}
    assert [(x.name, round(x.speedup, 2)) for x in outcome.winners] == [("best", 2), ("apart", 1.43)]
    assert (outcome.speedups, outcome.tried) == (pytest.approx([7.5 / 5.2] * 2), 7)
    assert max(map(len, fake.choices[:3])) > 1  # one build serves several kernels


@pytest.mark.parametrize(("neighbour", "expected"), [("b", {"a": UNFUSED}), ("another", {})])
def test_unfusing_a_kernel_makes_its_neighbour_look_no_faster(neighbour, expected, monkeypatch):
    """Both kernels name one node, and the neighbour may become another kernel. Its own candidate is slower."""
    fake = Fake(monkeypatch, {"a": [*costs(1), UNFUSED], "b": costs(1, 1.1)})
    plain = fake.build

    def build(choice):
        built = plain(choice)
        *steps, _ = built.steps
        built.steps = [*steps, ModelStep(neighbour if "a" in choice else "b", "kind", [0, 1])]
        return built

    fake.build = build
    assert fake.tune()[1] == expected


def test_the_budget_goes_to_what_costs_most(monkeypatch):
    offered = {
        name: costs(*np.linspace(cost, 2 * cost, 30)) for name, cost in (("tiny", 0.1), ("small", 20), ("large", 100))
    }
    fake = Fake(monkeypatch, offered)
    outcome, winners = fake.tune(budget=30)
    tries = [sum(name in choice for choice in fake.choices) for name in offered]
    assert 0 == tries[0] < tries[1] < tries[2] and sum(tries) == outcome.tried
    assert (winners, outcome.speedups, outcome.key) == ({}, [1, 1], "{}") and 15 < fake.now <= 30


def test_earlier_winners_are_tried_whatever_the_budget(monkeypatch):
    offered = {"a": costs(2, 3, 3, 1), "b": costs(2, 3, 1)}
    current = {"a": offered["a"][-1], "b": offered["b"][-1]}
    assert Fake(monkeypatch, offered).tune(0.01, current | {"gone": {}})[1] == current


def test_a_candidate_that_fails_or_changes_the_results_costs_no_other_its_win(monkeypatch):
    offered = {name: [{"s": [2, 2]}, {"s": [1, 1], name: True}] for name in ("a", "wrong", "b", "fails", "c")}
    outcome, winners = Fake(monkeypatch, offered).tune()
    assert list(winners) == ["a", "b", "c"]
    assert [(*schedule["kernels"], cause) for schedule, cause in outcome.rejected] == [
        ("fails", "the compiler failed"),
        ("wrong", "the model's results differ from the default's"),
    ]


def test_a_win_in_one_lucky_load_does_not_count(monkeypatch):
    fake, paces = Fake(monkeypatch, {"a": costs(2, 1)}), iter([0.9, 1.02, 0.9])
    plain = fake.build

    def build(choice):
        pace = functools.cache(lambda: next(paces) if choice else 1)
        return SimpleNamespace(**vars(plain(choice)) | {"time_calls": lambda: [pace()] * 2})

    fake.build = build
    assert fake.tune()[1] == {}


def test_faster_steps_do_not_win_unless_whole_calls_are_faster(monkeypatch):
    outcome, winners = Fake(monkeypatch, {"a": costs(2, 1)}, whole=lambda _: 2).tune()
    assert (winners, outcome.key, outcome.speedups) == ({}, "{}", [1, 1])


@pytest.mark.parametrize(
    ("challenger", "expected"),
    [
        ([[0.98]] * 8 + [[5]], [1 / 0.98]),  # one interruption
        ([[0.995]] * 50, None),  # steady but small
        ([[0.8]] * 7 + [[1.2]] * 2, None),  # chance does that one time in eleven
        ([[0.8]] * 70 + [[1.2]] * 30, [1.25]),
        ([[0.5, 1.02]] * 9, None),  # at another size's cost
    ],
)
def test_a_models_win_must_be_beyond_noise(challenger, expected):
    assert search.model_wins([[1] * len(row) for row in challenger], challenger) == expected


def test_outputs_agree_in_shape_and_in_every_index():
    x, indices = floats(5), np.arange(5)
    assert workload.outputs_agree([x, indices, np.float64(x)], [x + 1e-6, indices, np.float64(x)])
    for a, b in ((indices, indices + 1), (x > 0, x < 0), (x * 0, x[:1] * 0)):
        assert not workload.outputs_agree([x, a], [x, b])


def layer(columns):
    net = Net()
    return net.model(net.Relu(net.MatMul(net.input("x", ["rows", 8]), floats(8, columns))))


def test_a_graphs_record_and_key_follow_its_kernels_schedules():
    service, config = shared(), config_of(layer(17))
    asked = {"config": config, "target": "sse41", "cpu": "model"}
    offer = service.http.post("/v1/tuning/candidates", json=asked).json()
    ((name, (_, other, *_, last)),) = offer["kernels"].items()
    assert (last, offer["tuned"]) == (UNFUSED, {})
    keys = {offer["current"]}
    for schedule, kinds in ((other, ["matmul"]), (UNFUSED, ["matmul", "map"])):
        service.http.post("/v1/tuning", json=asked | {"schedule": {"kernels": {name: schedule}}}).raise_for_status()
        manifest = service.post(config, cpu="model").json()
        steps, kernels = manifest["model"]["steps"], manifest["model"]["kernels"]
        assert [step["kind"] for step in steps] == kinds
        assert schedule == UNFUSED or kernels[steps[0]["kernel"]]["schedule"] == schedule
        assert service.http.post("/v1/tuning/candidates", json=asked).json()["tuned"] == {name: schedule}
        keys.add(manifest["key"])
    assert len(keys) == 3 and service.post(config, cpu="other").json()["key"] == offer["current"]

    stale = [{"kernels": {"gone": other}}, {"kernels": {name: other | {"rows": 99}}}]
    for schedule in (*stale, {"kernels": []}, {"kernels": {name: 1}}, other):
        refusal = service.http.post("/v1/tuning", json=asked | {"schedule": schedule})
        assert (refusal.status_code, refusal.json()["detail"][0]["loc"][:2]) == (422, ["body", "schedule"])
    default = service.post(config).json()["model"]["kernels"]
    for schedule in stale:  # as a record may be after an upgrade
        assert service.post(config, schedule=schedule).json()["model"]["kernels"] == default
    service.http.post("/v1/tuning", json=asked | {"schedule": {"kernels": {}}}).raise_for_status()
    assert service.post(config, cpu="model").json()["key"] == offer["current"]


@pytest.fixture
def every_candidate_wins(monkeypatch):
    """Which schedule is faster depends on the machine."""
    monkeypatch.setattr(search, "speedup_beyond_noise", lambda *_: 1.5)
    monkeypatch.setattr(search, "_median_speedup", lambda *_: 1.5)
    monkeypatch.setattr(search, "model_wins", lambda default, _: [1.25] * len(default[0]))


def key_of(model, client):
    (program,) = InferenceSession(model, client=client).variants.programs.values()
    return program.manifest["key"]


def test_sessions_and_compiled_files_get_the_winners(every_candidate_wins, tmp_path):
    model, feed, url, key = layer(33), {"x": floats(5, 8)}, shared().url, shared().public_key
    client = Client(url, public_key=key)
    default, right = key_of(model, client), InferenceSession(model, client=client).run(None, feed)
    result = client.tune_model(model, sizes={"rows": [1, 9]}, budget=0.01, progress=False)
    assert (result.improved, result.speedup, result.tried, result.rejected) == (True, 1.25, 1, [])
    assert result.shapes == [{"x": (1, 8)}, {"x": (9, 8)}] and result.kernels[0].kind == "matmul"

    second = Client(url, cache_dir=tmp_path / "second", public_key=key)
    compile_model(model, file := tmp_path / "tuned.kgm", client=second)
    offline = Client(url, public_key=key, offline=True)
    assert key_of(model, offline) == key_of(model, second) == key_of(file, second) == result.key != default
    np.testing.assert_allclose(InferenceSession(file, client=second).run(None, feed), right, atol=1e-5)

    with pytest.raises(ArgumentError, match="tune its ONNX file"):
        client.tune_model(file)
    for mistake in ({"sizes": {"n": 3}}, {"sizes": {"rows": 0}}, {"feeds": {"y": 1}}, {"budget": 0}):
        with pytest.raises(ArgumentError, match=r"^(n|rows|feeds|budget): "):
            client.tune_model(model, **mistake)
    with pytest.raises(ConfigError, match="tune_model"):
        client.tune(config_of(model))


def test_the_command(every_candidate_wins, tmp_path, capsys):
    onnx.save(layer(49), path := tmp_path / "m.onnx")
    default = key_of(path, Client(shared().url))
    assert main(["tune", str(path), "--url", shared().url, "--size", "rows=3", "--budget", "0.01", "--dry-run"]) == 0
    printed = capsys.readouterr().out
    assert "1.25x at x [3, 8]" in printed and "matmul" in printed and 'schedule {"kernels": {"' in printed
    assert key_of(path, Client(shared().url, cache_dir=tmp_path / "second")) == default


def test_the_commands_winners_go_into_a_file_with_the_same_options(every_candidate_wins, tmp_path):
    onnx.save(layer(65), path := tmp_path / "m.onnx")
    file, bounds = tmp_path / "m.kgm", 'rows={"max": 9}'
    both = [str(path), "--url", shared().url, "--weights", '{"dtype": "s8"}', "--no-winograd"]
    assert main(["tune", *both, "--fix", bounds, "--budget", "0.01"]) == 0
    assert main(["compile", *both, "--size", bounds, "-o", str(file)]) == 0
    (program,) = InferenceSession(file).variants.programs.values()
    assert program.manifest["schedule"]["kernels"]
    assert main(["tune", '{"op": "matmul", "m": 1, "n": 1, "k": 1}', "--no-winograd"]) == 1


def test_each_target_of_a_file_takes_its_own_cpus_winners(tmp_path, capsys):
    onnx.save(model := layer(81), path := tmp_path / "m.onnx")
    service, asked = Client(shared().url).service, Request(config_of(model), "sse41", "old")
    kernels = service.json("POST", "/v1/tuning/candidates", asked.body())["kernels"]
    service.send("POST", "/v1/tuning", asked.body(schedule={"kernels": {x: each[1] for x, each in kernels.items()}}))
    command = ["compile", str(path), "--url", shared().url, "--target", "sse41", "-o", str(tmp_path / "m.kgm")]
    for cpus, tuned in {(): 0, ("old",): 1, ("sse41=old", "new"): 1, ("old", "sse41=host"): 0}.items():
        assert main([*command, *(f"--cpu={cpu}" for cpu in cpus)]) == 0
        assert capsys.readouterr().out.splitlines()[2].split()[:3] == ["sse41", "1", str(tuned)]
    assert main([*command, "--cpu", "avx2=old"]) == 1
    assert "'avx2' is none of the targets sse41" in capsys.readouterr().err
