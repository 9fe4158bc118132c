"""Our own operators for the host: those whose results' sizes or places depend on the data, and recurrent layers."""

from collections.abc import Callable, Iterator
from functools import partial
from itertools import islice
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tilewright.errors import InputError
from tilewright.frontends.onnx.recurrent import QuantizedLstm, Recurrence
from tilewright.frontends.onnx.source import Unsupported
from tilewright.graph.checks import Bounds

_BOXES_AT_ONCE = 128
_COMBINATIONS: dict[str, np.ufunc] = {"add": np.add, "mul": np.multiply, "max": np.maximum, "min": np.minimum}


def _non_zero(x: NDArray[Any]) -> list[NDArray[Any]]:
    return [np.array(np.nonzero(np.atleast_1d(x)), np.int64)]


def _top_k(
    x: NDArray[Any], count: Any = None, axis: int = -1, largest: int = 1, sorted: int = 1, k: int = 0
) -> list[NDArray[Any]]:
    """Of equal values, the first comes first."""
    k, rows = k if count is None else int(count.item()), np.moveaxis(x, axis, -1)
    if not 0 <= k <= rows.shape[-1]:
        raise InputError(f"k={k} must be from 0 to the {rows.shape[-1]} elements of the axis")
    keys = rows if not largest else -rows if rows.dtype.kind == "f" else ~rows
    candidates = np.broadcast_to(np.arange(rows.shape[-1]), rows.shape)
    if 0 < 4 * k < rows.shape[-1]:  # sorting is needed only of those that could be chosen
        is_out = keys > np.partition(keys, k - 1)[..., k - 1 : k]
        if (most := rows.shape[-1] - np.count_nonzero(is_out, axis=-1).min(initial=rows.shape[-1])) == k:
            candidates = np.flatnonzero(~is_out).reshape(*rows.shape[:-1], k) % rows.shape[-1]
        else:  # some row has ties or NaN at its cut
            candidates = np.argsort(is_out, kind="stable")[..., :most]
    order = np.argsort(np.take_along_axis(keys, candidates, -1), kind="stable")[..., :k]
    chosen = np.take_along_axis(candidates, order, -1).reshape(*rows.shape[:-1], k)
    return [np.moveaxis(each, -1, axis) for each in (np.take_along_axis(rows, chosen, -1), chosen)]


def _unsuppressed(low: NDArray[Any], high: NDArray[Any], order: NDArray[Any], overlap: float) -> Iterator[int]:
    """Of boxes between those corners, each that no earlier one overlaps by more. Empty boxes overlap nothing."""
    areas, kept = (high - low).prod(0), list[int]()

    def clashes(rows: Any, columns: Any) -> Any:
        height, width = (
            (np.minimum.outer(stop[rows], stop[columns]) - np.maximum.outer(start[rows], start[columns])).clip(0)
            for start, stop in zip(low, high, strict=True)
        )
        with np.errstate(all="ignore"):
            return np.greater(
                (common := height * width) / (np.add.outer(areas[rows], areas[columns]) - common), overlap
            )

    for first in range(0, len(order), _BOXES_AT_ONCE):
        block = order[first : first + _BOXES_AT_ONCE]
        block = block[~clashes(kept, block).any(0)] if kept else block
        is_out = np.zeros(len(block), bool)
        for position, victims in enumerate(clashes(block, block)):
            if not is_out[position]:
                kept.append(block[position])
                yield kept[-1]
                is_out |= victims


def _non_max_suppression(
    boxes: Any, scores: Any, most: Any = None, overlap: Any = None, least: Any = None, center_point_box: int = 0
) -> list[NDArray[Any]]:
    if scores.ndim != 3 or boxes.shape != (scores.shape[0], scores.shape[2], 4):
        raise InputError(f"boxes of shape {boxes.shape} do not fit scores of shape {scores.shape}")
    most, overlap = (0 if each is None else each.item() for each in (most, overlap))
    if not 0 <= overlap <= 1:
        raise InputError(f"iou_threshold={overlap} must be from 0 to 1")
    first, second = np.split(boxes.astype(np.float32).swapaxes(1, 2), 2, axis=1)
    corners = (first - second / 2, first + second / 2) if center_point_box else np.sort([first, second], axis=0)
    is_candidate, chosen = np.ones(scores.shape, bool) if least is None else scores > least.item(), []
    for image, kind in np.argwhere(is_candidate.any(2)):
        (candidates,) = is_candidate[image, kind].nonzero()
        order = candidates[np.argsort(-scores[image, kind, candidates], kind="stable")]
        kept = _unsuppressed(corners[0][image], corners[1][image], order, overlap)
        chosen += [(image, kind, box) for box in islice(kept, max(most, 0))]
    return [np.array(chosen, np.int64).reshape(-1, 3)]


def _scattered(x: NDArray[Any], indices: list[NDArray[Any]], updates: NDArray[Any], reduction: str) -> NDArray[Any]:
    for index, extent in zip(indices, x.shape, strict=False):
        for bad in index[(index < -extent) | (index >= extent)][:1]:
            raise Bounds(extent, from_end=True).error(bad)
    result = x.copy()
    if reduction == "none":
        result[tuple(indices)] = updates
    else:
        _COMBINATIONS[reduction].at(result, tuple(indices), updates)
    return result


def _scatter_nd(x: Any, indices: Any, updates: Any, reduction: str = "none") -> list[NDArray[Any]]:
    return [_scattered(x, [indices[..., axis] for axis in range(indices.shape[-1])], updates, reduction)]


def _scatter_elements(x: Any, indices: Any, updates: Any, axis: int = 0, reduction: str = "none") -> list[NDArray[Any]]:
    places = list(np.indices(indices.shape, sparse=True))
    places[axis] = indices
    return [_scattered(x, places, updates, reduction)]


def _one_hot(indices: Any, depth: Any, values: Any, axis: int = -1) -> list[NDArray[Any]]:
    count, indices = int(depth.item()), indices.astype(np.int64)[..., None]
    is_hot = np.where(indices < 0, indices + count, indices) == np.arange(count)
    return [np.moveaxis(np.where(is_hot, values[1], values[0]), -1, axis)]


def _stateless(function: Callable[..., list[NDArray[Any]]], constants: Any, **attributes: Any) -> Any:
    if attributes.get("reduction", "none") not in ("none", *_COMBINATIONS):
        raise Unsupported
    return partial(function, **attributes)


# Each takes which of a node's inputs are constants, and its attributes. It gives what runs the node on arrays.
HOST_OPERATORS: dict[str, Callable[..., Callable[..., list[NDArray[Any]]]]] = {
    "NonZero": partial(_stateless, _non_zero),
    "NonMaxSuppression": partial(_stateless, _non_max_suppression),
    "TopK": partial(_stateless, _top_k),
    "ScatterND": partial(_stateless, _scatter_nd),
    **dict.fromkeys(("ScatterElements", "Scatter"), partial(_stateless, _scatter_elements)),
    "OneHot": partial(_stateless, _one_hot),
    **{name: partial(Recurrence, name) for name in ("LSTM", "GRU", "RNN")},
    "com.microsoft.DynamicQuantizeLSTM": QuantizedLstm,
}
