"""From sums, through the epilogue, to dst in any layout."""

from collections.abc import Sequence
from typing import cast

from kernelgen.config import Conv2d
from kernelgen.dtypes import F32
from kernelgen.epilogue import Epilogue, Source
from kernelgen.lang import CACHE_LINE, Bool, Int, Value, View, equal, minimum, prefetch, split, transpose
from kernelgen.ops.conv.images import PLANE_AHEAD, Image
from kernelgen.ops.program import Arguments
from kernelgen.ops.tile import Tile

DST = Source("dst", "full")
INLINE_COST = 8  # an epilogue of so few instructions is repeated for each register of a tile


class Output:
    def __init__(self, config: Conv2d, lanes: int, span: int) -> None:
        """Vectors start anew every `span` channels."""
        height, width = cast("tuple[int, ...]", config.out_hw)
        self.image = Image(config.layout, config.out_channels, height * width, lanes)
        self.epilogue = Epilogue.of(config.post_ops, bias=config.bias)
        self.lanes, self.span = lanes, span
        self._straddles = bool(self.image.block) and span != config.out_channels and span % self.image.part != 0
        light = self.epilogue.cost * (lanes // self.image.part) <= INLINE_COST
        # Otherwise sums wait in scratch for `flush`.
        self.from_registers = light and not (self.image.planar or self._straddles)

    def buffer_bytes(self, pixels: int, stride: int) -> int:
        """`flush` reads whole vectors and squares of them."""
        return 4 * stride * (pixels + self.lanes)

    def _views(self, args: Arguments, image: Int, channel: Int) -> dict[Source, View]:
        """Each by pixel and channel."""
        views = {}
        for source in (DST, *self.epilogue.sources):
            if source.broadcast == "full":
                views[source] = self.image.view(args, source.name, image, channel)
            else:
                view = args.view(source.name)
                views[source] = View(view.pointer, view.dtype, (0, int(source.broadcast == "channel"))).at(0, channel)
        return views

    def _finish(self, views: dict[Source, View], places: Sequence[tuple[Int, Bool, Value]], count: Int) -> None:
        """Vectors for those rows of the views that are live."""
        lanes, sources = places[0][2].lanes, self.epilogue.sources
        common = {source: views[source].load(lanes, count) for source in sources if source.broadcast != "full"}
        for row, live, x in places:
            for _ in x.f.when(live):
                fetched = common | {s: views[s].at(row).load(lanes, count) for s in sources if s not in common}
                views[DST].at(row).store(self.epilogue(x, fetched.__getitem__), count)

    def store(
        self, args: Arguments, image: Int, channel: Int, count: int, pixels: Sequence[tuple[Int, Bool]], tile: Tile
    ) -> None:
        """`count` channels at each pixel that is live."""
        part = self.image.part
        rows = [[piece for x in row for piece in split(x, part)] for row in tile]
        for start in range(0, count, part):
            places = [(pixel, live, row[start // part]) for (pixel, live), row in zip(pixels, rows, strict=True)]
            self._finish(self._views(args, image, channel + start), places, count - start)
        self._clear_padding(args, image, channel + count, pixels)

    def prefetch(self, args: Arguments, image: Int, channel: Int, count: int, pixels: Sequence[Int]) -> None:
        """What a later `store` will read and write."""
        for start in range(0, count, self.image.block or CACHE_LINE // 4):
            for source, view in self._views(args, image, channel + start).items():
                for pixel in pixels if source.broadcast == "full" else ():
                    prefetch(view.at(pixel).pointer, 2)

    def _clear_padding(self, args: Arguments, image: Int, end: Int, pixels: Sequence[tuple[Int, Bool]]) -> None:
        """Whoever stores the last channel also zeroes the rest of its block."""
        f, channels = args.f, self.image.channels
        spare = -channels % (self.image.block or 1)
        for _ in f.when(spare > 0 and equal(end, channels)):
            view = self.image.view(args, "dst", image, channels)
            for pixel, live in pixels:
                for _ in f.when(live):
                    view.at(pixel).store(f.const(0, F32, self.image.block), spare)

    def flush(self, args: Arguments, image: Int, channel: Int, count: Int, pixel: Int, pixels: Int, sums: View) -> None:
        """Sums of consecutive pixels, by pixel and channel. All callers share one copy, and so one stride."""

        def body(args: Arguments, *values: Value) -> None:
            write = self._write_planes if self.image.planar else self._write_pixels
            image, channel, count, pixel, pixels, pointer = values
            write(args, image, channel, count, pixel, pixels, View(pointer, F32, sums.strides))

        args.call("flush", body, image, channel, count, pixel, pixels, sums.pointer)

    def _write_pixels(
        self, args: Arguments, image: Int, channel: Int, count: Int, pixel: Int, pixels: Int, sums: View
    ) -> None:
        f, lanes = args.f, self.lanes
        if not self._straddles:
            for start, length, i in self.image.sweep(f, count, [self.span % lanes], pixels):
                self.store(args, image, channel + start, length, [(pixel + i, True)], [[sums.at(i, start).load(lanes)]])
            return
        for start, run in self.image.runs(f, channel, count, self.image.part):
            views = self._views(args, image, channel + start)
            for i in f.loop(pixels):
                self._finish(views, [(pixel + i, True, sums.at(i, start).load(self.image.part))], run)
                self._clear_padding(args, image, channel + start + run, [(pixel + i, True)])

    def _write_planes(
        self, args: Arguments, image: Int, channel: Int, count: Int, pixel: Int, pixels: Int, sums: View
    ) -> None:
        """Squares of sums are transposed first, so the epilogue runs along pixels."""
        f, lanes = args.f, self.lanes
        square = View(f.stack(4 * lanes * lanes), F32, (lanes, 1))
        for start in f.loop(0, count, lanes):
            views = self._views(args, image, channel + start)
            for first, length in f.pieces(0, pixels, lanes):
                for j, x in enumerate(transpose([sums.at(first + i, start).load(lanes) for i in range(lanes)])):
                    square.at(j).store(x)
                for row in f.loop(minimum(count - start, lanes)):
                    plane = {source: view.at(pixel + first, row).T for source, view in views.items()}
                    prefetch(plane[DST].pointer + PLANE_AHEAD, 2)
                    self._finish(plane, [(0, True, square.at(row).load(lanes))], length)
