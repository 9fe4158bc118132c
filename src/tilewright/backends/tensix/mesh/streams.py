"""TT-BUDA's rules for the slices at the two ends of an edge, which narrow what its policies may choose."""

from collections.abc import Callable, Iterator, Mapping
from typing import NamedTuple, TypeAlias

from tilewright.backends.tensix.mesh.balancer import Balancer
from tilewright.backends.tensix.mesh.legaliser import OpModel, Pair
from tilewright.backends.tensix.mesh.operators import Operator, Read, Role
from tilewright.backends.tensix.mesh.placer import Seats


class Feed(NamedTuple):
    """An operand that its producer makes in `t` slices, down and across.

    `tiles` are the rows and columns of one slice, or None if the consumer does not take them as they come.
    """

    role: Role
    t: Pair
    tiles: Pair | None


Feeds: TypeAlias = tuple[Feed, ...]


def feeds_of(op: Operator, chosen: Mapping[Operator, OpModel]) -> Feeds:
    def feed(read: Read, model: OpModel) -> Feed:
        tiles = model.split[0] * model.block_tiles[0], model.split[1] * model.block_tiles[1]
        return Feed(read.role, model.t, None if read.halo else tiles)

    return tuple(
        feed(read, chosen[source]) for read in op.reads if (source := read.tensor.producer) and source in chosen
    )


def _is_whole_ublocks(model: OpModel, feed: Feed) -> bool:
    a, b = model.ublock
    ublock = {"left": (a, model.u_kt), "right": (model.u_kt, b)}.get(feed.role, (a, b))
    return not feed.tiles or all(feed.t[axis] == 1 or feed.tiles[axis] % ublock[axis] == 0 for axis in (0, 1))


def _streams_alike(model: OpModel, feed: Feed) -> bool:
    if (1, 1) in (model.t, feed.t):
        return True
    axis = int(model.t[0] == 1)
    if feed.t[axis] == 1 or feed.role == ("right", "left")[axis]:
        return False
    ratio, rest = divmod(max(model.t[axis], feed.t[axis]), min(model.t[axis], feed.t[axis]))
    return not rest and not (ratio % model.split[axis] and model.split[axis] % ratio)


def takes(model: OpModel, feeds: Feeds) -> bool:
    """If both ends stream, they go the same way: by rows into a matmul's left, and by columns into its right.

    The ratio of their slices and the consumer's cores along that way must divide, one the other.
    A slice is a whole number of the consumer's input ublocks.
    """
    return all(_is_whole_ublocks(model, feed) and _streams_alike(model, feed) for feed in feeds)


def fill(balancer: Balancer, start: int, choose: Callable[[Operator, Feeds], OpModel]) -> Seats:
    """An epoch in which each operator chooses after its producers. A convolution's two stay together if they can."""
    run = balancer.run_from(start)

    def choices() -> Iterator[tuple[Operator, OpModel]]:
        chosen: dict[Operator, OpModel] = {}
        for op in run:
            chosen[op] = choose(op, feeds_of(op, chosen))
            yield op, chosen[op]

    seats = balancer.placer.in_order(choices())
    last = run[len(seats) - 1]
    if 1 < len(seats) < len(run) and last.kind == "windows" and run[len(seats)] in last.out.consumers:
        del seats[last]
    return seats
