"""The graph as the mesh sees it: operators that each make one stack of matrices, in tiles."""

from __future__ import annotations

from collections.abc import Collection, Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from math import prod
from typing import Literal, NamedTuple, TypeAlias

from tilewright.backends.tensix.formats import FIDELITIES, TILE, TILE_VALUES, Format
from tilewright.dtypes import FLOATS, DType
from tilewright.graph.views import View
from tilewright.hardware.tensix import Tensix
from tilewright.mesh.jobs import Job
from tilewright.ops.tensor import ceil_div, round_up

TILE_HEADER = 32
BF16_TILE = 2 * TILE_VALUES + TILE_HEADER

Pair: TypeAlias = tuple[int, int]
Kind: TypeAlias = Literal["matmul", "windows", "map", "reduce", "nop"]
Role: TypeAlias = Literal["left", "right", "side", "table"]


@dataclass(eq=False)
class MeshTensor:
    """The elements of `view`, in its order, as `shape`: matrices, rows and columns."""

    name: str
    view: View
    shape: tuple[int, int, int]
    producer: Operator | None = field(default=None, repr=False)
    consumers: list[Operator] = field(default_factory=list, repr=False)
    is_output: bool = False
    format: Format | None = None  # of weights that are not bf16

    @cached_property
    def dtype(self) -> DType:
        return DType.bf16 if self.view.dtype in FLOATS else self.view.dtype

    @cached_property
    def is_constant(self) -> bool:
        return self.view.is_constant

    @property
    def is_input(self) -> bool:
        return not self.producer and not self.is_constant

    @cached_property
    def tiles(self) -> tuple[int, int, int]:
        return self.shape[0], ceil_div(self.shape[1], TILE), ceil_div(self.shape[2], TILE)

    @cached_property
    def tile_bytes(self) -> int:
        return (self.format.tile_bytes if self.format else TILE_VALUES * self.dtype.itemsize) + TILE_HEADER

    @cached_property
    def nbytes(self) -> int:
        return prod(self.tiles) * self.tile_bytes

    def is_on_host(self, machine: Tensix) -> bool:
        return self.is_output or (self.is_input and machine.mesh.inputs_on_host)

    def in_whole_tiles(self, nbytes: float) -> int:
        return round_up(round(nbytes), self.tile_bytes)


@dataclass(frozen=True, eq=False)
class Read:
    """An operator takes `nbytes` of a tensor for each input, as a matmul's operand, beside its output or by index.

    `halo` is how far, as a share of the tensor, it strays from the order in which the tensor is made. At 1 it
    cannot start before it has it all. `z_halo` is the same if the tensor is made z-major: a band of every matrix,
    and then the next band. What `is_broadcast` is gone over many times.
    """

    tensor: MeshTensor
    role: Role
    nbytes: int
    halo: float = 0
    z_halo: float = 0
    is_broadcast: bool = False

    @property
    def is_weights(self) -> bool:
        return self.role == "right" and self.tensor.is_constant

    @property
    def can_preload(self) -> bool:
        return self.tensor.is_constant and self.role != "table"

    @property
    def stacks(self) -> bool:
        """It lays the matrices side by side, against the order in which they are made."""
        return self.z_halo < self.halo == 1


@dataclass(eq=False)
class Operator:
    """`work` counts the elementwise kernels that each output tile passes through. A matmul sums `depth` tiles.

    A nop only holds tiles, on their way to the read that it `carries`.
    """

    name: str
    kind: Kind
    out: MeshTensor
    reads: Sequence[Read] = field(repr=False)
    work: Mapping[str, float]
    job: Job | None = field(repr=False)
    depth: int = 0
    needs_whole_rows: bool = False
    carries: Read | None = field(default=None, repr=False)
    phases: int = len(FIDELITIES)
    u_kt: int | None = None  # if an override fixes it

    @property
    def tile_products(self) -> int:
        return prod(self.out.tiles) * self.depth

    @property
    def is_stacked(self) -> bool:
        return any(read.stacks and read.tensor is self.out for user in self.out.consumers for read in user.reads)

    @cached_property
    def likeness(self) -> Hashable:
        """Equal for operators that can run in the same ways, such as those of a model's layers."""
        reads = tuple(
            (
                r.tensor.shape,
                r.tensor.tile_bytes,
                r.tensor.is_constant,
                r.role,
                r.nbytes,
                r.halo,
                r.z_halo,
                r.is_broadcast,
            )
            for r in self.reads
        )
        made = (self.out.shape, self.out.dtype, self.is_stacked)
        return self.kind, made, self.depth, self.phases, self.u_kt, self.needs_whole_rows, reads, *self.work.items()


def inner_reads(ops: Collection[Operator]) -> dict[Operator, list[tuple[Operator, Read]]]:
    """For each operator, what it reads from the others, and from which: the producer, or the last nop on the way."""
    inner, holders = {}, dict[Read, Operator]()
    for op in ops:
        sources = ((holders.get(op.carries or read, read.tensor.producer), read) for read in op.reads)
        inner[op] = [(source, read) for source, read in sources if source and source in ops]
        if op.carries:
            holders[op.carries] = op
    return inner


class Dataflow(NamedTuple):
    """The operators are in the order in which they are placed."""

    operators: Sequence[Operator]
    tensors: Sequence[MeshTensor]
    inputs: Mapping[str, View]
    outputs: Mapping[str, View]
