"""Elementwise arithmetic and reductions on the vector unit, with the tiles that they need on the way.

Every value is an f32 matrix. A column has each value repeated over 32 bytes, as PTO's row broadcasts take it.
"""

from collections import defaultdict
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple, TypeAlias

from tilewright.backends.ascend.language.division import BINARY, BLOCK
from tilewright.backends.ascend.language.side import Side
from tilewright.backends.ascend.operands import Stage
from tilewright.backends.ascend.vector import vector_step
from tilewright.dtypes import DType
from tilewright.layout.formats import FRACTAL_ROWS, c0_of
from tilewright.ops.tensor import round_up
from tilewright.tile.program import SCALAR, UNIT, Axes
from tilewright.tile.values import IntValue

_MODES = {"less": ("LT", "GT"), "at_most": ("LE", "GE"), "equal": ("EQ", "EQ"), "differs": ("NE", "NE")}  # and swapped
_REDUCTIONS = {"add": "SUM", "max": "MAX", "min": "MIN"}
_COMMUTATIVE = ("add", "mul", "max", "min")


class Vec(NamedTuple):
    stage: Stage
    axes: Axes


Operand: TypeAlias = Vec | IntValue | int
_Kind: TypeAlias = tuple[DType, tuple[int, int], str]  # of a tile: its type, shape and layout


class Arithmetic(Side):
    def start_pool(self) -> None:
        self._free: dict[_Kind, list[Stage]] = defaultdict(list)
        self._keys: dict[Stage, _Kind] = {}

    def apply(self, name: str, target: Stage, *operands: Any) -> None:
        self.do(vector_step(self.machine, name, target, *operands))

    def own_tile(self, dtype: DType, shape: tuple[int, int], name: str, layout: str = "ND") -> Stage:
        """Rows are whole blocks of 32 bytes, so it may be wider than `shape`."""
        width = 1 if layout == "DN" else round_up(shape[1], c0_of(dtype))
        stage = self.tile("Vec", dtype, (shape[0], width), name, layout)
        self._fit(stage, shape)
        return stage

    def _fit(self, stage: Stage, shape: tuple[int, int]) -> None:
        if stage.tile.dims != shape:
            self.p.bind(stage, *shape)

    def take(self, shape: tuple[int, int], dtype: DType = DType.f32, layout: str = "ND") -> Stage:
        """A tile that only the vector unit touches, from those that are free."""
        if not self._free[kind := (dtype, shape, layout)]:
            self._keys[stage := self.own_tile(dtype, shape, "v", layout)] = kind
            return stage
        self._fit(stage := self._free[kind].pop(), shape)
        return stage

    def is_pooled(self, stage: Stage) -> bool:
        return stage in self._keys

    def give(self, stage: Stage) -> None:
        self._free[self._keys[stage]].append(stage)

    def new(self, axes: Axes) -> Vec:
        return Vec(self.take(self.division.vector_shape(axes)), axes)

    @contextmanager
    def borrowed(self, shape: tuple[int, int], dtype: DType = DType.f32, layout: str = "ND") -> Iterator[Stage]:
        yield (stage := self.take(shape, dtype, layout))
        self.give(stage)

    def copy(self, target: Vec, source: Operand) -> None:
        """It broadcasts."""
        if not isinstance(source, Vec):
            self.apply("TEXPANDS", target.stage, source)
        elif source.axes == target.axes:
            if source.stage is not target.stage:
                self.apply("TMOV", target.stage, source.stage)
        elif source.axes[1] == target.axes[1]:
            self.apply("TCOLEXPAND", target.stage, source.stage)
        else:
            with self.spread(source, (target.axes[0], UNIT)) as column:
                self.apply("TROWEXPAND", target.stage, column)

    @contextmanager
    def spread(self, value: Operand, axes: Axes) -> Iterator[Stage]:
        """The value over all of `axes`, in a spare tile if it must be broadcast."""
        if isinstance(value, Vec) and value.axes == axes:
            yield value.stage
            return
        self.copy(spare := self.new(axes), value)
        yield spare.stage
        self.give(spare.stage)

    def binary(self, op: str, target: Vec, first: Operand, second: Operand) -> None:
        def is_full(value: Operand) -> bool:
            return isinstance(value, Vec) and value.axes == target.axes

        if op in _COMMUTATIVE and not is_full(first) and (is_full(second) or not isinstance(first, Vec)):
            first, second = second, first
        if op == "sub" and isinstance(second, Vec) and not isinstance(first, Vec):
            self.binary("mul", target, second, -1)
            self.binary("add", target, target, first)
            return
        if not is_full(first) and not (isinstance(second, Vec) and second.stage is target.stage):
            self.copy(target, first)
            first = target
        with self.spread(first, target.axes) as full, ExitStack() as spares:
            if not isinstance(second, Vec):
                self.apply(f"T{BINARY[op]}S", target.stage, full, second)
            elif is_full(second):
                self.apply(f"T{BINARY[op]}", target.stage, full, second.stage)
            elif second.axes[1] == target.axes[1]:
                self.apply(f"TCOLEXPAND{BINARY[op]}", target.stage, full, second.stage)
            else:
                column = spares.enter_context(self.spread(second, (target.axes[0], UNIT)))
                self.apply(f"TROWEXPAND{BINARY[op]}", target.stage, full, column)

    @contextmanager
    def mask(self, op: str, first: Operand, second: Operand, axes: Axes, are_integers: bool) -> Iterator[Stage]:
        """Integers are compared through their difference, which is exact and needs one spare tile fewer."""
        (rows, columns), mode = self.division.vector_shape(axes), _MODES[op][not isinstance(first, Vec)]
        if not isinstance(first, Vec):
            first, second = second, first
        with self.borrowed((rows, columns // 8), DType.u8) as bits:
            with ExitStack() as spares:
                if isinstance(second, Vec) and are_integers:
                    difference = Vec(spares.enter_context(self.borrowed((rows, columns))), axes)
                    self.binary("sub", difference, first, second)
                    first, second = difference, 0
                left = spares.enter_context(self.spread(first, axes))
                if isinstance(second, Vec):
                    self.apply("TCMP", bits, left, spares.enter_context(self.spread(second, axes)), mode)
                else:
                    self.apply("TCMPS", bits, left, second, mode)
            yield bits

    def select(self, target: Vec, bits: Stage, if_true: Operand, if_false: Operand) -> None:
        with self.spread(if_true, target.axes) as first, self.borrowed((1, 2 * FRACTAL_ROWS)) as scratch:
            if isinstance(if_false, Vec):
                with self.spread(if_false, target.axes) as second:
                    self.apply("TSEL", target.stage, bits, first, second, scratch)
            else:
                self.apply("TSELS", target.stage, bits, first, scratch, if_false)

    def reduce(self, op: str, side: int, target: Vec, source: Vec) -> None:
        if source.axes[side] == UNIT:
            self.copy(target, source)
        elif side == 0:
            self.apply(f"TCOL{_REDUCTIONS[op]}", target.stage, source.stage)
        else:
            rows, _ = shape = self.division.vector_shape(source.axes)
            # PTO reduces into a packed column, and spreads one, far faster. Its rows must fill whole blocks.
            width, layout = (BLOCK, "ND") if rows % BLOCK else (1, "DN")
            with self.borrowed((rows, width), layout=layout) as column, self.borrowed(shape) as scratch:
                self.apply(f"TROW{_REDUCTIONS[op]}", column, source.stage, scratch)
                self.apply("TROWEXPAND", target.stage, column)

    def transpose(self, target: Vec, source: Vec) -> None:
        """A row goes as eight like it, and a column comes back as eight."""
        if source.axes == SCALAR:
            self.copy(target, source)
            return
        rows, columns = self.division.vector_shape(source.axes)
        with ExitStack() as spares:
            before, after = source.stage, target.stage
            if source.axes[0] == UNIT:
                rows, before = BLOCK, spares.enter_context(self.borrowed((BLOCK, columns)))
                self.apply("TCOLEXPAND", before, source.stage)
            elif source.axes[1] == UNIT:
                after = spares.enter_context(self.borrowed((BLOCK, rows)))
            self.apply(
                "TTRANS", after, before, spares.enter_context(self.borrowed((columns, round_up(rows, FRACTAL_ROWS))))
            )
            if after is not target.stage:
                self.apply("TCOLMAX", target.stage, after)

    def convert(self, target: Stage, source: Stage, shape: tuple[int, int]) -> None:
        """To or from f32. Bytes go by way of half."""
        dtypes = target.tile.dtype, source.tile.dtype
        rounding = "RINT" if dtypes[0].numpy.kind not in "iu" else "TRUNC"
        if dtypes[0] is dtypes[1]:
            self.apply("TMOV", target, source)
        elif min(dtype.itemsize for dtype in dtypes) > 1:
            self.apply("TCVT", target, source, rounding)
        else:
            with self.borrowed(shape, DType.f16) as halves:
                self.apply("TCVT", halves, source, "RINT")
                self.apply("TCVT", target, halves, rounding)
