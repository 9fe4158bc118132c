"""From a graph's nodes to operators. A convolution becomes a copy of its windows and a matmul."""

from collections import defaultdict
from collections.abc import Container, Iterable, Mapping, Sequence
from dataclasses import replace
from itertools import chain, count, product
from math import ceil, prod

from tilewright.backends.tensix.formats import TILE, Format
from tilewright.dtypes import FLOATS
from tilewright.errors import PlanError
from tilewright.graph.constants import value_of
from tilewright.graph.nodes import ContractionNode, Graph, Map
from tilewright.graph.views import Buffer, Constant, View
from tilewright.mesh.jobs import as_sums, by_group, map_job, product_job, windows_job
from tilewright.mesh.operators import Dataflow, HostWindows, Kind, MeshTensor, Operator, Read, Role
from tilewright.mesh.scheduler import breadth_first
from tilewright.mesh.sweeps import Walk, can_tile_sums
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


def _packed(view: View, order: Sequence[int] | None = None) -> View:
    """A constant as a dense buffer of its own, with its distinct elements in that `order` of axes or of memory."""
    if not view.is_constant or not view.size:
        return view
    axes = _by_stride(view, range(view.rank)) if order is None else [axis for axis in order if view.strides[axis]]
    distinct, known = _along(view, axes), Constant()
    dense = View.allocate(view.buffer.name, strided.Tensor.dense(view.dtype, distinct.shape), known)
    known.load = lambda: value_of(distinct).ravel()
    strides = dict(zip(axes, dense.strides, strict=True))
    return dense.with_axes([(extent, strides.get(axis, 0)) for axis, extent in enumerate(view.shape)])


def _reach(node: ContractionNode, window: Window) -> float:
    """How far a convolution's windows lie from their own pixel's place, as a share of the images."""
    (images, _, height, _), positions, taps = node.a.shape, node.out.shape[2], node.b.shape[2]
    corners = product((0, positions - 1), (0, taps - 1), (0, 1), (0, 1))
    return (
        max(abs((int(window.source(p, tap)) + i) / height - (p + j) / positions) for p, tap, i, j in corners) / images
    )


def _host_windows(name: str, node: ContractionNode, windows: Sequence[Window]) -> HostWindows:
    """As (group, N, P, Q, R, S, channel)."""
    sizes = (
        extent + max(each.before, 0) + max(each.after, 0)
        for extent, each in zip(node.a.shape[2:], windows, strict=True)
    )
    padded = View.allocate(name, strided.Tensor.dense(node.a.dtype, (*node.a.shape[:2], *sizes)))
    sliding = list(zip(windows, padded.strides[2:], node.out.shape[2:], node.b.shape[2:], strict=True))
    positions = ((count, window.stride * step) for window, step, count, _ in sliding)
    taps = ((count, window.dilation * step) for window, step, _, count in sliding)
    start, first = (sum(max(sign * window.before, 0) * step for window, step, *_ in sliding) for sign in (1, -1))
    taken = by_group(padded.with_axes([padded.axes[0], *positions, *taps, padded.axes[1]], first), node.groups)
    return HostWindows(name, padded.with_axes(list(zip(node.a.shape, padded.strides, strict=True)), start), taken)


def _walk(node: Map) -> Walk:
    """A result that is summed out of dense rows is one column, so that those can run along its tiles."""
    out = node.out
    row = [axis for axis in node.row_axes if out.strides[axis]]
    sums = [axis for axis in node.row_axes if axis not in row]
    rows, columns = _by_stride(out, (axis for axis in range(out.rank) if axis not in row)), list(row)
    largest = max(node.operands, key=lambda view: view.tensor.distinct_bytes, default=out)
    if not row and not (can_tile_sums(node) and any(largest.strides[axis] == 1 for axis in sums)):
        while rows and prod(out.shape[axis] for axis in columns) < TILE:
            columns.insert(0, rows.pop())
    return Walk(rows, columns, sums, bool(row))


class _Lowering:
    """Several operators may write `parts` of one buffer. `z_major` is a matmul's output, walked in that order."""

    def __init__(self, graph: Graph, weight_formats: Mapping[str, Format], on_host: Container[str]) -> None:
        self.inputs = {view: name for name, view in graph.inputs.items()}
        self.weight_formats, self.on_host = weight_formats, on_host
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
        slot: int,
        view: View,
        role: Role,
        ordered: int,
        halo: float = 0,
        shape: Shape | None = None,
        format: Format | None = None,
    ) -> list[Read]:
        """One for each part of the buffer. The operator walks the first `ordered` axes of `view` as it goes.

        A factor that is constant comes with its `shape`, and perhaps a `format`.
        """
        if not view.size:
            return []
        distinct = view.tensor.distinct_bytes // view.dtype.itemsize
        taken = min(distinct, prod(view.shape[:ordered])) if role == "table" else distinct
        if view.is_constant:
            tensor = self.tensor(view.buffer.name, *((view, shape) if shape else _as_matrix(view)))
            tensor.format = format
            return [Read(tensor, role, ceil(tensor.nbytes * taken / distinct), slot=slot)]
        parts, reads = self.parts[view.buffer], []
        share = min(1, taken / sum(part.view.size for part in parts))
        for part in parts:
            orders = part.view, self.z_major.get(part, part.view)
            strays = (1 if role in ("right", "table") else halo + _halo(made, view, ordered) for made in orders)
            plain, z_major = (each if each < _WIDEST_HALO else 1 for each in strays)
            reads.append(Read(part, role, ceil(part.nbytes * share), plain, z_major, slot))
        return reads

    def add(self, operator: Operator) -> None:
        operator.out.producer = operator
        for tensor in dict.fromkeys(read.tensor for read in operator.reads):
            tensor.consumers.append(operator)
        self.operators.append(operator)

    def map(self, node: Map) -> None:
        node, walk, reads = replace(node, operands=tuple(map(_packed, node.operands))), _walk(node), []
        kept = [*walk.rows, *walk.columns]
        rows, columns = (prod(node.out.shape[axis] for axis in axes) for axes in (walk.rows, walk.columns))
        for slot, operand in enumerate(node.operands):
            walked = _along(operand, [*kept, *(axis for axis in range(operand.rank) if axis not in kept)])
            reads += self.reads(slot, walked, "table" if operand.rank > node.out.rank else "side", len(kept))
        out = self.tensor(node.name, _along(node.out, kept), (1, rows, columns))
        kind: Kind = "reduce" if node.row_axes else "map"
        self.add(Operator(out.name, kind, out, reads, map_job(node, walk), needs_whole_rows=walk.has_whole_rows))

    def windows(self, node: ContractionNode, windows: Sequence[Window], shape: Shape) -> View:
        """The left operand: for each group, one row for each output pixel."""
        images = by_group(_packed(node.a.permute(CHANNELS_LAST), range(4)), node.groups)
        if node.b.shape[2:] == (1, 1) and node.groups == 1 and all(window == Window() for window in windows):
            return images
        view = View.allocate(node.name, strided.Tensor.dense(node.a.dtype, shape))
        out = self.tensor(f"{node.name}.windows", view, shape)
        if out.name in self.on_host and node.a in self.inputs and images.shape[-1] % TILE:
            out.from_host = _host_windows(self.inputs[node.a], node, windows)
            return view
        reads = self.reads(0, images, "side", images.rank, _reach(node, windows[0]) if node.groups == 1 else 1)
        self.add(Operator(out.name, "windows", out, reads, windows_job(node, images, shape)))
        return view

    def _matmul(self, node: ContractionNode, out: MeshTensor, left: View, right: View, sides: Sequence[View]) -> None:
        """A constant factor is stored once, however often it is broadcast."""
        (_, m, n, k), batch_rank, reads = node.problem.extents, 1 if node.windows else 2, []
        left, right = (_packed(view, range(view.rank)) for view in (left, right))
        for slot, (view, role, matrix) in enumerate([(left, "left", (m, k)), (right, "right", (k, n))]):
            batch = [axis for axis in range(batch_rank) if view.strides[axis] or not view.is_constant]
            stored = _along(view, [*batch, *range(batch_rank, view.rank)])
            shape = prod(stored.shape[: len(batch)]), *matrix
            format = self.weight_formats.get(out.name) if role == "right" else None
            reads += self.reads(slot, stored, role, stored.rank, shape=shape, format=format)  # type: ignore[arg-type]
        sides = list(map(_packed, sides))
        reads += [read for slot, side in enumerate(sides, 3) for read in self.reads(slot, side, "side", side.rank)]
        self.add(
            Operator(out.name, "matmul", out, reads, product_job(node, left, right, sides), ceil_div(k, TILE) or 1)
        )

    def product(self, node: ContractionNode) -> None:
        """Its views have two axes of batch."""
        batch, m, n, _ = node.problem.extents
        out = self.tensor(node.name, node.out, (batch, m, n))
        self.z_major[out] = node.out.permute((2, 0, 1, 3))
        self._matmul(node, out, node.a, node.b.swap(), node.operands)

    def convolution(self, node: ContractionNode, windows: Sequence[Window]) -> None:
        """Each group makes a matrix of pixels by filters."""
        groups, m, n, k = node.problem.extents
        left, right = self.windows(node, windows, (groups, m, k)), by_group(node.b.permute((2, 3, 1, 0)), groups)
        result, *sides = (by_group(view.permute(CHANNELS_LAST), groups) for view in (node.out, *node.operands))
        out = self.tensor(node.name, result, (groups, m, n))
        self.z_major[out] = out.view.permute((1, 2, 3, 0, 4))
        self._matmul(node, out, left, right, sides)


def lower(graph: Graph, weight_formats: Mapping[str, Format] = {}, on_host: Container[str] = ()) -> Dataflow:
    """Both go by the names of operators. Windows may be left `on_host` if they are of a model's input whose channels
    do not fill tiles, which a core would have to move an element at a time."""
    lowering = _Lowering(graph, weight_formats, on_host)
    for name, view in graph.inputs.items():
        if view.size:
            lowering.tensor(name, *_as_matrix(view))
    for node in graph.nodes:
        if not isinstance(node, Map | ContractionNode):
            raise PlanError(f"{node.name} is {node.operator}, which the mesh has no operator for")
        if not node.out.size or node.out.buffer.fault:  # the host checks indices
            continue
        if isinstance(node, Map):
            lowering.map(node)
        elif node.windows:
            lowering.convolution(node, node.windows)
        elif node.problem.dtype in FLOATS:
            lowering.product(node)
        else:
            lowering.map(as_sums(node))
    for view in graph.outputs.values():
        for tensor in lowering.parts[view.buffer]:
            tensor.is_output = True
    operators = breadth_first(lowering.operators, [each for each in lowering.tensors.values() if each.is_input])
    return Dataflow(operators, list(lowering.tensors.values()), graph.inputs, graph.outputs)
