"""What a compiled file is trusted for, what damage does to it, and how it is written."""

import copy
import errno
import os
import random
import resource
import signal
import subprocess
import sys
from collections import Counter

import numpy as np
import pytest

from kernelgen_client import Client, ConfigError, KernelgenError, TrustError
from kernelgen_client.fetching import files
from kernelgen_client.fetching.protocol import Request
from kernelgen_client.onnx import InferenceSession, verify_model
from support.compiled import HEADER, SIGNER, STRANGER, Signing, compiled, forged, opened, split, trusting
from support.graphs import Net, config_of, floats, thorough
from support.machines import BEST
from support.services import isolated  # noqa: F401

FEEDS = {"x": floats(3, 70)}
KILLED = """
import os, sys
from kernelgen_client.fetching.files import replacing
with replacing(sys.argv[1], 0o644, lasting=True) as file:
    file.write(bytes(1 << 20))
    os.kill(os.getpid(), 9)
"""


def scaled(seed=0):
    net = Net()
    return net.model(net.Add(net.Mul(net.input("x", ["n", 70]), floats(70, seed=seed)), floats(2, 1, 70)))


def assert_scales(session, seed=0):
    np.testing.assert_allclose(session.run(None, FEEDS)[0], FEEDS["x"] * floats(70, seed=seed) + floats(2, 1, 70), 1e-4)


@pytest.fixture
def path(tmp_path):
    return compiled(scaled(), tmp_path / "m.kgm")


def test_with_a_key_only_its_signatures_count(path, tmp_path):
    assert_scales(opened(path, client=Client(public_key=[STRANGER.public_key, SIGNER.public_key])))
    for check in (opened, verify_model):
        with pytest.raises(TrustError, match="not signed for this request"):
            check(path, client=trusting(STRANGER))
    resigned = compiled(scaled(), tmp_path / "other.kgm", sign=STRANGER.sign)
    assert_scales(opened(resigned, client=trusting(STRANGER)))
    for part in ("runtimes", "programs"):
        body, index = split(path.read_bytes())
        (next(iter(index[part].values())) if part == "runtimes" else index[part][0]["code"])["signature"] = None
        resigned.write_bytes(forged(body, index))
        with pytest.raises(TrustError, match="is not signed, and"):
            opened(resigned)
        assert_scales(InferenceSession(resigned))


def test_without_a_key_only_the_suffix_lets_native_code_run(path):
    assert_scales(InferenceSession(path))
    for disguised in (path.read_bytes(), path.rename(path.with_suffix(".onnx"))):
        with pytest.raises(TrustError, match="holds native code"):
            InferenceSession(disguised)
        assert_scales(opened(disguised))


def test_altered_code_is_refused_whatever_its_checksum(path):
    sound = path.read_bytes()
    for number in (
        split(sound)[1]["programs"][0]["code"]["blob"],
        *(x["blob"] for x in split(sound)[1]["runtimes"].values()),
    ):
        body, index = split(sound)
        offset, size, _ = index["blobs"][number]
        body[offset + size - 9] ^= 1
        path.write_bytes(forged(body, index))
        with pytest.raises(ConfigError, match=r"its code for .* does not match its checksum"):
            InferenceSession(path)
        path.write_bytes(forged(body, index, resum=True))
        with pytest.raises(TrustError, match="not signed"):
            opened(path)


def test_other_signed_code_cannot_stand_in(path):
    matmul = {"op": "matmul", "m": 2, "n": 2, "k": 2}
    net = Net()
    wider = net.model(net.Add(net.Mul(net.input("x", ["n", 70]), floats(9, 1, 1, 70)), floats(2, 1, 70)))
    sound, cases = path.read_bytes(), [(matmul, "is not a graph's"), (config_of(wider), "bytes of weights in place of")]
    for config, message in cases:
        (body, index), (_, answer) = split(sound), Signing().answer(request := Request(config, BEST))
        body += bytes(-len(body) % 64)
        index["programs"][0]["code"] = {
            "blob": len(index["blobs"]),
            "request": request.digest(),
            "signature": answer[1],
        }
        index["blobs"].append([len(body), len(answer.artifact), ""])
        path.write_bytes(forged(body + answer.artifact, index, resum=True))
        with pytest.raises(ConfigError, match=message):
            opened(path)


def test_weights_are_checked_unless_the_caller_declines(path):
    path.write_bytes(path.read_bytes().replace(floats(70).tobytes(), floats(70, seed=1).tobytes()))
    assert_scales(opened(path, verify=False), seed=1)
    for check in (verify_model, opened, lambda path: opened(path.read_bytes()), lambda path: opened(path, verify=True)):
        with pytest.raises(ConfigError, match=r"bytes of weights at offset .* do not match their checksum"):
            check(path)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda x: b"", "cut short: it has 0 bytes"),
        (lambda x: x[:20], "cut short"),
        (lambda x: x[:-1], "cut short: it has .* and its header says"),
        (lambda x: x + b"\0", "is damaged: it has"),
        (lambda x: x[:8] + b"\3" + x[9:], "has format 3, and this client reads formats 1 to 2; upgrade"),
        (lambda x: x.replace(b"\r\n", b"\n"), "not a compiled model"),
        (lambda x: scaled().SerializeToString(), "not a compiled model"),
        (lambda x: b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
        (lambda x: x.replace(b'"required":["x"]', b'"required":["y"]'), "index does not match its checksum"),
    ],
)
def test_damage_is_named(path, change, message):
    path.write_bytes(change(path.read_bytes()))
    with pytest.raises(ConfigError, match=f"m.kgm .*{message}"):
        opened(path)


def test_what_is_no_file_is_named(tmp_path):
    os.mkfifo(tmp_path / "pipe.kgm")
    (tmp_path / "folder.kgm").mkdir()
    for name, message in (("pipe", "is a pipe"), ("folder", "is a folder"), ("missing", "No such file")):
        with pytest.raises(ConfigError, match=message):
            opened(tmp_path / f"{name}.kgm")


def test_verifying_notices_a_change_to_any_byte(path):
    sound, rng = path.read_bytes(), random.Random(0)
    assert verify_model(path) == [BEST]
    edges = [place for offset, size, _ in split(sound)[1]["blobs"] for place in (offset - 1, offset, offset + size)]
    for place in [*range(HEADER.size), *edges, *rng.sample(range(len(sound)), 200)]:
        damaged = bytearray(sound)
        damaged[place] ^= 1 << rng.randrange(8)
        with pytest.raises(ConfigError):
            verify_model(damaged)


def places(value):
    for key in range(len(value)) if isinstance(value, list) else value if isinstance(value, dict) else ():
        yield value, key
        yield from places(value[key])


def mutate(index, rng):
    (parent, key), (other, elsewhere) = rng.sample(list(places(index)), 2)
    old = parent[key]
    odd = [
        None,
        True,
        -1,
        0,
        1,
        2,
        64,
        2**63,
        10**30,
        1.5,
        "",
        "x",
        "neon",
        "\ud800",
        [],
        {},
        [[]],
        [0],
        ["x"],
        {"": 0},
    ]
    near = (
        [old + step for step in (-64, -1, 1, 64)] if type(old) is int else [old * 2] if type(old) in (list, str) else []
    )
    if rng.random() < 0.15:
        del parent[key]
    else:
        parent[key] = copy.deepcopy(rng.choice([rng.choice(odd), other[elsewhere], rng.choice(near or odd)]))


@pytest.mark.parametrize("turns", [600, thorough(10_000)])
def test_a_forged_index_gives_an_error_of_ours_or_the_right_result(path, turns):
    (body, sound), rng, outcomes = split(path.read_bytes()), random.Random(turns), Counter()
    client = trusting()
    for _ in range(turns):
        index = copy.deepcopy(sound)
        for _ in range(rng.choice([1, 1, 2, 3])):
            mutate(index, rng)
        try:
            verify_model(forged(body, index), client=client) if rng.random() < 0.2 else None
            session = opened(forged(body, index), client=client)
            session.get_inputs(), session.get_outputs(), session.get_overridable_initializers()
            assert_scales(session)
            outcomes["ran"] += 1
        except KernelgenError as error:
            outcomes[type(error).__name__] += 1
    assert outcomes.keys() >= {"ran", "ConfigError", "TrustError", "LoadError"}


def test_an_index_that_is_no_json_is_refused(path):
    body, _ = split(path.read_bytes())
    for index in (None, [], 7, {"blobs": [[[[[[]]]]]]}):
        with pytest.raises(ConfigError, match="is damaged: index"):
            opened(forged(body, index))


def test_equal_models_give_equal_files(path, tmp_path):
    assert compiled(scaled(), tmp_path / "again.kgm").read_bytes() == path.read_bytes()


def test_compiling_over_a_file_keeps_its_readers_and_its_permissions(path):
    old = opened(path)
    path.chmod(0o600)
    compiled(scaled(1), path)
    assert_scales(old, seed=0)
    assert_scales(opened(path), seed=1)
    assert path.stat().st_mode & 0o777 == 0o600


@pytest.mark.parametrize("unnamed", [True, False])
def test_a_full_disk_leaves_the_old_file(path, unnamed, monkeypatch):
    before, limits = path.read_bytes(), resource.getrlimit(resource.RLIMIT_FSIZE)
    if not unnamed:
        monkeypatch.setattr(files, "_open_unnamed", lambda folder, mode: None)
    resource.setrlimit(resource.RLIMIT_FSIZE, (len(before) - 100, limits[1]))
    try:
        with pytest.raises(OSError) as caught:
            compiled(scaled(1), path)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert (caught.value.errno, caught.value.filename) == (errno.EFBIG, str(path))
    assert list(path.parent.iterdir()) == [path] and path.read_bytes() == before
    assert_scales(opened(compiled(scaled(1), path)), seed=1)


def test_a_kill_leaves_the_old_file(path):
    before = path.read_bytes()
    assert subprocess.run([sys.executable, "-P", "-c", KILLED, path]).returncode == -signal.SIGKILL
    assert path.read_bytes() == before
    if unnamed := files._open_unnamed(str(path.parent), 0o600):
        os.close(unnamed)
        assert list(path.parent.iterdir()) == [path]
