"""One schedule of attention serves a region of sizes."""

import pytest

from tilewright.dtypes import DType
from tilewright.graph.resizing import Resizer
from tilewright.ops.attention import Attention, Visibility
from tilewright.ops.tensor import Tensor
from tilewright.planning.backend import planner_of
from tilewright.planning.buckets import bucket_schedule
from tilewright.runtime.machines import backend_of, find_machine
from tilewright.runtime.variants import Variant
from tilewright.sizes import Trace, admission, evaluator, example


def attention(batch, queries, keys, has_mask):
    q, k = (Tensor.dense(DType.bf16, (batch, *sizes, 64), (0, 2, 1, 3)) for sizes in ((8, queries), (2, keys)))
    mask = Tensor(DType.bool, (batch, 8, queries, keys), (keys, 0, 0, 1)) if has_mask else None
    return Attention(
        q, k, k, q, 0.125, None, Visibility(right=None if has_mask else 0, top_left=not has_mask, mask=mask)
    )


@pytest.mark.parametrize("name", ["cpu", "h100"])
@pytest.mark.parametrize(
    ("first", "other", "has_mask"),
    [((3, 301, 301), (3, 317, 335), False), ((2, 1, 2101), (2, 1, 2907), True), ((3, 601, 601), (3, 617, 635), True)],
)
def test_neighbouring_sizes_pass_the_guards(name, first, other, has_mask):
    machine, trace = find_machine(name), Trace(first, pricing=True)
    op = attention(*map(trace.symbol, range(3)), has_mask)
    variant = Variant.of(schedule := bucket_schedule(backend_of(machine), op, Resizer(example)(op), machine, {}))
    guards = trace.end()
    assert admission(guards)(other), [str(guard) for guard in guards if not admission([guard])(other)]
    op = attention(*other, has_mask)
    fixed = planner_of(backend_of(machine), op, machine).schedule(op, machine, schedule.choices)
    for ours, theirs in zip(variant.commands, fixed.commands(), strict=True):
        found, expected = evaluator(ours.numbers)(other), theirs.numbers
        # How many tasks a thread claims at once is only a guess, which stays that of the example.
        assert (found[1:], ours.form[0]) == (expected[1:], theirs.form[0])
        assert found[0] == expected[0] or found[0][:2] == expected[0][:2]
