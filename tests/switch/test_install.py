"""`install` in a process that has the real ONNX Runtime, and imported it first."""

import copy
import os
import pickle
import queue
import threading
from pathlib import Path

import numpy as np
import onnx
import pytest

import kernelgen_client.onnx as ours
from kernelgen_client import Client, ConfigError, KernelgenError, ServiceError, system
from kernelgen_client.errors import LoadError
from kernelgen_client.onnx.switching import defaults, installing, switch
from support.compiled import SIGNER, STRANGER, compiled
from support.graphs import Local, Net
from support.services import eventually, isolated, shared  # noqa: F401
from support.switched import WEIGHTS, X, assert_linear, is_ours, linear, refused

LINEAR = linear().SerializeToString()


@pytest.fixture
def install(ort, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    yield lambda **given: ours.install(**{"client": Local(), **given})
    ours.uninstall()


@pytest.fixture
def lines(caplog):
    return lambda: [record.getMessage() for record in caplog.records if "ONNX Runtime" in record.getMessage()]


def test_classes_and_options_from_before_are_switched_too(ort, install, lines):
    class Earlier(ort.InferenceSession):
        def run(self, *arguments):
            self.has_run = True
            return super().run(*arguments)

    imported, before, options = ort.InferenceSession, ort.InferenceSession(LINEAR), ort.SessionOptions()
    install()
    install()
    for kind in (imported, Earlier):
        session = kind(LINEAR, options, providers=ort.get_available_providers(), unknown_to_both=1)
        assert type(session) is kind and isinstance(session, ort.InferenceSession) and is_ours(session)
        assert session.get_session_options() is options and session.get_inputs()[0].shape == ["n", 4]
        assert callable(session.stream) and not hasattr(session, "absent")
        assert_linear(session)
    assert session.has_run and not is_ours(before) and lines() == []
    assert_linear(before)
    ours.uninstall()
    assert not is_ours(ort.InferenceSession(LINEAR)) and "KERNELGEN_SWITCH" not in os.environ
    assert_linear(session)


def test_a_subclass_with_its_own_pickling(ort, install):
    class Reopening(ort.InferenceSession):
        def __getstate__(self):
            return self._model_bytes

        def __setstate__(self, model):
            self.__init__(model)

    install()
    twin = copy.deepcopy(Reopening(LINEAR))
    assert type(twin) is Reopening and is_ours(twin)
    assert_linear(twin)


def test_real_values_and_bindings(ort, install):
    install()
    session, value = ort.InferenceSession(LINEAR), ort.OrtValue.ortvalue_from_numpy(X.copy())
    (expected,) = session.run(None, {"x": value})
    (result,) = session.run_with_ort_values(["y"], {"x": value})
    assert type(result) is ort.OrtValue
    np.testing.assert_array_equal(result.numpy(), expected)
    for binding in (session.io_binding(), ort.IOBinding(session)):
        room = session.create_ortvalue_from_shape_and_type([3, 300], np.float32, "cpu")
        binding.bind_ortvalue_input("x", value)
        binding.bind_ortvalue_output("y", room)
        session.run_with_iobinding(binding, ort.RunOptions())
        np.testing.assert_array_equal(room.numpy(), expected)
        binding.bind_output("y")
        session.run_with_iobinding(binding)
        assert isinstance(binding, ort.IOBinding) and type(binding.get_outputs()[0]) is ort.OrtValue
    received = queue.SimpleQueue()
    session.run_async(None, {"x": X}, lambda *arguments: received.put(arguments), 7)
    np.testing.assert_equal(received.get(timeout=60), ([expected], 7, ""))
    assert is_ours(session) and session._kernelgen_switch.peer.session is None


def test_what_only_onnx_runtime_has_still_works(ort, install):
    install()
    session = ort.InferenceSession(LINEAR)
    assert session.get_input_memory_infos()[0].name == "Cpu" and session._inputs_meta[0].name == "x"
    assert (session._model_path, session._model_bytes) == (None, LINEAR) and is_ours(session)


def test_real_options_are_read(ort, install):
    install()
    onnx.save(linear(), "m.onnx", save_as_external_data=True, location="w.bin", size_threshold=0)
    Path("w.bin").unlink()
    options, value = ort.SessionOptions(), ort.OrtValue.ortvalue_from_numpy(-WEIGHTS)
    options.add_external_initializers(["w"], [value])
    options.add_free_dimension_override_by_name("n", 3)
    session = ort.InferenceSession("m.onnx", options)
    assert is_ours(session) and session.get_inputs()[0].shape == [3, 4] and session._model_path == "m.onnx"
    assert_linear(session, -WEIGHTS)


def test_a_mistake_raises_onnx_runtimes_own_error_and_changes_nothing(ort, install, lines):
    install()
    errors = ort.capi.onnxruntime_pybind11_state
    session, stopped = ort.InferenceSession(LINEAR), ort.RunOptions()
    stopped.terminate = True
    for kind, call in [
        (ValueError, lambda: session.run(None, {})),
        (errors.Fail, lambda: session.run(None, {"x": X}, stopped)),
        (errors.InvalidArgument, lambda: session.run(None, {"x": X[0]})),
        (errors.InvalidArgument, lambda: session.run(["z"], {"x": X})),
        (errors.NoSuchFile, lambda: ort.InferenceSession("absent.onnx")),
        (errors.InvalidProtobuf, lambda: ort.InferenceSession(b"junkjunk")),
        (TypeError, lambda: ort.InferenceSession(3)),
        (TypeError, lambda: pickle.dumps(session)),
    ]:
        with pytest.raises(kind):
            call()
    assert is_ours(session) and lines() == []
    assert_linear(session)


@pytest.mark.parametrize("rank_is_known", [True, False])
def test_a_refused_model_runs_on_onnx_runtime_with_one_line(ort, install, lines, rank_is_known):
    install()
    onnx.save(refused(rank_is_known), "m.onnx")
    session = ort.InferenceSession(Path("m.onnx"))
    binding = session.io_binding()
    Path("m.onnx").unlink()
    binding.bind_cpu_input("x", X)
    binding.bind_output("y")
    session.run_with_iobinding(binding)
    for (result,) in (binding.copy_outputs_to_cpu(), session.run(None, {"x": X})):
        np.testing.assert_allclose(result, X.sum(0, keepdims=True), atol=1e-6)
    (line,) = lines()
    assert "m.onnx" in line and "ReduceSum" in line and "\n" not in line
    assert not is_ours(session) and is_ours(ort.InferenceSession(LINEAR))
    with pytest.raises(ConfigError):
        ours.InferenceSession(refused(), client=Local())


def test_a_replaced_file_never_answers_for_the_one_that_was_opened(ort, install):
    install(sizes={"n": 3})
    onnx.save(linear(), "m.onnx")
    session = ort.InferenceSession("m.onnx")
    onnx.save(linear(-WEIGHTS), "other.onnx")
    os.replace("other.onnx", "m.onnx")
    with pytest.raises(ort.capi.onnxruntime_pybind11_state.InvalidArgument, match="expected the shape"):
        session.run(None, {"x": X[:1]})
    assert_linear(session)


def test_options_that_are_changed_for_the_next_model_do_not_reach_this_one(ort, install):
    install()
    options, errors = ort.SessionOptions(), ort.capi.onnxruntime_pybind11_state
    options.add_free_dimension_override_by_name("n", 3)
    first, second = (ort.InferenceSession(LINEAR, options) for _ in range(2))
    options.optimized_model_filepath = "next.onnx"
    with pytest.raises(errors.InvalidArgument):
        first.run(None, {"x": X[:1]})
    assert options.optimized_model_filepath == "next.onnx" and not Path("next.onnx").exists()
    options.add_free_dimension_override_by_name("n", 1)
    with pytest.raises(errors.InvalidArgument):
        second.run(None, {"x": X[:1]})
    assert_linear(second)


def test_onnx_runtime_never_writes_to_a_compiled_files_path(ort, install):
    install()
    options = ort.SessionOptions()
    options.optimized_model_filepath = "m.kgm"
    assert not is_ours(ort.InferenceSession(refused().SerializeToString(), options))
    assert not Path("m.kgm").exists()


def test_the_options_and_values_of_an_older_onnx_runtime(ort, install, monkeypatch):
    monkeypatch.delattr(ort.OrtValue, "__array__")
    monkeypatch.delattr(ort.SessionOptions, "use_per_session_threads")
    install()
    session = ort.InferenceSession(LINEAR)
    session.run_with_ort_values(None, {"x": ort.OrtValue.ortvalue_from_numpy(X)})
    assert is_ours(session)


def test_descriptions_are_the_callers_to_change(ort, install):
    install()
    session = ort.InferenceSession(LINEAR)
    before = repr((session.get_inputs(), session.get_outputs(), session.get_modelmeta()))
    session.get_inputs()[0].shape[0] = session.get_outputs()[0].shape[0] = 1
    session.get_modelmeta().custom_metadata_map["stride"] = 32
    assert repr((session.get_inputs(), session.get_outputs(), session.get_modelmeta())) == before


def test_a_child_gets_the_keys_and_the_files_however_they_were_given(ort, install, lines, monkeypatch):
    Path("elsewhere").mkdir()
    onnx.save(linear(), "elsewhere/m.onnx")
    file = Path(compiled(linear(-WEIGHTS), "m.kgm")).absolute()
    monkeypatch.setenv("KERNELGEN_COMPILED", "m.onnx=m.kgm")
    install(compiled_key={STRANGER.public_key})
    monkeypatch.chdir("elsewhere")
    for cause in ("not signed", "there is no file"):
        installing.inherit(ort)
        assert_linear(ort.InferenceSession("m.onnx"))
        assert any(cause in line for line in lines())
        file.unlink(missing_ok=True)


def fail_with(error):
    def fail(*_):
        raise error

    return fail


def test_other_reasons_for_onnx_runtimes_session(ort, install, lines, monkeypatch):
    client, saving = Local(), ort.SessionOptions()
    install(client=client)
    saving.optimized_model_filepath = "optimised.onnx"
    sessions = [ort.InferenceSession(LINEAR, saving), ort.InferenceSession(LINEAR)]
    adapted = ort.RunOptions()
    ort.AdapterFormat().export_adapter("a.onnx_adapter")
    (adapter := ort.LoraAdapter()).Load("a.onnx_adapter")
    adapted.add_active_adapter(adapter)
    sessions[1].run(None, {"x": X}, adapted)
    client.graph = fail_with(ServiceError("no service"))
    sessions.append(ort.InferenceSession(LINEAR))
    monkeypatch.setattr(system, "architecture", fail_with(LoadError("this is plan9")))
    sessions.append(ort.InferenceSession(LINEAR))
    for session, line, cause in zip(sessions, lines(), ["optimised", "LoRA", "no service", "plan9"], strict=True):
        assert not is_ours(session) and cause in line
        assert_linear(session)
    assert Path("optimised.onnx").exists()


@pytest.mark.filterwarnings("ignore:Specified provider")
def test_a_gpu_provider_counts_only_if_the_session_really_gets_it(ort, install, lines, monkeypatch):
    cuda, cpu = "CUDAExecutionProvider", "CPUExecutionProvider"
    install()
    assert is_ours(ort.InferenceSession(LINEAR, providers=[cuda, cpu]))
    monkeypatch.setattr(ort, "get_available_providers", lambda: [cuda, cpu])  # a build for GPUs, with no GPU
    assert is_ours(ort.InferenceSession(LINEAR, providers=[cuda, cpu]))
    monkeypatch.setattr(ort.InferenceSession, "get_providers", lambda _: [cuda, cpu])
    moved = ort.InferenceSession(LINEAR, providers=[cpu, cuda])
    assert is_ours(moved) and is_ours(ort.InferenceSession(LINEAR)) and lines() == []
    moved.set_providers([cuda])
    assert not is_ours(moved) and not is_ours(ort.InferenceSession(LINEAR, providers=[(cuda, {}), cpu]))
    assert [cuda in line for line in lines()] == [True, True]


def settings(session):
    return {name: x for name, x in session.source.config.items() if name in ("precision", "sizes", "padding", "mix")}


def test_defaults_come_from_arguments_and_variables_and_unusable_ones_are_passed_over(ort, install, lines, monkeypatch):
    monkeypatch.setenv("KERNELGEN_PRECISION", "low")
    monkeypatch.setenv("KERNELGEN_SIZES", "n=3, length=7")
    useless = {"padding": "skip", "cache": "s8", "outputs": ["absent"], "verify": True, "mix": {"low": ["absent"]}}
    install(precision="highest", initializers={"w": X}, **useless)
    session = ort.InferenceSession(LINEAR)
    assert session.get_inputs()[0].shape == [3, 4] and [x.name for x in session.get_outputs()] == ["y"]
    assert_linear(session)
    monkeypatch.delenv("KERNELGEN_SIZES")
    install()
    assert settings(ort.InferenceSession(LINEAR)) == {"precision": "low"}
    assert settings(ort.InferenceSession(LINEAR, precision="highest")) == {}
    assert settings(ours.InferenceSession(LINEAR, client=Local())) == {}
    install(client=None, precision="medium", sizes={"n": 1})
    assert_linear(ort.InferenceSession(compiled(linear(), "m.kgm")))
    assert lines() == []


def test_a_tolerance_holds_for_the_models_that_its_samples_fit(ort, install, lines):
    np.savez("other.npz", x=X[:, :2])
    install(tolerance=0.01, samples=["other.npz", {"ids": X}], precision="low")
    assert settings(ort.InferenceSession(LINEAR)) == {"precision": "low"}
    install(client=Client(shared().url), tolerance=1e-9, samples=iter(["other.npz", {"x": X}]), precision="low")
    session = ort.InferenceSession(LINEAR)
    assert (session.choice.tolerance, session.choice.samples) == (1e-9, 1) and lines() == []


@pytest.mark.parametrize(
    ("given", "variables", "cause"),
    [
        ({"precision": "hihg"}, {}, "precision: expected"),
        ({"presicion": "high"}, {}, "no argument 'presicion'"),
        ({"tolerance": 0.01}, {}, "needs `samples`"),
        ({"target": "avx3"}, {}, "target: expected"),
        ({"compiled": {"a.onnx": "a.kgm"}}, {}, "no file a.kgm"),
        ({}, {"KERNELGEN_BACKGROUND": "maybe"}, "KERNELGEN_BACKGROUND: cannot read"),
        ({}, {"KERNELGEN_SIZES": "n"}, "NAME=VALUE"),
    ],
)
def test_a_wrong_default_raises_at_once(install, monkeypatch, given, variables, cause):
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    with pytest.raises((KernelgenError, TypeError), match=cause):
        install(**given)
    assert "KERNELGEN_SWITCH" not in os.environ


def test_every_option_of_a_session_can_be_a_default():
    own = set(ours.InferenceSession.__init__.__kwdefaults__)
    of_onnx_runtime = {"path_or_bytes", "disabled_optimizers", "enable_fallback", "read_config_from_model"}
    assert own - set(defaults.NAMES) == of_onnx_runtime


def test_a_compiled_file_stands_in_for_one_model(ort, install, lines):
    for name in ("first", "second"):
        Path(name).mkdir()
        onnx.save(linear(), f"{name}/model.onnx")
    mapping = {"fi*/model.onnx": compiled(linear(-WEIGHTS), "m.kgm")}
    install(compiled=mapping, compiled_key=SIGNER.public_key, precision="highest")
    assert_linear(ort.InferenceSession("first/model.onnx"), -WEIGHTS)
    assert_linear(other := ort.InferenceSession("second/model.onnx"))
    assert is_ours(other) and lines() == []
    install(compiled=mapping, compiled_key=STRANGER.public_key)
    assert_linear(ort.InferenceSession("first/model.onnx"))
    assert "not signed" in lines()[0]


class Slow(Local):
    def __init__(self):
        super().__init__()
        self.may_build = threading.Event()

    def graph(self, *arguments):
        assert self.may_build.wait(60)
        return super().graph(*arguments)


def test_onnx_runtime_answers_until_our_code_is_ready(ort, install, lines):
    install(client=(client := Slow()), background=True)
    onnx.save(linear(), "m.onnx")
    session, odd = ort.InferenceSession("m.onnx"), ort.InferenceSession(refused().SerializeToString())
    Path("m.onnx").unlink()
    binding = session.io_binding()
    binding.bind_cpu_input("x", X)
    binding.bind_output("y")
    for is_ready in (False, True):
        assert is_ours(session) == is_ready and session.get_inputs()[0].name == "x"
        assert_linear(session)
        session.run_with_iobinding(binding)
        np.testing.assert_array_equal(binding.copy_outputs_to_cpu(), session.run(None, {"x": X}))
        client.may_build.set()
        switch._wait_for_builds()
    assert session._kernelgen_switch.peer.session is None and not is_ours(odd) and len(lines()) == 1
    assert odd.run(None, {"x": X})[0].shape == (1, 4)


def test_a_model_that_needs_a_feed_is_built_in_the_background_from_its_first(ort, install):
    install(client=(client := Slow()), background=True)
    net = Net()
    session = ort.InferenceSession(net.model(net.Neg(net.input("x", None))).SerializeToString())
    np.testing.assert_array_equal(session.run(None, {"x": X}), [-X])
    assert not is_ours(session)
    client.may_build.set()
    eventually(lambda: np.array_equal(session.run(None, {"x": X}), [-X]) and is_ours(session))
