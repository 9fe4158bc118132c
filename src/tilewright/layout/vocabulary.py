"""What each name in a pasted expression means."""

from __future__ import annotations

import re
from collections.abc import Callable
from dataclasses import dataclass, replace
from difflib import get_close_matches
from functools import partial
from inspect import signature
from math import lcm
from typing import Any

from tilewright.errors import InputError
from tilewright.layout import algebra, copy_atoms, slices, tiled_copy, tiling
from tilewright.layout.atoms import Atom, find_atom, is_atom_name
from tilewright.layout.copy_atoms import CopyAtom, CopyOperation, Element
from tilewright.layout.core import Layout, as_layout, ceil_div, concatenate, integer, rank, show
from tilewright.layout.mma import TiledMMA
from tilewright.layout.swizzle import Swizzle, SwizzledLayout
from tilewright.layout.tiled_copy import TiledCopy


class UnknownName(InputError):
    """The text uses a name that it does not define."""


@dataclass(frozen=True, eq=False)
class Struct:
    name: str
    members: dict[str, Any]

    def __str__(self) -> str:
        return f"struct {self.name}, whose members are {', '.join(self.members)}"


@dataclass(frozen=True)
class ThreadCopy:
    """What `get_slice` gives."""

    copy: TiledCopy
    thread: int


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
_TYPES_BY_BITS = {
    8: "int8_t uint8_t char float_e4m3_t float_e5m2_t",
    16: "half_t half __half bfloat16_t __nv_bfloat16 nv_bfloat16 int16_t uint16_t short",
    32: "float tfloat32_t int unsigned int32_t uint32_t half2",
    64: "double int64_t uint64_t size_t float2 uint2 int2",
    128: "uint128_t float4 uint4 int4 double2",
}
_ELEMENTS = {name: Element(name, bits) for bits, names in _TYPES_BY_BITS.items() for name in names.split()}


def ungrouped(value: Any) -> Any:
    """Brackets make a tuple in CuTe's notation, but only group in C++'s arithmetic."""
    while isinstance(value, tuple) and len(value) == 1:
        value = value[0]
    return value


def number(value: Any) -> int:
    return integer(ungrouped(value), "an operand")


def choose(condition: Any, first: Any, second: Any) -> Any:
    return first if number(condition) else second


def _element(value: Any) -> Element:
    if not isinstance(value, Element):
        raise InputError(f"expected a type such as half_t, float or uint128_t, not {show(value)}")
    return value


def _type_or_cast(element: Element, *value: Any) -> Element | int:
    return number(value) if value else element


def _word(bits: Any) -> Element:
    if number(bits) not in _TYPES_BY_BITS:
        raise InputError(f"a copy moves 8, 16, 32, 64 or 128 bits, not {show(bits)}")
    return copy_atoms.unsigned(number(bits))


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
    if isinstance(layout, Element):
        return number(coordinate)
    return (layout if isinstance(layout, SwizzledLayout) else as_layout(layout))(*coordinate)


def _wgmma_tile(major: str, row_bytes: int, element: Any) -> SwizzledLayout:
    """`GMMA::Layout_K_SW128_Atom<half_t>` and its kin."""
    bits = _element(element).bits
    row = row_bytes * 8 // bits
    layout = Layout((8, row), (row, 1)) if major == "K" else Layout((row, 8), (1, row))
    return _swizzled(Swizzle(row_bytes.bit_length() - 5, 4, 3), SmemPointer(bits), layout)


def _atom(atom: Any) -> Atom:
    if not isinstance(atom, Atom):
        raise InputError(f"expected an atom such as SM80_16x8x16_F32F16F16F32_TN, not {show(atom)}")
    return atom


def _tuple(first: Any, *rest: Any) -> tuple[Any, ...]:
    return (first, *rest)


def _tiled_mma(atom: Any, atom_layout: Any = None, permutation: Any = None, old_permutation: Any = ...) -> TiledMMA:
    """Before CUTLASS 3.4 the third argument counted repeats, and a fourth held permutations that gather."""
    if old_permutation is ...:
        return TiledMMA(atom, atom_layout, permutation)
    extents = TiledMMA.from_val_layout(atom, atom_layout, permutation).tile_size
    entries: list[Layout | int] = list(extents)
    for axis, scatter in enumerate(TiledMMA.from_gather(atom, 1, old_permutation).permutation):
        if scatter is not None:
            repeats = lcm(extents[axis], algebra.size(scatter)) // algebra.size(scatter)
            entries[axis] = algebra.coalesce(tiling.logical_product(scatter, repeats))
    return TiledMMA(atom, atom_layout, entries)


def _vector_copy(name: str, source: Any, destination: Any = None) -> CopyOperation:
    if _element(destination or source).bits != _element(source).bits:
        raise InputError(f"{name} cannot copy a {source} into a {destination}, which has another size")
    return copy_atoms.vector_copy(name, source)


def _copy_like(side: str, atom: Any, other: Any) -> TiledCopy:
    if not isinstance(other, TiledCopy):
        raise InputError(f"expected a TiledCopy, not {show(other)}")
    return TiledCopy(atom, other.layout_S if side == "S" else other.layout_D, other.tiler)


def _size(value: Any) -> int:
    return value.threads if isinstance(value, TiledMMA | TiledCopy) else algebra.size(slices.plain_layout(value))


def _mode(value: Any, at: Any) -> Any:
    is_shape = type(value) is tuple or isinstance(value, int)
    modes = (value if isinstance(value, tuple) else (value,)) if is_shape else slices.plain_layout(value).modes
    if not 0 <= number(at) < len(modes):
        raise InputError(f"{show(value)} has no mode {show(at)}")
    return modes[number(at)]


def _tile_size(value: Any) -> tuple[int, ...]:
    if not isinstance(value, TiledMMA | TiledCopy):
        raise InputError(f"expected a TiledMMA or a TiledCopy, not {show(value)}")
    return value.tile_size if isinstance(value, TiledMMA) else value.tiler


def _divided(value: Any, divisor: Any) -> int:
    if number(divisor) < 1:
        raise InputError(f"the divisor must be 1 or more, not {show(divisor)}")
    return ceil_div(number(value), number(divisor))


def _same(value: Any) -> Any:
    return value


_OPERATIONS: list[Callable[..., Any]] = [
    *(algebra.cosize, algebra.coalesce, algebra.composition, algebra.complement),
    *(algebra.right_inverse, algebra.left_inverse, tiling.logical_divide, tiling.zipped_divide, tiling.tiled_divide),
    *(tiling.logical_product, tiling.blocked_product, tiling.raked_product, tiling.tile_to_shape),
    *(slices.local_tile, slices.local_partition, tiled_copy.make_tiled_copy, TiledCopy, Layout.from_offsets),
    *(tiled_copy.make_tiled_copy_A, tiled_copy.make_tiled_copy_B, tiled_copy.make_tiled_copy_C),
]
_SPELLINGS: dict[str, Callable[..., Any]] = {
    "Shape Stride Tile Coord Step tuple make_shape make_stride make_tile make_coord make_step make_tuple": _tuple,
    "Layout make_layout": make_layout,
    "make_ordered_layout": tiling.ordered_layout,
    "Int C": number,
    "_ Underscore X None": lambda: None,
    "true": lambda: 1,
    "false": lambda: 0,
    "Swizzle Sw S": lambda bits, base, shift: Swizzle(*map(ungrouped, (bits, base, shift))),
    "ComposedLayout make_composed_layout": _swizzled,
    "get_nonswizzle_portion": slices.plain_layout,
    "MMA_Atom MMA_Traits": _atom,
    "TiledMMA make_tiled_mma": _tiled_mma,
    "Copy_Atom": CopyAtom,
    "DefaultCopy": lambda: copy_atoms.auto_vectorising_copy(8),
    "AutoVectorizingCopy": lambda: copy_atoms.auto_vectorising_copy(128),
    "AutoVectorizingCopyWithAssumedAlignment": lambda bits=128: copy_atoms.auto_vectorising_copy(bits),
    "make_tiled_copy_impl": TiledCopy,
    "make_tiled_copy_S": partial(_copy_like, "S"),
    "make_tiled_copy_D": partial(_copy_like, "D"),
    "decltype Copy_Traits get layout": _same,
    "slice": lambda coordinate, layout: index(layout, (coordinate,)),
    "size size_v": _size,
    "cosize_v": algebra.cosize,
    "rank": lambda value: rank(slices.plain_layout(value)),
    "shape": lambda value: slices.plain_layout(value).shape,
    "stride": lambda value: slices.plain_layout(value).stride,
    "tile_size tile_shape": _tile_size,
    "sizeof": lambda element: _element(element).bits // 8,
    "sizeof_bits sizeof_bits_v": lambda element: _element(element).bits,
    "uint_bit_t": _word,
    "uint_byte_t": lambda nbytes: _word(8 * number(nbytes)),
    "AlignedArray": lambda element, count: _word(_element(element).bits * number(count)),
    "conditional conditional_t conditional_return": choose,
    "is_same is_same_v": lambda first, second: int(first == second),
    "max": lambda first, *rest: max(map(number, (first, *rest))),
    "min": lambda first, *rest: min(map(number, (first, *rest))),
    "ceil_div": _divided,
}
FUNCTIONS = {name: function for names, function in _SPELLINGS.items() for name in names.split()}
FUNCTIONS |= {operation.__name__: operation for operation in _OPERATIONS}
FUNCTIONS |= {name: partial(Tag, name) for name in (*_ROW_MAJOR, *_COLUMN_MAJOR, *_WGMMA_TAGS)}
FUNCTIONS |= {name: partial(_type_or_cast, element) for name, element in _ELEMENTS.items()}
FUNCTIONS |= {name: partial(_vector_copy, name) for name in ("UniversalCopy", *copy_atoms.CP_ASYNC_NAMES)}
FUNCTIONS |= {each.name: partial(_same, each) for stores in (False, True) for each in copy_atoms.matrix_copies(stores)}
FUNCTIONS |= {
    f"Layout_{major}_{kind}_Atom": partial(_wgmma_tile, major, row_bytes)
    for major in ("K", "MN")
    for kind, row_bytes in (("INTER", 16), ("SW32", 32), ("SW64", 64), ("SW128", 128))
}
BY_MODE = ("size", "cosize", "rank", "shape", "stride", "get", "layout", "tile_size")  # as in size<1>(layout)

_MEMBERS: dict[type, dict[str, Callable[..., Any]]] = {
    object: {"value": _same, "type": _same},
    Atom: {"Shape_MNK": lambda atom: atom.shape},
    Layout: {"shape": FUNCTIONS["shape"], "stride": FUNCTIONS["stride"]},
    TiledMMA: {
        "TiledShape_MNK": _tile_size,
        "AtomShape_MNK": lambda mma: mma.atom.shape,
        "get_layoutA_TV": lambda mma: mma.layout_A,
        "get_layoutB_TV": lambda mma: mma.layout_B,
        "get_layoutC_TV": lambda mma: mma.layout_C,
    },
    TiledCopy: {
        "Tiler_MN": _tile_size,
        "TiledLayout_TV": lambda copy: copy.layout_TV,
        "get_layoutS_TV": lambda copy: copy.layout_S,
        "get_layoutD_TV": lambda copy: copy.layout_D,
        "get_slice": ThreadCopy,
        "get_thread_slice": ThreadCopy,
    },
    ThreadCopy: {
        "partition_S": lambda own, tensor: own.copy.partition_S(tensor, own.thread),
        "partition_D": lambda own, tensor: own.copy.partition_D(tensor, own.thread),
    },
}


def is_known(name: str) -> bool:
    return name in FUNCTIONS or is_atom_name(name)


def _call(name: str, function: Callable[..., Any], arguments: tuple[Any, ...]) -> Any:
    try:
        signature(function).bind(*arguments)
    except TypeError as reason:
        raise InputError(f"{name} cannot take {len(arguments)} arguments ({reason})") from None
    return function(*arguments)


def apply(name: str, arguments: tuple[Any, ...]) -> Any:
    """The value of `name<arguments>`, `name(arguments)` or a bare `name`."""
    if name in FUNCTIONS:
        return _call(name, FUNCTIONS[name], arguments)
    if is_atom_name(name) and not re.search("LDSM|STSM|CP_ASYNC|TMA", name):
        return find_atom(name)
    close = [each for each in get_close_matches(name[:64], FUNCTIONS, n=1) if not re.fullmatch(r"\w\w?", each)]
    hint = f"did you mean {close[0]}?" if close else f"define it first, as in `{name[:40]} = 4;`"
    raise UnknownName(f"unknown name {name[:40]!r} ({hint})")


def apply_to_mode(name: str, path: tuple[Any, ...], arguments: tuple[Any, ...]) -> Any:
    """The value of `name<path>(arguments)`."""
    value = _call(name, _tile_size if name == "tile_size" else _same, arguments)
    for at in path:
        value = _mode(value, at)
    return value if name == "tile_size" else FUNCTIONS[name](value)


def member(owner: Any, name: str, arguments: tuple[Any, ...]) -> Any:
    """The value of `owner::name` or `owner.name(arguments)`."""
    members = _MEMBERS[object] | _MEMBERS.get(type(owner), {})
    if name not in members:
        raise UnknownName(f"{name[:40]!r} is not a known member of {show(owner)}")
    return _call(name, partial(members[name], owner), arguments)
