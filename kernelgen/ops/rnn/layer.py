"""The loops of a recurrent layer: h[t] = cell(src[t] @ weights_ihᵀ + bias_ih, h[t − 1] @ weights_hhᵀ + bias_hh).

A phase is one step, and a task one block of hidden units: it multiplies the last h by the block's weights and, while
the result is in L1, applies the cell. The first step of each *chunk* of steps also multiplies the whole chunk's src,
which makes that a product of many rows even for one sequence. A last phase copies h to `h_n`, which may be `h0`.

A large batch goes through all the steps a *slab* of sequences at a time, which bounds the scratch.
"""

from collections.abc import Sequence
from typing import NamedTuple

from kernelgen.config import Rnn
from kernelgen.hardware.dtypes import F32
from kernelgen.hardware.targets import Target
from kernelgen.lang import CACHE_LINE, Int, Value, View, ceil_div, equal, fma, maximum, minimum, round_up, select
from kernelgen.maths import functions
from kernelgen.maths.singles import logistic, tanh
from kernelgen.ops.program import Arguments, CallPlan, CpuOp
from kernelgen.ops.rnn.gates import Gates
from kernelgen.schedules.rnn import RnnSchedule, block_columns

SLAB_ROWS = 384  # more than a chunk has, so that a chunk of several steps has the whole batch
CELL_INSTRUCTIONS = {"vanilla": 25, "lstm": 110, "gru": 70}  # about, for one vector


def _cell(config: Rnn, from_src: Sequence[Value], from_state: Sequence[Value], memory: Value) -> tuple[Value, Value]:
    """Returns the new h and the new memory, which is c in an LSTM and h in the others.

    Gates come in PyTorch's order, each in two parts with their biases.
    """
    gates = [x + h for x, h in zip(from_src, from_state, strict=True)]
    if activation := config.activation:
        h = functions.compute(activation.op, [gates[0]], activation.alpha or 0, activation.beta or 0)
        return h, h
    if config.cell == "lstm":
        admit, forget, candidate, emit = gates
        memory = fma(logistic(forget), memory, logistic(admit) * tanh(candidate))
        return logistic(emit) * tanh(memory), memory
    reset, update = logistic(gates[0]), logistic(gates[1])
    candidate = tanh(fma(reset, from_state[2], from_src[2]))
    h = fma(1.0 - update, candidate, update * memory)
    return h, h


class TimeStep(NamedTuple):
    number: Int
    top: Int  # the slab's first sequence
    rows: Int


class Layer(CpuOp[Rnn, RnnSchedule]):
    def __init__(self, config: Rnn, target: Target, schedule: RnnSchedule) -> None:
        super().__init__(config, target, schedule)
        steps, batch = config.steps, config.batch
        self.one_slab = (config.bounds("batch")[1] if batch is None else batch) <= SLAB_ROWS
        self.slab_rows = None if batch is None else {min(batch, SLAB_ROWS), batch % SLAB_ROWS}
        all_rows = None if steps is None or batch is None or steps * batch > schedule.chunk_rows else steps * batch
        self.input = Gates.of(config, target, schedule, "ih", all_rows)
        self.recurrent = Gates.of(config, target, schedule, "hh", batch if self.one_slab else None, self.input.end)
        self.columns = block_columns(config, target, schedule)
        self.blocks = ceil_div(self.input.n, self.columns)
        self.packed_format = self.input.product.format.name
        self.multiplies = (
            self.input.product.factors.arithmetic.rounded_type or self.recurrent.product.factors.arithmetic.rounded_type
        )
        self.packed_bytes = self.recurrent.end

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

    def _stepping_phases(self, args: Arguments) -> Int:
        steps, batch, _ = self._sizes(args)
        return steps if self.one_slab else steps * ceil_div(batch, SLAB_ROWS)

    def _step_of(self, args: Arguments, phase: Value) -> TimeStep:
        steps, batch, _ = self._sizes(args)
        if self.one_slab:
            return TimeStep(phase, 0, batch)
        top = phase // maximum(steps, 1) * SLAB_ROWS
        return TimeStep(phase % maximum(steps, 1), top, minimum(batch - top, SLAB_ROWS))

    def _from_src(self, args: Arguments, shared: Value) -> View:
        """The product of a chunk's src, by block, row and column."""
        return View(shared, F32, (self._chunk_rows(args) * self.columns, self.columns, 1))

    def _chunk_rows(self, args: Arguments) -> Int:
        steps, batch, chunk = self._sizes(args)
        return minimum(chunk, steps) * minimum(batch, SLAB_ROWS)

    def _cycles(self, steps: Int, rows: Int) -> tuple[Int, Int]:
        """The cycles of the product with so many steps of src, and those of one step."""
        config = self.config
        n = self.input.n
        cell = rows * (n // self.target.lanes // config.gates * CELL_INSTRUCTIONS[config.cell] // 2)
        recurrence = self.recurrent.product.cycles(rows, n, config.hidden)
        return self.input.product.cycles(steps * rows, n, config.input), recurrence + cell

    def plan(self, args: Arguments) -> CallPlan:
        steps, batch, _ = self._sizes(args)
        projection, step = self._cycles(steps, batch)
        row_bytes = self.columns * F32.bytes
        shared = self.blocks * self._chunk_rows(args) * row_bytes
        staged = maximum(
            self.input.staged_bytes(self._chunk_rows(args)), self.recurrent.staged_bytes(minimum(batch, SLAB_ROWS))
        )
        return CallPlan(
            projection + steps * step, self._stepping_phases(args) + 1, shared, self._staged_at(args) + staged
        )

    def _staged_at(self, args: Arguments) -> Int:
        """A thread's scratch holds a block of the state's product, and from here on any rounded rows."""
        return round_up(minimum(self._sizes(args)[1], SLAB_ROWS) * self.columns * F32.bytes, CACHE_LINE)

    def work(self, args: Arguments, phase: Value) -> Int:
        steps, _, chunk = self._sizes(args)
        step = self._step_of(args, phase)
        projection, recurrence = self._cycles(minimum(steps - step.number, chunk), step.rows)
        opens_chunk = equal(step.number % chunk, 0)
        return select(phase < self._stepping_phases(args), recurrence + select(opens_chunk, projection, 0), 0)

    def tasks(self, args: Arguments, phase: Value) -> Int:
        return select(phase < self._stepping_phases(args), self.blocks, 1)

    def run(self, args: Arguments, phase: Value, begin: Value, end: Value, shared: Value, local: Value) -> None:
        for stepping in args.f.branch(phase < self._stepping_phases(args)):
            if stepping:
                self._step(args, self._step_of(args, phase), begin, end, shared, local)
            else:
                self._keep_state(args)

    def _time(self, args: Arguments, step: Int) -> Int:
        return self._sizes(args)[0] - 1 - step if self.config.reverse else step

    def _last_h(self, args: Arguments, step: Int) -> View:
        """The state before that step."""
        written = args.view("dst")[self._time(args, step - 1)]
        return View(select(equal(step, 0), args.pointer("h0"), written.pointer), F32, written.strides)

    def _step(self, args: Arguments, step: TimeStep, begin: Value, end: Value, shared: Value, local: Value) -> None:
        f = args.f
        steps, _, chunk = self._sizes(args)
        number, top, rows = step
        first = number - number % chunk
        length = minimum(steps - first, chunk)
        earliest = minimum(self._time(args, first), self._time(args, first + length - 1))
        from_state = View(local, F32, (self.columns, 1))
        staged = local + self._staged_at(args)
        for _ in f.when(equal(number, first)):
            src = args.view("src").at(earliest, top)[0]
            src = self.input.staged(args.packed, src, length * rows, staged)
            args.call(self._project, begin, end, src, length * rows, shared)
        last_h = self.recurrent.staged(args.packed, self._last_h(args, number).at(top), rows, staged)
        for task in f.loop(begin, end):
            # Every other step runs backwards, and so starts with the weights that are still in the cache.
            block = select(equal(number % 2, 0), task, begin + end - 1 - task)
            self.recurrent.multiply(
                args.packed, block * self.columns, self.columns, last_h, rows, self.slab_rows, from_state
            )
            gates = self._from_src(args, shared)[block].at((self._time(args, number) - earliest) * rows)
            # Inline, the cell's constants would stay in registers that the tile needs.
            args.call(self._activate, *step, block, gates, from_state)

    def _project(self, args: Arguments, begin: Value, end: Value, src: View, rows: Value, shared: Value) -> None:
        """Multiplies a chunk's src by these blocks of weights."""
        steps, _, chunk = self._sizes(args)
        counts = None
        if isinstance(steps, int) and isinstance(chunk, int) and self.slab_rows:
            counts = {length * slab for length in (chunk, steps % chunk) for slab in self.slab_rows}
        for block in args.f.loop(begin, end):
            out = self._from_src(args, shared)[block]
            self.input.multiply(args.packed, block * self.columns, self.columns, src, rows, counts, out)

    def _activate(
        self, args: Arguments, step: Value, top: Int, rows: Int, block: Int, from_src: View, from_state: View
    ) -> None:
        """Applies the cell to a block of hidden units."""
        f = args.f
        config = self.config
        lanes = self.target.lanes
        units = self.columns // config.gates
        h = args.view("dst")[self._time(args, step)]
        if config.cell == "lstm":
            c = args.view("c_n")
            memory = View(select(step.eq(0), args.pointer("c0"), c.pointer), F32, c.strides)
        else:
            c = None
            memory = self._last_h(args, step)
        rest = config.hidden % lanes
        for unit in f.loop(block * units, minimum((block + 1) * units, config.hidden), lanes):
            for whole in f.branch(not rest or (config.hidden > lanes and unit + lanes <= config.hidden)):
                count = lanes if whole else rest
                columns = [(unit - block * units) * config.gates + gate * lanes for gate in range(config.gates)]
                for i in f.loop(rows):
                    parts = [[part.at(i, column).load(lanes) for column in columns] for part in (from_src, from_state)]
                    new_h, new_c = _cell(config, parts[0], parts[1], memory.at(top + i, unit).load(lanes, count))
                    h.at(top + i, unit).store(new_h, count)
                    if c:
                        c.at(top + i, unit).store(new_c, count)

    def _keep_state(self, args: Arguments) -> None:
        steps, batch, _ = self._sizes(args)
        self._copy(self._last_h(args, steps), args.view("h_n"), batch * self.config.hidden)
        for _ in args.f.when(self.config.cell == "lstm" and equal(steps, 0)):
            self._copy(args.view("c0"), args.view("c_n"), batch * self.config.hidden)

    def _copy(self, source: View, target: View, size: Int) -> None:
        lanes = self.target.lanes
        for start, count in source.pointer.f.pieces(0, size, lanes):
            target.at(0, start).store(source.at(0, start).load(lanes, count), count)
