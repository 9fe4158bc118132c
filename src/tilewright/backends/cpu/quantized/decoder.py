"""Reads the packing that ops/coding.py describes."""

from dataclasses import dataclass

from tilewright.backends.cpu.ir import F16, F32, I16, Value
from tilewright.backends.cpu.memory import Pointer
from tilewright.dtypes import DType
from tilewright.ops.coding import PANEL, Coding

# A small float's bits are moved into an f16's, subnormals and all. Its scale makes up for the other exponent bias.
_EXPONENT_BIAS = {"fp8": 2.0**8, "mxfp4": 2.0**14}
_E4M3_BITS, _E2M1_BITS = 0xBF80, 0x8E00


@dataclass(frozen=True)
class Decoder:
    """The length of a group is a run-time value, so `coding` does not give it."""

    coding: Coding
    lanes: int
    start: Pointer
    group: Value
    k: Value

    def group_at(self, column: Value, index: Value) -> "Group":
        """Of the vector of columns that starts at `column`."""
        group_bytes = self.group.blocks_of(self.coding.steps_in_byte) * PANEL + self.coding.header_bytes
        start = self.start.to(DType.i8) + (column // PANEL * self.k.blocks_of(self.group) + index) * group_bytes
        return Group(self, start.to(DType.f32) + column % PANEL, start + self.coding.header_bytes + column % PANEL)


@dataclass(frozen=True)
class Group:
    """`offset` counts columns, within the panel."""

    decoder: Decoder
    header: Pointer
    rows: Pointer

    def scales(self, offset: int = 0) -> Value:
        scales = (self.header + offset).load(DType.f32, self.decoder.lanes)
        return scales * _EXPONENT_BIAS.get(self.decoder.coding.format, 1)

    def zeros(self, offset: int = 0) -> Value:
        coding, lanes = self.decoder.coding, self.decoder.lanes
        if coding.has_zeros:
            return (self.header + PANEL + offset).load(DType.f32, lanes)
        return self.header.address.function.constant(coding.usual_zero, F32, lanes)

    def centred(self, row: Value, offset: int = 0) -> list[Value]:
        """The codes less their zero points, for each step in a row of bytes."""
        coding, lanes = self.decoder.coding, self.decoder.lanes
        codes = _expanded((self.rows + row * PANEL + offset).to(_byte_type(coding)).load(DType.i32, lanes), coding)
        return [code - self.zeros(offset) for code in codes]

    def masked(self, row: Value, j: int, half: int, bit: int) -> Value:
        """The int4 codes of every fourth column from `j` on, times 2^`bit`. Where they lie there, a mask is enough."""
        words = (self.rows + row * PANEL).to(DType.i32).load(DType.i32, self.decoder.lanes)
        return (words >> 8 * j + 4 * half - bit & 15 << bit).convert("sitofp", F32)


def in_column_order(vectors: list[Value]) -> list[Value]:
    """From that of `Group.masked`."""
    lanes = vectors[0].lanes
    low, high = (first.shuffle(second, range(2 * lanes)) for first, second in (vectors[:2], vectors[2:]))
    places = [column % 4 * lanes + column // 4 for column in range(4 * lanes)]
    return [low.shuffle(high, places[first : first + lanes]) for first in range(0, 4 * lanes, lanes)]


def _byte_type(coding: Coding) -> DType:
    return DType.u8 if coding.format == "int4" else DType.i8


def _expanded(byte: Value, coding: Coding) -> list[Value]:
    def signed_shift(value: Value, bits: int) -> Value:
        return byte.function.emit("ashr", value, value.like(bits))

    def through_f16(bits: Value) -> Value:
        return bits.convert("bitcast", F16).convert("fpext", F32)

    if coding.format == "int8":
        return [byte.convert("sitofp", F32)]
    if coding.format == "int4":
        return [half.convert("sitofp", F32) for half in (byte & 15, byte >> 4)]
    short = byte.convert("trunc", I16)
    if coding.format == "fp8":
        return [through_f16(short << 7 & _E4M3_BITS)]
    return [through_f16(signed_shift(short << shift, 3) & _E2M1_BITS) for shift in (12, 8)]
