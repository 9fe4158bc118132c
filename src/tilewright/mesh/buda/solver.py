"""TT-BUDA's graph solver: the models that each operator may still take, given its neighbours'."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from copy import copy
from functools import cache
from itertools import compress
from typing import NamedTuple, Self, TypeAlias

import numpy as np

from tilewright.mesh.balancer import Balancer
from tilewright.mesh.buda.rules import EdgeRules, Mask
from tilewright.mesh.legaliser import Models
from tilewright.mesh.op_model import OpModel
from tilewright.mesh.operators import Operator, Role, inner_reads
from tilewright.mesh.placer import Pick

Live: TypeAlias = bytes  # 1 or 0 for each of an operator's legal models
Chooser: TypeAlias = Callable[[Operator, Models], OpModel]


class _Pairs:
    """The legal pairs of models on an edge. Edges that are alike share them, and so what has been worked out."""

    def __init__(self, legal: Mask) -> None:
        self._legal, self.narrowed = legal, cache(self._narrowed)

    def _narrowed(self, made: Live, taken: Live) -> tuple[Live, Live]:
        makers, takers = np.frombuffer(made, bool), np.frombuffer(taken, bool)
        pairs, supported = self._legal[makers] & takers, makers.copy()
        supported[makers] = pairs.any(axis=1)
        return supported.tobytes(), pairs.any(axis=0).tobytes()


class _Edge(NamedTuple):
    producer: Operator
    consumer: Operator
    pairs: _Pairs


class Solver:
    """An operator in `cuts` has its operands go through DRAM, where the rules do not hold."""

    def __init__(self, balancer: Balancer) -> None:
        @cache
        def pairs(makers: Models, takers: Models, role: Role, is_in_order: bool) -> _Pairs:
            return _Pairs(EdgeRules(makers, takers, role, is_in_order).legal(balancer.machine.mesh))

        self._legal = legal = balancer.legal
        self._edges: dict[Operator, list[_Edge]] = defaultdict(list)
        for op, inner in inner_reads(legal).items():
            for source, read in inner:
                edge = _Edge(source, op, pairs(legal[source], legal[op], read.role, not read.halo))
                self._edges[source].append(edge)
                self._edges[op].append(edge)
        self._allowed: dict[Operator, Live] = {}  # before any rule
        self._live: dict[Operator, Live] = {}
        self.cuts: dict[Operator, str] = {}

    def over(self, ops: Iterable[Operator]) -> Self:
        """A fresh solver for some operators. What they read from the others comes through queues."""
        fresh = copy(self)
        fresh._allowed, fresh.cuts = {op: b"\1" * len(self._legal[op]) for op in ops}, {}
        fresh._settle()
        return fresh

    def branch(self) -> Self:
        other = copy(self)
        other._allowed, other._live, other.cuts = dict(self._allowed), dict(self._live), dict(self.cuts)
        return other

    def live(self, op: Operator) -> Models:
        return tuple(compress(self._legal[op], self._live[op]))

    def fix(self, op: Operator, model: OpModel) -> None:
        only = bytearray(len(self._legal[op]))
        only[self._legal[op].index(model)] = 1
        self._allowed[op] = self._live[op] = bytes(only)
        if not self._propagate([op]):
            self._settle()

    def picks(self, ops: Sequence[Operator], choose: Chooser) -> Iterator[Pick]:
        for op in ops:
            self.fix(op, model := choose(op, self.live(op)))
            yield op, model

    def _settle(self) -> None:
        """Starts again after each cut, which gives back the models that the edge had ruled out."""
        self._live = dict(self._allowed)
        while not self._propagate(list(self._live)):
            self._live = dict(self._allowed)

    def _propagate(self, changed: list[Operator]) -> bool:
        """Narrows the neighbours of `changed`, and theirs. An edge that is left no pair is cut, which gives False."""
        live = self._live
        while changed:
            for producer, consumer, pairs in self._edges[changed.pop()]:
                if producer not in live or consumer not in live or consumer in self.cuts:
                    continue
                made, taken = pairs.narrowed(live[producer], live[consumer])
                if 1 not in made:
                    self.cuts[consumer] = f"no model of {consumer.name} can take the slices of {producer.name}"
                    return False
                changed += [op for op, left in ((producer, made), (consumer, taken)) if left != live[op]]
                live[producer], live[consumer] = made, taken
        return True
