"""ATen's operators that make constants, or move elements without changing them."""

from collections.abc import Sequence
from functools import partial
from itertools import accumulate, pairwise
from typing import Any

import numpy as np

from tilewright.dtypes import FLOATS, DType
from tilewright.frontends.pytorch.aten.table import AtenCall, operator, require
from tilewright.graph import operators
from tilewright.graph.builder import full
from tilewright.graph.constants import constant, value_of
from tilewright.graph.views import Sizes, View
from tilewright.graph.windows import add_at
from tilewright.ops.tensor import ceil_div
from tilewright.scalar.expr import Expr
from tilewright.sizes import is_open


@operator("alias clone detach lift_fresh_copy")
def _same(c: AtenCall, x: View, *dtype: Any, **storage: Any) -> View:
    return x


@operator("_assert_tensor_metadata")
def _nothing(c: AtenCall, *checked: Any, **when_traced: Any) -> None:
    return None


@operator("view _unsafe_view reshape squeeze squeeze.dim squeeze.dims unsqueeze")
def _reshape(c: AtenCall, x: View, *_: Any) -> View:
    return c.g.reshape(x, c.shape)


@operator("expand")
def _expand(c: AtenCall, x: View, *_: Any, implicit: bool = False) -> View:
    return x.broadcast(c.shape)


@operator("copy")
def _copy(c: AtenCall, _: View, source: View, non_blocking: bool = False) -> View:
    return source.broadcast(c.shape)


@operator("permute")
def _permute(c: AtenCall, x: View, order: Sizes) -> View:
    return x.permute(order)


@operator("t transpose.int")
def _transpose(c: AtenCall, x: View, first: int = 0, second: int = -1) -> View:
    return x.swap(first, second)


@operator("slice.Tensor")
def _slice(c: AtenCall, x: View, dim: int = 0, start: int | None = None, end: int | None = None, step: int = 1) -> View:
    return x.slice(dim, start, end, step)


@operator("select.int")
def _select(c: AtenCall, x: View, dim: int, index: int) -> View:
    return x.select(dim, index)


@operator("unfold")
def _unfold(c: AtenCall, x: View, dimension: int, size: int, step: int) -> View:
    require(x.rank)
    axes, axis = x.axes, x.axis(dimension)
    axes[axis] = c.shape[axis], x.strides[axis] * step
    return x.with_axes([*axes, (size, x.strides[axis])])


@operator("flip")
def _flip(c: AtenCall, x: View, dims: Sizes) -> View:
    for dim in dims if x.rank else ():
        x = x.flip(dim)
    return x


@operator("split.Tensor split_with_sizes")
def _split(c: AtenCall, x: View, sizes: int | Sizes, dim: int = 0) -> list[View]:
    sizes = [sizes] * max(1, ceil_div(x.shape[dim], max(sizes, 1))) if not isinstance(sizes, Sequence) else sizes
    return [x.slice(dim, start, stop) for start, stop in pairwise(accumulate(sizes, initial=0))]


@operator("cat")
def _cat(c: AtenCall, parts: Sequence[View], dim: int = 0) -> View:
    return c.g.concat([part for part in parts if part.size] or parts[:1], dim, c.dtype)


@operator("slice_scatter")
def _slice_scatter(
    c: AtenCall, x: View, part: View, dim: int = 0, start: int | None = None, end: int | None = None, step: int = 1
) -> View:
    require(step == 1 and part.size)
    before = x.slice(dim, 0, start or 0)
    return c.g.concat([before, part, x.slice(dim, before.shape[dim] + part.shape[dim], None)], dim, c.dtype)


@operator("select_scatter")
def _select_scatter(c: AtenCall, x: View, part: View, dim: int, index: int) -> View:
    return _slice_scatter(c, x, part.unsqueeze(dim), dim, index, index + 1 or None)


@operator("repeat")
def _repeat(c: AtenCall, x: View, repeats: Sizes) -> View:
    return operators.tile(c.g, x.unsqueeze(*range(len(repeats) - x.rank)), repeats)


def _pad(mode: str, c: AtenCall, x: View, amounts: Sizes, value: float = 0) -> View:
    for axis, (before, after) in enumerate(zip(amounts[::2], amounts[1::2], strict=True)):
        require(mode == "constant" or min(before, after) >= 0)
        x = operators.pad(c.g, x, ~axis, before, after, mode, value)
    return x


operator("constant_pad_nd")(partial(_pad, "constant"))
operator("reflection_pad1d reflection_pad2d")(partial(_pad, "reflect"))
operator("replication_pad1d replication_pad2d")(partial(_pad, "edge"))
operator("tril")(lambda c, x, diagonal=0: operators.triangle(c.g, x, diagonal, upper=False))
operator("triu")(lambda c, x, diagonal=0: operators.triangle(c.g, x, diagonal, upper=True))

operator("zeros zeros_like new_zeros _efficientzerotensor empty.memory_format empty_like new_empty")(
    lambda c, *_, **__: full(c.shape, 0, c.dtype)
)
operator("ones ones_like new_ones")(lambda c, *_, **__: full(c.shape, 1, c.dtype))


@operator("full full_like new_full scalar_tensor fill.Scalar")
def _full(c: AtenCall, *args: Any, **storage: Any) -> View:
    return value.broadcast(c.shape) if isinstance(value := args[-1], View) else full(c.shape, value, c.dtype)


@operator("arange arange.start arange.start_step")
def _arange(c: AtenCall, *bounds: Any, **storage: Any) -> View:
    is_whole = not any(isinstance(bound, float | View) for bound in bounds)
    require(c.dtype in FLOATS or is_whole)
    start, step = bounds[0] if bounds[1:] else 0, bounds[2] if bounds[2:] else 1
    if not is_open(start, step, c.shape) and not any(isinstance(bound, View) for bound in (start, step)):
        return constant((start + step * np.arange(c.shape[0])).astype(c.dtype.numpy))
    start, step = (int(each) if isinstance(each, float) and each.is_integer() else each for each in (start, step))
    is_fractional = any(isinstance(bound, float) for bound in (start, step))
    return operators.progression(c.g, start, step, c.shape[0], DType.f64 if is_fractional else c.dtype)


def _checked(c: AtenCall, index: View, x: View, axis: int) -> View:
    return operators.checked(c.g, index, x.shape[axis], from_end=False)


@operator("embedding")
def _embedding(c: AtenCall, table: View, indices: View, *for_gradients: Any) -> View:
    return operators.take(c.g, table, 0, [_checked(c, indices, table, 0)])


@operator("index_select")
def _index_select(c: AtenCall, x: View, dim: int, index: View) -> View:
    require(x.rank)
    return operators.take(c.g, x, dim, [c.g.reshape(_checked(c, index, x, dim), [index.size])])


@operator("index_copy")
def _index_copy(c: AtenCall, x: View, dim: int, index: View, source: View) -> View:
    require(x.rank and x.rank == source.rank and x.size and source.size and x.dtype is source.dtype)
    positions = c.g.reshape(_checked(c, index, x, dim), [index.size])
    return c.g.scatter(x, x.axis(dim), operators.along(positions, dim, x.rank), source)


@operator("gather")
def _gather(c: AtenCall, x: View, dim: int, index: View, sparse_grad: bool = False) -> View:
    require(x.rank and x.rank == index.rank)
    return operators.take_along(c.g, x, dim, _checked(c, index, x, dim))


def _index(is_trusted: bool, c: AtenCall, x: View, indices: Sequence[View | None]) -> View:
    given = {axis: index for axis, index in enumerate(indices) if index}
    require(all(index.dtype in (DType.i32, DType.i64) for index in given.values()))
    prepare = operators.from_front if is_trusted else operators.checked
    prepared, first = [prepare(c.g, index, x.shape[axis]) for axis, index in given.items()], min(given)
    if max(given) - first >= len(given):  # as in NumPy, axes that are indexed apart move to the front
        x, first = x.permute([*given, *(axis for axis in range(x.rank) if axis not in given)]), 0
    return operators.take(c.g, x, first, prepared)


operator("index.Tensor")(partial(_index, False))
operator("_unsafe_index.Tensor")(partial(_index, True))


@operator("_unsafe_index_put")
def _accumulate(c: AtenCall, x: View, indices: Sequence[View | None], terms: View, accumulate: bool = False) -> View:
    """The gradient of a resampling, whose indices are constants that each run along their own axis."""
    given = {axis: index for axis, index in enumerate(indices) if index}
    require(accumulate and c.dtype in FLOATS and terms.rank == x.rank and terms.size and not terms.is_open)
    require(list(given) == list(range(x.rank - len(given), x.rank)) and not x.is_open)
    sums = terms
    for axis, index in given.items():
        own = index.unsqueeze(*range(x.rank - index.rank))
        require(index.is_constant and index.dtype in (DType.i32, DType.i64) and not index.is_open)
        require(own.size == own.shape[axis] == terms.shape[axis])
        sums = add_at(c.g, sums, axis, value_of(own).ravel() % x.shape[axis], x.shape[axis])
    return c.map(Expr.__add__, x, sums)
