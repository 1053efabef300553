"""A model's object, header and weights, as a C program uses them."""

import ctypes
import errno
import os
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

from kernelgen.hardware.targets import TARGETS
from kernelgen.standalone.records import Status
from kernelgen_client import ArgumentError, Client
from kernelgen_client.onnx import InferenceSession
from kernelgen_service.cli import build_model, main
from support import needs
from support.c_model import STRICT, Library, build, converse, first_output, link, tensors
from support.graphs import Net, floats
from support.machines import BEST, FOREIGN, HOST, QEMU_CPUS
from support.services import eventually, isolated, shared  # noqa: F401

ARCH, OLDEST = TARGETS[BEST].arch, HOST[-1]
DTYPES = [np.float32, np.float32]
EXAMPLE = Path(__file__).parents[2] / "examples" / "c" / "embed.c"


def small_model():
    """The size of its second output depends on the data."""
    net = Net()
    ids, gain = net.input("ids", ["length"], np.int64), net.input("gain", ["length", 1])
    rows = net.Mul(net.node("Gather", floats(50, 96), ids, name='look "up"\n*/'), gain)
    y = net.Relu(net.MatMul(rows, floats(96, 128)))
    first = net.Slice(y, [0], net.Gather(ids, [0]))
    return net.model(y, first)


def feed(length, first=2):
    return [np.array([first, *range(1, length)]) % 64, floats(length, 1)]


CALLS = [feed(40), feed(40, 30), feed(3, 0), feed(49, 49), feed(1)]


def expected(model, calls, target=None):
    session = InferenceSession(model, client=Client(shared().url), target=target)
    names = [each.name for each in session.get_inputs()]
    return [session.run(None, dict(zip(names, arrays, strict=True))) for arrays in calls]


def assert_same_bits(got, wanted):
    described = [[[(x.shape, x.tobytes()) for x in outputs] for outputs in results] for results in (got, wanted)]
    assert described[0] == described[1]


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    folder = build(small_model(), tmp_path_factory.mktemp("c"), [OLDEST, BEST])
    link(folder, ARCH, "-static")
    return folder


@pytest.mark.parametrize(("threads", "way"), [(1, "included"), (3, "included"), (3, "callers")])
def test_a_c_program_gives_the_sessions_bits(built, threads, way):
    got = converse([built / "net", built / "net.kgm", threads, way], CALLS, DTYPES)
    assert (got.target, got.shared_phases > 0) == (BEST, way == "callers")
    assert [len(second) for _, second in got.results] == [2, 30, 0, 49, 1]
    assert_same_bits(got.results, expected(small_model(), CALLS))


def test_the_target_is_picked_at_run_time(built):
    command, qemu = [built / "net", built / "net.kgm", 2, "included"], [needs.program(f"qemu-{ARCH}"), "-cpu"]
    for got in (
        converse([*command, OLDEST], CALLS, DTYPES),
        converse([*qemu, QEMU_CPUS[OLDEST], *command], CALLS, DTYPES),
    ):
        assert got.target == OLDEST
        assert_same_bits(got.results, expected(small_model(), CALLS, OLDEST))
    for refused in ([*command, "other"], *[[*qemu, "Conroe", *command]] * (ARCH == "x86_64")):
        with pytest.raises(RuntimeError, match="status 1: this CPU runs none of the targets"):
            converse(refused, [], DTYPES)


@pytest.mark.skipif("amx" not in HOST, reason="this host does not run amx")
def test_amx_runs_on_any_threads_and_gives_way_where_linux_refuses_it(tmp_path):
    net, random = Net(), np.random.default_rng(0)
    x, weights = random.integers(256, size=(300, 256), dtype="u1"), random.integers(-128, 128, (256, 512), "i1")
    model = net.model(net.MatMulInteger(net.input("x", ["rows", 256], np.uint8), weights))
    program = link(build(model, tmp_path, ["avx2", "amx"]), ARCH)
    assert "tdpbusd" in subprocess.check_output([needs.program("objdump"), "-d", tmp_path / "net.o"], text=True)
    for way, target in {"included": "amx", "callers": "amx", "cramped": "avx2"}.items():
        got = converse([program, tmp_path / "net.kgm", 3, way], [[x]], [np.int32])
        assert got.target == target
        np.testing.assert_array_equal(got.results[0][0], x.astype(np.int32) @ weights)


def test_another_architecture(tmp_path):
    target = FOREIGN[0]
    arch = TARGETS[target].arch
    program = link(build(small_model(), tmp_path, [target]), arch, "-static")
    command = [needs.program(f"qemu-{arch}"), "-cpu", QEMU_CPUS[target], program, tmp_path / "net.kgm", 2]
    included, callers = (converse([*command, way], CALLS, DTYPES).results for way in ("included", "callers"))
    assert_same_bits(included, callers)
    for got, wanted in zip(included, expected(small_model(), CALLS), strict=True):
        for a, b in zip(got, wanted, strict=True):
            np.testing.assert_allclose(a, b, atol=1e-4, strict=True)


@pytest.mark.parametrize("way", ["included", "callers"])
def test_a_wrong_input_gets_the_sessions_message_and_the_next_call_works(built, way):
    (ids, gain), session = feed(4), InferenceSession(small_model(), client=Client(shared().url))
    wrong = {}
    for arrays in ([ids + 50, gain], [ids[None], gain], [ids[0, ...], gain], [ids, floats(4, 120)]):
        with pytest.raises(ArgumentError) as refusal:
            session.run(None, {"ids": arrays[0], "gain": arrays[1]})
        wrong[str(refusal.value)] = arrays
    assert "input 'gain': expected the shape [length, 1], got [4, 120]" in wrong
    wrong["input 'gain': length is 3 here, and 4 in 'ids'"] = [ids, gain[:3]]  # a session would build another program
    calls = [call for each in wrong.values() for call in (each, feed(4))]
    results = converse([built / "net", built / "net.kgm", 2, way], calls, DTYPES).results
    assert results[::2] == [(Status.BAD_INPUT, message) for message in wrong]
    assert_same_bits(results[1::2], expected(small_model(), calls[1::2]))


@pytest.fixture(scope="module")
def library(built):
    return Library(built)


def test_other_weights_are_refused(library, tmp_path):
    content, result = Path(os.fsdecode(library.weights)).read_bytes(), np.ones(1, np.int64)
    for other in (b"", content[:-1], content + b"\0", content[:63] + bytes([content[63] ^ 1]) + content[64:]):
        (tmp_path / "other").write_bytes(other)
        assert (library.load(result, bytes(tmp_path / "other"), None), result[0]) == (Status.WRONG_WEIGHTS, 0)
    for path, cause in ((tmp_path / "missing", errno.ENOENT), (tmp_path, errno.ENODEV)):
        assert (library.load(result, bytes(path), None), ctypes.get_errno()) == (Status.CANNOT_READ, cause)
    assert str(tmp_path / "other") not in Path("/proc/self/maps").read_text()


def test_a_buffer_that_is_shorter_than_the_code_needs_is_refused(built, tmp_path, monkeypatch):
    """The file's index is not signed. A session refuses such a file as it opens."""
    packed = build_model._packed

    def shortened(reader, numbers):
        return {number: buffer._replace(size=0, checksum=0) for number, buffer in packed(reader, numbers).items()}

    monkeypatch.setattr(build_model, "_packed", shortened)
    assert main(["build", str(built / "net.kgm"), "--prefix=net", f"--target={BEST}", f"-o{tmp_path}/net.o"]) == 0
    library, context = Library(tmp_path), np.ones(1, np.int64)
    model = library.handle("load", bytes(built / "net.kgm"), None)
    assert (library.open(context, model), context[0]) == (Status.WRONG_WEIGHTS, 0)
    library.unload(model)


def test_wrong_arguments_are_refused(library):
    model, result, (ids, gain) = library.handle("load", library.weights, None), np.zeros(1, np.int64), feed(4)
    context, inputs, outputs = library.handle("open", model), tensors([ids, gain]), np.zeros((2, 18), np.int64)
    assert library.workspace_size(context, inputs, result) == 0
    memory = np.zeros((size := result[0]) + 64, np.uint8)
    workspace = memory[-memory.ctypes.data % 64 :]
    statuses = [
        library.load(None, library.weights, None),
        library.load(result, None, None),
        library.load(result, library.weights, np.array([0, -1, 0, 0])),
        library.load_memory(result, workspace[1:], 64, None),
        library.open(result, None),
        library.workspace_size(context, inputs, None),
        library.run(None, inputs, outputs, None, 0),
        library.run(context, None, outputs, None, 0),
        library.run(context, inputs, None, None, 0),
        library.run(context, inputs, outputs, workspace[8:], size),
    ]
    assert statuses == [Status.BAD_ARGUMENT] * len(statuses)

    def failure(change, value, *own):
        changed = inputs.copy()
        changed[change] = value
        return library.explain(context, library.run(context, changed, outputs, *(own or (None, 0))))

    small = f"the workspace has {size - 1} bytes, and these inputs need {size}"
    assert failure((0, 1), 1, workspace, size - 1) == (Status.SMALL_WORKSPACE, small)
    assert failure((0, 2), -(2**63))[1].startswith(f"input 'ids': length is {-(2**63)}, and must be from 0 to ")
    for address in (0, ids.ctypes.data + 4):
        assert failure((0, 0), address) == (Status.BAD_INPUT, "input 'ids': its data is null or misaligned")
    for own in ((), (workspace, size)):
        assert failure((0, 1), 1, *own) == (Status.OK, "no error")
        for output in outputs[:, 0].copy():
            assert failure((1, 0), output, *own)[1] == "input 'gain': this call would overwrite it; copy it first"
    assert library.explain(0, 99) == (99, "no such status")
    library.close(None), library.close(context), library.unload(None), library.unload(model)


def test_contexts_share_a_model_whose_threads_end_with_it(library):
    def threads():
        return set(os.listdir("/proc/self/task"))

    wanted, before = [outputs[0].tobytes() for outputs in expected(small_model(), CALLS)], threads()
    model = library.handle("load", library.weights, np.array([0, 4, 0, 0]))
    own = threads() - before
    assert len(own) == 3

    def call_all(_):
        context = library.handle("open", model)
        results = [first_output(library, context, arrays) for arrays in CALLS * 20]
        library.close(context)
        return results == wanted * 20

    with ThreadPoolExecutor(3) as pool:
        assert all(pool.map(call_all, range(6)))
    if not (child := os.fork()):  # it has none of the pool's threads
        is_right = call_all(0)
        library.unload(model)
        os._exit(not is_right)
    assert os.waitpid(child, 0)[1] == 0
    library.unload(model)
    eventually(lambda: not own & threads())
    assert os.fsdecode(library.weights) not in Path("/proc/self/maps").read_text()


def test_a_compiled_file_gives_the_same_object_for_its_targets(built, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    command = ["build", str(built / "net.kgm"), "--prefix", "net"]
    assert main([*command, "--public-key", shared().public_key]) == 0
    assert {path.name: path.read_bytes() for path in tmp_path.glob("net.*")} == {
        name: (built / name).read_bytes() for name in ("net.o", "net.h")
    }
    assert main([*command, "--target", OLDEST, "--form", "header"]) == 0
    assert f'#define net_TARGET "{OLDEST}"' in capsys.readouterr().out
    assert main([*command, "--target", FOREIGN[0]]) == main([*command, "--public-key", "A" * 43 + "="]) == 1
    message = capsys.readouterr().err
    assert "was compiled only for" in message and "not signed" in message


def test_awkward_names_and_two_models_in_one_program(built, tmp_path):
    names = ["a.b", "a_b", "a_b_1", "*/ int x; /*", "??/", "é\n", "S"]
    net = Net()
    inputs = [net.input(name, [name]) for name in names]
    axis = net.input("axis */", [1], np.int64)
    outputs = [net.node("Identity", x, outputs=[f"{x}/"])[0] for x in inputs]
    build(
        net.model(*outputs, net.Unsqueeze(inputs[0], axis)), tmp_path, [BEST], "--input", "axis */=0", "--prefix", "o"
    )
    source = f'#include "net.h"\n#include "{built}/net.h"\nint main(void) {{ return !!o_target(0) + !!net_target(0)'
    (tmp_path / "main.c").write_text(f"{source} + (o_INPUTS != {len(names)}) + (o_INPUT_a_b_1 != 1); }}\n")
    for program, standard in (("gcc", "c99"), ("g++", "c++11")):
        command = [needs.program(program), f"-std={standard}", *STRICT, "-pthread", "main.c", "net.o", built / "net.o"]
        subprocess.run(command, cwd=tmp_path, check=True)
        subprocess.run([tmp_path / "a.out"], check=True)
    assert "Built in, with the values that the build was given: 'axis * /'" in (tmp_path / "net.h").read_text()


@pytest.mark.thorough
@pytest.mark.parametrize("target", [BEST, FOREIGN[0]])
def test_minilm(target, tmp_path):
    from benchmarks import zoo

    path, arch = zoo.MODELS["minilm"].path(), TARGETS[target].arch
    launcher = [] if target == BEST else [needs.program(f"qemu-{arch}"), "-cpu", QEMU_CPUS[target]]
    ids = np.array([[101, 7592, 2088, 999, 102]])
    calls = [[x, np.ones_like(x), np.zeros_like(x)] for x in (ids, np.tile(ids, (2, 3)))]
    program, wanted = link(build(path, tmp_path, [target]), arch, "-static"), expected(path, calls)
    got = converse([*launcher, program, tmp_path / "net.kgm", 2, "included"], calls, [np.float32]).results
    for (a,), (b,) in zip(got, wanted, strict=True):
        np.testing.assert_allclose(a, b, rtol=0, atol=0 if target == BEST else 2e-5, strict=True)

    files = [f"--output={tmp_path}/{name}" for name in ("net.o", "minilm.h")]
    assert main(["build", str(tmp_path / "net.kgm"), "--prefix", "minilm", *files]) == 0
    command = [*launcher, link(tmp_path, arch, "-static", source=EXAMPLE), tmp_path / "net.kgm", *map(str, ids[0])]
    printed = subprocess.run(command, capture_output=True, check=True).stdout.split()
    np.testing.assert_allclose(list(map(float, printed)), wanted[0][0][0].mean(0), rtol=0, atol=2e-5)


@pytest.mark.thorough
def test_a_batch_in_slices_also_after_a_call_that_failed_in_its_last(tmp_path):
    net = Net()
    rows = net.Relu(net.Gather(floats(9, 2**18), net.input("ids", ["n"], np.int64)))
    model = net.model(net.MatMul(rows, floats(2**18, 2) / 512))
    right = np.arange(16 * 15 + 1) % 9  # the last slice is the smallest
    wrong = np.array([*right[:-1], 77])
    command = [link(build(model, tmp_path, [BEST]), ARCH), tmp_path / "net.kgm", 2, "included"]
    first, failed, *later = converse(command, [[right], [wrong], [right], [right]], [np.float32]).results
    assert "the index 77 is out of range" in failed[1]
    client = Client(shared().url, cache_dir=tmp_path / "cache")
    stored = InferenceSession(tmp_path / "net.kgm", client=client).run(None, {"ids": right})
    assert_same_bits([first, *later, stored], expected(model, [[right]]) * 4)
    assert_same_bits([[first[0][:9]]], expected(model, [[right[:9]]]))
