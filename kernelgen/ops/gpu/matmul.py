"""One kernel of the GPU matmul: a block computes one tile of dst, in a pipeline of steps along k."""

from collections.abc import Callable, Sequence
from dataclasses import replace

from kernelgen.config import Matmul
from kernelgen.hardware.dtypes import DTYPES, F32, S32, S64
from kernelgen.lang import Int, Module, Value, gpu, hopper, minimum, select
from kernelgen.ops.gpu.blocks import TileOrder, define_kernel
from kernelgen.ops.gpu.store import SharedSums, finish
from kernelgen.ops.gpu.tiles import Loader, SharedTile
from kernelgen.ops.gpu.units import FmaUnits, TensorCores, Unit, WarpTile
from kernelgen.ops.operands import Operands
from kernelgen.schedules.gpu import Tiling, uses_tensor_cores


def tiles(config: Matmul, tiling: Tiling) -> tuple[SharedTile, SharedTile]:
    """The tiles of src and of weights in shared memory, which together are one stage."""

    def tile(dtype: str, extent: int, along_k: bool, start: int) -> SharedTile:
        paired = uses_tensor_cores(config) and DTYPES[dtype].bits == 8 and not along_k
        return SharedTile(DTYPES[dtype], extent, tiling.k, along_k, start, paired)

    src = tile(config.src.dtype, tiling.m, not config.src.transposed, 0)
    return src, tile(config.weights.dtype, tiling.n, config.weights.transposed, src.end)


def _shared_sums(config: Matmul, tiling: Tiling) -> SharedSums:
    return SharedSums(tiling.m, tiling.n, config.dst.transposed, tiling.warps_k)


def shared_bytes(config: Matmul, tiling: Tiling) -> int:
    return max(tiling.stages * tiles(config, tiling)[1].end, _shared_sums(config, tiling).bytes)


class ThreadBlock:
    def __init__(self, module: Module, name: str, config: Matmul, tiling: Tiling) -> None:
        self.args, _ = define_kernel(module, name, config, tiling.threads)
        self.f = self.args.f
        self.config = config
        self.tiling = tiling
        self.operands = Operands(config)
        m, n, self.k = map(self.f.value, self.operands.sizes(self.args))
        self.batch, self.row, self.column = TileOrder(m, n, tiling.m, tiling.n).place(gpu.block_id(self.f))
        self.rows = minimum(m - self.row, tiling.m).to(S32)
        self.columns = minimum(n - self.column, tiling.n).to(S32)

    def compute(self) -> None:
        f, tiling = self.f, self.tiling
        if f.target.has("sm_90a"):
            hopper.await_earlier_kernels(f)
        unit = self._unit()
        if tiling.span:
            totals = [f.var(0.0) for _ in unit.places()]
            for first in f.loop(0, self.k, tiling.span):
                sums = self._sums(self._unit(), first, minimum(self.k - first, tiling.span))
                for total, x in zip(totals, sums, strict=True):
                    total.value += x.to(F32)
            sums = [total.value for total in totals]
        else:
            sums = self._sums(unit, 0, self.k)

        shared = _shared_sums(self.config, tiling)
        shared.write(self._part, unit.places(), sums)
        gpu.barrier(f)
        fetcher = self.operands.fetcher(self.args, self.batch, self.column).at(self.row)
        finish(shared, sums[0].dtype, fetcher, self.rows, self.columns, tiling.threads)

    @property
    def _part(self) -> Value:
        """Which share of each step along k this warp has."""
        return gpu.thread_id(self.f) // gpu.WARP // (self.tiling.warps_m * self.tiling.warps_n)

    def _unit(self) -> Unit:
        """A new multiplier for this warp, whose sums are zero."""
        tiling = self.tiling
        src, weights = tiles(self.config, tiling)
        warp = gpu.thread_id(self.f) // gpu.WARP
        first_k = self._part * (tiling.k // tiling.warps_k)
        rows, columns = tiling.m // tiling.warps_m, tiling.n // tiling.warps_n
        first_column = warp // tiling.warps_m % tiling.warps_n * columns
        kind = TensorCores if uses_tensor_cores(self.config) else FmaUnits
        return kind(
            WarpTile(src, warp % tiling.warps_m * rows, rows, first_k, self._zero_point("src")),
            WarpTile(weights, first_column, columns, first_k, self._zero_point("weights")),
        )

    def _sums(self, unit: Unit, first: Int, length: Value) -> list[Value]:
        """Multiply a stretch of k, and return this lane's sums. Shared memory is free afterwards."""
        f = self.f
        threads = self.tiling.threads
        src, weights = tiles(self.config, self.tiling)
        src_array = self.operands.src(self.args, self.batch).at(self.row, first)
        weights_array = self.operands.weights(self.args, self.batch).T.at(self.column, first)
        loaders = [
            Loader(src, src_array, self.rows, length, threads),
            Loader(weights, weights_array, self.columns, length, threads),
        ]
        for aligned in f.branch(loaders[0].is_aligned(16) & loaders[1].is_aligned(16)):
            copies = [loader.copy_aligned if aligned else loader.copy_any for loader in loaders]
            self._pipeline(unit, copies, weights.end, length)
        gpu.await_copies(f, 0)
        gpu.barrier(f)
        return unit.sums(length)

    def _pipeline(
        self, unit: Unit, copies: Sequence[Callable[[Value, Int], None]], stage_bytes: int, length: Value
    ) -> None:
        """While one stage is multiplied the others are on their way, and so are the next fragments.

        Steps beyond k are copied like the others, as zeros, which keeps branches out of the loop.
        """
        f, tiling = self.f, self.tiling
        ahead = tiling.stages - 1
        depth = tiling.k // tiling.warps_k

        def fill(stage: Value, k: Int) -> None:
            for copy in copies:
                copy(stage, k)
            gpu.commit_copies(f)

        def await_next_stage() -> None:
            gpu.await_copies(f, ahead - 1)
            gpu.barrier(f)

        for index in f.loop(ahead):
            fill(f.value(index).to(S32) * stage_bytes, index * tiling.k)
        await_next_stage()
        current, vacant = f.var(f.const(0, S32)), f.var(f.const(ahead * stage_bytes, S32))
        carried = [[f.var(word) for word in words] for words in unit.read(current.value, 0)]
        for k in f.loop(0, length, tiling.k):
            fragments = [word.value for word in carried[0]], [word.value for word in carried[1]]
            fill(vacant.value, k + ahead * tiling.k)
            for following in range(unit.step, depth + 1, unit.step):
                if following == depth:  # past this barrier, no warp reads the current stage any more
                    await_next_stage()
                    vacant.value = current.value
                    current.value = select(current.value.eq(ahead * stage_bytes), 0, current.value + stage_bytes)
                upcoming = unit.read(current.value, following % depth)
                unit.multiply(fragments)
                fragments = upcoming
            for word, value in zip(carried[0] + carried[1], fragments[0] + fragments[1], strict=True):
                word.value = value

    def _zero_point(self, operand: str) -> Callable[[Value], Value] | None:
        """A function that reads the operand's zero point for a column of the tile, if it has any."""
        broadcast = getattr(self.config, operand).zero_point
        if not broadcast:
            return None
        stride = 1 if broadcast == "channel" else 0
        view = replace(self.args.view(f"{operand}_zero_point"), strides=(stride,)).at(self.column)
        return lambda column: view.get(minimum(column, self.columns - 1).to(S64))
