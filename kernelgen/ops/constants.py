"""The start of an op's packed data: the const scales and zero points that no panel holds."""

from dataclasses import replace

from kernelgen.config import Brgemm, Conv2d, Matmul
from kernelgen.hardware.dtypes import DTYPES
from kernelgen.lang import CACHE_LINE, Value, View, round_up
from kernelgen.ops.program import Arguments


class Constants:
    def __init__(self, config: Matmul | Brgemm | Conv2d | None = None) -> None:
        """Without a config nothing is copied, and every argument is read where the caller has it."""
        self._places: dict[str, tuple[int, int]] = {}  # the offset, and the number of elements
        self.bytes = 0
        if config is None or not config.weights.const:
            return
        names = []
        if config.weights.scale in ("tensor", "channel"):
            names.append("weights_scale")
        if config.weights.zero_point == "tensor":
            names.append("weights_zero_point")
        signature = config.signature()
        for name in names:
            count = int(signature[name].shape[0]) if signature[name].shape else 1
            self._places[name] = self.bytes, count
            self.bytes += round_up(count * DTYPES[signature[name].dtype].bytes, CACHE_LINE)

    def pack(self, args: Arguments, packed: Value) -> None:
        for name, (offset, count) in self._places.items():
            original = replace(args.view(name), strides=(1,))
            for i in args.f.loop(count):
                replace(original, pointer=packed + offset).set(i, original.get(i))

    def view(self, args: Arguments, name: str) -> View:
        """An argument during a call: its copy if it has one."""
        view = args.view(name)
        return replace(view, pointer=args.packed + self._places[name][0]) if name in self._places else view

    def zero_point(self, args: Arguments, operand: str) -> Value | None:
        """The operand's zero point, if it has one for the whole tensor."""
        name = f"{operand}_zero_point"
        return self.view(args, name).get() if name in args.signature.slots and not args.signature[name].shape else None
