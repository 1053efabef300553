"""The choice among an object's targets."""

from collections.abc import Iterable
from dataclasses import replace

from kernelgen.config.errors import Unsupported
from kernelgen.hardware.targets import TARGETS, Target
from kernelgen.lang import Function, Module, Value
from kernelgen.lang.system import machine_code
from kernelgen.ops import supported


def best_first(targets: Iterable[Target]) -> list[Target]:
    ranked = sorted(set(targets), key=lambda target: -list(TARGETS).index(target.name))
    if any(target.is_gpu or target.arch != ranked[0].arch for target in ranked):
        names = ", ".join(target.name for target in ranked)
        raise Unsupported(("target",), f"an object holds CPU targets of one architecture, which {names} are not")
    return ranked


def plain_module(target: Target) -> Module:
    """A module for code that runs on every CPU of the target's architecture."""
    return Module(replace(target, features=(), lanes=4))


def is_supported(f: Function, target: Target) -> Value:
    return f.call(supported.define_test(f.module, f"runs_{target.name}", target)).ne(0)


def image_address(f: Function, target: Target, image: bytes) -> Value:
    """Puts the image into the object. Arm's code finds its data by page, and so must begin at one."""
    return machine_code(f, f"image_{target.name}", image, 4096 if target.arch == "aarch64" else 64)
