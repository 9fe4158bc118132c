"""A matmul on dense rows and on padded ones, timed in turns."""

from collections.abc import Mapping
from functools import partial

import numpy as np
from msgspec.structs import replace

from tilewright.bench.contest import PAUSE_SECONDS
from tilewright.dtypes import DType
from tilewright.hardware.machine import Cpu, Machine
from tilewright.ops.matmul import Matmul
from tilewright.ops.tensor import Tensor
from tilewright.planning.search import search
from tilewright.runtime.arrays import array_over
from tilewright.runtime.machines import backend_of
from tilewright.runtime.samples import check_has_work, normal_memory
from tilewright.runtime.timing import Stopwatch, host_stopwatch, interleaved_medians
from tilewright.runtime.tuning import timer_for


def _padded(tensor: Tensor, pad_bytes: int) -> Tensor:
    return replace(tensor, strides=(0, 0, tensor.shape[3] + pad_bytes // tensor.dtype.itemsize, 1))


def _stopwatches(problem: Matmul, machine: Machine) -> dict[str, Stopwatch]:
    schedule = search(backend_of(machine), problem, machine).schedule
    stopwatches = {"Tilewright": timer_for(schedule)(schedule)}
    if isinstance(machine, Cpu) and problem.a.dtype == problem.b.dtype in (DType.f32, DType.f64):
        a, b = (array_over(normal_memory(t, seed), t)[0, 0] for seed, t in enumerate(problem.tensors[:2]))
        stopwatches["NumPy"] = host_stopwatch(partial(np.matmul, a, b.T), pause=PAUSE_SECONDS)
    return stopwatches


def measure_padding(problem: Matmul, machine: Machine, pad_bytes: Mapping[str, int]) -> dict[str, dict[str, float]]:
    """For each contender, its seconds on `dense` and on `padded` rows. `machine` must be present."""
    check_has_work(problem)
    padded = replace(problem, a=_padded(problem.a, pad_bytes["a"]), b=_padded(problem.b, pad_bytes["b"]))
    both = {"dense": _stopwatches(problem, machine), "padded": _stopwatches(padded, machine)}
    return {
        name: dict(zip(both, interleaved_medians([each[name] for each in both.values()]), strict=True))
        for name in both["dense"]
    }
