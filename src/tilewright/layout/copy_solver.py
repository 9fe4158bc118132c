"""The widest copy between a tile and a TiledMMA's registers, and a swizzle under which it meets no conflict."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import suppress
from typing import NamedTuple

from tilewright.errors import InputError, unknown
from tilewright.layout import banks
from tilewright.layout.algebra import coalesce, size
from tilewright.layout.copy_atoms import CopyAtom, Element, matrix_copies, unsigned, vector_copy
from tilewright.layout.core import Layout, concatenate, rank, read, show
from tilewright.layout.mma import OPERAND_AXES, TiledMMA
from tilewright.layout.slices import TensorLike, plain_layout
from tilewright.layout.swizzle import Swizzle
from tilewright.layout.tiled_copy import TiledCopy, operand_copy, row_copy
from tilewright.layout.tiling import logical_product

_WIDTHS = (128, 64, 32, 16, 8)
_GROWTHS = ((1, 1), (2, 1), (1, 2), (2, 2), (4, 1), (1, 4))


class CopyChoice(NamedTuple):
    copy: TiledCopy  # between the tile and the registers
    global_copy: TiledCopy | None  # between global memory and a shared tile, if the threads can share its rows evenly
    swizzle: Swizzle | None  # frees both of bank conflicts; None in global memory, or if no swizzle does


def _grown(mma: TiledMMA, operand: str, extents: list[int]) -> Iterator[TiledMMA]:
    """`mma` with tiles that hold more repeats. That moves no element, and gives one instruction more to copy."""
    for growth in _GROWTHS:
        entries: list[Layout | int | None] = list(mma.permutation)
        for axis, times, extent in zip(OPERAND_AXES[operand], growth, extents, strict=True):
            if extent % (mma.tile_size[axis] * times):
                break
            if times > 1:
                entry = mma.permutation[axis] or Layout(mma.tile_size[axis])
                entries[axis] = coalesce(logical_product(entry, times))
        else:
            yield TiledMMA(mma.atom, mma.atom_layout, entries)


def _vector_atoms(name: str, element: Element, narrowest: int = 8) -> list[CopyAtom]:
    widths = [bits for bits in _WIDTHS if bits >= max(element.bits, narrowest)]
    return [CopyAtom(vector_copy(name, unsigned(bits)), element) for bits in widths]


def _candidates(tile: Layout, element: Element, mma: TiledMMA, operand: str, matrices: bool) -> Iterator[TiledCopy]:
    """The plainest come first, and win a tie."""
    extents = [size(mode) for mode in tile.modes[:2]]
    vectors = _vector_atoms("UniversalCopy", element)
    for grown in _grown(mma, operand, extents):
        for atom in vectors:
            with suppress(InputError):
                yield operand_copy(atom, grown, operand)
        for operation in matrix_copies(stores=operand == "C") if matrices else ():
            with suppress(InputError):
                yield operand_copy(CopyAtom(operation, element), grown, operand)
    # Renaming registers is free, so a thread's values may go in the order of their addresses.
    held = mma.thread_value_layout(operand, extents)
    threads, run, rest = banks.in_vectors(held, tile, banks.WIDEST * 8 // element.bits).modes
    atom = CopyAtom(vector_copy("UniversalCopy", unsigned(size(run) * element.bits)), element)
    yield TiledCopy(atom, concatenate(threads, concatenate(run, rest)), extents)


def _global_copy(tile: Layout, element: Element, threads: int, loads: bool) -> TiledCopy | None:
    atoms = _vector_atoms("SM80_CP_ASYNC_CACHEALWAYS", element, narrowest=32) if loads else []
    extents, axis = [size(mode) for mode in tile.modes], banks.row_axis(tile)
    for atom in atoms + _vector_atoms("UniversalCopy", element):
        # Rows are covered in as few passes as will divide them.
        for passes in (count for count in range(1, 17) if extents[axis] % count == 0):
            with suppress(InputError):
                part = [extent // passes if i == axis else extent for i, extent in enumerate(extents)]
                (copy := row_copy(atom, part, axis, threads)).report(tile)
                return copy
    return None


def find_copy(
    tile: TensorLike, element: str, tiled_mma: TiledMMA, operand: str, *, memory: str = "shared", capability: int = 80
) -> CopyChoice:
    """The widest copy between `tile`, of a C++ type such as "half_t", and the registers of operand "A", "B" or "C".

    `memory` is "shared" or "global". `stmatrix` is considered from compute `capability` 90 on.
    """
    plain, kind = plain_layout(tile), read(element)
    if not isinstance(kind, Element):
        raise InputError(f"the element must be a C++ type such as half_t or float, not {show(kind)}")
    if not isinstance(tiled_mma, TiledMMA):
        raise InputError(f"expected a TiledMMA, not {show(tiled_mma)}")
    if memory not in ("shared", "global"):
        raise unknown("memory", memory, ("shared", "global"))
    tiled_mma.whole_tiles(operand)  # refuses an unknown operand
    if rank(plain) < 2:
        raise InputError(f"{plain} must have two modes, rows and columns")
    if tiled_mma.atom.reads_shared_memory(operand):
        raise InputError(f"{tiled_mma.atom} reads {operand} from shared memory itself, so no copy fills its registers")
    plain = concatenate(*plain.modes[:2])  # further modes count stages
    is_amd = tiled_mma.atom.name.startswith("MFMA")
    matrices = memory == "shared" and not is_amd and capability >= (90 if operand == "C" else 75)
    widths = {}
    for copy in _candidates(plain, kind, tiled_mma, operand, matrices):
        with suppress(banks.BrokenVector):
            widths[copy] = copy.report(plain).vector_bytes
    best = max(widths, key=lambda copy: widths[copy])
    if memory == "global":
        return CopyChoice(best, None, None)
    outer = _global_copy(plain, kind, best.threads, loads=operand != "C" and not is_amd and capability >= 80)
    with suppress(InputError):
        return CopyChoice(best, outer, banks.find_swizzle(plain, kind.bits // 8, best, *filter(None, [outer])))
    return CopyChoice(best, outer, None)
