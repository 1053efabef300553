"""Our module beside ONNX Runtime's, name by name. A name that we lack raises, and so is never ignored."""

import inspect

import pytest

import kernelgen_client.onnx as ours
from kernelgen_client.onnx.capi import onnxruntime_pybind11_state as our_errors

# What docs/models.md lists as absent. Under `install`, these are ONNX Runtime's own.
DEVICES_AND_ALLOCATORS = """
    OrtAllocatorType OrtArenaCfg OrtDevice OrtDeviceMemoryType OrtDeviceVendorId OrtHardwareDevice OrtHardwareDeviceType
    OrtMemType OrtMemoryInfo OrtMemoryInfoDeviceType OrtSyncStream SessionIOBinding create_and_register_allocator
    create_and_register_allocator_v2 InferenceSession.get_input_memory_infos InferenceSession.get_output_memory_infos
    InferenceSession.run_with_ortvaluevector IOBinding.get_outputs_as_ortvaluevector
"""
PLUG_IN_PROVIDERS = """
    OrtEpAssignedNode OrtEpAssignedSubgraph OrtEpDevice OrtExecutionProviderDevicePolicy get_ep_devices
    register_execution_provider_library unregister_execution_provider_library InferenceSession.get_input_epdevices
    InferenceSession.get_provider_graph_assignment_info InferenceSession.set_tuning_results
    SessionOptions.add_provider_for_devices SessionOptions.set_provider_selection_policy
    SessionOptions.set_provider_selection_policy_delegate
"""
ITS_OWN_FORMATS = """
    ModelCompiler ModelPackage ModelPackageComponentContext ModelPackageContext ModelPackageOptions
    ModelPackageWriteMode OrtCompileApiFlags OrtEpContextData OrtEpContextDataBuffer OrtExternalInitializerInfo
    SessionOptions.clear_ep_context_data_read_func SessionOptions.set_ep_context_data_read_func
"""
ADAPTERS = "AdapterFormat LoraAdapter RunOptions.add_active_adapter"
SPARSE = "OrtSparseFormat SparseTensor OrtValue.as_sparse_tensor OrtValue.ort_value_from_sparse_tensor"
ITS_LOG = "set_default_logger_callback"
ABSENT = set(f"{DEVICES_AND_ALLOCATORS} {PLUG_IN_PROVIDERS} {ITS_OWN_FORMATS} {ADAPTERS} {SPARSE} {ITS_LOG}".split())
CLASSES = [
    name for name in ours.__all__ if inspect.isclass(getattr(ours, name)) and name not in ("Stream", "PrecisionChoice")
]


def members(owner):
    names = {*dir(owner), *getattr(owner, "__dataclass_fields__", ())}
    is_enum = hasattr(owner, "__members__")
    return set(owner.__members__) if is_enum else {name for name in names if not name.startswith("_")}


def test_every_name_is_there_or_is_known_to_be_absent(ort):
    lacking = {name for name in members(ort) - members(ours) if callable(getattr(ort, name))}
    for name in CLASSES:
        lacking |= {f"{name}.{x}" for x in members(getattr(ort, name)) - members(getattr(ours, name))}
    assert lacking == ABSENT
    assert ours.__version__ == ours.get_version_string() == ort.__version__


def test_every_error_has_its_name(ort):
    theirs = vars(ort.capi.onnxruntime_pybind11_state)
    names = [name for name, x in theirs.items() if inspect.isclass(x) and issubclass(x, Exception)]
    assert names and [name for name in names if not hasattr(our_errors, name)] == []


@pytest.mark.parametrize("name", ["InferenceSession", "IOBinding", "OrtValue"])
def test_methods_take_the_same_arguments(ort, name):
    def parameters(method):
        named = (x for x in inspect.signature(method).parameters.values() if x.kind == x.POSITIONAL_OR_KEYWORD)
        return [x.name for x in named if x.name not in ("self", "memory_info")]

    own, theirs = getattr(ours, name), getattr(ort, name)
    shared = sorted(members(own) & members(theirs))
    assert {x: parameters(getattr(own, x)) for x in shared} == {x: parameters(getattr(theirs, x)) for x in shared}


@pytest.mark.parametrize("name", ["SessionOptions", "RunOptions"])
def test_options_have_the_same_defaults(ort, name):
    def values(options):
        found = {x: getattr(options, x) for x in members(getattr(ort, name)) if f"{name}.{x}" not in ABSENT}
        return {x: getattr(value, "value", value) for x, value in found.items() if not callable(value)}

    assert values(getattr(ours, name)()) == values(getattr(ort, name)())


@pytest.mark.parametrize("name", ["ExecutionMode", "ExecutionOrder", "GraphOptimizationLevel"])
def test_enums_have_the_same_numbers(ort, name):
    own, theirs = ({x: int(value) for x, value in getattr(each, name).__members__.items()} for each in (ours, ort))
    assert own == theirs
