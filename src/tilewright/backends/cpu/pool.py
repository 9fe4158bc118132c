"""The thread pool. A job is numbered tasks, which the caller and the workers claim one at a time.

A task is `void task(arguments, index, scratch)`. Workers poll in native code for a short while after
each job and then sleep in Python. A worker that wakes late does no harm: the caller takes its share.
"""

import ctypes
import threading
from functools import cache
from typing import Any

from tilewright.backends.cpu import jit
from tilewright.backends.cpu.ir import I64, POINTER, Function, Value, Variable, new_module
from tilewright.hardware import system
from tilewright.runtime.arrays import aligned_bytes

SCRATCH_BYTES = 15 << 20  # for each thread; pages that no kernel touches are never committed
_IDLE_POLLS = 1000  # each yields the processor; together they take some hundreds of microseconds


class _Job(ctypes.Structure):
    _fields_ = [
        (name, ctypes.c_int64)
        for name in ("task", "arguments", "count", "threads", "offer", "unclaimed", "unfinished", "give_way")
    ]


def _serve_source() -> str:
    """`serve(job, rank, scratch, quota)` runs up to `quota` tasks. It returns 1 if there may be more to do.

    Rank 0 is the caller, who publishes the job's `offer` and waits for the last task to end.
    """
    module = new_module("pool")
    with Function(module, "serve", [POINTER, I64, POINTER, I64], I64) as f:
        job, rank, scratch, quota = f.arguments

        def field(name: str) -> Value:
            return f.emit("gep", job, [I64(getattr(_Job, name).offset // 8)], source_etype=I64)

        def read(name: str) -> Value:
            return f.emit("load_atomic", field(name), "acquire", 8, typ=I64)

        def update(operation: str, name: str, value: Value) -> Value:
            return f.emit("atomic_rmw", operation, field(name), value, "acq_rel")

        is_caller = rank < 1
        with f.when(is_caller):
            update("add", "unclaimed", update("xchg", "offer", f.constant(0)))
        ran, idle = Variable(f.constant(0)), Variable(f.constant(0))
        with f.loop(0, 1, step=0):
            left = read("unclaimed")
            for has_work in f.either((left > 0) & (rank < read("threads"))):
                if has_work:
                    claim = f.emit("cmpxchg", field("unclaimed"), left, left - 1, "acq_rel", "acquire")
                    with f.when(f.emit("extract_value", claim, 1)):
                        # The job cannot end or change while this task is unfinished.
                        f.call_address(read("task"), read("arguments"), read("count") - left, scratch)
                        update("sub", "unfinished", f.constant(1))
                        ran.set(ran.get() + 1)
                        idle.set(f.constant(0))
                    with f.when(ran.get() >= quota):
                        f.emit("ret", (read("unfinished") > 0).convert("zext", I64))
                else:
                    with f.when(is_caller.select(read("unfinished") < 1, idle.get() > _IDLE_POLLS)):
                        f.emit("ret", I64(0))
                    idle.set(idle.get() + 1)
                    f.call_address(read("give_way"))
        f.emit("unreachable")
    return str(module)


@cache
def _serve() -> Any:
    signature = ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.c_void_p, ctypes.c_int64, ctypes.c_void_p, ctypes.c_int64)
    return signature(jit.address_of("serve", _serve_source()))


class _Seat(threading.local):
    """What each thread owns: scratch memory, and a job for the times when it works alone."""

    def __init__(self) -> None:
        self.memory = aligned_bytes(SCRATCH_BYTES)
        self.scratch = self.memory.ctypes.data
        self.job = _Job(give_way=system.yield_address())


class _Pool:
    def __init__(self) -> None:
        self.job = _Job(give_way=system.yield_address())
        self.in_use = threading.Lock()
        self.alarms: list[threading.Lock] = []  # a worker sleeps by acquiring its own

    def wake(self, workers: int) -> None:
        while len(self.alarms) < workers:
            self.alarms.append(threading.Lock())
            rank = len(self.alarms)
            threading.Thread(target=self._work, args=[rank], name=f"tilewright-{rank}", daemon=True).start()
        for alarm in self.alarms[:workers]:
            if alarm.locked():
                alarm.release()

    def _work(self, rank: int) -> None:
        while self.alarms[rank - 1].acquire():
            _serve()(ctypes.byref(self.job), rank, _seat.scratch, 1 << 62)


_seat, _pool = _Seat(), _Pool()
system.around_fork(before=lambda: None, parent=lambda: None, child=lambda: _Pool.__init__(_pool))


def run(task: int, arguments: bytes, count: int, threads: int, quota: int) -> None:
    """Runs tasks 0 to `count` − 1. After each `quota` of its own, the caller lets Python see a Ctrl-C."""
    serve = _serve()
    # When another caller has the pool, the cores are busy anyway.
    shared = threads > 1 and _pool.in_use.acquire(blocking=False)
    job = _pool.job if shared else _seat.job
    try:
        job.task, job.arguments = task, ctypes.cast(arguments, ctypes.c_void_p).value  # type: ignore[arg-type]
        job.threads, job.count = threads, count
        job.offer = job.unfinished = count
        if shared:
            _pool.wake(threads - 1)
        while serve(ctypes.byref(job), 0, _seat.scratch, quota):
            pass
    except BaseException:
        # Workers still hold the operands' addresses: turn what is left into no-ops, and wait.
        job.task, job.offer = job.give_way, job.offer and job.unfinished
        serve(ctypes.byref(job), 0, _seat.scratch, 1 << 62)
        raise
    finally:
        if shared:
            _pool.in_use.release()
