"""CUDA graphs through PyTorch, whose allocator and generator must know of them if its own operators are to join."""

from collections.abc import Callable
from contextlib import suppress
from typing import Any, NamedTuple

import torch

from tilewright.frontends.pytorch.memory import TorchMemory
from tilewright.runtime.arrays import Device
from tilewright.runtime.replay import Replay


class _Side(NamedTuple):
    """The stream to capture on, the memory that its graphs share, and a graph that keeps that alive."""

    stream: Any
    pool: Any
    first: Any = None


_MOST_RECOVERIES = 100
_sides: dict[tuple[Device, int], _Side] = {}  # for each stream that graphs are replayed on


def _record(side: _Side, enqueue: Callable[[], object]) -> Any:
    """Not through torch.cuda.graph, which empties the allocator's cache and so changes the next addresses."""
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.stream(side.stream):
        try:
            graph.capture_begin(pool=side.pool, capture_error_mode="thread_local")
            enqueue()
        finally:
            graph.capture_end()
    return graph


def _new_side(memory: TorchMemory) -> _Side:
    return _Side(torch.cuda.Stream(memory.native), torch.cuda.graph_pool_handle())


def _recover(side: _Side, memory: TorchMemory) -> None:
    """A broken capture leaves the allocator and the generator believing that it goes on. A whole one ends that."""
    for _ in range(_MOST_RECOVERIES):
        with suppress(RuntimeError):
            torch._C._cuda_endAllocateToPool(memory.device.number, side.pool)
        with suppress(RuntimeError):
            _record(side := _new_side(memory), lambda: torch.zeros(1, device=memory.native))
            return


def capture(memory: TorchMemory, enqueue: Callable[[], object]) -> Replay:
    key = memory.device, memory.stream()
    side = _sides.pop(key, None) or _new_side(memory)
    try:
        graph = _record(side, enqueue)
    except BaseException:
        _recover(side, memory)
        raise
    _sides[key] = side if side.first else side._replace(first=graph)
    replay: Replay = graph.replay
    return replay
