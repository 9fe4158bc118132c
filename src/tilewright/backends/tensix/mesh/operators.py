"""The graph as the mesh sees it: operators that each make one stack of matrices, in tiles."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from math import prod
from typing import Any, Literal, NamedTuple, TypeAlias

from numpy.typing import NDArray

from tilewright.backends.tensix.formats import TILE, TILE_VALUES
from tilewright.dtypes import FLOATS, DType
from tilewright.graph.views import View
from tilewright.tiling.tensor import ceil_div

TILE_HEADER = 32
BF16_TILE = 2 * TILE_VALUES + TILE_HEADER

Arrays: TypeAlias = Callable[[View], NDArray[Any]]
Role: TypeAlias = Literal["left", "right", "side", "table"]


@dataclass(eq=False)
class Tensor:
    """The elements of `view`, in its order, as `shape`: matrices, rows and columns."""

    name: str
    view: View
    shape: tuple[int, int, int]
    producer: Operator | None = field(default=None, repr=False)
    consumers: list[Operator] = field(default_factory=list, repr=False)
    is_output: bool = False

    @property
    def dtype(self) -> DType:
        return DType.bf16 if self.view.dtype in FLOATS else self.view.dtype

    @property
    def is_constant(self) -> bool:
        return self.view.buffer.constant is not None

    @cached_property
    def tiles(self) -> tuple[int, int, int]:
        return self.shape[0], ceil_div(self.shape[1], TILE), ceil_div(self.shape[2], TILE)

    @cached_property
    def tile_bytes(self) -> int:
        return TILE_VALUES * self.dtype.itemsize + TILE_HEADER

    @cached_property
    def nbytes(self) -> int:
        return prod(self.tiles) * self.tile_bytes

    def in_whole_tiles(self, nbytes: float) -> int:
        return ceil_div(round(nbytes), self.tile_bytes) * self.tile_bytes


class Read(NamedTuple):
    """An operator takes `nbytes` of a tensor for each input, as a matmul's operand, beside its output or by index.

    `halo` is how far, as a share of the tensor, it strays from the order in which the tensor is made. At 1 it
    cannot start before it has it all.
    """

    tensor: Tensor
    role: Role
    nbytes: int
    halo: float


@dataclass(eq=False)
class Operator:
    """`work` counts the elementwise kernels that each output tile passes through. A matmul sums `depth` tiles."""

    name: str
    kind: Literal["matmul", "windows", "map", "reduce"]
    out: Tensor
    reads: Sequence[Read] = field(repr=False)
    work: Mapping[str, float]
    compute: Callable[[Arrays], None] = field(repr=False)
    depth: int = 0
    needs_whole_rows: bool = False


class Dataflow(NamedTuple):
    """The operators are in the order in which they are placed."""

    operators: Sequence[Operator]
    tensors: Sequence[Tensor]
    inputs: Mapping[str, View]
    outputs: Mapping[str, View]
