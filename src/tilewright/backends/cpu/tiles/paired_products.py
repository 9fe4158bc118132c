"""A product of bf16 in a task, on AMX or in AVX-512's pairs. Both read two steps of depth side by side."""

from abc import ABC, abstractmethod
from functools import partial

from tilewright.backends.cpu.amx.microkernel import Rows, multiply, packed_pairs, strip_prefetcher
from tilewright.backends.cpu.amx.packing import copy_row, pack_pairs
from tilewright.backends.cpu.amx.tiles import DEPTH, SIDE, Tiles
from tilewright.backends.cpu.blocked.microkernel import UNROLL
from tilewright.backends.cpu.ir import BIT, Value
from tilewright.backends.cpu.tiles.products import Product, Slice
from tilewright.backends.cpu.tiles.vectors import Place, Vectors
from tilewright.dtypes import DType


class PairedProduct(Product, ABC):
    """Depth is filled up with zeros. Rows and columns past the edges hold anything, as in every home."""

    def __init__(self, task: Vectors, position: int, tiles: Tiles) -> None:
        super().__init__(task, position)
        self.tiles, self.padded = tiles, self.depth.blocks_of(DEPTH) * DEPTH
        self.panels = task.start_of((position, 1))

    def _factor(self, side: int, row: Value, column: Value) -> Value:
        """DEPTH elements of a row, as bf16. A cast to that type is left to the one instruction that narrows them."""
        operand = self.dot.args[side]
        node = self.task.program[operand]
        if node.op == "cast" and node.dtype is DType.bf16 and operand in self.homes.inlined:
            (operand,) = node.args
        return self.tiles.narrowed(self.task.value(operand, Place((row, column), 1, DEPTH)).splat(DEPTH))

    def _compute_b(self) -> None:
        f, last = self.f, (self.depth - 1).at_least(0)
        with f.loop(0, self.padded, 2) as k, f.loop(0, self.columns, DEPTH) as left:
            even, odd = ((row < self.depth).select(self._factor(1, row.at_most(last), left), 0) for row in (k, k + 1))
            for first in 0, SIDE:
                pairs = even.shuffle(odd, [step * DEPTH + first + lane for lane in range(SIDE) for step in (0, 1)])
                (self.panels + (left + first) * self.padded + k * SIDE).store(pairs)

    def _pack_b(self) -> None:
        if (b := self.slice(1)) is None or b.first.dtype is not DType.bf16:
            return self._compute_b()
        for is_inside in self.f.either(b.is_inside):
            if not is_inside:
                self._compute_b()
                continue
            with self.f.loop(0, self.columns, SIDE) as left:
                shape = (self.columns - left).at_most(SIDE), self.depth
                pack_pairs(b.first + left * b.across, (b.across, b.down), shape, self.panels + left * self.padded)
        return None

    def _compute_strip(self, top: Value, height: Value, strip: Rows) -> None:
        with self.f.loop(0, height) as row, self.f.loop(0, self.depth, DEPTH) as k:
            values = self._factor(0, top + row, k)
            strip.at(row, k).store(self.f.first_lanes(DEPTH, self.depth - k).select(values, 0))

    def _strip(self, a: Slice | None, top: Value, height: Value) -> Rows:
        """It is read where it lies only if it is whole, as a tile's load takes no mask."""
        f, key = self.f, (self.position, 0)
        copy = Rows(self.task.start_of(key), self.homes.tiles[key].shape[1])
        if a is None:
            self._compute_strip(top, height, copy)
            return copy
        first, is_ragged = a.first + top * a.down, (height < self.mr) | (self.depth % DEPTH > 0)
        for is_inside in f.either(a.is_inside):
            if not is_inside:
                self._compute_strip(top, height, copy)
                continue
            with f.when(is_ragged), f.loop(0, height) as row:
                copy_row(first + row * a.down, 1, self.depth, copy.at(row, 0))
        in_place = a.is_inside & is_ragged.compare("==", 0)
        return Rows(copy.start.unless(in_place, first), in_place.select(f.constant(a.down), copy.pitch))

    @abstractmethod
    def _multiply(self, top: Value, strip: Rows, a: Slice | None) -> None:
        """One strip, by all of b."""

    def emit(self) -> None:
        a = self.slice(0)
        if a is not None and (a.first.dtype is not DType.bf16 or a.across != 1):
            a = None
        self._pack_b()
        with self.f.loop(0, self.rows, self.mr) as top:
            height = (self.rows - top).at_most(self.mr)
            self.place_addend(top, height)
            self._multiply(top, self._strip(a, top, height), a)


class AmxProduct(PairedProduct):
    """Its sums go straight to the result's home."""

    def _multiply(self, top: Value, strip: Rows, a: Slice | None) -> None:
        f, shape, prefetch = self.f, (self.mr, self.nr), lambda left, k: None
        home = Rows(self.task.start_of(self.result), self.homes.tiles[self.result].shape[1])
        if a is not None:
            prefetch = strip_prefetcher(Rows(self.next_strip(a, top), a.down), a.is_inside, shape, self.columns)
        with f.loop(0, self.columns, self.nr) as left:
            b = packed_pairs(self.panels + left * self.padded, self.padded)
            sums, resumes = Rows(home.at(top, left), home.pitch), f.constant(len(self.dot.args) > 2, BIT)
            multiply(self.tiles, shape, strip, b, self.padded, sums, resumes, partial(prefetch, left))


class Avx512Product(PairedProduct):
    def _multiply(self, top: Value, strip: Rows, a: Slice | None) -> None:
        f, rows, prefetch = self.f, [strip.at(i, 0) for i in range(self.mr)], self.prefetcher(a, top)
        with f.loop(0, self.columns, self.nr) as left:
            microtile, b = self.microtile(), packed_pairs(self.panels + left * self.padded, self.padded)
            with f.loop(0, self.depth, UNROLL) as first:
                prefetch(first)
                for k in (first + offset for offset in range(0, UNROLL, 2)):
                    pairs = [b(column, k).start.load(DType.bf16, DEPTH) for column in microtile.columns]
                    microtile.add_pair_products([row + k for row in rows], pairs)
            self.add_microtile(top, left, microtile)
