"""The commands that evaluate and draw layouts and TiledMMAs."""

import re
import sys
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from math import prod
from pathlib import Path
from typing import Annotated, Any

from rich.console import Console
from typer import Argument, Option

from tilewright.cli import options as o
from tilewright.dtypes import parse_dtype
from tilewright.errors import InputError
from tilewright.layout import (
    Layout,
    TiledCopy,
    TiledMMA,
    bank_conflicts,
    contiguous_permutation,
    cosize,
    cpp,
    find_padding,
    find_swizzle,
    grids,
    pictures,
    size,
)
from tilewright.layout.atoms import atom_names
from tilewright.layout.banks import Access
from tilewright.layout.core import LayoutWarning, integer
from tilewright.layout.mma import AXES
from tilewright.layout.parser import MAX_CHARACTERS, evaluate
from tilewright.layout.slices import as_slice
from tilewright.layout.swizzle import SwizzledLayout

_MARGIN = 15
_OFFSETS = re.compile(r"\[?\s*0(?:(?:\s*,\s*-?|\s+)[0-9]{1,19})+[\s,]*\]?")  # no useful shape starts with 0
_MAX_LISTED = 512  # accumulators a thread; no GPU has registers for more

Svg = Annotated[Path | None, Option("--svg", metavar="FILE", help="Draw to an SVG file.")]
Latex = Annotated[Path | None, Option("--latex", metavar="FILE", help="Draw to a LaTeX document.")]
Picture = Annotated[bool, Option(help="Draw in the terminal.")]


def pasted_text(argument: str) -> str:
    return sys.stdin.buffer.read(4 * MAX_CHARACTERS + 4).decode(errors="replace") if argument == "-" else argument


@contextmanager
def collected_warnings() -> Iterator[list[warnings.WarningMessage]]:
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", LayoutWarning)
        yield caught


def present(
    report: dict[str, Any],
    doubts: list[str],
    draw: Callable[[], list[grids.Diagram]],
    files: tuple[Path | None, Path | None],
    picture: bool,
    as_json: bool,
) -> None:
    renderers = {path: render for path, render in zip(files, (grids.to_svg, grids.to_latex), strict=True) if path}
    if renderers:
        figures = draw()
        o.write_files({path: render(figures) for path, render in renderers.items()})
    if as_json:
        o.print_json(report | {"warnings": doubts})
        return
    for key, value in report.items():
        if isinstance(value, dict):
            value = "\n".join(f"{name.replace('_', ' ').ljust(_MARGIN)}{each}" for name, each in value.items())
        label, entries = key.replace("_", " ").replace("cpp", "C++"), value if isinstance(value, list) else [value]
        text = ", ".join("_" if each is None else str(each) for each in entries)
        print(label.ljust(_MARGIN) + text.replace("\n", "\n" + " " * _MARGIN))
    for doubt in doubts:
        print(f"warning: {doubt}", file=sys.stderr)
    if picture and not renderers:
        try:
            figures = draw()
        except InputError as reason:
            raise InputError(f"{reason}, or pass --no-picture") from None
        console = Console()
        coloured = console.is_terminal and not console.no_color
        print("\n" + grids.to_text(figures, coloured, console.width if console.is_terminal else sys.maxsize))


def bank_report(tile: Layout | SwizzledLayout, element_bytes: int, accesses: Sequence[Access]) -> dict[str, Any]:
    report: dict[str, Any] = {"conflict_ways": bank_conflicts(tile, element_bytes, *accesses)}
    if report["conflict_ways"] > 1:
        plain = tile.layout if isinstance(tile, SwizzledLayout) else tile
        for key, remedy in (("swizzle", find_swizzle), ("padded", find_padding)):
            report[key] = "none helps"
            with suppress(InputError):
                report[key] = str(remedy(plain, element_bytes, *accesses))
    return report


def layout(
    expression: Annotated[
        str, Argument(metavar="EXPR", help="A layout, its offsets, pasted C++ or the algebra; - reads stdin.")
    ],
    accesses: Annotated[
        list[str] | None,
        Option("--access", help="Count bank conflicts under ldmatrix, copy, column, a TiledCopy or a layout."),
    ] = None,
    dtype: Annotated[str, Option("--dtype", help="The elements that --access moves.")] = "bf16",
    svg: Svg = None,
    latex: Latex = None,
    picture: Picture = True,
    as_json: o.Json = False,
) -> None:
    """Evaluate a layout expression, and draw it."""
    with collected_warnings() as caught:
        text = pasted_text(expression)
        is_offsets = _OFFSETS.fullmatch(text.strip())
        value = Layout.from_offsets(map(int, re.findall(r"-?\d+", text))) if is_offsets else evaluate(text)
    if isinstance(value, TiledCopy):
        raise InputError("that is a TiledCopy; give it to `tilewright copy`")
    if isinstance(value, TiledMMA):
        raise InputError("that is a TiledMMA; give it to `tilewright mma`")
    if isinstance(value, int):
        o.print_json({"value": value} if as_json else value)
        return
    found, offset = as_slice(value)
    report = {"layout": str(found), "size": size(found), "cosize": cosize(found), "cpp": cpp.layout_type(found)}
    if offset:
        report["offset"] = offset
    if accesses:
        report |= bank_report(found, parse_dtype(dtype).itemsize, accesses)
    doubts = [str(each.message) for each in caught]
    present(report, doubts, lambda: pictures.layout_figures(found), (svg, latex), picture, as_json)


def _on_axis(setting: str) -> tuple[int, str] | None:
    match = re.fullmatch(r"(?is)\s*([MNK])\s*=(.*)", setting)
    return (AXES.index(match[1].upper()), match[2]) if match else None


def _with_permutations(base: TiledMMA, scatters: list[str], gathers: list[str], runs: list[str]) -> TiledMMA:
    """Each setting replaces the permutation of the axes that it names."""
    given: list[tuple[Layout | None, ...]] = []
    for settings, build in ((scatters, TiledMMA), (gathers, TiledMMA.from_gather)):
        for setting in settings:
            named = _on_axis(setting)
            entries = [*[None] * named[0], named[1]] if named else setting
            given.append(build(base.atom, base.atom_layout, entries).permutation)
    for setting in runs:
        if not (named := _on_axis(setting)):
            raise InputError(f"--contiguous {setting!r} must name a mode and its extent, such as N=16")
        solved = contiguous_permutation(base, AXES[named[0]], integer(evaluate(named[1]), "the extent"))
        given.append(tuple(solved if axis == named[0] else None for axis in range(3)))
    permutation = list(base.permutation)
    for axis, name in enumerate(AXES):
        if len(chosen := [each[axis] for each in given if each[axis] is not None]) > 1:
            raise InputError(f"{name} is given {len(chosen)} permutations; keep one")
        permutation[axis] = chosen[0] if chosen else permutation[axis]
    return TiledMMA(base.atom, base.atom_layout, permutation)


def _mma_report(tiled: TiledMMA, thread: int) -> dict[str, Any]:
    report = {
        "atom": tiled.atom.name,
        "atom_layout": str(tiled.atom_layout),
        "permutation": [entry and str(entry) for entry in tiled.permutation],
        "gather": [entry and str(entry) for entry in tiled.gather],
        "tile_size": list(tiled.tile_size),
        "threads": tiled.threads,
    }
    for operand in "ABC":
        with suppress(InputError):  # threads with gaps, or part tiles, have no such layout
            report[f"layout_{operand}"] = str(tiled.thread_value_layout(operand))
    if prod(shape := tiled.whole_tiles("C")) <= _MAX_LISTED * tiled.threads:
        report |= {"thread": thread, "partition_C": tiled.partition_C(shape, thread)}
    return report | {"cpp": cpp.tiled_mma_call(tiled)}


def mma(
    atom: Annotated[
        str | None, Argument(metavar="ATOM", help="An atom's name, or a pasted make_tiled_mma(...); - reads stdin.")
    ] = None,
    atom_layout: Annotated[
        str | None, Option(metavar="LAYOUT", help="Atoms along M, N and K, such as (2,2,1).")
    ] = None,
    permutation: Annotated[
        list[str] | None, Option(metavar="N=LAYOUT", help="Scatter one mode, as C++ does; or give a whole Tile.")
    ] = None,
    gather: Annotated[
        list[str] | None, Option(metavar="N=LAYOUT", help="Like --permutation, from new positions to old ones.")
    ] = None,
    contiguous: Annotated[
        list[str] | None, Option(metavar="N=EXTENT", help="Find the permutation that makes accumulators adjacent.")
    ] = None,
    val_layout: Annotated[str | None, Option(metavar="LAYOUT", help="Convert a pre-3.4 ValLayoutMNK.")] = None,
    thread: Annotated[int, Option(help="List this thread's accumulators.")] = 0,
    list_atoms: Annotated[bool, Option("--list", help="List the atoms, or those whose names contain ATOM.")] = False,
    svg: Svg = None,
    latex: Latex = None,
    picture: Picture = True,
    as_json: o.Json = False,
) -> None:
    """Show which thread holds what in a TiledMMA, or solve for its permutation."""
    if list_atoms:
        names = [name for name in atom_names() if (atom or "").lower() in name.lower()]
        if as_json:
            o.print_json(names)
        else:
            print(*names, sep="\n")
        return
    if atom is None:
        raise InputError("give an ATOM such as SM80_16x8x16_F32F16F16F32_TN; --list shows them all")
    with collected_warnings():  # only the doubts about the final permutation matter
        tiled = TiledMMA.parse(pasted_text(atom))
        tiled = TiledMMA(tiled.atom, atom_layout or tiled.atom_layout, tiled.permutation)
        if val_layout:
            tiled = TiledMMA.from_val_layout(tiled.atom, tiled.atom_layout, val_layout)
        tiled = _with_permutations(tiled, permutation or [], gather or [], contiguous or [])
        report = _mma_report(tiled, thread)
        present(report, tiled.doubts, lambda: pictures.mma_figures(tiled), (svg, latex), picture, as_json)
