"""PyTorch's symbolic sizes as ours."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from tilewright.frontends.pytorch.formulas import Formula, formula_of, value_of
from tilewright.frontends.pytorch.traced import DTYPES, Untranslatable
from tilewright.ops.tensor import Tensor
from tilewright.runtime.open_tensors import open_tensor
from tilewright.sizes import Trace


def numbers_of(argument: Any) -> Sequence[int]:
    """What a call brings of an integer, or of a tensor whose sizes may vary."""
    if isinstance(argument, int):
        return (argument,)
    return (*argument.shape, *argument.stride(), argument.storage_offset())


class Symbols:
    """A graph's symbols, and the expressions in them that were met so far.

    `firsts` gives, for the position of each argument that varies, where its numbers start among the trace's.
    """

    def __init__(self, trace: Trace, firsts: Mapping[int, int]) -> None:
        self.trace, self.firsts = trace, firsts
        self.sizes: dict[Any, int] = {}
        self._given: dict[Formula, int] = {}

    def _known(self, traced: Any) -> int | None:
        try:
            return self.size(traced)
        except Untranslatable:
            return None

    def bound(self, traced: Any, value: Callable[[], int]) -> int:
        """What is known of a traced size or else, from now on, that `value`."""
        if (known := self._known(traced)) is None:
            known = self.sizes[traced.node.expr] = self._given[formula_of(traced.node.expr) or ""] = value()
        return known

    def _extent(self, traced: Any, position: int) -> int:
        known = self.bound(traced, lambda: self.trace.symbol(position))
        return known if self.trace.number(position) == known else self.trace.symbol(position)

    def integer(self, traced: Any, argument: int, given: int) -> int:
        if not isinstance(traced, torch.SymInt):
            return self.trace.constant(self.firsts[argument]) if argument in self.firsts else given
        return (
            self._extent(traced, self.firsts[argument])
            if argument in self.firsts
            else self.bound(traced, lambda: given)
        )

    def tensor(self, traced: Any, argument: int, given: Tensor, offset: int) -> Tensor:
        """A gradient may come with other strides than it was traced with."""
        rank, first = len(given.shape), self.firsts.get(argument)
        traced_sizes = (*traced.shape, *traced.stride(), traced.storage_offset())
        if first is None:
            for own, size in zip(traced_sizes, (*given.shape, *given.strides, offset), strict=True):
                self.bound(own, size.__int__)
            return given
        shape = [self._extent(own, position) for position, own in enumerate(traced.shape, first)]
        layout = open_tensor(self.trace, given, shape, first + rank, [*map(self._known, traced.stride())])
        for position, (own, stride) in enumerate(
            zip(traced_sizes[rank:], (*layout.strides, 0), strict=True), first + rank
        ):
            self.bound(own, lambda: stride or self.trace.symbol(position))  # noqa: B023  # called at once
        return layout

    def hold_fixed(self, traced: Any, argument: int, rank: int) -> None:
        """The extents that tell whether an argument is as it was traced."""
        for axis, own in enumerate(traced.shape[:rank] if argument in self.firsts else ()):
            if isinstance(own, int):
                self.trace.constant(self.firsts[argument] + axis)

    def size(self, traced: Any) -> int:
        if isinstance(traced, int):
            return traced
        if (expr := traced.node.expr) not in self.sizes:
            try:
                if (formula := formula_of(expr)) is not None:
                    self.sizes[expr] = value_of(formula, self._given)
                else:
                    self.sizes[expr] = int(
                        expr.xreplace({each: int(self._given[str(each)]) for each in expr.free_symbols})
                    )
            except KeyError:
                raise Untranslatable("a size depends on the data") from None
        return self.sizes[expr]

    def layout(self, traced: Any) -> Tensor:
        return Tensor(DTYPES[traced.dtype], tuple(map(self.size, traced.shape)), tuple(map(self.size, traced.stride())))
