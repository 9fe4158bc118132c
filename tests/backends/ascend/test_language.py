"""Tile programs on Ascend agree with their Python run, in our simulator and in PTO-ISA's."""

from dataclasses import replace

import numpy as np
import pytest
from ascend_support import needs_headers, on_their_simulator
from kernel_cases import ATTENTIONS, CASES, agree, check_attention
from random_kernels import RandomKernel

import tilewright as tw
from tilewright import lang as tl
from tilewright.backends.ascend.launches import Block
from tilewright.errors import SimulationError

MACHINES = ("ascend-a2", "ascend-a5")
FEW_CORES = {"cores": 2, "block_rows": 32, "block_keys": 32}


@pytest.mark.parametrize("name", CASES)
def test_the_examples(name):
    call, arguments = CASES[name]()
    call(*arguments, machine=MACHINES[len(name) % 2])
    agree(name, arguments)


@pytest.mark.parametrize("seed", [0, 3, 4, 6, 7, 8])
def test_random_programs(seed):
    drawn = RandomKernel(seed)
    memories = drawn.memories()
    try:
        drawn.kernel(*drawn.arguments(memories), machine=MACHINES[seed % 2])
    except tw.PlanError as refusal:
        pytest.skip(str(refusal))
    drawn.check(memories, drawn.expected())


@pytest.mark.parametrize("kind", ATTENTIONS)
def test_attention(kind):
    check_attention(kind, MACHINES[len(kind) % 2], 2e-2)


@pytest.mark.parametrize("machine", MACHINES)
def test_the_pipeline_runs_on_from_tile_to_tile(machine):
    """Each core takes several tiles, whose loops have from none to three iterations."""
    q, k, v = np.random.default_rng(0).standard_normal((3, 3, 1, 70, 32)).astype(np.float16)
    options = {"causal": True, "lengths": np.array([70, 0, 40], "i4")}
    plan = tw.plan(tw.attention, (q, k, v), options, machine=machine, overrides=FEW_CORES)
    ours = tw.attention(q, k, v, **options, machine=machine, plan=plan)
    np.testing.assert_allclose(ours, tw.attention(q, k, v, **options, machine="cpu"), 0, 5e-3)


def test_an_integer_that_f32_cannot_hold_is_an_error():
    @tl.kernel
    def twice(x, out):
        for rows in tl.parallel(tl.tiles(x.shape[0])):
            out[rows] = x[rows] * 2

    with pytest.raises(SimulationError, match="exact only below 2\\^24"):
        twice(np.array([2**23 + 1], np.int32), np.zeros(1, np.int32), machine="ascend-a2")


@needs_headers
@pytest.mark.parametrize("machine", MACHINES)
def test_the_examples_on_the_vendors_simulator(tmp_path, machine):
    block, launches, given = Block(), [], {}
    for name, make in CASES.items():
        call, arguments = make()
        schedule = tw.plan(call, arguments, machine=machine)._schedule
        arrays, scalars = (
            [each for each in arguments if isinstance(each, np.ndarray) == wanted] for wanted in (True, False)
        )
        placed = [block.place(tensor) for tensor in schedule.laid_out.tensors]
        given[name] = list(zip(placed, arrays, strict=True)), scalars
        for launch in schedule.launches([each.address for each in placed], scalars, block):
            routine = replace(launch.kernel.routine, name=f"{launch.kernel.routine.name}_{len(launches)}")
            launches.append(launch._replace(kernel=replace(launch.kernel, routine=routine)))
    memory = np.zeros(block.nbytes, np.uint8)
    for placed, array in (pair for pairs, _ in given.values() for pair in pairs):
        placed.array(memory)[...] = array
    memory = on_their_simulator(tmp_path, launches, memory)
    for name, (pairs, _) in given.items():
        agree(name, [placed.array(memory) for placed, _ in pairs])


@needs_headers
@pytest.mark.parametrize("machine", MACHINES)
def test_attention_on_the_vendors_simulator(tmp_path, machine):
    q, k, v = np.random.default_rng(0).standard_normal((3, 1, 2, 100, 64)).astype(np.float16)
    options, block = {"causal": True, "lengths": np.array([77], "i4")}, Block()
    (schedule,) = tw.plan(tw.attention, (q, k, v), options, machine=machine, overrides=FEW_CORES)._schedule.schedules
    placed = dict(zip(schedule.problem.names, map(block.place, schedule.laid_out.tensors), strict=True))
    launches = list(schedule.launches([each.address for each in placed.values()], (), block))
    memory = np.zeros(block.nbytes, np.uint8)
    for name, array in {"q": q, "k": k, "v": v, "lengths": options["lengths"]}.items():
        placed[name].array(memory)[...] = array
    ours = placed["out"].array(on_their_simulator(tmp_path, launches, memory))
    np.testing.assert_allclose(ours, tw.attention(q, k, v, **options, machine="cpu"), 0, 5e-3)
