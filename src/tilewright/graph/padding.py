"""Padding that costs no copy: a producer writes straight onto the pitch that its consumer wants."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

from tilewright.graph.builder import FEW_CHANNELS
from tilewright.graph.nodes import AttentionNode, ContractionNode, Graph, Node, relocated
from tilewright.graph.views import Buffer, View
from tilewright.hardware.machine import Machine
from tilewright.ops.tensor import ceil_div
from tilewright.planning.padding import Pitch, open_pitch, preferred_pitch
from tilewright.sizes import is_open


@dataclass(frozen=True)
class Padding:
    """`obstacle` says why the pitch that was wanted could not be had."""

    tensor: str
    consumer: str
    row: int
    pitch: Pitch
    obstacle: str | None = None
    is_weight: bool = False


def _rows(node: ContractionNode) -> Iterator[tuple[View, int]]:
    """Each operand that is read in dense rows, and the pitch that those have now."""
    if node.windows:
        pitch = min((stride for axis, stride in enumerate(node.a.strides) if stride and axis != 1), default=0)
        if node.a.strides[1] == 1 and node.a.shape[1] > FEW_CHANNELS and pitch > 1:
            yield node.a, pitch
        return
    for operand in (node.a, node.b):
        fast, slow = sorted(operand.strides[2:])
        if fast == 1 < slow:
            yield operand, slow


def weight_paddings(graph: Graph, machine: Machine) -> list[Padding]:
    """Advice for a runtime that reads weights where they lie. Our own kernels repack them."""
    paddings: dict[Buffer, Padding] = {}
    for node in (node for node in graph.nodes if isinstance(node, ContractionNode)):
        _, m, n, k = node.problem.extents
        for operand, row in [(node.b, k)] if node.windows else _rows(node):
            if (buffer := operand.buffer).constant and row:
                pitch = preferred_pitch(machine, buffer.dtype, row, m, n, buffer.size // row)
                if pitch.pad_bytes:
                    paddings.setdefault(buffer, Padding(buffer.name, node.name, row, pitch, is_weight=True))
    return list(paddings.values())


def _wishes(node: Node, machine: Machine) -> Iterator[tuple[Buffer, int, Pitch]]:
    """For each buffer that it reads in dense rows: their pitch now, and the one that it wants."""
    if isinstance(node, ContractionNode):
        _, m, n, _ = node.problem.extents
        for operand, row in _rows(node):
            buffer = operand.buffer
            if is_open(row):
                yield buffer, row, open_pitch(machine, buffer.dtype, row)
            else:
                yield buffer, row, preferred_pitch(machine, buffer.dtype, row, m, n, buffer.size // row)
    elif isinstance(node, AttentionNode) and node.mask and node.mask.strides[3] == 1:
        pitches = [stride for extent, stride in node.mask.axes[:3] if extent > 1 and stride]
        if pitches and pitches[-1] == (row := node.mask.shape[3]):
            # An open row always gets some padding, so that no plan hangs on whether it has any.
            yield node.mask.buffer, row, open_pitch(machine, node.mask.dtype, row, spare=int(is_open(row)))


def pad_rows(graph: Graph, machine: Machine) -> tuple[Graph, list[Padding]]:
    users, fixed, nodes = graph.users(), graph.fixed, list(graph.nodes)
    paddings: dict[Buffer, Padding] = {}
    for consumer in graph.nodes:
        for buffer, row, pitch in _wishes(consumer, machine):
            if not (is_open(pitch.pad_bytes) or pitch.pad_bytes) or buffer.constant or buffer in paddings:
                continue
            rows, obstacle = ceil_div(buffer.size, row), None
            dense = View(buffer, (), ()).with_axes([(rows, row), (row, 1)])
            wider = replace(buffer, size=rows * pitch.elements)
            padded = View(wider, (), ()).with_axes([(rows, pitch.elements), (row, 1)])
            if buffer in fixed:
                obstacle = "its layout is the caller's"
            elif None in (moved := {user: relocated(nodes[user], dense, padded) for user in users[buffer]}).values():
                obstacle = "another operator reads or writes it across rows"
            else:
                for user, node in moved.items():
                    nodes[user] = node or nodes[user]
            paddings[buffer] = Padding(buffer.name, consumer.name, row, pitch, obstacle)
    return replace(graph, nodes=nodes), list(paddings.values())
