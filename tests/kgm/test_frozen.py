"""A file of format 1, which every later client must run. It is never made anew once it has been released.

`python tests/kgm/test_frozen.py` wrote it, with `tests` on the path.
"""

from pathlib import Path

import numpy as np
import pytest

from kernelgen_client import ArgumentError, Client, host
from kernelgen_client.kgm.opening import CompiledFile
from kernelgen_client.onnx import InferenceSession, NodeArg, verify_model
from support import walker
from support.machines import FOREIGN, machine

FILE = Path(__file__).parent / "fixtures/format-1.kgm"
KEY = FILE.with_suffix(".public-key")
TABLE, WEIGHTS = (np.arange(n * k, dtype=np.float32).reshape(n, k) % m - 2 for n, k, m in ((10, 8, 7), (8, 20, 5)))
IDS = np.array([[3, 9, 0]])


def expected(ids):
    return np.maximum(TABLE[ids] @ WEIGHTS, 0)


def client():
    return Client(public_key=KEY.read_text(), offline=True)


def test_it_runs_here():
    assert verify_model(FILE, client=client()) == ["sse41", "neon"]
    session = InferenceSession(FILE, client=client(), verify=True)
    assert session.variants.target == host.base_target()
    assert session.get_inputs()[0] == NodeArg("ids", "tensor(int64)", [1, "length"])
    assert session.get_modelmeta().custom_metadata_map == {"note": "frozen"}
    for axis, more in ((1, {}), (2, {"axes": [2]})):
        stream = session.stream()
        for ids in (IDS, IDS[:, :1]):
            (total,) = stream.run(None, {"ids": ids, **more})
        np.testing.assert_array_equal(total, expected(np.hstack([IDS, IDS[:, :1]])).sum(axis))
        assert stream.length == 4
        fork = stream.fork()
        stream.truncate(1)
        results = session.run_streams([stream, fork], None, [{"ids": IDS, **more}] * 2)
        for (total,), before in zip(results, ([[3]], [[3, 9, 0, 3]]), strict=True):
            np.testing.assert_array_equal(total, expected(np.hstack([before, IDS])).sum(axis))
    with pytest.raises(ArgumentError, match=r"Gather.*out of range"):
        session.stream().run(None, {"ids": IDS + 1})


def test_it_runs_on_the_other_architecture():
    file = CompiledFile(FILE, client().trust)
    entry = next(entry for entry in file.index.programs if entry.target == FOREIGN[0])
    arena = b"".join(file.reader.read(number, "weights") for number in entry.buffers)
    feeds = {"ids": IDS, "past": np.zeros((1, 0, 20), np.float32)}
    result = walker.first_output(machine(FOREIGN[0]).launcher, file.graph(entry), arena, feeds)
    np.testing.assert_array_equal(result, expected(IDS).sum(1).ravel())


def write():
    from onnx import helper

    from support.compiled import SIGNER, compiled
    from support.graphs import Net

    net = Net()
    new = net.Relu(net.MatMul(net.Gather(TABLE, net.input("ids", [1, "length"], np.int64)), WEIGHTS))
    (present,) = net.Concat(net.input("past", [1, "before", 20]), new, axis=1, outputs=["present"])
    model = net.model(net.ReduceSum(present, net.constant([1], net.input("axes", [1], np.int64)), keepdims=0), present)
    helper.set_model_props(model, {"note": "frozen"})
    compiled(model, FILE, targets="sse41,neon", feeds={"axes": [2]})
    KEY.write_text(SIGNER.public_key + "\n")


if __name__ == "__main__":
    write()
