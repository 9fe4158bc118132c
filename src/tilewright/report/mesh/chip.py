"""A mapping onto the mesh in pictures: the epochs in time, and each one's chip."""

from collections.abc import Iterator, Sequence
from itertools import accumulate, product

from tilewright.backends.tensix.device.noc import topology
from tilewright.backends.tensix.mesh.l1 import usable_l1
from tilewright.backends.tensix.mesh.mapping import MeshMapping
from tilewright.backends.tensix.mesh.simulator.timing import EpochTiming
from tilewright.hardware.tensix import Coordinate, Tensix
from tilewright.report.drawing import WIDTH, Box, Figure, Label, Line, Span, lanes
from tilewright.report.mesh import why_operator, why_tensor

_CHIP_WIDTH, _ROW, _GAP, _LIST_ROW = 540, 38, 8, 18
_RED = 3
_LEGEND = (
    " The bar on a core is its L1 in use, the D tiles are DRAM banks, and a thicker link is busier (red: over half)."
)
_LEAST_DRAWN = 0.02  # of a link's time


def _tile(machine: Tensix, where: Coordinate, colour: int | None, label: str, detail: str) -> Box:
    pitch = _CHIP_WIDTH / machine.noc.width
    return Box(where[0] * pitch, where[1] * _ROW, pitch - _GAP, _ROW - _GAP, colour, label, detail)


def _links(machine: Tensix, timing: EpochTiming) -> Iterator[Line]:
    """Each crosses the gap after its tile, in the way that its NoC goes."""
    network = topology(machine)
    for x, y, noc, axis in product(range(machine.noc.width), range(machine.noc.height), (0, 1), (0, 1)):
        step = -1 if noc else 1
        target = ((x + step * (1 - axis)) % machine.noc.width, (y + step * axis) % machine.noc.height)
        for name in (network.link_names[link] for link in network.route(noc, (x, y), target)):
            if (busy := timing.busy.get(name, 0)) >= _LEAST_DRAWN:
                box, side = _tile(machine, target if noc else (x, y), None, "", ""), (1 + noc) / 3
                left, top = box.x + box.width * (side if axis else 1), box.y + box.height * (1 if axis else side)
                ends = [(left, top), (left + _GAP * (1 - axis), top + _GAP * axis)]
                yield Line(ends, 1 + 9 * busy, _RED if busy > 0.5 else None, f"{name}: busy {busy:.0%} of the time")


def _chip(mapping: MeshMapping, number: int, timing: EpochTiming) -> Figure:
    machine, epoch = mapping.machine, mapping.epochs[number]
    operators = [op.operator for op in epoch.ops if op.operator.kind != "nop"]
    tensors = dict.fromkeys(tensor for op in operators for tensor in (*(read.tensor for read in op.reads), op.out))
    left, width = _CHIP_WIDTH + 20, WIDTH - _CHIP_WIDTH - 20
    figure = Figure(
        f"Epoch {number}",
        max(machine.noc.height * _ROW, (len(epoch.ops) + len(tensors) + 2) * _LIST_ROW),
        f"Simulated: {timing.cycles:,.0f} cycles. The bottleneck is {timing.bottleneck}.{_LEGEND * (not number)}",
        lines=list(_links(machine, timing)),
    )
    owned = {core for op in epoch.ops for core in op.cores}
    for core in (core for core in machine.workers if core not in owned):
        state = "is idle" if core in machine.rectangle(*machine.grid) else "is kept for dispatch"
        figure.boxes.append(_tile(machine, core, None, "", f"{core} {state}"))
    for bank, own in enumerate(machine.dram.banks):
        held = [
            tensor.name
            for tensor in tensors
            if (queue := mapping.queues.get(tensor))
            and not queue.is_on_host
            and any(place.bank == bank for place in queue.places)
        ]
        detail = "\n  ".join([f"bank {bank}: busy {timing.busy.get(f'bank {bank}', 0):.0%} of the time", *held])
        figure.boxes.append(_tile(machine, own.ports[0], None, f"D{bank}", detail))
    for index, op in enumerate(epoch.ops):
        detail, used = why_operator(mapping, number, op), op.l1_bytes / usable_l1(machine)
        for box in (_tile(machine, core, index, str(index), detail) for core in op.cores):
            bar = Box(box.x, box.y + box.height - 4, box.width * used, 4, None, "", f"L1 is {used:.0%} full")
            figure.boxes += [box._replace(height=box.height - 4), bar]
        figure.labels.append(Label(left + 18, (index + 1) * _LIST_ROW + 12, str(index), "end"))
        figure.boxes.append(Box(left + 24, (index + 1) * _LIST_ROW, width - 24, _LIST_ROW - 2, index, op.name, detail))
    top = (len(epoch.ops) + 2) * _LIST_ROW
    figure.labels += [Label(left, 12, "Operators"), Label(left, top - 5, "Tensors")]
    for row, tensor in enumerate(tensors):
        queue = mapping.queues.get(tensor)
        home = "L1" if not queue else "host" if queue.is_on_host else "DRAM"
        y = top + row * _LIST_ROW
        figure.labels.append(Label(left, y + 12, home))
        figure.boxes.append(
            Box(left + 48, y, width - 48, _LIST_ROW - 2, None, tensor.name, why_tensor(mapping, tensor))
        )
    return figure


def mesh_figures(mapping: MeshMapping, timings: Sequence[EpochTiming]) -> list[Figure]:
    starts = list(accumulate((timing.cycles for timing in timings), initial=0.0))
    spans = [
        Span(start, timing.cycles, str(number), f"epoch {number}: bound by {timing.bottleneck}", number)
        for number, (start, timing) in enumerate(zip(starts, timings, strict=False))
    ]
    overview = lanes("Epochs, as simulated", [("one microbatch", spans, f"{starts[-1]:,.0f} cycles")])
    return [overview, *(_chip(mapping, number, timing) for number, timing in enumerate(timings))]
