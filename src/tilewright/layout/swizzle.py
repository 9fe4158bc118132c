"""XOR swizzles, which spread a column over the banks of shared memory."""

from dataclasses import dataclass


@dataclass(frozen=True, slots=True)
class Swizzle:
    """XORs the `bits` bits that start at bit `base + shift` into those that start at bit `base`."""

    bits: int
    base: int
    shift: int

    def __call__(self, offset: int) -> int:
        return offset ^ (offset >> self.shift & ((1 << self.bits) - 1) << self.base)

    def __str__(self) -> str:
        return f"Sw<{self.bits},{self.base},{self.shift}>"
