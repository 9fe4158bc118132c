"""The event engine misses no barrier that the attention kernel needs, and finds tiles outside their memory."""

import runpy
from dataclasses import replace
from itertools import count
from pathlib import Path

import pytest
import torch
from tile_engine import run_on_engine

import tilewright as tw
from tilewright.tile.pipeline.form import Action, PipelinedLoop, Versions

KERNEL = runpy.run_path(str(Path(__file__).parents[2] / "examples/kernels/causal_attention.py"))["causal_attention"]
BARRIERS = ("acquire", "wait", "release", "drain", "take", "give")


def without(actions, removed, numbers):
    """The barriers are numbered as they are met."""
    kept = []
    for action in actions:
        if isinstance(action, Versions):
            kept.append(action._replace(body=without(action.body, removed, numbers)))
        elif isinstance(action, PipelinedLoop):
            parts = {name: getattr(action, name) for name in ("first", "steady", "last")}
            kept.append(
                action._replace(**{name: part and without(part, removed, numbers) for name, part in parts.items()})
            )
        elif not (isinstance(action, Action) and action.kind in BARRIERS and next(numbers) == removed):
            kept.append(action)
    return kept


def planned(rotate, heads=2, length=400):
    q, k, v = torch.randn(3, 1, heads, length, 16).bfloat16()
    choices = {"consumers": 2, "block_rows": 128, "block_keys": 48, "stages": 2, "rotate": rotate, "turns": rotate}
    arrays = q, k, v, torch.empty_like(q)
    return tw.plan(KERNEL, (*arrays, 0.25), machine="h100", overrides=choices), arrays


@pytest.mark.parametrize("rotate", [False, True])
def test_removing_any_one_barrier_is_reported(rotate):
    plan, arrays = planned(rotate)
    run_on_engine(plan, arrays, [0.25])
    expected = torch.nn.functional.scaled_dot_product_attention(*arrays[:3], is_causal=True)
    torch.testing.assert_close(arrays[3], expected, atol=2e-2, rtol=2e-2)

    def changed(removed, numbers):
        return lambda each: replace(
            each, **{role: without(getattr(each, role), removed, numbers) for role in ("producer", "consumer")}
        )

    changed(-1, numbers := count())(plan._schedule.blocks[0].plan)
    total = next(numbers)
    assert total >= 10
    short = planned(rotate, heads=8, length=40)  # with one step to a tile, the ring of k does not pace that of q
    for removed in range(total):
        with pytest.raises(tw.SimulationError, match=r"race|deadlock|out of step"):
            for each in (plan, arrays), short:
                run_on_engine(*each, [0.25], changed(removed, count()))


def test_a_ring_outside_its_memory_is_reported():
    plan, arrays = planned(rotate=False)

    def moved(each):
        return replace(each, regions={**each.regions, 0: each.regions[0]._replace(address=230_000)})

    with pytest.raises(tw.SimulationError, match="overflows shared memory"):
        run_on_engine(plan, arrays, [0.25], moved)
