"""The function that evaluates one row of a map or a reduce, over kernels/sweep.cuh."""

from collections.abc import Callable, Sequence
from itertools import count
from math import inf

from tilewright.backends.cuda import codegen
from tilewright.dtypes import DType
from tilewright.ops.sweep import Sweep
from tilewright.scalar.expr import READS, REDUCTIONS, STEPS, Expr
from tilewright.scalar.kinds import is_real

_IDENTITIES = {"add": (0, "0"), "mul": (1, "1"), "max": (-inf, "1ull << 63"), "min": (inf, "~0ull >> 1")}
_SPELLINGS = codegen.SPELLINGS | {
    op: f"math::{name}({{}}, {{}})" for op, name in (("add", "add"), ("sub", "subtract"), ("mul", "multiply"))
}


def _lambda(op: str, arity: int, is_exact: bool = True) -> str:
    names = "xyz"[:arity]
    value = _SPELLINGS[op].format(*names).replace("math::", "exact::" if is_exact else "quick::")
    return f"[]({', '.join(f'auto {name}' for name in names)}) {{ return {value}; }}"


def _exact_terms(sweep: Sweep) -> set[Expr]:
    """Those whose mathematics must be right to a real's last bit. The rest reach only 16-bit results, by no step."""
    exact, rounded = set[Expr](), set[Expr]()
    for result, out in zip(sweep.results, sweep.outputs, strict=True):
        if out.dtype.itemsize == 2 and sweep.real is not DType.f64:
            rounded.add(Expr(f"as_{out.dtype}", (result,)))
        else:
            exact.add(result)
    exact.update(node for node in sweep.terms if node.op in (*STEPS, "less", "at_most", "equal"))
    for node in reversed(sweep.terms):
        if node in exact and node not in rounded:
            exact.update(node.args)
    return exact


def evaluate_function(sweep: Sweep, is_long: bool) -> str:
    """If a thread's share of a sum `is_long`, its total is kept in f64."""
    lines, numbers, exact = ["DEVICE void evaluate(const Row& row) {"], count(), _exact_terms(sweep)
    stores: list[str] = []

    def emit(place: str, node: Expr, args: list[str]) -> str:
        if node.op in ("store", "scatter", "fault"):
            stores.append(f"{node.op}<{node.index}>({', '.join([place, *args])});")
            return ""
        if node.op in READS:
            value = f"load<{node.index}>({', '.join([place, *args])})"
        elif args:
            value = f"each({_lambda(node.op, len(args), node in exact)}, {', '.join(args)})"
        elif node.op == "argument":
            return f"uniform({place}.p.arguments[{node.index}])"
        elif node.op == "scalar":
            return f"uniform(Real({place}.p.scalars[{node.index}]))"
        else:
            integer = f"i64({node.index % 2**64:#x}ull)" if abs(node.index) >= 2**31 else f"i64({node.index})"
            return f"uniform({integer if node.op == 'int' else codegen.literal(node.value, 'Real')})"
        name = f"v{next(numbers)}"
        lines.append(f"{'  ' if place == 'at' else ''}  const auto {name} = {value};")
        return name

    def walk(reductions: Sequence[Expr], body: Callable[[str], list[str]]) -> list[str]:
        names = [f"v{next(numbers)}" for _ in reductions]
        types = ["Real" if is_real(node, sweep.inputs) else "i64" for node in reductions]
        for name, node, c_type in zip(names, reductions, types, strict=True):
            real, integer = _IDENTITIES[op := REDUCTIONS[node.op]]
            identity = codegen.literal(real, "f64" if is_long and op == "add" else "Real")
            lines.append(
                f"  Total {name}_total({identity if c_type == 'Real' else f'i64({integer})'}, {_lambda(op, 2)});"
            )
        lines.append("  row.walk([&](const Place& at) {")
        takes = [f"      {name}_total.take({term}, inside);" for name, term in zip(names, body("at"), strict=False)]
        captures = ", ".join(["=", *(f"&{name}_total" for name in names)])
        lines.extend([f"    return [{captures}](bool inside) {{", *takes])
        lines.extend([*(f"      if (row.exists && inside) {store}" for store in stores), "    };", "  });"])
        lines.extend(
            f"  const auto {n} = {n}_total.of_team<{c_type}>();" for n, c_type in zip(names, types, strict=True)
        )
        stores.clear()
        return names

    sweep.trace("row.start", emit, walk)
    return "\n".join([*lines, *(f"  if (row.exists && row.member == 0) {store}" for store in stores), "}"])
