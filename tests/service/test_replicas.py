"""Two replicas on a real redis-server."""

import os
import signal
import subprocess
from concurrent.futures import ThreadPoolExecutor

import pytest

from support import needs
from support.services import ARTIFACT, Service, eventually, matmul


class Redis:
    def __init__(self, folder):
        self.socket = folder / "redis"
        self.url = f"unix://{self.socket}"
        self.client = needs.module("redis").Redis.from_url(self.url)
        self.start()

    def start(self):
        self.socket.unlink(missing_ok=True)
        options = ["--port", "0", "--unixsocket", self.socket, "--save", "", "--dir", self.socket.parent]
        self.process = subprocess.Popen([needs.program("redis-server"), *options], stdout=subprocess.DEVNULL)
        eventually(self.socket.exists)

    def kill(self):
        self.process.kill()
        self.process.wait()


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("r")


@pytest.fixture(scope="module")
def redis(folder):
    redis = Redis(folder)
    yield redis
    redis.client.close()
    redis.kill()


def replica(folder, redis, name):
    return Service(folder, cache_dir=folder / name, redis_url=redis.url)


@pytest.fixture(scope="module")
def pair(folder, redis):
    with replica(folder, redis, "a") as a, replica(folder, redis, "b") as b:
        yield a, b


def test_one_build_between_them(pair):
    config, before = matmul(), sum(service.builds() for service in pair)
    with ThreadPoolExecutor(8) as pool:
        answers = list(pool.map(lambda service: service.post(config, headers=ARTIFACT), pair * 4))
    assert sorted(answer.status_code for answer in answers) == [200] * 7 + [201]
    assert len({(answer.content, answer.headers["Kernelgen-Signature"]) for answer in answers}) == 1
    assert sum(service.builds() for service in pair) == before + 1


def test_one_build_between_them_after_one_timeout(pair, redis):
    config = matmul()
    with ThreadPoolExecutor() as pool:
        redis.process.send_signal(signal.SIGSTOP)
        answers = [pool.submit(service.post, config) for service in pair]
        try:
            for service in pair:
                eventually(lambda service=service: service.events("redis failed"))
        finally:
            redis.process.send_signal(signal.SIGCONT)
    assert sorted(answer.result().status_code for answer in answers) == [200, 201]


@pytest.mark.parametrize(("oldest", "what"), [("OLDEST_SERVER", "Redis server"), ("OLDEST_LIBRARY", "redis package")])
def test_too_old_a_redis_is_refused(redis, oldest, what, monkeypatch):
    from kernelgen_service import shared

    monkeypatch.setattr(shared, oldest, "100.2")
    with pytest.raises(ValueError, match=rf"{what} has version \d.*need 100.2 or later"):
        shared.SharedTier(redis.url)


def test_any_key_from_either(pair):
    for builder, other in (pair, pair[::-1]):
        path = builder.post(matmul()).headers["Location"]
        for form in ("", "/artifact", "/header"):
            assert other.http.get(path + form).content == builder.http.get(path + form).raise_for_status().content


def test_what_is_planted_in_redis_is_never_signed(pair, redis):
    a, b = pair
    config = matmul()
    genuine, other = a.post(config, headers=ARTIFACT), a.post(matmul()).json()["key"]
    name = "kernelgen:" + genuine.headers["Location"].rpartition("/")[2]
    assert redis.client.set(name, redis.client.get(f"kernelgen:{other}"), xx=True)
    rebuilt = b.post(config, headers=ARTIFACT)
    assert (rebuilt.status_code, rebuilt.content) == (201, genuine.content)


def test_tuning_is_shared_and_never_expires(pair, redis):
    a, b = pair
    asked = {"config": {"op": "matmul", "m": 96, "n": 96, "k": 96}, "target": "sse41", "cpu": "model"}
    winner = a.http.post("/v1/tuning/candidates", json=asked).json()["candidates"][1]
    a.http.post("/v1/tuning", json=asked | {"schedule": winner["schedule"]}).raise_for_status()
    assert b.http.post("/v1/kernels", json=asked).json()["key"] == winner["key"]
    assert redis.client.ttl("kernelgen:tuning") == -1
    assert redis.client.ttl(f"kernelgen:{winner['key']}") > 0


def test_a_replica_dies_holding_the_build_lock(folder, redis, pair):
    config = matmul()
    with replica(folder, redis, "c") as doomed, ThreadPoolExecutor() as pool:
        doomed.post(matmul())
        os.kill(doomed.workers()[0], signal.SIGSTOP)
        pool.submit(doomed.post, config)
        eventually(lambda: redis.client.keys("kernelgen:lock:*"))
        survivor = pool.submit(pair[0].post, config)
        doomed.process.kill()
        assert survivor.result().status_code == 201


def test_service_continues_while_redis_hangs_or_is_dead(pair, redis):
    a, b = pair
    old = matmul()
    a.post(old)
    redis.process.send_signal(signal.SIGSTOP)
    assert [a.post(old, cpu="model").status_code, a.post(matmul()).status_code] == [200, 201]
    redis.kill()
    assert [b.post(matmul()).status_code, b.http.get("/healthz").status_code] == [201, 200]
    assert a.metric("store_faults_total", tier="redis") > 0

    redis.start()
    name = "kernelgen:" + a.post(old).json()["key"]
    eventually(lambda: a.post(old) and redis.client.exists(name))
    eventually(lambda: b.http.get(f"/v1/kernels/{name.partition(':')[2]}").is_success)
