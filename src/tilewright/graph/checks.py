"""What a model's values must satisfy. `blame` is an expression that is zero for a good value."""

from dataclasses import dataclass
from typing import TypeAlias

from tilewright.errors import BadIndexError, DivisionByZeroError, InputError
from tilewright.scalar.expr import Expr, apply, size
from tilewright.scalar.functions import equal, less, select


@dataclass(frozen=True)
class Bounds:
    """The indices that an operator may be given."""

    extent: int
    from_end: bool

    @property
    def lowest(self) -> int:
        return -self.extent if self.from_end else 0

    def blame(self, index: Expr) -> Expr:
        is_inside = apply("and", apply("at_most", size(self.lowest), index), less(index, size(self.extent)))
        return select(is_inside, 0, index)

    def error(self, blamed: int) -> InputError:
        return BadIndexError(
            f"index {blamed} is out of range for an axis of {self.extent} elements; "
            f"use {self.lowest} to {self.extent - 1}"
        )


@dataclass(frozen=True)
class NonZero:
    """The divisors of integers."""

    def blame(self, divisor: Expr) -> Expr:
        return equal(divisor, 0)

    def error(self, blamed: int) -> InputError:
        return DivisionByZeroError("an integer is divided by zero (ZeroDivisionError); use a divisor that is not 0")


Check: TypeAlias = Bounds | NonZero
