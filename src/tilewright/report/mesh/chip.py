"""The picture of one epoch: the chip, with its operators and its tensors below."""

import re
from collections.abc import Iterator, Sequence
from itertools import product

from tilewright.backends.tensix.device.noc import topology
from tilewright.hardware.tensix import Tensix
from tilewright.mesh.epoch import PlacedOp
from tilewright.mesh.l1 import usable_l1
from tilewright.mesh.mapping import MeshMapping
from tilewright.mesh.operators import MeshTensor
from tilewright.mesh.simulator.timing import EpochTiming
from tilewright.ops.tensor import ceil_div
from tilewright.report.drawing import BLUE, COLOURS, RED, WIDTH, Box, Figure, Label, Line
from tilewright.report.mesh.text import by, why_operator, why_tensor
from tilewright.report.tensix import GAP, ROW, chip_tile

_BAR, _LIST_ROW, _LIST_COLUMNS, _MARGIN = 4, 18, 2, 44
_LEAST_DRAWN, _CROWDED = 0.02, 0.5  # of a link's time
_LEGEND = (
    "The bar on a core is its L1 in use, and the D tiles are DRAM banks. Arrows are links, thicker where busier and "
    "red when over half: NoC 0 runs right and down, NoC 1 left and up."
)


def _links(machine: Tensix, timing: EpochTiming) -> Iterator[Line]:
    """Each crosses the gap after its tile, in the way that its NoC goes."""
    network = topology(machine)
    for x, y, noc, axis in product(range(machine.noc.width), range(machine.noc.height), (0, 1), (0, 1)):
        step = -1 if noc else 1
        target = ((x + step * (1 - axis)) % machine.noc.width, (y + step * axis) % machine.noc.height)
        for name in (network.link_names[link] for link in network.route(noc, (x, y), target)):
            if (busy := timing.busy.get(name, 0)) >= _LEAST_DRAWN:
                box, side = chip_tile(machine, target if noc else (x, y)), (1 + noc) / 3
                left, top = box.x + box.width * (side if axis else 1), box.y + box.height * (1 if axis else side)
                ends = [(left, top), (left + GAP * (1 - axis), top + GAP * axis)]
                colour, detail = RED if busy > _CROWDED else BLUE, f"{name}: busy {busy:.0%} of the time"
                yield Line(ends[::step], 1 + 5 * busy, colour, detail, has_arrow=True)


def _banks(mapping: MeshMapping, tensors: Sequence[MeshTensor], timing: EpochTiming) -> Iterator[Box]:
    in_dram = [queue for tensor in tensors if (queue := mapping.queues.get(tensor)) and not queue.is_on_host]
    for number, bank in enumerate(mapping.machine.dram.banks):
        held = [queue.tensor.name for queue in in_dram if any(place.bank == number for place in queue.places)]
        detail = "\n  ".join([f"bank {number}: busy {timing.busy.get(f'bank {number}', 0):.0%} of the time", *held])
        yield chip_tile(mapping.machine, bank.ports[0], None, f"D{number}", detail)


def _colours(ops: Sequence[PlacedOp], machine: Tensix) -> list[int]:
    """Greedy, so that operators whose cores touch differ, and otherwise the least used."""
    columns, rows = list(machine.worker_columns), list(machine.worker_rows)
    cells = [{(columns.index(x), rows.index(y)) for x, y in op.cores} for op in ops]
    colours: list[int] = []
    for own in cells:
        around = {(x + dx, y + dy) for x, y in own for dx, dy in product((-1, 0, 1), repeat=2)}
        near = [colour for colour, other in zip(colours, cells, strict=False) if other & around]
        colours.append(min(range(COLOURS), key=lambda colour: (near.count(colour), colours.count(colour))))
    return colours


def _short(name: str) -> str:
    """An exporter's name is a path of modules and then an operator, which says less if it is only arithmetic."""
    first, *merged = name.split(" + ")
    *modules, last = first.strip("/").split("/")
    is_generic = re.match(r"(MatMul|Gemm|Conv|Add|Mul|Div)(_|$)", last) and modules and modules[-1] != "self"
    return (modules[-1] if is_generic else last) + (f"+{len(merged)}" if merged else "")


def _add_list(figure: Figure, entries: Sequence[tuple[str, Box]]) -> None:
    """In columns under what is there. Each box is given its place."""
    rows, pitch, top = ceil_div(len(entries), _LIST_COLUMNS), WIDTH / _LIST_COLUMNS, figure.height + GAP
    for index, (key, box) in enumerate(entries):
        x, y = index // rows * pitch + _MARGIN, top + index % rows * _LIST_ROW
        figure.labels.append(Label(x - 6, y + 12, key, "end"))
        figure.boxes.append(box._replace(x=x, y=y, width=pitch - _MARGIN, height=_LIST_ROW - 2))
    figure.height = top + rows * _LIST_ROW


def _add_operators(figure: Figure, mapping: MeshMapping, number: int) -> None:
    """Each on its cores, and in a list."""
    machine, ops, entries = mapping.machine, mapping.epochs[number].ops, []
    owned = {core for op in ops for core in op.cores}
    for core in (core for core in machine.workers if core not in owned):
        state = "is idle" if core in machine.rectangle(*machine.grid) else "is kept for dispatch"
        figure.boxes.append(chip_tile(machine, core, None, "", f"{core} {state}"))
    for index, (op, colour) in enumerate(zip(ops, _colours(ops, machine), strict=True)):
        detail, used = why_operator(mapping, number, op), op.l1_bytes / usable_l1(machine)
        for box in (chip_tile(machine, core, colour, _short(op.name), detail) for core in op.cores):
            bar = Box(box.x, box.y + box.height - _BAR, box.width * used, _BAR, None, "", f"L1 is {used:.0%} full")
            figure.boxes += [box._replace(height=box.height - _BAR, family=str(index)), bar]
        entries.append((by(op.model.grid), Box(0, 0, 0, 0, colour, op.name, detail, str(index))))
    _add_list(figure, entries)


def _add_tensors(figure: Figure, mapping: MeshMapping, tensors: Sequence[MeshTensor]) -> None:
    """Each after its home."""
    entries = []
    for tensor in tensors:
        queue = mapping.queues.get(tensor)
        home = "L1" if not queue else "host" if queue.is_on_host else "DRAM"
        entries.append((home, Box(0, 0, 0, 0, None, tensor.name, why_tensor(mapping, tensor))))
    _add_list(figure, entries)


def chip(mapping: MeshMapping, number: int, timing: EpochTiming, has_legend: bool) -> Figure:
    machine, ops = mapping.machine, mapping.epochs[number].ops
    operators = [op.operator for op in ops if op.operator.kind != "nop"]
    tensors = list(dict.fromkeys(each for op in operators for each in (*(read.tensor for read in op.reads), op.out)))
    caption = f"Simulated: {timing.cycles:,.0f} cycles. The bottleneck is {timing.bottleneck}."
    figure = Figure(
        f"Epoch {number}",
        machine.noc.height * ROW,
        f"{caption} {_LEGEND}" if has_legend else caption,
        list(_banks(mapping, tensors, timing)),
        list(_links(machine, timing)),
    )
    _add_operators(figure, mapping, number)
    _add_tensors(figure, mapping, tensors)
    return figure
