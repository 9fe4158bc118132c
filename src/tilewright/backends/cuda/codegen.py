"""The C++ that is generated in front of a kernel: constants, index maps and the epilogue's expression."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from itertools import count

from tilewright.dtypes import DType
from tilewright.layout import Layout, coalesce
from tilewright.scalar.expr import NARROWINGS, Expr, interpret
from tilewright.sizes import Size
from tilewright.tile.parts import Tile

SPELLINGS = {
    "add": "{} + {}",
    "sub": "{} - {}",
    "mul": "{} * {}",
    "div": "math::divide({}, {})",
    "max": "math::maximum({}, {})",
    "min": "math::minimum({}, {})",
    "quotient": "exact::quotient({}, {})",
    "remainder": "exact::remainder({}, {})",
    "round": "::rint({})",
    "pow": "::pow({}, {})",
    **{name: f"::{name}({{}})" for name in ("abs", "floor", "sqrt", "log", "sin", "cos")},
    "less": "i64({} < {})",
    "at_most": "i64({} <= {})",
    "equal": "i64({} == {})",
    "and": "{} & {}",
    "or": "{} | {}",
    "xor": "{} ^ {}",
    "random": "exact::random({}, {})",
    "select": "{} ? {} : {}",
    "to_int": "i64({})",
    "to_real": "Real({})",
    **{name: f"as_stored<{dtype}>({{}})" for name, dtype in NARROWINGS.items()},
    "fault": "{}",
    "exp": "math::exp({})",
    "exp2": "math::exp2({})",
    "tanh": "math::tanh({})",
    "erf": "math::erf({})",
    "sigmoid": "math::sigmoid({})",
}


def constants(prefix: str = "", /, **values: int | bool) -> str:
    fixed = {name: int(value) if isinstance(value, Size) else value for name, value in values.items()}
    return "\n".join(
        f"{prefix}constexpr {type(value).__name__} {name} = {str(value).lower()};" for name, value in fixed.items()
    )


def aliases(**types: DType) -> str:
    return "\n".join(f"using {name} = {dtype};" for name, dtype in types.items())


def _offset_terms(mode: Layout, index: str) -> list[str]:
    terms, below, leaves = [], 1, coalesce(mode).leaves
    for position, (extent, stride) in enumerate(leaves, 1):
        if stride:
            digit = f"{index}{f' / {below}' * (below > 1)}{f' % {extent}' * (position < len(leaves))}"
            terms.append(f"{digit}{f' * {stride}' * (stride != 1)}")
        below *= extent
    return terms


def offset_expression(layout: Layout, indices: Sequence[str]) -> str:
    """The layout's offset, given one unsigned index for each mode."""
    terms = [term for mode, index in zip(layout.modes, indices, strict=True) for term in _offset_terms(mode, index)]
    return " + ".join(terms) or "0"


def _function(name: str, indices: Sequence[str], body: str) -> str:
    return f"DEVICE constexpr int {name}({', '.join(f'u32 {index}' for index in indices)}) {{ {body} }}"


def index_map(name: str, layout: Layout, *indices: str, prefix: str = "") -> str:
    return f"// {layout}\n{prefix}" + _function(name, indices, f"return {offset_expression(layout, indices)};")


def byte_offset(name: str, tile: Tile, *indices: str, swizzled: bool = True) -> str:
    """Where an element of `tile` lies. TMA and wgmma swizzle addresses themselves, and take them plain."""
    offset, size, swizzle = offset_expression(tile.layout, indices), tile.dtype.itemsize, tile.swizzle
    if not (swizzled and swizzle):
        return _function(name, indices, f"return ({offset}) * {size};")
    mask = ((1 << swizzle.bits) - 1) << swizzle.base
    body = f"const u32 at = {offset}; return (at ^ at >> {swizzle.shift} & {mask}) * {size};"
    return _function(name, indices, body)


def math_namespace(result: DType, is_quantized: bool = False) -> str:
    return f"namespace math = {'quick' if result.itemsize == 2 or is_quantized else 'exact'};"


def literal(value: float, c_type: str) -> str:
    if math.isfinite(value):
        return f"{c_type}({value!r})"
    bits = 0x7FC00000 if math.isnan(value) else 0x7F800000 | (value < 0) << 31
    return f"{c_type}(__uint_as_float({bits:#x}))"


def statements(expr: Expr, leaf: Callable[[Expr], str]) -> tuple[list[str], str]:
    """One assignment for each operation, and the name of the result."""
    lines, numbers = [], count()

    def assign(spelling: str, *arguments: str) -> str:
        name = f"v{next(numbers)}"
        lines.append(f"const auto {name} = {spelling.format(*arguments)};")
        return name

    result = interpret(expr, {op: partial(assign, spelling) for op, spelling in SPELLINGS.items()}, leaf)
    return lines, result


def finish_function(expr: Expr) -> str:
    def leaf(node: Expr) -> str:
        spellings = {"acc": "sum", "tensor": f"sides[{node.index}]", "scalar": f"Sum(scalars[{node.index}])"}
        return spellings.get(node.op) or literal(node.value, "Sum")

    lines, result = statements(expr, leaf)
    body = "".join(f"  {line}\n" for line in [*lines, f"return {result};"])
    return f"DEVICE Sum finish(Sum sum, const Sum* sides, const f64* scalars) {{\n{body}}}"
