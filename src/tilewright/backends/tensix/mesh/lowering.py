"""From a graph's nodes to operators, and their order. A convolution becomes a copy of its windows and a matmul."""

from collections import defaultdict, deque
from collections.abc import Iterable, Sequence
from functools import partial
from math import ceil, prod
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tilewright.backends.tensix.formats import TILE
from tilewright.backends.tensix.mesh.operators import Arrays, Dataflow, Operator, Read, Role, Tensor
from tilewright.backends.tensix.mesh.work import work_of
from tilewright.dtypes import FLOATS
from tilewright.errors import PlanError
from tilewright.graph.constants import run_map
from tilewright.graph.nodes import Contraction, Graph, Map
from tilewright.graph.views import Buffer, View
from tilewright.scalar.meaning import evaluate
from tilewright.tiling import tensor as strided
from tilewright.tiling.problem import Window
from tilewright.tiling.tensor import ceil_div

Shape = tuple[int, int, int]
_CHANNELS_LAST = (0, 2, 3, 1)


def _by_stride(view: View, axes: Iterable[int]) -> list[int]:
    return sorted((axis for axis in axes if view.strides[axis]), key=lambda axis: -abs(view.strides[axis]))


def _along(view: View, axes: Iterable[int]) -> View:
    return view.with_axes([view.axes[axis] for axis in axes])


def _as_matrix(view: View) -> tuple[View, Shape]:
    """Its distinct elements in the order of memory. The fastest axes are columns, until they fill a tile."""
    view, columns = _along(view, _by_stride(view, range(view.rank))), 1
    for extent in reversed(view.shape):
        columns *= extent if columns < TILE else 1
    return view, (1, view.size // columns, columns)


def _drift(view: View, ordered: int) -> tuple[float, float]:
    """How far a walk over the first `ordered` axes falls behind and runs ahead of an even walk through the buffer."""
    behind = ahead = view.offset / view.buffer.size
    pace = 1.0
    for axis, (extent, stride) in enumerate(view.axes):
        pace = pace / extent if axis < ordered else 0
        gain = (extent - 1) * (stride / view.buffer.size - pace)
        behind, ahead = behind + min(gain, 0), ahead + max(gain, 0)
    return behind, ahead


def _halo(made: View, read: View, ordered: int) -> float:
    (made_behind, made_ahead), (behind, ahead) = _drift(made, made.rank), _drift(read, ordered)
    return round(max(ahead - made_behind, made_ahead - behind), 9)


def _is_broadcast(view: View) -> bool:
    """Repeats along the fastest axes do not count, as they use a tile again at once."""
    return any(any(view.strides[axis:]) for axis in view.repeats)


def _widened(array: NDArray[Any], view: View) -> NDArray[Any]:
    return array.astype(np.float32 if view.dtype in FLOATS else np.int64)


def _multiply(node: Contraction, left: View, right: View, shape: Shape, arrays: Arrays) -> None:
    a, b = (_widened(arrays(view), view) for view in (left, right))
    if node.windows:
        (images, filters, p, q), (groups, rows, columns) = node.out.shape, shape
        sums = a.reshape(groups, rows, -1) @ b.reshape(-1, groups, columns).swapaxes(0, 1)
        sums = sums.swapaxes(0, 1).reshape(images, p, q, filters).transpose(0, 3, 1, 2)
    else:
        sums = a @ b
    with np.errstate(all="ignore"):
        result = evaluate(node.expr, sums, [_widened(arrays(view), view) for view in node.operands])
        np.copyto(arrays(node.out), result, casting="unsafe")


def _copy_windows(node: Contraction, windows: Sequence[Window], out: View, arrays: Arrays) -> None:
    (_, channels, r, s), (images, _, p, q) = node.b.shape, node.out.shape
    padded = np.pad(arrays(node.a), [(0, 0), (0, 0), *((max(w.before, 0), max(w.after, 0)) for w in windows)])
    ys, xs = (
        window.source(np.arange(positions)[:, None], np.arange(taps)) + max(window.before, 0)
        for window, positions, taps in zip(windows, (p, q), (r, s), strict=True)
    )
    taken = padded[:, :, ys[:, None, :, None], xs[None, :, None, :]].reshape(images, -1, channels, p, q, r, s)
    arrays(out)[...] = taken.transpose(1, 0, 3, 4, 5, 6, 2).reshape(out.shape)


def _sweep(node: Map, arrays: Arrays) -> None:
    run_map(node, arrays(node.out), [arrays(view) for view in node.operands])


class _Lowering:
    def __init__(self) -> None:
        self.operators: list[Operator] = []
        self.tensors: dict[str, Tensor] = {}
        self.parts: dict[Buffer, list[Tensor]] = defaultdict(list)
        self.z_major: dict[Tensor, View] = {}

    def tensor(self, name: str, view: View, shape: Shape) -> Tensor:
        unique, number = name, 1
        while unique in self.tensors:
            unique = f"{name}#{(number := number + 1)}"
        self.tensors[unique] = tensor = Tensor(unique, view, shape)
        if not tensor.is_constant:
            self.parts[view.buffer].append(tensor)
        return tensor

    def reads(self, view: View, role: Role, ordered: int, halo: float = 0, shape: Shape | None = None) -> list[Read]:
        """`view` has its axes in the order in which the operator walks them, and `shape` if it is a weight."""
        if not view.size:
            return []
        distinct = view.tensor.distinct_bytes // view.dtype.itemsize
        taken = min(distinct, prod(view.shape[:ordered])) if role == "table" else distinct
        is_broadcast = role == "side" and _is_broadcast(view)
        if view.is_constant:
            tensor = self.tensor(view.buffer.name, *((view, shape) if shape else _as_matrix(view)))
            return [Read(tensor, role, ceil(tensor.nbytes * taken / distinct), is_broadcast=is_broadcast)]
        parts, reads = self.parts[view.buffer], []
        share = min(1, taken / sum(part.view.size for part in parts))
        for part in parts:
            orders = part.view, self.z_major.get(part, part.view)
            strays = (1 if role in ("right", "table") else halo + _halo(made, view, ordered) for made in orders)
            plain, z_major = (each if each < 0.5 else 1 for each in strays)
            reads.append(Read(part, role, ceil(part.nbytes * share), plain, z_major, is_broadcast))
        return reads

    def add(self, operator: Operator) -> None:
        operator.out.producer = operator
        for tensor in dict.fromkeys(read.tensor for read in operator.reads):
            tensor.consumers.append(operator)
        self.operators.append(operator)

    def map(self, node: Map) -> None:
        row = [axis for axis in node.row_axes if node.out.strides[axis]]
        kept = _by_stride(node.out, (axis for axis in range(node.out.rank) if axis not in row)) + row
        view, shape = _as_matrix(node.out)
        if row:
            view, columns = _along(node.out, kept), prod(node.out.shape[axis] for axis in row)
            shape = (1, view.size // columns, columns)
        out, reads = self.tensor(node.name, view, shape), []
        for operand in node.operands:
            walked = _along(operand, [*kept, *(axis for axis in range(operand.rank) if axis not in kept)])
            reads += self.reads(walked, "table" if operand.rank > node.out.rank else "side", len(kept))
        work = work_of(node.expr, out.tiles[2] if row else 1, node.out.size / view.size)
        self.add(
            Operator(
                out.name, "reduce" if node.row_axes else "map", out, reads, work, partial(_sweep, node), 0, bool(row)
            )
        )

    def windows(self, node: Contraction, windows: Sequence[Window], shape: Shape) -> View:
        """The left operand: one row for each output pixel."""
        images = node.a.permute(_CHANNELS_LAST)
        if node.b.shape[2:] == (1, 1) and node.groups == 1 and all(window == Window() for window in windows):
            return images
        view = View.allocate(node.name, strided.Tensor.dense(node.a.dtype, shape))
        reach = node.b.shape[2] * windows[0].dilation / (images.shape[0] * images.shape[1])
        reads = self.reads(images, "side", 4, reach if node.groups == 1 else 1)
        out = self.tensor(f"{node.name}.windows", view, shape)
        self.add(Operator(out.name, "windows", out, reads, {}, partial(_copy_windows, node, windows, view)))
        return view

    def contraction(self, node: Contraction) -> None:
        batch, m, n, k = node.problem.extents
        order, view, left, right = range(4), node.out, node.a, node.b.swap()
        sides = [side.permute(_CHANNELS_LAST if node.windows else order) for side in node.operands]
        if node.windows:
            left, right = self.windows(node, node.windows, (batch, m, k)), node.b.permute((2, 3, 1, 0))
            *pixels, (_, step) = view.permute(_CHANNELS_LAST).axes
            view, weights = view.with_axes([(batch, n * step), *pixels, (n, step)]), (1, k, batch * n)
            stored = right
        else:
            stored = _along(right, [*(axis for axis in (0, 1) if right.strides[axis]), 2, 3])
            weights = (prod(stored.shape[:-2]), k, n)
        out = self.tensor(node.name, view, (batch, m, n))
        self.z_major[out] = view.permute((1, 2, 3, 0, 4) if node.windows else (2, 0, 1, 3))
        reads = self.reads(left, "left", left.rank) + self.reads(stored, "right", stored.rank, shape=weights)
        reads += [read for side in sides for read in self.reads(side, "side", 4)]
        compute = partial(_multiply, node, left, right, out.shape)
        self.add(Operator(out.name, "matmul", out, reads, work_of(node.expr), compute, ceil_div(k, TILE) or 1))


def _scheduled(operators: Sequence[Operator], inputs: Iterable[Tensor]) -> list[Operator]:
    """Breadth first from the inputs. What an operator still lacks goes just before it, and windows by their matmul."""
    position = {operator: index for index, operator in enumerate(operators)}
    waiting, order = deque(user for tensor in inputs for user in tensor.consumers), dict[Operator, None]()
    for last in operators:
        waiting.append(last)
        while waiting:
            first = waiting.popleft()
            lacking, unseen = set[Operator](), list(first.out.consumers if first.kind == "windows" else [first])
            while unseen:
                if (operator := unseen.pop()) not in order and operator not in lacking:
                    lacking.add(operator)
                    unseen += [read.tensor.producer for read in operator.reads if read.tensor.producer]
            for operator in sorted(lacking, key=position.__getitem__):
                order[operator] = None
                waiting += operator.out.consumers
    return list(order)


def lower(graph: Graph) -> Dataflow:
    lowering = _Lowering()
    inputs = [lowering.tensor(name, *_as_matrix(view)) for name, view in graph.inputs.items() if view.size]
    for node in graph.nodes:
        if not isinstance(node, Map | Contraction):
            raise PlanError(f"{node.name} is {node.operator}, which the mesh has no operator for")
        if node.out.size:
            lowering.map(node) if isinstance(node, Map) else lowering.contraction(node)
    for view in graph.outputs.values():
        for tensor in lowering.parts[view.buffer]:
            tensor.is_output = True
    return Dataflow(_scheduled(lowering.operators, inputs), [*lowering.tensors.values()], graph.inputs, graph.outputs)
