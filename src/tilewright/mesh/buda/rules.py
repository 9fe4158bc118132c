"""TT-BUDA's rules for the two ends of an edge, as tables by the producer's model and the consumer's."""

from typing import NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from tilewright.hardware.tensix import MeshRuntime
from tilewright.mesh.legaliser import Models
from tilewright.mesh.op_model import OpModel
from tilewright.mesh.operators import Pair, Role

Table: TypeAlias = NDArray[np.int32]
Mask: TypeAlias = NDArray[np.bool_]


class _End(NamedTuple):
    """Each but the last is indexed by axis, down or across, and then by model."""

    t: Table
    split: Table
    receivers: Table
    block: Table
    ublock: Table
    is_z_major: Mask


class Usage(NamedTuple):
    """What an edge takes on one core of its producer and, for `consumer_phases`, of its consumer."""

    streams: Table
    producer_phases: Table
    consumer_phases: Table


def _unpacked(model: OpModel, role: Role) -> tuple[Pair, Pair, Pair]:
    """The cores that receive an operand, its block on each, and its ublock. A multicast has one receiver."""
    (rows, columns), (height, width), (a, b) = model.split, model.block_tiles, model.ublock
    if role == "left":
        return (rows, 1), (height, model.u_kt), (a, model.u_kt)
    if role == "right":
        return (1, columns), (model.u_kt, width), (model.u_kt, b)
    return model.split, model.block_tiles, model.ublock


def _end(models: Models, role: Role, shape: Pair) -> _End:
    """The models lie along the table's rows or along its columns, as `shape` says."""
    rows = np.array([(model.t, model.split, *_unpacked(model, role)) for model in models], np.int32)
    t, split, receivers, block, ublock = rows.transpose(1, 2, 0).reshape(5, 2, *shape)
    return _End(t, split, receivers, block, ublock, np.reshape([m.streaming.is_z_major for m in models], shape))


def _ceil_div(dividend: Table, divisor: Table) -> Table:
    return -(-dividend // divisor)


class EdgeRules:
    """`is_in_order` says that the consumer takes slices as they come, with no halo."""

    def __init__(self, makers: Models, takers: Models, role: Role, is_in_order: bool) -> None:
        self._made, self._taken = _end(makers, "side", (-1, 1)), _end(takers, role, (1, -1))
        self._role, self._is_in_order = role, is_in_order

    def _streams_alike(self) -> Mask:
        """If both ends stream, they go the same way: by rows into a matmul's left, and by columns into its right.

        The ratio of their slices and the consumer's cores along that way must divide, one the other.
        """
        made, taken = self._made, self._taken
        alike: Mask = (made.t == 1).all(axis=0) | (taken.t == 1).all(axis=0)
        for axis in {"left": (0,), "right": (1,)}.get(self._role, (0, 1)):
            fewer, cores = np.minimum(made.t[axis], taken.t[axis]), taken.split[axis]
            ratio, rest = np.divmod(np.maximum(made.t[axis], taken.t[axis]), fewer)
            divides = (rest == 0) & ((ratio % cores == 0) | (cores % ratio == 0))
            alike |= (fewer > 1) & divides & (made.is_z_major | ~taken.is_z_major)
        return alike

    def _is_whole_ublocks(self) -> Mask:
        """A slice is a whole number of the consumer's input ublocks."""
        made = self._made
        is_whole = (made.t == 1) | (made.split * made.block % self._taken.ublock == 0)
        return np.asarray(is_whole.all(axis=0) | (not self._is_in_order))

    def usage(self) -> Usage:
        """A phase moves a run of tiles that is in order at both ends. Each of two mblocks has its own.

        Phases are estimated from the shapes of the blocks, where TT-BUDA walks through the tiles.
        """
        made, taken = self._made, self._taken
        (a, b), (own_a, own_b) = made.ublock, taken.ublock
        run = np.where(b == own_b, np.gcd(a, own_a) * b, np.gcd(b, own_b))
        has_same_order = (a == own_a) & ((b == own_b) | (a == 1))
        run = np.where(has_same_order, a * np.minimum(made.block[1], taken.block[1]), run)
        receivers, senders = _ceil_div(taken.receivers, made.split), _ceil_div(made.split, taken.receivers)
        runs = _ceil_div(made.block[0] * made.block[1], run)
        ublock_rows = _ceil_div(np.minimum(made.split[0] * made.block[0], taken.block[0]), own_a)
        return Usage(receivers[0] * receivers[1], 2 * runs, 2 * ublock_rows * senders[1])

    def legal(self, runtime: MeshRuntime) -> Mask:
        streams, *phases = self.usage()
        fits = (streams <= runtime.streams) & (np.maximum(*phases) <= runtime.stream_phases)
        return np.asarray(fits & self._streams_alike() & self._is_whole_ublocks())
