"""The thread pool. A job is numbered tasks, dealt out in equal runs to the caller and the workers.

A task is `void task(arguments, index, scratch)`. Each thread claims its own run first, `grain` tasks at a time, and
then steals from the others'. So a thread meets the same data in each call, and finds it in its own cache, while a
worker that wakes late does no harm. Workers never leave native code: they poll for a short while after each job, and
then sleep on a semaphore. The pool is taken, filled and given back there too, so that a KeyboardInterrupt cannot fall
between those steps.
"""

import ctypes
import struct
import threading
from collections.abc import Callable
from functools import cache
from typing import Any, NamedTuple

from tilewright.backends.cpu import jit
from tilewright.backends.cpu.ir import I64, POINTER, Function, Value, Variable, new_module
from tilewright.backends.cpu.memory import Pointer
from tilewright.dtypes import DType
from tilewright.hardware import system
from tilewright.runtime.arrays import aligned_bytes

SCRATCH_BYTES = 15 << 20  # for each thread; pages that no kernel touches are never committed
SPARE_BYTES = 1 << 20  # after those, for a task that calls others
BAND_BYTES = 4 << 20  # and last, for rows that wait to be quantised
_MOST_THREADS = 1024
_SPINS, _IDLE_POLLS = 4000, 500  # each poll spins and then yields; together they take about a millisecond
_DONE, _PAUSED, TAKEN = range(3)
_NO_QUOTA = 1 << 62

# The pool's memory is blocks of words, far enough apart that a write to one disturbs no reader of another:
# the job, what its threads write as they go, and then a seat for each thread.
_BLOCK_WORDS, _FIRST_SEAT = 16, 2
_JOB = {name: word for word, name in enumerate(["task", "arguments", "threads", "grain", "yield", "sleep", "wake"])}
_JOB |= {"unfinished": _BLOCK_WORDS, "owner": _BLOCK_WORDS + 1}  # the caller's scratch address, or 0 if it is free
_SEAT = {"unclaimed": 0, "end": 1, "asleep": 2, "semaphore": 8}


class Terms(NamedTuple):
    """Tasks 0 to `tasks` − 1 run. After each `quota` of its own, the caller lets Python see a Ctrl-C."""

    task: int
    tasks: int
    threads: int
    grain: int
    quota: int

    @property
    def team(self) -> int:
        return min(self.threads, self.tasks, _MOST_THREADS)

    def uninterrupted(self) -> "Terms":
        return Terms(self.task, self.tasks, self.team, self.grain, _NO_QUOTA)


class _Shared(NamedTuple):
    """Emits atomic accesses to the words of the job, or of a seat."""

    start: Value
    words: dict[str, int]

    def address(self, name: str) -> Value:
        return (Pointer(self.start, DType.i64) + self.words[name]).address

    def seat(self, rank: Value) -> "_Shared":
        return _Shared((Pointer(self.start, DType.i64) + (rank + _FIRST_SEAT) * _BLOCK_WORDS).address, _SEAT)

    def read(self, name: str) -> Value:
        return self.start.function.emit("load_atomic", self.address(name), "seq_cst", 8, typ=I64)

    def write(self, name: str, value: Value | int) -> None:
        f, address = self.start.function, self.address(name)
        address.raw.type = I64.as_pointer()  # llvmlite checks the pointee of an atomic store
        f.emit("store_atomic", f.constant(value), address, "release", 8)

    def update(self, operation: str, name: str, value: Value | int) -> Value:
        f = self.start.function
        return f.emit("atomic_rmw", operation, self.address(name), f.constant(value), "seq_cst")

    def swapped(self, name: str, old: Value, new: Value) -> Value:
        f = self.start.function
        return f.emit("extract_value", f.emit("cmpxchg", self.address(name), old, new, "acq_rel", "acquire"), 1)


def _emit_claims(job: _Shared, rank: Value, scratch: Value, quota: Value) -> None:
    """Runs the tasks that are left at each seat, from this thread's own on. Past `quota`, the function returns."""
    f, threads = rank.function, job.read("threads")
    ran = Variable(f.constant(0))
    with f.loop(rank, rank + threads) as turn:
        seat, is_empty = job.seat((turn < threads).select(turn, turn - threads)), Variable(f.constant(0))
        with f.loop_while(lambda: is_empty.get() < 1):
            left = seat.read("unclaimed")
            is_empty.set((left < 1).convert("zext", I64))
            with f.when(left > 0):
                with f.when(ran.get() >= quota):
                    f.emit("ret", I64(_PAUSED))
                claimed = left.at_most(job.read("grain"))
                with f.when(seat.swapped("unclaimed", left, left - claimed)):
                    # The job cannot end or change while these tasks are unfinished.
                    task, arguments, first = job.read("task"), job.read("arguments"), seat.read("end") - left
                    with f.loop(first, first + claimed) as index:
                        f.call_address(task, arguments, index, scratch)
                    job.update("sub", "unfinished", claimed)
                    ran.set(ran.get() + claimed)


def _emit_wait(job: _Shared, must_wait: Callable[[], Value]) -> None:
    """Spins for a moment, and then yields the processor. What happens during a yield is seen a microsecond late."""
    f = job.start.function
    spins = Variable(f.constant(0))
    with f.loop_while(lambda: must_wait() & (spins.get() < _SPINS)):
        spins.set(spins.get() + 1)
    with f.when(must_wait()):
        f.call_address(job.read("yield"))


def _emit_work(module: Any) -> None:
    """`work(job, rank, scratch)` is a worker's whole life."""
    with Function(module, "work", [POINTER, I64, I64], I64) as f:
        job, (rank, scratch) = _Shared(f.arguments[0], _JOB), f.arguments[1:]
        seat, idle = job.seat(rank), Variable(f.constant(0))
        with f.loop(0, 1, step=0):
            with f.when(seat.read("unclaimed") > 0):
                _emit_claims(job, rank, scratch, f.constant(_NO_QUOTA))
                idle.set(f.constant(0))
            _emit_wait(job, lambda: seat.read("unclaimed") < 1)
            idle.set(idle.get() + 1)
            with f.when(idle.get() > _IDLE_POLLS):
                seat.update("xchg", "asleep", 1)
                with f.when(seat.read("unclaimed") < 1):  # a caller who came before the flag was up will not wake us
                    f.call_address(job.read("sleep"), seat.address("semaphore"))
                seat.write("asleep", 0)
                idle.set(f.constant(0))
        f.emit("unreachable")


def _emit_serve(module: Any) -> Any:
    """`serve(job, scratch, quota)` is the caller's part: up to `quota` tasks, or else all and the wait for them."""
    with Function(module, "serve", [POINTER, I64, I64], I64) as f:
        job, (scratch, quota) = _Shared(f.arguments[0], _JOB), f.arguments[1:]
        _emit_claims(job, f.constant(0), scratch, quota)
        with f.loop_while(lambda: job.read("unfinished") > 0):
            _emit_wait(job, lambda: job.read("unfinished") > 0)
        job.write("owner", 0)
        f.emit("ret", I64(_DONE))
    return f.raw


def _emit_offer(module: Any, serve: Any) -> None:
    """`offer(job, terms, arguments, scratch)` takes the pool if it is free, deals out the tasks, and serves."""
    with Function(module, "offer", [POINTER, POINTER, I64, I64], I64) as f:
        job, (terms, arguments, scratch) = _Shared(f.arguments[0], _JOB), f.arguments[1:]
        words = Pointer(terms, DType.i64)
        task, count, threads, grain, quota = ((words + index).load(DType.i64) for index in range(len(Terms._fields)))
        with f.when(job.swapped("owner", f.constant(0), scratch)):
            fields = {"task": task, "arguments": arguments, "threads": threads, "grain": grain, "unfinished": count}
            for name, value in fields.items():
                job.write(name, value)
            each, rest = count // threads, count % threads
            with f.loop(0, threads) as rank:
                job.seat(rank).write("end", (rank + 1) * each + rest.at_most(rank + 1))
                job.seat(rank).write("unclaimed", each + (rank < rest).convert("zext", I64))  # which publishes the job
            f.emit("fence", "seq_cst")
            with f.loop(1, threads) as rank:
                seat = job.seat(rank)
                with f.when(seat.read("asleep") > 0), f.when(seat.update("xchg", "asleep", 0) > 0):
                    f.call_address(job.read("wake"), seat.address("semaphore"))
            f.emit("ret", f.emit("call", serve, [job.start.raw, scratch.raw, quota.raw]))
        f.emit("ret", I64(TAKEN))


@cache
def source() -> str:
    module = new_module("pool")
    _emit_work(module)
    _emit_offer(module, _emit_serve(module))
    with Function(module, "alone", [I64] * 5, I64) as f:
        task, arguments, start, stop, scratch = f.arguments
        with f.loop(start, stop) as index:
            f.call_address(task, arguments, index, scratch)
        f.emit("ret", I64(_DONE))
    return str(module)


@cache
def _native(name: str, words: int) -> Any:
    return ctypes.CFUNCTYPE(ctypes.c_int, *[ctypes.c_void_p] * words)(jit.address_of(name, source()))


class _Scratch(threading.local):
    def __init__(self) -> None:
        self.memory = aligned_bytes(SCRATCH_BYTES + SPARE_BYTES + BAND_BYTES)
        self.address = self.memory.ctypes.data


class _Pool:
    def __init__(self) -> None:
        block_bytes = 8 * _BLOCK_WORDS
        self.words = aligned_bytes((_FIRST_SEAT + _MOST_THREADS) * block_bytes, block_bytes).view("i8")
        self.words[:] = 0
        self.words[_JOB["yield"]] = system.yield_address()
        self.words[[_JOB["sleep"], _JOB["wake"]]] = system.semaphore_addresses()
        self.address, self.hiring, self.threads = self.words.ctypes.data, threading.RLock(), 1

    def hire(self, threads: int) -> None:
        work = _native("work", 3)
        with self.hiring:
            while (rank := self.threads) < threads:
                self.threads += 1  # first, so that an interrupt cannot put two workers on one seat
                system.init_semaphore(self.address + 8 * ((_FIRST_SEAT + rank) * _BLOCK_WORDS + _SEAT["semaphore"]))
                threading.Thread(target=self._work, args=[work, rank], name=f"tilewright-{rank}", daemon=True).start()

    def _work(self, work: Any, rank: int) -> None:
        work(self.address, rank, scratch.address)

    def abandon(self, arguments: bytes) -> None:
        """Workers still hold the operands' addresses: turns what is left into no-ops, and waits."""
        # The arguments tell this call from one that a signal handler interrupted in order to make it.
        ours = scratch.address, ctypes.cast(arguments, ctypes.c_void_p).value  # type: ignore[arg-type]
        if (self.words[_JOB["owner"]], self.words[_JOB["arguments"]]) == ours:
            self.words[_JOB["task"]] = self.words[_JOB["yield"]]
            _native("serve", 3)(self.address, scratch.address, _NO_QUOTA)


scratch, workers = _Scratch(), _Pool()
system.around_fork(before=lambda: None, parent=lambda: None, child=lambda: _Pool.__init__(workers))


def runner(terms: Terms) -> Callable[[bytes], None]:
    """What runs the tasks on a block of arguments."""
    task, count, _, _, quota = terms
    threads = terms.team
    packed, starts = struct.pack(f"{len(terms)}q", *terms._replace(threads=threads)), range(0, count, quota)
    alone, offer, serve = _native("alone", 5), _native("offer", 4), _native("serve", 3)

    def run_alone(arguments: bytes) -> None:
        for start in starts:
            alone(task, arguments, start, min(start + quota, count), scratch.address)

    def run_shared(arguments: bytes) -> None:
        if workers.threads < threads:
            workers.hire(threads)
        try:
            state = offer(workers.address, packed, arguments, scratch.address)
            while state == _PAUSED:
                state = serve(workers.address, scratch.address, quota)
        except BaseException:
            workers.abandon(arguments)
            raise
        if state == TAKEN:  # by another caller, so the cores are busy anyway
            run_alone(arguments)

    if threads > 1:
        return run_shared
    return run_alone if count > quota else lambda arguments: alone(task, arguments, 0, count, scratch.address)
