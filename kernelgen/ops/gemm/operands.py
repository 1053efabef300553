"""A product's arguments as matrices, whichever way they are stored, and the way from sums to dst."""

from dataclasses import replace

from kernelgen.config import Brgemm, Matmul
from kernelgen.dtypes import DTYPES
from kernelgen.epilogue import Activate, AddScaled, Combine, Epilogue, Source, Step, scale_of
from kernelgen.lang import CACHE_LINE, Int, Value, View, known, round_up
from kernelgen.ops.program import Arguments
from kernelgen.ops.tile import Tile
from kernelgen.schedules.gemm import Problem

DST = Source("dst", "full")


def _epilogue(config: Matmul | Brgemm) -> Epilogue:
    first: list[Step] = []
    if isinstance(config, Brgemm):
        acc = Source("acc", "full")
        first += [Activate("linear", config.alpha)] if config.alpha != 1 else []
        first += [Combine("add", acc, exact=True) if config.beta == 1 else AddScaled(acc, config.beta)] * bool(
            config.beta
        )
    first += scale_of("src", config.src) + scale_of("weights", config.weights)
    return Epilogue.of(config.post_ops, first=first, bias=config.bias, dst=config.dst)


class Operands:
    def __init__(self, config: Matmul | Brgemm, swapped: bool, lanes: int) -> None:
        self.config, self.swapped, self.lanes = config, swapped, lanes
        self.problem, self.epilogue = Problem.of(config, swapped), _epilogue(config)
        # Const scales and zero points that no panel holds are copied to the start of the packed data.
        self._kept: dict[str, tuple[int, int]] = {}  # the offset and the number of elements
        self.kept_bytes, weights, signature = 0, config.weights, config.signature()
        for name, kept in (
            ("weights_scale", weights.scale != "group"),
            ("weights_zero_point", weights.zero_point == "tensor"),
        ):
            if kept and name in signature.slots and signature[name].role == "const":
                count = int(signature[name].shape[0]) if signature[name].shape else 1
                self._kept[name] = self.kept_bytes, count
                self.kept_bytes += round_up(count * DTYPES[signature[name].dtype].bytes, CACHE_LINE)

    def keep(self, args: Arguments, packed: Value) -> None:
        for name, (offset, count) in self._kept.items():
            original = replace(args.view(name), strides=(1,))
            for i in args.f.loop(count):
                replace(original, pointer=packed + offset).set(i, original.get(i))

    def view(self, args: Arguments, name: str) -> View:
        view = args.view(name)
        return replace(view, pointer=args.packed + self._kept[name][0]) if name in self._kept else view

    def sizes(self, args: Arguments) -> tuple[Int, Int, Int]:
        m, n, k = (args.size(name, getattr(self.config, name)) for name in "mnk")
        return (n, m, k) if self.swapped else (m, n, k)

    def batch(self, args: Arguments) -> Int:
        config = self.config
        return args.size("batch", config.batch) if isinstance(config, Matmul) and config.batched else 1

    def src(self, args: Arguments, entry: Int) -> View:
        """By row and k. `entry` is the index in the batch, or of brgemm's block."""
        return self.factor(args, "weights", entry).T if self.swapped else self.factor(args, "src", entry)

    def weights(self, args: Arguments, entry: Int) -> View:
        """By k and column. Of 4-bit weights, the contiguous axis counts bytes."""
        return self.factor(args, "src", entry).T if self.swapped else self.factor(args, "weights", entry)

    def factor(self, args: Arguments, name: str, entry: Int) -> View:
        """The config's own src or weights."""
        config, operand = self.config, getattr(self.config, name)
        if isinstance(config, Brgemm) and config.addressing != "stride":
            rows, columns = (config.m, config.k) if name == "src" else (config.k, config.n)
            if config.addressing == "offset":
                pointer = args.view(name).at(args.view(f"{name}_offsets").get(entry)).pointer
            else:
                pointer = View(args.pointer(name), args.block.dtype).get(entry)
            return View(pointer, DTYPES[operand.dtype], (1, rows) if operand.transposed else (columns, 1))
        view = args.view(name)
        view = view[entry] if len(view.strides) == 3 else view
        return view.T if operand.transposed else view

    def _result_like(self, args: Arguments, source: Source, entry: Int) -> View:
        view = self.view(args, source.name)
        if len(view.strides) == {"row": 2, "full": 3}.get(source.broadcast):
            view = view[entry]
        if source.broadcast == "full":
            view = view.T if self.config.dst.transposed else view
        else:
            view = replace(view, strides=(int(source.broadcast == "row"), int(source.broadcast == "channel")))
        return view.T if self.swapped else view

    def store(self, args: Arguments, entry: Int, row: Int, column: Int, count: Int, tile: Tile) -> None:
        """Sums in registers, through the epilogue, to `count` columns of dst."""
        views = {s: self._result_like(args, s, entry).at(row, column) for s in (DST, *self.epilogue.sources)}
        loaded: dict[tuple[Source, int, int], Value] = {}
        for i, sums in enumerate(tile):
            for v, x in enumerate(sums):
                j, fetched = v * x.lanes, {}
                for source in self.epilogue.sources:
                    key = source, 0 if known(views[source].strides[0], 0) else i, j
                    if key not in loaded:
                        loaded[key] = views[source].at(i, j).load(x.lanes, count - j)
                    fetched[source] = loaded[key]
                views[DST].at(i, j).store(self.epilogue(x, fetched.__getitem__), count - j)

    def store_sums(self, args: Arguments, entry: Int, row: Int, column: Int, rows: Int, count: Int, sums: View) -> None:
        """The same for sums in memory. All callers share one copy of the epilogue."""

        def body(
            args: Arguments, entry: Value, row: Value, column: Value, rows: Value, count: Value, at: Value
        ) -> None:
            self._store_rows(args, entry, row, column, rows, count, replace(sums, pointer=at))

        args.call("epilogue", body, entry, row, column, rows, count, sums.pointer)

    def _store_rows(
        self, args: Arguments, entry: Int, row: Int, column: Int, rows: Int, count: Int, sums: View
    ) -> None:
        f, lanes, n = args.f, self.lanes, self.problem.n
        for j, width in f.pieces(0, count, lanes, None if n is None else [n % lanes]):
            for i in f.loop(rows):
                self.store(args, entry, row + i, column + j, width, [[sums.at(i, j).load(lanes)]])
