"""Weights that are damaged, or overwritten while the file is open, give an error in Python and in C."""

import ctypes
import os
import random
import shutil
import signal
import threading
import time
from pathlib import Path

import numpy as np
import pytest

from kernelgen.standalone.records import Status
from kernelgen_client import ConfigError
from kernelgen_client.kgm import layout
from kernelgen_client.loading.memory import aligned_buffer
from kernelgen_client.models.frames import Frame
from kernelgen_client.onnx import InferenceSession, SessionOptions
from kernelgen_service.cli import main
from support.c_model import Library, tensors
from support.compiled import compiled, forged, split
from support.graphs import Net, floats
from support.services import isolated, python  # noqa: F401

pytestmark = pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
X = floats(64, 256)
FROZEN = Path(__file__).parent / "fixtures/format-1.kgm"


def layer(seed):
    net = Net()
    return net.model(net.MatMul(net.input("x", ["n", 256]), floats(256, 512, seed=seed)))


def library_of(path, folder):
    assert main(["build", str(path), "--prefix=net", f"-o{folder}/net.o"]) == 0
    return Library(folder)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("weights")
    compiled(layer(0), folder / "net.kgm")
    compiled(layer(1), folder / "other.kgm")
    return folder


@pytest.fixture(scope="module")
def library(folder):
    return library_of(folder / "net.kgm", folder)


@pytest.fixture
def path(folder, tmp_path):
    return shutil.copy(folder / "net.kgm", tmp_path / "m.kgm")


class Refused(Exception):
    pass


class InPython:
    def __init__(self, path):
        options = SessionOptions()
        options.intra_op_num_threads = 3
        self._session = self._refusing(lambda: InferenceSession(path, options))

    def run(self):
        return self._refusing(lambda: self._session.run(None, {"x": X})[0])

    def run_while(self, change):
        walk = Frame.walk

        def changed_first(frame, section, *more):
            if section == "run":
                change()
            walk(frame, section, *more)

        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(Frame, "walk", changed_first)
            return self.run()

    def _refusing(self, call):
        try:
            return call()
        except ConfigError as error:
            raise Refused(error) from None


class InC:
    Task = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_int64)
    Parallel = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_int64, Task, ctypes.c_void_p)

    def __init__(self, library, path):
        self._library, self._path = library, path
        self._handles = []
        self._context = self._open(0)

    def _open(self, parallel):
        model = np.zeros(1, np.int64)
        self._check(0, self._library.load(model, bytes(self._path), np.array([0, 3, parallel, 0])))
        self._handles.append((model[0], context := self._library.handle("open", model[0])))
        return context

    def run(self, context=None):
        context, outputs = context or self._context, np.zeros((1, 18), np.int64)
        self._check(context, self._library.run(context, tensors([X]), outputs, None, 0))
        return np.frombuffer(ctypes.string_at(int(outputs[0, 0]), 4 * 64 * 512), np.float32).reshape(64, 512)

    def run_while(self, change):
        @self.Parallel
        def parallel(_, count, task, job):
            change()
            for index in range(count):
                task(job, index)

        return self.run(self._open(ctypes.cast(parallel, ctypes.c_void_p).value))

    def _check(self, context, status):
        if status:
            assert status == Status.WRONG_WEIGHTS
            raise Refused(self._library.explain(context, status)[1])

    def __del__(self):
        for model, context in self._handles:
            self._library.close(context)
            self._library.unload(model)


@pytest.fixture(params=["python", "c"])
def load(request):
    if request.param == "python":
        return InPython
    library = request.getfixturevalue("library")
    return lambda path: InC(library, path)


def assert_right(result):
    np.testing.assert_allclose(result, X @ floats(256, 512), atol=1e-3)


def weights_in(content):
    """The offset and the size of the first program's largest buffer."""
    index = split(content)[1]
    return max((index["blobs"][number][:2] for number in index["programs"][0]["buffers"]), key=lambda place: place[1])


def in_a_child(function):
    """Its exit code: negative for a crash."""
    if not (child := os.fork()):
        try:
            function()
            os._exit(0)
        finally:
            os._exit(1)
    return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])


def damaged_copies(sound):
    """With changes that a plain sum or XOR would miss among them."""
    (offset, size), rng = weights_in(sound), random.Random(0)

    def copy():
        content = bytearray(sound)
        return content, np.frombuffer(content, np.uint32, size // 4, offset)

    for bit in (0, 8 * size - 1, *rng.sample(range(8 * size), 10)):
        content, words = copy()
        words[bit // 32] ^= 1 << bit % 32
        yield content
    for signs in ([1, 3], [1, 17], slice(None)):
        content, words = copy()
        words[signs] ^= 1 << 31
        yield content
    for length in (1, 2, 16, 1024):
        content, words = copy()
        words[: 2 * length] = np.roll(words[: 2 * length], length)
        yield content


def test_damaged_weights_are_refused(load, path):
    assert_right(load(path).run())
    for content in damaged_copies(path.read_bytes()):
        path.write_bytes(content)
        with pytest.raises(Refused, match="damaged"):
            load(path)


def test_damaged_weights_in_memory_are_refused(library, path):
    content = next(damaged_copies(path.read_bytes()))
    memory = aligned_buffer(len(content))
    memory[: len(content)] = content
    assert library.load_memory(np.zeros(1, np.int64), memory, len(content), None) == Status.WRONG_WEIGHTS


def test_sound_weights_need_no_slow_hash(path, monkeypatch):
    monkeypatch.setattr(layout.Reader, "check", lambda *_: pytest.fail("the weights went through SHA-256"))
    assert_right(InPython(path).run())


def test_a_released_file_is_checked_with_the_hashes_that_it_has(path):
    sound = FROZEN.read_bytes()
    damaged, index = split(sound)
    for number in {program["buffers"][0] for program in index["programs"]}:
        damaged[index["blobs"][number][0]] ^= 1
    path.write_bytes(damaged + sound[len(damaged) :])
    with pytest.raises(ConfigError, match="do not match their checksum"):
        InferenceSession(path)


def test_an_object_checks_a_file_that_has_no_quick_checksums(path):
    body, index = split(path.read_bytes())
    index["programs"][0]["checksums"] = [None] * len(index["programs"][0]["buffers"])
    path.write_bytes(forged(body, index))
    library = library_of(path, path.parent)
    assert_right(InC(library, path).run())
    path.write_bytes(next(damaged_copies(path.read_bytes())))
    with pytest.raises(Refused, match="damaged"):
        InC(library, path)


def copy_another(path, folder):
    shutil.copyfile(folder / "other.kgm", path)


def truncate(path, folder):
    os.truncate(path, 0)


def truncate_and_keep_the_header(path, folder):
    os.truncate(path, 4096)


def flip_a_bit_and_keep_the_time(path, folder):
    before, (offset, _) = path.stat(), weights_in((folder / "net.kgm").read_bytes())
    with open(path, "r+b") as file:
        file.seek(offset)
        file.write(bytes([(folder / "net.kgm").read_bytes()[offset] ^ 1]))
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


CHANGES = [copy_another, truncate, truncate_and_keep_the_header, flip_a_bit_and_keep_the_time]


@pytest.mark.parametrize("during_a_call", [False, True])
@pytest.mark.parametrize("change", CHANGES)
def test_overwriting_an_open_file_is_an_error(load, path, folder, change, during_a_call):
    def scenario():
        model = load(path)
        assert_right(model.run())
        if during_a_call:
            with pytest.raises(Refused, match="overwritten"):
                model.run_while(lambda: change(path, folder))
        else:
            change(path, folder)
        for _ in range(2):
            with pytest.raises(Refused, match="overwritten"):
                model.run()

    assert in_a_child(scenario) == 0


def test_a_write_that_leaves_recent_times_as_they_are(load, path):
    """Here that is a second write through a shared mapping. With a coarse clock it is any write that follows soon."""
    offset, _ = weights_in(path.read_bytes())
    for _ in range(50):  # until the machine is quick enough
        content = np.memmap(path, np.uint8, "r+")
        start = time.monotonic()
        content[offset] += 0
        model = load(path)
        if time.monotonic() - start < 0.01:
            break
    else:
        pytest.skip("opening the file takes too long on this machine")
    content[offset] ^= 1
    with pytest.raises(Refused, match="overwritten"):
        model.run()


def test_copying_over_a_busy_model_neither_crashes_nor_changes_a_result(load, path, folder):
    def scenario():
        for turn in range(10):
            shutil.copyfile(folder / "net.kgm", path)
            model = load(path)
            right = model.run().tobytes()
            (copying := threading.Timer(turn / 3000, copy_another, [path, folder])).start()
            with pytest.raises(Refused, match="overwritten"):
                while model.run().tobytes() == right:
                    pass
            copying.join()

    assert in_a_child(scenario) == 0


def test_what_leaves_the_bytes_alone_is_no_error(load, path, folder):
    model = load(path)
    for change in (
        path.touch,
        lambda: path.chmod(0o600),
        lambda: shutil.copyfile(folder / "net.kgm", path),
        lambda: os.link(path, path.with_name("link")),
        lambda: os.replace(shutil.copy(folder / "other.kgm", path.with_name("new")), path),
        path.with_name("link").unlink,
    ):
        change()
        assert_right(model.run())


def test_renaming_during_a_call_is_no_error(load, path, folder):
    new = path.with_name("new")
    assert_right(load(path).run_while(lambda: os.replace(shutil.copy(folder / "other.kgm", new), path)))


def test_no_descriptor_is_left_open(load, path):
    before = len(os.listdir("/proc/self/fd"))
    load(path).run()
    assert len(os.listdir("/proc/self/fd")) == before


OTHER_BUS_ERROR = """
import ctypes, mmap, os, resource, signal, sys, tempfile
from kernelgen_client.onnx import InferenceSession
resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
for has_handler in (False, True):
    for language in ("python", "c"):
        if child := os.fork():
            print(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]))
            sys.stdout.flush()
            continue
        if has_handler:
            libc = ctypes.CDLL(None)
            libc.signal(signal.SIGBUS, libc._exit)
        if language == "python":
            session = InferenceSession(sys.argv[1])
        else:
            ctypes.CDLL(sys.argv[2]).net_load(ctypes.byref(ctypes.c_void_p()), sys.argv[1].encode(), None)
        with tempfile.TemporaryFile() as file:
            file.truncate(4096)
            pages = mmap.mmap(file.fileno(), 4096)
            file.truncate(0)
            os._exit(pages[0])
"""


def test_other_bus_errors_go_where_they_went_before(library, path, folder):
    codes = python(OTHER_BUS_ERROR, path, folder / "net.so", OPENBLAS_NUM_THREADS=1).split()
    assert list(map(int, codes)) == [-signal.SIGBUS, -signal.SIGBUS, signal.SIGBUS, signal.SIGBUS]
