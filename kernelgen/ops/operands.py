"""The arguments of matmul and brgemm as matrices, whichever way they are stored."""

from dataclasses import dataclass, field
from functools import cached_property

from kernelgen.config import Brgemm, Matmul
from kernelgen.hardware.dtypes import DTYPES, POINTER
from kernelgen.lang import Int, View
from kernelgen.ops.constants import Constants
from kernelgen.ops.epilogue import Epilogue, Fetcher
from kernelgen.ops.program import Arguments


@dataclass(frozen=True)
class Operands:
    """An *entry* is an index in matmul's batch, or the number of one of brgemm's pairs of matrices."""

    config: Matmul | Brgemm
    swapped: bool = False  # the transposed product is computed, so src and weights have each other's roles
    constants: Constants = field(default_factory=Constants)
    on_amx: bool = False  # the sums come so quickly that the epilogue must spare every instruction

    @cached_property
    def epilogue(self) -> Epilogue:
        return Epilogue.of(self.config, folded=self.on_amx)

    def sizes(self, args: Arguments) -> tuple[Int, Int, Int]:
        m, n, k = (args.size(name, getattr(self.config, name)) for name in "mnk")
        return (n, m, k) if self.swapped else (m, n, k)

    def batch(self, args: Arguments) -> Int:
        config = self.config
        return args.size("batch", config.batch) if isinstance(config, Matmul) and config.batched else 1

    def src(self, args: Arguments, entry: Int) -> View:
        """An entry's left factor, by row and k."""
        return self._factor(args, "weights", entry).T if self.swapped else self._factor(args, "src", entry)

    def weights(self, args: Arguments, entry: Int) -> View:
        """An entry's right factor, by k and column. For 4-bit weights, the contiguous axis counts bytes."""
        return self._factor(args, "src", entry).T if self.swapped else self._factor(args, "weights", entry)

    def _factor(self, args: Arguments, name: str, entry: Int) -> View:
        config = self.config
        operand = getattr(config, name)
        if not isinstance(config, Brgemm) or config.addressing == "stride":
            return _matrix(args.view(name), entry, operand.transposed)
        rows, columns = (config.m, config.k) if name == "src" else (config.k, config.n)
        if config.addressing == "offset":
            pointer = args.view(name).at(args.view(f"{name}_offsets").get(entry)).pointer
        else:
            pointer = View(args.pointer(name), POINTER).get(entry)
        return View(pointer, DTYPES[operand.dtype], (1, rows) if operand.transposed else (columns, 1))

    def fetcher(self, args: Arguments, entry: Int, column: Int) -> Fetcher:
        def vector(name: str) -> View:
            view = self.constants.view(args, name)
            return view[entry] if len(view.strides) == 2 else view

        transposed = self.config.dst.transposed
        fetcher = Fetcher.of(self.epilogue, vector, lambda name: _matrix(args.view(name), entry, transposed))
        return (fetcher.T if self.swapped else fetcher).at(0, column)


def _matrix(view: View, entry: Int, transposed: bool) -> View:
    view = view[entry] if len(view.strides) == 3 else view
    return view.T if transposed else view
