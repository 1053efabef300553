"""A model's external data must not reach other files through links."""

import os

import numpy as np
import pytest
from onnx import TensorProto, helper

from kernelgen_client import ConfigError
from kernelgen_client.onnx.translate import read_model
from support.graphs import Net, session

SECRET = np.arange(8, dtype=np.float32)


def external(location, name="w", dims=(8,), kind=TensorProto.FLOAT):
    tensor = TensorProto(name=name, dims=dims, data_type=kind, data_location=TensorProto.EXTERNAL)
    tensor.external_data.add(key="location", value=location)
    return tensor


def initializer(location, **fields):
    net = Net()
    net.initializers.append(external(location, **fields))
    return net.model(net.Identity("w"))


def constant(location):
    net = Net()
    return net.model(net.Constant(value=external(location)))


def attribute(location):
    net = Net()
    return net.model(net.ConstantOfShape([2], value=external(location, dims=[1])))


def branch(location):
    net, side = Net(), initializer(location).graph
    return net.model(net.If(np.array(True), then_branch=side, else_branch=side))


def function(location):
    net, body = Net(), constant(location)
    made = helper.make_function("own", "F", [], [body.graph.output[0].name], body.graph.node, body.opset_import)
    return net.model(net.F(domain="own"), functions=[made])


def nibbles(location):
    return initializer(location, kind=TensorProto.INT4)


def saved(path, model):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(model.SerializeToString())
    return path


def linked(path, target):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.symlink_to(os.path.relpath(target, path.parent))
    return path


def secret(path):
    path.parent.mkdir(parents=True, exist_ok=True)
    SECRET.tofile(path)
    return path


def assert_reads(path):
    np.testing.assert_array_equal(read_model(path).weights["w"].array(), SECRET)


@pytest.mark.parametrize("make", [initializer, constant, attribute, branch, function, nibbles])
def test_a_link_out_of_the_folder_is_refused_wherever_the_tensor_is(tmp_path, make):
    linked(tmp_path / "model/data", secret(tmp_path / "secret"))
    with pytest.raises(ConfigError, match="links to a place outside the model's folder"):
        session(saved(tmp_path / "model/m.onnx", make("data")))


@pytest.mark.parametrize("location", ["chain", "folder/secret", "deep/../secret", "sibling", "absent", "loop/../chain"])
def test_other_ways_out_of_the_folder(tmp_path, location):
    folder, outside = tmp_path / "model", secret(tmp_path / "private/secret")
    linked(folder / "chain", linked(folder / "next", outside))
    linked(folder / "folder", outside.parent)
    linked(folder / "deep", secret(tmp_path / "private/inner/file").parent)
    linked(folder / "sibling", secret(tmp_path / "model-2/secret"))
    linked(folder / "absent", tmp_path / "absent")  # the error does not tell whether a file exists
    linked(folder / "loop", folder / "loop")
    with pytest.raises(ConfigError, match="no such file|outside" if "loop" in location else "outside"):
        session(saved(folder / "m.onnx", initializer(location)))


def test_a_pipe_is_refused_without_waiting(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    with pytest.raises(ConfigError, match="no such file"):
        session(saved(tmp_path / "m.onnx", initializer("pipe")))
    with pytest.raises(ConfigError, match="is a pipe or a device"):
        session(tmp_path / "pipe")


def test_links_inside_the_folder_a_linked_folder_and_hard_links(tmp_path):
    linked(tmp_path / "model/data", secret(tmp_path / "model/inner/real"))
    assert_reads(saved(tmp_path / "model/m.onnx", initializer("data")))
    assert_reads(linked(tmp_path / "alias", tmp_path / "model") / "m.onnx")
    os.link(secret(tmp_path / "elsewhere"), tmp_path / "model/hard")
    assert_reads(saved(tmp_path / "model/m.onnx", initializer("hard")))


@pytest.mark.parametrize("model_blob", ["models--a--b/blobs/1", "blobs/aa/1"])
@pytest.mark.parametrize("data_blob", ["models--a--b/blobs/2", "blobs/bb/2"])
def test_the_hugging_face_cache_with_and_without_its_shared_store(tmp_path, model_blob, data_blob):
    repository = tmp_path / "models--a--b"
    blobs = saved(tmp_path / model_blob, initializer("m.onnx_data")), secret(tmp_path / data_blob)
    secret(tmp_path / "blobs/.huggingface-shared-blobs")
    for name, blob in zip(("m.onnx", "m.onnx_data"), blobs, strict=True):
        own = repository / "blobs" / blob.name
        linked(repository / "snapshots/main/onnx" / name, own if own == blob else linked(own, blob))
    assert_reads(repository / "snapshots/main/onnx/m.onnx")


@pytest.mark.parametrize("store", ["blobs", "models--a--b/blobs"])
def test_a_folder_that_imitates_that_cache_gains_nothing(tmp_path, store):
    outside, snapshot = secret(tmp_path / "private/secret"), tmp_path / "archive/models--a--b/snapshots/main"
    secret(tmp_path / "private/.huggingface-shared-blobs")
    linked(snapshot / "data", linked(tmp_path / "archive" / store, outside.parent) / "secret")
    with pytest.raises(ConfigError, match="outside the model's folder"):
        session(saved(snapshot / "m.onnx", initializer("data")))
