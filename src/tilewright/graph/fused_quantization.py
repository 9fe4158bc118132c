"""Activations that are quantised by the product or the attention that makes them.

On a GPU no tile of those spans a row, so each block of a row gets a scale of its own, which the next product applies as
it sums. A CPU's thread can hold whole rows.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import TypeAlias, cast

from tilewright.dtypes import DType
from tilewright.graph.nodes import (
    AttentionNode,
    BlockScaledNode,
    ContractionNode,
    GatedNode,
    Graph,
    KernelNode,
    Map,
    Node,
)
from tilewright.graph.quantization import RowCodes, is_hopper
from tilewright.graph.views import View
from tilewright.hardware.machine import Machine
from tilewright.ops.coding import SCALE_BLOCK
from tilewright.ops.tensor import Tensor
from tilewright.scalar.expr import ACC, substitute, tensor
from tilewright.sizes import example

Seconds: TypeAlias = Callable[[KernelNode], float]
_MOST_ROWS = 1024  # with more, on Hopper, scales slow the next product by more than its price says
_UNPRICED_SECONDS = 2.5e-6  # that attention's quantising was measured to take on a GPU


def _quantizing_heads(node: AttentionNode, x: View, codes: View, scales: View) -> AttentionNode | None:
    """A block must be one head's part of a row, or all of it."""
    block, (_, heads, _, width) = x.shape[3] // scales.shape[3], node.out.shape
    blocks, out = x.reshaped((*scales.shape, block)), node.out.through(x, codes)
    spread = blocks and node.out.through(blocks, scales.unsqueeze(4).broadcast(blocks.shape))
    if node.logsumexp or not (out and spread):
        return None
    is_covered = (block, spread.repeats) in ((width, (3,)), (heads * width, (1, 3)))
    return replace(node, out=out, out_scale=spread.without([3])) if is_covered else None


def _quantizing(node: Node, x: View, codes: View, scales: View) -> KernelNode | None:
    """`node`, which wrote `x`, now writing its codes and their scales."""
    if isinstance(node, AttentionNode):
        return _quantizing_heads(node, x, codes, scales)
    if node.writes != (x,):
        return None
    if isinstance(node, BlockScaledNode):
        scaled = node
    elif isinstance(node, GatedNode) or (isinstance(node, ContractionNode) and not node.windows):
        scaled = BlockScaledNode(node.name, node)
    else:
        return None
    return replace(scaled, product=scaled.product.remapped(lambda view: codes if view == x else view), out_scale=scales)


def _scaled_in_blocks(node: Node, by_rows: View, scales: View) -> BlockScaledNode | None:
    if not isinstance(node, ContractionNode):
        return None
    factor = tensor(node.operands.index(by_rows.broadcast(node.out.shape)))
    product = node.computing(substitute(node.expr, {ACC * factor: ACC}), node.operands)
    return BlockScaledNode(node.name, product, a_scale=scales)


def _fused(old: Sequence[KernelNode], machine: Machine) -> list[KernelNode] | None:
    """From a producer, the two maps that quantise its result, and their readers: the producer and the readers."""
    producer, finder, coder, *readers = old
    assert isinstance(finder, Map) and isinstance(coder, Map)
    (x,), codes, by_rows = finder.operands, coder.out, finder.out.slice(3, 0, 1)
    *batch, m, k = x.shape
    if batch != [1, 1] or x.size != x.buffer.size:
        return None
    if machine.kind == "cpu":
        # Its threads share the rows, so at open sizes a call with few would leave most of them idle.
        is_open = any(view.is_open for view in (*producer.reads, x))
        return [whole, *readers] if not is_open and (whole := _quantizing(producer, x, codes, by_rows)) else None
    has_other_heads = isinstance(producer, AttentionNode) and producer.out.shape[3] != SCALE_BLOCK
    if k % SCALE_BLOCK or has_other_heads or (is_hopper(machine) and example(m) > _MOST_ROWS):
        return None
    scales = View.allocate(finder.name, Tensor.dense(DType.f32, (1, 1, k // SCALE_BLOCK, m))).swap()
    new = [_quantizing(producer, x, codes, scales), *(_scaled_in_blocks(node, by_rows, scales) for node in readers)]
    return None if None in new else [node for node in new if node]


def quantize_in_producers(graph: Graph, seconds: Seconds, machine: Machine) -> Graph:
    """Where that is the faster way."""
    users, fixed, work = graph.users(), graph.fixed, dict(enumerate(graph.nodes))
    for position, coder in enumerate(graph.nodes):
        if not isinstance(coder, RowCodes) or (x := coder.operands[0].buffer) in fixed:
            continue
        producer, *others = users[x]
        if others != [position - 1, position]:
            continue
        readers = users[coder.out.buffer][1:]
        old = [cast(KernelNode, work[place]) for place in (producer, *others, *readers)]
        apart = old[0], *old[2:]  # the two maps would be one pass
        unpriced = _UNPRICED_SECONDS if isinstance(old[0], AttentionNode) and machine.kind == "cuda" else 0
        if (new := _fused(old, machine)) and sum(map(seconds, new)) + unpriced < sum(map(seconds, apart)):
            work |= zip((producer, *readers), new, strict=True)
            del work[position - 1], work[position]
    return replace(graph, nodes=list(work.values()))
