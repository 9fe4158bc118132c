"""Loads and stores of one vector. One that lies whole inside its tensor is a plain access.

At an edge, a dense run of words is masked, and all else goes lane by lane.
"""

from collections.abc import Sequence
from dataclasses import dataclass

from tilewright.backends.cpu.arguments import StridedPointer
from tilewright.backends.cpu.ir import BIT, Value, Variable
from tilewright.backends.cpu.memory import STORAGE, Pointer
from tilewright.dtypes import DType


@dataclass(frozen=True)
class VectorAccess:
    """`indices` are the first lane's, or vectors in a gather. That of the axis `running` counts up along the lanes."""

    tensor: StridedPointer
    extents: Sequence[Value]
    indices: Sequence[Value]
    running: int | None
    lanes: int
    packing: str = ""

    def _inside(self, indices: Sequence[Value]) -> Value:
        inside = self.tensor.base.address.function.constant(1, BIT)
        for index, extent in zip(indices, self.extents, strict=True):
            inside &= index.within(extent)
        return inside

    def _of_lane(self, lane: Value) -> list[Value]:
        f = lane.function
        indices = [f.emit("extract_element", index, lane) if index.lanes > 1 else index for index in self.indices]
        return [index + lane if axis == self.running else index for axis, index in enumerate(indices)]

    def _pointer(self, indices: Sequence[Value]) -> Pointer:
        return self.tensor.at(*indices[:-1], indices[-1] >> 1) if self.packing else self.tensor.at(*indices)

    def _is_plain(self) -> Value:
        f = self.tensor.base.address.function
        is_gather = any(index.lanes > 1 for index in self.indices)
        if is_gather or (self.packing and self.running != len(self.indices) - 1):
            return f.constant(0, BIT)
        is_whole = self._inside(self.indices) & self._inside(self._of_lane(f.constant(self.lanes - 1)))
        return is_whole & (self.indices[-1] & 1).compare("==", 0) if self.packing else is_whole

    def _live_lanes(self) -> Value | None:
        """None unless the machine can mask the access."""
        is_dense = self.running is not None and self.tensor.strides[self.running] == 1 and self.lanes > 1
        if not is_dense or self.tensor.base.dtype.itemsize < 4 or any(index.lanes > 1 for index in self.indices):
            return None
        return self._inside(self._of_lane(self.indices[0].function.lane_numbers(self.lanes)))

    def _nibbles(self, packed: Value, positions: Value) -> Value:
        nibbles = packed >> ((positions & 1) << 2) & 15
        return nibbles - ((nibbles & 8) << 1) if self.packing == "int4" else nibbles

    def _load_whole(self, dtype: DType) -> Value:
        first, stride = self._pointer(self.indices), 0 if self.running is None else self.tensor.strides[self.running]
        if not self.packing:
            return first.load(dtype, self.lanes, stride=stride)
        packed = first.load(dtype, self.lanes // 2, stride=stride)
        doubled = packed.shuffle(packed, [lane // 2 for lane in range(self.lanes)])
        return self._nibbles(doubled, packed.function.lane_numbers(self.lanes))

    def load(self, dtype: DType) -> Value:
        f = self.tensor.base.address.function
        zeros = f.constant(0, STORAGE[dtype], self.lanes)
        result, may_be_plain = Variable(zeros), self.lanes > 1 and all(index.lanes == 1 for index in self.indices)
        for is_plain in f.either(self._is_plain()) if may_be_plain else [False]:
            if is_plain:
                result.set(self._load_whole(dtype))
            elif live := self._live_lanes():
                result.set(self._pointer(self.indices).load_where(dtype, self.lanes, live))
            else:
                with f.loop(0, self.lanes) as lane, f.when(self._inside(indices := self._of_lane(lane))):
                    value = self._pointer(indices).load(dtype)
                    value = self._nibbles(value, indices[-1]) if self.packing else value
                    result.set(f.emit("insert_element", result.get(), value, lane) if self.lanes > 1 else value)
        return result.get()

    def store(self, values: Value, count: Value) -> None:
        """Of the first `count` lanes."""
        f, values = values.function, values.splat(self.lanes)
        may_be_plain = self.running is not None and all(index.lanes == 1 for index in self.indices)
        for is_plain in f.either(self._is_plain() & (count >= self.lanes)) if may_be_plain else [False]:
            if is_plain:
                self._pointer(self.indices).store(values, stride=self.tensor.strides[self.running or 0])
            elif live := self._live_lanes():
                self._pointer(self.indices).store_where(values, live & f.first_lanes(self.lanes, count))
            else:
                with f.loop(0, count.at_most(self.lanes)) as lane, f.when(self._inside(indices := self._of_lane(lane))):
                    self._pointer(indices).store(f.emit("extract_element", values, lane) if self.lanes > 1 else values)
