"""Fleet tuning: the service's records, and the client's contest."""

import json

import numpy as np
import pytest

from kernelgen import reference
from kernelgen.config import parse
from kernelgen_client import ArgumentError, Client
from kernelgen_client.tuning import contest, workload
from kernelgen_service.cli import main
from support.services import Service, assert_multiplies, isolated, shared  # noqa: F401


def square(size):
    return {"op": "matmul", "m": size, "n": size, "k": size}


def candidates(service, config, target="sse41", cpu="model"):
    asked = {"config": config, "target": target, "cpu": cpu}
    return asked, service.http.post("/v1/tuning/candidates", json=asked).json()["candidates"]


def test_a_record_holds_for_its_config_target_and_cpu_only():
    service = shared()
    asked, (default, winner, *_) = candidates(service, square(97))
    assert service.post(square(97), cpu="model").json()["key"] == default["key"]
    service.http.post("/v1/tuning", json=asked | {"schedule": winner["schedule"]}).raise_for_status()
    assert service.post(square(97), cpu="model").json()["key"] == winner["key"]
    assert service.post(square(97.0) | {"src": "float32"}, cpu="model").json()["key"] == winner["key"]
    assert {service.post(square(97), **cpu).json()["key"] for cpu in ({}, {"cpu": "other"})} == {default["key"]}
    assert (
        service.post(square(97), "avx", cpu="model").json()["key"]
        == candidates(service, square(97), "avx")[1][0]["key"]
    )

    service.http.post("/v1/tuning", json=asked | {"schedule": default["schedule"]}).raise_for_status()
    assert service.post(square(97), cpu="model").json()["key"] == default["key"]


def test_a_report_must_name_a_candidate():
    asked, (default, *_) = candidates(shared(), square(98))
    for schedule in ({}, default["schedule"] | {"code": "c3"}, dict.fromkeys(default["schedule"], 12345)):
        refusal = shared().http.post("/v1/tuning", json=asked | {"schedule": schedule})
        assert (refusal.status_code, refusal.json()["detail"][0]["loc"]) == (422, ["body", "schedule"])


def test_records_outlive_the_cache_and_are_checked_again(tmp_path):
    with Service(tmp_path) as service:
        asked, (default, winner, *_) = candidates(service, square(99))
        service.http.post("/v1/tuning", json=asked | {"schedule": winner["schedule"]}).raise_for_status()
    assert main(["cache", "clear", "--cache-dir", str(service.cache_dir)]) == 0
    with Service(tmp_path, cache_size=1) as service:
        assert service.post(square(99), cpu="model").json()["key"] == winner["key"]
        [path] = (service.cache_dir / "tuning").iterdir()
        dropped = json.dumps(json.loads(path.read_text()) | {"schedule": {"from": "an older compiler"}})
        for text in (dropped, "{"):
            path.write_text(text)
            assert service.http.post("/v1/tuning/candidates", json=asked).json()["current"] == default["key"]


def test_a_record_names_its_schedule_by_decisions_and_not_by_the_reason(tmp_path):
    config = {"op": "conv2d", "shape": [1, 4, 6, 6], "out_channels": 8, "kernel": 3}
    with Service(tmp_path) as service:
        asked, (_, winner, *_) = candidates(service, config)
        reworded = winner["schedule"] | {"reason": "in other words"}
        service.http.post("/v1/tuning", json=asked | {"schedule": reworded}).raise_for_status()
        [path] = (service.cache_dir / "tuning").iterdir()
        record = json.loads(path.read_text())
        assert "reason" not in record["schedule"]
        for stored in (record["schedule"], reworded):
            path.write_text(json.dumps(record | {"schedule": stored}))
            assert service.http.post("/v1/tuning/candidates", json=asked).json()["current"] == winner["key"]


def test_a_second_client_and_a_bundle_get_the_tuned_kernel(tmp_path, monkeypatch):
    """The verdict is fixed, since which schedule is faster depends on the machine."""
    monkeypatch.setattr(contest, "speedup_beyond_noise", lambda *_: 1.25)
    config, url, key = square(100), shared().url, shared().public_key
    first = Client(url, public_key=key)
    default = first.kernel(config | {"src": "f32"})
    result = first.tune(config, budget=0.5, progress=False)
    assert (result.improved, result.speedup, result.rejected) == (True, 1.25, [])
    assert result.key != default.key
    assert first.kernel(config).key == first.kernel(config | {"src": "f32"}).key == result.key

    tuned = Client(url, cache_dir=tmp_path / "second", public_key=key).kernel(config)
    assert (tuned.key, tuned.manifest["schedule"]) == (result.key, result.schedule)
    assert_multiplies(tuned)

    for cpu, expected in (("host", result.key), ("other", default.key)):
        options = ["--url", url, "--target", result.target, "--cpu", cpu, "-o", str(tmp_path / cpu)]
        assert main(["bundle", json.dumps(config), *options]) == 0
        assert Client(bundle=tmp_path / cpu, public_key=key, offline=True).kernel(config).key == expected


def test_a_dry_run_reports_nothing(monkeypatch):
    monkeypatch.setattr(contest, "speedup_beyond_noise", lambda *_: 1.25)
    client, config = Client(shared().url), square(101) | {"m": None}
    result = client.tune(config, sizes={"m": [1, 9]}, budget=0.01, report=False, progress=False)
    assert (result.sizes, result.tried) == ([{"m": 1}, {"m": 9}], 2)
    assert client.kernel(config).key != result.key
    for sizes in ({"k": 3}, {"m": 0}, {"m": []}, {"m": "4"}):
        with pytest.raises(ArgumentError, match=r"^[km]: "):
            client.tune(config, sizes=sizes, report=False)


@pytest.mark.parametrize(
    "config",
    [
        square(24) | {"m": None, "post_ops": [{"op": "sum"}]},
        square(32) | {"src": {"dtype": "u8", "scale": "row", "zero_point": "tensor"}, "weights": "s8"},
        square(24) | {"op": "brgemm", "weights": {"dtype": "f32", "const": True}, "beta": 1},
        square(24) | {"op": "brgemm", "addressing": "offset", "virtual_padding": True},
        square(24) | {"op": "brgemm", "addressing": "address"},
        {"op": "rnn", "cell": "gru", "steps": None, "batch": 2, "input": 8, "hidden": 8},
    ],
    ids=lambda config: f"{config['op']} {list(config)[-1]}",
)
def test_arguments_of_every_kind_are_made_from_the_manifest(config):
    """They are valid, and they would expose a wrong candidate: the result is finite and needs all of every operand."""
    kernel = Client(shared().url).kernel(config)
    written = [a["name"] for a in kernel.manifest["arguments"] if a["role"] in ("output", "inout")]

    def outputs(arguments):
        copies = {name: arguments[name].copy() for name in written}
        kernel(**arguments | copies)
        return copies

    for sizes in workload.size_sets(kernel.manifest, {}):
        arguments = workload.random_arguments(kernel.manifest, sizes)
        found = outputs(arguments)
        assert reference.mismatch(parse(config), arguments, found) is None
        dst = found["dst"]
        assert np.isfinite(dst).all()
        assert len(np.unique(dst)) > 0.9 * dst.size
        for name in arguments.keys() & {"src", "weights", "weights_ih", "weights_hh", "acc"}:
            for half in (0, 1):
                damaged = np.array(arguments[name])
                np.array_split(damaged.reshape(-1), 2)[half][:] = 0
                given = list(damaged) if isinstance(arguments[name], list) else damaged
                assert not workload.agree(dst, outputs(arguments | {name: given})["dst"]), (name, sizes)


@pytest.mark.parametrize(("scale", "rejected"), [(1, 0), (0.5, 1)])
def test_every_candidate_adds_to_the_same_dst(scale, rejected):
    configs = [square(24) | {"m": None, "post_ops": [{"op": "sum", "scale": each}]} for each in (1, scale)]
    race = contest.Contest(Client(shared().url).kernel, 0.001, progress=False)
    result = race.run(configs, {}, "model")
    assert (result.tried, len(result.rejected)) == (2, rejected)


def test_a_candidate_with_another_result_cannot_win():
    client = Client(shared().url)
    kernels = {"right": client.kernel(square(8)), "wrong": client.kernel(square(8) | {"post_ops": [{"op": "relu"}]})}
    race = contest.Contest(lambda schedule: kernels[schedule["is"]], 0.01, progress=False)
    result = race.run([{"is": "right"}, {"is": "wrong"}], {}, "model")
    assert (result.improved, result.key) == (False, kernels["right"].key)
    assert result.rejected == [({"is": "wrong"}, "its result differs from the default's")]


@pytest.mark.parametrize(
    ("challenger", "expected"),
    [
        ([[0.8]] * 9, 1.25),
        ([[0.8]] * 8 + [[5]], 1.25),  # one interruption
        ([[0.98]] * 9, None),  # steady but small
        ([[0.8]] * 5 + [[1.2]] * 4, None),  # large but unsteady
        ([[0.5, 1.1]] * 9, None),  # at another size's cost
        ([[0.64, 1]] * 9, 1.25),
    ],
)
def test_a_win_within_the_noise_keeps_the_default(challenger, expected):
    default = [[1] * len(row) for row in challenger]
    assert contest.speedup_beyond_noise(default, challenger) == pytest.approx(expected)


def test_results_agree_only_up_to_rounding():
    values = np.random.default_rng(0).standard_normal(1000).astype(np.float32)
    one_wrong, one_nan = values.copy(), values.copy()
    one_wrong[-1], one_nan[-1] = values[-1] + 0.01, np.nan
    assert workload.agree(values, values + np.float32(1e-5)) and workload.agree(one_nan, one_nan)
    assert not workload.agree(values, one_wrong) and not workload.agree(values, one_nan)
    assert workload.agree(np.uint8([0, 255]), np.uint8([1, 254])) and not workload.agree(np.uint8([0]), np.uint8([255]))
