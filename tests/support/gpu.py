"""GPU kernels without a GPU: their IR is also built for the CPU, against ptx.c and hopper.c, behind cuda.c."""

import atexit
import ctypes
import functools
import re
import shutil
import subprocess
import tempfile
import weakref
import zlib
from pathlib import Path

import llvmlite.binding as llvm
import numpy as np

from kernelgen import ops, reference
from kernelgen.building import compiler
from kernelgen.building.recipe import Recipe
from kernelgen.config import parse
from kernelgen.hardware.targets import TARGETS
from kernelgen_client import kernel
from kernelgen_client.calling import dlpack
from kernelgen_client.cuda import driver
from support import needs
from support.guard import blank
from support.machines import BEST

HERE = Path(__file__).parent
HOST = TARGETS[BEST]


@functools.cache
def _folder():
    folder = Path(tempfile.mkdtemp(prefix="kernelgen-gpu-"))
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    sources = [HERE / "cuda.c", HERE / "ptx.c", HERE / "hopper.c", f'-DFOLDER="{folder}"', "-ldl", "-lm"]
    subprocess.run([needs.program("gcc"), "-O2", "-shared", "-fPIC", *sources, "-o", folder / "libmock.so"], check=True)
    return folder


def library():
    return str(_folder() / "libmock.so")


def variable(name, kind=ctypes.c_int):
    return kind.in_dll(ctypes.CDLL(library()), name)


def _wrapper(name, returns, types, call):
    """A function that lays its operands out at `%in`, eight bytes each, makes the call, and returns `%out`."""
    lines = [
        f'define internal {returns} @"{name}"({", ".join(f"{t} %a{i}" for i, t in enumerate(types))}) noinline {{',
        f"%in = alloca [{len(types)} x i64]\n%out = alloca [{returns.count(',') + 1} x i64]",
        *(f"%p{i} = getelementptr i64, ptr %in, i64 {i}\nstore {t} %a{i}, ptr %p{i}" for i, t in enumerate(types)),
        call,
        "ret void" if returns == "void" else f"%result = load {returns}, ptr %out\nret {returns} %result",
    ]
    return "\n".join(lines) + "\n}"


def _intrinsic(match):
    """A definition that calls the C function of the intrinsic's name."""
    returns, name, parameters = match.groups()
    types = [parameter for parameter in parameters.split(", ") if parameter]
    callee = f"@ptx_{name.replace('.', '_')}"
    call = f"call void {callee}(ptr %in, ptr %out)"
    return f"declare void {callee}(ptr, ptr)\n" + _wrapper(f"nvvm.{name}", returns, types, call)


def _without_assembly(source):
    """Inline PTX becomes a call of hopper.c with its text."""
    names, definitions = {}, ["declare void @ptx_asm(ptr, ptr, i32, ptr, i32)"]

    def replace(match):
        returns, text, constraints, operands = match.groups()
        if (text, constraints) not in names:
            name = names[text, constraints] = f"asm{len(names)}"
            types = [operand.split()[0] for operand in operands.split(", ") if operand]
            results = constraints.count("=")
            call = f"call void @ptx_asm(ptr @{name}.text, ptr %in, i32 {len(types)}, ptr %out, i32 {results})"
            definitions.append(f'@{name}.text = private constant [{len(text) + 1} x i8] c"{text}\\00"')
            definitions.append(_wrapper(name, returns, types, call))
        return f"call {returns} @{names[text, constraints]}({operands})"

    source = re.sub(r'call (.+) asm (?:sideeffect)? ?"([^"]*)", "([^"]*)"\s*\((.*)\)', replace, source)
    return "\n".join([source, *definitions])


def _watched(match):
    space, pointer, alignment = match.groups()
    return f"call void @ptx_{'shared_' if space else ''}access(ptr {pointer}, i32 {alignment})\n{match[0]}"


def _entry(name, parameters, attributes):
    """What cuda.c takes for a function: code that unpacks the parameters, and the sizes of a block and a cluster."""
    threads = re.search(r'"nvvm.reqntid"="(\d+)', attributes)[1]
    cluster = re.search(r'"nvvm.cluster_dim"="(\d+)', attributes)
    numbers = f"i32 {threads}, i32 {cluster[1] if cluster else 1}, i32 49152"
    lines = [
        f"@function_{name} = global {{ptr, i32, i32, i32}} {{ptr @launch_{name}, {numbers}}}",
        f"define internal void @launch_{name}(ptr %all) {{",
    ]
    values = []
    for i, parameter in enumerate(parameters.split(", ")):
        dtype = parameter.split()[0]
        lines.append(f"%e{i} = getelementptr ptr, ptr %all, i64 {i}\n%p{i} = load ptr, ptr %e{i}")
        lines.append(f"%v{i} = load {dtype}, ptr %p{i}")
        values.append(f"ptr %p{i}" if "byval" in parameter else f"{dtype} %v{i}")
    return "\n".join([*lines, f"call void @{name}({', '.join(values)})\nret void\n}}"])


def for_cpu(source):
    kernels = re.findall(r'define ptx_kernel void @"(\w+)"\((.*)\)(.*)', source)
    source = _without_assembly(source).replace(' byval([128 x i8]) align 64 "nvvm.grid_constant"', "")
    source = re.sub(
        r"getelementptr i8, ptr addrspace\(3\) @shared_memory, (.*)", r"call ptr @ptx_shared_at(\1)", source
    )
    source = re.sub(r"@shared_memory = .*", "declare ptr @ptx_shared_at(i32)", source)
    access = r"^.* (?:load|store) .*, ptr( addrspace\(3\))? ([%@]\S+), align (\d+)$"
    source = re.sub(access, _watched, source, flags=re.MULTILINE)
    source = re.sub(r" addrspace\(\d\)", "", source).replace("addrspacecast", "bitcast")
    source = re.sub(r'declare (.+) @"llvm\.nvvm\.([\w.]+)"\((.*)\)', _intrinsic, source)
    source = source.replace('@"llvm.nvvm.', '@"nvvm.').replace("define ptx_kernel", "define internal")
    features = ",".join(f"+{feature}" for feature in HOST.features)
    source = source.replace('"nvvm.reqntid"', f'"target-features"="{features}" "nvvm.reqntid"')
    hooks = ["declare void @ptx_access(ptr, i32)", "declare void @ptx_shared_access(ptr, i32)"]
    return "\n".join([source, *hooks, *(_entry(*found) for found in kernels)])


def recipe(config, target="sm_90", tilings=None):
    return Recipe.of(parse(config), target, tilings and {"tilings": tilings})


build = functools.cache(compiler.build)


@functools.cache
def install(recipe):
    """Build the kernel, and put its CPU version where the mock driver will look for it."""
    built = build(recipe)
    stem = _folder() / str(zlib.adler32(built.image))
    source = for_cpu(ops.generate(recipe.config, recipe.target, recipe.schedule))
    machine = llvm.Target.from_triple(HOST.triple).create_target_machine(opt=0, reloc="pic", codemodel="small")
    module = llvm.parse_assembly(source.replace(recipe.target.triple, HOST.triple))  # unoptimised, which is quick
    stem.with_suffix(".o").write_bytes(machine.emit_object(module))
    subprocess.run(["gcc", "-shared", f"{stem}.o", library(), "-lm", "-o", f"{stem}.so"], check=True)
    return built


def load(config, target="sm_90", tilings=None):
    """The client's Kernel. `driver.LIBRARY` must be the mock."""
    built = install(recipe(config, target, tilings))
    return kernel.load(built.manifest, built.image, None)


class DeviceArray:
    """A copy of a host array, strides and gaps included, in the mock's memory.

    It starts at a multiple of `multiple` elements, as close to the fence as that allows.
    """

    def __init__(self, array, device=0, multiple=1):
        self.device, self.streams, self._like = device, [], array
        self._before = sum(min(0, (n - 1) * s) for n, s in zip(array.shape, array.strides, strict=True))
        after = sum(max(0, (n - 1) * s) for n, s in zip(array.shape, array.strides, strict=True)) + array.itemsize
        self._size, self._owner = after - self._before if array.size else 0, driver.devices_for("sm_80")[0]
        room = max(self._size, 1) + -max(self._size, 1) % (multiple * array.itemsize)
        with self._owner.current():
            self._address = self._owner.allocate(room, None)
        self._owner.release_with(self, functools.partial(self._owner.free, self._address))
        self.upload()

    def upload(self):
        with self._owner.current():
            start = self._like.ctypes.data + self._before
            self._owner.driver.call("cuMemcpyHtoDAsync_v2", self._address, start, self._size, None)

    def download(self):
        """Into the host array that it was made from."""
        with self._owner.current():
            start = self._like.ctypes.data + self._before
            self._owner.driver.call("cuMemcpyDtoHAsync_v2", start, self._address, self._size, None)
        return self._like

    def __dlpack_device__(self):
        return dlpack.CUDA, self.device

    def __dlpack__(self, stream=None):
        self.streams.append(stream)
        exported = self._like.view(f"u{self._like.itemsize}")
        weakref.finalize(exported, id, self)  # the capsule keeps this object alive
        capsule = exported.__dlpack__()
        tensor = dlpack._DLTensor.from_address(dlpack.capsule_pointer(capsule, b"dltensor"))
        tensor.data, tensor.device_type, tensor.device_id = self._address - self._before, *self.__dlpack_device__()
        codes = {"bfloat16": 4, "float8_e4m3fn": 10, "float8_e5m2": 12}
        tensor.code = codes.get(self._like.dtype.name) or "iuf".index(self._like.dtype.kind)
        return capsule


def spaced(array, multiple):
    """A copy whose rows start a multiple of that many elements apart, with 0xFF bytes between them."""
    *outer, last = array.shape
    wide = np.full((*outer, (last // multiple + 1) * multiple * array.itemsize), 0xFF, np.uint8).view(array.dtype)
    wide[..., :last] = array
    return wide[..., :last]


def assemble(recipe, folder):
    """The PTX, once ptxas has taken it without spills and without a stack."""
    ptxas = Path(needs.module("nvidia").__path__[0], "cuda_nvcc", "bin", "ptxas")
    (folder / "kernel.ptx").write_bytes(image := build(recipe).image)
    command = [needs.program(str(ptxas)), "-v", "-arch", recipe.target.name, "kernel.ptx"]
    done = subprocess.run(command, cwd=folder, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert "Potential Performance Loss" not in done.stderr, done.stderr  # as when it serialises `wgmma`
    memory = re.findall(r"(\d+) bytes stack frame, (\d+) bytes spill stores", done.stderr)
    assert memory == [("0", "0")] * len(build(recipe).manifest["launches"]), done.stderr
    return image.decode()


def check(config, target, tilings, multiple=16, **sizes):
    """Twice, with the warps in either order. The rows of strided arrays start at multiples of `multiple` elements."""
    parsed, loaded, results = parse(config), load(config, target, tilings), []
    arguments = reference.example(parsed, **sizes)
    shape = reference.evaluate(parsed, arguments)["dst"].shape
    for backwards in (0, 1):
        variable("ptx_warps_backwards").value = backwards
        placed = {}
        for argument in parsed.signature().arguments:
            dtype = reference.NUMPY_TYPES[argument.dtype]
            array = np.array(arguments[argument.name], dtype) if argument.name in arguments else blank(shape, dtype)
            layout = (spaced(array, multiple), 0, multiple) if argument.strided else (array,)
            placed[argument.name] = DeviceArray(*layout)
        results.append(loaded(**placed).download())
    assert reference.mismatch(parsed, arguments, {"dst": results[0]}) is None
    assert results[0].tobytes() == results[1].tobytes()


def operand(dtype, orientation, **others):
    return {"dtype": dtype, "transposed": orientation == "T", "strided": True, **others}
