"""A mapping's values in NumPy, with bf16 between operators, for a call that its kernels cannot take."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tilewright.dtypes import FLOATS, DType
from tilewright.graph.constants import array_of, run_map, value_of
from tilewright.graph.views import Buffer, View
from tilewright.mesh.jobs import Job, Mapped, Product, Windows
from tilewright.mesh.operators import Dataflow, MeshTensor
from tilewright.scalar.meaning import evaluate

_LARGEST_BF16 = float.fromhex("0x1.fep127")


class _Arrays(dict[Buffer, NDArray[Any]]):
    """The graph's buffers, as far as one operator is given them. A call gives the values of a view, in place."""

    def __call__(self, view: View) -> NDArray[Any]:
        if view.buffer not in self:
            self[view.buffer] = np.zeros(view.buffer.size, view.dtype.numpy)
        return array_of(view, self[view.buffer])

    def widened(self, view: View) -> NDArray[Any]:
        return self(view).astype(np.float32 if view.dtype in FLOATS else np.int64)


def _rounded(tensor: MeshTensor, array: NDArray[Any]) -> NDArray[Any]:
    """Finite values stay finite, as masks of the least float rely on."""
    if tensor.dtype is DType.bf16:
        wide = array.astype(np.float32)
        array = np.where(np.isfinite(wide), wide.clip(-_LARGEST_BF16, _LARGEST_BF16), wide)
    return array.astype(tensor.dtype.numpy)


def _multiply(job: Product, arrays: _Arrays) -> None:
    node, a, b = job.node, arrays.widened(job.left), arrays.widened(job.right)
    if node.windows:
        (images, filters, p, q), (groups, rows, columns, _) = node.out.shape, node.problem.extents
        sums = a.reshape(groups, rows, -1) @ b.reshape(-1, groups, columns).swapaxes(0, 1)
        sums = sums.swapaxes(0, 1).reshape(images, p, q, filters).transpose(0, 3, 1, 2)
    else:
        sums = a @ b
    with np.errstate(all="ignore"):
        result = evaluate(node.expr, sums, [arrays.widened(view) for view in node.operands])
        np.copyto(arrays(node.out), result, casting="unsafe")


def _copy_windows(job: Windows, arrays: _Arrays) -> None:
    node, windows = job.node, job.node.windows or ()
    (_, channels, r, s), (images, _, p, q) = node.b.shape, node.out.shape
    padded = np.pad(arrays(node.a), [(0, 0), (0, 0), *((max(w.before, 0), max(w.after, 0)) for w in windows)])
    ys, xs = (
        window.source(np.arange(positions)[:, None], np.arange(taps)) + max(window.before, 0)
        for window, positions, taps in zip(windows, (p, q), (r, s), strict=True)
    )
    taken = padded[:, :, ys[:, None, :, None], xs[None, :, None, :]].reshape(images, -1, channels, p, q, r, s)
    arrays(job.out)[...] = taken.transpose(1, 0, 3, 4, 5, 6, 2).reshape(job.out.shape)


def _compute(job: Job | None, arrays: _Arrays) -> None:
    match job:
        case Mapped(node):
            run_map(node, arrays(node.out), [arrays(view) for view in node.operands])
        case Windows():
            _copy_windows(job, arrays)
        case Product():
            _multiply(job, arrays)


def compute_outputs(flow: Dataflow, inputs: Mapping[str, NDArray[Any]]) -> dict[str, NDArray[Any]]:
    host, made = _Arrays(), dict[MeshTensor, NDArray[Any]]()
    for name, view in flow.inputs.items():
        host(view)[...] = inputs[name]

    def given(view: View) -> NDArray[Any]:
        return value_of(view) if view.is_constant else host(view)

    for op in flow.operators:
        arrays = _Arrays()
        for tensor in (read.tensor for read in op.reads):
            arrays(tensor.view)[...] = made[tensor] if tensor.producer else _rounded(tensor, given(tensor.view))
        _compute(op.job, arrays)
        made[op.out] = _rounded(op.out, arrays(op.out.view))
    for tensor in flow.tensors:
        if tensor.is_output and tensor.producer:
            host(tensor.view)[...] = made[tensor]
    return {name: np.array(given(view)) for name, view in flow.outputs.items()}
