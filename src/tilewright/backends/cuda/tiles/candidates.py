"""The choices worth pricing for a tile program."""

from collections.abc import Iterator, Sequence
from functools import partial
from math import prod

from msgspec.structs import replace

from tilewright.backends.cuda.tiles.block import dot_axes, longest_run
from tilewright.backends.cuda.tiles.choices import GpuTileChoices
from tilewright.backends.cuda.tiles.repacking import repacked
from tilewright.backends.cuda.tiles.threads import ATOM_ROWS, WARPGROUP
from tilewright.dtypes import DType
from tilewright.hardware.machine import Gpu
from tilewright.ops.tensor import ceil_div, round_up
from tilewright.planning.tile_programs import blocks_of, choices_with, combinations, launches
from tilewright.tile.passes.rewrite import free_loops
from tilewright.tile.passes.simplify import with_column_stores
from tilewright.tile.passes.split import split_loop
from tilewright.tile.passes.work import elements, grid, reach
from tilewright.tile.program import UNIT, TileProgram

_MOST_TILINGS = 24  # for one arrangement of warps
_COLUMNS, _F32_COLUMNS, _DEPTH = (128, 256, 64, 192, 160), (64, 128, 32), 64
_OVERLAPPED_COLUMNS = (128, 64, 160, 80, 192, 256)  # of a product whose result is the next one's operand
_LEAST = 16
_MOST_SUMS, _FEW_SUMS = 200, 48  # in a thread
_FULL_WAVES = 0.9
_COALESCED = 8  # threads, whose runs make a line of L2


def _extent(program: TileProgram, axis: int) -> int:
    return max(-axis if axis < 0 else reach(program, axis), 1)


def _product_sizes(program: TileProgram, loop: int, consumers: int) -> list[int]:
    dots, extent = program.find("dot"), _extent(program, loop)
    is_rows, is_columns, is_depth = (any(dot_axes(program, dot)[role] == loop for dot in dots) for role in range(3))
    if is_rows:
        return [atoms * ATOM_ROWS * consumers for atoms in (1, 2) if extent > (atoms - 1) * ATOM_ROWS * consumers]
    if any(program[dot].text == DType.f32 for dot in dots):
        options: Sequence[int] = _F32_COLUMNS if is_columns else [_DEPTH // 2]
    else:
        options = [_DEPTH] if not is_columns else _OVERLAPPED_COLUMNS if is_depth else _COLUMNS
    if grain := program[loop].grain:
        return [size for size in options if grain % size == 0]
    if extent < 4 * max(options):  # few tiles, which should be equally full
        return [round_up(ceil_div(extent, ceil_div(extent, size)), _LEAST) for size in options]
    return list(options)


def _sums(program: TileProgram, choices: GpuTileChoices) -> int:
    """Of the products of the busiest loop, in each thread."""
    main, consumers = launches(program, choices).main, choices.consumers
    totals = dict.fromkeys(main.scopes, 0)
    for dot in main.find("dot"):
        rows, columns = (elements(main, axis) for axis in main[dot].axes)
        totals[main.scopes[dot]] += round_up(rows, ATOM_ROWS * consumers) * columns // (WARPGROUP * consumers)
    return max(totals.values())


def _tiles(program: TileProgram, choices: GpuTileChoices) -> int:
    return max(prod(grid(launches(program, choices).main)), 1)


def _with_products(program: TileProgram, machine: Gpu) -> Iterator[GpuTileChoices]:
    is_hopper, dots = machine.capability == 90, program.find("dot")
    choices = partial(choices_with, GpuTileChoices, kernel="wgmma" if is_hopper else "mma_sync")
    may_rotate = is_hopper and any(dot_axes(program, dot)[2] in program[other].axes for dot in dots for other in dots)
    rows = max(_extent(program, program[dot].axes[0]) for dot in dots)
    for consumers in (each for each in (2, 1, 3) if rows > ATOM_ROWS * (each - 1)):
        sizes = {loop: _product_sizes(program, loop, consumers) for loop in free_loops(program)}
        for blocks in combinations(program, sizes, _MOST_TILINGS):
            plain = choices(blocks, consumers=consumers)
            sums, is_plenty = _sums(program, plain), _tiles(program, plain) > 16 * machine.sms
            if sums > _MOST_SUMS * 2 // max(consumers, 2) or (sums < _FEW_SUMS and is_plenty):
                continue
            for style in (plain, replace(plain, rotate=True, turns=consumers > 1)) if may_rotate else (plain,):
                yield style
                if consumers == 1:
                    yield replace(style, blocks_per_sm=2)
                elif is_hopper and sums >= 128:
                    yield replace(style, pair=True)
    # For tiles so wide that nothing else fits
    is_rows = {loop: any(program[dot].axes[0] == loop for dot in dots) for loop in free_loops(program)}
    for least in 2 * _LEAST, _LEAST:
        yield choices(
            {program[loop].text: ATOM_ROWS if each else least for loop, each in is_rows.items()}, prefetch=False
        )


def _plain_size(program: TileProgram, down: int, width: int, runs: int, loop: int) -> list[int]:
    is_rows, is_columns = (any(node.axes[side] == loop for node in program.nodes) for side in (0, 1))
    if is_rows and is_columns:
        return [32]
    return [width] if is_columns else [down, down * max(4 // runs, 1) if down > 1 else 1]


def _without_products(program: TileProgram) -> Iterator[GpuTileChoices]:
    run, columns = longest_run(program), {node.axes[1] for node in program.nodes} - {UNIT}
    runs = 1 << (ceil_div(max((_extent(program, axis) for axis in columns), default=1), run) - 1).bit_length()
    fixed_rows = max(elements(program, node.axes[0]) for node in program.nodes)
    # Larger blocks are slower, and are only for rows that would not fit otherwise.
    widest = min(max(runs // 8, 256), 1024) if max(columns, default=-1) < 0 else 256
    for each in (4, 2, 1, 8):  # runs to a thread
        across = min(max(runs // each, min(runs, _COALESCED)), widest)
        threads = max(across, WARPGROUP)
        if fixed_rows > 1 and max(columns, default=-1) >= 0:  # a loop can take narrow tiles, so spread the rows first
            threads = 2 * WARPGROUP
            across = min(across, max(threads >> (fixed_rows - 1).bit_length(), _COALESCED))
        size = partial(_plain_size, program, threads // across, across * run * each, each)
        for blocks in combinations(program, {loop: size(loop) for loop in free_loops(program)}, 2):
            yield choices_with(GpuTileChoices, blocks, consumers=threads // WARPGROUP, across=across)


def _splits(tiles: int, workers: int, steps: int) -> set[int]:
    """The most that fit in one wave, and the fewest that nearly fill their waves."""
    counts = range(1, min(steps, 4 * workers // tiles + 1) + 1)
    filling = (count for count in counts if count * tiles >= _FULL_WAVES * round_up(count * tiles, workers))
    return {min(workers // tiles, steps), next(filling, 1)} - {0, 1}


def _with_splits(program: TileProgram, machine: Gpu) -> Iterator[GpuTileChoices]:
    has_products, loop = bool(program.find("dot")), split_loop(program)
    for choices in _with_products(program, machine) if has_products else _without_products(program):
        yield choices
        if loop is not None:
            block = program[loop].number or blocks_of(choices)[program[loop].text]
            workers, steps = (
                machine.sms * (choices.blocks_per_sm if has_products else 4),
                ceil_div(_extent(program, loop), block),
            )
            yield from (
                replace(choices, splits=count) for count in sorted(_splits(_tiles(program, choices), workers, steps))
            )


def candidates(program: TileProgram, machine: Gpu) -> Iterator[GpuTileChoices]:
    for choices in _with_splits(with_column_stores(program), machine):
        yield choices
        if repacked(program)[1]:
            yield replace(choices, repack=True)
