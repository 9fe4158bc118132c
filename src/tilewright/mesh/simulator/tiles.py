"""A tensor's values as the bytes of its tiles."""

from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from tilewright.backends.tensix.formats import TILE
from tilewright.dtypes import DType
from tilewright.mesh.blocking import TileDeal
from tilewright.mesh.operators import TILE_HEADER, MeshTensor

Tiles: TypeAlias = NDArray[np.uint8]  # by buffer, place and byte; each begins with its header
_LARGEST_BF16 = float.fromhex("0x1.fep127")


class Dealt(NamedTuple):
    """A tensor's tiles, in the buffers of a `form`."""

    form: TileDeal
    tiles: Tiles

    def to(self, form: TileDeal) -> "Dealt":
        return self if form == self.form else Dealt(form, self.form.converted(self.tiles, form))


def _rounded(tensor: MeshTensor, array: NDArray[Any]) -> NDArray[Any]:
    """Finite values stay finite, as masks of the least float rely on."""
    if tensor.dtype is DType.bf16:
        wide = array.astype(np.float32)
        array = np.where(np.isfinite(wide), wide.clip(-_LARGEST_BF16, _LARGEST_BF16), wide)
    return array.astype(tensor.dtype.numpy).reshape(tensor.shape)


def tilized(tensor: MeshTensor, array: NDArray[Any], form: TileDeal) -> Dealt:
    count, rows, columns = tensor.tiles
    whole = np.zeros((count, rows * TILE, columns * TILE), tensor.dtype.numpy)
    whole[:, : tensor.shape[1], : tensor.shape[2]] = _rounded(tensor, array)
    values = whole.reshape(count, rows, TILE, columns, TILE).swapaxes(2, 3).reshape(*tensor.tiles, -1)
    tiles = np.zeros((*tensor.tiles, tensor.tile_bytes), np.uint8)
    tiles[..., TILE_HEADER:] = values.view(np.uint8)
    return Dealt(form, form.stored(tiles))


def untilized(tensor: MeshTensor, dealt: Dealt) -> NDArray[Any]:
    """In the shape of the tensor's view."""
    count, rows, columns = tensor.tiles
    values = dealt.form.gathered(dealt.tiles[..., TILE_HEADER:]).view(tensor.dtype.numpy)
    whole = values.reshape(count, rows, columns, TILE, TILE).swapaxes(2, 3).reshape(count, rows * TILE, -1)
    return whole[:, : tensor.shape[1], : tensor.shape[2]].reshape(tensor.view.shape)
