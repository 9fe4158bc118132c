"""Values that are known before a run. Folding only records a recipe, so planning never touches the weights."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from graphlib import TopologicalSorter
from hashlib import blake2b
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tilewright.dtypes import FLOATS, DType, parse_dtype
from tilewright.graph.nodes import Graph, Map
from tilewright.graph.views import Buffer, Constant, View
from tilewright.ops.tensor import Tensor
from tilewright.scalar.expr import READS, REDUCTIONS, Expr, fold
from tilewright.scalar.meaning import OPERATIONS

_STRIP_ELEMENTS = 1 << 18
_SMALL_BYTES = 1 << 16  # such values are named by their content, and kept once computed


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


def recipe_of(buffer: Buffer) -> Sequence[Map]:
    known = buffer.constant
    return known.recipe if isinstance(known, Folded) and not known.load else ()


def _ingredients(buffer: Buffer) -> set[Buffer]:
    return {view.buffer for step in recipe_of(buffer) for view in step.operands}


def elements_of(wanted: Buffer) -> NDArray[Any]:
    """A recipe may be of any depth. Each value on the way is dropped after its last use."""
    needs: dict[Buffer, set[Buffer]] = {}
    pending = [wanted]
    while pending:
        if (buffer := pending.pop()) not in needs:
            needs[buffer] = _ingredients(buffer)
            pending += needs[buffer]
    uses = Counter(each for needed in needs.values() for each in needed)
    values: dict[Buffer, NDArray[Any]] = {}
    for buffer in TopologicalSorter(needs).static_order() if needs[wanted] else [wanted]:
        known = buffer.constant
        assert known is not None
        values[buffer] = elements = known.load() if known.load else np.zeros(buffer.size, buffer.dtype.numpy)
        for step in recipe_of(buffer):
            _run_in_strips(step, array_of(step.out, elements), [array_of(x, values[x.buffer]) for x in step.operands])
        if buffer.nbytes <= _SMALL_BYTES:
            known.load = elements.view
        for each in needs[buffer]:
            uses[each] -= 1
            if not uses[each]:
                del values[each]
    return values[wanted]


def value_of(view: View) -> NDArray[Any]:
    return array_of(view, elements_of(view.buffer))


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
            terms = np.broadcast_to(args[0], out.shape)
            total_type = np.float64 if node.op == "row_sum" and terms.dtype == real else None
            return combine.reduce(terms, step.row_axes, total_type, keepdims=True).astype(terms.dtype)
        others: dict[str, Any] = {
            "const": partial(real, node.value),
            **dict.fromkeys(("int", "size"), lambda: np.int64(int(node.index))),
            "to_real": real,
        }
        return (others.get(node.op) or OPERATIONS[node.op])(*args)

    with np.errstate(all="ignore"):
        result = operands[step.expr.index] if step.expr.op == "tensor" else fold(step.expr, visit)
        np.copyto(out, result, casting="unsafe")


def _run_in_strips(step: Map, out: NDArray[Any], operands: Sequence[NDArray[Any]]) -> None:
    """On all cores, and with each strip's temporaries in a cache."""
    axes = [axis for axis in range(out.ndim) if axis not in step.row_axes and out.strides[axis] and out.shape[axis] > 1]
    if not axes or out.size <= _STRIP_ELEMENTS:
        return run_map(step, out, operands)
    axis = max(axes, key=out.strides.__getitem__)
    height = max(1, _STRIP_ELEMENTS * out.shape[axis] // out.size)

    def run(first: int) -> None:
        strip = *[slice(None)] * axis, slice(first, first + height)
        run_map(step, out[strip], [operand[strip] for operand in operands])

    with ThreadPoolExecutor() as threads:
        list(threads.map(run, range(0, out.shape[axis], height)))
    return None


def check_inputs(graph: Graph, inputs: Mapping[str, NDArray[Any]]) -> None:
    """Runs in NumPy those of a graph's checks that read only its inputs."""
    given = {graph.inputs[name].buffer: (graph.inputs[name], array) for name, array in inputs.items()}
    for node in graph.nodes:
        if isinstance(node, Map) and (check := node.out.buffer.fault) and node.operands[0].buffer in given:
            (operand,), (whole, array) = node.operands, given[node.operands[0].buffer]
            elements, blamed = np.zeros(whole.buffer.size, array.dtype), np.zeros(operand.shape, np.int64)
            array_of(whole, elements)[...] = array
            run_map(node, blamed, [array_of(operand, elements)])
            if blamed.any():
                raise check.error(blamed[blamed != 0][0])
