"""The stock models under torch.compile, frozen: in bf16 beside Inductor on a GPU, or in fp32 beside eager on the CPU.

    [DEVICE=cpu] python benchmarks/torch_models.py [--max-autotune] [CASE...]

Each model has its own process and empty caches. On a GPU, as many as fit compile side by side and then take turns, and
a run is one replay of a CUDA graph that holds the whole call. --max-autotune gives Inductor the better of two modes.
"""

import multiprocessing
import os
import sys
import tempfile
import time
from contextlib import ExitStack, contextmanager, suppress
from functools import partial

import torch
from stock_models import CASES, ON_GPU, build
from torch._inductor import config as inductor_config
from torch._inductor.kernel.conv import aten_convolution
from torch._inductor.runtime.benchmarking import benchmarker
from torch._inductor.runtime.compile_tasks import _set_triton_ptxas_path
from torch._inductor.select_algorithm import extern_kernels

from tilewright.bench.contest import PAUSE_SECONDS
from tilewright.bench.markdown import heading, ratio, row
from tilewright.frontends.pytorch.backend import backend
from tilewright.report.units import duration
from tilewright.runtime.timing import host_stopwatch, interleaved_medians

BYTES_FOR_A_MODEL = 8 << 30  # on average, with all its contenders
MODES = ["default", "max-autotune-no-cudagraphs"] if "--max-autotune" in sys.argv else ["default"]
COLUMNS = "Model", "Tilewright", "Over eager", "Cold compile", "Error"
INDUCTOR_COLUMNS = "Over Inductor", "Its better mode", "Its cold compile", "Its error"


def graph_stopwatch(call, replays=4):
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        call()

    def measure():
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        graph.replay()
        start.record()
        for _ in range(replays):
            graph.replay()
        end.record()
        end.synchronize()
        return start.elapsed_time(end) / 1e3 / replays

    return measure


class Turns:
    """cuDNN and Inductor pick kernels by timing them, for which they must have the GPU to themselves."""

    def __init__(self, lock):
        self.lock, self.waited = lock, 0
        timed = self.taken_by(benchmarker.benchmark_gpu)

        def warmed_and_timed(kernel, *args, **kwargs):
            kernel()  # its first call compiles it, which would hold up everybody for a second
            return timed(kernel, *args, **kwargs)

        benchmarker.benchmark_gpu = warmed_and_timed
        extern_kernels.convolution = self.taken_by(aten_convolution.to_callable())

    def taken_by(self, function):
        def in_turn(*args, **kwargs):
            start = time.perf_counter()
            with self.lock:
                self.waited += time.perf_counter() - start
                return function(*args, **kwargs)

        return in_turn

    def first_call(self, call):
        """Its time, without the waits for a turn."""
        start = time.perf_counter() - self.waited
        call().cpu()
        return f"{time.perf_counter() - self.waited - start:.1f} s"


def contenders(name):
    """The result in fp32, and the calls of eager mode, of ours and of Inductor's modes."""
    model, call = build(name)
    expected = call(model)
    torch.backends.cudnn.benchmark = inductor_config.freezing = True
    model.to(torch.bfloat16 if ON_GPU else torch.float32)
    torch.cuda.empty_cache()
    torch.compile(torch.sin, backend="aot_eager")(expected).cpu()  # no contender pays for importing Dynamo
    ours = torch.compile(model, backend=backend, options={"freeze": True})
    peers = [torch.compile(model, mode=mode) for mode in MODES] if ON_GPU else []
    return expected, [partial(call, run) for run in (model, ours, *peers)]


@contextmanager
def workers_yield_afterwards():
    """Autotuning would take every core from the other models' compiles, which are being timed."""
    own_group = os.getpgrp()
    os.setpgid(0, 0)
    yield
    os.setpgid(0, own_group)  # which leaves the workers behind
    with suppress(ProcessLookupError):
        os.setpriority(os.PRIO_PGRP, os.getpid(), 19)


def compare(name, all_built, lock):
    try:
        expected, calls = contenders(name)
    finally:
        all_built.wait()  # as building a model keeps the GPU busy
    turns = Turns(lock)
    turns.taken_by(turns.first_call)(calls[0])
    with workers_yield_afterwards():
        our_compile, *their_compile = map(turns.first_call, calls[1:3])
    for tuned in calls[3:]:
        turns.first_call(tuned)
    with lock:
        _, our_error, *their_errors = (f"{(each() - expected).norm() / expected.norm():.0e}" for each in calls)
        stopwatch = graph_stopwatch if ON_GPU else partial(host_stopwatch, pause=PAUSE_SECONDS)
        eager, own, *theirs = interleaved_medians(list(map(stopwatch, calls)), 7 if ON_GPU else 5)
        cells = [f"`{name}`", duration(own), ratio(eager / own), our_compile, our_error]
        if theirs:
            best = theirs.index(min(theirs))
            mode = MODES[best].removesuffix("-no-cudagraphs")
            cells += ratio(theirs[best] / own), mode, *their_compile, their_errors[best]
        row(*cells)


def run_together(names):
    """Returns those that failed."""
    spawn = multiprocessing.get_context("spawn")
    all_built, lock, processes = spawn.Barrier(len(names), timeout=900), spawn.RLock(), []
    with tempfile.TemporaryDirectory() as caches, ExitStack() as stack:
        for name in names:
            for variable in ("TILEWRIGHT_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR"):
                os.environ[variable] = f"{caches}/{name}/{variable}"
            processes.append(spawn.Process(target=compare, args=(name, all_built, lock)))
            processes[-1].start()
            stack.callback(processes[-1].terminate)  # Ctrl-C does not reach its group
        for process in processes:
            process.join()
    return [name for name, process in zip(names, processes, strict=True) if process.exitcode]


if __name__ == "__main__":
    names = [word for word in sys.argv[1:] if word != "--max-autotune"] or list(CASES)
    if not CASES.keys() >= set(names):
        sys.exit(f"the cases are {', '.join(CASES)}")
    # Inductor's workers take PyTorch's own ptxas. Without it too, their parent compiles every candidate again.
    _set_triton_ptxas_path()
    heading(*COLUMNS, *(INDUCTOR_COLUMNS if ON_GPU else ()))
    abreast = max(torch.cuda.get_device_properties(0).total_memory // BYTES_FOR_A_MODEL, 1) if ON_GPU else 1
    groups = (names[first : first + abreast] for first in range(0, len(names), abreast))
    if failed := [name for group in groups for name in run_together(group)]:
        sys.exit(f"these failed: {', '.join(failed)}")
