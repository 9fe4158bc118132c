"""AMX's eight tile registers, an instruction to a method. Each is set up as 16 rows of 64 bytes."""

import struct
from collections.abc import Iterator
from contextlib import contextmanager

from tilewright.backends.cpu.ir import BF16, F32, I8, I16, VOID, Function, Number, Value, vector
from tilewright.backends.cpu.memory import Pointer
from tilewright.dtypes import DType

SIDE, DEPTH = 16, 32  # one instruction adds a SIDE × DEPTH × SIDE product to fp32 sums
ROW_BYTES = 64
_REGISTERS = 8
# Palette 1, then the bytes in each register's rows, and then the rows of each.
_CONFIGURATION = struct.pack("<B15x8H16x8B8x", 1, *[ROW_BYTES] * _REGISTERS, *[SIDE] * _REGISTERS)


class Tiles:
    """Pitches count the pointer's elements."""

    def __init__(self, f: Function) -> None:
        self.f = f

    def _emit(self, name: str, registers: list[int], *arguments: Value) -> None:
        self.f.intrinsic(f"x86.{name}", [], VOID, *(self.f.constant(number, I8) for number in registers), *arguments)

    def configure(self) -> None:
        memory = self.f.stack(vector(I8, len(_CONFIGURATION)))
        Pointer(memory, DType.u8).store(self.f.constant(list(_CONFIGURATION), I8, len(_CONFIGURATION)))
        self._emit("ldtilecfg", [], memory)

    def release(self) -> None:
        """The system then need not save them when it switches threads."""
        self._emit("tilerelease", [])

    @contextmanager
    def configured(self) -> Iterator[None]:
        self.configure()
        yield
        self.release()

    def zero(self, register: int) -> None:
        self._emit("tilezero", [register])

    def load(self, register: int, start: Pointer, pitch: Number, is_reused: bool = True) -> None:
        """What is not reused soon is the first to leave L1."""
        name = "tileloadd64" if is_reused else "tileloaddt164"
        self._emit(name, [register], start.address, self.f.constant(pitch) * start.dtype.itemsize)

    def store(self, register: int, start: Pointer, pitch: Number) -> None:
        self._emit("tilestored64", [register], start.address, self.f.constant(pitch) * start.dtype.itemsize)

    def multiply(self, sums: int, a: int, b: int, dtype: DType) -> None:
        """Rows of `a` are dense along k. Row p of `b` holds steps 2p and 2p + 1 of each column, side by side.

        Unless `dtype` is bf16, a word holds four bytes: unsigned in `a`, and signed in `b`.
        """
        self._emit("tdpbf16ps" if dtype is DType.bf16 else "tdpbusd", [sums, a, b])

    def narrowed(self, values: Value) -> Value:
        """DEPTH of f32 as bf16. Subnormals become zero, which a product would take them for anyway."""
        assert values.element == F32
        high, low = (values.shuffle(values, range(first, first + SIDE)) for first in (SIDE, 0))
        halves = self.f.intrinsic("x86.avx512bf16.cvtne2ps2bf16.512", [], vector(BF16, DEPTH), high, low)
        return halves.convert("bitcast", I16)
