"""How the wgmma kernel departs from a plain product: see the head of kernels/hopper.cuh."""

from math import gcd
from typing import NamedTuple, TypeAlias

from tilewright.backends.cuda.hopper.tiles import WIDEST_ROW_BYTES, OperandTile, swizzle
from tilewright.dtypes import DType
from tilewright.layout import Layout
from tilewright.ops.coding import PANEL, SCALE_BLOCK, Coding
from tilewright.ops.contraction import Contraction
from tilewright.ops.extended_matmul import ExtendedMatmul
from tilewright.ops.gated_matmul import GatedMatmul
from tilewright.tile.parts import Tile

Whole: TypeAlias = ExtendedMatmul | GatedMatmul  # an op that is a matmul and more
_FRAGMENT_REGISTERS = 24  # beyond those that a mainloop leaves free anyway


class Variant(NamedTuple):
    """Pairs are for the kernel's a and b, which under `swap` are the weights and the tokens."""

    is_fp8: bool = False
    coding: Coding | None = None
    grains: tuple[int, int] = (0, 0)  # the rows that share a block's scale; 0 with no scales
    halves: tuple[int, int] = (1, 1)  # 2 for weights that have a gate
    experts: int = 0
    quantizes: bool = False  # its result

    @staticmethod
    def of(problem: Contraction, whole: Whole | None, swap: bool) -> "Variant":
        grains, experts = (0, 0), int(whole.offsets.shape[0]) if whole and whole.offsets else 0
        if isinstance(whole, ExtendedMatmul):
            grains = int(bool(whole.a_scale)), whole.columns_in_a_block if whole.b_scale else 0
        halves = 1, 2 if isinstance(whole, GatedMatmul) else 1
        if swap:
            grains, halves = grains[::-1], halves[::-1]
        quantizes = bool(whole and whole.out_scale)
        return Variant(problem.dtype is DType.e4m3, problem.b.coding, grains, halves, experts, quantizes)

    @property
    def is_scaled(self) -> bool:
        return any(self.grains)

    @property
    def is_promoted(self) -> bool:
        return self.is_fp8 or self.is_scaled or bool(self.coding)

    @property
    def products(self) -> int:
        return self.halves[0] * self.halves[1]

    def instruction_width(self, block_n: int) -> int:
        """One wgmma spans both halves of b, unless there are no registers to promote so many sums."""
        return block_n * (1 if self.is_promoted else self.halves[1])

    def spare_registers(self, block_n: int) -> int:
        """For a stage's own sums, and its expanded weights."""
        return block_n // 2 * self.is_promoted + _FRAGMENT_REGISTERS * bool(self.coding)

    def runs(self, block_m: int, block_n: int) -> tuple[int, int]:
        """The rows of each operand's tile that share a scale, wherever the tile lies."""
        return gcd(self.grains[0] or 1, block_m), gcd(self.grains[1] or 1, block_n)

    def scales(self, block_m: int, block_n: int) -> tuple[Tile, ...]:
        """What a stage holds after its operands."""
        if coding := self.coding:
            shape = PANEL, 1 + coding.has_zeros, groups_in_stage(coding), block_m // PANEL * self.products
            return (Tile("scales", "shared memory", DType.f32, Layout(shape)),)
        sides = zip("ab", self.grains, (block_m, block_n), self.runs(block_m, block_n), strict=True)
        return tuple(
            Tile(f"{name}'s scales", "shared memory", DType.f32, Layout(max(4, rows // run)))
            for name, grain, rows, run in sides
            if grain
        )


PLAIN = Variant()


def groups_in_stage(coding: Coding) -> int:
    return max(1, SCALE_BLOCK // coding.group)


def code_tile(coding: Coding, block_m: int) -> OperandTile:
    """Panel after panel, as they lie in memory. TMA takes two rows of bytes as one line."""
    rows = SCALE_BLOCK // coding.steps_in_byte
    layout = Layout(((PANEL, block_m // PANEL), rows), ((1, PANEL * rows), PANEL))
    return OperandTile(
        Tile("codes", "shared memory", DType.u8, layout, swizzle(WIDEST_ROW_BYTES, DType.u8)), False, PANEL, 1
    )
