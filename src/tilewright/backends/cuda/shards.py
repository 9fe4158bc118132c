"""Split-K through the workspace: a deep product of few tiles is cut along k, so that every SM has work.

The main launch leaves each shard's sums in the workspace. A sweep then adds them, in order, and applies the epilogue.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

from msgspec.structs import replace

from tilewright.backends.cuda import sweep
from tilewright.backends.cuda.launch import Launch, launch_seconds
from tilewright.backends.cuda.operands import LINE_BYTES
from tilewright.backends.cuda.params import Address
from tilewright.dtypes import accumulator
from tilewright.hardware.calibration import small_kernel_costs
from tilewright.hardware.machine import Gpu
from tilewright.ops.contraction import FIRST_SIDE_SLOT, OUT_SLOT, Contraction, Epilogue
from tilewright.ops.conv import CHANNELS_LAST, Conv
from tilewright.ops.sweep import Sweep
from tilewright.ops.tensor import MAX_ALIGNMENT, Tensor, ceil_div, round_up
from tilewright.scalar import expr

_FEWEST_STEPS = 4  # of a shard


def shard_counts(tiles: int, steps: int, *places: int) -> Iterator[int]:
    """For each number of places, the most shards of the tiles that it has room for."""
    for room in places if tiles and steps else ():
        count = ceil_div(steps, max(_FEWEST_STEPS, ceil_div(steps, max(1, room // tiles))))
        if count > 1:
            yield count


def unfinished(problem: Contraction) -> Contraction:
    """The same sums with no epilogue. They are dense along the same axis as the output, so adding them is coalesced."""
    dtype, out, is_conv = accumulator(problem.dtype), problem.out, isinstance(problem, Conv)
    if out.is_contiguous_along(1 if is_conv else 3):
        order, pitch = CHANNELS_LAST if is_conv else (0, 1, 2, 3), MAX_ALIGNMENT // dtype.itemsize
    else:
        order, pitch = (1, 0, 2, 3) if is_conv else (0, 1, 3, 2), 1  # all the pixels lie evenly apart
    sums = Tensor.dense(dtype, out.shape, order, pitch)
    return replace(problem, out=sums, epilogue=Epilogue())


@dataclass(frozen=True)
class Shards:
    problem: Contraction
    count: int
    address: Address

    @cached_property
    def sums(self) -> Tensor:
        """A shard's index, and then the output's."""
        one = unfinished(self.problem).out
        return one.with_axes([(self.count, round_up(one.span_bytes, LINE_BYTES) // one.dtype.itemsize), *one.axes])

    @property
    def nbytes(self) -> int:
        return self.count * self.sums.strides[0] * self.sums.dtype.itemsize

    def seconds(self, machine: Gpu) -> float:
        return small_kernel_costs().adding_launch * launch_seconds(machine) + self.nbytes / machine.l2_bandwidth

    def launch(self, machine: Gpu, dependent: bool) -> Launch:
        epilogue = self.problem.epilogue
        total = expr.apply("row_sum", expr.tensor(len(epilogue.tensors)))
        out, *sides = (tensor.with_axes([(self.count, 0), *tensor.axes]) for tensor in self.problem.tensors[OUT_SLOT:])
        adding = Sweep.simplest(expr.substitute(epilogue.expr, {expr.ACC: total}), out, [*sides, self.sums], [0])
        addresses = [*(Address(FIRST_SIDE_SLOT + side) for side in range(len(sides))), self.address, Address(OUT_SLOT)]
        return sweep.launch_of(adding, machine, addresses, epilogue.scalars, dependent)

    def __str__(self) -> str:
        return f"add {self.count} shards of sums, from {self.nbytes:,} bytes of workspace"
