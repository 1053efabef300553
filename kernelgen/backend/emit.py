"""Optimise LLVM IR and emit it. The only module that calls LLVM."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import llvmlite.binding as llvm

from kernelgen.hardware.targets import Target

# The CPU and features of each architecture's baseline. Every function names the features that it may use, and
# nothing is asked of the host, so the bytes are the same wherever they are built.
_BASELINES = {"x86_64": ("x86-64", ""), "aarch64": ("generic", "+reserve-x18")}

# No assembly parser: llvmlite has only the host's, so a kernel with inline assembly could not be built everywhere.
llvm.initialize_all_targets()
llvm.initialize_all_asmprinters()
llvm.set_option("kernelgen", "-nvptx-short-ptr")  # 32-bit addresses in a GPU's shared memory


def to_object(source: str, target: Target) -> bytes:
    with _optimised(source, target) as (machine, module):
        return bytes(machine.emit_object(module))


def to_assembly(source: str, target: Target) -> str:
    with _optimised(source, target) as (machine, module):
        return str(machine.emit_assembly(module))


def to_ir(source: str, target: Target) -> str:
    with _optimised(source, target) as (_, module):
        return str(module)


@contextmanager
def _optimised(source: str, target: Target) -> Iterator[tuple[Any, Any]]:
    if target.is_gpu:
        cpu, features = target.name, f"+{target.features[-1]}"
    else:
        cpu, features = _BASELINES[target.arch]
    architecture = llvm.Target.from_triple(target.triple)
    with (
        architecture.create_target_machine(cpu, features, opt=2, reloc="pic", codemodel="small") as machine,
        llvm.create_context() as context,
        llvm.parse_assembly(source, context) as module,
    ):
        module.triple, module.data_layout = target.triple, str(machine.target_data)
        module.verify()
        # Kernels arrive vectorised and unrolled as their schedules say.
        options = llvm.create_pipeline_tuning_options(speed_level=2)
        options.loop_vectorization = options.slp_vectorization = False
        options.loop_unrolling = options.loop_interleaving = False
        builder = llvm.create_pass_builder(machine, options)
        passes = builder.getModulePassManager() if target.is_gpu else _cpu_passes()
        passes.run(module, builder)
        yield machine, module


def _cpu_passes() -> Any:
    """`lang` has folded, shared and hoisted what it can. These few do what else of -O2's work matters."""
    passes = llvm.create_new_module_pass_manager()
    passes.add_sroa_pass()  # variables become registers
    passes.add_ipsccp_pass()  # constant arguments reach the functions that they are passed to
    passes.add_dead_arg_elimination_pass()
    passes.add_simplify_cfg_pass()
    passes.add_instruction_combine_pass()
    passes.add_jump_threading_pass()  # a condition that is tested twice is tested once
    passes.add_simplify_cfg_pass()
    passes.add_aggressive_dce_pass()
    return passes
