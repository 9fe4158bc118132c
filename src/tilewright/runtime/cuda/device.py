"""Memory, a stream and graphs of our own, for work that comes with no array library."""

import ctypes
import weakref
from collections.abc import Callable
from functools import cache
from itertools import pairwise
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tilewright.errors import DeviceError
from tilewright.runtime.cuda import driver
from tilewright.runtime.cuda.driver import check
from tilewright.runtime.replay import capturing
from tilewright.runtime.timing import Stopwatch


def _release_with(owner: object, device: int, destructor: str, handle: Any) -> None:
    def release() -> None:
        with driver.current(device) as cuda:
            getattr(cuda, destructor)(handle)

    weakref.finalize(owner, release).atexit = False


class DeviceBuffer:
    def __init__(self, nbytes: int, device: int) -> None:
        self.nbytes, self.device = nbytes, device
        with driver.current(device) as cuda:
            status, handle = cuda.cuMemAlloc(max(nbytes, 1))
        if status:
            raise DeviceError(f"cannot allocate {nbytes:,} bytes on cuda:{device}: {status.name}")
        self.address = int(handle)
        _release_with(self, device, "cuMemFree", handle)

    @property
    def __cuda_array_interface__(self) -> dict[str, Any]:
        return {"version": 2, "shape": (self.nbytes,), "typestr": "|u1", "data": (self.address, False)}

    def write(self, memory: NDArray[Any], offset: int = 0) -> None:
        with driver.current(self.device) as cuda:
            check(cuda.cuMemcpyHtoD(self.address + offset, memory.ctypes.data, memory.nbytes))

    def fill(self, byte: int) -> None:
        with driver.current(self.device) as cuda:
            check(cuda.cuMemsetD8(self.address, byte, self.nbytes))

    def read(self, memory: NDArray[np.uint8] | None = None, offset: int = 0) -> NDArray[np.uint8]:
        memory = np.empty(self.nbytes, np.uint8) if memory is None else memory
        with driver.current(self.device) as cuda:
            check(cuda.cuMemcpyDtoH(memory.ctypes.data, self.address + offset, memory.nbytes))
        return memory


class PinnedBuffer:
    """Zeroed host memory, which kernels reach at the same address."""

    def __init__(self, nbytes: int, device: int) -> None:
        with driver.current(device) as cuda:
            address = int(check(cuda.cuMemHostAlloc(nbytes, cuda.CU_MEMHOSTALLOC_DEVICEMAP)))
        self.memory = (ctypes.c_char * nbytes).from_address(address)
        self.memory.raw = bytes(nbytes)
        _release_with(self, device, "cuMemFreeHost", address)


class Stream:
    """A `blocking` one keeps order with the default stream, and so with a Buffer's copies. It is never freed."""

    def __init__(self, device: int, blocking: bool = True) -> None:
        self.device = device
        with driver.current(device) as cuda:
            self.native = check(cuda.cuStreamCreate(0 if blocking else cuda.CUstream_flags.CU_STREAM_NON_BLOCKING))
        self.handle = int(self.native)


own_stream = cache(Stream)


class CudaGraph:
    """Launches that replay with no work on the host. It consumes `graph`. `owner` holds the memory that they use."""

    def __init__(self, graph: Any, device: int, owner: object) -> None:
        self.device, self.owner = device, owner
        with driver.current(device) as cuda:
            self.native = check(cuda.cuGraphInstantiate(graph, 0))
            check(cuda.cuGraphDestroy(graph))
        _release_with(self, device, "cuGraphExecDestroy", self.native)

    @staticmethod
    def captured(stream: Stream, enqueue: Callable[[], object]) -> "CudaGraph":
        """Of all that `enqueue` puts on `stream`."""
        with driver.current(stream.device) as cuda:
            check(cuda.cuStreamBeginCapture(stream.native, cuda.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED))
            try:
                enqueue()
            finally:
                ended = cuda.cuStreamEndCapture(stream.native)
        return CudaGraph(check(ended), stream.device, enqueue)

    def replay(self, stream: int) -> None:
        with driver.current(self.device) as cuda:
            check(cuda.cuGraphLaunch(self.native, stream))

    def stopwatch(self, stream: Stream, calls: int) -> Stopwatch:
        """Times one of the `calls` in the graph. An untimed replay goes first, to keep the host ahead."""

        def measure() -> float:
            with driver.current(self.device) as cuda:
                events = [check(cuda.cuEventCreate(0)) for _ in range(2)]
                for event in events:
                    self.replay(stream.handle)
                    check(cuda.cuEventRecord(event, stream.native))
                check(cuda.cuEventSynchronize(events[1]))
                milliseconds = check(cuda.cuEventElapsedTime(*events))
                for event in events:
                    check(cuda.cuEventDestroy(event))
            return float(milliseconds) / 1e3 / calls

        return measure


def time_launches(enqueue: Callable[[int, Callable[[], None]], object], stream: int, device: int) -> list[float]:
    """The seconds between the marks that `enqueue` sets. They replay as one graph, so the host never holds them up."""
    side, events = capture_stream(device), []
    with driver.current(device) as cuda:

        def mark() -> None:
            events.append(check(cuda.cuEventCreate(0)))
            external = cuda.CUevent_record_flags.CU_EVENT_RECORD_EXTERNAL
            check(cuda.cuEventRecordWithFlags(events[-1], side.native, int(external)))

        with capturing:
            graph = CudaGraph.captured(side, lambda: (mark(), enqueue(side.handle, mark)))  # type: ignore[func-returns-value]
        graph.replay(stream)
        check(cuda.cuStreamSynchronize(stream))
        seconds = [check(cuda.cuEventElapsedTime(*pair)) / 1e3 for pair in pairwise(events)]
        for event in events:
            check(cuda.cuEventDestroy(event))
    return seconds


def synchronize(device: int) -> None:
    """Waits for the default stream alone. A wait for the whole device would break another thread's capture."""
    with driver.current(device) as cuda:
        check(cuda.cuStreamSynchronize(0))


def is_capturing(stream: int, device: int) -> bool:
    with driver.current(device) as cuda:
        return bool(check(cuda.cuStreamIsCapturing(stream)))


@cache
def capture_stream(device: int) -> Stream:
    """Capturing on it does not stop other threads from using the default stream."""
    return Stream(device, blocking=False)
