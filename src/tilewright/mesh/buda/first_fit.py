"""An epoch as TT-BUDA fills it: one operator after another, each in the first free place, until one has none."""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import lru_cache

from tilewright.hardware.tensix import MeshRuntime
from tilewright.mesh.balancer import Balancer
from tilewright.mesh.buda.rules import EdgeRules
from tilewright.mesh.buffering import Choice
from tilewright.mesh.op_model import OpModel
from tilewright.mesh.operators import Operator, Read, Role, inner_reads
from tilewright.mesh.placer import Pick, Placer, Seats, taken_by

Nops = Mapping[Read, Sequence[Pick]]  # by the read that they carry
_L1_SHARE = 0.95


def _groups(picks: Iterable[Pick]) -> Iterator[list[Pick]]:
    """A convolution's two operators go together, and any other alone."""
    group = []
    for pick in picks:
        group.append(pick)
        if pick[0].kind != "windows":
            yield group
            group = []
    if group:
        yield group


def _seated(placer: Placer, group: Sequence[Pick], nops: Nops, taken: int) -> Seats:
    """All of the group, with the nops just before their join; or else nothing."""
    carriers = [pick for read in group[-1][0].reads for pick in nops.get(read, ())]
    seats = placer.side_by_side(group[0], group[1], taken) if len(group) == 2 else {}
    seats |= placer.in_order([*([] if seats else group), *carriers], taken | taken_by(seats))
    order = [op for op, _ in (*group[:-1], *carriers, group[-1])]
    return {op: seats[op] for op in order} if len(seats) == len(order) else {}


def fill(placer: Placer, picks: Iterable[Pick], nops: Nops) -> Seats:
    """A convolution is parted only if it does not fit on an empty chip."""
    seats = Seats()
    for group in _groups(picks):
        if not (more := _seated(placer, group, nops, taken_by(seats))):
            return seats or placer.in_order(group[:1])
        seats |= more
    return seats


@lru_cache(4096)
def _usage(maker: OpModel, taker: OpModel, role: Role) -> list[int]:
    return [table.item() for table in EdgeRules((maker,), (taker,), role, True).usage()]


def _demands(seats: Seats, op: Operator, inner: Sequence[tuple[Operator, Read]]) -> Counter[tuple[Operator, str]]:
    """What an operator's edges take from its producers and from itself."""
    demands = Counter({(source, "consumers"): 1 for source, _ in inner})
    for source, read in inner:
        streams, phases_out, phases_in = _usage(seats[source].model, seats[op].model, read.role)
        demands[source, "streams out of a core"] += streams
        demands[source, "phases out of a core"] += phases_out
        demands[op, "phases into a core"] += phases_in
    return demands


def _overloaded(seats: Seats, cuts: Mapping[Operator, str], runtime: MeshRuntime) -> Iterator[tuple[Operator, str]]:
    """The consumers that would take an operator past a limit, when all its edges are counted together."""
    limits = {
        "consumers": runtime.consumers,
        "streams out of a core": runtime.streams,
        "phases out of a core": runtime.stream_phases,
        "phases into a core": runtime.stream_phases,
    }
    used = Counter[tuple[Operator, str]]()
    for op, inner in inner_reads(seats).items():
        demands = _demands(seats, op, [] if op in cuts else inner)
        for owner, what in demands:
            if used[owner, what] + demands[owner, what] > limits[what]:
                yield op, f"{owner.name} may have no more than {limits[what]} {what}"
                break
        else:
            used += demands


def closed(balancer: Balancer, seats: Seats, cuts: Mapping[Operator, str], reason: str) -> Choice:
    """The filled epoch, with the solver's cuts and those that its limits call for."""
    own = {op: why for op, why in cuts.items() if op in seats}
    return Choice(seats, reason, own | dict(_overloaded(seats, own, balancer.machine.mesh)), _L1_SHARE)
