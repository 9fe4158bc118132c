"""The tile sizes and groups worth pricing on a rectangle of cores."""

from collections.abc import Iterator

from tilewright.backends.tensix.formats import TILE
from tilewright.ops.tensor import round_up
from tilewright.planning import tile_programs
from tilewright.tile.passes.rewrite import free_loops
from tilewright.tile.passes.work import grid, reach
from tilewright.tile.program import TileProgram

_SIDES, _DEPTHS = (64, 32, 128), (256, 32, 128)


def blocks_of(program: TileProgram, most: int) -> Iterator[dict[str, int]]:
    """The smallest come last, since they fit if any do."""
    options = {}
    for loop in free_loops(program):
        enough = round_up(max(reach(program, loop), 1), TILE)
        options[loop] = [min(size, enough) for size in (_SIDES if program[loop].op == "parallel" else _DEPTHS)]
    yield from tile_programs.combinations(program, options, most)
    yield {program[loop].text: TILE for loop in options}


def why_unshared(program: TileProgram, axis: int, cores: int) -> str | None:
    """Why a row of cores cannot take adjacent tiles along a parallel axis, in step. Tile sizes are fixed."""
    loop, count = program.find("parallel")[axis], grid(program)[axis]
    if cores < 2:
        return "a row of one core has nobody to share with"
    if count % cores:
        return f"the {count} tiles along {program[loop].text} are no multiple of the {cores} cores in a row"
    if loop in program.sources(program.find("loop")):
        return f"a loop's bounds differ along {program[loop].text}, so the cores would not keep in step"
    return None
