"""Small tensors of sizes, such as shapes. Arithmetic on them is done while importing, and takes no launch."""

import operator
from collections.abc import Callable, Sequence
from functools import reduce
from itertools import product
from typing import Any

import numpy as np

from tilewright.dtypes import DType
from tilewright.graph.constants import constant, elements_of
from tilewright.graph.nodes import Map
from tilewright.graph.views import Buffer, View
from tilewright.layout.core import quotient
from tilewright.ops.tensor import Tensor
from tilewright.scalar.expr import READS, REDUCTIONS, Expr, nodes
from tilewright.sizes import is_open

MOST_SIZES = 64
_LIMITS = {DType.i64: 1 << 63, DType.i32: 1 << 31, DType.bool: 2}
_EXACT = {DType.f32: 1 << 24, DType.f64: 1 << 53}
_OPERATIONS: dict[str, Callable[..., Any]] = {
    **{name: getattr(operator, name) for name in ("add", "sub", "mul", "abs")},
    "max": max,
    "min": min,
    "quotient": lambda x, y: quotient(x, y) if y else 0,
    "remainder": lambda x, y: x - quotient(x, y) * y if y else 0,
    "less": lambda x, y: int(x < y),
    "at_most": lambda x, y: int(x <= y),
    "equal": lambda x, y: int(x == y),
    "select": lambda condition, x, y: x if condition else y,
    **{name: lambda x, y, name=name: getattr(operator, f"__{name}__")(int(x), int(y)) for name in ("and", "or", "xor")},
}


def of_sizes(values: Sequence[int], shape: Sequence[int], dtype: DType = DType.i64) -> View:
    """A constant, unless one of them is open."""
    if not is_open(*values):
        return constant(np.array(values, dtype.numpy).reshape(shape))
    buffer = Buffer("sizes", dtype, len(values), sizes=tuple(values))
    return View(buffer, (), ()).with_axes(Tensor.dense(dtype, shape).axes)


def _is_small(view: View) -> bool:
    is_fixed = not view.is_open and not is_open(view.buffer.size)
    return is_fixed and view.dtype in _LIMITS and max(view.size, view.buffer.size) <= MOST_SIZES


def _place(view: View, index: Sequence[int]) -> int:
    return view.offset + sum(map(operator.mul, index, view.strides))


def _elements(buffer: Buffer) -> Sequence[int]:
    return buffer.sizes or [int(element) for element in elements_of(buffer)]


def sizes_in(view: View) -> list[int] | None:
    """Its integers in order, if they follow from the sizes alone."""
    if not view.buffer.sizes:
        return None
    sizes = [view.buffer.sizes[_place(view, index)] for index in product(*map(range, view.shape))]
    limit = _LIMITS.get(view.dtype) or _EXACT.get(view.dtype, 0)
    return sizes if all(-limit <= size < limit for size in sizes) else None


def _value(writer: Map, node: Expr, index: Sequence[int], elements: Sequence[Sequence[int]]) -> Any:
    if node.op in REDUCTIONS:
        row = (range(e) if axis in writer.row_axes else [index[axis]] for axis, e in enumerate(writer.out.shape))
        terms = (_value(writer, node.args[0], each, elements) for each in product(*row))
        return reduce(_OPERATIONS[REDUCTIONS[node.op]], terms)
    args = [_value(writer, arg, index, elements) for arg in node.args]
    if node.op in READS:
        view = writer.operands[node.index]
        lookups = (int(max(0, min(arg, limit - 1))) for arg, limit in zip(args, view.shape[len(index) :], strict=True))
        return elements[node.index][_place(view, [*index, *lookups])]
    if not args:
        return node.index
    result = args[0] if node.op == "as_i32" else _OPERATIONS[node.op](*args)
    limit = _LIMITS[DType.i32 if node.op == "as_i32" else DType.i64]
    if not -limit <= result < limit:
        raise OverflowError
    return result


def computed_sizes(writers: Sequence[Map]) -> list[int] | None:
    """All that they write into their buffer. None if that needs data, reals or wrapping, and so a kernel."""
    known = {"int", "size", "as_i32", *READS, *REDUCTIONS, *_OPERATIONS}
    for writer in writers:
        is_given = all((view.buffer.sizes or view.buffer.constant) and _is_small(view) for view in writer.operands)
        terms = nodes(writer.expr)
        if not (is_given and _is_small(writer.out) and len(terms) <= 16 and all(n.op in known for n in terms)):
            return None
    values, limit = [0] * writers[0].out.buffer.size, _LIMITS[writers[0].out.dtype]
    try:
        for writer in writers:
            elements, out = [_elements(view.buffer) for view in writer.operands], writer.out
            for index in product(*(range(extent if stride else 1) for extent, stride in out.axes)):
                values[_place(out, index)] = _value(writer, writer.expr, index, elements)
    except OverflowError:
        return None
    return values if all(-limit <= value < limit for value in values) else None
