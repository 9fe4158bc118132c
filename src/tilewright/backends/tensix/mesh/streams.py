"""TT-BUDA's rules for the slices at the two ends of an edge, which narrow what its policies may choose."""

from collections.abc import Callable, Iterator, Mapping
from typing import NamedTuple, TypeAlias

from tilewright.backends.tensix.mesh.balancer import Balancer
from tilewright.backends.tensix.mesh.legaliser import OpModel, Pair
from tilewright.backends.tensix.mesh.operators import Operator, Role
from tilewright.backends.tensix.mesh.placer import Seats


class Feed(NamedTuple):
    """An operand that its producer makes in `t` slices, down and across."""

    role: Role
    t: Pair


Feeds: TypeAlias = tuple[Feed, ...]


def feeds_of(op: Operator, chosen: Mapping[Operator, OpModel]) -> Feeds:
    sources = ((read.role, read.tensor.producer) for read in op.reads)
    return tuple(Feed(role, chosen[source].t) for role, source in sources if source and source in chosen)


def _takes(model: OpModel, feed: Feed) -> bool:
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
    """
    return all(_takes(model, feed) for feed in feeds)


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
