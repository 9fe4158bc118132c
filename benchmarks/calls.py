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
        print(f"import tilewright          {in_a_new_process('pass', 'import tilewright', cache):.2f} s")
        for name in "empty cache", "second process":
            print(f"first call, {name:15}{in_a_new_process(operands, 'tw.matmul(a, a.T)', cache):.2f} s")
    tw.plan("64x64x64", machine=DEVICE)
    for workload in "4864x4096x4096", "2x1280x1280", "128x4096x14336":
        start = time.perf_counter()
        tw.plan(workload, machine=DEVICE)
        print(f"planning {workload:18}{(time.perf_counter() - start) * 1e3:.0f} ms")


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
    print(f"a repeated call            {ours:.1f} µs, against {theirs:.1f} µs for torch.mm: {ours / theirs:.2f}×")


def changing_shapes(calls=100_000):
    """More shapes than a call remembers, so that entries are dropped all the time."""
    a, rng = torch.ones(4096, 64, dtype=DTYPE, device=DEVICE), random.Random(0)
    for call in range(1, calls + 1):
        tw.matmul(a[: rng.randint(1, 1100)], a[:64])
        if call % (calls // 4) == 0:
            host = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
            free, total = torch.cuda.mem_get_info() if DEVICE == "cuda" else (0, 0)
            print(
                f"after {call:7,} calls        host {host:.0f} MiB" + f", GPU {(total - free) >> 20} MiB" * bool(total)
            )


def kernels_in_a_sweep():
    sources = {tw.plan(f"{m}x4096x4096", machine=DEVICE).source() for m in range(1, 513)}
    print(f"kernels for m of 1 to 512  {len(sources)}")


start_up()
repeated_call()
kernels_in_a_sweep()
changing_shapes()
