"""An epoch as TT-BUDA fills it: one operator after another, each in the first free place, until one has none."""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import lru_cache

from tilewright.backends.tensix.mesh.balancer import Balancer
from tilewright.backends.tensix.mesh.buda.rules import EdgeRules
from tilewright.backends.tensix.mesh.buffering import Choice
from tilewright.backends.tensix.mesh.op_model import OpModel
from tilewright.backends.tensix.mesh.operators import Operator, Read, Role, inner_reads
from tilewright.backends.tensix.mesh.placer import Pick, Placer, Seats, taken_by
from tilewright.hardware.tensix import MeshRuntime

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
    seats = Seats()
    for group in _groups(picks):
        more = _seated(placer, group, nops, taken_by(seats))
        if not more or (seats and group[-1][0].kind == "windows"):
            return seats or placer.in_order(group[:1])
        seats |= more
    return seats


@lru_cache(4096)
def _usage(maker: OpModel, taker: OpModel, role: Role) -> list[int]:
    return [table.item() for table in EdgeRules((maker,), (taker,), role, True).usage()]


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
        more = Counter({(source, "consumers"): 1 for source, _ in inner})
        for source, read in inner:
            amounts = _usage(seats[source].model, seats[op].model, read.role)
            more.update(dict(zip(zip((source, source, op), list(limits)[1:], strict=True), amounts, strict=True)))
        if op in cuts:
            continue
        if excess := [(owner, what) for owner, what in more if used[owner, what] + more[owner, what] > limits[what]]:
            yield op, f"{excess[0][0].name} may have no more than {limits[excess[0][1]]} {excess[0][1]}"
        else:
            used += more


def closed(balancer: Balancer, seats: Seats, cuts: Mapping[Operator, str], reason: str) -> Choice:
    own = {op: why for op, why in cuts.items() if op in seats}
    return Choice(seats, reason, own | dict(_overloaded(seats, own, balancer.machine.mesh)), _L1_SHARE)
