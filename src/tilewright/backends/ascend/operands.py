"""What instructions take: tiles that a program has declared, and parts of tensors in global memory."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from math import prod
from typing import Any, NamedTuple

from numpy.typing import NDArray

from tilewright.backends.ascend.rules import element_type, one_of, whole
from tilewright.backends.ascend.tiles import DYNAMIC, BufferTile, Dims, check_layout_is_defined
from tilewright.errors import InputError
from tilewright.layout.formats import FRACTAL_ROWS, c0_of
from tilewright.ops.tensor import Tensor
from tilewright.tile.values import OPERATORS, Call, Instruction, Int, IntOperation, IntValue, NamedConstant

_RANKS = {
    "ND": (1, 2, 3, 4, 5),
    "DN": (2, 3, 4, 5),
    "NZ": (4, 5),
    "NCHW": (4,),
    "NHWC": (4,),
    "NCDHW": (5,),
    "NC1HWC0": (5,),
    "NDC1HWC0": (6,),
    "FRACTAL_Z": (4, 5),
    "FRACTAL_Z_3D": (4, 5),
}


def integer(name: str, value: Any) -> Int:
    """A value of the running program, or a Python integer."""
    return value if isinstance(value, IntValue) else whole(name, value, -(2**63))


def integers(name: str, values: Any, count: int | None = None) -> tuple[Int, ...]:
    if not isinstance(values, Sequence) or count not in (None, len(values)):
        raise InputError(f"{name}={values!r} must be a tuple of {'some' if count is None else count} integers")
    return tuple(integer(f"an entry of {name}", value) for value in values)


@dataclass(frozen=True, eq=False)
class Scalar(Call):
    """A number that the kernel takes. Users know it as `key`, and the C++ as `name`."""

    key: str
    name: str
    is_real: bool

    @staticmethod
    def named(key: str, name: str, is_real: bool) -> Scalar:
        return Scalar(Instruction(name, lambda core: core.scalars[key]), (), key, name, is_real)


def known(value: Int, scalars: Mapping[str, Any]) -> int:
    """The value of an expression of scalars."""
    if isinstance(value, IntOperation):
        return int(OPERATORS[value.symbol].meaning(*(known(operand, scalars) for operand in value.operands)))
    if isinstance(value, IntValue) and not (isinstance(value, Scalar) and not value.is_real):
        raise InputError("a DYNAMIC extent is bound to the kernel's integer scalars, or arithmetic on them")
    return int(scalars[value.key] if isinstance(value, Scalar) else value)


class GlobalTensor:
    """A tensor in global memory. `shape` is as stored, and `strides` count elements.

    "ND" is a matrix stored row by row, and "DN" one stored column by column. A DYNAMIC extent is given when the
    kernel is launched, and the tensor is then dense.
    """

    def __init__(
        self, dtype: Any, shape: Sequence[int], strides: Sequence[int] | None = None, layout: str = "ND"
    ) -> None:
        check_layout_is_defined(layout)
        one_of("layout", layout, _RANKS, "a GlobalTensor")
        self.dtype, self.layout = element_type(dtype), layout
        self.shape = tuple(
            DYNAMIC if extent == DYNAMIC else whole("an extent", extent) for extent in integers("shape", shape)
        )
        if (rank := len(self.shape)) not in _RANKS[layout]:
            ranks = " or ".join(map(str, _RANKS[layout]))
            raise InputError(f"illegal layout {layout} for shape {self.shape}: it has {ranks} axes")
        order = [*range(rank - 2), rank - 1, rank - 2] if layout == "DN" else list(range(rank))
        self._order = order
        if DYNAMIC in self.shape and strides is not None:
            raise InputError(f"a tensor of shape {self.shape}, with a DYNAMIC extent, is dense; leave strides out")
        dense = Tensor.dense(self.dtype, [abs(extent) for extent in self.shape], order).strides
        self.strides = (
            dense if strides is None else tuple(whole("a stride", s) for s in integers("strides", strides, rank))
        )
        # A transfer skips only whole rows: within one, or within a fractal, the elements are consecutive.
        joined = order[-2:] if layout.startswith(("NZ", "FRACTAL")) or layout.endswith("C0") else order[-1:]
        reach = 0
        for axis in reversed(order):
            stride, extent = self.strides[axis], self.shape[axis]
            if extent > 1 and (stride != dense[axis] if axis in joined else stride <= reach):
                raise InputError(f"strides {self.strides} do not suit {layout} of shape {self.shape}; {dense} would")
            reach += (abs(extent) - 1) * stride
        for position, axis in enumerate(order):
            if any(self.shape[inner] == DYNAMIC for inner in order[position + 1 :]):
                self.strides = (*self.strides[:axis], DYNAMIC, *self.strides[axis + 1 :])
        if len(joined) == 2 and self.shape[-1] not in (c0_of(self.dtype), FRACTAL_ROWS):
            raise InputError(f"illegal layout {layout} for shape {self.shape}: C0 is {c0_of(self.dtype)}")

    def __repr__(self) -> str:
        return f"GlobalTensor('{self.dtype}', {self.shape}, {self.strides}, {self.layout!r})"


@dataclass(frozen=True, eq=False)
class Argument:
    """A pointer that the kernel takes. Users know it as `key`, and the C++ as `name`."""

    key: str
    name: str
    tensor: GlobalTensor
    is_output: bool
    extents: tuple[Int, ...]

    @property
    def strides(self) -> tuple[Int, ...]:
        order = self.tensor._order
        dense = {axis: prod(self.extents[each] for each in order[at + 1 :]) for at, axis in enumerate(order)}
        return tuple(dense[axis] if stride == DYNAMIC else stride for axis, stride in enumerate(self.tensor.strides))

    def shape(self, scalars: Mapping[str, Any]) -> Dims:
        return tuple(known(extent, scalars) for extent in self.extents)

    def as_tensor(self, scalars: Mapping[str, Any]) -> Tensor:
        return Tensor(self.tensor.dtype, self.shape(scalars), tuple(known(stride, scalars) for stride in self.strides))


def with_strides(tensor: GlobalTensor, strides: Sequence[int]) -> GlobalTensor:
    """For a view within a model's buffer, whose batches may repeat or interleave."""
    tensor.strides = tuple(strides)
    return tensor


@dataclass(frozen=True, eq=False)
class Part:
    """A box within an input or an output."""

    argument: Argument
    start: tuple[Int, ...]
    shape: tuple[Int, ...]

    def part(self, start: Sequence[Int], shape: Sequence[Int]) -> Part:
        """The box of `shape` whose first element is at `start`."""
        steps = integers("start", start, len(self.start))
        moved = tuple(origin + step for origin, step in zip(self.start, steps, strict=True))
        return Part(self.argument, moved, integers("shape", shape, len(self.shape)))


class LocatedPart(NamedTuple):
    """A part, as the running program finds it."""

    values: NDArray[Any] | None
    shape: Dims
    strides: Dims


@dataclass(eq=False)
class Declaration:
    """A variable of the kernel: one tile, or an array of `stages` like it."""

    name: str
    tile: BufferTile
    stages: int
    is_resized: bool = False

    def __getitem__(self, stage: int) -> Slot:
        if not 0 <= stage < self.stages:
            raise InputError(f"{self.name} has stages 0 to {self.stages - 1}, and no stage {stage}")
        return self.slots[stage]

    @cached_property
    def slots(self) -> list[Slot]:
        names = [f"{self.name}[{stage}]" for stage in range(self.stages)] if self.stages > 1 else [self.name]
        return [Slot(name, self.tile) for name in names]


@dataclass(frozen=True, eq=False)
class Slot:
    name: str
    tile: BufferTile


@dataclass(frozen=True, eq=False)
class Stage:
    """One tile of a declaration. Which one may be known only when the program runs."""

    declaration: Declaration
    index: Int = 0

    @property
    def tile(self) -> BufferTile:
        return self.declaration.tile

    @property
    def value(self) -> IntValue:
        declared = self.declaration
        if declared.stages == 1:
            return NamedConstant(declared.name, declared[0])
        return NamedConstant(declared.name, declared)[self.index]


@dataclass(frozen=True, eq=False)
class TileRing:
    """Tiles that are alike and take turns. `ring[turn]` is stage `turn % stages`."""

    declaration: Declaration

    def __getitem__(self, turn: Int) -> Stage:
        return Stage(self.declaration, integer("a ring's turn", turn) % self.declaration.stages)

    __iter__ = None  # every turn has a stage, so iterating would never end
