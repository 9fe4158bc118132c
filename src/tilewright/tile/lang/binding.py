"""From a kernel's function and a call's arguments to its Python run, or to its checked program."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from msgspec.structs import replace

from tilewright.dtypes import DType
from tilewright.errors import InputError
from tilewright.ops.tensor import Tensor
from tilewright.tile.lang.python_run import PythonRun
from tilewright.tile.lang.session import located
from tilewright.tile.lang.tracing import Tracer
from tilewright.tile.lang.values import TensorRef, new
from tilewright.tile.meaning import ELEMENTWISE, Array
from tilewright.tile.passes.simplify import simplified
from tilewright.tile.passes.work import flops
from tilewright.tile.program import LOOPS, SCALAR, STRUCTURAL, TileProgram


@dataclass(frozen=True)
class Binding:
    """A function, with what each of its parameters is: an array, a run-time scalar or a constant."""

    function: Callable[..., Any]
    arrays: tuple[str, ...]
    scalars: tuple[tuple[str, DType], ...]
    constants: tuple[tuple[str, Any], ...]

    def _call(self, tensors: Sequence[Tensor]) -> object:
        arguments = dict(self.constants)
        for slot, (name, tensor) in enumerate(zip(self.arrays, tensors, strict=True)):
            arguments[name] = TensorRef(name, slot, tensor.shape, tensor.dtype)
        for position, (name, dtype) in enumerate(self.scalars):
            arguments[name] = new("scalar", (), dtype, SCALAR, 0, number=position)
        return self.function(**arguments)

    def run_in_python(
        self, tensors: Sequence[Tensor], arrays: Sequence[Array], scalars: Sequence[float], tile_size: int
    ) -> dict[int, Array]:
        """Returns which elements of each output were written."""
        session = PythonRun(arrays, scalars, tile_size)
        session.run(partial(self._call, tensors))
        return {slot: counts > 0 for slot, counts in session.writes.items()}

    def trace(self, tensors: Sequence[Tensor]) -> TileProgram:
        tracer = Tracer(self.function.__code__.co_filename)
        tracer.run(partial(self._call, tensors))
        name, nodes = self.function.__name__, tracer.finished()
        program = simplified(TileProgram(name, tracer.file, nodes, tuple(tensors), self.arrays, len(self.scalars)))
        check(program)
        return replace(program, flops=flops(program))


def check(program: TileProgram) -> None:
    """Refuses what would mean one thing in Python, and another where iterations and loads run out of order."""

    def refuse(position: int, message: str) -> InputError:
        return InputError(located(program.file, program[position].line, message))

    if not program.output_slots:
        raise InputError(f"kernel {program.name} stores nothing; write its results, as in out[rows] = tile")
    for position, node in enumerate(program.nodes):
        name = program.names[node.number] if node.op in ("load", "store") else ""
        if node.op == "load" and node.number in program.output_slots:
            raise refuse(position, f"{name} is both read and written; pass the array twice, as an input and an output")
        scalars = [arg for arg in (node.args if node.op in LOOPS else node.indices) if program[arg].axes == SCALAR]
        if not program.uniform.issuperset(scalars):
            raise refuse(position, "a bound or an offset cannot come from reducing a tile; load it from a tensor")
        if node.op == "store":
            sources = program.sources((*node.indices, *(axis for axis in node.axes if axis >= 0)))
            for loop in (*program.find("parallel"), *program.enclosing(position)):
                if loop not in sources:
                    raise refuse(
                        position,
                        f"the index of {name} must depend on the loop at line {program[loop].line}, whose iterations "
                        "would otherwise race to write the same elements",
                    )


def check_saved(program: TileProgram) -> None:
    """Of one that was not traced here. What is plainly not a program raises LookupError."""
    for position, node in enumerate(program.nodes):
        is_known = node.op in STRUCTURAL or node.op in ELEMENTWISE
        is_named = node.op not in LOOPS or node.text.isidentifier()
        if not (is_known and is_named and all(0 <= source < position for source in node.reads)):
            raise LookupError(f"node {position} of {program.name!r} is malformed")
    check(program)
