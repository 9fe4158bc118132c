"""Vector loads and stores of any type and stride, converting on the way."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from tilewright.backends.cpu import fp8
from tilewright.backends.cpu.ir import BIT, F16, F32, F64, I8, I16, I32, I64, POINTER, VOID, Number, Value, vector
from tilewright.dtypes import FLOATS, DType

STORAGE = {DType.bf16: I16, DType.f16: F16, DType.f32: F32, DType.f64: F64}
STORAGE |= {DType.e4m3: I8, DType.bool: I8, DType.i8: I8, DType.u8: I8, DType.i32: I32, DType.i64: I64}


def _widen(value: Value, stored: DType, to: DType) -> Value:
    if stored not in FLOATS:
        whole = value.convert(
            "sext" if stored in (DType.i8, DType.i32) else "zext", I32 if to in FLOATS else STORAGE[to]
        )
        return whole.convert("sitofp", STORAGE[to]) if to in FLOATS else whole
    if stored is DType.e4m3:
        value = fp8.widened(value)
    if stored is DType.bf16 and to is not DType.bf16:
        value = (value.convert("zext", I32) << 16).convert("bitcast", F32)
    if value.element == STORAGE[to]:
        return value
    return value.convert("fptrunc" if value.element == F64 else "fpext", STORAGE[to])


def _narrow(value: Value, to: DType) -> Value:
    if value.element == STORAGE[to]:
        return value
    if to not in FLOATS:
        return value.convert("trunc", STORAGE[to])
    # LLVM goes straight to 16 bits only by calling a run-time library, which the JIT lacks.
    value = _widen(value, DType.f32, DType.f64 if to is DType.f64 else DType.f32)
    if to is DType.e4m3:
        return fp8.narrowed(value)
    if to is DType.bf16:
        bits = value.convert("bitcast", I32)
        nearest_even = (bits + 0x7FFF + (bits >> 16 & 1)) >> 16
        return value.compare("==", value).select(nearest_even, 0x7FC0).convert("trunc", I16)
    return value.convert("fptrunc", F16) if to is DType.f16 else value


def as_stored(value: Value, stored: DType, own: DType) -> Value:
    """What a store as `stored` and a load as its `own` type would make of a value."""
    return _widen(_narrow(value, stored), stored, own)


@dataclass(frozen=True)
class Pointer:
    """Where a method takes a `count`, only that many lanes are touched, and the others load as zero."""

    address: Value
    dtype: DType

    def __add__(self, elements: Number) -> Pointer:
        return Pointer(self._offset(self.address.function.constant(elements)), self.dtype)

    def to(self, dtype: DType) -> Pointer:
        return Pointer(self.address, dtype)

    def unless(self, condition: Value, other: Pointer) -> Pointer:
        return Pointer(condition.select(other.address, self.address), self.dtype)

    def _offset(self, elements: Value) -> Value:
        function = self.address.function
        moved = function.emit("gep", self.address, [elements.raw], source_etype=STORAGE[self.dtype])
        moved.raw.type = vector(POINTER, elements.lanes)  # llvmlite overlooks vectors of indices
        return moved

    def _lanes(self, lanes: int, count: Value | None, stride: Number) -> tuple[Value, Value]:
        """The address or addresses of the lanes, and which of them are live."""
        function = self.address.function
        live = function.first_lanes(lanes, function.constant(lanes) if count is None else count)
        if stride == 1:
            return self.address, live
        return self._offset(function.lane_numbers(lanes) * stride), live

    def _masked(self, to: DType, where: Value, live: Value) -> Value:
        f, zeros = where.function, where.function.constant(0, STORAGE[self.dtype], live.lanes)
        name, type_ = "masked.gather" if where.lanes > 1 else "masked.load", zeros.raw.type
        return _widen(f.intrinsic(name, [type_, where.raw.type], type_, where, live, zeros), self.dtype, to)

    def load(self, to: DType, lanes: int = 1, count: Value | None = None, stride: Number = 1) -> Value:
        if stride == 0:
            return self.load(to).splat(lanes)
        if count is not None or stride != 1:
            return self._masked(to, *self._lanes(lanes, count, stride))
        raw = self.address.function.emit("load", self.address, typ=vector(STORAGE[self.dtype], lanes), align=1)
        return _widen(raw, self.dtype, to)

    def load_where(self, to: DType, lanes: int, live: Value | None) -> Value:
        return self._masked(to, self.address, live) if live else self.load(to, lanes)

    def gather(self, to: DType, offsets: Value) -> Value:
        return self._masked(to, self._offset(offsets), offsets.function.constant(1, BIT, offsets.lanes))

    def store(self, value: Value, count: Value | None = None, stride: Number = 1) -> None:
        if count is None and stride == 1:
            self.address.function.emit("store", _narrow(value, self.dtype), self.address, align=1)
        else:
            self._store_masked(value, *self._lanes(value.lanes, count, stride))

    def _store_masked(self, value: Value, where: Value, live: Value) -> None:
        raw, name = _narrow(value, self.dtype), "masked.scatter" if where.lanes > 1 else "masked.store"
        where.function.intrinsic(name, [raw.raw.type, where.raw.type], VOID, raw, where, live)

    def store_where(self, value: Value, live: Value) -> None:
        self._store_masked(value, self.address, live)

    def scatter(self, value: Value, offsets: Value, live: Value) -> None:
        self._store_masked(value, self._offset(offsets), live)

    def prefetch(self, level: int = 1) -> None:
        function = self.address.function
        read, locality, data = (function.constant(flag, I32) for flag in (0, 4 - level, 1))
        function.intrinsic("prefetch", [POINTER], VOID, self.address, read, locality, data)


class PointerTable:
    """Pointers of one type on the stack, so that a loop can index them."""

    def __init__(self, pointers: Sequence[Pointer]) -> None:
        self.function, self.dtype = pointers[0].address.function, pointers[0].dtype
        self.slots = self.function.stack(POINTER, len(pointers))
        for index, pointer in enumerate(pointers):
            self.function.emit("store", pointer.address, self._slot(self.function.constant(index)))

    def _slot(self, index: Value) -> Value:
        return self.function.emit("gep", self.slots, [index.raw], source_etype=POINTER)

    def __getitem__(self, index: Value) -> Pointer:
        return Pointer(self.function.emit("load", self._slot(index), typ=POINTER), self.dtype)
