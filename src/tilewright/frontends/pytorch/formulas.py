"""PyTorch's symbolic sizes as plain nests: an int, a symbol's name, or a function's name and its arguments."""

import operator
from collections.abc import Callable, Container, Mapping
from functools import reduce
from typing import Any, TypeAlias

from tilewright.sizes import maximum

Formula: TypeAlias = int | str | tuple[Any, ...]
# By the names of SymPy's classes and PyTorch's own
_FUNCTIONS: dict[str, Callable[[Any, Any], Any]] = {
    "Add": operator.add,
    "Mul": operator.mul,
    "Pow": operator.pow,
    "Max": maximum,
    "Min": min,
    **dict.fromkeys(("FloorDiv", "CleanDiv"), operator.floordiv),
    **dict.fromkeys(("Mod", "PythonMod"), operator.mod),
}
_ROUNDINGS = ("TruncToInt", "FloorToInt", "CeilToInt", "RoundToInt")


def rounded_parts(expr: Any) -> list[Any]:
    """The outermost that round a float to an integer."""
    return [expr] if type(expr).__name__ in _ROUNDINGS else [part for each in expr.args for part in rounded_parts(each)]


def formula_of(expr: Any, named: Container[Formula] = ()) -> Formula | None:
    """None for one that leaves the integers on the way, unless in a rounded part that is `named` like a symbol."""
    if expr.is_Integer:
        return int(expr)
    if expr.is_Symbol or (type(expr).__name__ in _ROUNDINGS and str(expr) in named):
        return str(expr)
    arguments = [formula_of(each, named) for each in expr.args]
    is_whole = None not in arguments and not (expr.is_Pow and not expr.exp.is_nonnegative)
    return (type(expr).__name__, *arguments) if is_whole and type(expr).__name__ in _FUNCTIONS else None


def value_of(formula: Formula, known: Mapping[Formula, int]) -> int:
    """Raises KeyError for a symbol that is not `known`."""
    if isinstance(formula, int):
        return formula
    if isinstance(formula, str) or formula in known:
        return known[formula]
    value: int = reduce(_FUNCTIONS[formula[0]], [value_of(each, known) for each in formula[1:]])
    return value


def symbols_in(formula: Formula) -> list[str]:
    if isinstance(formula, tuple):
        return [symbol for each in formula[1:] for symbol in symbols_in(each)]
    return [formula] if isinstance(formula, str) else []
