"""Problems: what a kernel computes, down to strides and alignment, with no word on how."""

from __future__ import annotations

from math import prod
from typing import Any, TypeAlias, TypeVar

from msgspec.structs import replace

from tilewright.dtypes import DType, promote
from tilewright.errors import InputError, unknown
from tilewright.hardware.machine import Count, Record
from tilewright.scalar import expr
from tilewright.scalar.activations import ACTIVATIONS
from tilewright.scalar.expr import ACC, Expr
from tilewright.tiling.tensor import Tensor

CHANNELS_LAST = (0, 2, 3, 1)  # the axes of (N, C, H, W), slowest first

Number = TypeVar("Number", int, float)  # a price takes the average tile


class Epilogue(Record, frozen=True, omit_defaults=True):
    """What becomes of each sum before it is stored. `tensors` are broadcast to the output's shape."""

    expr: Expr = ACC
    tensors: tuple[Tensor, ...] = ()
    scalars: int = 0

    @staticmethod
    def standard(addends: tuple[Tensor, ...] = (), activation: str | None = None, scaled: bool = False) -> Epilogue:
        """activation(alpha · sum + addends), where alpha is a run-time scalar if `scaled`."""
        result = ACC * expr.scalar(0) if scaled else ACC
        for index in range(len(addends)):
            result += expr.tensor(index)
        if activation is not None:
            if activation not in ACTIVATIONS:
                raise unknown("activation", activation, ACTIVATIONS)
            result = ACTIVATIONS[activation](result)
        return Epilogue(result, addends, int(scaled))


class Contraction(Record, frozen=True, tag_field="kind", omit_defaults=True):
    """Sums of products of `a` and `b`. Each kind is `batch` products of an m × k and an n × k matrix."""

    a: Tensor
    b: Tensor
    out: Tensor
    epilogue: Epilogue = Epilogue()
    precision: str | None = None

    @property
    def tensors(self) -> tuple[Tensor, ...]:
        """In the order in which a kernel takes their addresses."""
        return (self.a, self.b, self.out, *self.epilogue.tensors)

    @property
    def dtype(self) -> DType:
        """The type in which the operands are multiplied."""
        return promote(self.a.dtype, self.b.dtype)

    @property
    def extents(self) -> tuple[int, int, int, int]:
        """Batch, m, n and k."""
        raise NotImplementedError

    @property
    def flops(self) -> int:
        return 2 * prod(self.extents)

    @property
    def least_bytes(self) -> int:
        """The traffic if each element moved once."""
        return sum(tensor.distinct_bytes for tensor in self.tensors)

    def _check_shapes(self, b_shape: tuple[int, ...], out_shape: tuple[int, ...]) -> None:
        shapes = [tensor.shape for tensor in self.tensors]
        if shapes[1] != b_shape or any(shape != out_shape for shape in shapes[2:]):
            raise InputError(f"operands of shapes {shapes} do not fit each other")

    def _types(self) -> str:
        return f"{self.a.dtype}×{self.b.dtype}→{self.out.dtype}"


class Matmul(Contraction, frozen=True, tag="matmul"):
    """out[i, j, m, n] = Σ a[i, j, m, k] · b[i, j, n, k]. There are always two batch axes."""

    def __post_init__(self) -> None:
        (outer, inner, m, k), (_, _, n, _) = self.a.shape, self.b.shape
        self._check_shapes((outer, inner, n, k), (outer, inner, m, n))

    @property
    def extents(self) -> tuple[int, int, int, int]:
        outer, inner, m, n = self.out.shape
        return outer * inner, m, n, self.a.shape[3]

    def transposed(self) -> Matmul:
        """The same bytes computed as outᵀ = b · aᵀ."""
        out, *tensors = (tensor.permuted(0, 1, 3, 2) for tensor in self.tensors[2:])
        return replace(self, a=self.b, b=self.a, out=out, epilogue=replace(self.epilogue, tensors=tuple(tensors)))

    def with_rows(self, m: int) -> Matmul:
        a, out, *tensors = (
            replace(tensor, shape=(*tensor.shape[:2], m, tensor.shape[3])) for tensor in (self.a, *self.tensors[2:])
        )
        return replace(self, a=a, out=out, epilogue=replace(self.epilogue, tensors=tuple(tensors)))

    def __str__(self) -> str:
        batch, m, n, k = self.extents
        return f"matmul {f'{batch} of ' * (batch != 1)}{m}x{n}x{k}, {self._types()}"


class Window(Record, frozen=True):
    """How a filter slides along one axis of an image."""

    stride: Count = 1
    dilation: Count = 1
    before: int = 0
    after: int = 0

    def positions(self, extent: int, taps: int) -> int:
        return (extent + self.before + self.after - (taps - 1) * self.dilation - 1) // self.stride + 1

    def reach(self, positions: Number, taps: int) -> Number:
        """The extent of the image that so many adjacent positions read."""
        return (positions - 1) * self.stride + (taps - 1) * self.dilation + 1

    def source(self, position: Any, tap: Any) -> Any:
        """The index in the image under a tap of the filter. Outside the image it is padding."""
        return position * self.stride + tap * self.dilation - self.before


class Conv(Contraction, frozen=True, tag="conv"):
    """`a` is the images (N, C, H, W), `b` the filters (K, C / groups, R, S), `out` is (N, K, P, Q)."""

    vertical: Window = Window()
    horizontal: Window = Window()
    groups: Count = 1

    def __post_init__(self) -> None:
        (images, channels, height, width), (filters, _, r, s) = self.a.shape, self.b.shape
        p, q = self.vertical.positions(height, r), self.horizontal.positions(width, s)
        self._check_shapes((filters, channels // self.groups, r, s), (images, filters, p, q))

    @property
    def extents(self) -> tuple[int, int, int, int]:
        images, filters, p, q = self.out.shape
        return self.groups, images * p * q, filters // self.groups, prod(self.b.shape[1:])

    def __str__(self) -> str:
        images, filters = ("x".join(map(str, tensor.shape)) for tensor in (self.a, self.b))
        stride = f"{self.vertical.stride}x{self.horizontal.stride}"
        groups = f", {self.groups} groups" * (self.groups != 1)
        return f"conv {images} with {filters}, stride {stride}{groups}, {self._types()}"


Problem: TypeAlias = Matmul | Conv
