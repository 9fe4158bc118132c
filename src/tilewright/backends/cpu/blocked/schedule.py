"""How a product is blocked for registers, caches and threads."""

from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from math import prod
from typing import TypeVar

from tilewright.backends.cpu.arguments import Form
from tilewright.backends.cpu.blocked import cost
from tilewright.backends.cpu.blocked.loops import Task, TaskSizes, source
from tilewright.backends.cpu.blocked.matmul import MatmulTask
from tilewright.backends.cpu.blocked.microkernel import UNROLL, Code
from tilewright.backends.cpu.choices import DotChoices, GemmChoices, MatmulChoices
from tilewright.backends.cpu.launch import LINE_BYTES, Job, JobOperand
from tilewright.backends.cpu.pool import SCRATCH_BYTES
from tilewright.backends.cpu.schedule import CpuSchedule, P, factor_dtype
from tilewright.dtypes import DType
from tilewright.layout import Layout
from tilewright.ops.matmul import Matmul
from tilewright.ops.tensor import ceil_div, round_up
from tilewright.planning.assignment import Assignment, in_runs
from tilewright.planning.padding import row_starts, spread_pitch
from tilewright.planning.schedule import require
from tilewright.sizes import example
from tilewright.tile.parts import Group, Tile

_PASSES_TO_INTERLEAVE, _FEW_PANELS = 8, 16
Blocks = TypeVar("Blocks", bound=GemmChoices, covariant=True)
Swappable = TypeVar("Swappable", bound=MatmulChoices | DotChoices, covariant=True)


@dataclass(frozen=True)
class BlockedSchedule(CpuSchedule[P, Blocks]):
    def __post_init__(self) -> None:
        super().__post_init__()
        c = self.choices
        self.check_microtile()
        require(c.nc % c.nr == 0, f"nc={c.nc} must be a multiple of nr={c.nr}")
        scratch = self.sizes.sums_offset * self.dtype.itemsize
        scratch += prod(self.waiting_microtiles) * c.mr * c.nr * self.dtype.itemsize
        require(scratch <= SCRATCH_BYTES, f"the blocks take {scratch:,} bytes a thread, of {SCRATCH_BYTES:,}")

    def check_microtile(self) -> None:
        c, lanes, panel = self.choices, self.lanes, self.operands[1].tensor.panel
        require(c.nr in range(lanes, 9 * lanes, lanes), f"nr={c.nr} must be from 1 to 8 vectors of {lanes}")
        fits_panels = panel % c.nr == 0 or self.spans_panels
        require(fits_panels, f"nr={c.nr} must divide the {panel} columns of the prepacked panels")
        self.require_registers((c.mr + 1) * (c.nr // lanes) + 1)

    @property
    @abstractmethod
    def operands(self) -> Sequence[JobOperand]:
        """As the kernel sees them."""

    @property
    @abstractmethod
    def extents(self) -> tuple[int, int, int, int, int]:
        """Matrices, m, n, the depth of one tap, and taps."""

    @property
    @abstractmethod
    def a_block(self) -> Tile: ...

    @cached_property
    def factors(self) -> DType:
        return factor_dtype(self.problem, self.machine)

    @property
    def pack_a(self) -> bool:
        return False

    @property
    def pack_b(self) -> bool:
        return not self.operands[1].tensor.panel

    @property
    def interleaves(self) -> bool:
        c, has_panels = self.choices, self.pack_b or bool(self.operands[1].tensor.panel)
        is_reused = min(c.mc, self.extents[1]) >= _PASSES_TO_INTERLEAVE * c.mr
        fits = self.kc * self.extents[4] * c.nc * self.factors.itemsize <= SCRATCH_BYTES // 4
        return self.factors is DType.bf16 and has_panels and is_reused and fits and not self.spans_panels

    @property
    def spans_panels(self) -> bool:
        return False

    @property
    def halves_last_panel(self) -> bool:
        """Where that saves enough to be worth compiling a second microkernel."""
        n, nr = self.extents[2], self.choices.nr
        return nr % (2 * self.lanes) == 0 and 0 < n % nr <= nr // 2 and nr < n < _FEW_PANELS * nr

    @property
    def streams_b(self) -> int:
        return 0

    @property
    def dense_taps(self) -> bool:
        return False

    @property
    def skips_padding(self) -> bool:
        return False

    @property
    def kc(self) -> int:
        return self.choices.kc

    @property
    def crowding(self) -> float:
        """How full the rows that the microkernel reads side by side make their busiest L1 set."""
        return 0.0

    @cached_property
    def b_block(self) -> Tile:
        """Whole if b is copied. If it is read where it lies, one panel for its ragged edge."""
        c, is_copied = self.choices, self.pack_b or self.interleaves
        depth = self.kc * self.extents[4] if is_copied or not self.operands[1].tensor.panel else 1
        layout = Layout(((c.nr, c.nc // c.nr if is_copied else 1), depth), ((1, c.nr * depth), c.nr))
        return Tile("b", "L2", self.factors, layout)

    @property
    def waiting_microtiles(self) -> tuple[int, int]:
        """One, or all of the block's if their sums must wait for another depth."""
        c = self.choices
        return (ceil_div(c.mc, c.mr), c.nc // c.nr) if self.extents[3] > self.kc else (1, 1)

    @cached_property
    def accumulators(self) -> Tile:
        c, (down, across) = self.choices, self.waiting_microtiles
        layout = Layout(((c.mr, down), (c.nr, across)), ((c.nr, c.mr * c.nc), (1, c.mr * c.nr)))
        return Tile("accumulators", "L3" if down * across > 1 else "L1", self.dtype, layout)

    @cached_property
    def sizes(self) -> TaskSizes[int]:
        c, size = self.choices, self.dtype.itemsize
        b_offset = round_up(ceil_div(self.a_block.nbytes, size), self.lanes)
        sums_offset = b_offset + round_up(self.b_block.nbytes // size, self.lanes)
        return TaskSizes(*self.extents[1:], c.mc, c.nc, self.kc, b_offset, sums_offset)

    @cached_property
    def blocks(self) -> Group:
        return Group("tasks", ceil_div(self.extents[1], self.choices.mc), ceil_div(self.extents[2], self.choices.nc))

    @property
    def assignment(self) -> Assignment | None:
        """As the pool deals the tasks, before any is stolen."""
        c, (batch, m, n, *_), blocks = self.choices, self.extents, self.blocks
        extents = self.problem.extents[1:3]
        is_swapped = getattr(c, "swap", False)
        if extents != ((n, m) if is_swapped else (m, n)):  # Winograd's tiles are not the output's
            return None

        def taker(down: int, across: int) -> tuple[int, int]:
            return in_runs(down * blocks.n + across, batch * blocks.size, c.threads)

        found = Assignment.even("thread", (m, n), (c.mc, c.nc), taker, "through the last level of cache")
        return found.transposed() if is_swapped else found

    @property
    def parts(self) -> list[Tile | Group]:
        copies = (self.a_block, self.pack_a), (self.b_block, self.pack_b or self.interleaves)
        return [*(tile for tile, is_copied in copies if is_copied), self.accumulators, self.blocks]

    @cached_property
    def code(self) -> Code:
        c, epilogue = self.choices, self.problem.epilogue
        forms = tuple(Form.of(operand.tensor) for operand in self.operands)
        # Only b that is read where it lies, over several passes and from beyond L2, gains by being asked for.
        b = self.operands[1].tensor
        prefetch_b = not (self.pack_b or b.panel) and c.mr < c.mc and b.distinct_bytes > self.machine.l2.nbytes // 2
        return Code(
            forms,
            self.dtype,
            self.lanes,
            c.mr,
            c.nr,
            epilogue.expr,
            epilogue.scalars,
            pack_a=self.pack_a,
            pack_b=self.pack_b,
            prefetch_b=prefetch_b,
            streams_b=self.streams_b,
            dense_taps=self.dense_taps,
            skips_padding=self.skips_padding,
            pairs=self.factors is DType.bf16,
            interleaves=self.interleaves,
            halves_last_panel=self.halves_last_panel,
        )

    @property
    def limits(self) -> dict[str, float]:
        return cost.limits(self.problem, self.machine, self.code, self.sizes, self.choices.threads, self.crowding)

    def blocked_launch(self, name: str, step: str, kind: type[Task], extra_sizes: Sequence[int]) -> Job:
        tasks, sizes = self.extents[0] * self.blocks.size, [*self.sizes, *extra_sizes]
        return self.launch(name, step, partial(source, kind, self.code), self.operands, sizes, tasks, self.limits)


@dataclass(frozen=True)
class SwappableSchedule(CpuSchedule[Matmul, Swappable]):
    @property
    def swap(self) -> bool:
        return self.choices.swap

    @property
    def output_tile(self) -> tuple[int, int]:
        c = self.choices
        return (c.nc, c.mc) if c.swap else (c.mc, c.nc)

    @cached_property
    def oriented(self) -> list[JobOperand]:
        if not self.swap:
            return self.given
        slots = [1, 0, *range(2, len(self.given))]
        return list(map(JobOperand, self.problem.transposed().tensors, slots))


@dataclass(frozen=True)
class MatmulSchedule(SwappableSchedule[MatmulChoices], BlockedSchedule[Matmul, MatmulChoices]):
    @property
    def operands(self) -> list[JobOperand]:
        return self.oriented

    @cached_property
    def extents(self) -> tuple[int, int, int, int, int]:
        batch, m, n, k = self.problem.extents
        return (batch, n, m, k, 1) if self.swap else (batch, m, n, k, 1)

    @cached_property
    def pack_a(self) -> bool:
        """The microkernel can read rows of a where they lie, if they are dense and need no widening."""
        a = self.operands[0].tensor
        return self.choices.pack_a or a.dtype != self.factors or not a.is_contiguous_along(-1)

    @cached_property
    def pack_b(self) -> bool:
        b = self.operands[1].tensor
        return not b.panel and (self.choices.pack_b or Form.of(b).strides[-2] != 1)

    @property
    def spans_panels(self) -> bool:
        b = self.operands[1].tensor
        return self.choices.nr == 2 * b.panel and not b.coding

    @property
    def streams_b(self) -> int:
        """A model's weights come from memory. Unless they are asked for early, the first pass waits for them."""
        c, b = self.choices, self.operands[1].tensor
        if c.nc != b.panel or self.pack_b or self.interleaves:
            return 0
        passes = 1 if c.mc <= c.mr else 2 if c.mc <= 3 * c.mr else 4  # or more
        return ceil_div(UNROLL * b.panel * b.dtype.itemsize, LINE_BYTES * passes)

    @cached_property
    def a_block(self) -> Tile:
        """Rows that must be transposed are packed many at a time: whole microtiles, and whole squares."""
        size, a = self.factors.itemsize, self.operands[0].tensor
        pitch = round_up(spread_pitch(self.kc * size, self.machine.l1) // size, self.lanes)
        rows = self.choices.mr * (1 if a.is_contiguous_along(-1) else self.lanes)
        return Tile("a", "L2", self.factors, Layout((rows, pitch), (pitch, 1)))

    @property
    def crowding(self) -> float:
        pitch = self.a_block.shape[1] if self.pack_a else self.operands[0].tensor.strides[2]
        return row_starts(self.choices.mr, example(pitch) * self.factors.itemsize, self.machine.l1).crowding

    @cached_property
    def launches(self) -> list[Job]:
        names = zip("ba" if self.swap else "ab", (self.pack_a, self.pack_b), strict=True)
        packed = " and ".join(name for name, is_packed in names if is_packed) or "nothing"
        step = f"multiply{' as the transpose' if self.swap else ''}, packing {packed} block by block"
        return [self.blocked_launch("matmul", step, MatmulTask, [self.problem.out.shape[1], *self.a_block.shape])]
