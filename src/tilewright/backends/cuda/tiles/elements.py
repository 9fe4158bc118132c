"""One element of a tile, as C++. What is inlined in it becomes a line each."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import NamedTuple

from tilewright.backends.cuda import codegen
from tilewright.backends.cuda.tiles.block import TileBlock
from tilewright.backends.cuda.tiles.shared import SharedTiles
from tilewright.backends.cuda.tiles.transfers import aligned_run
from tilewright.dtypes import FLOATS, DType
from tilewright.sizes import gcd
from tilewright.tile.passes.ranges import IntegerRange
from tilewright.tile.program import NOWHERE, SCALAR, UNIT, Axes, TileNode

_COMPARISONS = {"less": "{} < {}", "at_most": "{} <= {}", "equal": "{} == {}"}
_WRAPPING = {"add": "exact::add({}, {})", "sub": "exact::subtract({}, {})", "mul": "exact::multiply({}, {})"}
_SPELLINGS = codegen.SPELLINGS | _COMPARISONS | {"broadcast": "{}", "to_real": "{}"}
_LONGEST_TILE = 1 << 20


class Source:
    """Lines of C++, indented as they are added."""

    def __init__(self) -> None:
        self.lines, self._depth = list[str](), 0

    def __call__(self, *lines: str) -> None:
        self.lines += ["  " * self._depth + line for line in lines]

    @contextmanager
    def block(self, head: str = "", tail: str = "}") -> Iterator[None]:
        self(f"{head} {{".lstrip())
        self._depth += 1
        yield
        self._depth -= 1
        self(tail)

    def insert(self, line: int, text: str) -> None:
        """Before an earlier line, and as deep."""
        self.lines.insert(line, self.lines[line][: -len(self.lines[line].lstrip())] + text)

    def __str__(self) -> str:
        return "\n".join(self.lines)


def unrolled(index: str, count: int, step: int = 1) -> str:
    return f"UNROLL for (int {index} = 0; {index} < {count}; {f'{index} += {step}' if step > 1 else f'++{index}'})"


class Place(NamedTuple):
    """An element's position in its tile. A consumer holds it at [i][j], within a `run` of adjacent ones."""

    positions: tuple[str, str] = ("0", "0")
    run: int = 1
    is_held: bool = False


class Elements:
    def __init__(self, block: TileBlock, shared: SharedTiles, out: Source) -> None:
        self.shared = shared
        self.block, self.plan, self.program, self.ranges, self.out = block, block.plan, block.program, block.ranges, out
        self.shortcuts: Mapping[int, int] = {}
        self.place, self._computed, self._sweep_line = Place(), set[int](), 0

    def c_type(self, position: int) -> str:
        dtype = self.program[position].dtype
        return "f32" if dtype in FLOATS else "bool" if dtype is DType.bool else _integer_type(self.ranges[position])

    def declaration(self, position: int, name: str = "") -> str:
        axes = self.program[position].axes
        shape = "" if axes == SCALAR else "[{}][{}]".format(*self.block.values(axes))
        return f"{self.c_type(position)} {name or f'v{position}'}{shape};"

    def home(self, position: int) -> str:
        rows, columns = self.program[position].axes
        subscripts = f"[{'0' if rows == UNIT else 'i'}][{'0' if columns == UNIT else 'j'}]"
        return f"v{position}{subscripts * ((rows, columns) != SCALAR)}"

    @contextmanager
    def at(self, place: Place) -> Iterator[None]:
        outer, self.place, self._computed = (self.place, self._computed), place, set()
        yield
        self.place, self._computed = outer

    @contextmanager
    def sweep(self, axes: Axes) -> Iterator[None]:
        """Over the elements that a thread holds."""
        (rows, columns), self._sweep_line = self.block.values(axes), len(self.out.lines)
        place = Place(("row(thread, i)", "column(thread, j)"), self.block.sides[1].run_length, is_held=True)
        with self.out.block(f"{unrolled('i', rows)} {unrolled('j', columns)}"), self.at(place):
            yield

    def count(self, axis: int) -> str:
        return str(-axis) if axis < 0 else f"count{axis}"

    def value(self, position: int) -> str:
        if position not in self.plan.inlined:
            return self.home(position)
        if position not in self._computed:
            self.out(f"const {self.c_type(position)} v{position} = {self.evaluate(position)};")
            self._computed.add(position)
        return f"v{position}"

    def typed(self, position: int, c_type: str) -> str:
        return self.value(position) if self.c_type(position) == c_type else f"{c_type}({self.value(position)})"

    def evaluate(self, position: int) -> str:
        node = self.program[position]
        if position in self.shortcuts:
            return self.value(self.shortcuts[position])
        match node.op:
            case "int":
                return str(node.number) if abs(node.number) < 2**31 else f"i64({node.number % 2**64}ull)"
            case "real":
                return codegen.literal(float(node.text), "f32")
            case "size":
                return f"p.size{position}"
            case "parameter":
                return f"__int_as_float(p.parameter{position})"
            case "scalar":
                return f"p.scalars[{node.number}]"
            case "iota":
                return self.place.positions[node.axes[0] == UNIT]
            case "load":
                return (
                    self._prefetched(position)
                    if position in self.plan.prefetched and self.place.is_held
                    else self._load(position)
                )
            case "less" | "at_most" | "equal" if self.place.is_held and (comparison := self._column_comparison(node)):
                return comparison
            case "cast":
                return f"as_stored<{node.dtype}>({self.value(node.args[0])})"
        return self._arithmetic(position, node)

    def _column_comparison(self, node: TileNode) -> str | None:
        """With all that varies between threads on one side, each column is compared with a constant."""
        for own, other in node.args, node.args[::-1]:
            ramp = self.program[own]
            iota, *offsets = ramp.args if ramp.op == "add" else (own,)
            is_ramp = self.program[iota].op == "iota" and self.program[iota].axes[1] != UNIT
            rest = (other, *offsets)
            if is_ramp and all(
                self.program[at].axes[1] == UNIT and self.c_type(at) == "i32" and self.ranges[at].fits(30)
                for at in rest
            ):
                sides = "column(0, j)", f"({' - '.join(map(self.value, rest))} - column(thread, 0))"
                return _COMPARISONS[node.op].format(*(sides if own == node.args[0] else sides[::-1]))
        return None

    def _prefetched(self, position: int) -> str:
        tile, dense_side, ring, offset = self.plan.prefetched[position]
        row, width = "0" if tile.shape[0] == 1 else self.place.positions[1 - dense_side], 1 + dense_side
        dense = "column(thread, j - j % 2)" if dense_side else self.place.positions[0]
        overhangs = (
            extent % self.block.sides[side].period
            for side, extent in zip((1 - dense_side, dense_side), tile.shape, strict=True)
        )
        row, dense = (
            f"{at} % {extent}" if overhang else at
            for at, extent, overhang in zip((row, dense), tile.shape, overhangs, strict=True)
        )
        address = f"ring{ring}.address() + {offset} + {self.shared.struct(tile)}::offset({row}, {dense})"
        return _element(f"load_shared<{width * tile.dtype.itemsize}>({address})", tile.dtype, f"j % {width}")

    def _arithmetic(self, position: int, node: TileNode) -> str:
        condition, operands = (node.args[:1], node.args[1:]) if node.op == "select" else ((), node.args)
        types = {self.c_type(each) for each in operands} | {self.c_type(position)}
        common: str = next(each for each in ("f32", "i64", "i32", "bool") if each in types)
        spelling = _SPELLINGS.get(node.op, "")
        if common == "f32":
            spelling = "math::multiply({}, {})" if node.op == "mul" else spelling
        elif node.op in ("floor_divide", "modulo"):
            if self.ranges[operands[0]].low >= 0 < self.ranges[operands[1]].low:
                common, spelling = common.replace("i", "u"), "{} / {}" if node.op == "floor_divide" else "{} % {}"
            else:
                common, spelling = "i64", node.op + "({}, {})"
        elif node.op == "abs":
            spelling = "{0} < 0 ? exact::subtract(i64(0), {0}) : {0}"
        elif self.ranges[position] == IntegerRange():
            spelling = _WRAPPING.get(node.op, spelling)
        return spelling.format(*map(self.value, condition), *(self.typed(each, common) for each in operands))

    def indices(self, access: TileNode, positions: tuple[str, str]) -> list[tuple[str, str]]:
        """For each axis of the tensor, the index and its type."""
        found = []
        for index, side in zip(access.indices, access.along, strict=True):
            low, high, _ = self.ranges[index]
            c_type = _integer_type(IntegerRange(low, high + _LONGEST_TILE))
            start = self.typed(index, c_type)
            found.append(
                (
                    start if side == NOWHERE else f"{c_type}({c_type.replace('i', 'u')}({start}) + {positions[side]})",
                    c_type,
                )
            )
        return found

    def locate(self, access: TileNode, positions: tuple[str, str]) -> tuple[str, str, list[str]]:
        """An element's address, whether it lies inside its tensor, and its indices."""
        slot, tensor, indices = access.number, self.program.tensors[access.number], self.indices(access, positions)
        terms, conditions = [f"tensor{slot}"], []
        for axis, ((index, c_type), extent) in enumerate(zip(indices, self.program.extents(access), strict=True)):
            is_packed = bool(access.text) and axis == len(indices) - 1
            unsigned = "u32" if c_type == "i32" and extent < 2**31 else "u64"
            conditions.append(f"{unsigned}({index}) < {unsigned}(p.extents{slot}[{axis}]{' * 2' * is_packed})")
            index = f"({index} >> 1)" if is_packed else index
            if stride := tensor.strides[axis]:
                terms.append(index if stride == 1 else f"{index} * p.strides{slot}[{axis}]")
        return " + ".join(terms), " & ".join(conditions) or "true", [index for index, _ in indices]

    def vector_width(self, access: TileNode, run: int) -> int:
        """The elements of a run that are loaded or stored at once. They lie all inside the tensor, or all outside."""
        width = gcd(run, aligned_run(self.program, self.ranges, access, 1))
        return gcd(width, self.program.extents(access)[access.along.index(1)]) if width > 1 else 1

    def _once(self, position: int, width: int, packet: str) -> str:
        """Of the elements in a sweep that share a packet, the first loads it."""
        axes, name = self.program[position].axes, f"packets{position}_{len(self.out.lines)}"
        rows, columns = self.block.values(axes)
        self.out.insert(self._sweep_line, f"Packet {name}[{rows}][{-(-columns // width)}];")
        i, is_first_row = ("0", "i == 0 && ") if axes[0] == UNIT else ("i", "")
        j, is_first_column = ("0", "j == 0") if axes[1] == UNIT else (f"j / {width}", f"j % {width} == 0")
        self.out(f"if ({is_first_row}{is_first_column}) {name}[{i}][{j}] = {packet};")
        return f"{name}[{i}][{j}]"

    def _load(self, position: int) -> str:
        node = self.program[position]
        width, (row, column) = self.vector_width(node, self.place.run), self.place.positions
        dtype, within = self.program.tensors[node.number].dtype, f"j % {width}" if width > 1 else "0"
        address, inside, indices = self.locate(node, (row, f"column(thread, j - {within})" if width > 1 else column))
        packet = f"load_or_zero<{max(width * dtype.itemsize // (2 if node.text else 1), 1)}>({address}, {inside})"
        packet = self._once(position, width, packet) if self.place.is_held else packet
        if node.text:
            return (
                f"{packet}.nibble<{str(node.text == 'int4').lower()}>({within if width > 1 else f'{indices[-1]} & 1'})"
            )
        return _element(packet, dtype, within)


def _element(packet: str, dtype: DType, index: str) -> str:
    if dtype is DType.e4m3:
        return f"e4m3::widened({packet}.element<u8>({index}))"
    return f"{packet}.element<{stored_type(dtype)}>({index})"


def stored_type(dtype: DType) -> str:
    return "u8" if dtype is DType.bool else dtype


def _integer_type(known: IntegerRange) -> str:
    return "i32" if known.fits(32) else "i64"
