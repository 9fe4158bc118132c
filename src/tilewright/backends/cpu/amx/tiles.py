"""AMX's eight tile registers, an instruction to a method. Each is set up as 16 rows of 64 bytes."""

import struct

from tilewright.backends.cpu.ir import I8, VOID, Function, Number, Value, vector
from tilewright.backends.cpu.memory import Pointer
from tilewright.dtypes import DType

SIDE, DEPTH = 16, 32  # one instruction adds a SIDE × DEPTH × SIDE product to fp32 sums
_REGISTERS = 8
# Palette 1, then the bytes in each register's rows, and then the rows of each.
_CONFIGURATION = struct.pack("<B15x8H16x8B8x", 1, *[2 * DEPTH] * _REGISTERS, *[SIDE] * _REGISTERS)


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

    def zero(self, register: int) -> None:
        self._emit("tilezero", [register])

    def load(self, register: int, start: Pointer, pitch: Number, is_reused: bool = True) -> None:
        """What is not reused soon is the first to leave L1."""
        name = "tileloadd64" if is_reused else "tileloaddt164"
        self._emit(name, [register], start.address, self.f.constant(pitch) * start.dtype.itemsize)

    def store(self, register: int, start: Pointer, pitch: Number) -> None:
        self._emit("tilestored64", [register], start.address, self.f.constant(pitch) * start.dtype.itemsize)

    def multiply(self, sums: int, a: int, b: int) -> None:
        """Rows of `a` are dense along k. Row p of `b` holds steps 2p and 2p + 1 of each column, side by side."""
        self._emit("tdpbf16ps", [sums, a, b])
