"""Faults are planted in the arguments or the instructions of a sound plan, and the simulator must name each."""

from dataclasses import replace

import numpy as np
import pytest

from tilewright import SimulationError
from tilewright.backends.tensix.device import buffers, dataflow, matrix
from tilewright.tensix import plan_group
from tilewright.tile.routine import Branch, Loop
from tilewright.tile.values import Call


@pytest.fixture
def plan():
    return plan_group(2, 8, 6, [(1, 1), (2, 1), (3, 1)], mode="cooperative", machine="n150", prefetch_tiles=2)


def simulate(plan):
    return plan.simulate(np.ones((64, 256)), np.ones((256, 192)))


@pytest.mark.parametrize(
    ("member", "kernel", "argument", "change", "fault"),
    [
        (
            0,
            "reader",
            "a_destinations",
            1,
            r"reader of core \(1, 1\).*destination count: a multicast counts 3.*holds 2",
        ),
        (0, "reader", "a_destinations", -1, "destination count: a multicast counts 1"),
        (0, "reader", "a_receivers", 1, r"deadlock(.|\n)*\(1, 1\) waits for the activation ready semaphore to reach 3"),
        (0, "reader", "a_receivers", -1, r"overrun: .* buffer 0 \(activation\) that are not reserved"),
        (0, "reader", "a_start_x", 3, "wraps around"),
        (1, "reader", "k_blocks", -1, r"deadlock(.|\n)*ready semaphore to reach 8, but it stays at 7"),
        (0, "reader", "k_blocks", -1, r"\(2, 1\), core \(3, 1\) waits for the activation arrival semaphore to reach 4"),
        (2, "compute", "k_blocks", -1, r"unequal block counts on core \(3, 1\): 16 pages were pushed"),
        (1, "reader", "b_address", 16, "misaligned transfer: .* modulo 32"),
        (1, "reader", "b_address", 2**20, "read of unwritten data"),
        (2, "writer", "out_address", 2**31, "overrun: .* do not lie in bank"),
        (1, "reader", "spin_limit", 5 - 2**28, "outlasts its spin limit"),
    ],
)
def test_a_wrong_argument_is_named(plan, member, kernel, argument, change, fault):
    if argument == "a_receivers" and change < 0:  # the leader is then free to run ahead of a slow receiver
        plan.members[2].reader["k_blocks"] = 1
    getattr(plan.members[member], kernel)[argument] += change
    with pytest.raises(SimulationError, match=fault):
        simulate(plan)


def without(body, instruction):
    kept = [each for each in body if not (isinstance(each, Call) and each.instruction is instruction)]
    return tuple(
        replace(each, body=without(each.body, instruction), otherwise=without(each.otherwise, instruction))
        if isinstance(each, Branch)
        else replace(each, body=without(each.body, instruction))
        if isinstance(each, Loop)
        else each
        for each in kept
    )


@pytest.mark.parametrize(
    ("kernel", "instruction", "fault"),
    [
        ("reader", dataflow.read_barrier, "before (their|its) data has arrived"),
        ("reader", buffers.reserve_back, "not reserved"),
        ("reader", dataflow.multicast, "read of unwritten data"),
        ("reader", buffers.push_back, "the write pointer is"),
        ("writer", dataflow.flush, "a flush is missing"),
        ("compute", buffers.wait_front, "without a wait"),
        ("compute", matrix.prepare_multiply, "matrix unit is not set up"),
        ("compute", matrix.pack_into, "packer is not set up"),
    ],
)
def test_a_missing_instruction_is_named(plan, kernel, instruction, fault):
    routine = plan._program.routines[kernel]
    plan._program.routines[kernel] = replace(routine, body=without(routine.body, instruction))
    with pytest.raises(SimulationError, match=fault):
        simulate(plan)


def test_a_misaligned_circular_buffer_is_named(plan):
    first, *others = plan.buffers
    vars(plan._blocking)["buffers"] = (first._replace(address=first.address - 16), *others)
    with pytest.raises(SimulationError, match="misaligned transfer"):
        simulate(plan)
