"""Matmul on a group of Tenstorrent cores that you choose: planned, checked, simulated and printed as kernels."""

import os
from collections.abc import Iterable
from contextlib import suppress
from itertools import product
from numbers import Integral

from tilewright.backends.tensix.device.dataflow import SPIN_LIMIT
from tilewright.backends.tensix.device.matrix import Arithmetic
from tilewright.backends.tensix.formats import BF16, FP32, phases_for
from tilewright.backends.tensix.group.blocking import GroupBlocking
from tilewright.backends.tensix.group.operands import L1Map, Operand, whole
from tilewright.backends.tensix.group.plan import GroupPlan
from tilewright.backends.tensix.group.program import GroupProgram
from tilewright.backends.tensix.group.team import SIDES, Mode, Team, coordinate
from tilewright.errors import InputError, PlanError
from tilewright.hardware.catalog import load_machine
from tilewright.hardware.tensix import Coordinate, Tensix
from tilewright.ops.tensor import ceil_div
from tilewright.planning.schedule import require

__all__ = ["GroupPlan", "L1Map", "Operand", "plan_group"]

_PREFETCH_TILES, _BLOCK_TILES = 8, 8


def plan_group(
    mt: int,
    kt: int,
    nt: int,
    members: Iterable[Coordinate] | int,
    *,
    mode: Mode,
    machine: str | os.PathLike[str],
    leader: int = 0,
    ragged: bool = False,
    prefetch_tiles: int | None = None,
    activation: Operand | Coordinate | None = None,
    weight: Operand | Coordinate | None = None,
    output: Operand | Coordinate | None = None,
    l1: L1Map | None = None,
    fidelity: str | None = None,
    spin_limit: int = SPIN_LIMIT,
) -> GroupPlan:
    """Plans (mt × kt) @ (kt × nt), in tiles of 32 × 32, for the workers at the NoC coordinates `members`.

    `leader` is an index into `members`. `ragged` lets cooperating members have unequal panels. The block depth is
    the largest divisor of `kt` within `prefetch_tiles`. By default each operand is bf16, in a bank of its own.
    Members that do not cooperate may be just a count, which takes the first workers, row by row. A wait for another
    core ends after `spin_limit` spins. A plan that would hang or corrupt the card raises PlanError.
    """
    mt, kt, nt = (whole(tiles, f"the dimension {name}", 1) for name, tiles in (("mt", mt), ("kt", kt), ("nt", nt)))
    chip = load_machine(machine) if isinstance(machine, str | os.PathLike) else None
    if not isinstance(chip, Tensix):
        raise InputError(f"machine={machine!r} must name a Tenstorrent chip, such as 'n150'")
    if isinstance(members, Integral) and mode in ("split", "independent"):
        workers = chip.rectangle(*chip.grid)
        require(
            whole(members, "members", 1) <= len(workers),
            f"{members} members are more than the {len(workers)} of {chip.name}'s grid",
        )
        members = workers[:members]
    if whole(spin_limit, "spin_limit", 1) >= 2**32:
        raise InputError(f"spin_limit={spin_limit} does not fit a kernel's argument; use less than 2**32")
    if not isinstance(members, Iterable) or not isinstance(l1, L1Map | None):
        raise InputError("members must be a list of NoC coordinates, such as [(1, 2), (2, 2)], and l1 an L1Map")
    team = Team(chip, tuple(coordinate(core, "member") for core in members), mode, whole(leader, "leader"))
    for name, tiles, parts in (("Nt", nt, team.group.n), ("Mt", mt, team.group.m)):
        require(
            ragged or not team.cooperates or tiles % parts == 0 or tiles < parts,
            f"{name} = {tiles} is not divisible by the {parts} members that share it; pass ragged=True",
        )
    a, b, out = _operands(chip, [activation, weight, output])
    phases = phases_for(fidelity, a.format, b.format)
    arithmetic = Arithmetic(chip.matrix, phases, FP32 if chip.matrix.fp32 else BF16)

    depths = _depths(kt, prefetch_tiles, chip)
    panels = ceil_div(mt, team.group.m), ceil_div(nt, team.group.n)

    def blocking(depth: int, size: int) -> GroupBlocking:
        block_m, block_n = (ceil_div(panel, ceil_div(panel, size)) for panel in panels)
        return GroupBlocking(team, mt, kt, nt, block_m, block_n, depth, a, b, out, arithmetic, l1=l1 or L1Map())

    # The largest blocks that fit. If none does, the smallest give the reason.
    *larger, smallest = product(depths, range(_BLOCK_TILES, 0, -1))
    for sizes in larger:
        with suppress(PlanError):
            fitting = blocking(*sizes)
            break
    else:
        fitting = blocking(*smallest)
    return GroupPlan(GroupProgram(fitting, int(spin_limit)))


def _depths(kt: int, prefetch_tiles: int | None, chip: Tensix) -> list[int]:
    """The block depths to try, deepest first. One that was asked for is not made shallower to fit."""
    limit = _PREFETCH_TILES if prefetch_tiles is None else whole(prefetch_tiles, "prefetch_tiles", 1)
    divisors = [depth for depth in range(min(limit, kt, chip.l1_bytes), 0, -1) if kt % depth == 0]
    return divisors if prefetch_tiles is None else divisors[:1]


def _operands(chip: Tensix, given: list[Operand | Coordinate | None]) -> list[Operand]:
    """Those left out take the first banks whose ports are in NoC rows that nothing else uses."""
    operands = [
        each if isinstance(each, Operand | None) else Operand.at(coordinate(each, side))
        for side, each in zip(SIDES, given, strict=True)
    ]
    dram, banks = chip.dram, range(len(chip.dram.banks))
    rows = {y for each in operands if each for bank in each.banks if bank in banks for _, y in dram.ports(bank)}
    complete = []
    for operand in operands:
        if operand is None:
            bank = min(banks, key=lambda each: dram.ports(each)[0][1] in rows)
            rows |= {y for _, y in dram.ports(bank)}
            operand = Operand.bank(bank)
        complete.append(operand)
    return complete
