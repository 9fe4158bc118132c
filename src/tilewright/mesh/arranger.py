"""From rectangles that fit to rectangles that are well placed: near their producers, and off each other's links.

This is a large neighbourhood search: a few neighbours at a time are lifted and put down anew, and the result is kept
if it is cheaper. It is seeded, so a model always maps alike.
"""

from collections import defaultdict
from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import replace
from math import dist
from random import Random
from typing import NamedTuple, cast

import numpy as np

from tilewright.mesh.buffering import Choice
from tilewright.mesh.epoch import Epoch, build_epoch
from tilewright.mesh.legaliser import Models
from tilewright.mesh.links import LinkLoads, Router
from tilewright.mesh.op_model import OpModel
from tilewright.mesh.operators import Operator, Role
from tilewright.mesh.options import Options
from tilewright.mesh.placer import Placer, Seat, Seats, taken_by

_MOST_LIFTED = 5
_TRIES, _TRIES_IF_CROWDED = 30, 300  # for each operator
_CROWDED = 0.8  # of the pace, on one link
_SOFTNESS = 8  # the norm that stands for the tightest limit or link, as several that are nearly full hold up a pipeline
_HOP_PRICE = 0.1  # of the mean link's load


class _Stream(NamedTuple):
    """None stands for a queue, whose banks are not yet known."""

    holder: Seat | None
    taker: Seat | None
    role: Role


class _Arrangement(NamedTuple):
    """Only the models of `epoch` are those of `seats`: its places may be older."""

    seats: Seats
    epoch: Epoch
    routed: Mapping[_Stream, LinkLoads]  # for one byte
    busy: LinkLoads
    late: float  # the cycles by which a crowded link delays the constants
    price: float


def pattern(ops: Sequence[Operator], options: Options) -> Hashable:
    """Equal for runs of operators that differ only in their names, and so map alike."""
    index = {op: number for number, op in enumerate(ops)}
    return tuple(
        (
            op.likeness,
            tuple((index.get(source, -1) if (source := read.tensor.producer) else None) for read in op.reads),
            (op.out.is_output, all(user in index for user in op.out.consumers)),
            op.name if op.name in options.grid or options.pins(op.name) else None,
        )
        for op in ops
    )


class Arranger:
    def __init__(self, placer: Placer, options: Options) -> None:
        self._placer, self._options, self._router = placer, options, Router(placer.machine)
        self._known: dict[Hashable, tuple[list[Seat], float, float]] = {}

    def arrange(self, choice: Choice, rivals: Mapping[Operator, Models] = {}) -> Epoch:
        """An operator that has `rivals` may also change its model for one of them."""
        ops = list(choice.seats)
        key = pattern(ops, self._options), *choice.seats.values(), *(op in choice.cuts for op in ops)
        if key not in self._known:
            best = self._search(choice, rivals)
            self._known[key] = [best.seats[op] for op in ops], float(best.busy.max()), best.late
        seats, busiest, late = self._known[key]
        epoch = self._epoch(choice, dict(zip(ops, seats, strict=True)))
        overheads = {**epoch.overheads, "fill": epoch.overheads["fill"] + late}
        return replace(epoch, limits={**epoch.limits, "a link": busiest}, overheads=overheads)

    def _epoch(self, choice: Choice, seats: Seats) -> Epoch:
        return build_epoch(choice._replace(seats=seats), self._placer.machine, self._options.microbatch)

    def _search(self, choice: Choice, rivals: Mapping[Operator, Models]) -> _Arrangement:
        rng, tries, epoch = Random(0), 0, self._epoch(choice, choice.seats)
        best = self._priced(choice.seats, epoch, {})
        while tries < len(epoch.ops) * (_TRIES_IF_CROWDED if best.busy.max() > _CROWDED * best.epoch.pace else _TRIES):
            tries += 1
            if not (seats := self._neighbour(best, rivals, rng)) or seats == best.seats:
                continue
            is_resized = any(seat.model is not best.seats[op].model for op, seat in seats.items())
            epoch = self._epoch(choice, seats) if is_resized else best.epoch
            if epoch.cycles < best.price:
                best = min(best, self._priced(seats, epoch, best.routed), key=lambda each: each.price)
        return best

    def _routed(self, stream: _Stream) -> LinkLoads:
        holder, taker, role = stream
        if holder and taker:
            return self._router.between(holder, taker, role)
        return self._router.queued(cast(Seat, holder or taker), role, is_write=not taker)

    def _priced(self, seats: Seats, epoch: Epoch, routed: Mapping[_Stream, LinkLoads]) -> _Arrangement:
        """Streams that have not changed keep their routes."""
        nbytes: dict[_Stream, float] = defaultdict(float)
        for holder, taker, role, size in epoch.streams:
            nbytes[_Stream(seats[holder] if holder else None, seats[taker] if taker else None, role)] += size
        preloads = [(_Stream(None, seats[taker], role), size) for taker, role, size in epoch.preloads]
        streams = (*nbytes, *(stream for stream, _ in preloads))
        kept = {stream: routed[stream] if stream in routed else self._routed(stream) for stream in streams}
        loading = sum((size * kept[stream] for stream, size in preloads), self._router.idle())
        late = max(float(loading.max()) - epoch.loading, 0)
        busy = sum((size * kept[stream] for stream, size in nbytes.items()), self._router.idle())
        is_pipeline = len(epoch.ops) > 1 and epoch.microbatch > 1
        loads = np.append(list(epoch.limits.values()) if is_pipeline else epoch.pace, busy)
        crowding = float(np.linalg.norm(loads, _SOFTNESS) - epoch.pace + _HOP_PRICE * busy.mean())
        return _Arrangement(seats, epoch, kept, busy, late, epoch.cycles + late + epoch.microbatch * crowding)

    def _lifted(self, now: _Arrangement, rng: Random) -> list[Operator]:
        """Any operator, or half the time one that loads the busiest link, and some that are near it."""
        seat = rng.choice(list(now.seats.values()))
        if rng.random() < 0.5:
            busiest = now.busy.argmax()
            crowd = (stream for stream, routed in now.routed.items() if routed[busiest])
            seat = rng.choice([end for stream in crowd for end in (stream.holder, stream.taker) if end] or [seat])
        near = sorted(now.seats, key=lambda op: dist(now.seats[op].spot.corner, seat.spot.corner) * rng.random())
        return near[: rng.randint(1, _MOST_LIFTED)]

    def _neighbour(self, now: _Arrangement, rivals: Mapping[Operator, Models], rng: Random) -> Seats | None:
        """Some operators in new places, largest first. Half the time, one tries a rival that keeps the pace first."""
        lifted = sorted(self._lifted(now, rng), key=lambda op: -now.seats[op].model.cores)
        seats, pace = dict(now.seats), max(now.epoch.pace, now.busy.max())
        height, width = self._placer.machine.grid
        spare = height * width - taken_by(seats).bit_count()
        taken = taken_by(seats) - sum(seats[op].spot.mask for op in lifted)
        for op in lifted:
            own = seats[op].model
            models = [m for m in rivals.get(op, ()) if m.cycles <= pace and m.cores <= own.cores + spare]
            rng.shuffle(models)
            models.insert(0 if rng.random() < 0.5 else len(models), own)
            if not (seat := next(self._free_seats(op, models, taken, rng), None)):
                return None
            seats[op], taken, spare = seat, taken | seat.spot.mask, spare + own.cores - seat.model.cores
        return seats

    def _free_seats(self, op: Operator, models: Sequence[OpModel], taken: int, rng: Random) -> Iterator[Seat]:
        for model in models:
            if free := [spot for spot in self._placer.spots(op, model) if not spot.mask & taken]:
                yield Seat(model, rng.choice(free))
