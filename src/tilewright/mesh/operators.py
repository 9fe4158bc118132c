"""The graph as the mesh sees it: operators that each make one stack of matrices, in tiles."""

from __future__ import annotations

from collections.abc import Collection, Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property, lru_cache
from math import prod
from typing import Literal, NamedTuple, TypeAlias

from tilewright.backends.tensix.formats import BF16, FIDELITIES, FP32, TILE, Format
from tilewright.backends.tensix.language.stores import Store, Stored
from tilewright.dtypes import FLOATS, DType
from tilewright.graph.constants import elements_of
from tilewright.graph.views import View
from tilewright.hardware.tensix import Tensix
from tilewright.mesh.jobs import Job
from tilewright.ops.tensor import ceil_div
from tilewright.tile.program import UNIT, TileProgram

Pair: TypeAlias = tuple[int, int]
Kind: TypeAlias = Literal["matmul", "windows", "map", "reduce", "nop"]
Role: TypeAlias = Literal["left", "right", "side", "table"]
_MOST_INLINED = 256  # integers of a constant that are compiled into a kernel, for it to index with


def format_of(view: View) -> Format:
    """Integers are held as f32."""
    return BF16 if view.dtype in FLOATS else FP32


class HostWindows(NamedTuple):
    """The host copies a model's `input` into a padded buffer, as `interior`, and takes `windows` of that."""

    input: str
    interior: View
    windows: View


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
    from_host: HostWindows | None = None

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
        return self.store.format.tile_bytes

    @cached_property
    def store(self) -> Store:
        return Store.of(self.format or format_of(self.view), self.shape, self.view.axes, self.view.offset)

    @cached_property
    def nbytes(self) -> int:
        return prod(self.tiles) * self.tile_bytes

    def is_on_host(self, machine: Tensix) -> bool:
        return self.is_output or (self.is_input and machine.mesh.inputs_on_host)


@dataclass(frozen=True, eq=False)
class Read:
    """An operator takes `nbytes` of a tensor for each input, as a matmul's operand, beside its output or by index.

    `halo` is how far, as a share of the tensor, it strays from the order in which the tensor is made. At 1 it
    cannot start before it has it all. `z_halo` is the same if the tensor is made z-major: a band of every matrix,
    and then the next band. `slot` is the tensor of its tile program that this is a part of.
    """

    tensor: MeshTensor
    role: Role
    nbytes: int
    halo: float = 0
    z_halo: float = 0
    slot: int = 0

    @cached_property
    def is_weights(self) -> bool:
        return self.role == "right" and self.tensor.is_constant

    @cached_property
    def can_preload(self) -> bool:
        return self.tensor.is_constant and self.role != "table"

    @property
    def stacks(self) -> bool:
        """It lays the matrices side by side, against the order in which they are made."""
        return self.z_halo < self.halo == 1


@dataclass(eq=False)
class Operator:
    """A matmul sums `depth` tiles.

    A nop only holds tiles, on their way to the read that it `carries`.
    """

    name: str
    kind: Kind
    out: MeshTensor
    reads: Sequence[Read] = field(repr=False)
    job: Job = field(repr=False)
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

    def _tensor(self, slot: int) -> Stored:
        program, view = self.job.programs[0], self.job.views[slot]
        parts = [read.tensor for read in self.reads if read.slot == slot]
        if view is None:
            store = Store.of(format_of((parts or [self.out])[0].view), self.out.shape)
            return Stored(store.format, (store,), program.tensors[slot])
        is_constant = view.is_constant and bool(parts)
        is_inlined = is_constant and view.dtype not in FLOATS and view.buffer.size <= _MOST_INLINED
        values = tuple(map(int, elements_of(view.buffer))) if is_inlined else ()
        return Stored(
            parts[0].store.format if parts else format_of(view),
            tuple(part.store for part in parts),
            program.tensors[slot],
            view.offset,
            is_clean=not any(part.producer for part in parts),
            is_repeated=is_constant and parts[0].shape[:2] == (1, 1) and _is_row(program, slot),
            overlaps=sum(part.view.size for part in parts) > view.buffer.size,
            values=values if all(abs(value) < 1 << 24 for value in values) else (),
        )

    @cached_property
    def tensors(self) -> tuple[Stored, ...]:
        """Those of its tile program, with no place yet."""
        return tuple(map(self._tensor, range(len(self.job.views))))

    @cached_property
    def likeness(self) -> Hashable:
        """Equal for operators that can run in the same ways, such as those of a model's layers."""
        reads = tuple((r.tensor.is_constant, r.role, r.nbytes, r.halo, r.z_halo) for r in self.reads)
        return _token((self.kind, self.is_stacked, self.phases, self.u_kt, self.job.programs, self.tensors, reads))


@lru_cache(1 << 14)
def _token(key: Hashable) -> object:
    """It is quicker to hash than its key."""
    return object()


def _is_row(program: TileProgram, slot: int) -> bool:
    """Whether a tensor is one row, which is loaded tile by tile for a block's columns."""
    loads = [program[at] for at in program.find("load") if program[at].number == slot]
    strides = program.tensors[slot].strides
    return sum(map(bool, strides)) == 1 and all(
        load.axes[0] == UNIT != load.axes[1]
        and program.uniform.issuperset(load.indices)
        and (1, 1) in zip(load.along, strides, strict=True)
        for load in loads
    )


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
