"""Values that are known before a run. Folding only records a recipe, so planning never touches the weights."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from hashlib import blake2b
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tilewright.dtypes import FLOATS, DType, parse_dtype
from tilewright.graph.nodes import Map
from tilewright.graph.views import Buffer, Constant, View
from tilewright.ops.tensor import Tensor
from tilewright.scalar.expr import READS, REDUCTIONS, Expr, fold
from tilewright.scalar.meaning import OPERATIONS

_SMALL_BYTES = 1 << 16  # such values are named by their content, and kept once computed
Values = dict[Buffer, NDArray[Any]]


@dataclass(eq=False)
class Folded(Constant):
    """Until it has a `load`, its elements are what the `recipe` writes."""

    recipe: Sequence[Map] = ()


def _digest(*parts: bytes) -> bytes:
    return blake2b(b"\0".join(parts), digest_size=16).digest()


def constant(array: Any, name: str = "constant") -> View:
    array = np.asarray(array, order="C")
    known = Constant(load=array.ravel)
    if array.nbytes <= _SMALL_BYTES:
        known.key = _digest(array.dtype.name.encode(), array.tobytes())
    return View.allocate(name, Tensor.dense(parse_dtype(array.dtype), array.shape), known)


def folded(recipe: Sequence[Map]) -> Constant:
    """What maps of constants write into one buffer."""

    def describe(view: View) -> tuple[object, ...]:
        return (view.buffer.constant and view.buffer.constant.key, view.dtype, *view[1:])

    steps = [(step.expr, step.row_axes, *map(describe, (step.out, *step.operands))) for step in recipe]
    return Folded(_digest(repr(steps).encode()), recipe=recipe)


def array_of(view: View, elements: NDArray[Any]) -> NDArray[Any]:
    strides = [stride * elements.itemsize for stride in view.strides]
    return np.lib.stride_tricks.as_strided(
        elements[view.offset :].view(f"V{elements.itemsize}"), view.shape, strides
    ).view(elements.dtype)


def elements_of(buffer: Buffer, values: Values | None = None) -> NDArray[Any]:
    known, values = buffer.constant, {} if values is None else values
    assert known is not None
    if buffer not in values:
        values[buffer] = elements = known.load() if known.load else np.zeros(buffer.size, buffer.dtype.numpy)
        for step in known.recipe if isinstance(known, Folded) and not known.load else ():
            run_map(step, array_of(step.out, elements), [value_of(view, values) for view in step.operands])
        if buffer.nbytes <= _SMALL_BYTES:
            known.load = elements.view
    return values[buffer]


def value_of(view: View, values: Values | None = None) -> NDArray[Any]:
    return array_of(view, elements_of(view.buffer, values))


def run_map(step: Map, out: NDArray[Any], operands: Sequence[NDArray[Any]]) -> None:
    """The meaning of a map, in NumPy."""
    real = np.float64 if any(view.dtype is DType.f64 for view in (step.out, *step.operands)) else np.float32

    def visit(node: Expr, args: list[Any]) -> Any:
        if node.op in READS:
            array = operands[node.index]
            if args:
                limits = array.shape[out.ndim :]
                lookups = (np.clip(index, 0, limit - 1) for index, limit in zip(args, limits, strict=True))
                array = array[(*np.indices(out.shape, sparse=True), *lookups)]
            return array.astype(real if step.operands[node.index].dtype in FLOATS else np.int64, copy=False)
        if node.op in REDUCTIONS:
            combine: Any = OPERATIONS[REDUCTIONS[node.op]]
            return combine.reduce(np.broadcast_to(args[0], out.shape), step.row_axes, keepdims=True)
        others: dict[str, Any] = {
            "const": partial(real, node.value),
            "int": partial(np.int64, node.index),
            "to_real": real,
        }
        return (others.get(node.op) or OPERATIONS[node.op])(*args)

    with np.errstate(all="ignore"):
        result = operands[step.expr.index] if step.expr.op == "tensor" else fold(step.expr, visit)
        np.copyto(out, result, casting="unsafe")
