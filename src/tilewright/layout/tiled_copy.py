"""TiledCopy: a copy instruction laid over threads and repeated over a tile."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple
from warnings import warn

from tilewright.errors import InputError
from tilewright.layout import banks
from tilewright.layout.algebra import coalesce, composition, cosize, right_inverse, size
from tilewright.layout.copy_atoms import CopyAtom, as_copy_atom
from tilewright.layout.core import (
    Layout,
    LayoutWarning,
    as_layout,
    concatenate,
    from_leaves,
    integer,
    notebook_svg,
    rank,
    read_last,
    show,
)
from tilewright.layout.mma import MAX_THREADS, LayoutLike, TiledMMA
from tilewright.layout.slices import Slice, TensorLike, as_slice, every, plain_layout, sliced
from tilewright.layout.tiling import raked_product, zipped_divide


class CopyReport(NamedTuple):
    """How a copy meets one tile in memory."""

    vector_bytes: int  # what a thread moves in one instruction
    widest_bytes: int  # the longest aligned run among a thread's values, in any order, up to 16 bytes
    instructions: int  # for each thread
    coalescing: float  # in global memory: the share of the 32-byte sectors that a warp touches which it uses
    conflict_ways: int  # in shared memory: 1 means no bank conflict


@dataclass(frozen=True, init=False)
class TiledCopy:
    """CuTe's `TiledCopy<atom, layout_TV, tiler>`, which the `make_tiled_copy` functions build.

    `layout_TV` sends (thread, value) to a column-major offset in a tile of extents `tiler`.
    """

    atom: CopyAtom
    layout_TV: Layout
    tiler: tuple[int, ...]
    _origin: tuple[TiledMMA, str] | None = field(default=None, compare=False)

    def __init__(self, atom: CopyAtom | str, layout_TV: LayoutLike, tiler: LayoutLike) -> None:
        atom, held, tile = as_copy_atom(atom), as_layout(layout_TV), as_layout(tiler)
        if rank(held) != 2 or not 0 < size(held[0]) <= MAX_THREADS or not size(held):
            raise InputError(f"{held} must have two modes, 1 to {MAX_THREADS} threads and their values")
        if cosize(held) > size(tile) or min(stride for _, stride in held.leaves) < 0:
            raise InputError(f"{held} reaches outside a tile of {show(tile.shape)}")
        for what, have, need in zip(("threads", "values"), held.modes, atom.registers.modes, strict=True):
            if size(have) % size(need):
                raise InputError(
                    f"{atom} takes {size(need)} {what} at a time, but this copy has {size(have)}; "
                    "use a narrower instruction or a larger tile"
                )
        object.__setattr__(self, "atom", atom)
        object.__setattr__(self, "layout_TV", held)
        object.__setattr__(self, "tiler", tuple(size(mode) for mode in tile.modes))

    @staticmethod
    def parse(text: str) -> TiledCopy:
        """Reads a `make_tiled_copy(...)` call or a `TiledCopy<...>` type: the last, if `text` has several."""
        if not isinstance(value := read_last(text, TiledCopy), TiledCopy):
            raise InputError(f"expected a TiledCopy, as make_tiled_copy(...) gives, not {show(value)}")
        return value

    @property
    def threads(self) -> int:
        return size(self.layout_TV[0])

    def _seen_by(self, side: Layout) -> Layout:
        """(thread, (value in the atom, atom)) to an offset in the tile, for one side of the instruction."""
        reference = self.atom.registers
        atom, rest = zipped_divide(self.layout_TV, [size(mode) for mode in reference.modes]).modes
        lanes, values = composition(atom, composition(right_inverse(reference), side)).modes
        return concatenate(coalesce(concatenate(lanes, rest[0])), concatenate(coalesce(values), coalesce(rest[1])))

    @property
    def layout_S(self) -> Layout:
        """(thread, value) to the offset in the tile that it reads."""
        return self._seen_by(self.atom.source)

    @property
    def layout_D(self) -> Layout:
        """(thread, value) to the offset in the tile that it writes."""
        return self._seen_by(self.atom.destination)

    def _repeated(self, side: Layout, tensor: Layout) -> Layout:
        """(thread, value, (repeats on each mode of `tensor`)) to an offset in `tensor`."""
        if rank(tensor) < len(self.tiler):
            raise InputError(f"{tensor} must have at least the {len(self.tiler)} modes of the copy's tile")
        tile, repeats = zipped_divide(tensor, self.tiler).modes
        return concatenate(*composition(tile, self._seen_by(side)).modes, repeats)

    def _overhangs(self, tensor: Layout) -> bool:
        return any(size(mode) % extent for mode, extent in zip(tensor.modes, self.tiler, strict=False))

    def _partition(self, side: Layout, tensor: TensorLike, thread: int) -> Slice:
        if not 0 <= integer(thread, "the thread") < self.threads:
            raise InputError(f"thread {thread} is not among this copy's, which are 0 to {self.threads - 1}")
        if self._overhangs(plain := plain_layout(tensor)):
            warn(f"{plain} holds part of a {show(self.tiler)} tile, so threads reach past it", LayoutWarning, 3)
        repeated = self._repeated(side, plain)
        return sliced(tensor, repeated, thread, None, every(repeated[2]))

    def partition_S(self, tensor: TensorLike, thread: int) -> Slice:
        """What `thread` reads: the layout ((value in the atom, atom), repeats on each mode), and its offset."""
        return self._partition(self.atom.source, tensor, thread)

    def partition_D(self, tensor: TensorLike, thread: int) -> Slice:
        """What `thread` writes, in the form that `partition_S` gives."""
        return self._partition(self.atom.destination, tensor, thread)

    def access(self, tile: TensorLike) -> Layout:
        """(thread, vector, instruction) to a column-major index into `tile`, on the side that addresses memory."""
        plain = plain_layout(tile)
        if self._overhangs(plain):
            raise InputError(f"{plain} must hold whole tiles of the copy, which are {show(self.tiler)}")
        threads, values, repeats = self._repeated(self.atom.memory, Layout([size(m) for m in plain.modes])).modes
        if bits := self.atom.operation.vectorises_to:
            held = concatenate(threads, concatenate(values, repeats))
            return banks.in_vectors(held, plain, max(1, bits // self.atom.element.bits))
        return concatenate(threads, values[0], concatenate(values[1], repeats))

    def report(self, tile: TensorLike) -> CopyReport:
        """The vector width, coalescing and bank conflicts of this copy to or from `tile`."""
        (layout, start), access, nbytes = as_slice(tile), self.access(tile), self.atom.element.bits // 8
        if start % size(access[1]):
            raise InputError(f"the tile starts at {start}, but its vectors need a multiple of {size(access[1])}")
        try:
            ways = banks.bank_conflicts(layout, nbytes, access)
        except banks.BrokenVector:
            raise banks.BrokenVector(
                f"{self.atom} needs each thread's {size(access[1])} values adjacent and aligned in {layout}; "
                "use a narrower or a transposing instruction, or lay the values along the tile's rows"
            ) from None
        held = concatenate(access[0], concatenate(access[1], access[2]))
        widest = banks.in_vectors(held, plain_layout(tile), banks.WIDEST // nbytes)
        moved = size(self.atom.registers[1]) if size(self.atom.registers[0]) > 1 else size(access[1])
        coalescing = banks.coalescing(layout.offsets() + start, nbytes, access)
        return CopyReport(moved * nbytes, size(widest[1]) * nbytes, size(access[2]), coalescing, ways)

    def __repr__(self) -> str:
        return f"TiledCopy({str(self.atom)!r}, {str(self.layout_TV)!r}, {self.tiler})"

    def _repr_svg_(self) -> str | None:
        return notebook_svg(self)


def make_tiled_copy(atom: CopyAtom | str, thread_layout: LayoutLike, value_layout: LayoutLike = 1) -> TiledCopy:
    """Each thread, at its place in `thread_layout`, copies a block of elements in the order of `value_layout`."""
    threads, values = as_layout(thread_layout), as_layout(value_layout)
    for role, layout in (("thread", threads), ("value", values)):
        if size(right_inverse(layout)) != size(layout):
            raise InputError(
                f"{role} layout {layout} must give each of 0 to {size(layout) - 1} once, as {Layout(layout.shape)} does"
            )
    owners = raked_product(threads, values)
    held = composition(right_inverse(owners), Layout((size(threads), size(values))))
    return TiledCopy(atom, held, [size(mode) for mode in owners.modes])


def operand_copy(atom: CopyAtom | str, mma: TiledMMA | str, operand: str) -> TiledCopy:
    mma = mma if isinstance(mma, TiledMMA) else TiledMMA.parse(mma)
    copy = TiledCopy(atom, mma.thread_value_layout(operand), mma.whole_tiles(operand))
    object.__setattr__(copy, "_origin", (mma, operand))
    return copy


def make_tiled_copy_A(atom: CopyAtom | str, tiled_mma: TiledMMA | str) -> TiledCopy:
    """The copy whose registers are the fragments of A, M×K."""
    return operand_copy(atom, tiled_mma, "A")


def make_tiled_copy_B(atom: CopyAtom | str, tiled_mma: TiledMMA | str) -> TiledCopy:
    """The copy whose registers are the fragments of B, N×K."""
    return operand_copy(atom, tiled_mma, "B")


def make_tiled_copy_C(atom: CopyAtom | str, tiled_mma: TiledMMA | str) -> TiledCopy:
    """The copy whose registers are the accumulators, M×N."""
    return operand_copy(atom, tiled_mma, "C")


def row_copy(atom: CopyAtom, extents: Sequence[int], row_axis: int, threads: int) -> TiledCopy:
    """Successive threads take successive vectors along the rows of a tile, which run along `row_axis`."""
    run = size(atom.registers[1])
    pieces = min(extents[row_axis] // run, threads)
    if not pieces or extents[row_axis] % (run * pieces) or threads % pieces:
        raise InputError(f"{threads} threads cannot share rows of {extents[row_axis]} in vectors of {run}")
    places, vector = [(pieces, 1), (threads // pieces, pieces)], [run, 1]
    if row_axis:
        places.reverse()
        vector.reverse()
    return make_tiled_copy(atom, from_leaves(places), vector)
