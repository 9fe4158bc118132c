"""Repacking: a copy of an operand in the type and on the pitch that a kernel can read.

It is no map: it stores whole vectors past the source's edges, and transposes through shared memory.
"""

from dataclasses import dataclass
from math import prod

from tilewright.backends.cuda import codegen, params
from tilewright.backends.cuda.launch import Launch, launch_seconds
from tilewright.backends.cuda.params import Address
from tilewright.hardware.machine import Gpu
from tilewright.ops.tensor import MAX_ALIGNMENT, Tensor, ceil_div

_THREADS = 256
_LONGEST_BUNDLE = 8  # vectors: a line of L2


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
        return self.target.span_bytes + MAX_ALIGNMENT

    def seconds(self, machine: Gpu) -> float:
        traffic = self.source.distinct_bytes + self.nbytes
        return launch_seconds(machine) + traffic / machine.memory_bandwidth

    def launch(self, source: Address, target: Address, dependent: bool) -> Launch:
        extents, axis = [extent if stride else 1 for extent, stride in self.target.axes], self.vector_axis
        order = sorted(range(len(extents)), key=lambda each: (extents[each] == 1, abs(self.source.strides[each])))
        length, vectors = extents[axis], ceil_div(extents[axis], self.width)
        bundle = 1 if order[0] == axis else 1 << min(vectors, _LONGEST_BUNDLE).bit_length() - 1
        extents[axis] = ceil_div(vectors, bundle)
        before = self.before or (0,) * len(order)
        definitions = [
            codegen.aliases(Source=self.source.dtype, Target=self.target.dtype),
            codegen.constants(
                THREADS=_THREADS, RANK=len(order), VECTOR_AXIS=order.index(axis), WIDTH=self.width, BUNDLE=bundle
            ),
        ]
        fields = {
            "source": params.pointer(source),
            "target": params.pointer(target),
            "source_strides": params.array([params.int64(self.source.strides[each]) for each in order]),
            "target_strides": params.array([params.int64(self.target.strides[each]) for each in order]),
            "extents": params.array([params.divisor(extents[each]) for each in order]),
            "source_extents": params.array([params.int32(self.source.shape[each]) for each in order]),
            "length": params.int32(length),
            "before": params.array([params.int32(before[each]) for each in order]),
        }
        blocks = ceil_div(prod(extents) * bundle, _THREADS)
        return Launch("copy", "copy.cuh", definitions, fields, blocks, _THREADS, dependent=dependent)

    def __str__(self) -> str:
        return f"copy {self.name} into {self.nbytes:,} bytes of workspace: {self.reason}"
