"""What each kind of operator computes, in NumPy. `arrays` gives the values of a view, in place."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tilewright.dtypes import FLOATS
from tilewright.graph.constants import run_map
from tilewright.graph.nodes import ContractionNode, Map
from tilewright.graph.views import View
from tilewright.mesh.operators import Arrays
from tilewright.ops.conv import Window
from tilewright.scalar.meaning import evaluate


def _widened(array: NDArray[Any], view: View) -> NDArray[Any]:
    return array.astype(np.float32 if view.dtype in FLOATS else np.int64)


def multiply(node: ContractionNode, left: View, right: View, shape: tuple[int, int, int], arrays: Arrays) -> None:
    """The operator's `shape` has a matrix for each group of a convolution."""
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


def copy_windows(node: ContractionNode, windows: Sequence[Window], out: View, arrays: Arrays) -> None:
    """For each group, a row for each output pixel, with the channels of one tap after another."""
    (_, channels, r, s), (images, _, p, q) = node.b.shape, node.out.shape
    padded = np.pad(arrays(node.a), [(0, 0), (0, 0), *((max(w.before, 0), max(w.after, 0)) for w in windows)])
    ys, xs = (
        window.source(np.arange(positions)[:, None], np.arange(taps)) + max(window.before, 0)
        for window, positions, taps in zip(windows, (p, q), (r, s), strict=True)
    )
    taken = padded[:, :, ys[:, None, :, None], xs[None, :, None, :]].reshape(images, -1, channels, p, q, r, s)
    arrays(out)[...] = taken.transpose(1, 0, 3, 4, 5, 6, 2).reshape(out.shape)


def sweep(node: Map, arrays: Arrays) -> None:
    run_map(node, arrays(node.out), [arrays(view) for view in node.operands])
