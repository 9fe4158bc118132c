"""From a graph's nodes to operators. A convolution becomes a copy of its windows and a matmul."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from itertools import chain, count
from math import ceil, prod

from tilewright.backends.tensix.formats import TILE, Format
from tilewright.errors import PlanError
from tilewright.graph.nodes import ContractionNode, Graph, Map
from tilewright.graph.views import Buffer, View
from tilewright.mesh.jobs import Mapped, Windows, product_job
from tilewright.mesh.operators import Dataflow, Kind, MeshTensor, Operator, Read, Role
from tilewright.mesh.scheduler import breadth_first
from tilewright.mesh.work import work_of
from tilewright.ops import tensor as strided
from tilewright.ops.conv import CHANNELS_LAST, Window
from tilewright.ops.tensor import ceil_div

Shape = tuple[int, int, int]
_WIDEST_HALO = 0.5  # a reader that strays further waits for the whole tensor


def _by_stride(view: View, axes: Iterable[int]) -> list[int]:
    return sorted((axis for axis in axes if view.strides[axis]), key=lambda axis: -abs(view.strides[axis]))


def _along(view: View, axes: Iterable[int]) -> View:
    return view.with_axes([view.axes[axis] for axis in axes])


def _as_matrix(view: View) -> tuple[View, Shape]:
    """Its distinct elements in the order of memory. The fastest axes are columns, until they fill a tile."""
    view, columns = _along(view, _by_stride(view, range(view.rank))), 1
    for extent in reversed(view.shape):
        if columns < TILE:
            columns *= extent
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
    """The share of a buffer by which its reader may be out of step with its maker."""
    (made_behind, made_ahead), (behind, ahead) = _drift(made, made.rank), _drift(read, ordered)
    return round(max(ahead - made_behind, made_ahead - behind), 9)


def _is_broadcast(view: View) -> bool:
    """Repeats along the fastest axes do not count, as they use a tile again at once."""
    return any(any(view.strides[axis:]) for axis in view.repeats)


class _Lowering:
    """Several operators may write `parts` of one buffer. `z_major` is a matmul's output, walked in that order."""

    def __init__(self, weight_formats: Mapping[str, Format]) -> None:
        self.weight_formats = weight_formats
        self.operators: list[Operator] = []
        self.tensors: dict[str, MeshTensor] = {}
        self.parts: dict[Buffer, list[MeshTensor]] = defaultdict(list)
        self.z_major: dict[MeshTensor, View] = {}

    def tensor(self, name: str, view: View, shape: Shape) -> MeshTensor:
        names = chain([name], (f"{name}#{number}" for number in count(2)))
        unique = next(each for each in names if each not in self.tensors)
        self.tensors[unique] = tensor = MeshTensor(unique, view, shape)
        if not tensor.is_constant:
            self.parts[view.buffer].append(tensor)
        return tensor

    def reads(
        self,
        view: View,
        role: Role,
        ordered: int,
        halo: float = 0,
        shape: Shape | None = None,
        format: Format | None = None,
    ) -> list[Read]:
        """One for each part of the buffer. The operator walks the first `ordered` axes of `view` as it goes.

        A weight comes with its `shape`, and perhaps a `format`.
        """
        if not view.size:
            return []
        distinct = view.tensor.distinct_bytes // view.dtype.itemsize
        taken = min(distinct, prod(view.shape[:ordered])) if role == "table" else distinct
        is_broadcast = role == "side" and _is_broadcast(view)
        if view.is_constant:
            tensor = self.tensor(view.buffer.name, *((view, shape) if shape else _as_matrix(view)))
            tensor.format = format
            return [Read(tensor, role, ceil(tensor.nbytes * taken / distinct), is_broadcast=is_broadcast)]
        parts, reads = self.parts[view.buffer], []
        share = min(1, taken / sum(part.view.size for part in parts))
        for part in parts:
            orders = part.view, self.z_major.get(part, part.view)
            strays = (1 if role in ("right", "table") else halo + _halo(made, view, ordered) for made in orders)
            plain, z_major = (each if each < _WIDEST_HALO else 1 for each in strays)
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
        kind: Kind = "reduce" if node.row_axes else "map"
        self.add(Operator(out.name, kind, out, reads, work, Mapped(node), needs_whole_rows=bool(row)))

    def windows(self, node: ContractionNode, windows: Sequence[Window], shape: Shape) -> View:
        """The left operand: one row for each output pixel."""
        images = node.a.permute(CHANNELS_LAST)
        if node.b.shape[2:] == (1, 1) and node.groups == 1 and all(window == Window() for window in windows):
            return images
        view = View.allocate(node.name, strided.Tensor.dense(node.a.dtype, shape))
        reach = node.b.shape[2] * windows[0].dilation / (images.shape[0] * images.shape[1])
        reads = self.reads(images, "side", images.rank, reach if node.groups == 1 else 1)
        out = self.tensor(f"{node.name}.windows", view, shape)
        self.add(Operator(out.name, "windows", out, reads, {}, Windows(node, view)))
        return view

    def _matmul(self, node: ContractionNode, out: MeshTensor, left: View, right: View, reads: Sequence[Read]) -> None:
        job, depth = product_job(node, left, right), ceil_div(node.problem.extents[3], TILE)
        self.add(Operator(out.name, "matmul", out, reads, work_of(node.expr), job, depth or 1))

    def product(self, node: ContractionNode) -> None:
        """Its views have two axes of batch. The right operand is stored once, however often it is broadcast."""
        (batch, m, n, k), left, right = node.problem.extents, node.a, node.b.swap()
        stored = _along(right, [*(axis for axis in (0, 1) if right.strides[axis]), 2, 3])
        out = self.tensor(node.name, node.out, (batch, m, n))
        self.z_major[out] = node.out.permute((2, 0, 1, 3))
        reads = self.reads(left, "left", left.rank)
        reads += self.reads(
            stored,
            "right",
            stored.rank,
            shape=(prod(stored.shape[:-2]), k, n),
            format=self.weight_formats.get(out.name),
        )
        reads += [read for side in node.operands for read in self.reads(side, "side", side.rank)]
        self._matmul(node, out, left, right, reads)

    def convolution(self, node: ContractionNode, windows: Sequence[Window]) -> None:
        """Each group makes a matrix of pixels by filters."""
        groups, m, n, k = node.problem.extents
        left, right = self.windows(node, windows, (groups, m, k)), node.b.permute((2, 3, 1, 0))
        *pixels, (_, step) = node.out.permute(CHANNELS_LAST).axes
        out = self.tensor(node.name, node.out.with_axes([(groups, n * step), *pixels, (n, step)]), (groups, m, n))
        self.z_major[out] = out.view.permute((1, 2, 3, 0, 4))
        reads = self.reads(left, "left", left.rank) + self.reads(
            right, "right", right.rank, shape=(1, k, groups * n), format=self.weight_formats.get(out.name)
        )
        for side in node.operands:
            reads += self.reads(side.permute(CHANNELS_LAST), "side", side.rank)
        self._matmul(node, out, left, right, reads)


def lower(graph: Graph, weight_formats: Mapping[str, Format]) -> Dataflow:
    """The formats go by the names of operators."""
    lowering = _Lowering(weight_formats)
    inputs = [lowering.tensor(name, *_as_matrix(view)) for name, view in graph.inputs.items() if view.size]
    for node in graph.nodes:
        if not isinstance(node, Map | ContractionNode):
            raise PlanError(f"{node.name} is {node.operator}, which the mesh has no operator for")
        if not node.out.size or node.out.buffer.fault:  # the host checks indices
            continue
        if isinstance(node, Map):
            lowering.map(node)
        elif node.windows:
            lowering.convolution(node, node.windows)
        else:
            lowering.product(node)
    for view in graph.outputs.values():
        for tensor in lowering.parts[view.buffer]:
            tensor.is_output = True
    operators = breadth_first(lowering.operators, inputs)
    return Dataflow(operators, list(lowering.tensors.values()), graph.inputs, graph.outputs)
