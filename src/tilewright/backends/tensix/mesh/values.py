"""One input's way through a mapping. What leaves an epoch is bytes, at the planned addresses and in planned blocks."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tilewright.backends.tensix.formats import TILE, TILE_VALUES
from tilewright.backends.tensix.mesh.mapping import MeshMapping
from tilewright.backends.tensix.mesh.operators import TILE_HEADER, Tensor
from tilewright.backends.tensix.mesh.queues import HUGEPAGE_BYTES, QUEUE_HEADER, Queue
from tilewright.dtypes import DType
from tilewright.errors import SimulationError
from tilewright.graph.constants import array_of, value_of
from tilewright.graph.views import Buffer, View

_LARGEST_BF16 = float.fromhex("0x1.fep127")


class _Scratch(dict[Buffer, NDArray[Any]]):
    """The graph's buffers, as far as one operator is given them."""

    def __call__(self, view: View) -> NDArray[Any]:
        if view.buffer not in self:
            self[view.buffer] = np.zeros(view.buffer.size, view.dtype.numpy)
        return array_of(view, self[view.buffer])

    def give(self, tensor: Tensor, matrices: NDArray[Any]) -> None:
        self(tensor.view)[...] = matrices.reshape(tensor.view.shape)


def _rounded(tensor: Tensor, array: NDArray[Any]) -> NDArray[Any]:
    """Finite values stay finite, as masks of the least float rely on."""
    if tensor.dtype is DType.bf16:
        wide = array.astype(np.float32)
        array = np.where(np.isfinite(wide), wide.clip(-_LARGEST_BF16, _LARGEST_BF16), wide)
    return array.astype(tensor.dtype.numpy).reshape(tensor.shape)


class _Memory:
    def __init__(self, mapping: MeshMapping) -> None:
        self._sizes = {False: mapping.machine.dram.bank_bytes, True: HUGEPAGE_BYTES}
        self._banks: dict[tuple[bool, int], NDArray[np.uint8]] = {}

    def _payloads(self, queue: Queue) -> Iterator[NDArray[np.uint8]]:
        """The tiles of each buffer's last entry, which a buffer that is too short would lose."""
        for bank, address in queue.places:
            start, size = (
                address + QUEUE_HEADER + (queue.entries - 1) * queue.entry_bytes,
                self._sizes[queue.is_on_host],
            )
            if not 0 <= start <= size - queue.entry_bytes:
                raise SimulationError(f"the queue of {queue.tensor.name} runs off the end of bank {bank}")
            if (key := (queue.is_on_host, bank)) not in self._banks:
                self._banks[key] = np.zeros(size, np.uint8)  # pages that are never touched take no memory
            yield self._banks[key][start : start + queue.entry_bytes].reshape(-1, queue.tensor.tile_bytes)[
                :, TILE_HEADER:
            ]

    def write(self, queue: Queue, matrices: NDArray[Any]) -> None:
        count, rows, columns = queue.tensor.tiles
        whole = np.zeros((count, rows * TILE, columns * TILE), matrices.dtype)
        whole[:, : matrices.shape[1], : matrices.shape[2]] = matrices
        tiles = (
            whole.reshape(count, rows, TILE, columns, TILE).swapaxes(2, 3).reshape(count, rows, columns, TILE_VALUES)
        )
        for payload, data in zip(self._payloads(queue), queue.blocking.blocked(tiles), strict=True):
            payload[...] = data.view(np.uint8)

    def read(self, queue: Queue) -> NDArray[Any]:
        tensor, (count, rows, columns) = queue.tensor, queue.tensor.tiles
        tiles = queue.blocking.unblocked(np.stack(list(self._payloads(queue))).view(tensor.dtype.numpy))
        whole = tiles.reshape(count, rows, columns, TILE, TILE).swapaxes(2, 3).reshape(count, rows * TILE, -1)
        return whole[:, : tensor.shape[1], : tensor.shape[2]]


def run_values(mapping: MeshMapping, inputs: Mapping[str, NDArray[Any]]) -> dict[str, NDArray[Any]]:
    memory, host = _Memory(mapping), _Scratch()

    def queue_of(tensor: Tensor) -> Queue:
        if tensor not in mapping.queues:
            raise SimulationError(f"{tensor.name} is needed outside L1, but has no queue")
        return mapping.queues[tensor]

    for name, view in mapping.flow.inputs.items():
        host(view)[...] = inputs[name]
    for tensor, queue in mapping.queues.items():
        if not tensor.producer:
            memory.write(queue, _rounded(tensor, value_of(tensor.view) if tensor.is_constant else host(tensor.view)))
    for epoch in mapping.epochs:
        in_l1: dict[Tensor, NDArray[Any]] = {}
        for op in epoch.ops:
            scratch, out = _Scratch(), op.operator.out
            for read in op.operator.reads:
                is_queued = read in op.queued_reads
                if not is_queued and read.tensor not in in_l1:
                    raise SimulationError(f"{op.name} reads {read.tensor.name} from L1, but no core has made it")
                scratch.give(read.tensor, memory.read(queue_of(read.tensor)) if is_queued else in_l1[read.tensor])
            op.operator.compute(scratch)
            in_l1[out] = _rounded(out, scratch(out.view))
            if out in epoch.stores:
                memory.write(queue_of(out), in_l1[out])
    for tensor in mapping.flow.tensors:
        if tensor.is_output and tensor.producer:
            host.give(tensor, memory.read(queue_of(tensor)))
    return {
        name: np.array(value_of(view) if view.is_constant else host(view))
        for name, view in mapping.flow.outputs.items()
    }
