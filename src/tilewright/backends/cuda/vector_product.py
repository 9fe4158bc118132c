"""The kernel of a layer that multiplies one row: its shape, and the code round kernels/vector_product.cuh."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import count

from tilewright.backends.cuda import codegen, params, sweep
from tilewright.backends.cuda.choices import LaunchChoices
from tilewright.backends.cuda.launch import Launch, LaunchSchedule, resident_blocks, streaming_price
from tilewright.backends.cuda.params import Address
from tilewright.hardware.machine import Count, Gpu
from tilewright.ops.tensor import ceil_div
from tilewright.ops.vector_product import VectorProduct
from tilewright.planning.backend import Planner
from tilewright.planning.schedule import Price
from tilewright.scalar.expr import Expr, telling_operations

_PIECE = 8  # elements
_THREADS, _LOADS = 256, 8  # of a block, and of each thread. With half the loads, a layer took a fifth longer
_OTHER_REGISTERS = 48  # of a thread, beside its weights


class VectorChoices(LaunchChoices, frozen=True):
    threads: Count
    rows: Count  # of each matrix, for a block


def _candidates(op: VectorProduct, machine: Gpu) -> Iterator[VectorChoices]:
    pieces = op.weights[0].shape[1] // _PIECE
    threads = min(1 << (pieces - 1).bit_length(), _THREADS if pieces <= _LOADS * _THREADS else 2 * _THREADS)
    rows = max(_LOADS // (ceil_div(pieces, threads) * len(op.weights)), 1)
    yield VectorChoices(threads=threads, rows=1 << (rows.bit_length() - 1))


def _finish(epilogue: Expr) -> str:
    def leaf(node: Expr) -> str:
        arrays = {"acc": "sums", "tensor": "sides"}
        return f"{arrays[node.op]}[{node.index}]" if node.op in arrays else codegen.literal(node.value, "f32")

    lines, result = codegen.statements(epilogue, leaf)
    return "\n  ".join(["DEVICE f32 finish(const f32* sums, const f32* sides) {", *lines, f"return {result};"]) + "\n}"


def _hooks(op: VectorProduct) -> str:
    sides = [
        f"static_cast<const {side.dtype}*>(p.sides[{at}]) + column * p.side_strides[{at}]"
        for at, side in enumerate(op.sides)
    ]
    prefetches = [f"if (threadIdx.x == 0) prefetch({side});" for side in sides]
    vector = ["return static_cast<const Piece*>(p.x);"]
    if op.before:
        row = "prologue::Row::of(p.x, 0)"
        plain = (slot for slot, each in enumerate(op.inputs) if each.strides == (1,))
        prefetches += [f"{row}.prefetch_all<{slot}>();" for slot in plain]
        vector = [f"prologue::evaluate({row});", "__syncthreads();", "return reinterpret_cast<const Piece*>(staging);"]
    functions = {
        "void prefetch_inputs(const Params& p, int column)": prefetches,
        "const Piece* vector(const Params& p)": vector,
        "void load_sides(const Params& p, int column, f32* sides)": [
            f"sides[{at}] = convert<f32>(*({side}));" for at, side in enumerate(sides)
        ],
    }
    return "".join("\n  ".join([f"\nDEVICE {head} {{", *lines]) + "\n}\n" for head, lines in functions.items())


@dataclass(frozen=True)
class VectorSchedule(LaunchSchedule[VectorProduct, VectorChoices]):
    def launches(self) -> list[Launch]:
        op, c, slots = self.problem, self.choices, map(Address, count())
        inputs, sides, (out,), weights = (
            [next(slots) for _ in own] for own in (op.inputs, op.sides, [op.out], op.weights)
        )
        (n, k), dtype = op.weights[0].shape, op.weights[0].dtype
        depth, blocks = ceil_div(k // _PIECE, c.threads), ceil_div(n, c.rows)
        resident = resident_blocks(self.machine, c.threads, _OTHER_REGISTERS + 4 * depth * c.rows * len(weights), 0)
        definitions = [
            codegen.aliases(Input=dtype, Output=op.out.dtype),
            codegen.constants(THREADS=c.threads, RESIDENT=resident, ROWS=c.rows, DEPTH=depth),
            codegen.constants(MATRICES=len(weights), SIDES=len(sides)),
            codegen.math_namespace(op.out.dtype),
            _finish(op.epilogue),
        ]
        x = params.pointer(inputs[0])
        if op.before:
            prologue, x = sweep.as_prologue(op.before, self.machine, c.threads, [*inputs, out])
            definitions += prologue
        fields = {
            "x": x,
            "weights": params.array([params.pointer(each) for each in weights]),
            "pitch": params.int64(op.weights[0].strides[0] // _PIECE),
            "sides": params.array([params.pointer(each) for each in sides or [out]]),  # C++ has no empty arrays
            "side_strides": params.array([params.int64(each.strides[0]) for each in op.sides or [op.out]]),
            "out": params.pointer(out),
            "out_stride": params.int64(op.out.strides[0]),
            "n": params.int32(n),
            "pieces": params.int32(k // _PIECE),
        }
        name = "_".join(
            ["vector_product", dtype, *telling_operations(op.prologue)[:1], *telling_operations(op.epilogue)]
        )
        launch = Launch(
            "vector_product",
            "vector_product.cuh",
            definitions,
            fields,
            blocks,
            c.threads,
            dependent=c.dependent_launch,
            body=_hooks(op),
        )
        return [launch.named(name)]

    @property
    def steps(self) -> list[str]:
        return [str(self.problem)]

    @cached_property
    def price(self) -> Price:
        return streaming_price(self.machine, self.problem.least_bytes)


PLANNER = Planner(_candidates, VectorSchedule)
