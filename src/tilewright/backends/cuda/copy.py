"""Repacking: a copy of an operand in the type and on the pitch that a kernel can read."""

from dataclasses import dataclass
from math import prod

from tilewright.backends.cuda import codegen, params
from tilewright.backends.cuda.launch import Launch, launch_seconds
from tilewright.backends.cuda.params import Address
from tilewright.hardware.machine import Gpu
from tilewright.tiling.tensor import MAX_ALIGNMENT, Tensor, ceil_div

_THREADS = 256


@dataclass(frozen=True)
class Copy:
    """`target` may be larger than `source`, which then starts `before` elements in, amid zeros."""

    name: str
    reason: str
    source: Tensor
    target: Tensor
    vector_axis: int
    before: tuple[int, ...] = ()

    @property
    def width(self) -> int:
        """The elements that a thread stores at once. The target's rows are padded to a multiple of it."""
        return min(self.target.row_alignment(self.vector_axis), MAX_ALIGNMENT) // self.target.dtype.itemsize

    @property
    def nbytes(self) -> int:
        return len(self.target.span) + MAX_ALIGNMENT

    def seconds(self, machine: Gpu) -> float:
        traffic = self.source.distinct_bytes + self.nbytes
        return launch_seconds(machine) + traffic / machine.memory_bandwidth

    def launch(self, source: Address, target: Address, dependent: bool) -> Launch:
        extents = [extent if stride else 1 for extent, stride in self.target.axes]
        extents[self.vector_axis] = ceil_div(extents[self.vector_axis], self.width)
        # Adjacent threads read adjacent memory: scattered writes merge in L2, scattered reads waste sectors.
        order = sorted(range(len(extents)), key=lambda axis: (extents[axis] == 1, abs(self.source.strides[axis])))
        before = self.before or (0,) * len(order)
        definitions = [
            codegen.aliases(Source=self.source.dtype, Target=self.target.dtype),
            codegen.constants(
                THREADS=_THREADS, RANK=len(order), VECTOR_AXIS=order.index(self.vector_axis), WIDTH=self.width
            ),
        ]
        fields = {
            "source": params.pointer(source),
            "target": params.pointer(target),
            "source_strides": params.array([params.int64(self.source.strides[axis]) for axis in order]),
            "target_strides": params.array([params.int64(self.target.strides[axis]) for axis in order]),
            "extents": params.array([params.divisor(extents[axis]) for axis in order]),
            "source_extents": params.array([params.int32(self.source.shape[axis]) for axis in order]),
            "before": params.array([params.int32(before[axis]) for axis in order]),
        }
        blocks = ceil_div(prod(extents), _THREADS)
        return Launch("copy", "copy.cuh", definitions, fields, blocks, _THREADS, dependent=dependent)

    def __str__(self) -> str:
        return f"copy {self.name} into {self.nbytes:,} bytes of workspace: {self.reason}"
