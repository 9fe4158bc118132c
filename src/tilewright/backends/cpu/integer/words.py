"""Several steps of depth in each 32-bit word, which one instruction multiplies and adds up.

VNNI's vpdpbusd takes four bytes, unsigned on one side and signed on the other. So a signed a gains 128 and an unsigned
b loses it, and sums of b's columns and of a's rows take that off again. Without VNNI, a word is two steps widened to
16 bits, for vpmaddwd, which cannot saturate. AVX2's product of bytes is a quarter faster, and can, but not on weights
of seven bits. So a prepacked panel that has no others keeps its bytes.

A panel of b is a row of its columns' sums, or of WIDENED, and then a row for each word of depth.
"""

from dataclasses import dataclass

from tilewright.backends.cpu.ir import BIT, I8, I16, I32, Number, Value, Variable, vector
from tilewright.backends.cpu.memory import Pointer
from tilewright.backends.cpu.packing import transposed
from tilewright.backends.cpu.schedule import lanes_of
from tilewright.backends.cpu.sweep_code import across_lanes
from tilewright.dtypes import DType
from tilewright.hardware.host import host_cpu
from tilewright.hardware.machine import Cpu
from tilewright.ops.tensor import ceil_div, round_up

SHIFT = 128
WIDENED = -(2**31)
_AVX2_BYTES = 32
_SMALL = 64  # two such weights times 255 fit in 16 bits


@dataclass(frozen=True)
class Words:
    steps: int
    lanes: int
    has_vnni: bool

    @staticmethod
    def on(machine: Cpu) -> "Words":
        return Words(4 if machine.vnni else 2, lanes_of(machine, DType.i8), machine.vnni)

    def for_small(self, weights: DType) -> "Words | None":
        """Those of a prepacked panel that `is_small`, if they differ."""
        is_avx2 = not self.has_vnni and 4 * self.lanes == _AVX2_BYTES <= host_cpu().vector_bytes
        return Words(4, self.lanes, False) if is_avx2 and weights is DType.i8 else None

    def row_pitch(self, k: int) -> int:
        """Of a. Whole vectors, and an odd number of them, so that rows spread over the sets of L1."""
        return ceil_div(k, self.steps * self.lanes) // 2 * 2 * self.lanes + self.lanes

    def panel_rows(self, k: int) -> int:
        return 1 + round_up(ceil_div(k, self.steps), self.lanes)

    def is_shifted(self, dtype: DType, side: str) -> bool:
        return self.steps == 4 and dtype is {"a": DType.i8, "b": DType.u8}[side]

    def add_products(self, total: Value, a: Value, b: Value) -> Value:
        f = total.function
        if self.has_vnni:
            return f.intrinsic(f"x86.avx512.vpdpbusd.{32 * self.lanes}", [], total.raw.type, total, a, b)
        halves = vector(I16, 2 * self.lanes)
        if self.steps == 4:
            pairs = f.intrinsic(
                "x86.avx2.pmadd.ub.sw", [], halves, *(f.emit("bitcast", x, vector(I8, _AVX2_BYTES)) for x in (a, b))
            )
            return total + f.intrinsic("x86.avx2.pmadd.wd", [], total.raw.type, pairs, pairs.like(1))
        x, y = (f.emit("bitcast", word, halves).convert("sext", I32) for word in (a, b))
        products = x * y  # LLVM knows this pattern
        even, odd = (products.shuffle(products, range(first, products.lanes, 2)) for first in (0, 1))
        return total + (even + odd)

    def _load(self, source: Pointer, lanes: int, count: Value | None, stride: Number, side: str) -> Value:
        """What lies past the count is a zero like any other, and is shifted too."""
        f = source.address.function
        known = stride if stride == 1 else f.constant(stride)  # one that is 0 when compiling would fill every lane
        values = source.load(DType.i32, lanes, count, known).convert("trunc", I8 if self.steps == 4 else I16)
        return values - SHIFT if self.is_shifted(source.dtype, side) else values

    def _along_k(self, source: Pointer, count: Value | None, stride: Number, side: str) -> Value:
        values = self._load(source, self.steps * self.lanes, count, stride, side)
        return values.function.emit("bitcast", values, vector(I32, self.lanes))

    def pack_row(self, source: Pointer, stride: Number, k: Value, target: Pointer) -> None:
        f, span = k.function, self.steps * self.lanes
        with f.loop(0, k, span) as step:
            for is_whole in f.either(k - step >= span):
                words = self._along_k(source + step * stride, None if is_whole else k - step, stride, "a")
                (target + step // self.steps).store(words)

    def row_sum(self, packed: Pointer, k: Value, dtype: DType) -> Value:
        """Of the values that a row of bytes had before it was packed."""
        f = k.function
        total, ones = Variable(f.constant(0, I32, self.lanes)), f.constant(0x01010101, I32, self.lanes)
        vectors = k.blocks_of(4 * self.lanes)
        with f.loop(0, vectors) as index:
            total.set(self.add_products(total.get(), (packed + index * self.lanes).load(DType.i32, self.lanes), ones))
        gained = vectors * (4 * self.lanes * SHIFT * self.is_shifted(dtype, "a"))
        return across_lanes(Value.__add__, total.get()) - gained.convert("trunc", I32)

    def pack_columns(
        self, source: Pointer, strides: tuple[Number, Number], shape: tuple[Value, Value], target: Pointer, pitch: int
    ) -> None:
        """Up to a vector of them, into a panel whose rows are `pitch` apart. Spare columns hold anything."""
        f, (across, down), (columns, k), rows = source.address.function, strides, shape, target + pitch
        lanes, steps = self.lanes, self.steps
        if down == 1:
            starts = [source + (columns - 1).at_most(column) * across for column in range(lanes)]
            with f.loop(0, k, steps * lanes) as step:
                for is_whole in f.either(k - step >= steps * lanes):
                    square = [self._along_k(start + step, None if is_whole else k - step, 1, "b") for start in starts]
                    for index, words in enumerate(transposed(square)):
                        (rows + (step // steps + index) * pitch).store(words)
        else:
            with f.loop(0, k, steps) as step:
                for is_whole in f.either((columns >= lanes) & (k - step >= steps)):
                    counts = [None if is_whole else (step + i < k).select(columns, 0) for i in range(steps)]
                    parts = [
                        self._load(source + (step + i) * down, lanes, counts[i], across, "b") for i in range(steps)
                    ]
                    (rows + step // steps * pitch).store(f.emit("bitcast", _interleaved(parts), vector(I32, lanes)))
        if steps == 4:
            total, ones = Variable(f.constant(0, I32, lanes)), f.constant(0x01010101, I32, lanes)
            with f.loop(0, k.blocks_of(steps)) as row:
                total.set(self.add_products(total.get(), ones, (rows + row * pitch).load(DType.i32, lanes)))
            target.store(total.get())
        else:
            target.store(f.constant(WIDENED, I32, lanes))


def is_small(source: Pointer, strides: tuple[Number, Number], shape: tuple[Value, Value]) -> Value:
    """Whether a matrix of signed bytes holds none larger than 64 in size."""
    f = source.address.function
    is_large = Variable(f.constant(0, BIT))
    with f.loop(0, shape[1]) as step, f.loop(0, shape[0]) as column:
        weight = (source + column * strides[0] + step * strides[1]).load(DType.i32)
        is_large.set(is_large.get() | (weight > _SMALL) | (weight < -_SMALL))
    return f.emit("not_", is_large.get())


def _interleaved(parts: list[Value]) -> Value:
    if len(parts) == 1:
        return parts[0]
    even, odd = _interleaved(parts[::2]), _interleaved(parts[1::2])
    return even.shuffle(odd, [half * even.lanes + lane for lane in range(even.lanes) for half in (0, 1)])
