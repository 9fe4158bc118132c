"""The picture of one epoch: the chip, with its operators beside it and its tensors below."""

from collections.abc import Iterator, Sequence
from itertools import product

from tilewright.backends.tensix.device.noc import topology
from tilewright.hardware.tensix import Coordinate, Tensix
from tilewright.mesh.l1 import usable_l1
from tilewright.mesh.mapping import MeshMapping
from tilewright.mesh.operators import MeshTensor
from tilewright.mesh.simulator.timing import EpochTiming
from tilewright.ops.tensor import ceil_div
from tilewright.report.drawing import WIDTH, Box, Figure, Label, Line
from tilewright.report.mesh.text import why_operator, why_tensor

_CHIP_WIDTH, _ROW, _GAP, _BAR = 540, 38, 8, 4
_LIST_ROW, _TENSOR_COLUMNS = 18, 3
_BLUE, _RED = 0, 3
_LEAST_DRAWN, _CROWDED = 0.02, 0.5  # of a link's time
_LEGEND = (
    "The bar on a core is its L1 in use, the D tiles are DRAM banks, and a thicker link is busier (red: over half)."
)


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
                yield Line(
                    ends, 1 + 9 * busy, _RED if busy > _CROWDED else _BLUE, f"{name}: busy {busy:.0%} of the time"
                )


def _banks(mapping: MeshMapping, tensors: Sequence[MeshTensor], timing: EpochTiming) -> Iterator[Box]:
    in_dram = [queue for tensor in tensors if (queue := mapping.queues.get(tensor)) and not queue.is_on_host]
    for number, bank in enumerate(mapping.machine.dram.banks):
        held = [queue.tensor.name for queue in in_dram if any(place.bank == number for place in queue.places)]
        detail = "\n  ".join([f"bank {number}: busy {timing.busy.get(f'bank {number}', 0):.0%} of the time", *held])
        yield _tile(mapping.machine, bank.ports[0], None, f"D{number}", detail)


def _add_operators(figure: Figure, mapping: MeshMapping, number: int) -> None:
    """Each on its cores, and in a list."""
    machine, ops, left = mapping.machine, mapping.epochs[number].ops, _CHIP_WIDTH + 44
    owned = {core for op in ops for core in op.cores}
    for core in (core for core in machine.workers if core not in owned):
        state = "is idle" if core in machine.rectangle(*machine.grid) else "is kept for dispatch"
        figure.boxes.append(_tile(machine, core, None, "", f"{core} {state}"))
    for index, op in enumerate(ops):
        detail, used = why_operator(mapping, number, op), op.l1_bytes / usable_l1(machine)
        for box in (_tile(machine, core, index, str(index), detail) for core in op.cores):
            bar = Box(box.x, box.y + box.height - _BAR, box.width * used, _BAR, None, "", f"L1 is {used:.0%} full")
            figure.boxes += [box._replace(height=box.height - _BAR), bar]
        figure.labels.append(Label(left - 6, index * _LIST_ROW + 12, str(index), "end"))
        figure.boxes.append(Box(left, index * _LIST_ROW, WIDTH - left, _LIST_ROW - 2, index, op.name, detail))


def _add_tensors(figure: Figure, mapping: MeshMapping, tensors: Sequence[MeshTensor]) -> None:
    """In columns under what is there, each after its home."""
    rows, pitch, top = ceil_div(len(tensors), _TENSOR_COLUMNS), WIDTH / _TENSOR_COLUMNS, figure.height + _GAP
    for index, tensor in enumerate(tensors):
        queue = mapping.queues.get(tensor)
        home = "L1" if not queue else "host" if queue.is_on_host else "DRAM"
        x, y = index // rows * pitch + 44, top + index % rows * _LIST_ROW
        figure.labels.append(Label(x - 6, y + 12, home, "end"))
        figure.boxes.append(Box(x, y, pitch - 44, _LIST_ROW - 2, None, tensor.name, why_tensor(mapping, tensor)))
    figure.height = top + rows * _LIST_ROW


def chip(mapping: MeshMapping, number: int, timing: EpochTiming) -> Figure:
    machine, ops = mapping.machine, mapping.epochs[number].ops
    operators = [op.operator for op in ops if op.operator.kind != "nop"]
    tensors = list(dict.fromkeys(each for op in operators for each in (*(read.tensor for read in op.reads), op.out)))
    caption = f"Simulated: {timing.cycles:,.0f} cycles. The bottleneck is {timing.bottleneck}."
    figure = Figure(
        f"Epoch {number}",
        max(machine.noc.height * _ROW, len(ops) * _LIST_ROW),
        caption if number else f"{caption} {_LEGEND}",
        list(_banks(mapping, tensors, timing)),
        list(_links(machine, timing)),
    )
    _add_operators(figure, mapping, number)
    _add_tensors(figure, mapping, tensors)
    return figure
