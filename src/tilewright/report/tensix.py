"""A Tensix chip as a grid of tiles, and one matmul's traffic on it."""

from tilewright.backends.tensix.group.storage import Storage
from tilewright.backends.tensix.group.team import INPUTS, SIDES, Side
from tilewright.hardware.tensix import Coordinate, Tensix
from tilewright.report.drawing import BLUE, GREEN, ORANGE, PURPLE, RED, WIDTH, Box, Figure, Line

ROW, GAP = 46, 14
_COLOUR_OF: dict[Side, int] = {"activation": ORANGE, "weight": GREEN}
_LETTER_OF: dict[Side, str] = {"activation": "a", "weight": "b", "output": "out"}


def chip_tile(machine: Tensix, where: Coordinate, colour: int | None = None, label: str = "", detail: str = "") -> Box:
    pitch = WIDTH / machine.noc.width
    return Box(where[0] * pitch, where[1] * ROW, pitch - GAP, ROW - GAP, colour, label, detail)


def _ports(storage: Storage) -> dict[Coordinate, list[str]]:
    """The operands that pass through each DRAM port."""
    team, used = storage.team, dict[Coordinate, list[str]]()
    for side in SIDES:
        endpoints = [storage.endpoints[side][member] for member in team.movers(side)]
        ports = {port for bank, port in endpoints if bank is not None and port}
        if storage.blocking.operand(side).place == "interleaved":
            ports = {bank.ports[team.noc(side)] for bank in team.machine.dram.banks}
        for port in ports:
            used.setdefault(port, []).append(_LETTER_OF[side])
    return used


def group_chip(storage: Storage) -> Figure:
    team, machine, used = storage.team, storage.team.machine, _ports(storage)
    caption = (
        "In NoC coordinates. A sender reads its operand from DRAM and multicasts it to its rectangle. "
        "D is a port of a DRAM bank, with the operands that pass through it: a, b, and o for the output."
    )
    figure = Figure("Chip", machine.noc.height * ROW, caption)
    banks: dict[Coordinate, list[str]] = {}
    for bank in range(len(machine.dram.banks)):
        for port in machine.dram.ports(bank):
            banks.setdefault(port, []).append(str(bank))
    for port, numbers in banks.items():
        carried = used.get(port, [])
        detail = f"{port} is a port of bank {' and '.join(numbers)}, and carries {', '.join(carried) or 'nothing'}"
        label = " ".join([f"D{numbers[0]}", "".join(each[0] for each in carried)]).strip()
        figure.boxes.append(chip_tile(machine, port, PURPLE if carried else None, label, detail))
    figure.boxes += [
        chip_tile(machine, core, detail=f"{core} is idle") for core in machine.workers if core not in team.cores
    ]
    for member, core in enumerate(team.cores):
        rows, columns = storage.blocking.panel(member)
        lines = {side: line for side in INPUTS if (line := team.line(member, side))}
        sent = [side for side, line in lines.items() if line.leader == core]
        facts = [
            f"core {member} at {core}: rows {rows[0]} to {rows[-1]} and columns {columns[0]} to {columns[-1]}, in tiles"
        ]
        facts += [f"{side}: sent by {line.leader} on NoC {team.noc(side)}" for side, line in lines.items()]
        colour = RED if len(sent) > 1 else _COLOUR_OF[sent[0]] if sent else BLUE
        figure.boxes.append(chip_tile(machine, core, colour, str(member), "\n".join(facts)))
        for side in sent:
            near, far = (chip_tile(machine, corner) for corner in lines[side].rectangle.corners(0))
            margin = 2 + 3 * INPUTS.index(side)
            width, height = far.x + far.width - near.x + 2 * margin, far.y + far.height - near.y + 2 * margin
            figure.boxes.append(Box(near.x - margin, near.y - margin, width, height, _COLOUR_OF[side], is_outline=True))
            (x, y), (end_x, end_y) = chip_tile(machine, core).centre, far.centre
            figure.overlay.append(Line([(x + 18, y + 10), (end_x + 18, end_y + 10)], 1, has_arrow=True))
    names = {"sends a": ORANGE, "sends b": GREEN, "sends both": RED, "core": BLUE, "port in use": PURPLE, "idle": None}
    figure.legend = {
        name: colour for name, colour in names.items() if any(box.colour == colour for box in figure.boxes)
    }
    return figure
