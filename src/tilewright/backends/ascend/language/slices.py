"""Loads and stores of a tile program: boxes, rows and single elements of tensors that are passed as flat memory.

Each is a small C++ helper over PTO's instructions, since a box may be part full or empty, and PTO's may not.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tilewright.backends.ascend.core import AiCore, Held
from tilewright.backends.ascend.operands import Argument, Slot, Stage
from tilewright.backends.ascend.rules import CPP_TYPES
from tilewright.backends.ascend.steps import PipeStep, expect, step
from tilewright.errors import SimulationError
from tilewright.hardware.ascend import Ascend
from tilewright.tile.passes.expand import EXACT_INTEGERS
from tilewright.tile.values import Call, Instruction, Int

_BOXES = """
    // The first ROWS of a tile from some row on, of which a box is in use. A row's last block is padded with zeros.
    template <int ROWS, typename T>
    using Box = Tile<T::Loc, typename T::DType, ROWS, T::Cols, T::BFractal, -1, -1, T::SFractal, 512,
                     T::Loc == TileType::Vec ? PadValue::Zero : PadValue::Null>;

    template <typename E, bool BY_ROWS>
    AICORE inline auto matrix(__gm__ E* first, int64_t rows, int64_t columns, int64_t pitch) {
        using Strides = std::conditional_t<BY_ROWS, Stride<1, 1, 1, -1, 1>, Stride<1, 1, 1, 1, -1>>;
        using Extents = Shape<1, 1, 1, -1, -1>;
        constexpr Layout order = BY_ROWS ? Layout::ND : Layout::DN;
        return GlobalTensor<E, Extents, Strides, order>(first, Extents(rows, columns), Strides(pitch));
    }

    template <int ROWS, typename T, typename E>
    AICORE inline void load_box(T& tile, int row, __gm__ E* first, int64_t rows, int64_t columns, int64_t pitch) {
        if (rows <= 0 || columns <= 0) return;
        Box<ROWS, T> box(rows, columns);
        TSUBVIEW(box, tile, row, 0);
        auto source = matrix<E, T::SFractal != SLayout::ColMajor>(first, rows, columns, pitch);
        TLOAD(box, source);
    }

    template <int ROWS, typename T, typename E>
    AICORE inline void store_box(T& tile, int row, __gm__ E* first, int64_t rows, int64_t columns, int64_t pitch) {
        if (rows <= 0 || columns <= 0) return;
        Box<ROWS, T> box(rows, columns);
        TSUBVIEW(box, tile, row, 0);
        auto target = matrix<E, true>(first, rows, columns, pitch);
        TSTORE(target, box);
    }

    // Zeros, before loads that leave a part of the tile. It counts as a step of MTE2.
    template <typename T>
    AICORE inline void clear(T& tile) {
        if constexpr (T::Loc == TileType::Vec) {
            set_flag(PIPE_MTE2, PIPE_V, EVENT_ID7);
            wait_flag(PIPE_MTE2, PIPE_V, EVENT_ID7);
            TEXPANDS(tile, typename T::DType(0));
            set_flag(PIPE_V, PIPE_MTE2, EVENT_ID7);
            wait_flag(PIPE_V, PIPE_MTE2, EVENT_ID7);
        } else {
            TEXPANDS(tile, typename T::DType(0));
            pipe_barrier(PIPE_MTE2);
        }
    }
"""


def _check_inside(argument: Argument, first: int, last: int) -> None:
    if not 0 <= first <= last < argument.tensor.shape[0]:
        raise SimulationError(
            f"overrun: elements {first:,} to {last:,} leave {argument.key}, of {argument.tensor.shape}"
        )


def _box(
    core: AiCore, argument: Argument, offset: int, shape: tuple[int, int], steps: tuple[int, int]
) -> NDArray[Any] | None:
    _check_inside(argument, offset, offset + (shape[0] - 1) * steps[0] + (shape[1] - 1) * steps[1])
    if not core.with_data:
        return None
    flat = core.arrays[argument]
    strides = [step * flat.itemsize for step in steps]
    return np.ndarray(
        [int(extent) for extent in shape], flat.dtype, flat.view(np.uint8), offset * flat.itemsize, strides
    )


def move_box(
    machine: Ascend,
    stage: Stage,
    argument: Argument,
    offset: Int,
    rows: Int,
    columns: Int,
    pitch: int,
    row: "Int | None",
) -> PipeStep:
    """A load or, of an output, a store. With a `row` it is that one of the tile. ZN takes a matrix by columns."""
    tile, routes = stage.tile, machine.routes
    route = routes.from_ub if argument.is_output else routes.to_l1 if tile.location == "Mat" else routes.to_ub
    steps, height = (1, pitch) if tile.layout == "ZN" else (pitch, 1), tile.dims[0] if row is None else 1

    def effect(core: AiCore, held: Held, row: int, offset: int, rows: int, columns: int) -> float:
        if rows <= 0 or columns <= 0:
            return 0
        expect(rows <= height and columns <= tile.dims[1], f"shape over capacity: a box of {(rows, columns)}")
        if (values := _box(core, argument, offset, (rows, columns), steps)) is not None:
            if argument.is_output:
                values[...] = held.read(held.offsets[row : row + rows, :columns])
            else:
                held.update(values, row)
        return route.cycles(rows * columns * tile.dtype.itemsize)

    name, pipe, helper = ("TSTORE", "MTE3", "store_box") if argument.is_output else ("TLOAD", "MTE2", "load_box")
    return step(
        name,
        pipe,
        effect,
        *(stage, 0 if row is None else row, offset, rows, columns),
        spelling=f"{helper}<{height}>({{0}}, {{1}}, {argument.name} + ({{2}}), {{3}}, {{4}}, {pitch})",
        writes=() if argument.is_output else (0,),
        definition=_BOXES,
        cycles=route.cycles(height * tile.dims[1] * tile.dtype.itemsize),
    )


def clear(machine: Ascend, stage: Stage) -> PipeStep:
    cycles = machine.routes.within_ub.cycles(stage.tile.nbytes)

    def effect(core: AiCore, held: Held) -> float:
        if core.with_data:
            held.write(np.zeros(held.dims, held.tile.dtype.numpy))
        return cycles

    return step("TEXPANDS", "MTE2", effect, stage, spelling="clear({0})", definition=_BOXES)


def fetch(argument: Argument, offset: Int, is_inside: Int) -> Call:
    """One element, through the scalar unit. In a run without data it is zero."""

    def effect(core: AiCore, offset: int, is_inside: int) -> Any:
        if is_inside:
            _check_inside(argument, offset, offset)
        return core.arrays[argument][offset].item() if is_inside and core.with_data else 0

    element = CPP_TYPES[argument.tensor.dtype]
    held = "int64_t" if argument.tensor.dtype.numpy.kind in "iu" else element
    return Instruction(f"(({{1}}) ? {held}({argument.name}[{{0}}]) : {held}(0))", effect)(offset, is_inside)


def _scalar_step(machine: Ascend, name: str, effect: Callable[..., None], spelling: str, *operands: Any) -> PipeStep:
    def timed(core: AiCore, *states: Any) -> float:
        if core.with_data:
            effect(*states)
        return machine.vector.scalar_cycles

    return step(name, "S", timed, *operands, spelling=spelling, cycles=machine.vector.scalar_cycles)


def set_element(machine: Ascend, stage: Stage, row: Int, column: Int, value: Int) -> PipeStep:
    dtype = stage.tile.dtype.numpy

    def effect(held: Held, row: int, column: int, value: Any) -> None:
        held.memory.write(
            held.site.region.address + int(held.offsets[row, column]) * dtype.itemsize, np.array(value, dtype)
        )

    spelling = f"{{0}}.SetValue(({{1}}) * {stage.tile.dims[1]} + {{2}}, {{3}})"
    return _scalar_step(machine, "SetValue", effect, spelling, stage, row, column, value)


def pick_element(machine: Ascend, target: Stage, source: Stage, row: Int, column: Int) -> PipeStep:
    """Into the first place of `target`, from which it can be stored alone."""

    def effect(target: Held, source: Held, row: int, column: int) -> None:
        target.update(source.read(source.offsets[row : row + 1, column : column + 1]))

    spelling = f"{{0}}.SetValue(0, {{1}}.GetValue(({{2}}) * {source.tile.dims[1]} + {{3}}))"
    return _scalar_step(machine, "GetValue", effect, spelling, target, source, row, column)


def check_exact(stage: Stage) -> Call:
    """Prints nothing. Only the simulator can tell that an integer has outgrown its f32."""

    def effect(core: AiCore, slot: Slot) -> None:
        if core.with_data and (largest := np.abs(core.held(slot).read()).max()) >= EXACT_INTEGERS:
            raise SimulationError(
                f"an integer tile holds {largest:.0f}, but the vector unit's are exact only below 2^24"
            )

    return Instruction(lambda _: "", effect)(stage.value)
