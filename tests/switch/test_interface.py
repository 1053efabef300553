"""The options and methods that change what a session does, each beside ONNX Runtime where that can be compared."""

import copy
import gc
import json
import pickle
import queue
from pathlib import Path

import numpy as np
import onnx
import pytest

import kernelgen_client.onnx as ours
from kernelgen_client import ConfigError, KernelgenError, TrustError
from kernelgen_client.onnx import foreign, process
from support.compiled import SIGNER, STRANGER, compiled
from support.graphs import Local, Net, session
from support.kernels import threads
from support.switched import WEIGHTS, X, assert_linear, linear


@pytest.fixture(autouse=True)
def in_a_folder(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(params=["ours", "theirs"])
def kit(request, ort, monkeypatch):
    """The module from which options and values come. ONNX Runtime's are not watched, as without `install`."""
    monkeypatch.setattr(foreign, "watched", {})
    return ours if request.param == "ours" else ort


def with_external_data(name="m.onnx"):
    onnx.save(linear(), name, save_as_external_data=True, location="w.bin", size_threshold=0)
    return Path(name).read_bytes()


def test_an_initializer_from_the_options_replaces_the_models(kit):
    options = kit.SessionOptions()
    values = [kit.OrtValue.ortvalue_from_numpy(x) for x in (-WEIGHTS, X)]
    options.add_initializer("w", values[0])
    options.add_initializer("of another model", values[1])
    assert_linear(session(linear(), options), -WEIGHTS)
    with pytest.raises(ConfigError, match=r"'w' has the type double, and the options give float32|only ONNX Runtime"):
        session(linear(WEIGHTS.astype("d")), options)


def test_external_data_from_the_options(ort, monkeypatch):
    model = with_external_data()
    by_folder, by_file, by_value, misnamed = (ours.SessionOptions() for _ in range(4))
    by_folder.add_session_config_entry("session.model_external_initializers_file_folder_path", ".")
    assert_linear(session(model, by_folder))
    Path("w.bin").unlink()
    by_file.add_external_initializers_from_files_in_memory(["w.bin"], [2 * WEIGHTS], [WEIGHTS.nbytes])
    assert_linear(session(model, by_file), 2 * WEIGHTS)
    by_value.add_external_initializers(["w"], [ours.OrtValue.ortvalue_from_numpy(-WEIGHTS)])
    assert_linear(session("m.onnx", by_value), -WEIGHTS)
    misnamed.add_external_initializers(["v"], [ours.OrtValue.ortvalue_from_numpy(WEIGHTS)])
    with pytest.raises(ConfigError, match="no initializer 'v'"):
        session(model, misnamed)

    monkeypatch.setattr(foreign, "watched", {})
    unwatched, value = ort.SessionOptions(), ort.OrtValue.ortvalue_from_numpy(WEIGHTS)
    unwatched.add_external_initializers(["w"], [value])
    with pytest.raises(ConfigError, match="only ONNX Runtime can read"):
        session(linear(), unwatched)


@pytest.mark.parametrize(("by", "key"), [("name", "n"), ("denotation", "data_batch")])
def test_an_overridden_size_shows_in_the_inputs_and_outputs(kit, by, key):
    model, options = linear(), kit.SessionOptions()
    model.graph.input[0].type.tensor_type.shape.dim[0].denotation = "DATA_BATCH"
    getattr(options, f"add_free_dimension_override_by_{by}")(key, 3)
    own = session(model, options)
    assert [x.shape for x in (*own.get_inputs(), *own.get_outputs())] == [[3, 4], [3, 300]]
    assert_linear(own)


def test_the_saved_model_opens_in_both_runtimes(kit, ort):
    with_external_data()
    Path("out").mkdir()
    options = kit.SessionOptions()
    options.optimized_model_filepath = "out/whole.onnx"
    session("m.onnx", options)
    options.optimized_model_filepath = "out/split.onnx"
    options.add_session_config_entry("session.optimized_model_external_initializers_file_name", "split.bin")
    session("m.onnx", options)
    Path("w.bin").unlink()
    assert Path("out/split.bin").read_bytes() == WEIGHTS.tobytes()
    for name in ("out/whole.onnx", "out/split.onnx"):
        assert_linear(session(name))
        assert_linear(ort.InferenceSession(name))
    for name, cause in [("m.ort", "its own format"), ("absent/m.onnx", "cannot write")]:
        options.optimized_model_filepath = name
        with pytest.raises(ConfigError, match=cause):
            session(linear(), options)


def test_a_profile_has_onnx_runtimes_format(ort):
    def profile(kit, opened):
        options = kit.SessionOptions()
        options.enable_profiling = True
        options.profile_file_prefix = "p"
        each = opened(linear().SerializeToString(), options)
        assert_linear(each)
        assert_linear(each)
        path = each.end_profiling()
        assert path.startswith("p_2") and each.end_profiling() == "" and each.get_profiling_start_time_ns() > 0
        assert_linear(each)
        return json.loads(Path(path).read_text())

    own, theirs = profile(ours, session), profile(ort, ort.InferenceSession)
    assert {frozenset(event) for event in own} == {frozenset(event) for event in theirs}
    assert {event["name"] for event in own} <= {event["name"] for event in theirs}
    steps, runs = ([x for x in own if x["name"] == name] for name in ("layer_kernel_time", "model_run"))
    assert [(x["cat"], x["args"]["op_name"]) for x in steps] == [("Node", "MatMul+Relu")] * 2
    for step, run in zip(steps, runs, strict=True):
        assert run["ts"] <= step["ts"] and step["ts"] + step["dur"] <= run["ts"] + run["dur"] + 1


def test_a_profile_is_written_when_its_session_goes():
    model = linear()
    onnx.helper.set_model_props(model, {"ort_config": '{"session_options": {"enable_profiling": 1}}'})
    assert session(model).end_profiling() == ""
    assert_linear(session(model, read_config_from_model=True))
    gc.collect()
    (path,) = Path().iterdir()
    assert json.loads(path.read_text())[-1]["name"] == "model_run"


def test_subnormals_are_flushed_on_every_thread_of_that_session_alone():
    net, options = Net(), ours.SessionOptions()
    model, tiny = net.model(net.Mul(net.input("x", ["n"]), 3.0)), np.full(1 << 20, 1e-40, "f")
    options.add_session_config_entry("session.set_denormal_as_zero", "1")
    flushing, keeping = session(model, options), session(model)
    with threads(2):
        for _ in range(3):
            assert not flushing.run(None, {"x": tiny})[0].view("u4").any()
            assert keeping.run(None, {"x": tiny})[0].view("u4").all()


def test_set_seed_repeats_random_operators(monkeypatch):
    def draws(seed):
        ours.set_seed(seed)
        return np.array(session(model).run(None, {})).tolist()

    monkeypatch.setattr(process, "seed", None)
    net = Net()
    model = net.model(net.RandomUniform(shape=[4]), net.RandomUniform(shape=[4]))
    first = draws(0)
    assert first == draws(0) != draws(1) and first[0] != first[1]


def test_run_async(caplog):
    own, received = session(linear()), queue.SimpleQueue()
    own.run_async(None, {"x": X}, lambda *arguments: received.put(arguments), "mine")
    np.testing.assert_equal(received.get(timeout=60), (own.run(None, {"x": X}), "mine", ""))
    own.run_async(["y"], {"x": X[0]}, lambda *arguments: received.put(arguments), None)
    outputs, _, failure = received.get(timeout=60)
    assert outputs == [] and "expected the shape" in failure


def bound(kit, each, **inputs):
    binding = each.io_binding()
    binding.bind_output("y")
    for name, value in inputs.items():
        binding.bind_cpu_input(name, value)
    each.run_with_iobinding(binding)


MISTAKES = {
    "a missing input": lambda kit, each: each.run(None, {}),
    "a misspelt input": lambda kit, each: each.run(None, {"ex": X}),
    "a missing input of an asynchronous call": lambda kit, each: each.run_async(None, {}, print, None),
    "one name": lambda kit, each: each.run("y", {"x": X}),
    "no tensor": lambda kit, each: each.run(None, {"x": object()}),
    "no RunOptions": lambda kit, each: each.run(None, {"x": X}, 3),
    "no model": lambda kit, each: kit.InferenceSession(3),
    "no SessionOptions": lambda kit, each: kit.InferenceSession(b"", 3),
    "no session entry": lambda kit, each: kit.SessionOptions().get_session_config_entry("a"),
    "no run entry": lambda kit, each: kit.RunOptions().get_run_config_entry("a"),
    "nothing bound": lambda kit, each: each.run_with_iobinding(each.io_binding()),
    "a wrong bound input": lambda kit, each: bound(kit, each, x=X[0]),
    "a buffer with no type": lambda kit, each: each.io_binding().bind_output("y", buffer_ptr=64),
    "an update of another size": lambda kit, each: kit.OrtValue.ortvalue_from_numpy(X.copy()).update_inplace(X[0]),
}


@pytest.mark.parametrize("mistake", MISTAKES)
def test_an_error_is_also_of_the_built_in_kind_that_onnx_runtime_raises(ort, mistake):
    with pytest.raises((ValueError, TypeError, RuntimeError)) as theirs:
        MISTAKES[mistake](ort, ort.InferenceSession(linear().SerializeToString()))
    with pytest.raises(theirs.type) as own:
        MISTAKES[mistake](ours, session(linear()))
    assert isinstance(own.value, KernelgenError)


class Reopening(ours.InferenceSession):
    def __init__(self, model):
        super().__init__(model, client=Local())
        self.model = model

    def __getstate__(self):
        return {"model": self.model}

    def __setstate__(self, state):
        self.__init__(**state)


def test_a_subclass_may_define_its_own_pickling():
    assert_linear(pickle.loads(pickle.dumps(Reopening(linear()))))
    assert_linear(copy.deepcopy(Reopening(linear())))
    assert_linear(copy.copy(session(linear())))
    with pytest.raises(TypeError, match="cannot be pickled"):
        pickle.dumps(session(linear()))


def test_a_cancelled_session_does_not_open():
    options = ours.SessionOptions()
    options.set_load_cancellation_flag(True)
    with pytest.raises(ours.capi.onnxruntime_pybind11_state.ModelLoadCanceled):
        session(linear(), options)


def test_a_key_for_compiled_files_binds_no_other_model(monkeypatch):
    compiled(linear(), Path("m.kgm")).rename("model.onnx")
    with pytest.raises(TrustError, match="native code"):
        ours.InferenceSession("model.onnx")
    assert_linear(ours.InferenceSession("model.onnx", compiled_key=SIGNER.public_key))
    monkeypatch.setenv("KERNELGEN_COMPILED_KEY", STRANGER.public_key)
    with pytest.raises(TrustError, match="not signed"):
        ours.InferenceSession("model.onnx")
    assert_linear(session(linear()))


def test_ctrl_c_just_after_new_sizes_were_bound_leaves_the_session_sound():
    own = session(linear())
    for _ in range(2):
        own.run(None, {"x": X[:1]})
    [frame] = own.variants.program({})._idle
    bind = frame.bind

    def interrupted(feeds):
        frame.bind = bind
        assert bind(feeds) is True
        raise KeyboardInterrupt

    frame.bind = interrupted
    with pytest.raises(KeyboardInterrupt):
        own.run(None, {"x": X})
    assert frame.shapes is None  # or the next call would trust what was worked out for one row
    assert_linear(own)
