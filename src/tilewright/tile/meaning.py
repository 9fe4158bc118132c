"""What each node of a tile program means, in NumPy. Values are 2-D arrays of float32 or int64."""

from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from tilewright.dtypes import FLOATS, DType
from tilewright.scalar.meaning import OPERATIONS
from tilewright.tile.program import NOWHERE, TileNode

Array: TypeAlias = NDArray[Any]
ELEMENTWISE: dict[str, Callable[..., Any]] = {
    **OPERATIONS,
    "floor_divide": np.floor_divide,  # by zero, both are zero
    "modulo": np.mod,
    "to_real": np.asarray,
    "broadcast": np.asarray,
}


def held(values: Any, dtype: DType) -> Array:
    return np.asarray(values).astype(np.float32 if dtype in FLOATS else np.int64)


def rounded(values: Array, dtype: DType) -> Array:
    return values.astype(dtype.numpy).astype(np.float32)


def _places(node: TileNode, args: Sequence[Array], shape: tuple[int, int], extents: Sequence[int]) -> tuple[Any, Array]:
    """The indices of the tile's elements that lie inside the tensor, and which those are."""
    positions = np.indices(shape)
    indices = [
        np.broadcast_to(start if axis == NOWHERE else start + positions[axis], shape)
        for start, axis in zip(args, node.along, strict=False)
    ]
    inside = np.ones(shape, bool)
    for index, extent in zip(indices, extents, strict=True):
        inside &= (index >= 0) & (index < extent)
    return tuple(index[inside] for index in indices), inside


def load(node: TileNode, args: Sequence[Array], shape: tuple[int, int], tensor: Array) -> Array:
    tile = held(np.zeros(shape), node.dtype)
    if node.text:
        (*outer, last), inside = _places(node, args, shape, (*tensor.shape[:-1], 2 * tensor.shape[-1]))
        nibbles = tensor[(*outer, last // 2)].astype(np.int64) >> 4 * (last % 2) & 15
        tile[inside] = (nibbles ^ 8) - 8 if node.text == "int4" else nibbles
    else:
        places, inside = _places(node, args, shape, tensor.shape)
        tile[inside] = tensor[places]
    return tile


def store(node: TileNode, args: Sequence[Array], shape: tuple[int, int], tensor: Array, writes: Array) -> bool:
    """Counts the `writes` to each element, and returns whether each has had at most one."""
    places, inside = _places(node, args, shape, tensor.shape)
    if not inside.any():
        return True
    with np.errstate(all="ignore"):
        values = np.broadcast_to(args[-1], shape)[inside].astype(tensor.dtype)
    tensor[places] = values if places else values[0]
    np.add.at(writes, places, 1)
    return bool(writes[places].max() <= 1)


def evaluate(node: TileNode, args: Sequence[Array], shape: tuple[int, int]) -> Array:
    """Any node that touches neither a tensor nor a loop."""
    with np.errstate(all="ignore"):
        match node.op:
            case "int" | "size":
                result: Any = node.number
            case "real" | "parameter":
                result = float(node.text)
            case "iota":
                result = np.arange(shape[0] * shape[1]).reshape(shape)
            case "transpose":
                result = args[0].T
            case "cast":
                result = rounded(args[0], node.dtype)
            case "dot":
                a, b = (rounded(operand, DType(node.text)) for operand in args[:2])
                result = sum(args[2:], a @ b)
            case "reduce":
                combine: Any = {"add": np.add, "max": np.maximum, "min": np.minimum}[node.text]
                result = combine.reduce(args[0], node.number, keepdims=True, initial=identity(node.text, node.dtype))
            case _:
                result = ELEMENTWISE[node.op](*args)
        return np.broadcast_to(held(result, node.dtype), shape)


def identity(operation: str, dtype: DType) -> Any:
    """What a reduction starts from."""
    if dtype in FLOATS:
        return {"add": 0.0, "max": -np.inf, "min": np.inf}[operation]
    return {"add": 0, "max": -(2**63), "min": 2**63 - 1}[operation]
