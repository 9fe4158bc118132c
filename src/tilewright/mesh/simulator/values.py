"""One input's way through a mapping, as bytes at the planned addresses of queues and of L1."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tilewright.errors import SimulationError
from tilewright.graph.constants import array_of, value_of
from tilewright.graph.views import Buffer, View
from tilewright.mesh.blocking import MeshBlocking
from tilewright.mesh.epoch import PlacedOp
from tilewright.mesh.l1 import L1Buffer, Purpose
from tilewright.mesh.mapping import MeshMapping
from tilewright.mesh.op_model import bands
from tilewright.mesh.operators import BF16_TILE, MeshTensor, Operator, Read
from tilewright.mesh.queues import QUEUE_HEADER, Queue
from tilewright.mesh.simulator.cores import Cores
from tilewright.mesh.simulator.tiles import Dealt, Tiles, tilized, untilized


class _Scratch(dict[Buffer, NDArray[Any]]):
    """The graph's buffers, as far as one operator is given them."""

    def __call__(self, view: View) -> NDArray[Any]:
        if view.buffer not in self:
            self[view.buffer] = np.zeros(view.buffer.size, view.dtype.numpy)
        return array_of(view, self[view.buffer])


class _Queues:
    """DRAM and the host's hugepages."""

    def __init__(self, mapping: MeshMapping) -> None:
        self._queues = mapping.queues
        self._banks: dict[tuple[bool, int], NDArray[np.uint8]] = {}

    def _queue(self, tensor: MeshTensor) -> Queue:
        if tensor not in self._queues:
            raise SimulationError(f"{tensor.name} is needed outside L1, but has no queue")
        return self._queues[tensor]

    def _windows(self, queue: Queue) -> Iterator[Tiles]:
        """The tiles of each buffer's last entry, which a buffer that is too short would lose."""
        size = queue.machine.mesh.hugepage_bytes if queue.is_on_host else queue.machine.dram.bank_bytes
        for bank, address in queue.places:
            start = address + QUEUE_HEADER + (queue.entries - 1) * queue.entry_bytes
            if not 0 <= start <= size - queue.entry_bytes:
                raise SimulationError(f"the queue of {queue.tensor.name} runs off the end of bank {bank}")
            if (key := (queue.is_on_host, bank)) not in self._banks:
                self._banks[key] = np.zeros(size, np.uint8)  # pages that are never touched take no memory
            yield self._banks[key][start : start + queue.entry_bytes].reshape(-1, queue.tensor.tile_bytes)

    def write(self, tensor: MeshTensor, dealt: Dealt) -> None:
        queue = self._queue(tensor)
        for window, tiles in zip(self._windows(queue), dealt.to(queue.form).tiles, strict=True):
            window[...] = tiles

    def read(self, tensor: MeshTensor) -> Dealt:
        queue = self._queue(tensor)
        return Dealt(queue.form, np.stack(list(self._windows(queue))))


class _Run:
    """One operator. Its operands go through their buffers, it computes from what came out, and its result follows."""

    def __init__(self, op: PlacedOp) -> None:
        self._op, self._cores = op, Cores(op)

    def _buffers(self, purpose: Purpose) -> dict[Read, L1Buffer]:
        return {buffer.read: buffer for buffer in self._op.buffers if buffer.purpose == purpose and buffer.read}

    def _unpacked(self, read: Read) -> MeshBlocking:
        return MeshBlocking.expected_by(self._op.model, read.role, read.tensor, bands(read, self._op.model.split))

    def _spread(self, tensor: MeshTensor) -> MeshBlocking:
        return MeshBlocking.expected_by(self._op.model, "side", tensor, self._op.model.split)

    def _preloaded(self, read: Read, buffer: L1Buffer, dealt: Dealt) -> Callable[[], Dealt]:
        """Gives what reads it back. The cores of a column that share weights each hold a run of their tiles."""
        form, tiles = dealt.to(self._unpacked(read))
        sharers = self._op.model.split[0] if self._op.model.storage.shares(read) else 1
        runs = np.pad(tiles, [(0, 0), (0, -tiles.shape[1] % sharers), (0, 0)])
        window = self._cores.window(buffer, len(tiles) * sharers, runs.shape[1] // sharers)
        window[...] = runs.reshape(window.shape)
        return lambda: Dealt(form, window.copy().reshape(runs.shape)[:, : tiles.shape[1]])

    def _through(
        self, purpose: Purpose, operands: Mapping[Read, Dealt], form: Callable[[Read], MeshBlocking]
    ) -> dict[Read, Dealt]:
        buffers = self._buffers(purpose)
        taken = self._cores.stream({buffer: operands[read].to(form(read)).tiles for read, buffer in buffers.items()})
        return {read: Dealt(form(read), taken[buffer]) for read, buffer in buffers.items()}

    def result(self, operands: dict[Read, Dealt]) -> Dealt:
        held = {
            read: self._preloaded(read, buffer, operands[read]) for read, buffer in self._buffers("weights").items()
        }
        operands |= self._through("fork-join", operands, lambda read: self._spread(read.tensor))
        shared = {read: held.pop(read)() for read in self._buffers("input") if read in held}
        operands |= self._through("input", operands | shared, self._unpacked)
        operands |= {read: read_back() for read, read_back in held.items()}
        scratch, out = _Scratch(), self._op.operator.out
        for read, dealt in operands.items():
            scratch(read.tensor.view)[...] = untilized(read.tensor, dealt)
        self._op.operator.compute(scratch)
        form, tiles = tilized(out, scratch(out.view), self._spread(out))
        for buffer in self._op.buffers:
            if buffer.purpose == "output" or (buffer.purpose == "intermediate" and out.tile_bytes == BF16_TILE):
                tiles = self._cores.stream({buffer: tiles})[buffer]
        return Dealt(form, tiles)


def run_values(mapping: MeshMapping, inputs: Mapping[str, NDArray[Any]]) -> dict[str, NDArray[Any]]:
    queues, host = _Queues(mapping), _Scratch()
    for name, view in mapping.flow.inputs.items():
        host(view)[...] = inputs[name]
    for tensor, queue in mapping.queues.items():
        if not tensor.producer:
            values = value_of(tensor.view) if tensor.is_constant else host(tensor.view)
            queues.write(tensor, tilized(tensor, values, queue.form))
    for epoch in mapping.epochs:
        made: dict[Operator, Dealt] = {}
        for op in epoch.ops:
            for edge in op.direct_edges:
                if edge.producer not in made:
                    raise SimulationError(f"{op.name} reads {edge.read.tensor.name} from L1, but no core has made it")
            operands = {edge.read: made[edge.producer] for edge in op.direct_edges}
            made[op.operator] = _Run(op).result(operands | {read: queues.read(read.tensor) for read in op.queued_reads})
            if op.operator.out in epoch.stores:
                queues.write(op.operator.out, made[op.operator])
    for tensor in mapping.flow.tensors:
        if tensor.is_output and tensor.producer:
            host(tensor.view)[...] = untilized(tensor, queues.read(tensor))
    return {
        name: np.array(value_of(view) if view.is_constant else host(view))
        for name, view in mapping.flow.outputs.items()
    }
