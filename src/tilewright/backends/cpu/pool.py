"""The thread pool. A job is numbered tasks, which the caller and the workers claim one at a time.

A task is `void task(arguments, index, scratch)`. Workers poll in native code for a short while after each job and
then sleep in Python. A worker that wakes late does no harm: the caller takes its share. The pool is taken, filled
and given back in native code, so that a KeyboardInterrupt cannot fall between those steps.
"""

import ctypes
import threading
from functools import cache
from queue import SimpleQueue
from typing import Any

from tilewright.backends.cpu import jit
from tilewright.backends.cpu.ir import I64, POINTER, Function, Value, Variable, new_module
from tilewright.hardware import system
from tilewright.runtime.arrays import aligned_bytes

SCRATCH_BYTES = 15 << 20  # for each thread; pages that no kernel touches are never committed
_IDLE_POLLS = 1000  # each yields the processor; together they take some hundreds of microseconds
_DONE, _PAUSED, _TAKEN = range(3)
_NO_QUOTA = 1 << 62


class _Job(ctypes.Structure):
    """`owner` is the address of the caller's scratch memory, or 0 while the pool is free."""

    _fields_ = [
        (name, ctypes.c_int64)
        for name in ("owner", "task", "arguments", "count", "threads", "unclaimed", "unfinished", "give_way")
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
                    with f.when(job.swapped("unclaimed", left, left - 1)):
                        # The job cannot end or change while this task is unfinished.
                        f.call_address(job.read("task"), job.read("arguments"), job.read("count") - left, scratch)
                        job.update("sub", "unfinished", 1)
                        ran.set(ran.get() + 1)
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
    with Function(module, "offer", [POINTER, *[I64] * 6], I64) as f:
        job, (task, arguments, count, threads, scratch, quota) = _Shared(f.arguments[0]), f.arguments[1:]
        with f.when(job.swapped("owner", f.constant(0), scratch)):
            fields = {"task": task, "arguments": arguments, "threads": threads, "count": count, "unfinished": count}
            for name, value in (*fields.items(), ("unclaimed", count)):  # the last one publishes the others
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

    def _wake(self, workers: int) -> None:
        while len(self.alarms) < workers:
            with self.hiring:
                rank, alarm = len(self.alarms) + 1, SimpleQueue[bool]()
                if rank <= workers:
                    threading.Thread(
                        target=self._work, args=[rank, alarm], name=f"tilewright-{rank}", daemon=True
                    ).start()
                    self.alarms.append(alarm)
        for alarm in self.alarms[:workers]:
            if alarm.empty():
                alarm.put(True)

    def _work(self, rank: int, alarm: SimpleQueue[bool]) -> None:
        while alarm.get():
            _native("serve", 4)(self.address, rank, _seat.scratch, _NO_QUOTA)

    def share(self, task: int, arguments: bytes, count: int, threads: int, quota: int) -> bool:
        """False, with nothing run, if another caller has the pool."""
        job, scratch, serve = self.job, _seat.scratch, _native("serve", 4)
        self._wake(threads - 1)
        try:
            state = _native("offer", 7)(self.address, task, arguments, count, threads, scratch, quota)
            while state == _PAUSED:
                state = serve(self.address, 0, scratch, quota)
        except BaseException:
            # Workers still hold the operands' addresses: turn what is left into no-ops, and wait.
            # The arguments tell this call from one that a signal handler interrupted in order to make it.
            if job.owner == scratch and job.arguments == ctypes.cast(arguments, ctypes.c_void_p).value:  # type: ignore[arg-type]
                job.task = job.give_way
                serve(self.address, 0, scratch, _NO_QUOTA)
            raise
        return bool(state == _DONE)


_seat, _pool = _Seat(), _Pool()
system.around_fork(before=lambda: None, parent=lambda: None, child=lambda: _Pool.__init__(_pool))


def run(task: int, arguments: bytes, count: int, threads: int, quota: int) -> None:
    """Runs tasks 0 to `count` − 1. After each `quota` of its own, the caller lets Python see a Ctrl-C."""
    # When another caller has the pool, the cores are busy anyway.
    if threads > 1 and count > 1 and _pool.share(task, arguments, count, threads, quota):
        return
    alone, start = _native("alone", 5), 0
    while count - start > quota:
        alone(task, arguments, start, start + quota, _seat.scratch)
        start += quota
    alone(task, arguments, start, count, _seat.scratch)
