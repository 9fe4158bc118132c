"""ONNX's operators that make constants, or move elements without changing them."""

from itertools import accumulate, pairwise
from math import prod
from typing import Any

import numpy as np

from tilewright.dtypes import FLOATS, DType
from tilewright.errors import InputError
from tilewright.frontends.onnx.context import Context, Integers, operator
from tilewright.frontends.onnx.source import Unsupported
from tilewright.graph import operators
from tilewright.graph.builder import Operand, broadcast_shapes, full
from tilewright.graph.checks import Bounds
from tilewright.graph.constants import constant
from tilewright.graph.size_values import of_sizes
from tilewright.graph.views import View
from tilewright.ops.tensor import ceil_div
from tilewright.scalar.expr import Expr, apply
from tilewright.scalar.functions import FUNCTIONS
from tilewright.sizes import is_open

_MOST_RANGE = 1 << 28


@operator("Constant")
def _constant(c: Context, **attribute: Any) -> View:
    ((name, value),) = attribute.items()
    if not name.startswith(("value_int", "value_float")) and name != "value":
        raise Unsupported(name)
    return value if name == "value" else constant(np.array(value, np.int64 if "int" in name else np.float32))


@operator("ConstantOfShape")
def _constant_of_shape(c: Context, shape: View, value: View | None = None) -> View:
    return (value.with_axes([]) if value else full((), 0, DType.f32)).broadcast(tuple(c.integers(shape)))


@operator("Identity")
def _identity(c: Context, x: View) -> View:
    return x


@operator("Shape")
def _shape(c: Context, x: View, start: int = 0, end: int | None = None) -> View:
    return of_sizes(x.shape[start:end], [len(x.shape[start:end])])


@operator("Size")
def _size(c: Context, x: View) -> View:
    return of_sizes([x.size], ())


@operator("Range")
def _range(c: Context, *bounds: View, stash_type: int = 1) -> View:
    dtype = bounds[0].dtype
    if dtype in FLOATS and not all(each.is_constant or each.buffer.sizes for each in bounds):
        return _computed_range(c, *bounds)
    (start,), (limit,), (step,) = map(c.numbers, bounds)
    if not is_open(start, limit, step):
        _check_range((limit - start) / step)
        return constant(np.arange(start, limit, step).astype(dtype.numpy))
    if any(isinstance(each, float) and not each.is_integer() for each in (start, limit, step)):
        return _computed_range(c, *bounds)
    start, limit, step = (each if is_open(each) else int(each) for each in (start, limit, step))
    _check_range(count := max(ceil_div(limit - start, step), 0))
    return operators.progression(c.g, start, step, count, dtype)


def _computed_range(c: Context, *bounds: View) -> View:
    def length(start: Expr, limit: Expr, step: Expr) -> Expr:
        return apply("max", FUNCTIONS["ceil"]((limit - start) / step), 0)

    def widened(*bounds: View) -> list[View]:
        return [c.g.cast(c.g.reshape(each, [1]), DType.f64) for each in bounds]

    (count,) = c.extents(lambda *bounds: c.g.map(length, *widened(*bounds), dtype=DType.i64), *bounds)
    _check_range(count)
    start, _, step = widened(*bounds)
    return operators.progression(c.g, start, step, count, bounds[0].dtype)


def _check_range(count: float) -> None:
    if count > _MOST_RANGE:
        raise InputError(f"a range of {float(count):,.0f} elements is over the limit of {_MOST_RANGE:,}")


@operator("Reshape")
def _reshape(c: Context, x: View, shape: Integers, allowzero: int = 0) -> View:
    return c.g.reshape(x, [e if e or allowzero else x.shape[axis] for axis, e in enumerate(c.integers(shape))])


@operator("Flatten")
def _flatten(c: Context, x: View, axis: int = 1) -> View:
    return c.g.reshape(x, (prod(x.shape[:axis]), prod(x.shape[axis:])))


@operator("Squeeze")
def _squeeze(c: Context, x: View, axes: Integers = None) -> View:
    ones = [axis for axis, extent in enumerate(x.shape) if extent == 1]
    chosen = ones if axes is None else [x.axis(axis) for axis in c.axes(axes)]
    if not set(chosen) <= set(ones):
        raise InputError(f"axes {chosen} of shape {x.shape} are not all of one element")
    return x.without(chosen)


@operator("Unsqueeze")
def _unsqueeze(c: Context, x: View, axes: Integers) -> View:
    return x.unsqueeze(*c.axes(axes))


@operator("Transpose")
def _transpose(c: Context, x: View, perm: Integers = None) -> View:
    return x.permute(c.axes(perm) or range(x.rank)[::-1])


@operator("Expand")
def _expand(c: Context, x: View, shape: View) -> View:
    return x.broadcast(broadcast_shapes(x.shape, c.integers(shape)))


@operator("Tile")
def _tile(c: Context, x: View, repeats: View) -> View:
    return operators.tile(c.g, x, c.integers(repeats))


@operator("Concat")
def _concat(c: Context, *parts: View, axis: int = 1) -> View:
    return c.g.concat(parts, axis)


@operator("Split")
def _split(c: Context, x: View, split: Integers = None, axis: int = 0, num_outputs: int = 0) -> list[View]:
    count, extent = num_outputs or c.outputs, x.shape[x.axis(axis)]
    sizes = c.integers(split)
    if sizes and (sum(sizes) != extent or any(size < 0 for size in sizes)):
        raise InputError(f"parts of {sizes} do not add up to {extent}")
    ends = accumulate(sizes or [ceil_div(extent, count)] * count, initial=0)
    return [x.slice(axis, start, stop) for start, stop in pairwise(ends)]


@operator("Slice")
def _slice(
    c: Context, x: View, starts: Integers, ends: Integers, axes: Integers = None, steps: Integers = None
) -> View:
    firsts = c.integers(starts)
    bounds = zip(
        c.axes(axes) or range(len(firsts)),
        firsts,
        c.integers(ends),
        c.integers(steps) or [1] * len(firsts),
        strict=True,
    )
    for axis, start, stop, step in bounds:
        x = x.slice(axis, max(start, -x.shape[x.axis(axis)]), stop, step)
    return x


@operator("Pad")
def _pad(
    c: Context, x: View, pads: Integers, value: Operand | None = None, axes: Integers = None, mode: str = "constant"
) -> View:
    amounts, chosen = c.integers(pads), c.axes(axes) or range(x.rank)
    for axis, before, after in zip(chosen, amounts[: len(chosen)], amounts[len(chosen) :], strict=True):
        x = operators.pad(c.g, x, axis, before, after, mode, value or 0)
    return x


@operator("Gather")
def _gather(c: Context, x: View, indices: View, axis: int = 0) -> View:
    if (indices.is_constant or indices.buffer.sizes) and indices.size == 1:
        c.g.check(indices, Bounds(x.shape[x.axis(axis)], from_end=True))
        picked = x.select(axis, *c.integers(indices))
        return picked.unsqueeze(*range(x.axis(axis), x.axis(axis) + indices.rank))
    return operators.take(c.g, x, axis, [operators.checked(c.g, indices, x.shape[x.axis(axis)])])


@operator("GatherElements")
def _gather_elements(c: Context, x: View, indices: View, axis: int = 0) -> View:
    return operators.take_along(c.g, x, axis, operators.checked(c.g, indices, x.shape[x.axis(axis)]))


@operator("GatherND")
def _gather_nd(c: Context, x: View, indices: View, batch_dims: int = 0) -> View:
    batch = [operators.along(operators.counting(x.shape[axis]), axis, indices.rank - 1) for axis in range(batch_dims)]
    given = [operators.checked(c.g, indices.select(-1, i), x.shape[batch_dims + i]) for i in range(indices.shape[-1])]
    return operators.take(c.g, x, 0, [*batch, *given])


@operator("ScatterND")
def _scatter_nd(c: Context, x: View, indices: View, updates: View, reduction: str = "none") -> View:
    """Exporters write an assignment to a slice this way. With the indices known, it is a gather from old and new."""
    if reduction != "none" or not indices.is_constant or indices.is_open or x.is_open:
        raise Unsupported
    sources = np.arange(x.size).reshape(x.shape)
    sources[tuple(np.moveaxis(c.value(indices), -1, 0))] = x.size + np.arange(updates.size).reshape(updates.shape)
    both = c.g.concat([c.g.reshape(part, [part.size]) for part in (x, updates)], 0)
    return operators.take(c.g, both, 0, [constant(sources)])


@operator("Trilu")
def _triangle(c: Context, x: View, k: View | None = None, upper: int = 1) -> View:
    return operators.triangle(c.g, x, sum(c.integers(k)), bool(upper))


@operator("DepthToSpace")
def _depth_to_space(c: Context, x: View, blocksize: int, mode: str = "DCR") -> View:
    (n, _, h, w), b = x.shape, blocksize
    if mode == "DCR":
        blocks = c.g.reshape(x, (n, b, b, -1, h, w)).permute((0, 3, 4, 1, 5, 2))
    else:
        blocks = c.g.reshape(x, (n, -1, b, b, h, w)).permute((0, 1, 4, 2, 5, 3))
    return c.g.reshape(blocks, (n, -1, h * b, w * b))


@operator("SpaceToDepth")
def _space_to_depth(c: Context, x: View, blocksize: int, mode: str = "DCR") -> View:
    (n, channels, h, w), b = x.shape, blocksize
    blocks = c.g.reshape(x, (n, channels, h // b, b, w // b, b))
    return c.g.reshape(
        blocks.permute((0, 3, 5, 1, 2, 4) if mode == "DCR" else (0, 1, 3, 5, 2, 4)), (n, -1, h // b, w // b)
    )
