"""Everything that we ask of the operating system. Another system needs only this file changed."""

import ctypes
import os
import resource
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import cached_property
from itertools import takewhile
from pathlib import Path
from typing import Any
from weakref import WeakSet

from tilewright.hardware.machine import Cache

_CPU = Path("/sys/devices/system/cpu/cpu0")
_CPU_INFO, _OWN_CGROUPS, _CGROUPS = Path("/proc/cpuinfo"), Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")
_CACHE_FILES = ("type", "level", "coherency_line_size", "number_of_sets", "ways_of_associativity")


def _read(path: Path) -> str:
    """Nothing, on a system that has no such file."""
    try:
        return path.read_text()
    except OSError:
        return ""


def _quotas() -> Iterator[float]:
    """The processors' worth of time that this process's control groups, of either version, and their parents allow."""
    for line in _read(_OWN_CGROUPS).splitlines():
        _, controllers, name = line.split(":", 2)
        if controllers and "cpu" not in controllers.split(","):
            continue
        group = Path(name.lstrip("/"))
        for folder in (_CGROUPS / controllers / each for each in (group, *group.parents)):
            files = ("cpu.cfs_quota_us", "cpu.cfs_period_us") if controllers else ("cpu.max",)
            words = [word for file in files for word in _read(folder / file).split()]
            if len(words) == 2 and words[0].isdecimal():
                yield int(words[0]) / int(words[1])


def usable_cores() -> int:
    """Under a container's quota, more threads than that would all be stopped for the rest of each period."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return max(1, int(min([cores, *_quotas()])))


def memory_bytes() -> int:
    """The machine's memory, or this process's cap if that is less."""
    installed = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    cap, _ = resource.getrlimit(resource.RLIMIT_AS)
    return installed if cap == resource.RLIM_INFINITY else min(installed, cap)


def cpu_facts() -> dict[str, str]:
    """The first processor's entries in /proc/cpuinfo."""
    try:
        with _CPU_INFO.open() as lines:
            entries = (line.partition(":") for line in takewhile(str.strip, lines))
            return {key.strip(): value.strip() for key, _, value in entries}
    except FileNotFoundError:
        return {}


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


def permits_amx() -> bool:
    """Asks Linux on x86-64 to let this process use the tile registers."""
    arch_prctl, request_permission, tile_data = map(ctypes.c_long, (158, 0x1023, 18))
    return bool(ctypes.CDLL(None).syscall(arch_prctl, request_permission, tile_data) == 0)


def around_fork(*, before: Callable[[], object], parent: Callable[[], object], child: Callable[[], object]) -> None:
    os.register_at_fork(before=before, after_in_parent=parent, after_in_child=child)


class ForkSafeLock:
    """A re-entrant lock that a forked child finds free. What it guards must be whole at every moment."""

    def __init__(self) -> None:
        self.lock = threading.RLock()
        _locks.add(self)

    def __enter__(self) -> None:
        self.lock.acquire()

    def __exit__(self, *_: object) -> None:
        with suppress(RuntimeError):  # the thread that held it has forked
            self.lock.release()


_locks: WeakSet[ForkSafeLock] = WeakSet()
# A fork waits for whoever holds these. A child would inherit a compiler half loaded, or LLVM's lock held for good.
importing, compiling = ForkSafeLock(), ForkSafeLock()


def _free_locks() -> None:
    held: list[Any] = list(_locks)
    if sys.version_info < (3, 12):  # where each cached_property has a lock
        modules = [module for name, module in sys.modules.items() if name.startswith("tilewright.")]
        classes = {value for module in modules for value in vars(module).values() if isinstance(value, type)}
        held += [member for each in classes for member in vars(each).values() if isinstance(member, cached_property)]
    for each in held:
        each.lock = threading.RLock()


def _forget_unfinished_imports() -> None:
    """Any function's own import may be under way in a thread that the child lacks. The child starts it afresh."""
    locks = sys.modules["_frozen_importlib"]._module_locks
    for name, reference in list(locks.items()):
        if (lock := reference()) and lock.owner not in (None, threading.get_ident()):
            del locks[name]
            sys.modules.pop(name, None)


around_fork(before=compiling.__enter__, parent=compiling.__exit__, child=_free_locks)
around_fork(before=importing.__enter__, parent=importing.__exit__, child=_forget_unfinished_imports)
