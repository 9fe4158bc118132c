"""PyTorch's symbolic sizes as ours."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from tilewright.frontends.pytorch.formulas import Formula, formula_of, rounded_parts, value_of
from tilewright.frontends.pytorch.traced import DTYPES, Untranslatable, results_of
from tilewright.ops.tensor import Tensor
from tilewright.runtime.open_tensors import open_tensor
from tilewright.sizes import Trace


def numbers_of(argument: Any) -> Sequence[int]:
    """What a call brings of an integer, or of a tensor whose sizes may vary."""
    if isinstance(argument, int):
        return (argument,)
    return (*argument.shape, *argument.stride(), argument.storage_offset())


def _symbolic_sizes(traced: Any) -> dict[int, Any]:
    """A tensor's extents, or an integer, by their places in `numbers_of`."""
    sizes = traced.shape if torch.is_tensor(traced) and traced.layout is torch.strided else [traced]
    return {index: size.node.expr for index, size in enumerate(sizes) if isinstance(size, torch.SymInt)}


class RoundedSizes:
    """Those that leave the integers on the way, as `int(0.7 * width)` does. Each is one more number of a call."""

    def __init__(self, module: Any) -> None:
        self._symbols: dict[Any, tuple[int, int]] = {}  # the first argument that gives each, and where
        for position, node in enumerate(module.graph.find_nodes(op="placeholder")):
            for index, expr in _symbolic_sizes(node.meta.get("val")).items():
                if expr.is_Symbol:
                    self._symbols.setdefault(expr, (position, index))
        values = (value for node in module.graph.nodes for value in results_of(node))
        sizes = {expr for value in values for expr in _symbolic_sizes(value).values()}
        rounded = {part for expr in sizes for part in rounded_parts(expr) if part.free_symbols <= self._symbols.keys()}
        self.exprs = sorted(rounded, key=str)

    def at(self, numbers: Mapping[int, Sequence[int]]) -> tuple[int, ...]:
        """`numbers` are those of each argument."""
        if not self.exprs:
            return ()
        values = {symbol: numbers[position][index] for symbol, (position, index) in self._symbols.items()}
        return tuple(int(expr.xreplace(values)) for expr in self.exprs)


class Symbols:
    """A graph's symbols, and the expressions in them that were met so far.

    `firsts` gives, for the position of each argument that varies, where its numbers start among the trace's. The last
    numbers are the values of the `rounded` expressions.
    """

    def __init__(self, trace: Trace, firsts: Mapping[int, int], rounded: Sequence[Any] = ()) -> None:
        self.trace, self.firsts = trace, firsts
        self.sizes: dict[Any, int] = {}
        self._given: dict[Formula, int] = {}
        for position, expr in enumerate(rounded, len(trace.numbers) - len(rounded)):
            self._given[str(expr)] = trace.symbol(position)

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
                if (formula := formula_of(expr, self._given)) is not None:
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
