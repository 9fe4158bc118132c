"""From a scalar expression to the elementwise kernels that a core runs for it."""

from collections import defaultdict

from tilewright.scalar.expr import NARROWINGS, READS, REDUCTIONS, Expr, const, nodes

_KERNELS = {
    **dict.fromkeys(("add", "sub"), ("add",)),
    **dict.fromkeys(("max", "min", "less", "at_most", "equal", "select"), ("maximum",)),
    **dict.fromkeys(("div", "quotient", "remainder"), ("reciprocal", "multiply")),
    **dict.fromkeys(REDUCTIONS, ("reduce",)),
    **dict.fromkeys(("const", "int", "tensor", "acc", *NARROWINGS), ()),
    **dict.fromkeys(("sin", "cos", "log"), ("log",)),
    **{name: (name,) for name in ("exp", "sqrt", "tanh", "sigmoid")},
    "mul": ("multiply",),
    "erf": ("gelu",),
    "pow": ("log", "multiply", "exp"),
}
_IN_ACCUMULATOR = 0.4  # the share of an addition or a product that is left when no tile has to be unpacked for it


def work_of(expr: Expr, row_tiles: int = 1, repeats: float = 1) -> dict[str, float]:
    """Kernels for each output tile. What is the same along a row of `row_tiles` is computed once for the row.

    A reduction that shrinks its input goes over `repeats` tiles for each that it gives.
    """
    work: dict[str, float] = defaultdict(float)
    share: dict[Expr, float] = {}
    for term in nodes(expr):
        is_data = term.op in (*READS, "acc")
        widest = repeats if is_data else max((share[arg] for arg in term.args), default=0)
        share[term] = 1 / row_tiles if term.op in REDUCTIONS else widest
        if term.op == "max" and const(0) in term.args:
            continue  # the packer does ReLU
        for kernel in _KERNELS.get(term.op, ("nop",)):
            is_held = kernel in ("add", "multiply") and not any(arg.op in READS for arg in term.args)
            tiles = share[term.args[1]] if kernel == "reciprocal" else widest
            work[kernel] += tiles * (_IN_ACCUMULATOR if is_held else 1)
    return dict(work)
