"""Stream-K: how the tiles of a last, partial wave are shared out along k, as kernels/hopper_stream_k.cuh reads it.

Every such tile is cut at the same depths. Blocks that share an operand then still read it at the same time, which
an even cut of all the steps would spoil.
"""

from os import urandom
from typing import NamedTuple

from tilewright.backends.cuda import params
from tilewright.backends.cuda.operands import LINE_BYTES
from tilewright.backends.cuda.params import WORKSPACE, Address, Field
from tilewright.ops.tensor import ceil_div, round_up

_GIVING_STEPS = 3  # writing a tile's accumulators, or reading them, takes about as long as so many of its steps
_TOKEN = params.int64(int.from_bytes(urandom(8), signed=True))


class LastWave(NamedTuple):
    """Each of its `tiles` has an owner, who leaves `parts` pieces of `piece_steps` to the `helpers`."""

    whole_tiles: int  # those of the waves before
    tiles: int
    helpers: int
    parts: int
    piece_steps: int

    @staticmethod
    def of(tiles: int, places: int, steps: int, parts: int) -> "LastWave":
        """With no parts if there is nothing to gain."""
        last = tiles % places
        helpers = min(places - last, last * parts)
        turns = ceil_div(last * parts, helpers or 1)
        # Helpers give first. With a whole tile still to come, nobody waits for them.
        piece_steps = (steps - _GIVING_STEPS * (turns - (tiles > places))) // (turns + parts or 1)
        if not helpers or piece_steps < 1:
            return LastWave(tiles - last, last, 0, 0, 0)
        return LastWave(tiles - last, last, helpers, parts, piece_steps)

    @property
    def donations(self) -> int:
        return self.tiles * self.parts

    def _flag_bytes(self, warps: int) -> int:
        return round_up(8 * self.donations * warps, LINE_BYTES)

    def nbytes(self, warps: int, accumulators: int) -> int:
        """Of workspace, for a cluster of so many consumer warps. It is never empty, so that it has an address."""
        return max(LINE_BYTES, self._flag_bytes(warps) + self.donations * warps * 32 * accumulators * 4)

    def fields(self, offset: int, warps: int) -> dict[str, Field]:
        return {
            "flags": params.pointer(Address(WORKSPACE, offset)),
            "donations": params.pointer(Address(WORKSPACE, offset + self._flag_bytes(warps))),
            "token": _TOKEN,
            "whole_tiles": params.int32(self.whole_tiles),
            "last_wave": params.divisor(self.tiles or 1),
            "helpers": params.int32(self.helpers),
            "donated": params.int32(self.donations),
            "piece_steps": params.int32(self.piece_steps),
            "left_steps": params.int32(self.parts * self.piece_steps),
        }
