"""Copy instructions as data: which bits each thread gives and which it gets."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cache

from tilewright.errors import InputError
from tilewright.layout.algebra import size
from tilewright.layout.core import Layout, ceil_div, concatenate, from_leaves, read, show

_CP_ASYNC_BITS = {"CACHEALWAYS": (32, 64, 128), "CACHEGLOBAL": (128,)}
CP_ASYNC_NAMES = [f"SM80_CP_ASYNC_{cache}{fill}" for cache in _CP_ASYNC_BITS for fill in ("", "_ZFILL")]


@dataclass(frozen=True)
class Element:
    """A C++ type."""

    name: str
    bits: int

    def __str__(self) -> str:
        return self.name


def unsigned(bits: int) -> Element:
    return Element(f"uint{bits}_t", bits)


@dataclass(frozen=True)
class CopyOperation:
    """CuTe's `Copy_Traits`. Each layout sends (lane, bit) to a bit of what one instruction moves.

    `memory` is the side that holds addresses, and `registers` the other. They differ only in `ldmatrix` and
    `stmatrix`. An operation with `vectorises_to` moves single elements, or up to that many bits of adjacent ones.
    """

    name: str
    memory: Layout
    registers: Layout
    stores: bool = False
    vectorises_to: int = 0

    def __str__(self) -> str:
        return self.name


def vector_copy(name: str, word: Element) -> CopyOperation:
    """`UniversalCopy<word>` or a `cp.async`, in which each thread moves one word."""
    for cache_level, widths in _CP_ASYNC_BITS.items():
        if cache_level in name and word.bits not in widths:
            raise InputError(f"{name} moves {' or '.join(map(str, widths))} bits, not {word}; use uint128_t")
    bits = Layout((1, word.bits))
    return CopyOperation(f"{name}<{word}>", bits, bits)


def auto_vectorising_copy(bits: int) -> CopyOperation:
    if bits not in (8, 16, 32, 64, 128):
        raise InputError(f"the assumed alignment must be 8, 16, 32, 64 or 128 bits, not {show(bits)}")
    one = Layout((1, 1))
    return CopyOperation(f"AutoVectorizingCopyWithAssumedAlignment<{bits}>", one, one, vectorises_to=bits)


def matrix_copy(count: int, transposed: bool, stores: bool) -> CopyOperation:
    """`ldmatrix` or `stmatrix` of `count` 8×8 matrices. Eight lanes name the 16-byte rows of each."""
    shape = f"U16x{2 * count}" if transposed else f"U32x{count}"
    name = (f"SM90_{shape}_STSM_" if stores else f"SM75_{shape}_LDSM_") + ("T" if transposed else "N")
    lanes = Layout(32, 128) if count == 4 else Layout((8 * count, 4 // count), (128, 0))
    matrices = [(count, 1024)] if count > 1 else []
    if transposed:
        registers = concatenate(Layout((4, 8), (256, 16)), from_leaves([(16, 1), (2, 128), *matrices]))
    else:
        registers = concatenate(Layout(32, 32), from_leaves([(32, 1), *matrices]))
    return CopyOperation(name, concatenate(lanes, Layout(128, 1)), registers, stores)


def matrix_copies(stores: bool) -> list[CopyOperation]:
    """Widest first."""
    return [matrix_copy(count, transposed, stores) for count in (4, 2, 1) for transposed in (False, True)]


@cache
def _upcast(bits: Layout, element_bits: int) -> Layout:
    """A layout of bits as one of elements."""
    if not isinstance(bits.stride, int):
        return concatenate(*(_upcast(mode, element_bits) for mode in bits.modes))
    if not bits.stride:
        return bits
    return Layout(ceil_div(size(bits), ceil_div(element_bits, bits.stride)), ceil_div(bits.stride, element_bits))


@dataclass(frozen=True)
class CopyAtom:
    """CuTe's `Copy_Atom<operation, element>`. Its layouts send (lane, value) to an element."""

    operation: CopyOperation
    element: Element

    def __post_init__(self) -> None:
        operation, element = self.operation, self.element
        if not isinstance(operation, CopyOperation) or not isinstance(element, Element):
            raise InputError(
                f"a copy atom takes an operation and a type, such as Copy_Atom<SM75_U32x4_LDSM_N, half_t>, "
                f"not {show(operation)} and {show(element)}"
            )
        piece = operation.registers[1].leaves[0][0]
        if piece % element.bits and not operation.vectorises_to:
            raise InputError(f"{operation} moves pieces of {piece} bits, which cannot hold a {element}")

    @property
    def memory(self) -> Layout:
        return _upcast(self.operation.memory, self.element.bits)

    @property
    def registers(self) -> Layout:
        """CuTe's reference layout: the one that a TiledCopy's own thread-value layout describes."""
        return _upcast(self.operation.registers, self.element.bits)

    @property
    def source(self) -> Layout:
        return self.registers if self.operation.stores else self.memory

    @property
    def destination(self) -> Layout:
        return self.memory if self.operation.stores else self.registers

    def __str__(self) -> str:
        return f"Copy_Atom<{self.operation}, {self.element}>"


def as_copy_atom(value: CopyAtom | str) -> CopyAtom:
    if not isinstance(atom := read(value), CopyAtom):
        raise InputError(f"expected a copy atom such as Copy_Atom<SM75_U32x4_LDSM_N, half_t>, not {show(atom)}")
    return atom
