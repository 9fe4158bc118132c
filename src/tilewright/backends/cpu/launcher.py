"""Runs a brief kernel's jobs in one call of a built-in function, which is generated too.

A kernel leaves the interpreter's code and data cold, and packing arguments and calling through ctypes then take
several microseconds for each job: as long as a small product.

A script is 64-bit words: a header, the patches, and a body. For each job the body has its length, its terms and its
block of arguments. A call copies the body to the stack, and the patches put addresses and scalars into it.
"""

import ctypes
import struct
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any, NamedTuple

from tilewright.backends.cpu import jit, pool
from tilewright.backends.cpu.ir import F64, I64, POINTER, VOID, Function, Value, Variable, new_module
from tilewright.backends.cpu.memory import Pointer
from tilewright.dtypes import DType
from tilewright.planning.schedule import Kernel

SCALAR = 0  # the alignment that marks a patch as a scalar's
_METH_FASTCALL = 0x80
_HEADER_WORDS, _PATCH_WORDS, _TERMS = 3, 4, len(pool.Terms._fields)


class Patch(NamedTuple):
    """The address in a `slot`, rounded up to `alignment` and then moved by an offset; or the scalar of that number."""

    slot: int
    alignment: int


class BriefJob(NamedTuple):
    """Its block of arguments is the `patches`, with addresses before scalars, and then so many `words`."""

    patches: Sequence[Patch]
    words: int


class _MethodDef(ctypes.Structure):
    _fields_ = (("name", ctypes.c_char_p), ("call", ctypes.c_void_p), ("flags", ctypes.c_int), ("doc", ctypes.c_char_p))


def _words(start: Pointer, count: int) -> list[Value]:
    return [(start + index).load(DType.i64) for index in range(count)]


def _emit_patch(patch: Pointer, body: Pointer, addresses: Value, scalars: Value) -> None:
    f, (position, slot, alignment, offset) = addresses.function, _words(patch, _PATCH_WORDS)
    item = f.call_named("PySequence_GetItem", I64, (alignment > SCALAR).select(addresses, scalars), slot)
    with f.when(item < 1):
        f.emit("ret", I64(0))
    for is_address in f.either(alignment > SCALAR):
        if is_address:
            address = f.call_named("PyLong_AsLongLong", I64, item)
            (body + position).store(((address + alignment - 1) & (alignment * -1)) + offset)
        else:
            (body + position).to(DType.f64).store(f.call_named("PyFloat_AsDouble", F64, item))
    f.call_named("Py_DecRef", VOID, item)


@cache
def source() -> str:
    """`launch(script, (addresses, scalars, pool, scratch))`, as Python calls it. It returns null after an error."""
    with Function(new_module("launcher"), "launch", [I64, POINTER, I64], I64) as f:
        script = Pointer(f.call_named("PyBytes_AsString", POINTER, f.arguments[0]), DType.i64)
        addresses, scalars, *numbers = _words(Pointer(f.arguments[1], DType.i64), 4)
        job, scratch = (f.call_named("PyLong_AsLongLong", I64, number) for number in numbers)
        offer, patches, length = _words(script, _HEADER_WORDS)
        body = Pointer(f.emit("alloca", I64, length), DType.i64)
        with f.loop(0, length) as word:
            (body + word).store((script + _HEADER_WORDS + patches * _PATCH_WORDS + word).load(DType.i64))
        with f.loop(0, patches) as patch:
            _emit_patch(script + _HEADER_WORDS + patch * _PATCH_WORDS, body, addresses, scalars)
        with f.when(f.call_named("PyErr_Occurred", I64) > 0):
            f.emit("ret", I64(0))

        thread, position = f.call_named("PyEval_SaveThread", I64), Variable(f.constant(0))
        with f.loop_while(lambda: position.get() < length):
            start = body + position.get()
            job_words, task, tasks, threads = _words(start, 4)
            arguments, is_alone = (start + 1 + _TERMS).address, Variable(threads < 2)
            with f.when(threads > 1):
                state = f.call_address(offer, job, (start + 1).address, arguments, scratch, result=I64)
                is_alone.set(state.compare("==", pool.TAKEN))
            with f.when(is_alone.get()), f.loop(0, tasks) as index:
                f.call_address(task, arguments, index, scratch)
            position.set(position.get() + job_words)
        f.call_named("PyEval_RestoreThread", VOID, thread)
        f.emit("ret", f.call_named("PyBool_FromLong", I64, f.constant(1)))
    return f.source


@cache
def _binder() -> tuple[Callable[[bytes], Any], int]:
    """What makes the built-in function of a script, and the address of the pool's `offer`."""
    method = _MethodDef(b"launch", jit.address_of("launch", source()), _METH_FASTCALL, None)
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(method))  # the functions point to it, and do not own it
    signature = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.c_void_p, ctypes.py_object, ctypes.c_void_p)
    new, definition = signature(("PyCFunction_NewEx", ctypes.pythonapi)), ctypes.addressof(method)
    return lambda script: new(definition, script, None), jit.address_of("offer", pool.source())


class Script:
    """Laid out once, as a model that meets a new shape has only its numbers to fill in."""

    def __init__(self, jobs: Sequence[BriefJob]) -> None:
        patches, body = list[int](), list[int]()
        first_of_body = _HEADER_WORDS + _PATCH_WORDS * sum(len(job.patches) for job in jobs)
        self._places: list[tuple[slice, slice, slice]] = []  # of each job's terms, offsets and words
        for job in jobs:
            start, first_patch = first_of_body + len(body), _HEADER_WORDS + len(patches)
            body += [1 + _TERMS + len(job.patches) + job.words, *[0] * _TERMS]
            for patch in job.patches:
                patches += [len(body), *patch, 0]
                body.append(0)
            body += [0] * job.words
            addresses, stop = sum(patch.alignment != SCALAR for patch in job.patches), first_of_body + len(body)
            offsets = slice(first_patch + _PATCH_WORDS - 1, first_patch + _PATCH_WORDS * addresses, _PATCH_WORDS)
            self._places.append((slice(start + 1, start + 1 + _TERMS), offsets, slice(stop - job.words, stop)))
        self._bind, offer = _binder()
        self._words = [offer, len(patches) // _PATCH_WORDS, len(body), *patches, *body]
        self._pack = struct.Struct(f"{len(self._words)}q").pack

    def kernel(self, jobs: Sequence[tuple[pool.Terms, Sequence[int], Sequence[int]]]) -> Kernel:
        """From each job's terms, the offsets of its addresses, and its words. Ctrl-C takes effect when all have run."""
        script, threads = self._words.copy(), 1
        for (terms, offsets, words), (of_terms, of_offsets, of_words) in zip(jobs, self._places, strict=True):
            terms = terms.uninterrupted()
            script[of_terms], script[of_offsets], script[of_words] = terms, offsets, words
            threads = max(threads, terms.threads)
        launch, workers, scratch = self._bind(self._pack(*script)), pool.workers, pool.scratch

        def run(addresses: tuple[int, ...], scalars: tuple[float, ...], stream: int) -> None:
            if workers.threads < threads:
                workers.hire(threads)
            launch(addresses, scalars, workers.address, scratch.address)

        return run
