"""From commands to something to call. It needs none of the planners, so a saved model loads without them."""

import os
import struct
import subprocess
import sys
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from msgspec import msgpack

from tilewright.backends.cpu import jit, launcher, pool
from tilewright.backends.cpu.arguments import TASK_SYMBOL
from tilewright.backends.cpu.launcher import Patch
from tilewright.hardware.host import host_cpu
from tilewright.hardware.machine import Cpu
from tilewright.ops.tensor import round_up
from tilewright.planning.schedule import Command, Kernel
from tilewright.runtime import cache

LINE_BYTES = 64  # the workspace is used from its first whole cache line on
_SOURCES_A_PROCESS = 6  # starting one takes as long as compiling two or three


def _bound(form: tuple[Any, ...], terms: pool.Terms, offsets: Sequence[int], words: Sequence[int]) -> Kernel:
    _, slots, count = form
    run, pack = pool.runner(terms), struct.Struct(f"{len(slots)}Q{count}d").pack
    fixed, places = struct.pack(f"{len(words)}q", *words), list(zip(slots, offsets, strict=True))
    return lambda addresses, scalars, _: run(pack(*[addresses[s] + at for s, at in places], *scalars[:count]) + fixed)


def _brief(command: Command) -> launcher.BriefJob:
    (tensors, slots, count), (_, _, words) = command.form, command.numbers
    patches = [Patch(tensors, LINE_BYTES) if slot < 0 else Patch(slot, 1) for slot in slots]
    patches += [Patch(index, launcher.SCALAR) for index in range(count)]
    return launcher.BriefJob(patches, len(words))


def link(commands: Sequence[Command], device: int) -> Callable[[Sequence[Any]], Kernel]:
    """What makes a kernel from a value for each command's `numbers`."""
    host_cpu()  # asks the system for AMX, which a saved model may use
    tasks = [jit.address_of(TASK_SYMBOL, command.source) for command in commands]
    script = launcher.Script([*map(_brief, commands)])

    def bind(numbers: Sequence[Any]) -> Kernel:
        jobs = [(pool.Terms(task, *terms), at, words) for task, (terms, at, words) in zip(tasks, numbers, strict=True)]
        if all(terms.tasks <= terms.quota for terms, _, _ in jobs):
            return script.kernel(jobs)
        kernels = [_bound(command.form, *job) for command, job in zip(commands, jobs, strict=True)]
        if len(kernels) == 1:  # the workspace only carries data from one launch to another
            return kernels[0]

        def run(addresses: tuple[int, ...], scalars: tuple[float, ...], stream: int) -> None:
            addresses = (*addresses, round_up(addresses[commands[0].form[0]], LINE_BYTES))
            for each in kernels:
                each(addresses, scalars, stream)

        return run

    return bind


def _in_a_process(sources: Sequence[str]) -> None:
    """llvmlite lets one thread into LLVM at a time. What a process fails to bring is compiled here afterwards."""
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    command = [sys.executable, "-m", __name__]
    done = subprocess.run(command, input=msgpack.encode(sources), capture_output=True, env=environment, check=False)
    if done.returncode == 0:
        cache.provide(msgpack.decode(done.stdout))


def is_compiled(machine: Cpu, source: str) -> bool:
    return cache.find(source, jit.target()) is not None


def compile_all(sources: Sequence[str], machine: Cpu, advance: Callable[[int], object]) -> dict[str, bytes]:
    """The binaries that these need, by their keys in the cache."""
    target, cores = jit.target(), host_cpu().cores
    missing = [source for source in sources if not is_compiled(machine, source)]
    advance(len(sources) - len(missing))
    count = len(missing) // _SOURCES_A_PROCESS
    if min(count, cores) > 1 and sys.executable:
        batches = [missing[first::count] for first in range(count)]
        with ThreadPoolExecutor(cores) as threads:
            for batch, _ in zip(batches, threads.map(_in_a_process, batches), strict=True):
                advance(len(batch))
    else:
        for source in missing:
            jit.binary(source)
            advance(1)
    return {cache.key_of(each, target): jit.binary(each) for each in (*sources, pool.source(), launcher.source())}


if __name__ == "__main__":
    _sources = msgpack.decode(sys.stdin.buffer.read())
    sys.stdout.buffer.write(msgpack.encode({cache.key_of(each, jit.target()): jit.binary(each) for each in _sources}))
