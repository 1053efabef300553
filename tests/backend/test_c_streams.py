"""A decoder's streams, as a C program uses them."""

import ctypes
import subprocess

import numpy as np
import pytest

from kernelgen.hardware.targets import TARGETS
from kernelgen_service.cli import main
from support import streamed
from support.c_model import DRIVER, Library, link, tensors
from support.compiled import compiled, opened
from support.graphs import Net, floats, thorough
from support.machines import BEST, FOREIGN, HOST, machine
from support.streamed import counting, merged

IDS = 7 * np.arange(2000)[None] % 40


def built(model, folder, targets=BEST, **options):
    compiled(model, folder / "net.kgm", targets=targets, **options)
    files = [f"--output={folder}/net.{suffix}" for suffix in "oh"]
    assert main(["build", str(folder / "net.kgm"), "--prefix=net", f"--target={targets}", *files]) == 0
    return folder


def printed(*command):
    done = subprocess.run(command, input=floats(1, 5, 32).tobytes(), capture_output=True)
    assert (done.returncode, done.stderr) == (0, b"")
    return np.frombuffer(done.stdout, np.float32).reshape(-1, 1, 1, 40)


def in_python(model, path):
    """What streams.c prints."""
    stream = opened(path).stream()
    for length, start, stop in (0, 0, 2), (0, 0, 9), (9, 9, 10), (3, 20, 24), (10, 10, 300), (300, 300, 301), (0, 0, 5):
        if length == 3:
            cut = stream.fork()
            cut.truncate(length)
            yield cut.run(None, streamed.feed(model, length, IDS[:, start:stop]))[0]
        else:
            stream.truncate(length)
            yield stream.run(None, streamed.feed(model, length, IDS[:, start:stop]))[0]
    yield opened(path).stream().run(None, streamed.feed(model, 0, IDS[:, :1]))[0]


def linked(model, folder, target, *flags):
    flags = [*flags, *["-DMERGED"] * (model is merged)]
    return link(folder, TARGETS[target].arch, *flags, source=DRIVER.with_name("streams.c")), folder / "net.kgm"


@pytest.mark.parametrize(
    ("model", "cache"), [(merged, None), thorough(counting, None), thorough(counting, "s8"), thorough(merged, "f16")]
)
def test_a_c_stream_gives_the_bits_of_pythons(model, cache, tmp_path):
    program = linked(model, built(model(), tmp_path, cache=cache), BEST)
    wanted = np.array(list(in_python(model, tmp_path / "net.kgm")))
    assert printed(*program).tobytes() == wanted.tobytes()
    limited = "bash", "-c", 'ulimit -v 4000000 && exec "$@"', "-"  # the cache then starts small, and moves
    assert printed(*limited, *program).tobytes() == wanted.tobytes()


@pytest.mark.thorough
def test_it_leaks_nothing_with_several_targets(tmp_path):
    folder = built(merged(), tmp_path, f"{HOST[-1]},{BEST}")
    assert len(printed(*linked(merged, folder, BEST, "-fsanitize=address"))) == 8


@pytest.mark.parametrize("model", [thorough(counting), thorough(merged)])
def test_it_runs_on_the_other_architecture(model, tmp_path):
    program = linked(model, built(model(), tmp_path, FOREIGN[0]), FOREIGN[0], "-static")
    logits = printed(*machine(FOREIGN[0]).launcher, *program)
    np.testing.assert_allclose(logits[5], streamed.expected(model, IDS[:, :301]), atol=1e-4)


@pytest.mark.thorough
def test_an_input_that_is_given_back_is_read_only_in_the_first_call(tmp_path):
    net = Net()
    x, past, cross = (net.input(name, [1, name, 4]) for name in ("x", "a", "b"))
    present = net.Concat(past, x, axis=1)
    total = net.Add(net.ReduceSum(present, [1]), net.ReduceSum(cross, [1]))
    library = Library(built(net.model(total, present, net.Identity(cross)), tmp_path))
    assert "the stream's after its first call" in (tmp_path / "net.h").read_text()
    model = library.handle("load", library.weights, None)
    context, stream = (library.handle(name, model) for name in ("open", "stream_create"))
    x, cross, outputs = np.ones((1, 2, 4), np.float32), np.ones((1, 7, 4), np.float32), np.zeros((3, 18), np.int64)
    for wanted in (9, 11):
        assert library.stream_run(context, stream, tensors([x, x, cross]), outputs) == 0
        assert ctypes.c_float.from_address(int(outputs[0, 0])).value == wanted
        cross[:] = 0
    for name, handle in (("stream_free", stream), ("close", context), ("unload", model)):
        getattr(library, name)(handle)
