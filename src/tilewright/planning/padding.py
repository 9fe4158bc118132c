"""Row padding: which cache sets the rows of a tile touch, and the pitch that a machine wants.

A cache picks a line's set from the low bits of its address. Rows whose pitch is a multiple of the sets' span
therefore all start in one set, and a kernel that walks down them has only that set's ways to keep them in.
"""

from dataclasses import dataclass
from functools import lru_cache

from tilewright.dtypes import DType
from tilewright.hardware.machine import AmdGpu, Cache, Cpu, Gpu, Machine
from tilewright.layout import Layout, size
from tilewright.ops.matmul import Matmul
from tilewright.ops.tensor import MAX_ALIGNMENT, ceil_div, round_up

CPU_TILE_ROWS = 8  # about as many as a microkernel reads side by side
GPU_TILE_ROWS = 64
_LARGEST_SWIZZLE_STRIDE = 8192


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
    reason: str


def preferred_pitch(machine: Machine, dtype: DType, row: int, m: int | None = None, n: int | None = None) -> Pitch:
    """The pitch that a contraction on `machine` wants for an operand whose dense rows have `row` elements.

    `m` and `n` are the product's other extents, where they are known.
    """
    row_bytes = row * dtype.itemsize
    if isinstance(machine, Cpu):
        pitch, reason = _for_cpu(machine, row_bytes, 1 in (m, n))
    elif isinstance(machine, AmdGpu):
        pitch, reason = _for_amd(machine, row_bytes, [extent for extent in (m, n) if extent is not None])
    elif isinstance(machine, Gpu):
        pitch, reason = _for_nvidia(row_bytes)
    else:
        pitch, reason = row_bytes, f"{machine.name} copies tiles into a scratchpad, which has no sets to crowd"
    return Pitch(pitch // dtype.itemsize, pitch - row_bytes, reason)


def _for_cpu(machine: Cpu, row_bytes: int, has_vector: bool) -> tuple[int, str]:
    if has_vector:
        return row_bytes, "a matrix-vector product reads each line once, and was measured to gain nothing on a CPU"
    use = row_starts(CPU_TILE_ROWS, row_bytes, machine.l1)
    state = f"{CPU_TILE_ROWS} rows {row_bytes:,} bytes apart take {max(use.lines)} of the {use.ways} ways of one L1 set"
    if use.crowding <= 0.5 or row_bytes < machine.l1.span_bytes // 2:
        return row_bytes, f"only {state}"
    return spread_pitch(row_bytes, machine.l1), f"{state}; an odd number of lines gives each row its own"


def _for_amd(machine: AmdGpu, row_bytes: int, extents: list[int]) -> tuple[int, str]:
    """The stride rule is IREE's. The cut-off for skinny products is our fit to its measurements."""
    cache = machine.l1
    if min(extents, default=machine.skinny_extent + 1) <= machine.skinny_extent:
        return row_bytes, f"the product is skinny, with a side of {min(extents)}, where padding was measured not to pay"
    if row_bytes < cache.span_bytes:
        return (
            row_bytes,
            f"rows of {row_bytes:,} bytes are shorter than the {cache.span_bytes} bytes that the sets span",
        )
    pitch = round_up(row_bytes, cache.line_bytes)
    if pitch % cache.span_bytes == 0:
        return pitch + cache.line_bytes, f"rows {pitch:,} bytes apart all start in one of the {cache.sets} L1 sets"
    if pitch != row_bytes:
        return pitch, f"rows {row_bytes:,} bytes apart straddle the {cache.line_bytes}-byte lines"
    used = row_starts(GPU_TILE_ROWS, pitch, cache).sets_used
    return pitch, f"rows {pitch:,} bytes apart already start in {used} of the {cache.sets} L1 sets"


def _for_nvidia(row_bytes: int) -> tuple[int, str]:
    pitch = round_up(row_bytes, MAX_ALIGNMENT)
    if pitch == row_bytes:
        return pitch, f"rows {pitch:,} bytes apart are already {MAX_ALIGNMENT}-byte aligned, which is all that TMA asks"
    return pitch, f"TMA and vector loads need rows {MAX_ALIGNMENT}-byte aligned, and {row_bytes:,} bytes is not"


def cache_swizzle_stride(machine: Machine, pitch_bytes: int) -> int | None:
    """The stride to put in a buffer descriptor in place of padding, where the hardware has one that works."""
    works = isinstance(machine, AmdGpu) and machine.cache_swizzle and 0 < pitch_bytes <= _LARGEST_SWIZZLE_STRIDE
    return pitch_bytes if works else None


@dataclass(frozen=True)
class OperandPadding:
    """The advice for one operand. `before` and `after` are the sets under one column of a tile, if there are sets."""

    row_bytes: int
    rows: int
    pitch: Pitch
    before: SetUse | None
    after: SetUse | None
    swizzle_stride: int | None

    @property
    def padded_bytes(self) -> int:
        return self.row_bytes + self.pitch.pad_bytes

    @property
    def overhead(self) -> float:
        """The extra memory as a share of the dense operand. Growing K instead would add as much arithmetic."""
        return self.pitch.pad_bytes / max(self.row_bytes, 1)


def pad_operands(problem: Matmul, machine: Machine) -> dict[str, OperandPadding]:
    """For operands whose rows run along k."""
    _, m, n, k = problem.extents

    def sets(rows: int, pitch_bytes: int) -> SetUse | None:
        if not isinstance(machine, Cpu | AmdGpu):
            return None
        tile_rows = CPU_TILE_ROWS if isinstance(machine, Cpu) else GPU_TILE_ROWS
        return row_starts(max(1, min(rows, tile_rows)), pitch_bytes, machine.l1)

    def advise(dtype: DType, rows: int) -> OperandPadding:
        pitch, row = preferred_pitch(machine, dtype, k, m, n), k * dtype.itemsize
        if rows <= 1:
            pitch = Pitch(k, 0, "a single row has no pitch")
        uses = sets(rows, row), sets(rows, row + pitch.pad_bytes)
        return OperandPadding(row, rows, pitch, *uses, cache_swizzle_stride(machine, row))

    return {"a": advise(problem.a.dtype, m), "b": advise(problem.b.dtype, n)}
