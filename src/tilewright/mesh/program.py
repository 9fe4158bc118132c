"""A mapping as Metalium programs, one for each epoch.

Each operator runs on the cores that it was given, in its own blocks and L1 buffers, and reads and writes the planned
queues. Only a model's inputs and outputs differ: the host puts them in interleaved DRAM.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import cached_property, partial
from math import prod
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tilewright.backends.tensix import package
from tilewright.backends.tensix.formats import TILE
from tilewright.backends.tensix.language import programs
from tilewright.backends.tensix.language.dataflow import Control, Neighbours, Peer
from tilewright.backends.tensix.language.homes import Homes
from tilewright.backends.tensix.language.pages import Blocks, Interleaved, Pages, Panels
from tilewright.backends.tensix.language.seating import Blocked, Holding
from tilewright.backends.tensix.language.stores import Arenas, Store, Stored, check_exact
from tilewright.errors import PlanError
from tilewright.graph.constants import value_of
from tilewright.graph.views import View
from tilewright.mesh.blocking import MeshBlocking
from tilewright.mesh.epoch import Epoch, PlacedOp
from tilewright.mesh.l1 import heap_start
from tilewright.mesh.mapping import MeshMapping
from tilewright.mesh.op_model import profile_of
from tilewright.mesh.operators import MeshTensor, Read, format_of
from tilewright.mesh.profile import COLUMNS, DEPTH, ROWS
from tilewright.mesh.queues import Queue
from tilewright.tile.memory import Bytes, Region
from tilewright.tile.passes.rewrite import sized


def _pages_of(queue: Queue) -> Pages:
    form, first = queue.form, queue.machine.dram.first_address
    banks, addresses = tuple(place.bank for place in queue.places), [place.address - first for place in queue.places]
    if isinstance(form, MeshBlocking):
        blocks = Blocks(form.tiles[0], form.grid, (form.t, 1), form.mblock, form.ublock)
        return Panels(blocks, queue.entries, banks, tuple(addresses))
    return Interleaved(form.tiles, queue.entries, 0, form.buffers * form.buffer_tiles, addresses[0], "queues")


def _encoded(name: str, store: Store, view: View, is_repeated: bool = False) -> Bytes:
    check_exact(name, values := value_of(view))
    with np.errstate(over="ignore"):
        return store.encode(np.broadcast_to(values.ravel(), (TILE, view.size)) if is_repeated else values)


class MeshProgram:
    def __init__(self, mapping: MeshMapping) -> None:
        self.mapping, self.machine, self.inputs = mapping, mapping.machine, mapping.options.microbatch
        self.arenas, self.control, flow = Arenas(), Control(self.machine.grid), mapping.flow
        self.stores: dict[MeshTensor, Store] = {}  # in DRAM
        self.constants: dict[Store, Callable[[], Bytes]] = {}
        for tensor in flow.tensors:
            if tensor.is_input or tensor.is_output:
                self.stores[tensor] = self.arenas.place(tensor.store, self.inputs)
            elif tensor in mapping.queues:
                self.stores[tensor] = replace(tensor.store, pages=_pages_of(mapping.queues[tensor]))
        self.programs = list(map(self._program, mapping.epochs))
        self.ports = tuple(
            {name: self._port(name, view) for name, view in own.items()} for own in (flow.inputs, flow.outputs)
        )
        self.copies = [(each.from_host.input, self._windows(each)) for each in flow.tensors if each.from_host]

    def _windows(self, tensor: MeshTensor) -> Stored:
        """One more form in which the host gives an input."""
        assert tensor.from_host is not None
        (_, interior, windows), store = tensor.from_host, self.stores[tensor]
        gathered = replace(Store.of(store.format, tensor.shape, windows.axes, windows.offset), pages=store.pages)
        return Stored(store.format, (gathered,), interior.tensor, interior.offset)

    def _port(self, name: str, view: View) -> Stored:
        if view.is_constant and view.size:
            store = self.arenas.place(Store.of(format_of(view), (1, 1, view.size)))
            self.constants[store] = partial(_encoded, name, store, view)
            return Stored(store.format, (store,), view.tensor.dense(view.dtype, view.shape))
        parts = (self.stores[tensor] for tensor in self.mapping.flow.tensors if tensor.view.buffer is view.buffer)
        return Stored(format_of(view), tuple(parts), view.tensor, view.offset)

    @cached_property
    def queue_bytes(self) -> int:
        """Of each bank, as far as any is used."""
        queues = (queue for queue in self.mapping.queues.values() if not queue.is_on_host)
        ends = (place.address + queue.buffer_bytes for queue in queues for place in queue.places)
        return max(ends, default=self.machine.dram.first_address) - self.machine.dram.first_address

    # Kernels

    def _program(self, epoch: Epoch) -> programs.Program:
        return programs.Program(
            [self._operator(op, epoch) for op in epoch.ops], self.control, heap=heap_start(self.machine)
        )

    def _neighbours(self, op: PlacedOp, epoch: Epoch) -> Neighbours:
        def peer(other: PlacedOp, halo: float) -> Peer:
            return Peer(other.rectangle, other.blocks, halo)

        before = [(peer(epoch.placed[edge.producer], edge.halo), edge) for edge in op.edges]
        after = [
            (peer(each, edge.halo), edge) for each in epoch.ops for edge in each.edges if edge.producer is op.operator
        ]
        every = [list(dict.fromkeys(each for each, _ in side)) for side in (before, after)]
        direct = [list(dict.fromkeys(each for each, edge in side if not edge.spill)) for side in (before, after)]
        return Neighbours(*every, *direct)

    def _stored(self, op: PlacedOp, epoch: Epoch) -> list[Stored]:
        """The operator's tensors, in the places that the mapping has for them."""
        operator, sources = op.operator, {edge.read: epoch.placed[edge.producer] for edge in op.direct_edges}

        def source(read: Read) -> Pages | None:
            return epoch.ring(sources[read]) if read in sources else self.stores[read.tensor].pages

        targets: list[Pages | None] = [self.stores[operator.out].pages] if operator.out in epoch.stores else []
        if any(edge.producer is operator for each in epoch.ops for edge in each.direct_edges):
            targets.insert(0, epoch.ring(op))
        found = []
        for slot, stored in enumerate(operator.tensors):
            reads = [read for read in operator.reads if read.slot == slot]
            if slot in operator.job.programs[0].output_slots:
                stores = [replace(stored.stores[0], pages=pages) for pages in targets]
            else:
                stores = [replace(store, pages=source(read)) for store, read in zip(stored.stores, reads, strict=True)]
            for tensor in (read.tensor for read in reads if read.tensor.is_constant):
                self.constants[stores[0]] = partial(_encoded, tensor.name, stores[0], tensor.view, stored.is_repeated)
            found.append(stored._replace(stores=tuple(stores)))
        return found

    def _operator(self, op: PlacedOp, epoch: Epoch) -> programs.OperatorKernels:
        operator, model, profile = op.operator, op.model, profile_of(op.operator, self.machine)
        if profile.program is None:
            raise PlanError(f"{op.name}: {profile.refusal}")
        rows, columns = model.block_tiles if model.u_kt else model.ublock
        program = sized(profile.program, {ROWS: TILE * rows, COLUMNS: TILE * columns, DEPTH: TILE * model.u_kt})
        rooms: dict[tuple[str, int | None], Region] = {
            (each.purpose, each.read.slot if each.read else None): Region(
                f"its {each.purpose} buffer", each.address, each.nbytes
            )
            for each in op.buffers
        }
        held: dict[int, Holding] = {
            read.slot: "shared" if model.storage.shares(read) else "resident"
            for read in operator.reads
            if model.storage.preloads(read)
        }
        shared = rooms["weights", 1].address - heap_start(self.machine) if "shared" in held.values() else 0
        seating = Blocked(self.machine, op.rectangle, op.blocks, held, shared)
        homes, stages = Homes(program, self._stored(op, epoch)), (2, model.store_stages)
        written = programs.OperatorKernels(
            homes, seating, self.control, self._neighbours(op, epoch), operator.phases, stages, rooms
        )
        _ = written.buffers
        return written

    # Running and printing

    @property
    def steps(self) -> float:
        """The instructions that one input takes."""
        return sum(operator.steps for program in self.programs for operator in program.operators)

    def run(self, inputs: Sequence[Mapping[str, NDArray[Any]]]) -> tuple[list[dict[str, NDArray[Any]]], float]:
        """Up to a microbatch of inputs. Gives their outputs, and the simulated seconds."""
        programs.check_simulable(self.programs, len(inputs))
        machine, (given, wanted) = self.machine, self.ports
        dram = programs.Dram(machine, self.arenas, self.queue_bytes)
        for store, load in self.constants.items():
            dram.write(store, load())
        for number, arrays in enumerate(inputs):
            for name, port in (*given.items(), *self.copies):
                dram.put(name, port, arrays[name], number)
        # An epoch's launch is its reprogramming.
        launch = machine.mesh.reprogram_cycles / machine.clock_hz - machine.launch_seconds
        seconds = sum(programs.simulate(program, dram, len(inputs)).seconds + launch for program in self.programs)
        outputs = [{name: dram.get(port, number) for name, port in wanted.items()} for number in range(len(inputs))]
        return outputs, seconds

    def _prefixes(self) -> list[list[str]]:
        return [
            [f"epoch{number}/{index}_{op.operator.kind}_" for index, op in enumerate(epoch.ops)]
            for number, epoch in enumerate(self.mapping.epochs)
        ]

    def sources(self) -> dict[str, str]:
        pairs = (
            pair
            for program, own in zip(self.programs, self._prefixes(), strict=True)
            for pair in zip(program.operators, own, strict=True)
        )
        return {name: text for operator, prefix in pairs for name, text in operator.sources(prefix).items()}

    @cached_property
    def _files(self) -> dict[str, Store]:
        return {f"weights/{number}.bin": store for number, store in enumerate(self.constants)}

    def _in_banks(self, store: Store) -> tuple[list[int], list[tuple[int, int, int]]]:
        """A queue's pages in the order of its file, and the bank, offset and length of each unbroken piece."""
        places, nbytes = store.places(0, len(self.machine.dram.banks)), store.format.tile_bytes
        order, pieces = sorted(range(prod(store.tiles)), key=places.__getitem__), list[tuple[int, int, int]]()
        for bank, address in map(places.__getitem__, order):
            if pieces and (bank, address) == (pieces[-1][0], pieces[-1][1] + pieces[-1][2]):
                pieces[-1] = *pieces[-1][:2], pieces[-1][2] + nbytes
            else:
                pieces.append((bank, address, nbytes))
        return order, pieces

    def script(self) -> dict[str, str]:
        given, wanted = ({name: package.describe_port(port) for name, port in ports.items()} for ports in self.ports)
        for name, port in self.copies:
            given[name].setdefault("copies", []).append(package.describe_port(port))
        return package.script_files(
            self.machine,
            list(map(package.describe_program, self.programs, self._prefixes())),
            package.describe_arenas(self.arenas.pages),
            {name: package.place_of(store) for name, store in self._files.items() if not _is_queued(store)},
            (given, wanted),
            {name: self._in_banks(store)[1] for name, store in self._files.items() if _is_queued(store)},
            microbatch=self.inputs,
            predicted_seconds=self.mapping.predicted_seconds,
            tolerance=self.mapping.tolerance,
            queue_bytes=self.queue_bytes,
            heap_bytes=self.machine.l1_bytes - heap_start(self.machine),
        )

    def weights(self) -> dict[str, bytes]:
        return {
            name: self.constants[store]()[self._in_banks(store)[0] if _is_queued(store) else slice(None)].tobytes()
            for name, store in self._files.items()
        }


def _is_queued(store: Store) -> bool:
    return store.pages is not None and store.pages.memory == "queues"
