"""Random programs, shapes and tile sizes agree with their Python run, bit for bit."""

import os
from contextlib import suppress

import numpy as np
import pytest
from random_kernels import RandomKernel
from tile_engine import run_on_engine

import tilewright as tw
from tilewright.backends.cuda import nvrtc

FIRST = int(os.environ.get("FIRST_SEED", 0))


def seeds(count):
    return range(FIRST, FIRST + int(os.environ.get("SEEDS", count)))


def gpu_plan(drawn, arguments, machine="h100"):
    for _ in range(12):
        with suppress(tw.PlanError):
            return tw.plan(drawn.kernel, arguments, machine=machine, overrides=drawn.gpu_overrides())
    return tw.plan(drawn.kernel, arguments, machine=machine)


@pytest.mark.parametrize("seed", seeds(25))
def test_on_the_cpu(seed):
    drawn = RandomKernel(seed)
    memories = drawn.memories()
    arguments, plan = drawn.arguments(memories), None
    with suppress(tw.PlanError):
        plan = tw.plan(drawn.kernel, arguments, overrides={"splits": 1 + seed % 3}, machine="cpu")
    drawn.kernel(*arguments, plan=plan)
    drawn.check(memories, drawn.expected())


@pytest.mark.parametrize("seed", seeds(60))
def test_on_the_event_engine(seed):
    drawn = RandomKernel(1000 + seed)
    memories = drawn.memories()
    *arrays, shift = arguments = drawn.arguments(memories)
    run_on_engine(gpu_plan(drawn, arguments), arrays, [shift])
    drawn.check(memories, drawn.expected())


@pytest.mark.parametrize("seed", seeds(4))
def test_nvrtc_compiles_them(seed):
    drawn = RandomKernel(2000 + seed)
    for launch in gpu_plan(drawn, drawn.arguments(drawn.memories()))._schedule.launches():
        assert nvrtc.compile_cubin(launch.source, 90)[0]


@pytest.mark.gpu
@pytest.mark.parametrize("seed", seeds(300))
def test_on_a_gpu(seed):
    import torch

    drawn = RandomKernel(2000 + seed)
    memories = [
        torch.from_numpy(memory.view(np.uint8)).cuda().view(getattr(torch, memory.dtype.name))
        for memory in drawn.memories()
    ]
    views = zip(drawn.views.values(), memories, strict=True)
    arguments = (*(memory.as_strided(view.shape, view.strides, view.offset) for view, memory in views), drawn.shift)
    drawn.kernel(*arguments, plan=gpu_plan(drawn, arguments, machine=None))
    drawn.check([memory.double().cpu().numpy() for memory in memories], drawn.expected())
