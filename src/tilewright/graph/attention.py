"""Attention as one node: from a front end that names it, or found as two products round a softmax."""

from collections.abc import Callable
from dataclasses import replace
from functools import cache
from math import inf, prod
from typing import NamedTuple

import numpy as np

from tilewright.dtypes import FLOATS, DType
from tilewright.graph.builder import Builder
from tilewright.graph.constants import value_of
from tilewright.graph.fusion import fuse_sweeps, inline
from tilewright.graph.nodes import AttentionGradientsNode, AttentionNode, ContractionNode, Graph, Map, Node, relocated
from tilewright.graph.operators import is_counting
from tilewright.graph.rounding import with_narrowings
from tilewright.graph.views import Buffer, View
from tilewright.hardware.machine import Cpu, Machine
from tilewright.ops.attention import DTYPES, WIDEST
from tilewright.scalar.expr import ACC, NARROWINGS, READS, Expr, apply, const, fold, nodes, tensor, with_args
from tilewright.scalar.functions import equal, less, select
from tilewright.sizes import example, is_open

_ABSORBING = -1e30  # no score changes a sum with this
_MOST_WRITTEN_SCORES = 1 << 26
_MOST_COMPARED = 1 << 24  # elements of a constant mask
_LEAST_FACTOR = 2.0**-8  # a smaller one may be what keeps the scores from overflowing
_ROUNDINGS = [name for name, dtype in NARROWINGS.items() if dtype in FLOATS]


def is_quick(dtype: DType, on_cpu: bool) -> bool:
    """On a GPU, our kernels bring only 16-bit floats to the tensor cores."""
    return dtype in (DTYPES if on_cpu else (DType.bf16, DType.f16))


def fits(q: View, k: View, v: View) -> bool:
    widths = q.shape[-1], v.shape[-1]
    is_alike = q.dtype in DTYPES and q.dtype is k.dtype is v.dtype and k.shape[:-1] == v.shape[:-1]
    return is_alike and max(widths) <= WIDEST and bool(q.size and k.size and v.size)


def _distinct(mask: View) -> View:
    return mask.with_axes(mask.tensor.unbroadcast.axes)


def hides_only(mask: View, queries: int, keys: int) -> str | None:
    """Whether a constant mask hides "nothing", or is "causal"."""
    if not mask.is_constant:
        return None
    distinct = _distinct(mask)
    if distinct.size > _MOST_COMPARED:
        return None
    values = value_of(distinct)
    shown, hidden = (values, ~values) if mask.dtype is DType.bool else (values == 0, values <= np.float32(_ABSORBING))
    if shown.all():
        return "nothing"
    if is_open(queries, keys):
        return None
    past = np.tri(queries, keys, dtype=bool)
    return "causal" if queries == keys and (shown == past).all() and (hidden != past).all() else None


def _uncopied(x: View, writers: dict[Buffer, list[Node]], may_share: bool) -> View:
    """What a plain copy was made from. If it repeats each head, as `repeat_kv` does, the heads are there once."""
    match writers.get(x.buffer):
        case [Map(expr=expr, operands=(source,), out=out)] if expr == tensor(0) and source.dtype is x.dtype:
            (batch, heads, *rest), groups = (
                x.shape,
                range(1, x.shape[1] + 1) if may_share and not is_open(x.shape[1]) else [1],
            )
            for group in (each for each in reversed(groups) if heads % each == 0):
                split = x.reshaped([batch, heads // group, group, *rest])
                if (found := split and split.through(out, source)) and not found.strides[2] and found.strides[4] == 1:
                    return _uncopied(found.without([2]), writers, may_share)
    return x


def _with_unscaled_queries(node: AttentionNode, writers: dict[Buffer, list[Node]]) -> AttentionNode:
    """A model that scales its queries, and not its scores, would spend a pass on that."""
    q = _uncopied(node.q, writers, may_share=False)
    match writers.get(q.buffer):
        case [Map(expr=Expr(op="mul", args=(x, Expr(op="const", value=factor))), operands=(source,), out=out)]:
            unscaled = q.through(out, source) if x == tensor(0) and source.dtype is q.dtype else None
            if unscaled and unscaled.strides[3] == 1 and _LEAST_FACTOR <= factor <= 1:
                return replace(node, q=unscaled, scale=node.scale * factor)
    return node


def _with_fixed_width(x: View) -> View:
    """Kernels are compiled for it, so an open one is fixed by a guard."""
    return x.with_axes([*x.axes[:-1], (int(x.shape[-1]), x.strides[-1])])


def _for_training(node: AttentionNode, hides: Callable[[View, int, int], str | None]) -> AttentionNode:
    """An additive mask stays, as it changes the form of the log-sum-exp that passes from one graph to the other."""
    if node.mask and node.mask.dtype is DType.bool and (hidden := hides(node.mask, *node.mask.shape[2:])):
        return replace(node, mask=None, is_causal=node.is_causal or hidden == "causal")
    return node


def _direct(node: AttentionNode, writers: dict[Buffer, list[Node]]) -> list[Node]:
    node = _with_unscaled_queries(node, writers)
    k, v = (_uncopied(each, writers, may_share=True) for each in (node.k, node.v))
    if k.shape[1] != v.shape[1]:
        k, v = (_uncopied(each, writers, may_share=False) for each in (node.k, node.v))
    q, k, v, out = map(_with_fixed_width, (_uncopied(node.q, writers, may_share=False), k, v, node.out))
    node = replace(node, q=q, k=k, v=v, out=out)
    if node.mask and not node.lengths and (hidden := hides_only(node.mask, node.q.shape[2], k.shape[2])):
        return [replace(node, mask=None, is_causal=node.is_causal or hidden == "causal")]
    if node.mask and node.mask.strides[3] not in (0, 1):  # as a table of relative positions is, once it is permuted
        g = Builder()
        g.name = node.name
        dense = g.copy(_distinct(node.mask)).broadcast(node.mask.shape)
        return [*g.nodes, replace(node, mask=dense)]
    return [node]


class _Affine(NamedTuple):
    """scale · scores + rest"""

    scale: float
    rest: Expr


def _is_absorbing(term: Expr) -> bool:
    return term.op == "const" and term.value <= _ABSORBING


def _affine(x: Expr, scores: Expr) -> _Affine | None:
    if x == scores or scores not in nodes(x):
        return _Affine(1, const(0)) if x == scores else _Affine(0, x)
    parts = [_affine(arg, scores) for arg in x.args[-2:]]
    if len(parts) < 2 or not parts[0] or not parts[1]:
        return None
    (scale, rest), (other_scale, other) = parts[0], parts[1]
    match x.op:
        case "add" | "sub" if not other_scale:
            return _Affine(scale, other if rest == const(0) and x.op == "add" else apply(x.op, rest, other))
        case "mul" | "div" if not other_scale and other.op == "const" and 0 < abs(other.value) < -_ABSORBING:
            factor = other.value if x.op == "mul" else 1 / other.value
            return _Affine(scale * factor, rest if rest == const(0) else rest * factor)
        case "add" | "mul" if not scale:
            return _affine(apply(x.op, *x.args[::-1]), scores)
        case "max" if not other_scale and _is_absorbing(other):
            return _Affine(scale, apply("max", rest, other))
        case "select" if scores not in nodes(x.args[0]):
            is_filled = any(not own.scale and _is_absorbing(own.rest) for own in (parts[0], parts[1]))
            if scale == other_scale or is_filled:
                return _Affine(scale or other_scale, apply("select", x.args[0], rest, other))
    return None


def _softmax_of(expr: Expr, scores: Expr) -> _Affine | None:
    """Roundings of the scores are dropped: between fused steps, 16-bit arithmetic may keep f32."""

    def unrounded(node: Expr, args: list[Expr]) -> Expr:
        return args[0] if node.op in _ROUNDINGS and scores in nodes(node) else with_args(node, args)

    expr = fold(expr, unrounded)
    for peak in (node for node in nodes(expr) if node.op == "row_max"):
        weights = apply("exp", peak.args[0] - peak)
        softmax = weights * apply("div", 1, apply("row_sum", weights))
        if expr in (softmax, select(equal(peak, -inf), 0, softmax)):
            found = _affine(peak.args[0], scores)
            return found if found and not any(node.op.startswith("row_") for node in nodes(found.rest)) else None
    return None


def _is_causal(sweep: Map, rest: Expr) -> bool:
    """Whether all that it does is hide the keys whose number is greater than the query's."""
    *batch, _, _ = (0 for _ in sweep.out.shape)
    numbers = {x.strides: tensor(slot) for slot, x in enumerate(sweep.operands) if is_counting(x) and not x.offset}
    query, key = numbers.get((*batch, 1, 0)), numbers.get((*batch, 0, 1))
    return query is not None and key is not None and rest == select(less(query, key), -inf, 0)


def _mask(g: Builder, sweep: Map, rest: Expr) -> View | None:
    """It is computed once along the axes where nothing in it varies."""
    if rest == const(0):
        return None
    if rest.op == "tensor" and sweep.operands[rest.index].dtype in DTYPES:
        return sweep.operands[rest.index]
    shape, used = sweep.out.shape, [sweep.operands[node.index] for node in nodes(rest) if node.op in READS]
    needed = [extent if any(view.strides[axis] for view in used) else 1 for axis, extent in enumerate(shape)]
    views = [
        view.with_axes([*zip(needed, view.strides, strict=False), *view.axes[len(shape) :]]) for view in sweep.operands
    ]
    return g.compute(g.new(DType.f32, needed), rest, views).broadcast(shape)


def _attention(first: ContractionNode, sweep: Map, slot: int, second: ContractionNode) -> list[Node] | None:
    """The nodes that give what `second` does."""
    scores = sweep.operands[slot]
    if sweep.out.rank < 2 or scores.rank != sweep.out.rank:  # what is gathered from has axes of its own
        return None
    *batch, queries, keys = sweep.out.shape
    is_chained = sweep.out.size == first.out.size and scores.reshaped(first.out.shape) == first.out
    is_chained &= sweep.out.size == second.a.size and sweep.out.reshaped(second.a.shape) == second.a
    is_square = first.out.shape[2:] == second.a.shape[2:] == (queries, keys) and sweep.row_axes == (len(batch) + 1,)
    if not (is_chained and is_square and (found := _softmax_of(sweep.expr, tensor(slot)))):
        return None
    g = Builder()
    g.name, pair = second.name, (prod(batch[:-1]), prod(batch[-1:]))
    is_causal = _is_causal(sweep, found.rest)
    given = first.a, first.b, second.b.swap(), second.out, None if is_causal else _mask(g, sweep, found.rest)
    q, k, v, out, mask = (view and g.reshape(view, (*pair, *view.shape[-2:])) for view in given)
    assert q and k and v and out
    if not fits(q, k, v) or out.buffer is not second.out.buffer or out.dtype not in DTYPES:
        return None
    return [*g.nodes, AttentionNode(second.name, q, k, v, out, mask, found.scale, is_causal)]


def _on_split_batch(softmax: Map, before: Node | None) -> Map | None:
    """With the map `before` it, if that splits the batch in two, as Swin does to give each window its mask."""
    if not isinstance(before, Map) or before.row_axes or softmax.row_axes != (softmax.out.rank - 1,):
        return None
    shape, (read,) = before.out.shape, softmax.operands
    if shape[-2:] != read.shape[-2:] or before.out.size != read.size or read.rank != softmax.out.rank:
        return None
    if not ((out := softmax.out.reshaped(shape)) and (scores := read.reshaped(shape))):
        return None
    return inline(before, Map(softmax.name, out, softmax.expr, (scores,), (len(shape) - 1,)))


def _spelt_out(graph: Graph, machine: Machine) -> dict[Buffer, list[Node]]:
    """For the result of each second product, the nodes to write it in its place."""

    def is_product(node: Node) -> bool:
        return isinstance(node, ContractionNode) and not node.windows and node.expr == ACC and not node.b.is_constant

    if sum(map(is_product, graph.nodes)) < 2:
        return {}
    fused, found = fuse_sweeps(with_narrowings(graph)), {}
    writers, users, outputs = fused.writers(), fused.users(), {view.buffer for view in graph.outputs.values()}

    def private_writer(view: View) -> Node | None:
        is_private = view.buffer not in outputs and len(users[view.buffer]) == 2 and view.buffer in writers
        return writers[view.buffer][0] if is_private else None

    for second in filter(is_product, fused.nodes):
        if isinstance(second, ContractionNode) and isinstance(sweep := private_writer(second.a), Map):
            if len(sweep.operands) == 1:
                sweep = _on_split_batch(sweep, private_writer(sweep.operands[0])) or sweep
            is_worthwhile = is_quick(second.a.dtype, isinstance(machine, Cpu))
            for slot, view in enumerate(
                sweep.operands if is_worthwhile or example(sweep.out.size) > _MOST_WRITTEN_SCORES else ()
            ):
                if isinstance(first := private_writer(view), ContractionNode) and is_product(first):
                    is_read_once = sum(other.buffer is view.buffer for other in sweep.operands) == 1
                    if is_read_once and (replacement := _attention(first, sweep, slot, second)):
                        found[second.out.buffer] = replacement
    return found


def write_in_place_of_copies(graph: Graph) -> Graph:
    """An attention's result that is only copied, as into a concatenation, is written there in the first place."""
    users, fixed, work = graph.users(), graph.fixed, dict(enumerate(graph.nodes))
    for position, copy in enumerate(graph.nodes):
        if not isinstance(copy, Map) or copy.expr != tensor(0) or (source := copy.operands[0]).buffer in fixed:
            continue
        first, *readers = users[source.buffer]
        if readers == [position] and isinstance(writer := work.get(first), AttentionNode | AttentionGradientsNode):
            is_whole = source.dtype is copy.out.dtype and source.size == source.buffer.size and not source.repeats
            moved = relocated(writer, source, copy.out) if is_whole and source.has_distinct_elements else None
            if moved and all(view.tensor.is_contiguous_along(-1) for view in moved.writes):
                work[first] = moved
                del work[position]
    return replace(graph, nodes=list(work.values()))


def with_attention(graph: Graph, machine: Machine) -> Graph:
    """What is no longer read afterwards is left for fusion to drop."""
    found, work = _spelt_out(graph, machine), list[Node]()
    for node in graph.nodes:
        work += found.get(node.out.buffer, [node]) if isinstance(node, ContractionNode) else [node]
    writers = replace(graph, nodes=work).writers()
    hides = cache(hides_only)  # layers share their mask

    def simplified(node: Node) -> list[Node]:
        if isinstance(node, AttentionGradientsNode):
            return [replace(node, forward=_for_training(node.forward, hides))]
        if not isinstance(node, AttentionNode):
            return [node]
        return [_for_training(node, hides)] if node.logsumexp else _direct(node, writers)

    return replace(graph, nodes=[node for part in map(simplified, work) for node in part])
