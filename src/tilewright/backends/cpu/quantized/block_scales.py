"""The blocked kernel for operands that are scaled block by block. Each copy is scaled while it is in the cache."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from tilewright.backends.cpu.arguments import Form
from tilewright.backends.cpu.blocked.matmul import MatmulTask
from tilewright.backends.cpu.blocked.microkernel import Code
from tilewright.backends.cpu.blocked.schedule import MatmulSchedule
from tilewright.backends.cpu.ir import Value
from tilewright.backends.cpu.launch import Job, JobOperand
from tilewright.backends.cpu.memory import Pointer
from tilewright.dtypes import DType
from tilewright.ops.coding import SCALE_BLOCK
from tilewright.ops.extended_matmul import ExtendedMatmul
from tilewright.planning.schedule import require


class ScalingTask(MatmulTask):
    EXTRA_SIZES = MatmulTask.EXTRA_SIZES + 1

    def begin(self, matrix: Value, extra_sizes: Sequence[Value]) -> None:
        super().begin(matrix, extra_sizes[:-1])
        self.columns_in_a_block = extra_sizes[-1]

    def prepare_b(self, k: Value, depth: Value) -> None:
        super().prepare_b(k, depth)
        f, nr, b_scale, zero = self.f, self.code.nr, self.scales.get("b_scale"), self.f.constant(0)
        if not b_scale:
            return
        with f.loop(0, self.width, nr) as j, f.loop(0, depth, SCALE_BLOCK) as first:
            columns = (f.lane_numbers(nr) + self.left + j).at_most(self.size.n - 1)
            of_block = b_scale.at(*self.batch, zero, (k + first) // SCALE_BLOCK)
            scales = of_block.gather(DType.f32, columns // self.columns_in_a_block * b_scale.strides[2])
            with f.loop(first, depth.at_most(first + SCALE_BLOCK)) as step:
                row = self.panel(j, k, depth).start + step * nr
                row.store(row.load(DType.f32, nr) * scales)

    def pack_a(self, i: Value, k: Value, shape: tuple[Value, Value], target: Pointer) -> None:
        super().pack_a(i, k, shape, target)
        f, lanes, a_scale, (rows, depth) = self.f, self.code.lanes, self.scales.get("a_scale"), shape
        if not a_scale:
            return
        with f.loop(0, rows) as row, f.loop(0, depth, lanes) as step:
            scale = a_scale.at(*self.batch, self.top + i + row, (k + step) // SCALE_BLOCK).load(DType.f32)
            cell = target + row * self.a_pitch + step
            cell.store(cell.load(DType.f32, lanes) * scale)


@dataclass(frozen=True)
class ScalingSchedule(MatmulSchedule):
    """Its problem is the matmul of `whole`."""

    whole: ExtendedMatmul

    def __post_init__(self) -> None:
        super().__post_init__()
        c = self.choices
        require(c.kc % SCALE_BLOCK == 0, f"kc={c.kc} must be a multiple of the {SCALE_BLOCK} steps that share a scale")
        require(not c.swap and c.split_k == 1, "with scales for blocks, swap must be false and split_k 1")

    @cached_property
    def dtype(self) -> DType:
        return DType.f32

    @cached_property
    def factors(self) -> DType:
        return DType.f32

    @cached_property
    def pack_a(self) -> bool:
        return True

    @cached_property
    def pack_b(self) -> bool:
        return True

    @cached_property
    def scales(self) -> list[JobOperand]:
        return [JobOperand(tensor, slot) for slot, tensor in enumerate(self.whole.extras.values(), len(self.given))]

    @cached_property
    def code(self) -> Code:
        forms = ((name, Form(scale.dtype, (None,) * 4)) for name, scale in self.whole.extras.items())
        return replace(super().code, scales=tuple(forms))

    @cached_property
    def launches(self) -> list[Job]:
        sizes = [self.problem.out.shape[1], *self.a_block.shape, self.whole.columns_in_a_block]
        job = self.blocked_launch("matmul", "multiply, scaling a and b as they are packed", ScalingTask, sizes)
        return [job._replace(operands=[*job.operands, *self.scales])]
