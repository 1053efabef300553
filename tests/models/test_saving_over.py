"""A session gives the results of the model that it opened, whatever happens to that model before a later build."""

import gc
import os
import tempfile

import numpy as np
import onnx
import pytest

from kernelgen_client import LoadError
from kernelgen_client.models import keeping
from support.graphs import Local, Net, config_of, session

ONES = np.ones((2, 512), np.float32)


def scaled(cause, weight):
    """A model, and a feed that needs a second program for that cause. Each result is the weight."""
    net = Net()
    y = net.Mul(net.input("x", None if cause == "rank" else ["n", 512]), net.constant(ONES[0] * weight, "w"))
    feed = {"x": ONES}
    if cause == "value":
        y, feed["axes"] = net.Unsqueeze(y, net.input("axes", [1], np.int64)), [0]
    elif cause == "override":
        y, feed["b"] = net.Mul(y, net.input(net.constant(ONES[0], "b"), [512])), ONES[0]
    elif cause == "sizes":
        y, feed["z"] = net.Mul(y, net.input("z", ["n", 512])), ONES[:1]
    return net.model(y), feed


def save(model, path, is_external=False):
    """In place, which `onnx.save` does not do with external data."""
    if is_external:
        path.with_suffix(".data").write_bytes((tensor := model.graph.initializer[0]).raw_data)
        onnx.external_data_helper.set_external_data(tensor, "m.data")
        tensor.ClearField("raw_data")
    path.write_bytes(model.SerializeToString())


def overwrite(path):
    path.write_bytes(path.read_bytes().replace(ONES[0].tobytes(), (2 * ONES[0]).tobytes()))


def overwrite_unseen(path):
    before = path.stat()
    while path.stat().st_ctime_ns == before.st_ctime_ns:  # the file system's clock has ticks
        overwrite(path)
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


def truncate(path):
    os.truncate(path, 0)


def replace(path):
    path.with_name("new").write_bytes(b"other")
    path.with_name("new").replace(path)


def rename(path):
    path.rename(path.with_name("old"))
    path.write_bytes(b"other")


def protect(path):
    path.chmod(0o400)


def assert_ones(own, feed):
    assert np.unique(own.run(None, feed)[0]).tolist() == [1]


@pytest.mark.parametrize("cause", ["rank", "value", "override", "sizes"])
@pytest.mark.parametrize("is_external", [False, True])
def test_saving_over_the_file(tmp_path, cause, is_external):
    model, feed = scaled(cause, 1)
    save(model, path := tmp_path / "m.onnx", is_external)
    own = session(path)
    save(scaled(cause, 2)[0], path, is_external)
    assert_ones(own, feed)


@pytest.mark.parametrize("change", [overwrite_unseen, truncate, replace, os.remove])
def test_a_file_of_any_size_may_change_if_a_build_is_expected(tmp_path, monkeypatch, change):
    monkeypatch.setattr(keeping, "MOST_AS_A_PRECAUTION", 0)
    model, feed = scaled("rank", 1)
    save(model, path := tmp_path / "m.onnx")
    own = session(path)
    change(path)
    assert_ones(own, feed)


@pytest.mark.parametrize("change", [overwrite_unseen, truncate, replace, rename, protect, os.remove])
@pytest.mark.parametrize("changed", ["m.onnx", "m.data"])
def test_a_large_file_that_was_not_copied_gives_the_old_results_or_an_error(tmp_path, monkeypatch, change, changed):
    monkeypatch.setattr(keeping, "MOST_AS_A_PRECAUTION", 0)
    model, feed = scaled("sizes", 1)
    save(model, tmp_path / "m.onnx", changed == "m.data")
    own = session(tmp_path / "m.onnx")
    change(tmp_path / changed)
    if change in (overwrite_unseen, truncate):
        with pytest.raises(LoadError, match=f"{changed} has changed since the model was opened"):
            own.run(None, feed)
    else:
        assert_ones(own, feed)
    assert_ones(own, feed | {"z": ONES})


def test_a_file_that_changes_during_the_first_build(tmp_path):
    class Saving(Local):
        def plan(self, config):
            truncate(path)
            return super().plan(config)

    save(scaled("none", 1)[0], path := tmp_path / "m.onnx")
    with pytest.raises(LoadError, match="has changed"):
        session(path, client=Saving())


@pytest.mark.parametrize("has_room", [True, False])
@pytest.mark.parametrize("cause", ["value", "sizes"])
def test_bytes_protos_and_arrays_that_the_caller_changes(tmp_path, monkeypatch, cause, has_room):
    monkeypatch.setattr(keeping, "MOST_AS_A_PRECAUTION", 0)
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path if has_room else tmp_path / "absent"))
    model, feed = scaled(cause, 1)
    data, array, sizes = bytearray(model.SerializeToString()), ONES[0].copy(), {"n": {"max": 9}}
    sessions = [session(data), session(model), session(config_of(model), initializers={"w": array})]
    if cause == "value":
        sessions.append(session(model, sizes=sizes))
    data[:], array[:], sizes["n"]["max"] = bytes(len(data)), 2, 1
    model.CopyFrom(scaled(cause, 2)[0])
    for own in sessions:
        assert_ones(own, feed)


def test_a_copy_is_made_only_where_needed_and_goes_with_the_session(tmp_path):
    def copies():
        links = (os.path.realpath(f"/proc/self/fd/{x}") for x in os.listdir("/proc/self/fd"))
        return sum(link.startswith(str(tmp_path)) for link in links)

    client = Local()
    client.cache_dir = str(tmp_path)
    sessions = [session(scaled(cause, 1)[0], client=client) for cause in ("none", "rank")]
    assert copies() == 1 and not os.listdir(tmp_path)
    sessions.clear()
    gc.collect()
    assert copies() == 0
