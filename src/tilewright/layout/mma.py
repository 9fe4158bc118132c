"""TiledMMA: atoms laid over threads, repeated over a tile, and permuted.

Along each axis, position `i` of atom `a` on repeat `r` starts at `x = i + S·(a + W·r)`, for atoms of extent S laid W
abreast. The permutation P *scatters*: whoever held `x` holds `P(x)` instead.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, TypeAlias
from warnings import warn

from tilewright.errors import InputError
from tilewright.layout.algebra import coalesce, composition, right_inverse, size
from tilewright.layout.atoms import Atom, find_atom
from tilewright.layout.core import (
    Layout,
    LayoutWarning,
    as_layout,
    ceil_div,
    concatenate,
    from_leaves,
    integer,
    notebook_svg,
    offset_of,
    padded,
    read,
    read_last,
    round_up,
    show,
)
from tilewright.layout.tiling import logical_product

AXES = "MNK"
OPERAND_AXES = {"A": (0, 2), "B": (1, 2), "C": (0, 1)}
MAX_THREADS = 4096
MAX_VALUES = 1 << 20

LayoutLike: TypeAlias = Layout | str | int | Sequence[Any]
Permutation: TypeAlias = Layout | str | int | Sequence[Layout | str | int | None] | None


def _three_modes(value: LayoutLike | None, role: str) -> Layout:
    layout = padded(as_layout(1 if value is None else value), 3)
    if len(layout.modes) > 3 or not 0 < size(layout) <= MAX_THREADS:
        raise InputError(
            f"{role} {layout} must have modes M, N and K, and a size of 1 to {MAX_THREADS}, as (2,2,1) has"
        )
    return layout


def _entries(permutation: Permutation) -> tuple[Layout | None, ...]:
    """One bijection or None for each axis. A bare layout applies to M alone, as in C++."""
    given = read(permutation)
    given = list(given) if isinstance(given, tuple | list) else [given]
    if len(given) > 3:
        raise InputError(f"permutation {show(given)} has {len(given)} entries; give one each for M, N and K")
    entries: list[Layout | None] = [None] * 3
    for axis, entry in enumerate(map(read, given)):
        if entry is not None:
            entries[axis] = layout = Layout(entry, 1) if isinstance(entry, int) else as_layout(entry)
            if (reached := size(right_inverse(layout))) != size(layout):
                raise InputError(
                    f"{layout} on {AXES[axis]} is not a permutation: it must give each of 0 to {size(layout) - 1} "
                    f"once, but no mode has stride {reached}"
                )
    return tuple(entries)


def _inverted(entries: Sequence[Layout | None]) -> tuple[Layout | None, ...]:
    return tuple(None if entry is None else right_inverse(entry) for entry in entries)


@dataclass(frozen=True, init=False)
class TiledMMA:
    """CuTe's `make_tiled_mma(atom, atom_layout, permutation)`.

    `atom` is a CuTe name. `atom_layout` counts atoms along (M, N, K), and its strides say which threads get which.
    `permutation` has a layout, a tile extent or None for each of M, N and K.
    """

    atom: Atom
    atom_layout: Layout
    permutation: tuple[Layout | None, ...]

    def __init__(self, atom: Atom | str, atom_layout: LayoutLike | None = None, permutation: Permutation = None):
        atom = find_atom(atom) if isinstance(atom, str) and atom.isidentifier() else read(atom)
        if not isinstance(atom, Atom):
            raise InputError(f"the atom must be a name such as SM80_16x8x16_F32F16F16F32_TN, not {show(atom)}")
        object.__setattr__(self, "atom", atom)
        object.__setattr__(self, "atom_layout", _three_modes(atom_layout, "atom layout"))
        object.__setattr__(self, "permutation", _entries(permutation))
        if self.threads > MAX_THREADS:
            raise InputError(f"atom layout {self.atom_layout} makes {self.threads} threads; the limit is {MAX_THREADS}")
        if len(self.thread_slots) < self.threads or min(self.thread_slots) < 0:
            raise InputError(
                f"atom layout {self.atom_layout} must give each atom threads of its own, "
                f"as {Layout(self.atom_layout.shape)} does"
            )
        for doubt in self.doubts:
            warn(doubt, LayoutWarning, stacklevel=2)

    @staticmethod
    def parse(text: str) -> TiledMMA:
        """Reads the last `make_tiled_mma(...)` call or `TiledMMA<...>` type in `text`, or an atom's name."""
        value = read_last(text, TiledMMA)
        return value if isinstance(value, TiledMMA) else TiledMMA(value)

    @staticmethod
    def from_gather(atom: Atom | str, atom_layout: LayoutLike | None, gather: Permutation) -> TiledMMA:
        """From permutations that say, for each new position, which old one it takes."""
        return TiledMMA(atom, atom_layout, _inverted(_entries(gather)))

    @staticmethod
    def from_val_layout(atom: Atom | str, atom_layout: LayoutLike | None, val_layout: LayoutLike) -> TiledMMA:
        """From the `ValLayoutMNK` of CUTLASS before 3.4, which counted repeats of the tiled atoms."""
        plain, repeats = TiledMMA(atom, atom_layout), _three_modes(val_layout, "value layout").modes
        return TiledMMA(atom, atom_layout, [e * size(r) for e, r in zip(plain.footprint, repeats, strict=True)])

    @property
    def gather(self) -> tuple[Layout | None, ...]:
        """The inverse of each permutation: from a new position to the old one."""
        return _inverted(self.permutation)

    @property
    def footprint(self) -> tuple[int, ...]:
        """The extents that the atoms cover with no repeat."""
        return tuple(extent * size(mode) for extent, mode in zip(self.atom.shape, self.atom_layout.modes, strict=True))

    @property
    def tile_size(self) -> tuple[int, ...]:
        return tuple(e if p is None else size(p) for e, p in zip(self.footprint, self.permutation, strict=True))

    @property
    def threads(self) -> int:
        return size(self.atom.lanes) * size(self.atom_layout)

    @cached_property
    def thread_layout(self) -> Layout:
        """(lane, atom on M, atom on N, atom on K) to a thread index: CuTe's `ThrLayoutVMNK`."""
        lanes, atoms = logical_product(self.atom.lanes, self.atom_layout).modes
        return concatenate(lanes, *atoms.modes)

    @cached_property
    def thread_slots(self) -> dict[int, int]:
        """Each thread's index in `thread_layout`. Fewer than four SM70 atoms leave gaps among the threads."""
        leaves = self.thread_layout.leaves
        return dict(sorted((offset_of(leaves, slot), slot) for slot in range(self.threads)))

    @property
    def doubts(self) -> list[str]:
        """What C++ accepts about the permutation in silence, though it is probably a mistake."""
        found = []
        for axis, entry, extent in zip(AXES, self.permutation, self.footprint, strict=True):
            if entry is None:
                continue
            subject = f"the permutation {entry} on {axis}"
            if size(entry) % extent:
                relation = "smaller than" if size(entry) < extent else "not a multiple of"
                found.append(f"{subject} has size {size(entry)}, {relation} the {extent} that the tiled atoms cover")
            if len(entry.leaves) > 1 and len(coalesce(entry).leaves) == 1:
                found.append(f"{subject} is an identity: it sets the tile size to {size(entry)} and moves nothing")
                if axis == "M" and len(entry.modes) == 3 and self.permutation[1:] == (None, None):
                    found[-1] += "; a bare Layout applies to M alone, so convert a pre-3.4 ValLayoutMNK first"
        return found

    def whole_tiles(self, operand: str, shape: Sequence[int] | None = None) -> tuple[int, int]:
        """The operand's `shape`, or else one tile, rounded up to what the threads cover."""
        if operand not in OPERAND_AXES:
            raise InputError(f"the operand must be 'A', 'B' or 'C', not {operand!r}")
        axes = OPERAND_AXES[operand]
        wanted = [self.tile_size[axis] for axis in axes] if shape is None else shape
        if not isinstance(wanted, Sequence) or len(wanted) != 2 or min(integer(e, "an extent") for e in wanted) < 1:
            names = " and ".join(AXES[axis] for axis in axes)
            raise InputError(f"the shape of {operand} must be two positive extents, {names}, not {show(shape)}")
        covered = []
        for axis, extent in zip(axes, wanted, strict=True):
            for multiple in (self.tile_size[axis], self.footprint[axis]):
                extent = round_up(extent, multiple)
            covered.append(int(extent))
        return covered[0], covered[1]

    def unpermuted(self, operand: str, rows: int, columns: int) -> Layout:
        """(index in `thread_layout`, value) to a column-major offset in a tile of whole footprints."""
        axes = OPERAND_AXES[operand]
        atom = Layout([self.atom.shape[axis] for axis in axes], (1, rows))
        lanes, values = composition(atom, getattr(self.atom, operand.lower())).modes
        steps, repeats = [0, 0, 0], []
        for axis, extent, unit in zip(axes, (rows, columns), (1, rows), strict=True):
            steps[axis] = self.atom.shape[axis] * unit
            repeats.append(Layout(extent // self.footprint[axis], self.footprint[axis] * unit))
        atoms = Layout([size(mode) for mode in self.atom_layout.modes], steps)
        return concatenate(concatenate(lanes, *atoms.modes), concatenate(values, *repeats))

    def _scatter(self, axis: int, extent: int, unit: int = 1) -> Layout:
        """The permutation of `axis`, repeated to cover `extent`, with its offsets multiplied by `unit`."""
        tile = self.tile_size[axis]
        entry = self.permutation[axis] or Layout(tile, 1)
        return from_leaves([(e, stride * unit) for e, stride in [*entry.leaves, (ceil_div(extent, tile), tile)]])

    def thread_value_layout(self, operand: str, shape: Sequence[int] | None = None) -> Layout:
        """(thread, value) to a column-major offset in A (M×K), B (N×K) or C (M×N) of `shape`, one tile by default.

        The value mode is (value in the atom, repeat on the first axis, repeat on the second), the order of
        `partition_A/B/C`. Compose `Layout(shape, (1, 0))` with the result for rows, and `Layout(shape, (0, 1))` for
        columns; compose a tile's own layout with it for addresses.
        """
        rows, columns = covered = self.whole_tiles(operand, shape)
        first, second = OPERAND_AXES[operand]
        if (shape is not None and tuple(shape) != covered) or rows % self.tile_size[first]:
            raise InputError(f"shape {show(shape)} of {operand} must hold whole tiles, as {show(covered)} may")
        if max(self.thread_slots) >= self.threads:
            raise InputError(f"the threads {self.thread_layout} have gaps, so use partition_{operand} on each")
        threads, values = self.unpermuted(operand, rows, columns).modes
        threads = coalesce(composition(threads, right_inverse(self.thread_layout)))
        scatter = concatenate(self._scatter(first, rows), self._scatter(second, columns, rows))
        return composition(scatter, concatenate(threads, values))

    @property
    def layout_A(self) -> Layout:
        return self.thread_value_layout("A")

    @property
    def layout_B(self) -> Layout:
        return self.thread_value_layout("B")

    @property
    def layout_C(self) -> Layout:
        return self.thread_value_layout("C")

    def partition(self, operand: str, shape: Sequence[int], thread: int) -> list[tuple[int, int]]:
        """The coordinates that `thread` holds, in value order. As in C++, they overhang a `shape` of part tiles."""
        if shape is None:
            raise InputError(f"give the shape of {operand}, such as {show(self.whole_tiles(operand))} for one tile")
        rows, columns = covered = self.whole_tiles(operand, shape)
        if (slot := self.thread_slots.get(integer(thread, "the thread"))) is None:
            raise InputError(f"thread {thread} is not among this TiledMMA's, which are {coalesce(self.thread_layout)}")
        threads, values = self.unpermuted(operand, rows, columns).modes
        if size(values) > MAX_VALUES:
            raise InputError(f"shape {show(shape)} gives a thread {size(values)} values; the limit is {MAX_VALUES}")
        if tuple(shape) != covered:
            message = f"shape {show(shape)} of {operand} holds part of a tile, so threads reach up to {show(covered)}"
            warn(message, LayoutWarning, stacklevel=3)
        down, across = (self._scatter(a, e).leaves for a, e in zip(OPERAND_AXES[operand], covered, strict=True))
        start = threads(slot)
        held = (divmod(start + offset, rows) for offset in values.offsets().tolist())
        return [(offset_of(down, row), offset_of(across, column)) for column, row in held]

    def partition_A(self, shape: Sequence[int], thread: int) -> list[tuple[int, int]]:
        """The (m, k) that `thread` holds of an M×K tensor, in value order."""
        return self.partition("A", shape, thread)

    def partition_B(self, shape: Sequence[int], thread: int) -> list[tuple[int, int]]:
        """The (n, k) that `thread` holds of an N×K tensor, in value order."""
        return self.partition("B", shape, thread)

    def partition_C(self, shape: Sequence[int], thread: int) -> list[tuple[int, int]]:
        """The (m, n) that `thread` holds of an M×N tensor, in value order."""
        return self.partition("C", shape, thread)

    def __repr__(self) -> str:
        return f"TiledMMA({self.atom.name!r}, {str(self.atom_layout)!r}, {show(self.permutation)!r})"

    def _repr_svg_(self) -> str | None:
        return notebook_svg(self)


def contiguous_permutation(tiled_mma: TiledMMA, mode: str, extent: int) -> Layout:
    """The scatter permutation of `extent` positions that makes each thread's accumulators adjacent along `mode`.

    It replaces any permutation that `tiled_mma` has on `mode`, "M" or "N". A thread gets one aligned run, in value
    order. For `mma.sync` atoms laid W abreast and repeated R times on N, the run is 2R long and the answer is
    `(2,4W,R):(1,2R,2)`. The matching rows of B, or of A for "M", move with it.
    """
    if not isinstance(tiled_mma, TiledMMA):
        raise InputError(f"expected a TiledMMA, not {show(tiled_mma)}")
    if mode not in ("M", "N"):
        raise InputError(f"the mode must be 'M' or 'N', the axes of the accumulator, not {show(mode)}")
    axis = AXES.index(mode)
    shape = list(tiled_mma.footprint[:2])
    if integer(extent, "the extent") < 1 or extent % shape[axis]:
        raise InputError(
            f"{mode} = {extent} must be a multiple of the {shape[axis]} that the tiled atoms cover, "
            f"such as {2 * shape[axis]}"
        )
    shape[axis] = extent
    threads, values = composition(Layout(shape, (1 - axis, axis)), tiled_mma.unpermuted("C", *shape)).modes
    # Each leaf is one digit of the old position. The values' digits become the lowest of the new one.
    digits, step = [], 1
    for count, old_step in values.leaves + sorted(threads.leaves, key=lambda leaf: leaf[1]):
        if old_step:
            digits.append((old_step, count, step))
            step *= count
    return coalesce(from_leaves([(count, new_step) for _, count, new_step in sorted(digits)]))
