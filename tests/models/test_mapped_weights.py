"""Large external weights that need no packing are used where they lie, and a file that is written gives an error."""

import ctypes
import mmap
import os
import re
from pathlib import Path
from unittest import mock

import numpy as np
import onnx
import pytest

from kernelgen.planning import loading
from kernelgen_client import LoadError, system
from kernelgen_client.models.frames import Frame
from kernelgen_client.onnx import files
from support.graphs import Net, assert_close, floats, session

TABLE, MATRIX = floats(3000, 24), floats(24, 700)
IDS = np.array([0, 2999, 1500])


@pytest.fixture(autouse=True)
def small_weights_count(monkeypatch):
    monkeypatch.setattr(files, "MAPPED_FROM", 1 << 16)


def saved(folder, ids_shape=("n",), before=0):
    """The table's rows, times the matrix, and plus a statistic of the table that is worked out at load."""
    net = Net()
    table = net.constant(TABLE, "table")
    rows = net.Gather(table, net.input("ids", ids_shape, np.int64))
    model = net.model(net.Add(net.MatMul(rows, MATRIX), net.ReduceMax(table, keepdims=0)))
    with open(folder / "data", "wb") as data:
        data.write(bytes(before))
        for tensor in model.graph.initializer:
            onnx.external_data_helper.set_external_data(tensor, "data", data.tell(), len(tensor.raw_data))
            data.write(tensor.raw_data)
            tensor.ClearField("raw_data")
    (folder / "m.onnx").write_bytes(model.SerializeToString())
    return folder / "m.onnx"


def assert_right(own):
    assert_close(own.run(None, {"ids": IDS}), [TABLE[IDS] @ MATRIX + TABLE.max()])


def is_mapped(folder):
    return bool(re.search(rf"{re.escape(str(folder))}/data$", Path("/proc/self/maps").read_text(), re.MULTILINE))


def test_a_table_is_mapped_and_never_copied_until_the_session_goes(tmp_path):
    own = session(saved(tmp_path, before=4))
    assert_right(own)
    [program] = own.variants.programs.values()
    assert is_mapped(tmp_path) and TABLE[1500].tobytes() not in program._arena.tobytes()
    del own, program
    assert not is_mapped(tmp_path)


def test_a_table_that_is_not_aligned_or_not_external_is_read(tmp_path):
    own = session(saved(tmp_path, before=1))
    onnx.save(onnx.load(tmp_path / "m.onnx"), tmp_path / "whole.onnx")
    whole = session(tmp_path / "whole.onnx")
    for name in ("data", "whole.onnx"):
        os.truncate(tmp_path / name, 0)
    assert_right(own)
    assert_right(whole)


def replace(path):
    path.with_name("new").write_bytes(b"other")
    path.with_name("new").replace(path)


def rename_and_back(path):
    path.rename(path.with_name("old")).rename(path)


def set_the_same_mode(path):
    before = path.stat()
    while path.stat().st_ctime_ns == before.st_ctime_ns:  # the file system's clock has ticks
        path.chmod(before.st_mode)


def touch(path):
    set_the_same_mode(path)
    path.touch()


def write_the_same(path):
    path.write_bytes(path.read_bytes())


@pytest.mark.parametrize("change", [replace, rename_and_back, set_the_same_mode, os.remove, touch, write_the_same])
def test_the_file_may_be_replaced_deleted_or_touched(tmp_path, change):
    own = session(saved(tmp_path))
    change(tmp_path / "data")
    assert_right(own)


def overwrite_unseen(path):
    before = path.stat()
    set_the_same_mode(path)
    path.write_bytes(bytes(before.st_size))
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


def write_one_row(path):
    set_the_same_mode(path)
    with open(path, "r+b") as file:
        file.seek(TABLE[:1500].nbytes)
        file.write(TABLE[0].tobytes())


def write_the_last_byte_unseen(path):
    before = path.stat()
    set_the_same_mode(path)
    with open(path, "r+b") as file:
        file.seek(TABLE.nbytes - 1)
        file.write(b"\x7f")
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


@pytest.mark.parametrize(
    "change", [overwrite_unseen, write_one_row, write_the_last_byte_unseen, lambda path: os.truncate(path, 0)]
)
def test_once_the_file_is_written_every_call_fails(tmp_path, change):
    own = session(saved(tmp_path))
    change(tmp_path / "data")
    for _ in range(2):
        with pytest.raises(LoadError, match="data has changed since the model was opened"):
            own.run(None, {"ids": IDS})


def test_a_call_that_may_have_read_other_bytes_is_repeated(tmp_path):
    own, data, walk = session(saved(tmp_path)), tmp_path / "data", Frame.walk
    content, changes = data.read_bytes(), [write_one_row]

    def walk_meanwhile(frame, section, *more):
        if section != "run" or not changes:
            return walk(frame, section, *more)
        changes.pop()(data)
        walk(frame, section, *more)
        data.write_bytes(content)

    with mock.patch.object(Frame, "walk", walk_meanwhile):
        assert_right(own)
    assert not changes


def test_a_session_that_expects_a_build_maps_its_own_copy(tmp_path):
    own = session(saved(tmp_path, ids_shape=None))
    os.truncate(tmp_path / "data", 0)
    assert_right(own)
    [program] = own.variants.programs.values()
    assert TABLE[1500].tobytes() not in program._arena.tobytes()


def test_the_largest_weight_is_packed_first_and_its_room_is_then_given_back(monkeypatch):
    monkeypatch.setattr(loading, "LARGE_BYTES", 1 << 16)
    net, x, small = Net(), floats(2, 24), floats(24, 24)
    ramp = net.Cast(net.Range(0, 600, 1), to=1)  # which is worked out in the workspace, from no weight
    hidden = net.Add(net.input("x", [2, 24]), net.ReduceMax(net.Reshape(net.Sin(ramp), [-1, 24]), [0]))
    model = net.model(net.MatMul(net.MatMul(hidden, net.Neg(small)), net.Neg(net.constant(MATRIX, "large"))))
    with mock.patch.object(
        system, "discard_pages", side_effect=lambda *room: ctypes.memset(room[0], 255, room[1])
    ) as spy:
        own = session(model)
    [program] = own.variants.programs.values()
    assert program.model["weights"][0] == "large" and spy.call_count == 1
    offsets = np.sin(np.arange(600, dtype=np.float32)).reshape(-1, 24).max(0)
    assert_close(own.run(None, {"x": x}), [(x + offsets) @ small @ MATRIX])


def test_only_whole_pages_are_given_back():
    room = np.frombuffer(system.new_pages(4 * mmap.PAGESIZE), np.uint8)
    room[:] = 1
    system.discard_pages(room.ctypes.data + 1, 3 * mmap.PAGESIZE)
    assert room.reshape(4, -1).max(1).tolist() == room.reshape(4, -1).min(1).tolist() == [1, 0, 0, 1]


def test_a_table_that_is_an_output_is_watched_while_it_is_copied(tmp_path, monkeypatch):
    own = session(saved(tmp_path), outputs=["table"])
    assert_close(own.run(None, {"ids": IDS})[1:], [TABLE])
    [program] = own.variants.programs.values()
    allocate = program.new_output

    def truncating(frame, output):
        if output["name"] == "table":
            os.truncate(tmp_path / "data", 0)
        return allocate(frame, output)

    monkeypatch.setattr(program, "new_output", truncating)
    with pytest.raises(LoadError, match="has changed"):
        own.run(None, {"ids": IDS})
