"""ONNX Runtime's `SessionOptions` and `RunOptions`. Those without a docstring only steer its own optimiser and logs."""

from collections.abc import Sequence
from enum import IntEnum
from typing import Any

from kernelgen_client.errors import ArgumentError, ConfigError, MissingEntryError

PROVIDER = "CPUExecutionProvider"


class GraphOptimizationLevel(IntEnum):
    ORT_DISABLE_ALL = 0
    ORT_ENABLE_BASIC = 1
    ORT_ENABLE_EXTENDED = 2
    ORT_ENABLE_LAYOUT = 3
    ORT_ENABLE_ALL = 99


class ExecutionMode(IntEnum):
    ORT_SEQUENTIAL = 0
    ORT_PARALLEL = 1


class ExecutionOrder(IntEnum):
    DEFAULT = 0
    PRIORITY_BASED = 1
    MEMORY_EFFICIENT = 2


class Additions:
    """What a `SessionOptions` is given through methods, and ONNX Runtime's own class offers no way to read back."""

    def __init__(self) -> None:
        self.sizes: dict[str, int] = {}
        self.denoted_sizes: dict[str, int] = {}
        self.tensors: dict[str, Any] = {}  # OrtValues, by the names of the initializers that they replace
        self.external_names: set[str] = set()  # those of them that the model must have
        self.files: dict[str, memoryview] = {}
        self.is_cancelled = False

    def add_free_dimension_override_by_name(self, name: str, value: int) -> None:
        """Fixes that size, as a session's `sizes` does."""
        self.sizes[name] = int(value)

    def add_free_dimension_override_by_denotation(self, denotation: str, value: int) -> None:
        """Fixes the inputs' free sizes that have this denotation, in any letter case."""
        self.denoted_sizes[denotation.lower()] = int(value)

    def add_initializer(self, name: str, value: Any) -> None:
        """Replaces the model's initializer of that name, if it has one."""
        self.tensors[name] = value

    def add_external_initializers(self, names: Sequence[str], values: Sequence[Any]) -> None:
        """Gives the values of initializers, so that their external data is not read."""
        if len(names) != len(values):
            raise ArgumentError(f"values: expected one for each of the {len(names)} names, got {len(values)}")
        self.tensors.update(zip(names, values, strict=True))
        self.external_names.update(names)

    def add_external_initializers_from_files_in_memory(
        self, names: Sequence[str], buffers: Sequence[Any], lengths: Sequence[int]
    ) -> None:
        """Gives the contents of files of external data, by the locations that the model has for them."""
        if not len(names) == len(buffers) == len(lengths):
            raise ArgumentError(f"expected a buffer and a length for each of the {len(names)} names")
        for name, buffer, length in zip(names, buffers, lengths, strict=True):
            self.files[name] = memoryview(buffer).cast("B")[:length]

    def set_load_cancellation_flag(self, value: bool) -> None:
        """Makes a session that is being opened raise, at the latest when its build ends."""
        self.is_cancelled = value


def _entry(entries: dict[str, str], key: str) -> str:
    if key not in entries:
        raise MissingEntryError(f"there is no config entry {key!r}")
    return entries[key]


class SessionOptions(Additions):
    intra_op_num_threads = 0
    """The most threads for this session's calls. 0 follows `set_num_threads`."""
    use_per_session_threads = True
    """False takes the number of threads from `set_global_thread_pool_sizes`."""
    enable_profiling = False
    """Records each step of each call, for `end_profiling`."""
    profile_file_prefix = "onnxruntime_profile_"
    """The start of the profile's path."""
    optimized_model_filepath = ""
    """Where to save the model: compiled, if the name ends with .kgm, and otherwise as ONNX."""
    inter_op_num_threads = log_verbosity_level = 0
    log_severity_level = -1
    graph_optimization_level = GraphOptimizationLevel.ORT_ENABLE_ALL
    execution_mode = ExecutionMode.ORT_SEQUENTIAL
    execution_order = ExecutionOrder.DEFAULT
    enable_cpu_mem_arena = enable_mem_pattern = enable_mem_reuse = True
    use_deterministic_compute = False
    logid = ""

    def __init__(self) -> None:
        super().__init__()
        self._entries: dict[str, str] = {}

    def add_session_config_entry(self, key: str, value: str) -> None:
        self._entries[key] = value

    def get_session_config_entry(self, key: str) -> str:
        return _entry(self._entries, key)

    def register_custom_ops_library(self, path: str) -> None:
        """The library is not loaded, so a model that uses its operators is refused."""

    def add_provider(self, name: str, options: Any) -> None:
        if name != PROVIDER:
            raise ConfigError(f"provider: a session runs on the CPU, and not on {name!r}")

    def has_providers(self) -> bool:
        return False


def config_entry(options: Any, key: str) -> str:
    """An entry of our `SessionOptions` or of ONNX Runtime's, or "" if it has none."""
    try:
        return str(options.get_session_config_entry(key))
    except RuntimeError:
        return ""


class RunOptions:
    terminate = False
    """Once any thread sets it, the calls that have these options end between two steps, and new ones do not start."""
    only_execute_path_to_fetches = False
    log_severity_level = -1
    log_verbosity_level = 0
    logid = ""

    def __init__(self) -> None:
        self._entries: dict[str, str] = {}

    def add_run_config_entry(self, key: str, value: str) -> None:
        self._entries[key] = value

    def get_run_config_entry(self, key: str) -> str:
        return _entry(self._entries, key)
