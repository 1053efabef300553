"""GPU kernels without a GPU: the IR that becomes PTX is also built for the CPU, against ptx.c and behind cuda.c."""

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

from kernelgen import compiler, ops
from kernelgen.config import parse
from kernelgen.recipe import Recipe
from kernelgen.targets import TARGETS
from kernelgen_client import kernel
from kernelgen_client.calling import dlpack
from kernelgen_client.cuda import driver
from support import needs
from support.machines import BEST

HERE = Path(__file__).parent
HOST = TARGETS[BEST]


@functools.cache
def _folder():
    folder = Path(tempfile.mkdtemp(prefix="kernelgen-gpu-"))
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    sources = [HERE / "cuda.c", HERE / "ptx.c", f'-DFOLDER="{folder}"', "-ldl", "-lm"]
    subprocess.run([needs.program("gcc"), "-O2", "-shared", "-fPIC", *sources, "-o", folder / "libmock.so"], check=True)
    return folder


def library():
    return str(_folder() / "libmock.so")


def variable(name, kind=ctypes.c_int):
    return kind.in_dll(ctypes.CDLL(library()), name)


def _intrinsic(match):
    """A definition that passes the operands, eight bytes each, to the C function of the intrinsic's name."""
    returns, name, parameters = match.groups()
    types = [re.sub(r' %"\.\d+"', "", parameter) for parameter in parameters.split(", ") if parameter]
    callee = f"@ptx_{name.replace('.', '_')}"
    lines = [
        f"declare void {callee}(ptr, ptr)",
        f'define internal {returns} @"nvvm.{name}"({", ".join(f"{t} %a{i}" for i, t in enumerate(types))}) noinline {{',
        "%in = alloca [10 x i64]\n%out = alloca [2 x i64]",
        *(f"%p{i} = getelementptr i64, ptr %in, i64 {i}\nstore {t} %a{i}, ptr %p{i}" for i, t in enumerate(types)),
        f"call void {callee}(ptr %in, ptr %out)",
        "ret void" if returns == "void" else f"%result = load {returns}, ptr %out\nret {returns} %result",
    ]
    return "\n".join(lines) + "\n}"


def _watched(match):
    space, pointer, alignment = match.groups()
    return f"call void @ptx_{'shared_' if space else ''}access(ptr {pointer}, i32 {alignment})\n{match[0]}"


def _entry(name, parameters, threads):
    """What cuda.c takes for a function: code that unpacks the parameters, the block's size and its shared memory."""
    types = [parameter.split()[0] for parameter in parameters.split(", ")]
    lines = [
        f"@function_{name} = global {{ptr, i32, i32}} {{ptr @launch_{name}, i32 {threads}, i32 49152}}",
        f"define internal void @launch_{name}(ptr %all) {{",
        *(
            f"%e{i} = getelementptr ptr, ptr %all, i64 {i}\n%p{i} = load ptr, ptr %e{i}\n%v{i} = load {t}, ptr %p{i}"
            for i, t in enumerate(types)
        ),
        f"call void @{name}({', '.join(f'{t} %v{i}' for i, t in enumerate(types))})\nret void\n}}",
    ]
    return "\n".join(lines)


def for_cpu(source):
    kernels = re.findall(r'define ptx_kernel void @"(\w+)"\((.*)\).*"nvvm.reqntid"="(\d+)"', source)
    access = r'^.* (?:load|store) .*, ptr( addrspace\(3\))? (%"[^"]+"), align (\d+)$'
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
        tensor = dlpack._Tensor.from_address(dlpack.capsule_pointer(capsule, b"dltensor"))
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
