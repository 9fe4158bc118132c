"""Matrix instructions as data: which thread holds which element. The layouts are generated from each family's rule."""

from __future__ import annotations

import re
from collections.abc import Iterator
from dataclasses import dataclass
from difflib import get_close_matches
from functools import cache
from itertools import product

from tilewright.errors import InputError
from tilewright.layout.core import Layout, Leaf, concatenate, from_leaves


@dataclass(frozen=True, slots=True)
class Atom:
    """`a`, `b` and `c` send (lane, value) to a column-major offset in M×K, N×K and M×N.

    `lanes` sends a lane to its thread. A lane stride of 0 marks an operand that is read from shared memory.
    """

    name: str
    shape: tuple[int, int, int]
    lanes: Layout
    a: Layout
    b: Layout
    c: Layout

    def reads_shared_memory(self, operand: str) -> bool:
        lanes = getattr(self, operand.lower())[0]
        return bool(lanes.stride == 0 and lanes.shape != 1)

    def __str__(self) -> str:
        return self.name


_ONE = Layout((1, 1))
UNIVERSAL_FMA = Atom("UniversalFMA", (1, 1, 1), Layout(1), _ONE, _ONE, _ONE)


def _lane_value(lanes: list[Leaf], values: list[Leaf]) -> Layout:
    return concatenate(from_leaves(lanes), from_leaves([leaf for leaf in values if leaf[0] > 1]))


def _fragment(rows: int, columns: int, run: int) -> Layout:
    """Since Turing, four lanes share a row, each holding `run` neighbours, and a warp holds 16 rows."""
    warps = [(rows // 16, 16)] if rows > 16 else []
    values = [(run, rows), (min(rows, 16) // 8, 8), (columns // (4 * run), 4 * run * rows)]
    return _lane_value([(4, run * rows), (8, 1), *warps], values)


def _volta(name: str) -> Atom:
    by_row, by_column = Layout((8, 4), (1, 8)), Layout(((4, 2), 4), ((8, 4), 1))
    wide = Layout(((2, 2, 2), (2, 2, 2)), ((1, 16, 4), (8, 2, 32)))
    a, b = by_row if name[-2] == "T" else by_column, by_row if name[-1] == "N" else by_column
    return Atom(name, (8, 8, 4), Layout((4, 2), (1, 16)), a, b, wide if "F32" in name else Layout((8, 8), (1, 8)))


def _nvidia(name: str, m: int, n: int, k: int, bits: int) -> Atom:
    run = max(1, 32 // bits)  # the elements in one register
    a, b = (Layout((128, (rows, k)), (0, (1, rows))) for rows in (m, n))
    if "_SS" not in name:
        a = _fragment(m, k, run)
    if m < 64:
        b = _fragment(n, k, run)
    return Atom(name, (m, n, k), Layout(128 if m == 64 else 32), a, b, _fragment(m, n, 2))


def _mfma(name: str, side: int, k: int) -> Atom:
    groups = 64 // side
    run = k // groups
    operand = _lane_value([(side, 1), (groups, run * side)], [(run, side)])
    sums = _lane_value([(side, side), (groups, 4)], [(4, 1), (side // (4 * groups), 4 * groups)])
    return Atom(name, (side, side, k), Layout(64), operand, operand, sums)


def _nvidia_names() -> Iterator[tuple[str, int]]:
    """Each name from SM75 on, with the bits in an element of A."""
    halves = ["F16F16F16", "F32F16F16", "F32BF16BF16"]
    bytes_ = [f"S32{a}8{b}8" for a, b in product("SU", repeat=2)]
    floats8 = [c + a + b for c, a, b in product(("F16", "F32"), ("E4M3", "E5M2"), ("E4M3", "E5M2"))]
    for arch, shapes, types, bits in [
        (75, "16x8x8", ["F32F16F16"], 16),
        (75, "8x8x16", ["S32S8S8"], 8),
        (80, "16x8x8 16x8x16", halves, 16),
        (80, "16x8x4 16x8x8", ["F32TF32TF32"], 32),
        (80, "8x8x4", ["F64F64F64", "C64C64C64"], 64),
        (80, "8x8x16 16x8x16 16x8x32", bytes_, 8),
        (89, "16x8x32", floats8, 8),
        (90, "16x8x4 16x8x8 16x8x16", ["F64F64F64", "C64C64C64"], 64),
    ]:
        for shape, operands in product(shapes.split(), types):
            result = operands[:3]
            yield f"SM{arch}_{shape}_{operands}{result}_TN", bits
    for n, source in product(range(8, 257, 8), ("SS", "RS")):
        yield from ((f"SM90_64x{n}x16_{operands}_{source}", 16) for operands in halves)
        yield f"SM90_64x{n}x8_F32TF32TF32_{source}_TN", 32
        eights = floats8 + bytes_ if n <= 24 or n % 16 == 0 else floats8
        yield from ((f"SM90_64x{n}x32_{operands}_{source}_TN", 8) for operands in eights)


@cache
def _catalog() -> dict[str, int]:
    volta = product(("F16F16F16F16", "F32F16F16F32"), ("TN", "NT", "NN", "TT"))
    mfma = product(("16x16x16", "32x32x8"), ("F16", "BF16"))
    return {
        **{f"SM70_8x8x4_{types}_{order}": 16 for types, order in volta},
        **dict(_nvidia_names()),
        **{f"MFMA_F32_{shape}_{operand}": 16 for shape, operand in mfma},
    }


def atom_names() -> list[str]:
    return [*_catalog(), UNIVERSAL_FMA.name]


def _canonical(name: str) -> str:
    name = re.sub(r"(?<=\d)X(?=\d)", "x", name.upper()).removeprefix("V_").removesuffix("_SATURATE")
    return re.sub(r"(?<=\d)(B?F16)$", r"_\1", name) if name.startswith("MFMA") else name


def is_atom_name(name: str) -> bool:
    """Whether `name` is meant as an atom, known or not."""
    return bool(re.match(r"(?i)SM\d+_|(V_)?MFMA|UniversalFMA$", name))


@cache
def find_atom(name: str) -> Atom:
    """The atom with this CuTe name, or AMD's name for an MFMA instruction."""
    key = _canonical(name)
    if key == UNIVERSAL_FMA.name.upper():
        return UNIVERSAL_FMA
    if key not in _catalog():
        close = get_close_matches(key[:64], _catalog(), n=1) or ["SM80_16x8x16_F32F16F16F32_TN"]
        raise InputError(f"unknown atom {name!r}; try {close[0]}, or list them with `tilewright mma --list`")
    m, n, k = map(int, re.findall(r"(\d+)x(\d+)x(\d+)", key)[0])
    if key.startswith("MFMA"):
        return _mfma(key, m, k)
    if key.startswith("SM70"):
        return _volta(key)
    return _nvidia(key + "_SATURATE" * name.upper().endswith("_SATURATE"), m, n, k, _catalog()[key])


def wgmma_accumulator(width: int) -> Layout:
    """(thread, value) to a column-major offset in the 64 × `width` result of one wgmma, of any type."""
    return find_atom(f"SM90_64x{width}x16_F32F16F16_SS").c
