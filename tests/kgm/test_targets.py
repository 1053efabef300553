"""Weights are packed for targets that the host does not run, and targets share those that come out equal."""

import numpy as np
import pytest
from onnx import TensorProto

from kernelgen.building import compiler
from kernelgen.building.recipe import Recipe
from kernelgen.config import parse
from kernelgen_client import ConfigError, LoadError, ServiceError, host
from kernelgen_client.fetching.protocol import Request
from kernelgen_client.kgm.compiling import packed_weights
from kernelgen_client.kgm.opening import CompiledFile
from kernelgen_client.onnx import verify_model
from kernelgen_client.onnx.translate import read_model
from support import walker
from support.compiled import built, compiled, fetch, opened, trusting
from support.graphs import MICROSOFT, Net, assert_close, by_reference, config_of, floats, session, thorough
from support.machines import BEST, EVERY, FOREIGN, HOST, machine

BASE = HOST[-1]


def codes(*shape, dtype=np.int8):
    return np.random.default_rng(shape).integers(0, 256, shape).astype(dtype)


def small():
    """Its depthwise weights have panels one vector wide, and one layer serves both a constant and the input."""
    net = Net()
    x, shared = net.input("x", [1, 6, 4, 5]), net.constant(floats(20, 32))
    y = net.Reshape(net.Conv(x, floats(6, 1, 3, 3), group=6, pads=[1] * 4), [6, 20])
    return net.model(net.Concat(net.MatMul(y, shared), net.Neg(net.MatMul(floats(6, 20), shared)), axis=0))


def every_format():
    net = Net()
    x, image = net.input("x", ["rows", 70]), net.input("image", [1, 24, 20, 20])
    bytes_, pixels = net.input("bytes", ["rows", 70], np.uint8), net.input("pixels", [1, 24, 6, 6], np.uint8)
    narrow = [net.MatMul(net.Cast(x, to=to), net.Cast(floats(70, 21), to=to)) for to in (TensorProto.BFLOAT16, 10)]
    nibbles = codes(21, 3, 16, dtype=np.uint8), floats(63), codes(42, dtype=np.uint8)
    options = {"K": 70, "N": 21, "bits": 4, "block_size": 32, "domain": MICROSOFT}
    return net.model(
        net.Gemm(x, floats(21, 70), transB=1),
        net.MatMul(x, floats(70, 2)),
        *narrow,
        net.MatMulInteger(bytes_, codes(70, 21), np.uint8(7), codes(21)),
        *(net.MatMulNBits(x, *nibbles, accuracy_level=level, **options) for level in (0, 4)),
        net.Conv(image, floats(24, 24, 3, 3), pads=[1] * 4),
        net.Conv(image, floats(21, 24, 1, 2)),
        net.Conv(image, floats(24, 1, 3, 3), group=24),
        net.ConvInteger(pixels, codes(21, 24, 3, 3), np.uint8(7), pads=[1] * 4),
        net.ConvInteger(pixels, codes(21, 24, 1, 1) // 4, np.uint8(7)),
        net.ConvInteger(pixels, codes(24, 1, 3, 3), np.uint8(7), group=24),
        net.LSTM(net.Unsqueeze(x, [1]), floats(1, 20, 70), floats(1, 20, 5), floats(1, 40), hidden_size=5),
    )


def test_a_file_for_the_other_architecture_runs_there(tmp_path):
    path, feeds = compiled(small(), tmp_path / "m.kgm", targets=FOREIGN[0]), {"x": floats(1, 6, 4, 5)}
    assert verify_model(path, client=trusting()) == FOREIGN[:1]
    with pytest.raises(LoadError, match=f"compiled for '{FOREIGN[0]}', and this host runs only {BEST}"):
        opened(path)
    with pytest.raises(LoadError, match="not a CPU target of"):
        opened(path, target=FOREIGN[0])
    file = CompiledFile(path, trusting().trust)
    (entry,) = file.index.programs
    arena = b"".join(file.reader.read(number, "weights") for number in entry.buffers)
    result = walker.first_output(machine(FOREIGN[0]).launcher, file.graph(entry), arena, feeds)
    assert_close([result.reshape(12, 32)], by_reference(small(), feeds))


@pytest.mark.skipif(len(HOST) < 2, reason="this CPU has one target")
def test_an_older_host_compiles_for_a_newer_and_equal_weights_are_stored_once(tmp_path, monkeypatch):
    with monkeypatch.context() as older:
        older.setattr(host, "host_targets", lambda: [BASE])
        path = compiled(small(), tmp_path / "m.kgm", targets=f"{BASE}, {BEST}")
    feeds = {"x": floats(1, 6, 4, 5)}
    assert opened(path).variants.target == BEST
    for target in (BASE, BEST):
        assert_close(opened(path, target=target).run(None, feeds), by_reference(small(), feeds))
    assert opened(path, target=BASE).run(None, feeds)[0].tobytes() == (
        session(small(), target=BASE).run(None, feeds)[0].tobytes()
    )
    file = CompiledFile(path, trusting().trust)
    first, second = (set(entry.buffers) for entry in file.index.programs)
    assert max(file.reader.blobs[number].size for number in first & second) >= 20 * 32 * 4
    with pytest.raises(LoadError, match="not for 'avx9'"):
        opened(path, target="avx9")


@pytest.mark.thorough
@pytest.mark.parametrize("on", EVERY)
def test_a_loader_on_any_host_packs_the_bytes_that_the_target_does(on):
    source, config, where = read_model(every_format()), parse(config_of(every_format())), machine(on)
    weights = {name: weight.array() for name, weight in source.weights.items()}
    own = walker.arena(where.launcher or (), built(Recipe.of(config, where.target)), weights)
    for other in dict.fromkeys([BEST, BASE, FOREIGN[0]]):
        loader = built(Recipe.of(config, f"{where.target.name}@{other}"))
        assert walker.arena(machine(other).launcher or (), loader, weights) == own, other


@pytest.mark.parametrize("how", [thorough("s8"), thorough("u4")])
def test_compressed_weights_for_the_other_architecture(how, tmp_path):
    net = Net()
    table, feeds = net.constant(floats(70, 64)), {"ids": np.array([3, 69, 0])}
    model = net.model(net.MatMul(net.Gather(table, net.input("ids", ["n"], np.int64)), net.Transpose(table)))
    file = CompiledFile(compiled(model, tmp_path / "m.kgm", targets=FOREIGN, weights=how), trusting().trust)
    for entry in file.index.programs:
        arena = b"".join(file.reader.read(number, "weights") for number in entry.buffers)
        result = walker.first_output(machine(entry.target).launcher, file.graph(entry), arena, feeds)
        assert_close([result.reshape(3, 70)], session(model, weights=how).run(None, feeds), 1e-4)


def test_a_loader_with_other_schedules_is_refused():
    artifact = fetch(Request(config_of(small()), FOREIGN[0]))

    def retuned(request):
        answer = fetch(request)
        for number in answer.manifest["model"]["packers"][:1]:
            answer.manifest["model"]["kernels"][number]["schedule"] = {"algorithm": "another"}
        return answer

    with pytest.raises(ServiceError, match="do not match"):
        packed_weights(artifact, read_model(small()), retuned)


def test_a_loader_is_no_model_and_no_target_of_a_file(tmp_path):
    name = f"{FOREIGN[0]}@{BASE}"
    assert fetch(Request(config_of(small()), name)).manifest["model"]["sections"].keys() == {"start", "load"}
    with pytest.raises(LoadError, match="not a CPU target"):
        trusting().graph(config_of(small()), name)
    for targets in (name, "sm_80", "", ["avx2", "nope"]):
        with pytest.raises(ConfigError, match="expected some of the CPU targets"):
            compiled(small(), tmp_path / "m.kgm", targets=targets)
    with pytest.raises(Exception, match="only packs weights"):
        compiler.build(Recipe.of(parse({"op": "runtime", "abi": 1}), name))
