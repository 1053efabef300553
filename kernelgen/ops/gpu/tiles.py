"""A block's part of one operand: where a step along k lies in shared memory, and how it gets there."""

from dataclasses import dataclass
from typing import TypeVar

from kernelgen.hardware.dtypes import S32, S64, DType
from kernelgen.lang import Int, Value, View, clamp, gpu, select

CHUNK = 16  # bytes that a thread copies, or gives the address of, at once
_BANK_CHUNKS = 8  # shared memory serves that many at once, if they differ in their place within 128 bytes

T = TypeVar("T", int, Value)


@dataclass(frozen=True)
class SharedTile:
    """`extent` rows of src or columns of weights, by `depth` along k. It keeps the orientation of its array.

    A line is a run of elements that is contiguous in the array. Within each line the chunks are permuted, so that
    the same chunk of eight consecutive lines can be read at once, and so can eight consecutive chunks.
    """

    dtype: DType
    extent: int
    depth: int
    along_k: bool  # lines run along k
    start: int  # in a stage of shared memory
    paired: bool = False  # see `line_at`

    @property
    def lines(self) -> int:
        return self.extent if self.along_k else self.depth

    @property
    def pitch(self) -> int:
        return (self.depth if self.along_k else self.extent) * self.dtype.bytes

    @property
    def end(self) -> int:
        return self.start + self.lines * self.pitch

    def _shift(self, line: T) -> T:
        chunks = self.pitch // CHUNK
        return line // max(_BANK_CHUNKS // chunks, 1) % min(chunks, _BANK_CHUNKS) * CHUNK

    def offset(self, line: Value, byte: Value, more_lines: int = 0, more_bytes: int = 0) -> Value:
        """The offset in a stage of a byte of a line.

        The two constants must have no bit in common with what they are added to. They then cost one XOR at most.
        """
        own = line * self.pitch + (byte ^ self._shift(line))
        return (own ^ (more_bytes ^ self._shift(more_lines))) + (self.start + more_lines * self.pitch)

    def line_at(self, place: T) -> T:
        """The array's line that is kept at this place.

        Of each four `paired` lines, the first two go to one group of eight places and the others to the next group.
        A 16-bit transposing load of both groups then gives a thread four consecutive bytes along k.
        """
        if not self.paired:
            return place
        return (place & ~14) | ((place & 6) << 1) | ((place & 8) >> 2)


@dataclass(frozen=True)
class Loader:
    """Copies an operand into its tile, with zeros beyond the array's edges."""

    tile: SharedTile
    array: View  # its axes are the extent's and k, and it starts at the block's first row or column
    extent: Value  # how many of the tile's rows or columns exist
    k: Value
    threads: int

    @property
    def _stride(self) -> Value:
        """The bytes from one line of the array to the next."""
        return self.k.f.value(self.array.strides[0 if self.tile.along_k else 1]) * self.tile.dtype.bytes

    def is_aligned(self, size: int) -> Value:
        return ((self.array.pointer.to(S64) | self._stride) % size).eq(0)

    def _window(self, k: Int) -> tuple[Value, Value, Value]:
        """The first byte of the step that starts at `k`, how many of its lines exist, and how many bytes of each."""
        depth = clamp(self.k - k, 0, self.tile.depth).to(S32)
        lines, length = (self.extent, depth) if self.tile.along_k else (depth, self.extent)
        return self.array.at(0, k).pointer, lines, length * self.tile.dtype.bytes

    def copy_aligned(self, stage: Value, k: Int) -> None:
        """Copy one step in whole chunks. The array's lines must start at multiples of a chunk."""
        tile = self.tile
        thread = gpu.thread_id(stage.f)
        origin, lines, length = self._window(k)
        chunks = tile.pitch // CHUNK
        at_once = self.threads // chunks
        place = thread // chunks
        byte = thread % chunks * CHUNK
        line = tile.line_at(place)
        valid = clamp(length - byte, 0, CHUNK)
        source = origin + (line.to(S64) * self._stride + byte.to(S64))
        for _ in stage.f.when(at_once <= tile.lines or place < tile.lines):
            for further in range(0, tile.lines, at_once):
                gpu.copy_async(
                    stage + tile.offset(place, byte, further),
                    source + self._stride * tile.line_at(further),
                    CHUNK,
                    select(lines - line > tile.line_at(further), valid, 0),
                )

    def copy_any(self, stage: Value, k: Int) -> None:
        """Copy one step word by word. Lines that do not start at whole words go by element, and synchronously."""
        f, tile = stage.f, self.tile
        origin, lines, length = self._window(k)
        for by_words in f.branch(tile.dtype.bytes == 4 or self.is_aligned(4)):
            size = 4 if by_words else tile.dtype.bytes
            for first in f.loop(gpu.thread_id(f) * size, tile.lines * tile.pitch, self.threads * size):
                place, byte = f.value(first) // tile.pitch, f.value(first) % tile.pitch
                line = tile.line_at(place)
                offset = stage + tile.offset(place, byte)
                source = origin + (line.to(S64) * self._stride + byte.to(S64))
                valid = select(line < lines, clamp(length - byte, 0, size), 0)
                if by_words:
                    gpu.copy_async(offset, source, size, valid)
                    continue
                element = f.var(f.const(0, tile.dtype))
                for _ in f.when(valid > 0):
                    element.value = View(source, tile.dtype).get()
                gpu.store_shared(offset, element.value)
