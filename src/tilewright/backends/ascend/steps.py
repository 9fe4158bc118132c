"""How an instruction is defined, and those that use no pipe: addresses, extents and flags.

Each instruction is one function. It checks what is known while a program is written, and returns a call whose
effect checks the rest, moves the data and gives the cost.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from tilewright.backends.ascend.core import AiCore, Held
from tilewright.backends.ascend.operands import Argument, Declaration, GlobalTensor, LocatedPart, Part, Slot, Stage
from tilewright.backends.ascend.rules import BUFFERS, CPP_TYPES, EVENTS, PIPES, SMALL_PRODUCT, is_small_product, one_of
from tilewright.backends.ascend.tiles import DYNAMIC, BufferTile, ConvTile, check_count, resized
from tilewright.errors import Error, InputError, SimulationError
from tilewright.hardware.ascend import Ascend
from tilewright.ops.tensor import round_up
from tilewright.tile.cpp import expression
from tilewright.tile.memory import Region, misplacement
from tilewright.tile.tree import Block, walk
from tilewright.tile.values import Call, Instruction, Int, IntValue, IntVariable

_LVALUE = """
    // TLOAD and TSTORE take their tensor by reference.
    template <typename T>
    AICORE inline T& lvalue(T&& temporary) { return static_cast<T&>(temporary); }
"""


def expect(condition: object, fault: str) -> None:
    if not condition:
        raise InputError(fault)


@dataclass(frozen=True, eq=False)
class PipeStep(Call):
    """An instruction on a pipe, with the tiles that it touches."""

    pipe: str
    written: tuple[Stage, ...]
    read: tuple[Stage, ...]
    cycles: float = 0  # if its tiles are full, for prices
    overtakes: bool = False  # whether it may start before an earlier step of its pipe, which it needs, has ended


@dataclass(frozen=True, eq=False)
class Assignment(Call):
    stage: Stage
    address: Int


@dataclass(frozen=True, eq=False)
class GlobalView(Call):
    """A GlobalTensor of the C++ type `alias`, which stands for `cpp`."""

    alias: str
    cpp: str


def steps_in(block: Block) -> Iterator[PipeStep]:
    return (statement for statement in walk(block) if isinstance(statement, PipeStep))


def touched(block: Block) -> set[Declaration]:
    return {stage.declaration for step in steps_in(block) for stage in (*step.written, *step.read)}


def step(
    name: str,
    pipe: str,
    effect: Callable[..., float],
    *operands: Any,
    spelling: str = "",
    writes: Sequence[int] = (0,),
    updates: bool = False,
    definition: str = "",
    cycles: float = 0,
    overtakes: Callable[[Held], bool] | None = None,
) -> PipeStep:
    """The tiles at the positions `writes` are written, and the others read; with `updates`, those are read too.

    `effect` takes the core and the operands' states, and returns the cycles taken. `overtakes` says, of the first
    tile, whether this step needs a barrier after the steps of its own pipe that it depends on.
    """
    tiles = [index for index, operand in enumerate(operands) if isinstance(operand, Stage)]
    written = [index for index in tiles if index in writes]
    read = [index for index in tiles if index not in writes or updates]

    def run(core: AiCore, *values: Any) -> None:
        states, unit = list(values), core.pipes[pipe]
        for index in tiles:
            states[index] = core.held(values[index])
        try:
            reading, writing = [states[index] for index in read], [states[index] for index in written]
            if overtakes and overtakes(states[0]):
                core.check_settled(unit, reading, writing)
            core.access(unit, reading, writing)
            cycles = effect(core, *states)
        except Error as fault:
            raise SimulationError(f"{name}({', '.join(values[index].name for index in tiles)}): {fault}") from None
        unit.busy += cycles
        unit.spend(cycles, name)

    plain = f"{name}({', '.join(['{}'] * len(operands))})"
    arguments = tuple(operand.value if isinstance(operand, Stage) else operand for operand in operands)
    targets, sources = (tuple(operands[index] for index in indices) for indices in (written, read))
    instruction = Instruction(spelling or plain, run, definition)
    return PipeStep(instruction, arguments, pipe, targets, sources, cycles, overtakes is not None)


def view(part: Part, name_type: Callable[[Argument, str], str]) -> GlobalView:
    """`name_type` gives the alias of a C++ type. PTO's tensors have five axes, and NDC1HWC0 leaves out C0."""
    argument, tensor, rank = part.argument, part.argument.tensor, len(part.shape)

    def effect(core: AiCore, *values: int) -> LocatedPart:
        start, shape, whole, strides = (values[first : first + rank] for first in range(0, 4 * rank, rank))
        index = tuple(slice(first, first + extent) for first, extent in zip(start, shape, strict=True))
        if not all(0 <= cut.start < cut.stop <= end for cut, end in zip(index, whole, strict=True)):
            raise SimulationError(f"overrun: a part of {shape} at {start} leaves {argument.key}, of {whole}")
        return LocatedPart(core.arrays[argument][index] if core.with_data else None, shape, strides)

    # A leading axis that is absent, or of which one index is taken, is never stepped along. Its stride is the span.
    steps, span = list(argument.strides), _span(argument.tensor)
    for axis in range(rank):
        if not (isinstance(part.shape[axis], int) and part.shape[axis] == 1):
            break
        steps[axis] = span if isinstance(steps[axis], IntValue) and axis < rank - 2 else steps[axis]
    shape_values, stride_values = [*[1] * (5 - rank), *part.shape][:5], [*[span] * (5 - rank), *steps][:5]
    extents, strides = (
        [DYNAMIC if isinstance(each, IntValue) else each for each in values] for values in (shape_values, stride_values)
    )
    shape_type, stride_type = (", ".join(map(str, numbers)) for numbers in (extents, strides))
    cpp = (
        f"GlobalTensor<{CPP_TYPES[tensor.dtype]}, Shape<{shape_type}>, Stride<{stride_type}>, Layout::{tensor.layout}>"
    )
    alias = name_type(argument, cpp)
    offset: Int = 0
    for first, stride in zip(part.start, argument.strides, strict=True):
        offset += first * stride
    pointer = f"{argument.name} + {expression(offset)}".removesuffix(" + 0")
    dynamic = [
        ", ".join(expression(each) for each in values if isinstance(each, IntValue))
        for values in (shape_values, stride_values)
    ]
    given = dynamic if dynamic[1] else filter(None, dynamic)
    text = f"lvalue({alias}({', '.join([pointer, *(f'{{{each}}}' for each in given)])}))"
    arguments = (*part.start, *part.shape, *argument.extents, *argument.strides)
    return GlobalView(Instruction(lambda *_: text, effect, _LVALUE), arguments, alias, cpp)


def _span(tensor: GlobalTensor) -> int:
    return max(abs(extent * stride) for extent, stride in zip(tensor.shape, tensor.strides, strict=True))


def _check_address(machine: Ascend, name: str, tile: BufferTile, address: int) -> None:
    buffer = BUFFERS[tile.location]
    if address < 0 or address % buffer.alignment:
        raise InputError(
            f"misaligned address: {name} is at {address:#x}, but a tile in {buffer.name} starts at a multiple of "
            f"{buffer.alignment} bytes, such as {round_up(max(address, 0), buffer.alignment):#x}"
        )
    if reason := misplacement([Region(name, address, tile.nbytes)], buffer.name, buffer.capacity(machine)):
        raise InputError(f"tile past its buffer's end: {reason}")


def tassign(machine: Ascend, stage: Stage, address: Int) -> Assignment:
    if isinstance(address, int):
        _check_address(machine, expression(stage.value), stage.tile, address)

    def effect(core: AiCore, slot: Slot, address: int) -> None:
        _check_address(machine, slot.name, slot.tile, address)
        core.held(slot).assign(address)

    spelling = f"TASSIGN({{0}}, {address:#x})" if isinstance(address, int) else "TASSIGN({0}, {1})"
    return Assignment(Instruction(spelling, effect), (stage.value, address), stage, address)


def bind(stage: Stage, values: Sequence[Int]) -> Call:
    tile = stage.tile
    if isinstance(tile, ConvTile):
        check_count(tile.shape, values)
        expect(values, f"{stage.declaration.name} has no DYNAMIC dimension to bind")
        widened = ("{}" if isinstance(value, IntVariable) else "int64_t({})" for value in values)
        spelling = f"{{}}.SetDynamicShape({', '.join(widened)})"
    else:
        expect(len(values) == 2, f"a MatrixTile is bound to its rows and columns in use, not to {len(values)} values")
        spelling = "{}.SetValidShape({}, {})"
    if len(known := [value for value in values if isinstance(value, int)]) == len(values):
        resized(tile, known)

    def effect(core: AiCore, slot: Slot, *values: int) -> None:
        try:
            core.held(slot).dims = resized(tile, values)
        except InputError as fault:
            raise SimulationError(f"{slot.name}: {fault}") from None

    return Instruction(spelling, effect)(stage.value, *values)


def _flag(name: str, effect: Callable[..., None], source: str, target: str, event: Int) -> Call:
    for pipe in (source, target):
        one_of("pipe", pipe, PIPES, name)
    expect(source != target, f"a flag joins two pipes, not {source} to itself; its instructions already run in order")
    if isinstance(event, int):
        one_of("event", event, range(EVENTS), name)
    spelled = "EVENT_ID{2}" if isinstance(event, int) else "event_t({2})"
    return Instruction(f"{name}(PIPE_{{0}}, PIPE_{{1}}, {spelled})", effect)(source, target, event)


def set_flag(source: str, target: str, event: Int) -> Call:
    return _flag("set_flag", AiCore.set_flag, source, target, event)


def wait_flag(source: str, target: str, event: Int) -> Call:
    return _flag("wait_flag", AiCore.wait_flag, source, target, event)


pipe_barrier = Instruction("pipe_barrier(PIPE_ALL)", AiCore.barrier)


@dataclass(frozen=True, eq=False)
class Drain(Call):
    pipe: str


def drain(pipe: str) -> Drain:
    """The pipe's later instructions wait for its earlier ones."""
    one_of("pipe", pipe, PIPES, "pipe_barrier")
    return Drain(Instruction("pipe_barrier(PIPE_{})", AiCore.drain), (pipe,), pipe)


def drain_if_small(acc: Stage) -> list[Call]:
    """What goes before a product that adds to `acc`, whose size in use may be known only then."""
    if not acc.declaration.is_resized or is_small_product(*acc.tile.dims):
        return [drain("M")] if is_small_product(*acc.tile.dims) else []

    def effect(core: AiCore, slot: Slot) -> None:
        if is_small_product(*core.held(slot).dims):
            core.drain("M")

    fractals = "({0}.GetValidRow() / 16) * ({0}.GetValidCol() / 16)"
    return [Instruction(f"if ({fractals} < {SMALL_PRODUCT}) pipe_barrier(PIPE_M)", effect)(acc.value)]
