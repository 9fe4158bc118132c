"""The command that reports on a TiledCopy, or finds one for a TiledMMA."""

from contextlib import suppress
from typing import Annotated, Any

from typer import Argument, Option

from tilewright.cli import options as o
from tilewright.cli.layouts import Latex, Picture, Svg, bank_report, collected_warnings, pasted_text, present
from tilewright.errors import InputError
from tilewright.layout import Layout, TiledCopy, TiledMMA, composition, cpp, find_copy, pictures
from tilewright.layout.core import read_last
from tilewright.layout.slices import Slice, as_slice, plain_layout
from tilewright.layout.tiled_copy import operand_copy


def _unpermuted(mma: TiledMMA) -> TiledMMA | None:
    """With the same tile size, if the permutation moves anything."""
    plain = TiledMMA(mma.atom, mma.atom_layout, list(mma.tile_size))
    moves = any(entry and (entry.offsets() != range(len(entry.offsets()))).any() for entry in mma.permutation)
    return plain if moves else None


def _row_major(extents: tuple[int, ...]) -> Slice:
    return as_slice(Layout(extents, (extents[1], 1)) if len(extents) == 2 else Layout(extents))


def _figures(copy: TiledCopy, tile: Slice) -> dict[str, Any]:
    return {"atom": str(copy.atom), **copy.report(tile)._asdict()}


def _described(copy: TiledCopy, tile: Slice | None, thread: int) -> dict[str, Any]:
    report: dict[str, Any] = {"atom": str(copy.atom), "threads": copy.threads, "tiler": list(copy.tiler)}
    report |= {"layout_TV": str(copy.layout_TV), "layout_S": str(copy.layout_S), "layout_D": str(copy.layout_D)}
    if tile is not None:
        report |= {"tile": str(tile.layout), "thread": thread, "partition_S": str(copy.partition_S(tile, thread))}
        report |= {"partition_D": str(copy.partition_D(tile, thread)), **_figures(copy, tile)}
    return report


def _reported(copy: TiledCopy, tile: Slice | None, thread: int) -> dict[str, Any]:
    report = _described(copy, tile, thread)
    if tile is not None:
        if len(plain_layout(tile).modes) == 2:
            report |= bank_report(tile.layout, copy.atom.element.bits // 8, [copy])
        if copy._origin and (before := _unpermuted(copy._origin[0])):
            report["unpermuted"] = "this instruction does not fit"
            with suppress(InputError):
                report["unpermuted"] = _figures(operand_copy(copy.atom, before, copy._origin[1]), tile)
    return report


def _solved(
    mma: TiledMMA, operand: str, tile: Slice | None, element: str, thread: int, **where: Any
) -> tuple[TiledCopy, dict[str, Any]]:
    plain = as_slice(plain_layout(tile or _row_major(mma.whole_tiles(operand))))
    choice = find_copy(plain, element, mma, operand, **where)
    report = _described(choice.copy, plain, thread)
    if before := _unpermuted(mma):
        report["unpermuted"] = _figures(find_copy(plain, element, before, operand, **where).copy, plain)
    if where["memory"] == "shared":
        report["swizzle"] = str(choice.swizzle or "none helps")
        if choice.swizzle:
            report["ways_swizzled"] = choice.copy.report(composition(choice.swizzle, plain_layout(plain))).conflict_ways
        if choice.global_copy:
            report["global_copy"] = cpp.tiled_copy_call(choice.global_copy)
    return choice.copy, report


def copy(
    expression: Annotated[
        str, Argument(metavar="EXPR", help="A pasted make_tiled_copy(...), or a TiledMMA to solve for; - reads stdin.")
    ],
    tile: Annotated[
        str | None, Option(metavar="LAYOUT", help="The tile in memory: a layout, or a name that EXPR defines.")
    ] = None,
    operand: Annotated[str | None, Option(metavar="A|B|C", help="Find the widest copy of this operand.")] = None,
    element: Annotated[str, Option(metavar="TYPE", help="The C++ type of that operand's elements.")] = "half_t",
    memory: Annotated[str, Option(metavar="shared|global", help="Where that operand's tile is.")] = "shared",
    capability: Annotated[int, Option(help="The compute capability; stmatrix needs 90.")] = 80,
    thread: Annotated[int, Option(help="Show this thread's partitions.")] = 0,
    svg: Svg = None,
    latex: Latex = None,
    picture: Picture = True,
    as_json: o.Json = False,
) -> None:
    """Show a TiledCopy's vector width, coalescing and bank conflicts, or find the widest copy for a TiledMMA."""
    text = pasted_text(expression)
    with collected_warnings() as caught:
        given = None
        if tile:
            given = as_slice(f"{text}\n;\n{tile}" if tile.replace("::", "").isidentifier() else tile)
        if operand:
            where = {"memory": memory, "capability": capability}
            found, report = _solved(TiledMMA.parse(text), operand.upper(), given, element, thread, **where)
        elif isinstance(found := read_last(text, TiledCopy), TiledCopy):
            report = _reported(found, given, thread)
        else:
            raise InputError("that holds no TiledCopy; to find one for a TiledMMA, add --operand A, B or C")
    doubts = list(dict.fromkeys(str(each.message) for each in caught))
    report["cpp"] = cpp.tiled_copy_call(found)
    present(report, doubts, lambda: pictures.copy_figures(found), (svg, latex), picture, as_json)
