"""Fusion: maps into the epilogues of contractions, and maps and reduces into each other.

Two moves do all of it. `inline` evaluates a producer at its consumer's indices, and `absorb` the reverse.
"""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import replace
from functools import lru_cache
from typing import TypeVar

from tilewright.dtypes import BYTES, FLOATS, DType
from tilewright.graph.nodes import Computation, ContractionNode, Graph, Map, Node
from tilewright.graph.rounding import narrowed
from tilewright.graph.views import Buffer, View, memory_order
from tilewright.scalar.expr import (
    NARROWINGS,
    READS,
    REMEMBERED,
    STEPS,
    Expr,
    fold,
    nodes,
    renumber,
    substitute,
    tensor,
    with_args,
)
from tilewright.sizes import example

Producer = TypeVar("Producer", bound=Computation)
_MOST_OPERANDS, _MOST_TERMS, _MOST_DEPTH = 16, 4096, 96
_CHEAP_TERMS = 12  # so few may be computed again for each element that they are broadcast to
_COSTLY = {"exp", "log", "pow", "sin", "cos", "tanh", "erf", "sigmoid", "sqrt", "div"}
_COSTLY |= {"quotient", "remainder", "random"}
_EXACT = {*READS, *NARROWINGS}
_DOWN_CAST = DType.f32, DType.f64  # a node's result, and its reals


@lru_cache(REMEMBERED)
def _is_modest(expr: Expr) -> bool:
    terms: int = fold(expr, lambda _, counts: 1 + sum(counts))
    depth: int = fold(expr, lambda _, depths: 1 + max(depths, default=0))
    return terms <= _MOST_TERMS and depth <= _MOST_DEPTH


def _real(node: Computation) -> DType:
    """A kernel computes in f64 if it has a tensor of that type."""
    return DType.f64 if any(view.dtype is DType.f64 for view in (node.out, *node.reads)) else DType.f32


def _depends_on_real(node: Computation) -> bool:
    """Whether its results could change if its kernel's reals did."""
    terms = nodes(node.expr)
    has_reals = any(view.dtype in FLOATS for view in (node.out, *node.reads)) or any(t.op == "to_real" for t in terms)
    return has_reals and any(term.op not in _EXACT for term in terms)


def _passed(producer: Computation) -> Expr:
    """What a consumer would have read."""
    return narrowed(producer.expr, DType.f32) if (producer.out.dtype, _real(producer)) == _DOWN_CAST else producer.expr


def _checked(fused: Producer, *parts: Computation) -> Producer | None:
    keeps_types = all(_real(part) is _real(fused) or not _depends_on_real(part) for part in parts)
    return fused if keeps_types and len(fused.operands) <= _MOST_OPERANDS and _is_modest(fused.expr) else None


def _slots(producer: Computation, consumer: Map) -> list[int] | None:
    """Which of the consumer's operands the producer writes. None if they must pass through memory."""
    slots = [slot for slot, view in enumerate(consumer.operands) if view.buffer is producer.out.buffer]
    is_gathered = any(consumer.operands[slot].rank > consumer.out.rank for slot in slots)
    return None if is_gathered or consumer.out.buffer.fault else slots


def _all(views: list[View | None]) -> list[View] | None:
    return None if None in views else [view for view in views if view]


def _at(read: View, producer: Map, operand: View) -> View | None:
    """A producer's operand at the indices of `read`. The producer's row lies along the axes where `read` repeats."""
    matched = read.through(producer.out, operand)
    if matched is None or not producer.row_axes:
        return matched
    axes = matched.axes
    for axis, own in zip(read.repeats, producer.row_axes, strict=True):
        axes[axis] = operand.axes[own]
    return matched.with_axes(axes)


def _is_light(expr: Expr) -> bool:
    return len(nodes(expr)) <= _CHEAP_TERMS and not any(term.op in _COSTLY for term in nodes(expr))


def _is_worth_repeating(producer: Map, read: View, consumer: Map) -> bool:
    """Kernels compute once what stays the same along a row or a vector."""
    fastest = [axis for axis in memory_order(consumer.out.strides) if consumer.out.shape[axis] > 1][-1:]
    is_same_in_vector = not consumer.row_axes and set(fastest) <= set(read.repeats)
    if read.repeats in ((), consumer.row_axes) or is_same_in_vector:
        return True
    return _is_light(producer.expr)


def inline(producer: Map, consumer: Map) -> Map | None:
    slots, row_axes = _slots(producer, consumer), consumer.row_axes
    operands: list[View] = list(consumer.operands)
    if slots is None:
        return None
    replacements: dict[Expr, Expr] = {}
    for slot in slots:
        read = consumer.operands[slot]
        if producer.row_axes:
            row = [producer.out.shape[axis] for axis in producer.row_axes]
            is_same_row = [read.shape[axis] for axis in read.repeats] == row and row_axes in ((), read.repeats)
            if not is_same_row or producer.out.repeats != producer.row_axes:
                return None
            row_axes = read.repeats
        elif not _is_worth_repeating(producer, read, consumer):
            return None
        matched = _all([_at(read, producer, operand) for operand in producer.operands])
        if matched is None:
            return None
        replacements[tensor(slot)] = renumber(_passed(producer), range(len(operands), len(operands) + len(matched)))
        operands += matched
    fused = replace(consumer, row_axes=row_axes).computing(substitute(consumer.expr, replacements), operands)
    return _checked(fused, producer, consumer)


def _as_one_gather(producer: Node, consumer: Map) -> Node | None:
    """A table that is computed, perhaps by another gather, is computed at the gathered places instead."""
    if not isinstance(producer, Map) or producer.row_axes or consumer.out.buffer.fault:
        return None
    slots = [slot for slot, view in enumerate(consumer.operands) if view.buffer is producer.out.buffer]
    reads = [term for term in nodes(consumer.expr) if term.op in READS and term.index in slots]
    if len(reads) != 1 or reads[0].op != "gather" or example(consumer.out.size) > example(producer.out.size):
        return None
    table, lookups = consumer.operands[slots[0]], reads[0].args
    if (matched := _all([table.through(producer.out, operand) for operand in producer.operands])) is None:
        return None

    def gathered(term: Expr, args: list[Expr]) -> Expr:
        if term.op in READS:
            return Expr("gather", (*lookups, *args), len(consumer.operands) + term.index)
        return with_args(term, args)

    expr = substitute(consumer.expr, {reads[0]: fold(_passed(producer), gathered)})
    return _checked(consumer.computing(expr, [*consumer.operands, *matched]), producer, consumer)


def absorb(producer: Producer, consumer: Map) -> Producer | None:
    slots = _slots(producer, consumer)
    if consumer.row_axes or not slots or len(slots) > 1:
        return None
    read, count = consumer.operands[slots[0]], len(producer.operands)
    if not read.is_rearrangement_of(producer.out):
        return None
    matched = _all([producer.out.through(read, view) for view in (*consumer.operands, consumer.out)])
    if matched is None:
        return None
    shifted = renumber(consumer.expr, range(count, count + len(consumer.operands)))
    expr = substitute(shifted, {tensor(count + slots[0]): _passed(producer)})
    *sides, out = matched
    return _checked(replace(producer, out=out).computing(expr, [*producer.operands, *sides]), producer, consumer)


def _whole_sides(node: ContractionNode) -> list[View]:
    """Those that are no mere vectors."""
    return [side for side in node.operands if side.strides[node.column_axis] and side.strides[2]]


def suits_epilogue(expr: Expr, multiplied: DType) -> bool:
    refused = ["size", "gather", *(["int", "to_real", *STEPS] if multiplied in FLOATS else [])]
    return not any(term.op in refused for term in nodes(expr))


def as_epilogue(producer: Node, consumer: Map) -> ContractionNode | None:
    """Only what the contraction kernels do at full speed: vectors, and one tensor laid out like the output.

    A product of floats computes in reals. One of bytes may also take integers off its sums, and round them again.
    """
    if not isinstance(producer, ContractionNode) or not (fused := absorb(producer, consumer)):
        return None
    types = [DType.bf16, DType.f16, DType.f32]
    if producer.a.dtype in FLOATS:
        types += [DType.f64] if producer.a.dtype is DType.f64 else []
    else:
        types += [*BYTES, DType.i32]
    if any(view.dtype not in types for view in (fused.out, *fused.operands)):
        return None
    if not suits_epilogue(fused.expr, fused.a.dtype):
        return None
    whole = _whole_sides(fused)
    is_dense = all(view.tensor.is_contiguous_along(fused.column_axis) for view in (fused.out, *whole))
    return fused if is_dense and len(whole) <= 1 else None


def _as_early_epilogue(producer: Node, consumer: Map) -> Node | None:
    """The residual of a product of bytes waits until the maps are joined, as it may well be read as bytes too."""
    fused = as_epilogue(producer, consumer)
    return None if fused and fused.a.dtype in BYTES and _whole_sides(fused) else fused


def _as_one_map(producer: Node, consumer: Map) -> Node | None:
    if not isinstance(producer, Map) or producer.row_axes or consumer.row_axes:
        return None
    if any(view.repeats for view in consumer.operands if view.buffer is producer.out.buffer):
        return None  # a vector is better kept whole, in case the consumer becomes an epilogue
    return inline(producer, consumer)


def _as_one_sweep(producer: Node, consumer: Map) -> Node | None:
    return (inline(producer, consumer) or absorb(producer, consumer)) if isinstance(producer, Map) else None


def _fuse(graph: Graph, join: Callable[[Node, Map], Node | None]) -> Graph:
    """Joins each node to its only reader, in the reader's place, and drops nodes that nothing reads.

    Going backwards, the branches of a diamond have become one node by the time that its top is reached.
    """
    kept: dict[int, Node] = {}
    readers: dict[Buffer, set[int]] = defaultdict(set)
    writers = graph.writers()
    outputs = {view.buffer for view in graph.outputs.values()} | set(graph.faults)
    for position, node in reversed(list(enumerate(graph.nodes))):
        if node.writes and not any(readers[view.buffer] or view.buffer in outputs for view in node.writes):
            continue
        reads, place = node.reads, position
        while len(node.writes) == 1:
            buffer = node.writes[0].buffer
            if buffer in outputs or len(writers[buffer]) > 1 or len(readers[buffer]) != 1:
                break
            (next_place,) = readers[buffer]
            consumer = kept[next_place]
            if not isinstance(consumer, Map) or not (joined := join(node, consumer)):
                break
            if place != position:
                for view in kept.pop(place).reads:
                    readers[view.buffer].discard(place)
            node, place = joined, next_place
            kept[place], reads = node, node.reads
        kept[place] = node
        for view in reads:
            readers[view.buffer].add(place)
    return replace(graph, nodes=[kept[place] for place in sorted(kept)])


def is_widening(node: Map) -> bool:
    return node.expr == tensor(0) and node.out.dtype is DType.f32 and node.operands[0].dtype in (DType.bf16, DType.f16)


def is_cheap(node: Map) -> bool:
    """Whether it takes little arithmetic, and hardly more to read its operands than its result."""
    *given, made = (example(view.tensor.distinct_bytes) for view in node.arguments)
    return _is_light(node.expr) and 8 * sum(given) <= 9 * made


def recompute(graph: Graph, is_worthwhile: Callable[[Map], bool]) -> Graph:
    """Some maps are computed by each of their readers, if all those are maps too. They round as the tensor would."""
    work, fixed, writers = dict(enumerate(graph.nodes)), graph.fixed, graph.writers()
    users = graph.users()
    for position in range(len(work)):
        node = work[position]
        if not isinstance(node, Map) or node.row_axes or (buffer := node.out.buffer) in fixed:
            continue
        if len(writers[buffer]) > 1 or not is_worthwhile(node):
            continue
        rounded = replace(node, expr=narrowed(node.expr, buffer.dtype)) if buffer.dtype.itemsize == 2 else node
        readers = {user: work[user] for user in users[buffer][1:]}
        fused = {
            user: new
            for user, old in readers.items()
            if isinstance(old, Map) and (new := inline(rounded, old) or _as_one_gather(rounded, old))
        }
        if len(fused) == len(readers):
            work |= fused
            del work[position]
    return replace(graph, nodes=list(work.values()))


def fuse_sweeps(graph: Graph) -> Graph:
    return _fuse(_fuse(graph, _as_one_map), _as_one_sweep)


def fuse_gathers(graph: Graph) -> Graph:
    return _fuse(graph, _as_one_gather)


def fuse(graph: Graph) -> Graph:
    """Epilogues go first, so that a bias or a residual is not swept into a map that no epilogue could take."""
    for join in (_as_early_epilogue, _as_one_map, as_epilogue, _as_one_sweep):
        graph = _fuse(graph, join)
    return graph
