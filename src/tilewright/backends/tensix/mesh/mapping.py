"""A model on the mesh, and the steps that put it there."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from tilewright.backends.tensix.mesh import buda, ribbon, search
from tilewright.backends.tensix.mesh.balancer import Balancer
from tilewright.backends.tensix.mesh.epoch import Epoch, build_epoch
from tilewright.backends.tensix.mesh.legaliser import OpModel
from tilewright.backends.tensix.mesh.lowering import lower
from tilewright.backends.tensix.mesh.operators import Dataflow, Operator, Tensor
from tilewright.backends.tensix.mesh.options import Options, parse_options
from tilewright.backends.tensix.mesh.queues import Queue, allocate
from tilewright.graph.nodes import Graph
from tilewright.hardware.tensix import Tensix

_POLICIES = {
    "optimal": search.optimal,
    "window": search.window,
    "nlp": buda.nlp,
    "cnn": buda.cnn,
    "ribbon": ribbon.ribbon,
}


@dataclass(frozen=True, eq=False)
class MeshMapping:
    machine: Tensix
    options: Options
    flow: Dataflow
    legal: Mapping[Operator, Sequence[OpModel]]
    epochs: Sequence[Epoch]
    queues: Mapping[Tensor, Queue]


def map_graph(graph: Graph, machine: Tensix, overrides: Mapping[str, Any]) -> MeshMapping:
    flow = lower(graph)
    options = parse_options(overrides, flow)
    balancer = Balancer(flow.operators, machine, options)
    epochs = [
        build_epoch(balancer.placer.drawn_together(seats), machine, options.microbatch, reason)
        for seats, reason in _POLICIES[options.policy](balancer)
    ]
    return MeshMapping(machine, options, flow, balancer.legal, epochs, allocate(epochs, machine, options))
