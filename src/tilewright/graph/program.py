"""A graph scheduled for a machine that runs one kernel at a time, from one memory."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache
from math import inf
from typing import cast

from msgspec.structs import replace

from tilewright.dtypes import DType
from tilewright.errors import PlanError
from tilewright.graph.arena import Arena, lifetimes, peak_bytes, place
from tilewright.graph.attention import with_attention, write_in_place_of_copies
from tilewright.graph.fused_quantization import quantize_in_producers
from tilewright.graph.gating import join_gates, split_gates
from tilewright.graph.grouping import group_maps
from tilewright.graph.joining import join_maps
from tilewright.graph.masks import share_mask_bounds
from tilewright.graph.nodes import (
    BlockScaledNode,
    ContractionNode,
    Foreign,
    GatedNode,
    Graph,
    KernelNode,
    Node,
    ScatterNode,
    VectorProductNode,
)
from tilewright.graph.padding import Padding, pad_rows
from tilewright.graph.passes import optimise
from tilewright.graph.quantization import (
    is_hopper,
    quantize_layers,
    stored_codes,
    with_integer_products_in_f64,
    with_real_epilogues,
)
from tilewright.graph.resizing import Resizer
from tilewright.graph.scaled_integers import keep_codes
from tilewright.graph.updates import update_in_place
from tilewright.graph.vectors import with_vector_products
from tilewright.graph.views import View
from tilewright.hardware.machine import Machine
from tilewright.ops.contraction import Contraction
from tilewright.ops.extended_matmul import ExtendedMatmul
from tilewright.ops.gated_matmul import GatedMatmul
from tilewright.ops.matmul import Matmul
from tilewright.ops.op import Op
from tilewright.ops.quantized import checked_scheme, coded_tensor
from tilewright.ops.tensor import Tensor
from tilewright.planning.backend import Backend, planner_of
from tilewright.planning.buckets import bucket_schedule, has_narrow_buckets
from tilewright.planning.schedule import AnySchedule
from tilewright.sizes import Numbers, Trace, example


@dataclass(frozen=True)
class Target:
    machine: Machine
    backend: Backend

    def problem(self, node: KernelNode, resized: Resizer) -> Op:
        if isinstance(node, GatedNode):
            gate, up = (self.problem(half, resized) for half in (node.gate, node.up))
            if isinstance(gate, ExtendedMatmul) and isinstance(up, ExtendedMatmul):
                return GatedMatmul(gate.matmul, up.matmul, up.offsets)
            return GatedMatmul(cast(Matmul, gate), cast(Matmul, up))
        if isinstance(node, BlockScaledNode):
            product = self.problem(node.product, resized)
            whole = product if isinstance(product, GatedMatmul) else ExtendedMatmul(cast(Matmul, product))
            return replace(whole, **{name: resized(view).tensor for name, view in node.scales.items()})
        if isinstance(node, VectorProductNode):
            return node.problem(lambda weights: prepacked(self, weights, 1))
        weights, problem = weights_of(node), resized(node).problem
        if weights and isinstance(node, ContractionNode) and isinstance(problem, Contraction):
            if coded := stored_codes(weights, self.machine):
                packed = coded_tensor(coded.coding, weights.shape[0], weights.shape[1], weights.dtype)
            else:
                packed = prepacked(self, weights.tensor, node.groups)
            return replace(problem, b=packed.with_axes([(1, 0)] * (4 - len(packed.shape)) + packed.axes))
        op: Op = problem
        return op

    def seconds(self, node: KernelNode) -> float:
        """At the sizes of the call at hand. Infinite if no kernel runs it."""
        op = self.problem(node, Resizer(example))
        try:
            return bucket_schedule(self.backend, op, op, self.machine, {}).price.seconds
        except PlanError:
            return inf

    def has_gated_kernel(self, node: GatedNode) -> bool:
        return self.machine.kind == "cpu" or self.seconds(node) < inf


@dataclass(frozen=True)
class Step:
    """A node and its `schedule`, which a foreign one lacks. `weights` are prepacked for it."""

    node: Node
    schedule: AnySchedule | None = None
    weights: View | None = None

    @property
    def seconds(self) -> float:
        return self.schedule.price.seconds if self.schedule else 0.0


@dataclass(frozen=True)
class GraphProgram:
    """What a layout comes to at the sizes of one call."""

    graph: Graph
    target: Target
    steps: Sequence[Step]
    paddings: Sequence[Padding]
    arena: Arena

    @property
    def total_seconds(self) -> float:
        return sum(step.seconds for step in self.steps)


def weights_of(node: Node) -> View | None:
    """The constant operand as `prepack` takes it: filters, or one (n, k) matrix."""
    if not isinstance(node, ContractionNode) or not node.b.buffer.constant or node.b.is_open:
        return None
    if node.b.dtype is DType.e4m3:  # which is widened as it is packed, block by block
        return None
    return node.b if node.windows else node.b.without((0, 1)) if node.b.shape[:2] == (1, 1) else None


@lru_cache(1024)
def prepacked(target: Target, weights: Tensor, groups: int) -> Tensor:
    return target.backend.prepack(weights, groups, target.machine, 0)[0]


@dataclass(frozen=True)
class GraphLayout:
    """A graph with its nodes fused and its buffers placed. Its sizes may be open."""

    graph: Graph
    target: Target
    overrides: Mapping[str, object]
    paddings: Sequence[Padding]
    arena: Arena

    @staticmethod
    def of(graph: Graph, target: Target, overrides: Mapping[str, object]) -> "GraphLayout":
        """The key "quantize" among the `overrides` is for the weights, and all others are for the planner."""
        graph = with_attention(graph, target.machine)
        has_bytes, overrides = target.machine.kind == "cpu" or is_hopper(target.machine), dict(overrides)
        graph = optimise(keep_codes(graph) if has_bytes else with_integer_products_in_f64(graph), has_any_strides=True)
        graph = with_real_epilogues(graph) if is_hopper(target.machine) else graph
        scheme = overrides.pop("quantize", None)
        has_gates = has_bytes and not overrides  # which are for plain products
        graph = split_gates(graph, target.has_gated_kernel) if has_gates else graph
        if scheme is not None:
            graph = quantize_layers(graph, checked_scheme(scheme), target.machine)
        graph = write_in_place_of_copies(share_mask_bounds(graph, target.machine))
        graph, paddings = pad_rows(update_in_place(graph), target.machine)
        graph = with_vector_products(graph) if target.machine.kind == "cuda" and not overrides else graph
        graph = join_gates(graph, target.has_gated_kernel) if has_gates else graph
        graph = graph if overrides else quantize_in_producers(graph, target.seconds, target.machine)
        graph = group_maps(join_maps(graph))
        return GraphLayout(graph, target, overrides, paddings, place(lifetimes(graph)))

    def _question(self, node: KernelNode, trace: Trace) -> tuple[Backend, Op, Op, Machine, Mapping[str, object]]:
        op, overrides = (
            self.target.problem(node, Resizer(trace.adopt)),
            self.overrides if isinstance(node, ContractionNode) else {},
        )
        return self.target.backend, op, Resizer(example)(op), self.target.machine, overrides

    def schedule(self, node: KernelNode, trace: Trace) -> AnySchedule:
        """It serves the sizes that the trace then admits, with the choices that are best for their bucket."""
        try:
            return bucket_schedule(*self._question(node, trace))
        except PlanError as error:
            raise PlanError(f"{node.name}: {error}") from None

    def has_narrow_buckets(self, node: KernelNode, numbers: Numbers) -> bool:
        backend, op, _, machine, _ = self._question(node, Trace(numbers, pricing=True))
        return has_narrow_buckets(planner_of(backend, op, machine), op)

    def at(self, numbers: Numbers = ()) -> GraphProgram:
        trace, fixed = Trace(numbers, pricing=True), Resizer(example)
        adopted, machine = Resizer(trace.adopt), self.target.machine

        def step(node: Node) -> Step:
            if isinstance(node, Foreign):
                return Step(fixed(adopted(node)))
            assert not isinstance(node, ScatterNode)
            schedule = self.schedule(node, trace)
            if (op := fixed(schedule.problem)) is not schedule.problem:
                schedule = planner_of(self.target.backend, op, machine).schedule(op, machine, fixed(schedule.choices))
            return Step(fixed(adopted(node)), schedule, weights_of(node))

        steps = [step(node) for node in self.graph.nodes]
        inputs, outputs, paddings, arena = fixed(
            adopted((self.graph.inputs, self.graph.outputs, self.paddings, self.arena))
        )
        graph = Graph(inputs, outputs, [step.node for step in steps])
        arena = Arena(arena.offsets, arena.nbytes, peak_bytes(lifetimes(graph)))
        return GraphProgram(graph, self.target, steps, [each for each in paddings if each.pitch.pad_bytes], arena)
