"""Everything that we ask of the operating system. Another system needs only this file changed."""

import ctypes
import os
import resource
from collections.abc import Callable
from itertools import takewhile
from pathlib import Path

from tilewright.hardware.machine import Cache

_CPU = Path("/sys/devices/system/cpu/cpu0")
_CACHE_FILES = ("type", "level", "coherency_line_size", "number_of_sets", "ways_of_associativity")


def usable_cores() -> int:
    return len(os.sched_getaffinity(0))


def memory_bytes() -> int:
    """The machine's memory, or this process's cap if that is less."""
    installed = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    cap, _ = resource.getrlimit(resource.RLIMIT_AS)
    return installed if cap == resource.RLIM_INFINITY else min(installed, cap)


def cpu_facts() -> dict[str, str]:
    """The first processor's entries in /proc/cpuinfo."""
    with Path("/proc/cpuinfo").open() as lines:
        entries = (line.partition(":") for line in takewhile(str.strip, lines))
        return {key.strip(): value.strip() for key, _, value in entries}


def data_cache(level: int) -> Cache | None:
    """The geometry of a data cache, or None where the kernel does not tell."""
    for folder in _CPU.glob("cache/index*"):
        try:
            kind, found, *geometry = ((folder / name).read_text().strip() for name in _CACHE_FILES)
        except OSError:
            continue
        if kind != "Instruction" and int(found) == level and all(map(int, geometry)):
            return Cache(*map(int, geometry))
    return None


def _c_address(name: str) -> int:
    return ctypes.cast(ctypes.CDLL(None)[name], ctypes.c_void_p).value or 0


def yield_address() -> int:
    """The address of a C function that gives up the processor."""
    return _c_address("sched_yield")


def semaphore_addresses() -> tuple[int, int]:
    """Of the C functions that wait for a semaphore, and that post one."""
    return _c_address("sem_wait"), _c_address("sem_post")


def init_semaphore(address: int) -> None:
    """It takes up to 64 bytes there."""
    ctypes.CDLL(None).sem_init(ctypes.c_void_p(address), 0, 0)


def around_fork(*, before: Callable[[], object], parent: Callable[[], object], child: Callable[[], object]) -> None:
    os.register_at_fork(before=before, after_in_parent=parent, after_in_child=child)
