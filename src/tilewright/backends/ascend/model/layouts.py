"""A graph rewritten so that the cube's kernels can take its tensors where they lie. What they cannot, a map copies."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import TypeAlias

from tilewright.backends.ascend.epilogue import split_epilogue
from tilewright.backends.ascend.feeds import image_axes
from tilewright.backends.ascend.rules import GENERATIONS, MOST_GAP, STORED_AS
from tilewright.dtypes import FLOATS, DType, accumulator
from tilewright.errors import PlanError
from tilewright.graph.nodes import ContractionNode, Graph, Map
from tilewright.graph.views import Buffer, View
from tilewright.hardware.ascend import Ascend
from tilewright.layout.formats import FRACTAL_ROWS
from tilewright.ops.conv import CHANNELS_LAST
from tilewright.ops.tensor import Tensor
from tilewright.scalar.expr import ACC, apply, tensor

Step: TypeAlias = Map | ContractionNode
IN_BLOCKS = (0, 1, 3, 4, 2)  # NC1HWC0, as an order of (N, C1, C0, H, W)


def copy(name: str, target: View, source: View) -> Map:
    return Map(name, target, tensor(0), (source,))


def split_axis(view: View, axis: int, inner: int) -> View:
    axes, (extent, stride) = view.axes, view.axes[axis]
    return view.with_axes([*axes[:axis], (extent // inner, stride * inner), (inner, stride), *axes[axis + 1 :]])


def _is_dense(view: View, order: Sequence[int]) -> bool:
    return view == view.with_axes(Tensor.dense(view.dtype, view.shape, order).axes)


def has_rows(view: View) -> bool:
    """Whether TLOAD or TSTORE can follow its last two axes as a matrix, row by row."""
    (rows, pitch), (columns, stride) = view.axes[-2:]
    return (stride == 1 or columns == 1) and (rows == 1 or columns <= pitch <= MOST_GAP) and min(view.strides) >= 0


def _for_the_cube(node: ContractionNode) -> Iterator[Step]:
    """With operands of one type, and an epilogue of at most a constant bias and relu."""
    dtype, is_conv = node.problem.dtype, node.windows is not None
    for name in "a", "b":
        view: View = getattr(node, name)
        is_loadable = is_conv or has_rows(view) or (name == "b" and has_rows(view.swap()))
        if not (name == "b" and view.is_constant) and (view.dtype is not dtype or not is_loadable):
            dense = View.allocate(f"{node.name}.{name}", Tensor.dense(dtype, view.shape))
            yield copy(f"{node.name}: {name}", dense, view)
            node = replace(node, **{name: dense})  # type: ignore[arg-type]
    constants = (
        at for at, side in enumerate(node.operands) if side.is_constant and (dtype in FLOATS or side.dtype is DType.i32)
    )
    epilogue = split_epilogue(
        node.expr, tuple(at for at in constants if node.per_column(node.operands[at])), node.out.dtype
    )
    bias = () if epilogue.bias is None else (node.operands[epilogue.bias],)
    sums = ACC + tensor(0) if bias else ACC
    sums = apply("max", sums, 0) if epilogue.relu else sums
    order, stored = CHANNELS_LAST if is_conv else range(4), STORED_AS.get(accumulator(dtype), ())
    is_final = epilogue.rest is None and node.out.dtype in stored
    if is_final and (_is_dense(node.out, order) if is_conv else has_rows(node.out)):
        yield replace(node, expr=sums, operands=bias)
        return
    held = View.allocate(
        f"{node.name}.sums", Tensor.dense(node.out.dtype if is_final else accumulator(dtype), node.out.shape, order)
    )
    yield replace(node, out=held, expr=sums, operands=bias)
    rest = tensor(len(node.operands)) if epilogue.rest is None else epilogue.reading(len(node.operands))
    yield Map(f"{node.name}: epilogue", node.out, rest, ()).computing(rest, (*node.operands, held))


def following(node: Map, image: View, blocks: View) -> Map | None:
    """The map once `image` lies in `blocks`, with its axis of channels split in two if that needs it."""
    old, attempts = split_axis(image, 1, FRACTAL_ROWS), [node]
    for axis, extent in enumerate(node.out.shape):
        if extent > FRACTAL_ROWS and extent % FRACTAL_ROWS == 0:
            row = [each + (each > axis) for each in node.row_axes]
            if axis in node.row_axes:
                row.append(axis + 1)
            split = node.remapped(partial(split_axis, axis=axis, inner=FRACTAL_ROWS))
            attempts.append(replace(split, row_axes=tuple(sorted(row))))
    for each in attempts:
        moves = {view: view.through(old, blocks) for view in (each.out, *each.operands) if view.buffer is image.buffer}
        if None not in moves.values():
            return each.remapped(lambda view, moves=moves: moves.get(view) or view)  # type: ignore[misc]
    return None


def _takes_blocks(node: ContractionNode, image: View, machine: Ascend) -> bool:
    """Whether its every use of the image's buffer is the whole image, and in a way that has a kernel for NC1HWC0."""
    others = (node.b, *node.operands, *(view for view in (node.a, node.out) if view != image))
    if node.windows is None or node.groups > 1 or any(view.buffer is image.buffer for view in others):
        return False
    if node.out == image:
        return "NC1HWC0" in GENERATIONS[machine.generation].acc_stores and node.problem.dtype.itemsize == 2
    return image.dtype.itemsize == 2 and not any(any(axis.written) for axis in image_axes(node.problem))


def laid_out(graph: Graph, machine: Ascend) -> tuple[list[Step], dict[Buffer, View]]:
    """The steps, and for each image that stays in NC1HWC0, its blocks. Maps are rewritten to follow those."""
    steps: list[Step] = []
    for node in graph.nodes:
        if not isinstance(node, Map | ContractionNode):
            raise PlanError(f"{node.name} is {node.operator}, which {machine.name} has no kernel for")
        if node.out.size and not node.out.buffer.fault:
            steps += [node] if isinstance(node, Map) else _for_the_cube(node)
    convolutions = (step for step in steps if isinstance(step, ContractionNode) and step.windows)
    blocked, fixed = dict[Buffer, View](), graph.fixed
    for image in dict.fromkeys(view for step in convolutions for view in (step.a, step.out)):
        if (
            image.buffer in fixed
            or image.is_constant
            or image.buffer in blocked
            or image.shape[1] % FRACTAL_ROWS
            or image.repeats
        ):
            continue
        shape = split_axis(image, 1, FRACTAL_ROWS).shape
        blocks, moved = View.allocate(image.buffer.name, Tensor.dense(image.dtype, shape, IN_BLOCKS)), []
        for step in steps:
            if all(view.buffer is not image.buffer for view in (*step.reads, step.out)):
                moved.append(step)
            elif isinstance(step, Map):
                moved += filter(None, [following(step, image, blocks)])
            elif _takes_blocks(step, image, machine):
                moved.append(step)
        if len(moved) == len(steps):
            steps, blocked[image.buffer] = moved, blocks
    return steps, blocked
