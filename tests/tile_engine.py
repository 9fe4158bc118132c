"""Runs a GPU plan of tile programs on the event engine, over arrays in host memory."""

from tilewright.frontends.eager.packed import Packed
from tilewright.kernels.stages import StagedSchedule
from tilewright.runtime.arrays import aligned_bytes, array_at, library_of
from tilewright.tile.pipeline.execute import execute


def run_on_engine(plan, arrays, scalars=(), change=lambda scheduled: scheduled):
    whole, temporaries = plan._schedule, []
    is_staged = isinstance(whole, StagedSchedule)
    addresses = [x.inspect()[1] if isinstance(x, Packed) else library_of(type(x)).address(x) for x in arrays]
    given = whole.given if is_staged else {name: (slot, 0) for slot, name in enumerate(whole.problem.names)}
    named = {name: addresses[slot] + offset for name, (slot, offset) in given.items()}
    for schedule in whole.schedules if is_staged else [whole]:
        for block in schedule.blocks:
            tensors = dict(zip(block.program.names, block.program.tensors, strict=True))
            tensors |= zip(schedule.problem.names, schedule.problem.tensors, strict=True)  # in place of any copies
            for name in tensors.keys() - named.keys():
                temporaries.append(aligned_bytes(tensors[name].span_bytes))
                named[name] = temporaries[-1].ctypes.data
            views = [array_at(named[name], tensor) for name, tensor in tensors.items()]
            execute(change(block.plan), views, scalars, block.room)
