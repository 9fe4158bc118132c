"""How a tile program is divided between a cube core and its vector cores, and the extents of its tiles."""

from functools import cached_property
from typing import NamedTuple

from tilewright.backends.ascend.rules import MOST_GAP, VECTOR_CORES
from tilewright.dtypes import DType
from tilewright.planning.schedule import require
from tilewright.tile.passes.edges import TileExtents, masked, with_interiors
from tilewright.tile.passes.expand import COMPARISONS, expanded
from tilewright.tile.passes.padding import known_extents
from tilewright.tile.passes.products import Skew, resident_sums, skew_of, without_addends
from tilewright.tile.passes.ranges import integer_ranges
from tilewright.tile.passes.rewrite import Rewriter
from tilewright.tile.passes.scalar_unit import on_scalar_unit
from tilewright.tile.passes.transfers import by_rows, steps_along
from tilewright.tile.program import NOWHERE, UNIT, TileNode, TileProgram

BINARY = {"add": "ADD", "sub": "SUB", "mul": "MUL", "div": "DIV", "max": "MAX", "min": "MIN"}
UNARY = {"abs": "TABS", "exp": "TEXP", "log": "TLOG", "sqrt": "TSQRT"}
_PRIMITIVES = {*BINARY, *UNARY, *COMPARISONS, "select", "cast", "broadcast", "to_real"}
BLOCK = 8  # f32s in 32 bytes. A column is held with each value repeated so often
_PRODUCT_MULTIPLE = 32  # half of it is a fractal's side


class Factor(NamedTuple):
    """A product's operand, in the type that it is rounded to."""

    value: int
    dtype: DType


def _is_cube_load(program: TileProgram, factor: Factor) -> bool:
    node, ranges = program[factor.value], integer_ranges(program)
    if node.op != "load" or node.text or program.tensors[node.number].dtype is not factor.dtype:
        return False
    starts = (ranges[arg].low for arg, side in zip(node.args, node.along, strict=True) if side != NOWHERE)
    dense, pitch = sorted(steps_along(program, node))
    return on_scalar_unit(program).issuperset(node.args) and min(starts) >= 0 and dense == 1 and pitch <= MOST_GAP


def _with_exp_differences(program: TileProgram) -> TileProgram:
    """exp(tile - column) is one instruction."""
    new = Rewriter(program)
    for position, node in enumerate(program.nodes):
        inner = program[node.args[0]] if node.op == "exp" else None
        if inner and inner.op == "sub" and program.users[node.args[0]] == [position] and UNIT not in node.axes:
            is_near = program.scopes[node.args[0]] == program.scopes[position]
            if is_near and [program[arg].axes for arg in inner.args] == [node.axes, (node.axes[0], UNIT)]:
                new.copy(position, op="exp_difference", args=tuple(new.moved[arg] for arg in inner.args))
                continue
        new.copy(position)
    return new.finish()


def factors_of(dot: TileNode) -> list[Factor]:
    return [Factor(arg, DType(dot.text)) for arg in dot.args[:2]]


def _extents(program: TileProgram) -> TileExtents:
    columns, has_dots = {node.axes[1] for node in program.nodes}, bool(program.find("dot"))
    return known_extents(program, lambda axis: _PRODUCT_MULTIPLE if has_dots else BLOCK if axis in columns else 1)


class Division:
    """Of a program whose tile sizes are fixed."""

    def __init__(self, program: TileProgram) -> None:
        for tensor, name in zip(program.tensors, program.names, strict=True):
            require(tensor.dtype is not DType.f64, f"{name} is f64, which Ascend does not have; convert it to f32")
        program = by_rows(_with_exp_differences(expanded(program, _PRIMITIVES)), spares_factors=True)
        self.extents = _extents(program)
        self.program, self.interiors = with_interiors(without_addends(masked(program, self.extents)), self.extents)
        self.dots = self.program.find("dot")
        self.resident = resident_sums(self.program)  # the dots that add in L0C, and their carries
        factors = dict.fromkeys(factor for dot in self.dots for factor in factors_of(self.program[dot]))
        self.loaded = [factor for factor in factors if _is_cube_load(self.program, factor)]
        self.sent = [factor for factor in factors if factor not in self.loaded]
        crosses_rows = any(
            node.op == "transpose" or (node.op, node.number) == ("reduce", 0) for node in self.program.nodes
        )
        self.is_split = bool(self.dots) and not crosses_rows

    def extent(self, axis: int) -> int:
        return self.extents.of(self.program, axis)

    def vector_shape(self, axes: tuple[int, int]) -> tuple[int, int]:
        rows, columns = map(self.extent, axes)
        return rows // VECTOR_CORES if self.is_split and rows > 1 else rows, BLOCK if axes[1] == UNIT else columns

    def home(self, factor: Factor) -> int:
        """The scope in which it is sent, once. A carry that is multiplied after its loop belongs outside that."""
        program = self.program
        users = [dot for dot in self.dots if factor in factors_of(program[dot])]
        scope = program.scopes[factor.value]
        is_after = program[factor.value].op == "carry" and any(scope not in program.enclosing(dot) for dot in users)
        is_within = any(scope in program.enclosing(dot) for dot in users)
        require(
            not (is_after and is_within),
            f"a value that the loop at line {program[scope].line} carries is multiplied both in it and after "
            "it; multiply a copy, such as x + 0",
        )
        return program.scopes[scope] if is_after else scope

    @cached_property
    def skews(self) -> dict[int, Skew]:
        early = [dot for dot in self.dots if all(factor in self.loaded for factor in factors_of(self.program[dot]))]
        found = {loop: skew_of(self.program, loop, early) for loop in self.program.find("loop")}
        return {loop: skew for loop, skew in found.items() if skew}

    @cached_property
    def spanning_loop(self) -> int | None:
        """A skewed loop that is all of the cube's work, and whose tail needs nothing from outside it but scalars.

        The tail of its last iterations can then wait for the next parallel iteration to start.
        """
        program = self.program
        for loop, skew in self.skews.items():
            late = (factor for dot in self.dots if dot in skew.tail for factor in factors_of(program[dot]))
            is_all = program.scopes[loop] == NOWHERE and all(program.scopes[dot] == loop for dot in self.dots)
            if is_all and not self.resident and all(program.scopes[factor.value] == loop for factor in late):
                return loop
        return None
