"""Row padding: which cache sets the rows of a tile touch, and the pitch that a machine wants.

A cache picks a line's set from the low bits of its address. Rows whose pitch is a multiple of the sets' span
therefore all start in one set, and a kernel that walks down them has only that set's ways to keep them in.
"""

from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Literal, NamedTuple, TypeAlias

from tilewright.dtypes import DType
from tilewright.hardware.machine import AmdGpu, Cache, Cpu, Gpu, Machine
from tilewright.layout import Layout, size
from tilewright.ops.tensor import MAX_ALIGNMENT, ceil_div, round_up

CPU_TILE_ROWS = 8  # about as many as a microkernel reads side by side
GPU_TILE_ROWS = 64
_LARGEST_SWIZZLE_STRIDE = 8192

# From IREE's study: the change in the time of a 4864×4096×4096 f16 product, by the bytes added to each row's pitch.
MEASURED_CHANGE = {64: 0.242, 128: -0.063, 256: -0.056}
_LARGEST_SKINNY_MEASURED = 8 << 20  # no operand of its skinny products is larger

Rule: TypeAlias = Literal["crowded", "straddling", "unaligned", "spread", "short", "skinny", "aligned", "no_pitch"]
Finding: TypeAlias = tuple[int, Rule, str]  # a pitch in bytes, and why


@dataclass(frozen=True)
class SetUse:
    """How many distinct lines of a tile fall into each set of a cache."""

    lines: tuple[int, ...]
    ways: int

    @staticmethod
    def of(tile: Layout, itemsize: int, cache: Cache) -> "SetUse":
        counts = [0] * cache.sets
        for line in {tile(index) * itemsize // cache.line_bytes for index in range(size(tile))}:
            counts[line % cache.sets] += 1
        return SetUse(tuple(counts), cache.ways)

    @property
    def sets_used(self) -> int:
        return sum(count > 0 for count in self.lines)

    @property
    def crowding(self) -> float:
        """The share of the busiest set's ways that the tile takes. Above 1 its lines evict each other."""
        return max(self.lines) / self.ways

    @property
    def serialisation(self) -> float:
        """How many times longer the tile takes than if spread evenly, where each set serves one line at a time."""
        return max(self.lines) / max(1, ceil_div(sum(self.lines), len(self.lines)))


@lru_cache(1024)
def row_starts(rows: int, pitch_bytes: int, cache: Cache) -> SetUse:
    """The sets under one column of a tile."""
    return SetUse.of(Layout(rows, pitch_bytes), 1, cache)


def spread_pitch(row_bytes: int, cache: Cache) -> int:
    """The least pitch of an odd number of whole lines. Its rows visit every set in turn."""
    return (ceil_div(row_bytes, cache.line_bytes) | 1) * cache.line_bytes


@dataclass(frozen=True)
class Pitch:
    """`elements` from one row to the next, of which `pad_bytes` are padding."""

    elements: int
    pad_bytes: int
    rule: Rule
    reason: str


def preferred_pitch(
    machine: Machine, dtype: DType, row: int, m: int | None = None, n: int | None = None, rows: int = 0
) -> Pitch:
    """The pitch that a contraction on `machine` wants for an operand whose dense rows have `row` elements.

    `m` and `n` are the product's other extents, and `rows` counts the operand's, where they are known.
    """
    row_bytes = row * dtype.itemsize
    if isinstance(machine, Cpu):
        pitch, rule, reason = _for_cpu(machine, row_bytes, 1 in (m, n))
    elif isinstance(machine, AmdGpu):
        pitch, rule, reason = _for_amd(machine, row_bytes, rows, [extent for extent in (m, n) if extent is not None])
    elif isinstance(machine, Gpu):
        pitch, rule, reason = _for_nvidia(row_bytes)
    else:
        pitch, rule = row_bytes, "no_pitch"
        reason = f"{machine.name} copies tiles into a scratchpad, which has no sets to crowd"
    return Pitch(pitch // dtype.itemsize, pitch - row_bytes, rule, reason)


def open_pitch(machine: Machine, dtype: DType, row: int, spare: int = 0) -> Pitch:
    """One rule for rows of any length. Few lengths would crowd a CPU's cache, so it gets none."""
    if not isinstance(machine, Gpu):
        return Pitch(row, 0, "spread", "the length of its rows varies")
    pitch = round_up(row + spare, MAX_ALIGNMENT // dtype.itemsize)
    reason = f"TMA and vector loads need rows {MAX_ALIGNMENT}-byte aligned, whatever their length"
    return Pitch(pitch, (pitch - row) * dtype.itemsize, "unaligned", reason)


def _for_cpu(machine: Cpu, row_bytes: int, has_vector: bool) -> Finding:
    if has_vector:
        reason = "a matrix-vector product reads each line once, and was measured to gain nothing on a CPU"
        return row_bytes, "skinny", reason
    use = row_starts(CPU_TILE_ROWS, row_bytes, machine.l1)
    state = f"{CPU_TILE_ROWS} rows {row_bytes:,} bytes apart take {max(use.lines)} of the {use.ways} ways of one L1 set"
    if use.crowding <= 0.5 or row_bytes < machine.l1.span_bytes // 2:
        return row_bytes, "spread", f"only {state}"
    return spread_pitch(row_bytes, machine.l1), "crowded", f"{state}; an odd number of lines gives each row its own"


def _for_amd(machine: AmdGpu, row_bytes: int, rows: int, extents: list[int]) -> Finding:
    """The cut-off for skinny products is our fit to IREE's measurements, and holds only for sizes like those."""
    if (side := min(extents, default=machine.skinny_extent + 1)) > machine.skinny_extent:
        return _stride_rule(machine.l1, row_bytes)
    limit = f"{_LARGEST_SKINNY_MEASURED >> 20} MiB"
    if rows * row_bytes <= _LARGEST_SKINNY_MEASURED:
        measured = f"operands of up to {limit} gained nothing in such products on an MI210"
        return row_bytes, "skinny", f"the product is skinny, with a side of {side}, and {measured}"
    pitch, rule, reason = _stride_rule(machine.l1, row_bytes)
    caveat = f"inferred from the cache: no skinny product with an operand over {limit} was measured"
    return pitch, rule, reason if pitch == row_bytes else f"{reason} ({caveat})"


def _stride_rule(cache: Cache, row_bytes: int) -> Finding:
    """IREE's."""
    if row_bytes < cache.span_bytes:
        reason = f"rows of {row_bytes:,} bytes are shorter than the {cache.span_bytes} bytes that the sets span"
        return row_bytes, "short", reason
    pitch = round_up(row_bytes, cache.line_bytes)
    if pitch % cache.span_bytes == 0:
        reason = f"rows {pitch:,} bytes apart all start in one of the {cache.sets} L1 sets"
        return pitch + cache.line_bytes, "crowded", reason
    if pitch != row_bytes:
        return pitch, "straddling", f"rows {row_bytes:,} bytes apart straddle the {cache.line_bytes}-byte lines"
    used = row_starts(GPU_TILE_ROWS, pitch, cache).sets_used
    return pitch, "spread", f"rows {pitch:,} bytes apart already start in {used} of the {cache.sets} L1 sets"


def _for_nvidia(row_bytes: int) -> Finding:
    pitch, aligned = round_up(row_bytes, MAX_ALIGNMENT), f"{MAX_ALIGNMENT}-byte aligned"
    if pitch == row_bytes:
        return pitch, "aligned", f"rows {pitch:,} bytes apart are already {aligned}, which is all that TMA asks"
    return pitch, "unaligned", f"TMA and vector loads need rows {aligned}, and {row_bytes:,} bytes is not"


def cache_swizzle_stride(machine: Machine, pitch_bytes: int) -> int | None:
    """The stride to put in a buffer descriptor in place of padding, where the hardware has one that works."""
    works = isinstance(machine, AmdGpu) and machine.cache_swizzle and 0 < pitch_bytes <= _LARGEST_SWIZZLE_STRIDE
    return pitch_bytes if works else None


class ProductSizes(NamedTuple):
    """All that advice needs of a matmul, which may have types that no kernel here multiplies."""

    title: str
    m: int
    n: int
    k: int
    itemsizes: tuple[int, int]


class Trial(NamedTuple):
    """The lines that a tile touches, reading one line's length from each row, if rows are padded by `pad_bytes`."""

    pad_bytes: int
    use: SetUse
    straddles: bool


@dataclass(frozen=True)
class OperandPadding:
    """The advice for one operand. `before` and `after` are the sets under one column of a tile, if there are sets."""

    row_bytes: int
    rows: int
    pitch: Pitch
    before: SetUse | None
    after: SetUse | None
    swizzle_stride: int | None
    trials: tuple[Trial, ...]

    @property
    def padded_bytes(self) -> int:
        return self.row_bytes + self.pitch.pad_bytes

    @property
    def overhead(self) -> float:
        """The extra memory as a share of the dense operand. Growing K instead would add as much arithmetic."""
        return self.pitch.pad_bytes / max(self.row_bytes, 1)


def _trial(rows: int, row_bytes: int, pad_bytes: int, cache: Cache) -> Trial:
    pitch = row_bytes + pad_bytes
    ends = Layout((rows, 2), (pitch, max(0, min(row_bytes, cache.line_bytes) - 1)))
    return Trial(pad_bytes, SetUse.of(ends, 1, cache), pitch % cache.line_bytes != 0)


def pad_operands(product: ProductSizes, machine: Machine) -> dict[str, OperandPadding]:
    """For operands whose rows run along k."""
    _, m, n, k, itemsizes = product

    def advise(itemsize: int, rows: int) -> OperandPadding:
        row = k * itemsize
        pitch = preferred_pitch(machine, DType.u8, row, m, n, rows)
        pitch = replace(pitch, elements=pitch.elements // itemsize)
        if rows <= 1:
            pitch = Pitch(k, 0, "no_pitch", "a single row has no pitch")
        if not isinstance(machine, Cpu | AmdGpu):
            return OperandPadding(row, rows, pitch, None, None, None, ())
        in_tile = max(1, min(rows, CPU_TILE_ROWS if isinstance(machine, Cpu) else GPU_TILE_ROWS))
        before, after = (row_starts(in_tile, row + extra, machine.l1) for extra in (0, pitch.pad_bytes))
        trials = tuple(_trial(in_tile, row, extra, machine.l1) for extra in MEASURED_CHANGE if rows > 1)
        return OperandPadding(row, rows, pitch, before, after, cache_swizzle_stride(machine, row), trials)

    return {"a": advise(itemsizes[0], m), "b": advise(itemsizes[1], n)}
