"""A mapping as Metalium programs, one for each epoch, in which each operator runs on the cores that it was given.

A tensor that stays within its epoch lies in its producer's L1 if a few inputs of it fit, and any other in interleaved
DRAM. Operators hand on whole inputs, and count them in each other's control words.
"""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from functools import partial
from math import prod
from typing import Any

import numpy as np
from msgspec.structs import replace
from numpy.typing import NDArray

from tilewright.backends.tensix import package
from tilewright.backends.tensix.formats import BF16, FP32, TILE, Format
from tilewright.backends.tensix.language import programs
from tilewright.backends.tensix.language.dataflow import Control, Neighbours
from tilewright.backends.tensix.language.homes import Homes
from tilewright.backends.tensix.language.kernel import Seating
from tilewright.backends.tensix.language.search import blocks_of, why_unshared
from tilewright.backends.tensix.language.stores import Arenas, Cores, Store, Stored
from tilewright.dtypes import FLOATS
from tilewright.errors import PlanError
from tilewright.graph.constants import elements_of, value_of
from tilewright.graph.views import Buffer, View
from tilewright.mesh.epoch import PlacedOp
from tilewright.mesh.jobs import Job, Product
from tilewright.mesh.mapping import MeshMapping
from tilewright.ops.tensor import Tensor, ceil_div, round_up
from tilewright.tile.memory import Bytes
from tilewright.tile.passes.rewrite import sized

_MOST_LENT_BYTES, _MOST_LENT_SLOTS = 192 << 10, 4  # of each core's L1
_MOST_BLOCKS = 8
_Way = tuple[dict[str, int], int | None, int]  # tile sizes, the shared axis, and the stages


def _format(buffer: Buffer) -> Format:
    return BF16 if buffer.dtype in FLOATS else FP32


def _width(view: View, least: int) -> int:
    """The view's shortest stride that spans so many elements."""
    return min((abs(stride) for stride in view.strides if abs(stride) >= max(least, 2)), default=view.buffer.size)


def _job(op: PlacedOp) -> Job:
    assert op.operator.job is not None
    return op.operator.job


class MeshProgram:
    def __init__(self, mapping: MeshMapping) -> None:
        self.mapping, self.machine, self.inputs = mapping, mapping.machine, mapping.options.microbatch
        self.arenas, self.stores = Arenas(), dict[Buffer, Store]()
        self.constants: dict[Store, Callable[[], Bytes]] = {}
        self._ways: dict[Hashable, _Way] = {}
        epochs = [[op for op in epoch.ops if op.operator.job] for epoch in mapping.epochs]
        self._readers: dict[Buffer, list[PlacedOp]] = defaultdict(list)
        self._writers: dict[Buffer, list[PlacedOp]] = defaultdict(list)
        for op in (op for ops in epochs for op in ops):
            self._writers[op.operator.out.view.buffer].append(op)
            for buffer in {view.buffer for view in _job(op).views} - {op.operator.out.view.buffer}:
                self._readers[buffer].append(op)
        for view in mapping.flow.inputs.values():
            self._in_dram(view.buffer, _width(view, min(view.shape[-1:], default=1)))
        self.programs = list(map(self._program, epochs))
        self.ports = tuple(
            {name: self._stored(view) for name, view in views.items()}
            for views in (mapping.flow.inputs, mapping.flow.outputs)
        )

    def _cores(self, op: PlacedOp) -> Cores:
        lines = self.machine.worker_columns, self.machine.worker_rows
        xs, ys = ({line.index(core[axis]) for core in op.cores} for axis, line in enumerate(lines))
        return Cores(min(xs), min(ys), len(xs), len(ys))

    # Where tensors lie

    def _in_dram(self, buffer: Buffer, width: int) -> None:
        if buffer not in self.stores:
            slots, width = 1 if buffer.constant else self.inputs, max(width, 1)
            self.stores[buffer] = self.arenas.take(_format(buffer), width, ceil_div(buffer.size, width), slots)

    def _place_result(self, op: PlacedOp, epoch: Sequence[PlacedOp]) -> None:
        out, cores = op.operator.out, self._cores(op)
        buffer, width = out.view.buffer, _job(op).width or _width(out.view, out.shape[2])
        own = Store(_format(buffer), width, ceil_div(buffer.size, width), cores=cores)
        slots = min(self.inputs, _MOST_LENT_SLOTS, _MOST_LENT_BYTES // own.format.tile_bytes * cores.size // own.pages)
        stays = (
            out not in self.mapping.queues
            and self._writers[buffer] == [op]
            and all(each in epoch for each in self._readers[buffer])
        )
        if stays and slots >= min(self.inputs, 2):
            self.stores[buffer] = own._replace(slots=slots)
        self._in_dram(buffer, width)

    def _stored(self, view: View) -> Stored:
        buffer = view.buffer
        if buffer not in self.stores:
            self._in_dram(buffer, _width(view, TILE // 2))
            if buffer.constant:
                flat = Stored(self.stores[buffer], Tensor.dense(buffer.dtype, (buffer.size,)))
                self.constants[flat.store] = lambda: flat.encode(buffer.name, elements_of(buffer))
        return Stored(self.stores[buffer], view.tensor, view.offset)

    def _weights(self, op: PlacedOp, job: Product) -> Stored:
        """Each matrix is padded to whole tiles of K, since a block format moves only in whole pages."""
        node, right = job.node, job.right
        groups, _, n, k = node.problem.extents
        batch = (groups,) if node.windows else right.shape[:2]
        distinct = batch if node.windows else [extent if stride else 1 for extent, stride in right.axes[:2]]
        format = next((read.tensor.format for read in op.operator.reads if read.is_weights), None) or BF16
        dense = Tensor.dense(right.dtype, (*distinct, round_up(k, TILE), n))
        store = self.arenas.take(format, n, prod(dense.shape[:-1]))

        def load() -> Bytes:
            values = value_of(right)
            matrices = (
                values.reshape(k, groups, n).swapaxes(0, 1) if node.windows else values[: distinct[0], : distinct[1]]
            )
            return Stored(store, replace(dense, shape=matrices.shape)).encode(node.name, matrices)

        self.constants[store] = load
        strides = [stride if extent > 1 else 0 for extent, stride in dense.axes[:-2]]
        return Stored(store, Tensor(right.dtype, (*batch, *dense.shape[-2:]), (*strides, n, 1)))

    # Kernels

    def _program(self, ops: Sequence[PlacedOp]) -> programs.Program:
        for op in ops:
            self._place_result(op, ops)
        lent = [(store, store.cores) for op in ops if (store := self.stores[op.operator.out.view.buffer]).cores]
        most = max(
            (ceil_div(store.slots * store.pages, cores.size) * store.format.tile_bytes for store, cores in lent),
            default=0,
        )
        control = Control(self.inputs, most)
        return programs.Program([self._operator(op, ops, control) for op in ops], control)

    def _neighbours(self, op: PlacedOp, epoch: Sequence[PlacedOp]) -> Neighbours:
        def is_lender(each: PlacedOp) -> bool:
            return self.stores[each.operator.out.view.buffer].cores is not None

        producers = [each for each in epoch if op in self._readers[each.operator.out.view.buffer]]
        consumers = [each for each in self._readers[op.operator.out.view.buffer] if each in epoch]
        sides = producers, consumers, filter(is_lender, producers), consumers if is_lender(op) else []
        return Neighbours(*([self._cores(each) for each in side] for side in sides))

    def _operator(self, op: PlacedOp, epoch: Sequence[PlacedOp], control: Control) -> programs.Operator:
        job, cores = _job(op), self._cores(op)
        is_product = isinstance(job, Product)
        stored = [
            self._weights(op, job)
            if isinstance(job, Product) and slot == 1 and view.is_constant
            else self._stored(view)
            for slot, view in enumerate(job.views)
        ]
        program = job.program([each.tensor for each in stored], self.stores[op.operator.out.view.buffer].width)
        stored = [each._replace(tensor=tensor) for each, tensor in zip(stored, program.tensors, strict=True)]
        neighbours = self._neighbours(op, epoch)

        def written(blocks: dict[str, int], shared: int | None, stages: int) -> programs.Operator:
            homes, seating = Homes(sized(program, blocks), stored), Seating(self.machine, cores, shared)
            return programs.Operator(homes, seating, control, neighbours, op.operator.phases, stages)

        def ways() -> Iterator[_Way]:
            for blocks in blocks_of(program, _MOST_BLOCKS):
                yield blocks, None, 2
                fixed = sized(program, blocks)
                axes = range(len(program.find("parallel")) if is_product else 0)
                yield from ((blocks, axis, 2) for axis in axes if not why_unshared(fixed, axis, cores.across))
            yield blocks, None, 1

        if (key := (program, cores[2:], control, *(each.store[:2] for each in stored))) not in self._ways:
            prices, reason = [], None
            for way in ways():
                try:
                    prices.append((written(*way).price.seconds, way))
                except PlanError as refusal:
                    reason = refusal
            if not prices:
                raise PlanError(f"{op.name}: {reason}")
            self._ways[key] = min(prices, key=lambda priced: priced[0])[1]
        return written(*self._ways[key])

    # Running and printing

    @property
    def predicted_seconds(self) -> float:
        """Of these kernels, for a microbatch: each epoch fills, and then goes at the pace of its slowest operator."""
        return sum(map(partial(programs.pipelined_seconds, inputs=self.inputs), self.programs))

    @property
    def steps(self) -> float:
        """The instructions that one input takes."""
        return sum(operator.steps for program in self.programs for operator in program.operators)

    def run(self, inputs: Sequence[Mapping[str, NDArray[Any]]]) -> tuple[list[dict[str, NDArray[Any]]], float]:
        """Up to a microbatch of inputs. Gives their outputs, and the simulated seconds."""
        programs.check_simulable(self.programs, len(inputs))
        dram, (given, wanted) = programs.Dram(self.machine, self.arenas), self.ports
        for store in (each for each in self.stores.values() if not each.cores):
            for slot in range(min(store.slots, len(inputs))):
                dram.write(store, np.zeros((store.pages, store.format.tile_bytes), np.uint8), slot)
        for store, load in self.constants.items():
            dram.write(store, load())
        for slot, arrays in enumerate(inputs):
            for name, port in given.items():
                dram.write(port.store, port.encode(name, arrays[name]), slot)
        seconds = sum(programs.simulate(program, dram, len(inputs)).seconds for program in self.programs)
        outputs = [
            {
                name: port.within(port.store.decode(dram.read(port.store, slot % port.store.slots)))
                for name, port in wanted.items()
            }
            for slot in range(len(inputs))
        ]
        return outputs, seconds

    def _prefixes(self) -> list[list[str]]:
        return [
            [
                f"epoch{number}/{index}_{operator.homes.program.name}_"
                for index, operator in enumerate(program.operators)
            ]
            for number, program in enumerate(self.programs)
        ]

    def sources(self) -> dict[str, str]:
        pairs = (
            pair
            for program, own in zip(self.programs, self._prefixes(), strict=True)
            for pair in zip(program.operators, own, strict=True)
        )
        return {name: text for operator, prefix in pairs for name, text in operator.sources(prefix).items()}

    def script(self) -> dict[str, str]:
        matmuls = [op for op in self.mapping.flow.operators if op.kind == "matmul"]
        bits = [min(2 * op.phases + 2, (read.tensor.format or BF16).precision) for op in matmuls for read in op.reads]
        given, wanted = ({name: package.describe_port(port) for name, port in ports.items()} for ports in self.ports)
        return package.script_files(
            self.machine,
            list(map(package.describe_program, self.programs, self._prefixes())),
            package.describe_arenas(self.arenas.pages),
            {f"weights/{number}.bin": package.place_of(store) for number, store in enumerate(self.constants)},
            (given, wanted),
            microbatch=self.inputs,
            predicted_seconds=self.predicted_seconds,
            tolerance=2.0 ** -(min(bits, default=BF16.precision) / 2),  # half of the digits
        )

    def weights(self) -> dict[str, bytes]:
        return {f"weights/{number}.bin": load().tobytes() for number, load in enumerate(self.constants.values())}
