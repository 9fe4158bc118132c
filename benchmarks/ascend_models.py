"""Attention's use of the cube, and whole models against ONNX Runtime, in the Ascend simulator.

python benchmarks/ascend_models.py [MODEL.onnx [NAME=1x128]...]
"""

import sys
import time

import numpy as np

import tilewright as tw
from tilewright.bench.mesh import checked_run
from tilewright.bench.models import random_inputs


def attention():
    """Three heads give each of the 24 cores the same number of tiles."""
    q = np.zeros((1, 3, 4096, 128), np.float16)
    for machine in "ascend-a2", "ascend-a5":
        (schedule,) = tw.plan(tw.attention, (q, q, q), machine=machine)._schedule.schedules
        timing = schedule.simulate(None)
        busy = ", ".join(f"{pipe} {share:.0%}" for pipe, share in timing.busy.items())
        print(f"{machine}: {timing.seconds * 1e6:.0f} µs simulated, with {schedule.choices}; busy: {busy}")


def model(path, *shapes):
    start, extents = time.perf_counter(), dict(shape.split("=") for shape in shapes)
    compiled = tw.compile(path, machine="ascend-a2", dtype="f16", shapes=extents)
    reference, error = checked_run(compiled, random_inputs(compiled, extents))
    print(compiled.plan.explain().splitlines()[0])
    print(f"error {error:.1e} against {reference}; {compiled.plan._simulated_seconds * 1e6:.0f} µs simulated")
    print(f"planned, simulated and checked in {time.perf_counter() - start:.0f} s")


if __name__ == "__main__":
    model(*sys.argv[1:]) if sys.argv[1:] else attention()
