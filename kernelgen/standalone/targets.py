"""The choice among an object's targets."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace

from kernelgen.config.errors import Unsupported
from kernelgen.hardware.targets import TARGETS, Target
from kernelgen.lang import Bool, Function, Module, Value, select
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


def choose(f: Function, targets: Sequence[Target], is_allowed: Callable[[Target], Bool] = lambda _: True) -> Value:
    """The index of the first allowed target that this CPU runs, or -1."""
    chosen = f.var(-1)
    for index, target in enumerate(targets):
        for _ in f.when((chosen.value < 0) & is_allowed(target)):
            runs = f.call(supported.define_test(f.module, f"runs_{target.name}", target))
            chosen.value = select(runs.ne(0), index, -1)
    return chosen.value


def image_address(f: Function, target: Target, image: bytes) -> Value:
    """Puts the image into the object. Arm's code finds its data by page, and so must begin at one."""
    return machine_code(f, f"image_{target.name}", image, 4096 if target.arch == "aarch64" else 64)
