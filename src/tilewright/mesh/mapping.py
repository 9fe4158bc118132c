"""A model on the mesh, and the steps that put it there."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from math import inf
from typing import Any

from tilewright.backends.tensix.formats import BF16, FIDELITIES
from tilewright.graph.nodes import Graph
from tilewright.hardware.tensix import Tensix
from tilewright.mesh.allocators import allocate
from tilewright.mesh.balancer import Balancer
from tilewright.mesh.buda.listing import every_model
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
_POLICIES = {"optimal": optimal, "window": window, "nlp": nlp, "cnn": cnn, "ribbon": ribbon}


@dataclass(frozen=True, eq=False)
class MeshMapping:
    machine: Tensix
    options: Options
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
    def over_target(self) -> list[PlacedOp]:
        """The operators that take longer than `target_cycles`, the slowest first."""
        ops = (op for epoch in self.epochs for op in epoch.ops if op.cycles > (self.options.target_cycles or inf))
        return sorted(ops, key=lambda op: -op.cycles)


def _lister(options: Options) -> Lister:
    if options.policy in BUDA_POLICIES:
        return partial(every_model, preloads=options.microbatch > 1)
    return unbeaten_models if options.policy == "optimal" else best_models


def _windows_for_host(flow: Dataflow, machine: Tensix, options: Options) -> set[str]:
    """Those of a model's inputs, if no override names them and two microbatches leave the host's queues room."""
    windows = [op for op in flow.operators if op.kind == "windows" and all(read.tensor.is_input for read in op.reads)]
    nbytes = 2 * options.microbatch * sum(op.out.nbytes for op in windows)
    has_room = nbytes <= _HOST_SHARE * machine.mesh.hugepages * machine.mesh.hugepage_bytes
    return {op.name for op in windows if has_room and not options.names(op.name)}


def map_graph(graph: Graph, machine: Tensix, overrides: Mapping[str, Any]) -> MeshMapping:
    flow = lower(graph)
    options = parse_options(overrides, flow, len(machine.dram.banks))
    on_host = _windows_for_host(flow, machine, options)
    if options.weight_format or on_host:  # which could be read only once the operators had names
        flow = lower(graph, options.weight_format, on_host)
    for op in flow.operators:
        op.phases, op.u_kt = options.precision.get(op.name, op.phases), options.u_kt.get(op.name)
    balancer = Balancer(flow.operators, machine, options, _lister(options))
    epochs = list(_POLICIES[options.policy](balancer))
    queues = queues_of(epochs, machine, options)
    allocate(queues, len(epochs), machine, options)
    return MeshMapping(machine, options, flow, balancer.legal, epochs, {queue.tensor: queue for queue in queues})
