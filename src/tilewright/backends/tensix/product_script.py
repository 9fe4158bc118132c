"""The files with which `run.py` tests one product on a card.

Each operand is a few random tiles, over and over, so the files are small at any size. The product is that of whole
tiles, and a lattice of its elements is checked.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from tilewright.backends.tensix import package
from tilewright.backends.tensix.device.dataflow import WORD_BYTES
from tilewright.backends.tensix.device.metalium import argument_words
from tilewright.backends.tensix.device.noc import NOCS
from tilewright.backends.tensix.formats import FP32, TILE, TILE_VALUES, untilize
from tilewright.backends.tensix.group import cost
from tilewright.backends.tensix.group.blocking import CONTROL, CONTROL_BYTES
from tilewright.backends.tensix.group.kernels import PREFIXES
from tilewright.backends.tensix.group.program import GroupProgram
from tilewright.backends.tensix.group.team import Side
from tilewright.backends.tensix.language.stores import Arenas, Store, Stored
from tilewright.backends.tensix.launch import ascending_corners
from tilewright.dtypes import DType
from tilewright.ops.tensor import Tensor, ceil_div
from tilewright.scalar.activations import ACTIVATIONS
from tilewright.scalar.expr import ACC
from tilewright.scalar.meaning import evaluate

_PERIOD = 61  # tiles; a prime, so that no two neighbouring panels are alike
_MOST_CHECKED = 256  # rows, and columns


class _Arena:
    """One operand's own interleaved allocation. A shard takes those of its pages that fall in the shard's bank."""

    def __init__(self, program: GroupProgram, side: Side, scale: float) -> None:
        blocking, pieces = program.blocking, dict.fromkeys(program.storage.pieces[side])
        self.format, self.start = blocking.format(side), min(piece.address for piece in pieces)
        self.pages = np.zeros(blocking.extents(side), np.int64)
        for piece in pieces:
            own = piece.page(*np.ix_(piece.rows, piece.columns))  # type: ignore[arg-type]
            if piece.bank is not None:
                turns = own + (piece.address - self.start) // self.format.tile_bytes
                own = turns * len(blocking.team.machine.dram.banks) + piece.bank
            self.pages[np.ix_(piece.rows, piece.columns)] = own
        drawn = np.random.default_rng(blocking.sides.index(side)).normal(0, scale, (_PERIOD, TILE_VALUES))
        self.pattern = self.format.encode(drawn.astype(np.float32))

    def elements(self, rows: NDArray[Any], columns: NDArray[Any]) -> NDArray[np.float64]:
        tiles = untilize(self.format.decode(self.pattern)[:, None]).astype(np.float64)
        rows = rows[:, None]
        found: NDArray[np.float64] = tiles[
            self.pages[rows // TILE, columns // TILE] % _PERIOD * TILE + rows % TILE, columns % TILE
        ]
        return found


def _arguments(program: GroupProgram, kernel: str, index: int, arenas: dict[Side, _Arena]) -> list[Any]:
    machine, own = program.blocking.team.machine, getattr(program.members[index], kernel)
    lines, plain = {"x": machine.worker_columns, "y": machine.worker_rows}, own | ascending_corners(own)
    named: dict[str, Any] = {"control": "control"}
    for side, arena in arenas.items():
        prefix, bank = PREFIXES[side], program.storage.endpoints[side][index].bank
        named[f"{prefix}_address"] = {"arena": side, "plus": own.get(f"{prefix}_address", 0) - arena.start}
        named |= {f"{prefix}_{axis}": {"bank": bank, "axis": axis} for axis in lines}
    for key, value in own.items():
        if key not in named and (axis := key.rpartition("_")[2]) in lines:
            named[key] = [axis, lines[axis].index(value), lines[axis].index(plain[key])]
    return argument_words(program.routines[kernel], own | named)


def _describe(program: GroupProgram, arenas: dict[Side, _Arena]) -> dict[str, Any]:
    blocking, team, arithmetic = program.blocking, program.blocking.team, program.blocking.arithmetic
    compute = {"fidelity": arithmetic.fidelity, "fp32": arithmetic.sums is FP32, "exact": blocking.exact_buffers}
    kernels = [
        {
            "source": f"{name}.cpp",
            **({"noc": NOCS[name]} if name in NOCS else compute),
            "arguments": [_arguments(program, name, index, arenas) for index in range(len(team.cores))],
        }
        for name in program.routines
    ]
    cores = [(team.machine.worker_columns.index(x), team.machine.worker_rows.index(y)) for x, y in team.cores]
    return {
        "control_bytes": CONTROL_BYTES,
        "status_words": [CONTROL[f"{kernel} status"] // WORD_BYTES for kernel in NOCS],
        "operators": [{"cores": cores, "buffers": package.describe_buffers(blocking.buffers), "kernels": kernels}],
    }


def script(program: GroupProgram, tolerance: float) -> dict[str, str | bytes]:
    """None for Grayskull, an operand in L1, independent members, or an output in a block format."""
    blocking, team, out = program.blocking, program.blocking.team, program.blocking.format("output")
    in_l1 = any(blocking.operand(side).place == "l1" for side in blocking.sides)
    if in_l1 or team.mode == "independent" or not out.dtype or team.machine.architecture not in package.ARCHITECTURES:
        return {}
    m, k, n = (TILE * tiles for tiles in (blocking.mt, blocking.kt, blocking.nt))
    arenas = {side: _Arena(program, side, k**-0.5 if side == "weight" else 1) for side in blocking.sides}
    down, across = (ceil_div(extent, _MOST_CHECKED) | 1 for extent in (m, n))
    rows, depth, columns = np.arange(0, m, down), np.arange(k), np.arange(0, n, across)
    expected = arenas["activation"].elements(rows, depth) @ arenas["weight"].elements(depth, columns)
    for side in blocking.added:
        expected += arenas[side].elements(rows * (not blocking.is_row(side)), columns)
    if blocking.function:
        expected = evaluate(ACTIVATIONS[blocking.function](ACC), expected)
    lattice = Stored(
        out, (Arenas().place(Store.of(out, (1, m, n))),), Tensor(DType.f32, expected.shape, (down * n, across))
    )
    patterns = {f"{side}.bin": arena.pattern.tobytes() for side, arena in arenas.items() if side != "output"}
    files = package.script_files(
        team.machine,
        [_describe(program, arenas)],
        {side: (int(arena.pages.max()) + 1, arena.format.tile_bytes) for side, arena in arenas.items()},
        {name: (name.removesuffix(".bin"), None) for name in patterns},
        ({}, {"out": package.describe_port(lattice, "output")}),
        microbatch=1,
        predicted_seconds=cost.price(blocking).seconds,
        tolerance=tolerance,
    )
    return {**files, **patterns, "expected.npz": package.npz({"out": expected[None].astype(np.float32)})}
