"""A model on the mesh, and the steps that put it there."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from math import inf, sqrt
from typing import Any

from tilewright.backends.tensix.formats import BF16, FIDELITIES
from tilewright.graph.nodes import Graph
from tilewright.hardware.tensix import Tensix
from tilewright.mesh.allocators import allocate
from tilewright.mesh.balancer import Balancer
from tilewright.mesh.buda.listing import every_model
from tilewright.mesh.buda.solver import Solver
from tilewright.mesh.buffering import Choice
from tilewright.mesh.epoch import Epoch, PlacedOp
from tilewright.mesh.legaliser import Lister, Models, best_models, unbeaten_models
from tilewright.mesh.lowering import lower
from tilewright.mesh.operators import Dataflow, MeshTensor, Operator
from tilewright.mesh.options import BUDA_POLICIES, Options, parse_options
from tilewright.mesh.policies.cnn import cnn
from tilewright.mesh.policies.nlp import nlp
from tilewright.mesh.policies.optimal import optimal
from tilewright.mesh.policies.ribbon import ribbon
from tilewright.mesh.policies.window import window
from tilewright.mesh.queues import Queue, queues_of

_HOST_SHARE = 0.25


@dataclass(frozen=True, eq=False)
class MeshMapping:
    """Its `author` is the policy that chose it: the one in `options`, or a rival that `optimal` found faster."""

    machine: Tensix
    options: Options
    author: str
    flow: Dataflow
    legal: Mapping[Operator, Models]
    epochs: Sequence[Epoch]
    queues: Mapping[MeshTensor, Queue]

    @property
    def predicted_seconds(self) -> float:
        return sum(epoch.cycles for epoch in self.epochs) / self.machine.clock_hz

    @property
    def has_full_precision(self) -> bool:
        """Whether every matmul takes bf16 weights, at HiFi4."""
        formats, phases = self.options.weight_format.values(), self.options.precision.values()
        return all(each == BF16 for each in formats) and all(each == len(FIDELITIES) for each in phases)

    @property
    def tolerance(self) -> float:
        """The relative error that a check allows: half of the digits that its coarsest matmul keeps."""
        matmuls = [op for op in self.flow.operators if op.kind == "matmul"]
        bits = [min(2 * op.phases + 2, (read.tensor.format or BF16).precision) for op in matmuls for read in op.reads]
        return sqrt(2.0 ** -min(bits, default=BF16.precision))

    @property
    def over_target(self) -> list[PlacedOp]:
        """The operators that take longer than `target_cycles`, the slowest first."""
        ops = (op for epoch in self.epochs for op in epoch.ops if op.cycles > (self.options.target_cycles or inf))
        return sorted(ops, key=lambda op: -op.cycles)


def _windows_for_host(flow: Dataflow, machine: Tensix, options: Options) -> set[str]:
    """Those of a model's inputs, if no override names them and two microbatches leave the host's queues room."""
    windows = [op for op in flow.operators if op.kind == "windows" and all(read.tensor.is_input for read in op.reads)]
    nbytes = 2 * options.microbatch * sum(op.out.nbytes for op in windows)
    has_room = nbytes <= _HOST_SHARE * machine.mesh.hugepages * machine.mesh.hugepage_bytes
    return {op.name for op in windows if has_room and not options.names(op.name)}


class Mapper:
    """A graph as operators, for any policy to map. TT-BUDA's three share their models and their solver."""

    def __init__(self, graph: Graph, machine: Tensix, overrides: Mapping[str, Any]) -> None:
        flow = lower(graph)
        options = parse_options(overrides, flow, len(machine.dram.banks))
        on_host = _windows_for_host(flow, machine, options)
        if options.weight_format or on_host:  # which could be read only once the operators had names
            flow = lower(graph, options.weight_format, on_host)
        for op in flow.operators:
            op.phases, op.u_kt = options.precision.get(op.name, op.phases), options.u_kt.get(op.name)
        self.machine, self.options, self._flow = machine, options, flow
        self._balancers: dict[Lister, Balancer] = {}
        self._listers: dict[str, Lister] = {"optimal": unbeaten_models, "window": best_models}
        self._listers |= dict.fromkeys(BUDA_POLICIES, partial(every_model, preloads=options.microbatch > 1))

    def balancer(self, policy: str) -> Balancer:
        if (lister := self._listers[policy]) not in self._balancers:
            self._balancers[lister] = Balancer(self._flow.operators, self.machine, self.options, lister)
        return self._balancers[lister]

    @cached_property
    def _solver(self) -> Solver:
        return Solver(self.balancer("nlp"))

    def choices(self, policy: str, target_cycles: int | None) -> Iterator[Choice]:
        """The epochs of any policy but `optimal`, before they are arranged."""
        balancer = self.balancer(policy)
        if policy == "window":
            return window(balancer, target_cycles)
        if policy == "cnn":
            return cnn(balancer, self._solver)
        return {"nlp": nlp, "ribbon": ribbon}[policy](balancer, self._solver, target_cycles)

    def arranged(self, policy: str, choices: Iterable[Choice]) -> MeshMapping:
        return self._with_queues(policy, list(map(self.balancer(policy).arranger.arrange, choices)))

    def mapping(self, policy: str) -> MeshMapping:
        if policy == "optimal":
            return self._with_queues(policy, list(optimal(self.balancer(policy))))
        return self.arranged(policy, self.choices(policy, self.options.target_cycles))

    def _with_queues(self, policy: str, epochs: Sequence[Epoch]) -> MeshMapping:
        queues = queues_of(epochs, self.machine, self.options)
        allocate(queues, len(epochs), self.machine, self.options)
        by_tensor, legal = {queue.tensor: queue for queue in queues}, self.balancer(policy).legal
        return MeshMapping(self.machine, self.options, policy, self._flow, legal, epochs, by_tensor)
