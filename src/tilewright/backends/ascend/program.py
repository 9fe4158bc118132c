"""PTO programs, written in Python. One routine is both simulated and printed."""

from __future__ import annotations

import os
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import replace
from numbers import Integral, Real
from typing import Any, TypeAlias

import numpy as np

from tilewright.backends.ascend import cube, fifos, steps, transfers
from tilewright.backends.ascend.assembly import Assembled
from tilewright.backends.ascend.operands import (
    Argument,
    Declaration,
    GlobalTensor,
    Part,
    Scalar,
    Slot,
    Stage,
    TileRing,
    integer,
    integers,
)
from tilewright.backends.ascend.rules import BUFFERS, VECTOR_CORES, one_of, whole
from tilewright.backends.ascend.simulation import Simulation, global_memory, run_cores, timing_of
from tilewright.backends.ascend.source import Names, kernel_source
from tilewright.backends.ascend.steps import expect
from tilewright.backends.ascend.tiles import DYNAMIC, BufferTile
from tilewright.backends.ascend.vector import vector_step
from tilewright.errors import InputError, unknown
from tilewright.hardware.ascend import Ascend
from tilewright.hardware.catalog import load_machine
from tilewright.tile import values
from tilewright.tile.routine import Writer
from tilewright.tile.tree import calls_in
from tilewright.tile.values import Call, Instruction, Int, IntValue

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
    With `unit="vector"` its cores are vector cores, of which there are twice as many.
    """

    def __init__(
        self,
        machine: str | os.PathLike[str] | Ascend = "ascend-a2",
        placement: str = "auto",
        *,
        flags: str = "manual",
        cores: int = 1,
        name: str = "kernel",
        unit: str = "cube",
    ) -> None:
        found = load_machine(machine) if isinstance(machine, str | os.PathLike) else machine
        if not isinstance(found, Ascend):
            raise InputError(f"machine={machine!r} is no Ascend; use 'ascend-a2' or 'ascend-a5'")
        self._machine, self._cores = found, whole("cores", cores)
        one_of("unit", unit, ("cube", "vector"), "a Program")
        self._is_vector, most = unit == "vector", found.cores * (VECTOR_CORES if unit == "vector" else 1)
        expect(cores <= most, f"cores={cores} is more than the {most} of {found.name}")
        self._places, self._flags = _is_automatic("placement", placement), _is_automatic("flags", flags)
        self._names = Names()
        self._writer = Writer(self._names.claim(name))
        self._arguments: list[Argument] = []
        self._declarations: list[Declaration] = []
        self._lone: dict[BufferTile, Stage] = {}
        self._scalars: list[Scalar] = []
        self._fifos: list[fifos.Fifo] = []
        self._partner: Program | None = None
        self._cube: Program | None = None  # whose partner this is
        self._is_split = True

    def input(self, name: str, tensor: GlobalTensor, extents: Sequence[Int] = ()) -> Part:
        """An argument that it reads, with a value for each DYNAMIC. `.part(start, shape)` is a box within it."""
        return self._argument(name, tensor, extents, is_output=False)

    def output(self, name: str, tensor: GlobalTensor, extents: Sequence[Int] = ()) -> Part:
        return self._argument(name, tensor, extents, is_output=True)

    def scalar(self, name: str, dtype: str = "int64") -> IntValue:
        """A number that the kernel takes after its pointers. A "float" serves only as an operand of `apply`."""
        one_of("dtype", dtype, ("int64", "float"), "a scalar")
        self._scalars.append(Scalar.named(name, self._claim(name), dtype == "float"))
        return self._scalars[-1]

    def vector_cores(self, *, split: bool = True) -> Program:
        """The program of each cube core's two vector cores. It shares this one's arguments, and is printed with it.

        Each has half of the rows of what passes through a FIFO. Without `split`, the first has them all.
        """
        expect(not (self._is_vector or self._partner), "only a program for cube cores has vector cores, and only once")
        partner = self._partner = Program(self._machine, cores=self._cores, unit="vector")
        partner._places, partner._flags, partner._cube = self._places, self._flags, self
        partner._names, partner._arguments, partner._scalars = self._names, self._arguments, self._scalars
        partner._fifos = self._fifos
        self._is_split = partner._is_split = bool(split)
        for suffix in ("cube", "vector"):
            self._names.claim(f"{self._writer.routine().name}_{suffix}")
        return partner

    @property
    def half(self) -> Int:
        """Which of a cube core's vector cores is running: 0 or 1."""
        expect(self._cube, "only the program that vector_cores() returns has halves")
        return Instruction("int64_t(get_subblockid())", lambda core: core.half)()

    def fifo(self, landing: BufferTile) -> fifos.Fifo:
        """A way for the other side to send tiles, which arrive in this program's `landing`."""
        expect(self._partner or self._cube, "a FIFO joins a cube core and its vector cores; call vector_cores() first")
        expect(len(self._fifos) < fifos.MOST_FIFOS, f"a kernel has flags for at most {fifos.MOST_FIFOS} FIFOs")
        fifos.check_landing(stage := self._stage(landing))
        expect(
            (landing.location == "Vec") == self._is_vector, "a FIFO lands in a cube core's Mat, or a vector core's Vec"
        )
        name = self._names.claim(f"{stage.declaration.name}_fifo")
        self._fifos.append(fifos.Fifo(name, len(self._fifos), self._machine, stage, self._is_split))
        return self._fifos[-1]

    def ring(self, tile: BufferTile, stages: int = 2) -> TileRing:
        """`stages` tiles like `tile`, for double buffering: `ring[turn]` is stage `turn % stages`."""
        expect(isinstance(tile, BufferTile), f"{tile!r} must be a ConvTile or a MatrixTile")
        buffer = BUFFERS[tile.location]
        if self._is_vector or self._partner:
            places = [place for place in BUFFERS if (place == "Vec") == self._is_vector]
            one_of("location", tile.location, places, f"a {'vector' if self._is_vector else 'cube'} core")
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
        self._store(transfers.tstore(self._machine, target.argument.tensor, view, self._stage(tile), bool(relu)))

    def apply(self, instruction: str, target: AnyTile, *operands: Any) -> None:
        """A vector instruction, by PTO's name and with PTO's order of operands, as in `apply("TADD", c, a, b)`."""
        given = (self._stage(each) if isinstance(each, BufferTile | Stage) else each for each in operands)
        self._writer.do(vector_step(self._machine, instruction, self._stage(target), *given))

    def tpush(self, fifo: fifos.Fifo, tile: AnyTile) -> None:
        """Sends an "Acc" tile to the vector cores, or a "Vec" tile to the cube core. It waits for room."""
        self._check_end(fifo, receives=False)
        self._writer.do(fifos.tpush(fifo, self._stage(tile)))

    def tpop(self, fifo: fifos.Fifo) -> None:
        """Waits for the next tile, which is then in the FIFO's landing tile until `tfree`."""
        self._check_end(fifo, receives=True)
        self._writer.do(fifos.tpop(fifo))

    def tfree(self, fifo: fifos.Fifo) -> None:
        self._check_end(fifo, receives=True)
        self._writer.do(fifos.tfree(fifo))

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

    def pipe_barrier(self, pipe: str | None = None) -> None:
        """Every pipe waits for all the others, or one `pipe` for its own earlier instructions."""
        self._writer.do(steps.pipe_barrier() if pipe is None else steps.drain(pipe))

    def simulate(self, /, **inputs: Any) -> Simulation:
        """Runs on an array for each input and a number for each scalar. A broken rule raises SimulationError."""
        kernel = assemble(self)
        calls = kernel.cores * sum(calls_in(side.routine.body) for side in (kernel, kernel.partner) if side)
        expect(calls <= MOST_CALLS, f"the program runs some {calls:,} statements; the simulator takes {MOST_CALLS:,}")
        scalars = {each.key: inputs.get(each.key) for each in kernel.scalars}
        for each in kernel.scalars:
            fits = isinstance(scalars[each.key], Real if each.is_real else Integral)
            expect(fits, f"simulate needs {each.key}= as {'a float' if each.is_real else 'an integer'}")
        cores = run_cores(kernel, global_memory(kernel.arguments, inputs, scalars), None, scalars)
        return Simulation(cores, timing_of(self._machine, cores, None), self._slot)

    def source(self) -> str:
        """The kernel as C++ for PTO-ISA."""
        return kernel_source(assemble(self))

    def _claim(self, key: str) -> str:
        taken = [each.key for each in self._arguments] + [each.key for each in self._scalars]
        expect(key not in taken, f"there is already an argument named {key!r}")
        return self._names.claim(key)

    def _argument(self, name: str, tensor: GlobalTensor, values: Sequence[Int], is_output: bool) -> Part:
        expect(isinstance(tensor, GlobalTensor), f"{name} is {tensor!r}, and must be a GlobalTensor")
        given = iter(integers(f"the DYNAMIC extents of {name}", values, tensor.shape.count(DYNAMIC)))
        extents = tuple(next(given) if extent == DYNAMIC else extent for extent in tensor.shape)
        self._arguments.append(Argument(name, self._claim(name), tensor, is_output, extents))
        return Part(self._arguments[-1], (0,) * len(extents), extents)

    def _check_end(self, fifo: fifos.Fifo, receives: bool) -> None:
        expect(fifo in self._fifos, f"{fifo!r} must be what this kernel's `fifo` returned")
        is_own = fifo.to_vector == self._is_vector
        expect(is_own == receives, f"the program that made {fifo.name} pops and frees it, and the other one pushes")

    def _store(self, store: Call) -> None:
        """On A2 an idle vector core still runs the program, for its flags."""
        is_guarded = self._cube and not self._is_split
        with self._writer.when(values.equal(self.half, 0)) if is_guarded else nullcontext():
            self._writer.do(store)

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
    kernel = program._cube or program
    return replace(_side(kernel), partner=_side(kernel._partner) if kernel._partner else None)


def _side(p: Program) -> Assembled:
    written = Assembled(
        p._machine,
        p._cores,
        p._writer.routine(),
        tuple(p._arguments),
        tuple(p._declarations),
        tuple(p._scalars),
        p._is_vector,
        fifos=tuple(p._fifos),
        is_split=p._is_split,
    )
    return written.completed(p._places, p._flags)
