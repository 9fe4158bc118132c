"""What the cube and its store do of an epilogue, and what is left to a launch on the vector cores."""

from collections.abc import Collection
from functools import lru_cache
from typing import NamedTuple

from tilewright.dtypes import DType
from tilewright.scalar.expr import ACC, Expr, apply, const, nodes, substitute, tensor


class SplitEpilogue(NamedTuple):
    """The sums start from the tensor `bias`. They are stored through `relu` or, if there is a `rest`, as they are."""

    bias: int | None
    relu: bool
    rest: Expr | None

    def reading(self, sums: int) -> Expr:
        """The rest, with the sums as that tensor."""
        assert self.rest is not None
        return substitute(self.rest, {ACC: tensor(sums)})


@lru_cache(256)
def split_epilogue(expr: Expr, rows: Collection[int], stored: DType) -> SplitEpilogue:
    """`rows` are the tensors that could be a bias."""
    bias, readers = None, [node for node in nodes(expr) if ACC in node.args]
    if len(readers) == 1 and readers[0].op == "add":
        added = [arg.index for arg in readers[0].args if arg.op == "tensor" and arg.index in rows]
        if added:
            bias, expr = added[0], substitute(expr, {readers[0]: ACC})
    rounded = apply(f"as_{stored}", ACC)
    plain = substitute(expr.args[0] if expr.op == rounded.op else expr, {rounded: ACC})
    relu = plain in (apply("max", ACC, 0), apply("max", const(0), ACC))
    return SplitEpilogue(bias, relu, None if relu or plain == ACC else expr)
