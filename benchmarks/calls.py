"""What a call costs the host: importing, planning, compiling, launching, and memory over many calls.

python benchmarks/calls.py [cpu|cuda]
"""

import itertools
import os
import random
import resource
import subprocess
import sys
import tempfile
import time
from statistics import median

import torch

import tilewright as tw
from tilewright.bench.markdown import heading, row

DEVICE = sys.argv[1] if sys.argv[1:] else "cuda" if torch.cuda.is_available() else "cpu"
DTYPE = torch.bfloat16 if DEVICE == "cuda" else torch.float32
wait = torch.cuda.synchronize if DEVICE == "cuda" else lambda: None


def in_a_new_process(setup, statement, cache):
    """The driver's own cache is turned off, because NVRTC would use it."""
    script = f"import time; {setup}; start = time.perf_counter(); {statement}; print(time.perf_counter() - start)"
    return float(
        subprocess.check_output(
            [sys.executable, "-c", script], env=os.environ | {"TILEWRIGHT_CACHE_DIR": cache, "CUDA_CACHE_DISABLE": "1"}
        )
    )


def start_up():
    operands = (
        f"import torch, tilewright as tw; a = torch.ones(1024, 1024, dtype={DTYPE}, device='{DEVICE}'); a.sum().item()"
    )
    if DEVICE == "cuda":
        operands += "; a = a.repeat(4, 4)"  # large tiles take the longest to compile
    with tempfile.TemporaryDirectory() as cache:
        row(
            "`import tilewright`",
            f"{median(in_a_new_process('pass', 'import tilewright', cache) for _ in range(7)):.2f} s",
        )
        for name in "with every cache empty", "in a second process":
            row(f"First `matmul`, {name}", f"{in_a_new_process(operands, 'tw.matmul(a, a.T)', cache):.2f} s")
    tw.plan("64x64x64", machine=DEVICE)
    for workload in "4864x4096x4096", "2x1280x1280", "128x4096x14336":
        start = time.perf_counter()
        tw.plan(workload, machine=DEVICE)
        row(f"Planning {workload}", f"{(time.perf_counter() - start) * 1e3:.0f} ms")


def repeated_call(calls=1000):
    a = torch.ones(16, 16, dtype=DTYPE, device=DEVICE)
    times = {tw.matmul: [], torch.mm: []}
    for _, function in itertools.product(range(9), times):
        wait()
        start = time.perf_counter()
        for _ in range(calls):
            function(a, a)
        times[function].append((time.perf_counter() - start) / calls * 1e6)
    ours, theirs = map(median, times.values())
    row("Host time of a repeated call on PyTorch tensors", f"{ours:.1f} µs; `torch.mm` takes {theirs:.1f} µs")


def changing_shapes(warm=25_000, calls=75_000):
    """More shapes than a call remembers, so that entries are dropped all the time."""
    a, rng = torch.ones(4096, 64, dtype=DTYPE, device=DEVICE), random.Random(0)

    def bytes_after(count):
        for _ in range(count):
            tw.matmul(a[: rng.randint(1, 1100)], a[:64])
        free, total = torch.cuda.mem_get_info() if DEVICE == "cuda" else (0, 0)
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss << 10, total - free

    host, gpu = (
        f"{(late - early) / 2**20:.0f} MiB" for early, late in zip(bytes_after(warm), bytes_after(calls), strict=True)
    )
    figure = f"Growth of memory over {calls:,} calls of changing shapes, after {warm:,} others"
    row(figure, f"{host}, and {gpu} on the GPU" if DEVICE == "cuda" else host)


def kernels_in_a_sweep():
    sources = {tw.plan(f"{m}x4096x4096", machine=DEVICE).source() for m in range(1, 513)}
    row("Kernels for M from 1 to 512 at N = K = 4096", len(sources))


heading("Figure", "Measured")
start_up()
repeated_call()
kernels_in_a_sweep()
changing_shapes()
