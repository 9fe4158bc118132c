"""A graph, and each kind of node that it may hold."""

from tilewright.graph.nodes.attention import AttentionGradientsNode, AttentionNode
from tilewright.graph.nodes.graph import Foreign, Graph, KernelNode, Node, relocated
from tilewright.graph.nodes.maps import Computation, Map, MapGroup, MultiMap, ScatterNode
from tilewright.graph.nodes.products import (
    BlockScaledNode,
    ContractionNode,
    ExpertsNode,
    GatedNode,
    Layer,
    VectorProductNode,
)

__all__ = [
    "AttentionGradientsNode",
    "AttentionNode",
    "BlockScaledNode",
    "Computation",
    "ContractionNode",
    "ExpertsNode",
    "Foreign",
    "GatedNode",
    "Graph",
    "KernelNode",
    "Layer",
    "Map",
    "MapGroup",
    "MultiMap",
    "Node",
    "ScatterNode",
    "VectorProductNode",
    "relocated",
]
