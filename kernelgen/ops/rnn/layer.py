"""The loops of a recurrent layer.

A phase is one step, and a task one block of hidden units: it multiplies the last h by the block's weights and, while
the result is in L1, applies the cell. The first step of each *chunk* of steps also multiplies the whole chunk's src,
which makes that a product of many rows even for one sequence. A last phase copies h to `h_n`, which may be `h0`.
"""

from kernelgen.config import Rnn
from kernelgen.dtypes import F32
from kernelgen.lang import Int, Value, View, ceil_div, equal, maximum, minimum, select
from kernelgen.ops.program import Arguments, Plan, Program
from kernelgen.ops.rnn import cells
from kernelgen.ops.rnn.product import Product
from kernelgen.schedules.rnn import RnnSchedule
from kernelgen.targets import Target


class Layer(Program[Rnn, RnnSchedule]):
    def __init__(self, config: Rnn, target: Target, schedule: RnnSchedule) -> None:
        super().__init__(config, target, schedule)
        self.input = Product(config, target, schedule, "ih", config.input)
        self.recurrent = Product(config, target, schedule, "hh", config.hidden, self.input.end)
        self.blocks, self.columns = self.input.blocks, self.input.columns

    def packed_size(self, args: Arguments) -> Int:
        return self.recurrent.end

    def pack(self, args: Arguments, packed: Value) -> None:
        self.input.pack(args, packed)
        self.recurrent.pack(args, packed)

    def _sizes(self, args: Arguments) -> tuple[Int, Int, Int]:
        """The steps, the batch, and the steps of a chunk."""
        steps, batch = args.size("steps", self.config.steps), args.size("batch", self.config.batch)
        if self.config.steps == 1:
            return steps, batch, 1
        most = maximum(self.schedule.chunk_rows // maximum(batch, 1), 1)
        if isinstance(steps, int) and steps:
            return steps, batch, ceil_div(steps, ceil_div(steps, most))  # as many chunks, of more even length
        return steps, batch, most

    def _from_src(self, args: Arguments, shared: Value) -> View:
        """The product of a chunk's src, by block, row and column."""
        steps, batch, chunk = self._sizes(args)
        return View(shared, F32, (minimum(chunk, steps) * batch * self.columns, self.columns, 1))

    def plan(self, args: Arguments) -> Plan:
        (steps, batch, chunk), config = self._sizes(args), self.config
        vectors, row_bytes = self.blocks * self.columns // self.target.lanes, self.columns * F32.bytes
        # With few rows, loading a vector of weights takes longer than multiplying by it.
        products = vectors * (config.input * maximum(steps * batch, 3) + config.hidden * steps * maximum(batch, 3))
        work = (products + steps * batch * (vectors // config.gates * cells.INSTRUCTIONS[config.cell])) // 2
        return Plan(work, steps + 1, self.blocks * minimum(chunk, steps) * batch * row_bytes, batch * row_bytes)

    def tasks(self, args: Arguments, phase: Value) -> Int:
        return select(phase < self._sizes(args)[0], self.blocks, 1)

    def run(self, args: Arguments, phase: Value, begin: Value, end: Value, shared: Value, local: Value) -> None:
        for stepping in args.f.branch(phase < self._sizes(args)[0]):
            if stepping:
                self._step(args, phase, begin, end, shared, local)
            else:
                self._keep_state(args)

    def _time(self, args: Arguments, step: Int) -> Int:
        return self._sizes(args)[0] - 1 - step if self.config.reverse else step

    def _last_h(self, args: Arguments, step: Int) -> View:
        """The state before that step."""
        written = args.view("dst")[self._time(args, step - 1)]
        return View(select(equal(step, 0), args.pointer("h0"), written.pointer), F32, written.strides)

    def _step(self, args: Arguments, step: Value, begin: Value, end: Value, shared: Value, local: Value) -> None:
        f, (steps, batch, chunk), packed = args.f, self._sizes(args), args.packed
        first = step - step % chunk
        length = minimum(steps - first, chunk)
        earliest = minimum(self._time(args, first), self._time(args, first + length - 1))
        from_src = self._from_src(args, shared)
        from_state, last_h = View(local, F32, (self.columns, 1)), self._last_h(args, step)
        for _ in f.when(step.eq(first)):
            args.call("project", self._project, begin, end, earliest, length, shared)
        for task in f.loop(begin, end):
            # Every other step runs backwards, and so starts with the weights that are still in the cache.
            block = select((step & 1).eq(0), task, begin + end - 1 - task)
            self.recurrent.multiply(packed, block, last_h, batch, None, from_state)
            gates = from_src[block].at((self._time(args, step) - earliest) * batch)
            # Inline, the cell's constants would stay in registers that the tile needs.
            args.call("activate", self._activate, step, block, gates.pointer, local)

    def _project(self, args: Arguments, begin: Value, end: Value, time: Value, length: Value, shared: Value) -> None:
        steps, batch, chunk = self._sizes(args)
        from_src = self._from_src(args, shared)
        height: Int = length * batch
        heights = None
        if isinstance(steps, int) and isinstance(batch, int) and isinstance(chunk, int):
            heights = {chunk * batch, steps % chunk * batch}
            height = height if steps % chunk else chunk * batch
        for block in args.f.loop(begin, end):
            self.input.multiply(args.packed, block, args.view("src")[time], height, heights, from_src[block])

    def _activate(self, args: Arguments, step: Value, block: Value, gates: Value, local: Value) -> None:
        f, lanes, config, units = args.f, self.target.lanes, self.config, self.input.units
        from_src, from_state = (View(pointer, F32, (self.columns, 1)) for pointer in (gates, local))
        h = args.view("dst")[self._time(args, step)]
        if config.cell == "lstm":
            c = args.view("c_n")
            memory = View(select(step.eq(0), args.pointer("c0"), c.pointer), F32, c.strides)
        else:
            c, memory = None, self._last_h(args, step)

        def apply(unit: Int, count: int) -> None:
            columns = [(unit - block * units) * config.gates + gate * lanes for gate in range(config.gates)]
            for row in f.loop(self._sizes(args)[1]):
                parts = [[part.at(row, column).load(lanes) for column in columns] for part in (from_src, from_state)]
                new_h, new_c = cells.cell(config, parts[0], parts[1], memory.at(row, unit).load(lanes, count))
                h.at(row, unit).store(new_h, count)
                if c:
                    c.at(row, unit).store(new_c, count)

        rest = config.hidden % lanes
        for unit in f.loop(block * units, minimum((block + 1) * units, config.hidden), lanes):
            for whole in f.branch(not rest or (config.hidden > lanes and unit + lanes <= config.hidden)):
                apply(unit, lanes if whole else rest)

    def _keep_state(self, args: Arguments) -> None:
        steps, batch, _ = self._sizes(args)
        self._copy(self._last_h(args, steps), args.view("h_n"), batch * self.config.hidden)
        for _ in args.f.when(self.config.cell == "lstm" and equal(steps, 0)):
            self._copy(args.view("c0"), args.view("c_n"), batch * self.config.hidden)

    def _copy(self, source: View, target: View, size: Int) -> None:
        lanes = self.target.lanes
        for start, count in source.pointer.f.pieces(0, size, lanes):
            target.at(0, start).store(source.at(0, start).load(lanes, count), count)
