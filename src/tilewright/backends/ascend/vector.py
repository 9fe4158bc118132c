"""The vector cores' instructions, as one table: what each takes, what it computes, and its cycles for a repeat.

The cycles are the slopes of PTO-ISA's cost model.
"""

from collections.abc import Callable
from functools import partial
from numbers import Real
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from tilewright.backends.ascend.core import AiCore, Held
from tilewright.backends.ascend.operands import Stage
from tilewright.backends.ascend.rules import CPP_TYPES, GENERATIONS, one_of
from tilewright.backends.ascend.steps import PipeStep, expect, step
from tilewright.backends.ascend.tiles import Dims, MatrixTile
from tilewright.dtypes import FLOATS, DType
from tilewright.errors import InputError, unknown
from tilewright.hardware.ascend import Ascend, VectorUnit
from tilewright.layout.formats import FRACTAL_ROWS, c0_of
from tilewright.ops.tensor import ceil_div, round_up
from tilewright.tile.pipeline.scalars import real
from tilewright.tile.values import IntValue

_REALS = (DType.f16, DType.f32)
_NUMBERS = (*_REALS, DType.i32)
_MOVED = tuple(dtype for dtype in CPP_TYPES if dtype is not DType.i64)
_TREE_SHAPES, _TREE_LEVELS, _TREE_CYCLES = ((64, 128), (32, 256), (16, 512), (8, 1024)), 4, 156
_FETCH_CYCLES = 13  # of a row's value, for TROWEXPAND
_FLAT = {"tile", "scalar", "rounding"}
_COMPARISONS = {
    "EQ": np.equal,
    "NE": np.not_equal,
    "LT": np.less,
    "LE": np.less_equal,
    "GT": np.greater,
    "GE": np.greater_equal,
}
_ROUNDINGS = {"RINT": np.rint, "FLOOR": np.floor, "CEIL": np.ceil, "TRUNC": np.trunc}
CONVERSIONS = {  # those that both generations have
    DType.f32: (DType.f32, DType.f16, DType.bf16, DType.i32, DType.i64),
    DType.f16: (DType.f32, DType.i32, DType.i8, DType.u8),
    DType.bf16: (DType.f32, DType.i32),
    DType.i32: (DType.f32, DType.i64),
    DType.i64: (DType.f32, DType.i32),
    DType.i8: (DType.f16,),
    DType.u8: (DType.f16,),
}


class VectorOp(NamedTuple):
    """`sources` has a word for each operand after the target, which `_fits` explains. `gives` is the target's."""

    sources: str
    meaning: Callable[..., Any]
    cycles: float
    dtypes: tuple[DType, ...] = _NUMBERS
    gives: str = "tile"


def _convert(x: NDArray[Any], mode: str, dtype: DType) -> NDArray[Any]:
    """To an integer it saturates."""
    if x.dtype.kind in "iu":
        return x
    if dtype in FLOATS:
        return _ROUNDINGS[mode](x) if x.dtype == dtype.numpy else x
    limits = np.iinfo(dtype.numpy)
    return np.asarray(np.nan_to_num(_ROUNDINGS[mode](x.astype(np.float64))).clip(limits.min, limits.max))


def _table() -> dict[str, VectorOp]:
    table = {
        "TABS": VectorOp("tile", np.abs, 1, _REALS),
        "TNEG": VectorOp("tile", np.negative, 1),
        "TRELU": VectorOp("tile", lambda x: np.maximum(x, 0), 1),
        "TEXP": VectorOp("tile", np.exp, 2, _REALS),
        "TLOG": VectorOp("tile", np.log, 2, _REALS),
        "TSQRT": VectorOp("tile", np.sqrt, 2, _REALS),
        "TMOV": VectorOp("tile", np.asarray, 1, _MOVED),
        "TCVT": VectorOp("tile rounding", _convert, 2, tuple(CONVERSIONS)),
        "TEXPANDS": VectorOp("scalar", np.asarray, 1, _MOVED),
        "TCI": VectorOp("scalar", np.asarray, 8, (DType.i32,), "row"),
        "TROWEXPAND": VectorOp("column", np.asarray, 1, _MOVED),
        "TCOLEXPAND": VectorOp("row", np.asarray, 1, _MOVED),
        "TROWEXPANDEXPDIF": VectorOp("tile block", lambda x, y: np.exp(x - y), 2, _REALS),
        "TCMP": VectorOp("tile tile comparison", lambda x, y, mode: _COMPARISONS[mode](x, y), 2, _REALS, "mask"),
        "TCMPS": VectorOp("tile scalar comparison", lambda x, y, mode: _COMPARISONS[mode](x, y), 2, _REALS, "mask"),
        "TSEL": VectorOp("mask tile tile scratch", np.where, 2),
        "TSELS": VectorOp("mask tile scratch scalar", np.where, 2),
        "TTRANS": VectorOp("tile scratch", np.transpose, 4, _MOVED, "transpose"),
    }
    binary: dict[str, Any] = {
        "ADD": np.add,
        "SUB": np.subtract,
        "MUL": np.multiply,
        "DIV": np.divide,
        "MAX": np.maximum,
        "MIN": np.minimum,
    }
    for name, function in binary.items():
        cycles, dtypes = (4, _REALS) if name == "DIV" else (2, _NUMBERS)
        table[f"T{name}"] = VectorOp("tile tile", function, cycles, dtypes)
        table[f"T{name}S"] = VectorOp("tile scalar", function, 4 if name == "DIV" else 1, dtypes)
        table[f"TROWEXPAND{name}"] = VectorOp("tile block", function, cycles, dtypes)
        table[f"TCOLEXPAND{name}"] = VectorOp("tile row", function, cycles, dtypes)
    for name, function in ("SUM", np.sum), ("MAX", np.max), ("MIN", np.min):
        table[f"TROW{name}"] = VectorOp("tile scratch", partial(function, axis=1, keepdims=True), 7, gives="column")
        table[f"TCOL{name}"] = VectorOp("tile", partial(function, axis=0, keepdims=True), 2, gives="row")
    return table


VECTOR_OPS = _table()


def _fits(role: str, dims: Dims, swept: Dims, dtype: DType) -> bool:
    """Whether a tile's extents in use suit its role, in an instruction that sweeps the extents `swept`."""
    (rows, columns), (height, width) = dims, swept
    match role:
        case "column":  # only its first column counts
            return rows == height
        case "block":  # 32 bytes for each row, all of one value
            return dims == (height, c0_of(dtype))
        case "row":
            return dims == (1, width)
        case "mask":  # a bit for each element
            return rows == height and columns == ceil_div(width, 8)
        case "transpose":
            return dims == (width, height)
    return role == "scratch" or dims == swept


def _read(held: Held, role: str, swept: Dims) -> NDArray[Any]:
    if role == "mask":
        return np.unpackbits(held.read(), 1, swept[1], "little")
    if role != "block":
        return held.read(held.offsets[:, :1] if role == "column" else None)
    block = held.read()
    expect(
        np.array_equal(block, block[:, :1].repeat(block.shape[1], 1), equal_nan=True),
        "each row of the block must repeat one value; use TROWEXPAND",
    )
    return block[:, :1]


def _scratch_elements(name: str, swept: Dims) -> int:
    if name == "TTRANS":
        return swept[1] * round_up(swept[0], FRACTAL_ROWS)
    return swept[0] * swept[1] if name.startswith("TROW") else FRACTAL_ROWS


def _reduction_cycles(unit: VectorUnit, swept: Dims, dtype: DType, is_packed: bool) -> float:
    """PTO folds a row a repeat at a time, and reduces that. For a few shapes it has a tree of block reductions."""
    rows, repeats = swept[0], ceil_div(swept[1] * dtype.itemsize, unit.repeat_bytes)
    latency = unit.start_cycles + unit.drain_cycles
    if is_packed and dtype is DType.f32 and swept in _TREE_SHAPES:
        return _TREE_LEVELS * latency + _TREE_CYCLES
    return repeats * latency + rows * (VECTOR_OPS["TADD"].cycles * (repeats - 1) + VECTOR_OPS["TROWSUM"].cycles)


def _expansion_cycles(unit: VectorUnit, swept: Dims, dtype: DType, is_packed: bool) -> float:
    """From a packed column to one block a row is one instruction. Otherwise each row goes through the scalar unit."""
    rows, repeats = swept[0], ceil_div(swept[1] * dtype.itemsize, unit.repeat_bytes)
    if is_packed and dtype.itemsize > 1 and swept[1] == c0_of(dtype):
        return unit.start_cycles + rows // 8
    return unit.start_cycles + rows * (_FETCH_CYCLES + repeats)


def vector_step(machine: Ascend, name: str, target: Stage, *operands: Any) -> PipeStep:
    if name not in VECTOR_OPS:
        raise unknown("vector instruction", name, VECTOR_OPS)
    op, everything = VECTOR_OPS[name], [target, *operands]
    roles = [op.gives, *op.sources.split()]
    expect(len(everything) == len(roles), f"{name} takes a target and then: {', '.join(roles[1:])}")
    # The tile that it sweeps gives the extents, and the type that it computes in.
    main = roles.index("tile", op.gives != "tile" or name == "TCVT") if "tile" in roles else 0
    expect(isinstance(everything[main], Stage), f"operand {main + 1} of {name} must be a tile")
    dtype, fields = everything[main].tile.dtype, []
    one_of("dtype", dtype, op.dtypes, name)
    for position, (role, operand) in enumerate(zip(roles, everything, strict=True)):
        fields.append(f"{{{position}}}")
        if role in ("comparison", "rounding"):
            one_of(role, operand, _COMPARISONS if role == "comparison" else _ROUNDINGS, name)
            fields[-1] = f"CmpMode::{operand}" if role == "comparison" else f"RoundMode::CAST_{operand}"
        elif role == "scalar":
            expect(isinstance(operand, Real | IntValue), f"operand {position + 1} of {name} must be a number")
            if isinstance(operand, Real):
                everything[position] = real(float(operand)) if dtype in FLOATS else int(float(operand))
            fields[-1] = f"{CPP_TYPES[dtype]}({fields[-1]})"
        else:
            is_vec = (
                isinstance(operand, Stage) and isinstance(operand.tile, MatrixTile) and operand.tile.location == "Vec"
            )
            expect(is_vec, f"illegal location: operand {position + 1} of {name} must be a MatrixTile in Vec")
            others = ["NZ"] if (name, position) == ("TMOV", 0) else ["DN"] if role == "column" else []
            one_of("layout", operand.tile.layout, ["ND", *others], f"a tile of {name}")
            wanted = (
                CONVERSIONS[dtype] if (name, position) == ("TCVT", 0) else [DType.u8] if role == "mask" else [dtype]
            )
            if (name, role) != ("TSEL", "scratch"):
                one_of("dtype", operand.tile.dtype, wanted, f"{operand.declaration.name} in {name}")
    if name == "TCVT":
        is_narrowed = dtype is DType.f32 and target.tile.dtype in (DType.f16, DType.bf16)
        one_of("rounding", operands[1], ["RINT"] if is_narrowed else _ROUNDINGS, f"TCVT to {target.tile.dtype}")
        if target.tile.dtype in FLOATS and target.tile.dtype.itemsize > dtype.itemsize:
            fields[-1] = "RoundMode::CAST_NONE"
    if name in ("TROWEXPAND", "TCOLEXPAND", "TTRANS") or op.gives in ("column", "row"):
        expect(target not in operands, f"{name} cannot write over its own source")
    if name == "TROWEXPAND" and operands[0].tile.layout == "ND":  # A5 refuses a static width other than 1
        operands[0].declaration.is_resized = True
    itemsize, unit = max(dtype.itemsize, target.tile.dtype.itemsize), machine.vector
    generation = GENERATIONS[machine.generation]
    is_two_steps = name == "TROWEXPANDEXPDIF" and not (generation.fuses_exp_difference and dtype is DType.f32)

    def cycles(swept: Dims, pitch: int) -> float:
        """Whole rows run on from one to the next. Each part row is a repeat of its own."""
        if "column" in roles:
            is_packed = everything[roles.index("column")].tile.layout == "DN"
            return (_reduction_cycles if op.gives == "column" else _expansion_cycles)(unit, swept, dtype, is_packed)
        rows, columns = (1, swept[0] * swept[1]) if swept[1] == pitch and set(roles) <= _FLAT else swept
        once = unit.start_cycles + op.cycles * rows * ceil_div(columns * itemsize, unit.repeat_bytes)
        return 2 * once + unit.drain_cycles if is_two_steps else once

    def effect(core: AiCore, *states: Any) -> float:
        swept, values = states[main].dims, []
        for role, state in zip(roles, states, strict=True):
            if isinstance(state, Held) and not _fits(role, state.dims, swept, dtype):
                raise InputError(f"{state.name} is {state.dims}, which is no {role} for {swept}; bind it to match")
            if role == "scratch":
                needed = _scratch_elements(name, swept)
                expect(state.tile.buffer_size >= needed, f"shape over capacity: the scratch needs {needed:,} elements")
                state.site.is_unread = False
        if core.with_data:
            for role, state in zip(roles[1:], states[1:], strict=True):
                if role == "scalar":
                    values.append(dtype.numpy.type(state))
                elif role != "scratch":
                    values.append(_read(state, role, swept) if isinstance(state, Held) else state)
            result = op.meaning(*values, *([target.tile.dtype] if name == "TCVT" else []))
            _write(states[0], op.gives, result + np.arange(swept[1]) if name == "TCI" else result)
        return cycles(swept, states[main].tile.dims[1])

    template = f"<{target.declaration.name}_t, int32_t, 0>" if name == "TCI" else ""
    full = everything[main].tile.dims
    return step(
        name,
        "V",
        effect,
        *everything,
        spelling=f"{name}{template}({', '.join(fields)})",
        writes=[0, *(position for position, role in enumerate(roles) if role == "scratch")],
        cycles=cycles(full, full[1]),
        overtakes=None if generation.orders_vectors else lambda _: True,
    )


def _write(held: Held, role: str, values: NDArray[Any]) -> None:
    if role == "mask":
        values = np.packbits(values, 1, "little")
    held.write(values if role in ("mask", "column") else np.broadcast_to(values, held.dims))
