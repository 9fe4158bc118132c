"""The thread pool. A job is numbered tasks, which the caller and the workers claim `grain` at a time.

A task is `void task(arguments, index, scratch)`. Workers poll in native code for a short while after each job and
then sleep in Python. A worker that wakes late does no harm: the caller takes its share. The pool is taken, filled
and given back in native code, so that a KeyboardInterrupt cannot fall between those steps.
"""

import ctypes
import struct
import threading
from collections.abc import Callable
from functools import cache
from queue import SimpleQueue
from typing import Any, NamedTuple

from tilewright.backends.cpu import jit
from tilewright.backends.cpu.ir import I64, POINTER, Function, Value, Variable, new_module
from tilewright.backends.cpu.memory import Pointer
from tilewright.dtypes import DType
from tilewright.hardware import system
from tilewright.runtime.arrays import aligned_bytes

SCRATCH_BYTES = 15 << 20  # for each thread; pages that no kernel touches are never committed
_IDLE_POLLS = 1000  # each yields the processor; together they take some hundreds of microseconds
_DONE, _PAUSED, _TAKEN = range(3)
_NO_QUOTA = 1 << 62


class Terms(NamedTuple):
    """Tasks 0 to `tasks` − 1 run. After each `quota` of its own, the caller lets Python see a Ctrl-C."""

    task: int
    tasks: int
    threads: int
    grain: int
    quota: int


class _Job(ctypes.Structure):
    """`owner` is the address of the caller's scratch memory, or 0 while the pool is free."""

    _fields_ = [
        (name, ctypes.c_int64)
        for name in ("owner", "task", "arguments", "count", "threads", "grain", "unclaimed", "unfinished", "give_way")
    ]


class _Shared:
    """Emits atomic accesses to a job."""

    def __init__(self, job: Value) -> None:
        self.f, self.job = job.function, job

    def _field(self, name: str) -> Value:
        return self.f.emit("gep", self.job, [I64(getattr(_Job, name).offset // 8)], source_etype=I64)

    def read(self, name: str) -> Value:
        return self.f.emit("load_atomic", self._field(name), "acquire", 8, typ=I64)

    def update(self, operation: str, name: str, value: Value | int) -> Value:
        return self.f.emit("atomic_rmw", operation, self._field(name), self.f.constant(value), "acq_rel")

    def swapped(self, name: str, old: Value, new: Value) -> Value:
        return self.f.emit(
            "extract_value", self.f.emit("cmpxchg", self._field(name), old, new, "acq_rel", "acquire"), 1
        )


def _emit_serve(module: Any) -> Any:
    """`serve(job, rank, scratch, quota)` runs up to `quota` tasks. Rank 0 is the caller, who waits for the last."""
    with Function(module, "serve", [POINTER, I64, I64, I64], I64) as f:
        job, (rank, scratch, quota) = _Shared(f.arguments[0]), f.arguments[1:]
        ran, idle = Variable(f.constant(0)), Variable(f.constant(0))
        with f.loop(0, 1, step=0):
            left = job.read("unclaimed")
            for has_work in f.either((left > 0) & (rank < job.read("threads"))):
                if has_work:
                    with f.when(ran.get() >= quota):
                        f.emit("ret", I64(_PAUSED))
                    claimed = left.at_most(job.read("grain"))
                    with f.when(job.swapped("unclaimed", left, left - claimed)):
                        # The job cannot end or change while these tasks are unfinished.
                        task, arguments, first = job.read("task"), job.read("arguments"), job.read("count") - left
                        with f.loop(first, first + claimed) as index:
                            f.call_address(task, arguments, index, scratch)
                        job.update("sub", "unfinished", claimed)
                        ran.set(ran.get() + claimed)
                        idle.set(f.constant(0))
                else:
                    with f.when((rank < 1) & (job.read("unfinished") < 1)):
                        job.update("xchg", "owner", 0)
                        f.emit("ret", I64(_DONE))
                    with f.when((rank > 0) & (idle.get() > _IDLE_POLLS)):
                        f.emit("ret", I64(_DONE))
                    idle.set(idle.get() + 1)
                    f.call_address(job.read("give_way"))
        f.emit("unreachable")
    return f.raw


@cache
def _source() -> str:
    module = new_module("pool")
    serve = _emit_serve(module)
    with Function(module, "offer", [POINTER, POINTER, I64, I64], I64) as f:
        job, (terms, arguments, scratch) = _Shared(f.arguments[0]), f.arguments[1:]
        words = Pointer(terms, DType.i64)
        task, count, threads, grain, quota = ((words + index).load(DType.i64) for index in range(len(Terms._fields)))
        with f.when(job.swapped("owner", f.constant(0), scratch)):
            fields = {"task": task, "arguments": arguments, "threads": threads, "grain": grain, "count": count}
            for name, value in (*fields.items(), ("unfinished", count), ("unclaimed", count)):  # which publishes them
                job.update("xchg", name, value)
            f.emit("ret", f.emit("call", serve, [job.job.raw, I64(0), scratch.raw, quota.raw]))
        f.emit("ret", I64(_TAKEN))
    with Function(module, "alone", [I64] * 5, I64) as f:
        task, arguments, start, stop, scratch = f.arguments
        with f.loop(start, stop) as index:
            f.call_address(task, arguments, index, scratch)
        f.emit("ret", I64(_DONE))
    return str(module)


@cache
def _native(name: str, words: int) -> Any:
    return ctypes.CFUNCTYPE(ctypes.c_int, *[ctypes.c_void_p] * words)(jit.address_of(name, _source()))


class _Seat(threading.local):
    def __init__(self) -> None:
        self.memory = aligned_bytes(SCRATCH_BYTES)
        self.scratch = self.memory.ctypes.data


class _Pool:
    def __init__(self) -> None:
        self.job = _Job(give_way=system.yield_address())
        self.address = ctypes.addressof(self.job)
        self.hiring = threading.RLock()
        self.alarms: list[SimpleQueue[bool]] = []  # a worker sleeps on its own

    def _hire(self, workers: int) -> None:
        while len(self.alarms) < workers:
            with self.hiring:
                rank, alarm = len(self.alarms) + 1, SimpleQueue[bool]()
                if rank <= workers:
                    threading.Thread(
                        target=self._work, args=[rank, alarm], name=f"tilewright-{rank}", daemon=True
                    ).start()
                    self.alarms.append(alarm)

    def _work(self, rank: int, alarm: SimpleQueue[bool]) -> None:
        while alarm.get():
            _native("serve", 4)(self.address, rank, _seat.scratch, _NO_QUOTA)

    def share(self, terms: bytes, arguments: bytes, workers: int, quota: int) -> bool:
        """False, with nothing run, if another caller has the pool."""
        job, scratch = self.job, _seat.scratch
        if len(self.alarms) < workers:
            self._hire(workers)
        for alarm in self.alarms[:workers]:
            if alarm.empty():
                alarm.put(True)
        try:
            state = _native("offer", 4)(self.address, terms, arguments, scratch)
            while state == _PAUSED:
                state = _native("serve", 4)(self.address, 0, scratch, quota)
        except BaseException:
            # Workers still hold the operands' addresses: turn what is left into no-ops, and wait.
            # The arguments tell this call from one that a signal handler interrupted in order to make it.
            if job.owner == scratch and job.arguments == ctypes.cast(arguments, ctypes.c_void_p).value:  # type: ignore[arg-type]
                job.task = job.give_way
                _native("serve", 4)(self.address, 0, scratch, _NO_QUOTA)
            raise
        return bool(state == _DONE)


_seat, _pool = _Seat(), _Pool()
system.around_fork(before=lambda: None, parent=lambda: None, child=lambda: _Pool.__init__(_pool))


def runner(terms: Terms) -> Callable[[bytes], None]:
    """What runs the tasks on a block of arguments."""
    task, count, threads, _, quota = terms
    packed, workers = struct.pack(f"{len(terms)}q", *terms), min(threads, count) - 1
    alone, starts = _native("alone", 5), range(0, count, quota)

    def run(arguments: bytes) -> None:
        # When another caller has the pool, the cores are busy anyway.
        if workers < 1 or not _pool.share(packed, arguments, workers, quota):
            for start in starts:
                alone(task, arguments, start, min(start + quota, count), _seat.scratch)

    return run
