"""PTO programs, written in Python. One routine is both simulated and printed."""

from __future__ import annotations

import os
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from numbers import Real
from typing import Any, TypeAlias

import numpy as np

from tilewright.backends.ascend import cube, steps, transfers
from tilewright.backends.ascend.assembly import Assembled
from tilewright.backends.ascend.operands import (
    Argument,
    Declaration,
    GlobalTensor,
    Part,
    Slot,
    Stage,
    TileRing,
    integer,
    integers,
)
from tilewright.backends.ascend.rules import BUFFERS, whole
from tilewright.backends.ascend.simulation import Simulation, global_memory, run_cores, timing_of
from tilewright.backends.ascend.source import Names, kernel_source
from tilewright.backends.ascend.steps import expect
from tilewright.backends.ascend.tiles import BufferTile
from tilewright.errors import InputError, unknown
from tilewright.hardware.ascend import Ascend
from tilewright.hardware.catalog import load_machine
from tilewright.tile import values
from tilewright.tile.routine import Writer
from tilewright.tile.tree import calls_in
from tilewright.tile.values import Int, IntValue

AnyTile: TypeAlias = BufferTile | Stage
MOST_CALLS = 20_000_000
_IS_AUTOMATIC = {"manual": False, "auto": True, "automatic": True}


def _is_automatic(option: str, value: str) -> bool:
    if value not in list(_IS_AUTOMATIC):
        raise unknown(option, value, _IS_AUTOMATIC)
    return _IS_AUTOMATIC[value]


def _pair(name: str, value: Int | Sequence[Int]) -> tuple[Int, ...]:
    return integers(name, value if isinstance(value, Sequence) else (value, value), 2)


class Program:
    """A kernel that `cores` cores run. Each method adds a statement, and refuses one that can never be legal.

    With `placement="auto"` addresses come from lifetimes, and with `flags="auto"` the flags are inserted.
    """

    def __init__(
        self,
        machine: str | os.PathLike[str] | Ascend = "ascend-a2",
        placement: str = "auto",
        *,
        flags: str = "manual",
        cores: int = 1,
        name: str = "kernel",
    ) -> None:
        found = load_machine(machine) if isinstance(machine, str | os.PathLike) else machine
        if not isinstance(found, Ascend):
            raise InputError(f"machine={machine!r} is no Ascend; use 'ascend-a2' or 'ascend-a5'")
        self._machine, self._cores = found, whole("cores", cores)
        expect(cores <= found.cores, f"cores={cores} is more than the {found.cores} of {found.name}")
        self._places, self._flags = _is_automatic("placement", placement), _is_automatic("flags", flags)
        self._names = Names()
        self._writer = Writer(self._names.claim(name))
        self._arguments: list[Argument] = []
        self._declarations: list[Declaration] = []
        self._lone: dict[BufferTile, Stage] = {}

    def input(self, name: str, tensor: GlobalTensor) -> Part:
        """An argument that the kernel reads. `.part(start, shape)` is a box within it."""
        return self._argument(name, tensor, is_output=False)

    def output(self, name: str, tensor: GlobalTensor) -> Part:
        return self._argument(name, tensor, is_output=True)

    def ring(self, tile: BufferTile, stages: int = 2) -> TileRing:
        """`stages` tiles like `tile`, for double buffering: `ring[turn]` is stage `turn % stages`."""
        expect(isinstance(tile, BufferTile), f"{tile!r} must be a ConvTile or a MatrixTile")
        buffer = BUFFERS[tile.location]
        nbytes, capacity = whole("stages", stages) * tile.nbytes, buffer.capacity(self._machine)
        expect(nbytes <= capacity, f"tile past its buffer's end: {tile} takes {nbytes:,} of {capacity:,} bytes")
        self._declarations.append(Declaration(self._names.claim(tile.name or tile.location.lower()), tile, stages))
        return TileRing(self._declarations[-1])

    @property
    def core(self) -> Int:
        """The number of the core that is running."""
        return self._writer.parameter("core")

    @contextmanager
    def loop(self, name: str, stop: Int, *, start: Int = 0, step: int = 1) -> Iterator[IntValue]:
        """A loop of the kernel. Its variable takes + - * // % as C++ does, and < <= > >= & |."""
        first, last = integer("start", start), integer("stop", stop)
        with self._writer.loop(self._names.claim(name), last, start=first, step=whole("step", step)) as variable:
            yield variable

    def when(self, condition: Int) -> AbstractContextManager[None]:
        expect(not isinstance(condition, bool), "`when` got a Python bool; compare with equal(a, b), as == is Python's")
        return self._writer.when(integer("a condition", condition))

    def otherwise(self) -> AbstractContextManager[None]:
        return self._writer.otherwise()

    def let(self, name: str, value: Int) -> Int:
        """Names a value in the C++."""
        return self._writer.let(self._names.claim(name), integer(name, value))

    def comment(self, text: str) -> None:
        self._writer.comment(str(text))

    equal = staticmethod(values.equal)
    minimum = staticmethod(values.minimum)
    maximum = staticmethod(values.maximum)

    def tassign(self, tile: AnyTile, address: Int) -> None:
        """Puts a tile at a byte address of its buffer. Under automatic placement it does nothing."""
        stage = self._stage(tile)
        if not self._places:
            self._writer.do(steps.tassign(self._machine, stage, integer("address", address)))

    def bind(self, tile: AnyTile, *values: Int) -> None:
        """Sets the dynamic dimensions of a ConvTile, or the rows and columns in use of a MatrixTile."""
        stage = self._stage(tile)
        self._writer.do(steps.bind(stage, integers("values", values)))
        stage.declaration.is_resized = True

    def tload(self, tile: AnyTile, source: Part) -> None:
        view = self._view(source, is_output=False)
        self._writer.do(transfers.tload(self._machine, self._stage(tile), source.argument.tensor, view))

    def tstore(self, target: Part, tile: AnyTile, *, relu: bool = False) -> None:
        view = self._view(target, is_output=True)
        self._writer.do(transfers.tstore(self._machine, target.argument.tensor, view, self._stage(tile), bool(relu)))

    def ttrans(self, target: AnyTile, source: AnyTile, scratch: AnyTile) -> None:
        """Converts a "Vec" ConvTile between NCHW and NC1HWC0, or from NC1HWC0 to FRACTAL_Z."""
        self._writer.do(transfers.ttrans(self._machine, *map(self._stage, (target, source, scratch))))

    def set_window(
        self,
        tile: AnyTile,
        filter: Int | Sequence[Int],
        *,
        stride: Int | Sequence[Int] = 1,
        dilation: Int | Sequence[Int] = 1,
        padding: Int | Sequence[Int] = 0,
        pad_value: float = 0,
    ) -> None:
        """Sets the img2col fields of a tile. `padding` is one value, a pair, or (top, bottom, left, right)."""
        stage = self._stage(tile)
        if not (isinstance(padding, Sequence) and len(padding) == 4):
            padding = [side for side in _pair("padding", padding) for _ in range(2)]
        with np.errstate(all="ignore"):
            held = float(np.array(pad_value if isinstance(pad_value, Real) else 0.0).astype(stage.tile.dtype.numpy))
        expect(
            held == pad_value and np.isfinite(held),
            f"img2col field out of range: pad_value={pad_value!r} is no finite value of {stage.tile.dtype}",
        )
        fields = [*_pair("filter", filter), *_pair("stride", stride), *_pair("dilation", dilation)]
        self._writer.do(cube.set_window(stage, [*fields, *integers("padding", padding)], held))

    def timg2col(self, left: AnyTile, images: AnyTile, m: Int = 0, k: Int = 0) -> None:
        """Fills `left` from output pixel `m` and column `k` of the unfolded image."""
        corner = integer("m", m), integer("k", k)
        self._writer.do(cube.timg2col(self._machine, self._stage(left), self._stage(images), *corner))

    def textract(self, target: AnyTile, source: AnyTile, row: Int = 0, column: Int = 0) -> None:
        corner = integer("row", row), integer("column", column)
        self._writer.do(cube.textract(self._machine, self._stage(target), self._stage(source), *corner))

    def tmov(self, target: AnyTile, source: AnyTile) -> None:
        self._writer.do(cube.textract(self._machine, self._stage(target), self._stage(source)))

    def tmatmul(self, acc: AnyTile, left: AnyTile, right: AnyTile) -> None:
        self._writer.do(cube.tmatmul(self._machine, *map(self._stage, (acc, left, right))))

    def tmatmul_acc(self, acc: AnyTile, left: AnyTile, right: AnyTile) -> None:
        self._writer.do(cube.tmatmul(self._machine, *map(self._stage, (acc, left, right)), accumulates=True))

    def tmatmul_bias(self, acc: AnyTile, left: AnyTile, right: AnyTile, bias: AnyTile) -> None:
        self._writer.do(cube.tmatmul(self._machine, *map(self._stage, (acc, left, right, bias))))

    def set_flag(self, source: str, target: str, event: Int = 0) -> None:
        """Pipe `source` raises a flag for pipe `target` once its work so far is done."""
        self._check_flags_are_manual()
        self._writer.do(steps.set_flag(source, target, integer("event", event)))

    def wait_flag(self, source: str, target: str, event: Int = 0) -> None:
        self._check_flags_are_manual()
        self._writer.do(steps.wait_flag(source, target, integer("event", event)))

    def pipe_barrier(self) -> None:
        """Every pipe waits for all the others."""
        self._writer.do(steps.pipe_barrier())

    def simulate(self, /, **inputs: Any) -> Simulation:
        """Runs on an array for each input. A broken rule raises SimulationError."""
        kernel = assemble(self)
        calls = kernel.cores * calls_in(kernel.routine.body)
        expect(calls <= MOST_CALLS, f"the program runs some {calls:,} statements; the simulator takes {MOST_CALLS:,}")
        cores = run_cores(kernel, global_memory(kernel.arguments, inputs), None)
        return Simulation(cores, timing_of(self._machine, cores, None), self._slot)

    def source(self) -> str:
        """The kernel as C++ for PTO-ISA."""
        return kernel_source(assemble(self))

    def _argument(self, name: str, tensor: GlobalTensor, is_output: bool) -> Part:
        expect(isinstance(tensor, GlobalTensor), f"{name} is {tensor!r}, and must be a GlobalTensor")
        expect(all(each.key != name for each in self._arguments), f"there is already an argument named {name!r}")
        self._arguments.append(Argument(name, self._names.claim(name), tensor, is_output))
        return Part(self._arguments[-1], (0,) * len(tensor.shape), tensor.shape)

    def _view(self, part: Part, is_output: bool) -> steps.GlobalView:
        expect(
            isinstance(part, Part) and part.argument in self._arguments and part.argument.is_output == is_output,
            "tload reads what this program's `input` returned, and tstore writes what its `output` returned",
        )
        return steps.view(part, self._names.of_view)

    def _stage(self, tile: AnyTile) -> Stage:
        """A lone tile is declared by its first use."""
        if isinstance(tile, Stage):
            expect(tile.declaration in self._declarations, f"{tile.declaration.name} belongs to another program")
            return tile
        expect(
            isinstance(tile, BufferTile), f"a {type(tile).__name__} is no tile; pass one, or a stage such as ring[0]"
        )
        if tile not in self._lone:
            self._lone[tile] = self.ring(tile, 1)[0]
        return self._lone[tile]

    def _slot(self, tile: Any) -> Slot:
        stage = self._lone.get(tile) if isinstance(tile, BufferTile) else tile
        if not (isinstance(stage, Stage) and isinstance(stage.index, int)):
            raise InputError("read takes a tile that the program uses, or a stage such as ring[0]")
        return stage.declaration[stage.index]

    def _check_flags_are_manual(self) -> None:
        expect(not self._flags, "this program has flags='auto', which owns every event; leave yours out")


def assemble(program: Program) -> Assembled:
    """What has been written so far. It is no method, as a Program's methods are promised to users."""
    routine, arguments, declarations = program._writer.routine(), program._arguments, program._declarations
    written = Assembled(program._machine, program._cores, routine, tuple(arguments), tuple(declarations))
    return written.completed(program._places, program._flags)
