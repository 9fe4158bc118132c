"""The instructions of circular buffers, which all three kinds of kernel share."""

from tilewright.backends.tensix.device.chip import Processor
from tilewright.tile.engine import Steps
from tilewright.tile.values import instruction


@instruction("cb_reserve_back({0}, {1})")
def reserve_back(processor: Processor, buffer: int, pages: int) -> Steps:
    yield from processor.core.buffers[buffer].reserve(processor.producer, pages)


@instruction("cb_push_back({0}, {1})")
def push_back(processor: Processor, buffer: int, pages: int) -> None:
    processor.core.buffers[buffer].push(processor.producer, pages)


@instruction("cb_wait_front({0}, {1})")
def wait_front(processor: Processor, buffer: int, pages: int) -> Steps:
    yield from processor.core.buffers[buffer].wait(processor, pages)


@instruction("cb_pop_front({0}, {1})")
def pop_front(processor: Processor, buffer: int, pages: int) -> None:
    ring = processor.core.buffers[buffer]
    if processor.chip.with_data:
        processor.core.l1.forget(ring.front, pages * ring.page_bytes)
    ring.pop(processor, pages)


@instruction("get_write_ptr({0})")
def write_pointer(processor: Processor, buffer: int) -> int:
    return processor.core.buffers[buffer].back


@instruction("get_read_ptr({0})")
def read_pointer(processor: Processor, buffer: int) -> int:
    return processor.core.buffers[buffer].front
