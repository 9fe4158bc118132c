"""What each name in a pasted expression means."""

from __future__ import annotations

import re
from collections.abc import Callable
from dataclasses import dataclass, replace
from difflib import get_close_matches
from functools import partial
from inspect import signature
from typing import Any

from tilewright.errors import InputError
from tilewright.layout import algebra, tiling
from tilewright.layout.atoms import Atom, find_atom, is_atom_name
from tilewright.layout.core import Layout, as_layout, concatenate, integer, show
from tilewright.layout.mma import TiledMMA
from tilewright.layout.swizzle import Swizzle, SwizzledLayout


@dataclass(frozen=True)
class SmemPointer:
    """CuTe's `smem_ptr[16b]`, which marks a swizzle of byte addresses over elements of that many bits."""

    bits: int


@dataclass(frozen=True)
class Shifted:
    """The `offset o layout` that follows a swizzle."""

    offset: int | SmemPointer
    layout: Layout


@dataclass(frozen=True)
class Tag:
    name: str

    def __str__(self) -> str:
        return self.name


_ROW_MAJOR, _COLUMN_MAJOR = ("LayoutRight", "GenRowMajor"), ("LayoutLeft", "GenColMajor")
_WGMMA_TAGS = ("K", "MN", "One", "Neg")  # these change no thread's share
_ELEMENT_BITS = {"half_t": 16, "bfloat16_t": 16, "float": 32, "tfloat32_t": 32, "double": 64}
_ELEMENT_BITS |= dict.fromkeys(("int8_t", "uint8_t", "float_e4m3_t", "float_e5m2_t"), 8)


def _mirrored(tree: Any) -> Any:
    return tuple(map(_mirrored, reversed(tree))) if isinstance(tree, tuple) else tree


def make_layout(first: Any, *rest: Any) -> Layout:
    if isinstance(first, Layout):
        return concatenate(first, *map(as_layout, rest))
    if len(rest) > 1:
        raise InputError(f"a layout has a shape and a stride, but {1 + len(rest)} parts were given")
    if not rest or str(rest[0]) in _COLUMN_MAJOR:
        return Layout(first)
    if str(rest[0]) in _ROW_MAJOR:
        return Layout(first, _mirrored(Layout(_mirrored(first)).stride))
    if rest[0] is None:
        raise InputError("a stride cannot be _")
    return Layout(first, rest[0])


def _swizzled(swizzle: Any, offset: Any, layout: Any) -> SwizzledLayout:
    if not isinstance(swizzle, Swizzle):
        raise InputError(f"expected a swizzle such as Sw<3,3,3>, not {show(swizzle)}")
    if not isinstance(offset, SmemPointer):
        return SwizzledLayout(swizzle, as_layout(layout), integer(offset, "the offset"))
    if offset.bits.bit_count() != 1:
        raise InputError(f"an element of {offset.bits} bits must be a power of two wide")
    return SwizzledLayout(replace(swizzle, base=swizzle.base + 4 - offset.bits.bit_length()), as_layout(layout))


def compose(outer: Any, inner: Any) -> Any:
    """`outer o inner`."""
    if isinstance(inner, Shifted):
        return _swizzled(outer, inner.offset, inner.layout)
    if isinstance(outer, int | SmemPointer):
        return Shifted(outer, as_layout(inner))
    return algebra.composition(outer, inner)


def index(layout: Any, coordinate: tuple[Any, ...]) -> Any:
    return (layout if isinstance(layout, SwizzledLayout) else as_layout(layout))(*coordinate)


def _wgmma_tile(major: str, row_bytes: int, element: Any) -> SwizzledLayout:
    """`GMMA::Layout_K_SW128_Atom<half_t>` and its kin."""
    if (bits := _ELEMENT_BITS.get(str(element))) is None:
        raise InputError(f"the element type must be one of {', '.join(_ELEMENT_BITS)}, not {show(element)}")
    row = row_bytes * 8 // bits
    layout = Layout((8, row), (row, 1)) if major == "K" else Layout((row, 8), (1, row))
    return _swizzled(Swizzle(row_bytes.bit_length() - 5, 4, 3), SmemPointer(bits), layout)


def _atom(atom: Any) -> Atom:
    if not isinstance(atom, Atom):
        raise InputError(f"expected an atom such as SM80_16x8x16_F32F16F16F32_TN, not {show(atom)}")
    return atom


def _tuple(first: Any, *rest: Any) -> tuple[Any, ...]:
    return (first, *rest)


_OPERATIONS: list[Callable[..., Any]] = [
    *(algebra.size, algebra.cosize, algebra.coalesce, algebra.composition, algebra.complement),
    *(algebra.right_inverse, algebra.left_inverse, tiling.logical_divide, tiling.zipped_divide, tiling.tiled_divide),
    *(tiling.logical_product, tiling.blocked_product, tiling.raked_product, tiling.tile_to_shape),
]
_SPELLINGS: dict[str, Callable[..., Any]] = {
    "Shape Stride Tile Coord tuple make_shape make_stride make_tile make_coord make_tuple": _tuple,
    "Layout make_layout": make_layout,
    "Int C": lambda value: integer(value, "the argument"),
    "_ Underscore X None": lambda: None,
    "Swizzle Sw S": Swizzle,
    "ComposedLayout make_composed_layout": _swizzled,
    "MMA_Atom MMA_Traits": _atom,
    "TiledMMA make_tiled_mma": TiledMMA,
    "decltype": lambda value: value,
    "slice": lambda coordinate, layout: index(layout, (coordinate,)),
}
FUNCTIONS = {name: function for names, function in _SPELLINGS.items() for name in names.split()}
FUNCTIONS |= {operation.__name__: operation for operation in _OPERATIONS}
FUNCTIONS |= {name: partial(Tag, name) for name in (*_ROW_MAJOR, *_COLUMN_MAJOR, *_WGMMA_TAGS, *_ELEMENT_BITS)}
FUNCTIONS |= {
    f"Layout_{major}_{kind}_Atom": partial(_wgmma_tile, major, row_bytes)
    for major in ("K", "MN")
    for kind, row_bytes in (("INTER", 16), ("SW32", 32), ("SW64", 64), ("SW128", 128))
}


def apply(name: str, arguments: tuple[Any, ...]) -> Any:
    """The value of `name<arguments>`, `name(arguments)` or a bare `name`."""
    if is_atom_name(name):
        return find_atom(name)
    if (function := FUNCTIONS.get(name)) is None:
        close = [each for each in get_close_matches(name[:64], FUNCTIONS, n=1) if not re.fullmatch(r"\w\w?", each)]
        hint = f"did you mean {close[0]}?" if close else f"define it first, as in `{name[:40]} = 4;`"
        raise InputError(f"unknown name {name[:40]!r} ({hint})")
    try:
        signature(function).bind(*arguments)
    except TypeError as reason:
        raise InputError(f"{name} cannot take {len(arguments)} arguments ({reason})") from None
    return function(*arguments)
