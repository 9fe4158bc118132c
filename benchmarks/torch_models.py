"""The stock models under torch.compile, frozen: in bf16 beside Inductor on a GPU, or in fp32 beside eager on the CPU.

    [DEVICE=cpu] python benchmarks/torch_models.py [--max-autotune] [CASE...]

Each model has its own process and empty caches. On a GPU, several compile side by side and then take turns, and a run
is one replay of a CUDA graph that holds the whole call. --max-autotune gives Inductor the better of two modes.
"""

import multiprocessing
import os
import sys
import tempfile
import time
from functools import partial

import torch
from stock_models import CASES, ON_GPU, build
from torch._inductor import config as inductor_config

from tilewright.bench.contest import PAUSE_SECONDS
from tilewright.bench.markdown import heading, ratio, row
from tilewright.frontends.pytorch.backend import backend
from tilewright.report.units import duration
from tilewright.runtime.timing import host_stopwatch, interleaved_medians

SIDE_BY_SIDE = 4 if ON_GPU else 1
MODES = ["default", "max-autotune-no-cudagraphs"] if "--max-autotune" in sys.argv else ["default"]
COLUMNS = "Model", "Tilewright", "Over eager", "Cold compile", "Error"
INDUCTOR_COLUMNS = "Over Inductor", "Its cold compile", "Its error"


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


def first_call(call):
    start = time.perf_counter()
    call().cpu()
    return f"{time.perf_counter() - start:.1f} s"


def compare(name, all_compiled, turn):
    try:
        model, call = build(name)
        expected = call(model)
        torch.backends.cudnn.benchmark = inductor_config.freezing = True
        model.to(torch.bfloat16 if ON_GPU else torch.float32)
        torch.compile(torch.sin, backend="aot_eager")(expected)  # no contender pays for importing Dynamo
        ours = torch.compile(model, backend=backend, options={"freeze": True})
        peers = [torch.compile(model, mode=mode) for mode in MODES] if ON_GPU else []
        calls = [partial(call, run) for run in (model, ours, *peers)]
        _, our_compile, *their_compiles = map(first_call, calls)
    finally:
        all_compiled.wait()
    with turn:
        _, our_error, *their_errors = (f"{(each() - expected).norm() / expected.norm():.0e}" for each in calls)
        stopwatch = graph_stopwatch if ON_GPU else partial(host_stopwatch, pause=PAUSE_SECONDS)
        eager, own, *theirs = interleaved_medians(list(map(stopwatch, calls)), 7 if ON_GPU else 5)
        inductor = [ratio(min(theirs) / own), their_compiles[0], their_errors[0]] if theirs else []
        row(f"`{name}`", duration(own), ratio(eager / own), our_compile, our_error, *inductor)


def run_together(names):
    """Returns those that failed."""
    spawn = multiprocessing.get_context("spawn")
    all_compiled, turn, processes = spawn.Barrier(len(names), timeout=600), spawn.Lock(), {}
    with tempfile.TemporaryDirectory() as caches:
        for name in names:
            for variable in ("TILEWRIGHT_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR"):
                os.environ[variable] = f"{caches}/{name}/{variable}"
            processes[name] = spawn.Process(target=compare, args=(name, all_compiled, turn))
            processes[name].start()
        for process in processes.values():
            process.join()
    return [name for name, process in processes.items() if process.exitcode]


if __name__ == "__main__":
    names = [word for word in sys.argv[1:] if word != "--max-autotune"] or list(CASES)
    if not CASES.keys() >= set(names):
        sys.exit(f"the cases are {', '.join(CASES)}")
    heading(*COLUMNS, *(INDUCTOR_COLUMNS if ON_GPU else ()))
    groups = (names[first : first + SIDE_BY_SIDE] for first in range(0, len(names), SIDE_BY_SIDE))
    if failed := [name for group in groups for name in run_together(group)]:
        sys.exit(f"these failed: {', '.join(failed)}")
