"""The GPU matmul on Hopper's own instructions.

A block stays on its multiprocessor and computes one tile after another. One thread, the producer, has the copy engine
fill a ring of stages. Warpgroups of consumers multiply each stage with `wgmma`, 64 rows each. While they store a tile,
the next one's stages arrive. The blocks of a cluster take tiles below each other, and each fetches its share of the
weights for all.
"""

from collections.abc import Iterator
from typing import Any

from kernelgen.config import Matmul
from kernelgen.hardware.dtypes import DTYPES, F32, S32, S64
from kernelgen.lang import Function, Module, Value, Var, ceil_div, gpu, hopper, minimum, select
from kernelgen.ops.gpu.blocks import Place, TileOrder, define_kernel
from kernelgen.ops.gpu.store import SharedSums, finish
from kernelgen.ops.operands import Operands
from kernelgen.schedules.gpu import BOX_LINES, WarpgroupTiling

BOX_BYTES = BOX_LINES * hopper.SWIZZLED_BYTES  # a box is 64 rows or columns of one step along k
WARP_ROWS, STORED_COLUMNS = 16, 32  # the sums that a warp passes through shared memory at a time
PRODUCER_REGISTERS = 40
CONSUMER_REGISTERS = 232
MAPPED = ("src", "weights")


def tensor_maps(config: Matmul) -> list[dict[str, Any]]:
    """What the client describes to the copy engine, and passes before the argument block."""
    length = hopper.SWIZZLED_BYTES // DTYPES[config.src.dtype].bytes
    return [{"argument": name, "box": [BOX_LINES, length]} for name in MAPPED]


class SharedLayout:
    """Offsets in shared memory: of the stages, each consumer warp's sums, and two barriers for each stage."""

    def __init__(self, config: Matmul, tiling: WarpgroupTiling) -> None:
        self.src_bytes = tiling.m // BOX_LINES * BOX_BYTES
        self.stage_bytes = self.src_bytes + tiling.n // BOX_LINES * BOX_BYTES
        self.consumer_warps = tiling.m // WARP_ROWS
        self.sums = tiling.stages * self.stage_bytes
        self.sums_bytes = SharedSums(WARP_ROWS, STORED_COLUMNS, config.dst.transposed).bytes
        self.filled = self.sums + self.consumer_warps * self.sums_bytes
        self.emptied = self.filled + tiling.stages * hopper.BARRIER_BYTES
        self.bytes = self.emptied + tiling.stages * hopper.BARRIER_BYTES


class Ring:
    """One thread's position in the ring of stages."""

    def __init__(self, f: Function, layout: SharedLayout, stages: int) -> None:
        self._layout = layout
        self._stages = stages
        self._index = f.var(f.const(0, S32))
        self.parity = f.var(f.const(0, S32))  # of the number of laps so far

    @property
    def stage(self) -> Value:
        return self._index.value * self._layout.stage_bytes

    @property
    def filled(self) -> Value:
        return self._index.value * hopper.BARRIER_BYTES + self._layout.filled

    @property
    def emptied(self) -> Value:
        return self._index.value * hopper.BARRIER_BYTES + self._layout.emptied

    def advance(self) -> None:
        wraps = self._index.value.eq(self._stages - 1)
        self._index.value = select(wraps, 0, self._index.value + 1)
        self.parity.value ^= wraps.to(S32)


class ResidentBlock:
    def __init__(self, module: Module, name: str, config: Matmul, tiling: WarpgroupTiling) -> None:
        self.args, self.maps = define_kernel(module, name, config, tiling.threads, len(MAPPED))
        self.f = self.args.f
        self.config = config
        self.tiling = tiling
        if tiling.cluster > 1:
            gpu.group_in_clusters(self.f, tiling.cluster)
        self.operands = Operands(config)
        self.layout = SharedLayout(config, tiling)
        self.m, self.n, k = map(self.f.value, self.operands.sizes(self.args))
        self.steps = self.f.value(ceil_div(k, tiling.k)).to(S32)
        self.along_k = not config.src.transposed, config.weights.transposed
        self.thread = gpu.thread_id(self.f)
        self.rank = gpu.block_id(self.f) % tiling.cluster

    def compute(self) -> None:
        f, tiling, layout = self.f, self.tiling, self.layout
        consumers = layout.consumer_warps * gpu.WARP
        for _ in f.when(self.thread.eq(consumers)):
            for tensor_map in self.maps:
                hopper.prefetch_map(tensor_map)
            for offset in range(0, tiling.stages * hopper.BARRIER_BYTES, hopper.BARRIER_BYTES):
                hopper.init_barrier(f.const(layout.filled + offset, S32), 1)
                hopper.init_barrier(f.const(layout.emptied + offset, S32), layout.consumer_warps * tiling.cluster)
            hopper.publish_barriers(f)
        if tiling.cluster > 1:
            hopper.cluster_barrier(f)
        else:
            gpu.barrier(f)
        hopper.await_earlier_kernels(f)

        warp = gpu.uniform(self.thread // gpu.WARP)
        for is_consumer in f.branch(warp < layout.consumer_warps):
            if consumers > hopper.WARPGROUP:  # three warpgroups start with 168 registers a thread
                hopper.limit_registers(f, CONSUMER_REGISTERS if is_consumer else PRODUCER_REGISTERS, grow=is_consumer)
            if is_consumer:
                self._consume(warp)
            else:
                for _ in f.when(self.thread.eq(consumers)):
                    self._produce()

    def _places(self) -> Iterator[Place]:
        """A loop over this block's tiles. In a cluster, one may lie wholly below dst."""
        f, tiling = self.f, self.tiling
        order = TileOrder(self.m, self.n, tiling.m * tiling.cluster, tiling.n)
        entries = f.value(self.operands.batch(self.args)).to(S32)
        count = (entries * order.per_entry).to(S64)
        first, clusters = gpu.block_id(f) // tiling.cluster, gpu.block_count(f) // tiling.cluster
        for number in f.loop(first.to(S64), count, clusters.to(S64)):
            place = order.place(f.value(number).to(S32))
            yield place._replace(row=place.row + self.rank.to(S64) * tiling.m)

    def _produce(self) -> None:
        f, tiling, layout = self.f, self.tiling, self.layout
        ring = Ring(f, layout, tiling.stages)
        own_boxes = tiling.n // BOX_LINES // tiling.cluster
        for place in self._places():
            for step in f.loop(f.const(0, S32), self.steps):
                k = f.value(step) * tiling.k
                hopper.await_phase(ring.emptied, ring.parity.value ^ 1)
                hopper.arrive_expecting(ring.filled, layout.stage_bytes)
                for box in range(tiling.m // BOX_LINES):
                    corner = self._corner(0, place.entry, place.row.to(S32) + box * BOX_LINES, k)
                    hopper.copy_box(ring.stage + box * BOX_BYTES, self.maps[0], corner, ring.filled)
                for own in range(own_boxes):
                    shared = self.rank * own_boxes + own
                    corner = self._corner(1, place.entry, place.column.to(S32) + shared * BOX_LINES, k)
                    offset = ring.stage + layout.src_bytes + shared * BOX_BYTES
                    hopper.copy_box(offset, self.maps[1], corner, ring.filled, tiling.cluster)
                ring.advance()
        if tiling.cluster > 1:  # a block must not end while another's consumers may still arrive at its barriers
            for _ in f.loop(tiling.stages):
                hopper.await_phase(ring.emptied, ring.parity.value ^ 1)
                ring.advance()

    def _corner(self, operand: int, entry: Value, first: Value, k: Value) -> list[Value]:
        """A box's indices in an array as it is stored, the innermost first."""
        is_batched = len(self.args.signature[MAPPED[operand]].shape) == 3
        outermost = entry.to(S32) if is_batched else self.f.const(0, S32)
        return [k, first, outermost] if self.along_k[operand] else [first, k, outermost]

    def _consume(self, warp: Value) -> None:
        f, tiling = self.f, self.tiling
        ring = Ring(f, self.layout, tiling.stages)
        dtype = F32 if DTYPES[self.config.src.dtype].is_float else S32
        for place in self._places():
            sums = [f.var(f.const(0, dtype)) for _ in range(tiling.n // 2)]
            in_use = f.var(ring.emptied)  # the barrier of the stage whose products are under way
            for step in f.loop(f.const(0, S32), self.steps):
                hopper.await_phase(ring.filled, ring.parity.value)
                self._multiply(sums, ring.stage, warp * gpu.WARP // hopper.WARPGROUP)
                hopper.await_products(sums, 1)
                for _ in f.when(step > 0):
                    self._release(in_use.value)
                in_use.value = ring.emptied
                ring.advance()
            hopper.await_products(sums, 0)
            self._release(in_use.value)
            self._store(sums, place._replace(row=place.row + (warp * WARP_ROWS).to(S64)), warp)

    def _multiply(self, sums: list[Var], stage: Value, warpgroup: Value) -> None:
        types = DTYPES[self.config.src.dtype], DTYPES[self.config.weights.dtype]
        src = hopper.describe_matrix(stage + warpgroup * BOX_BYTES, BOX_BYTES)
        weights = hopper.describe_matrix(stage + self.layout.src_bytes, BOX_BYTES)
        size = types[0].bytes
        # A descriptor counts 16 bytes, and an element of k is either next to the last or a line further.
        src_pitch, weights_pitch = (size if along_k else hopper.SWIZZLED_BYTES for along_k in self.along_k)
        hopper.begin_products(sums)
        for k in range(0, self.tiling.k, 32 // size):
            matrices = src + k * src_pitch // 16, weights + k * weights_pitch // 16
            hopper.multiply_async(sums, types, matrices, self.along_k)
        hopper.commit_products(self.f)

    def _release(self, barrier: Value) -> None:
        """Tell the producer of each block in the cluster that this warp has finished with a stage."""
        lane = self.thread % gpu.WARP
        for _ in self.f.when(lane < self.tiling.cluster):
            if self.tiling.cluster > 1:
                hopper.arrive_in(lane, barrier)
            else:
                hopper.arrive(barrier)

    def _store(self, sums: list[Var], place: Place, warp: Value) -> None:
        """Pass one warp's rows, which begin at `place`, through the epilogue to dst."""
        f = self.f
        lane = self.thread % gpu.WARP
        start = warp * self.layout.sums_bytes + self.layout.sums
        shared = SharedSums(WARP_ROWS, STORED_COLUMNS, self.config.dst.transposed, start=start)
        rows = minimum(self.m - place.row, WARP_ROWS).to(S32)
        columns = minimum(self.n - place.column, self.tiling.n).to(S32)
        fetcher = self.operands.fetcher(self.args, place.entry, place.column).at(place.row)
        count = STORED_COLUMNS // 2
        places = [(lane // 4 + i // 2 % 2 * 8, lane % 4 * 2 + (i // 4 * 8 + i % 2)) for i in range(count)]
        for column in f.loop(f.const(0, S32), select(rows > 0, columns, 0), STORED_COLUMNS):
            column = f.value(column)
            for first in f.switch(column // 2, range(0, len(sums), count)):
                shared.write(0, places, [total.value for total in sums[first : first + count]])
            gpu.warp_barrier(f)
            width = minimum(columns - column, STORED_COLUMNS)
            finish(shared, sums[0].value.dtype, fetcher.at(0, column.to(S64)), rows, width, gpu.WARP)
            gpu.warp_barrier(f)
