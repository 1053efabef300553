"""The linker, on IR written for it."""

import ctypes
import subprocess

import pytest

from kernelgen.backend import emit
from kernelgen.backend.link import LinkError, link
from kernelgen.hardware.targets import TARGETS
from kernelgen_client import host
from kernelgen_client.loading import memory
from support import needs

# Calls, a tail call, a table far enough in to cross a page, and constants of several sizes.
SOURCE = """
@filler = private constant [5000 x i8] zeroinitializer
@table = private constant [3 x i32] [i32 10, i32 20, i32 30]
define internal i32 @look_up(i64 %i) noinline nounwind {
  %entry = getelementptr i32, ptr @table, i64 %i
  %value = load i32, ptr %entry
  ret i32 %value
}
define ptr @filler_address() nounwind { ret ptr @filler }
define i32 @jump(i64 %i) nounwind {
  %value = tail call i32 @look_up(i64 %i)
  ret i32 %value
}
define double @scale(i64 %i, ptr %p) nounwind {
  %old = load <4 x float>, ptr %p, align 4
  %new = fadd <4 x float> %old, <float 1.0, float 2.0, float 3.0, float 5.0>
  store <4 x float> %new, ptr %p, align 4
  %value = call i32 @look_up(i64 %i)
  %real = sitofp i32 %value to double
  %scaled = fmul double %real, 1.2345678912345
  ret double %scaled
}
"""


def linked(source, target):
    return link(emit.to_object(source, TARGETS[target]))


def test_an_image_runs_where_it_is_mapped():
    image, symbols = linked(SOURCE, host.base_target())
    code, values = memory.Code(image), (ctypes.c_float * 4)()
    assert set(symbols) == {"filler_address", "jump", "scale"}
    assert ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_int64)(code.address + symbols["jump"])(2) == 30
    scale = ctypes.CFUNCTYPE(ctypes.c_double, ctypes.c_int64, ctypes.c_void_p)(code.address + symbols["scale"])
    assert scale(1, values) == 20 * 1.2345678912345
    assert list(values) == [1, 2, 3, 5]


@pytest.mark.parametrize("target", ["sse41", "neon"])
def test_the_image_is_what_gnu_ld_makes(target, tmp_path):
    elf_object = emit.to_object(SOURCE, TARGETS[target])
    (tmp_path / "in.o").write_bytes(elf_object)
    (tmp_path / "script").write_text("SECTIONS { . = 0x10000; .all : { *(.text .rodata*) } =0x00000000 }")
    tools = f"{TARGETS[target].arch}-linux-gnu-"
    subprocess.run([needs.program(f"{tools}ld"), "-T", "script", "in.o", "-o", "out"], cwd=tmp_path, check=True)
    subprocess.run([needs.program(f"{tools}objcopy"), "-O", "binary", "out", "image"], cwd=tmp_path, check=True)
    assert link(elf_object).image == (tmp_path / "image").read_bytes()


@pytest.mark.parametrize("target", ["sse41", "neon"])
@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("declare void @puts()\ndefine void @f() { call void @puts()\n ret void }", "puts is undefined"),
        ("define float @f(float %x) { %y = call float @llvm.sin.f32(float %x)\n ret float %y }", "sinf is undefined"),
        ("@n = internal global i32 1\ndefine ptr @f() { ret ptr @n }", "writable"),
    ],
)
def test_what_an_image_cannot_have(source, message, target):
    with pytest.raises(LinkError, match=message):
        linked(source, target)
