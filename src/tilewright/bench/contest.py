"""One workload run by Tilewright and by its peers: checked first, then timed in turns."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, TypeAlias, cast

import numpy as np

import tilewright
from tilewright.api.plan import Plan
from tilewright.api.prepack import prepack
from tilewright.bench import peers
from tilewright.bench.reference import relative_error, tolerance
from tilewright.errors import DeviceError, InputError
from tilewright.frontends.eager.packed import Packed, Packing
from tilewright.frontends.workload import Workload
from tilewright.ops.attention import Attention
from tilewright.ops.contraction import OUT_SLOT, Contraction
from tilewright.ops.conv import Conv
from tilewright.ops.quantized import Codes
from tilewright.ops.tensor import Tensor
from tilewright.runtime.arrays import HOST, aligned_bytes, array_over
from tilewright.runtime.machines import MachineName, check_runs_on, device_of
from tilewright.runtime.samples import POISON, check_fits_in_memory, check_has_work, normal_memory
from tilewright.runtime.simulated import SimulatedSchedule
from tilewright.runtime.timing import Stopwatch, host_stopwatch, interleaved_medians

Checked: TypeAlias = Contraction | Attention
OURS = "Tilewright"
_BETWEEN, _MIXED = "the kernel between", "mixed "
_UNQUANTIZED = ", unquantised"
_SMALL_KERNEL_SECONDS = 1e-6
PAUSE_SECONDS = 0.15  # OpenBLAS and OpenMP threads spin for about 0.1 s after a call


@dataclass(frozen=True)
class Outcome:
    workload: str
    flops: int
    predicted_seconds: float
    error: float
    seconds: Mapping[str, float]
    mixed_seconds: Mapping[str, float]  # with another library's kernel between the calls, less that kernel's time

    @property
    def ratio(self) -> float | None:
        return _ratio(self.seconds)

    @property
    def mixed_ratio(self) -> float | None:
        return _ratio(self.mixed_seconds)

    def record(self) -> dict[str, object]:
        return {**vars(self), "ratio": self.ratio, "mixed_ratio": self.mixed_ratio}


def _ratio(seconds: Mapping[str, float]) -> float | None:
    """The fastest peer's time over ours."""
    theirs = [each for name, each in seconds.items() if name != OURS]
    return min(theirs) / seconds[OURS] if theirs else None


def contest(
    workload: Workload,
    plan: Plan,
    machine: MachineName = None,
    *,
    pinned: bool = False,
    prepacked: bool = False,
    mixed: bool = False,
) -> Outcome:
    """On the host we time the public call, which plans for itself unless `plan` is `pinned`.

    On a GPU calls are chained, and if `mixed` they are also timed with one of PyTorch's kernels between them.
    """
    problem, device = plan._schedule.problem, device_of(plan._schedule.machine)
    check_runs_on(plan._schedule.machine, device)
    if isinstance(plan._schedule, SimulatedSchedule):
        raise InputError(f"{plan._schedule.machine.name} is simulated, so it has no peer; use `tilewright run`")
    check_has_work(problem)
    check_fits_in_memory(problem)
    if prepacked and isinstance(problem, Attention):
        raise InputError("attention has no weights to prepack; leave --prepack out")
    if device == HOST:
        error, stopwatches = _on_host(workload, plan if pinned else None, machine, prepacked)
    elif prepacked:
        raise InputError("--prepack is for the CPU: a GPU reads aligned weights where they lie, so leave it out")
    else:
        error, stopwatches = _on_gpu(workload, plan, mixed)
    # A GPU's clock follows its power draw from round to round, so it takes more of them.
    host_rounds = 9 if plan.predicted_seconds < 0.2 else 5
    rounds = host_rounds if device == HOST else 15
    seconds = dict(zip(stopwatches, interleaved_medians(list(stopwatches.values()), rounds), strict=True))
    between = seconds.pop(_BETWEEN, 0)
    apart = {name: seconds.pop(_MIXED + name) - between for name in stopwatches if _MIXED + name in seconds}
    return Outcome(workload.name, problem.flops, plan.predicted_seconds, error, seconds, apart)


def _values(memory: Any, tensor: Tensor) -> Any:
    """Those that quantised weights stand for."""
    if not tensor.coding:
        return array_over(memory, tensor)
    return Codes.unpacked(memory, tensor.with_axes(tensor.axes[:-3:-1])).values().T.reshape(tensor.shape)


def _checked(name: str, problem: Checked, memories: Mapping[int, Any], out: Any) -> float:
    """The error of `out`, which is shaped as the user sees it."""
    arrays = [
        out.reshape(t.shape) if slot in problem.output_slots else _values(memories[slot], t)
        for slot, t in enumerate(problem.tensors)
    ]
    error, limit = relative_error(problem, arrays), tolerance(problem) * (1 if name == OURS else 4)
    if not error <= limit:
        raise DeviceError(f"{name} got {problem} wrong: its error is {error:.1e}, over the limit of {limit:.1e}")
    return error


def _from_torch(tensor: Any) -> Any:
    return tensor.to(peers.installed_torch().float32 if tensor.itemsize == 2 else tensor.dtype).cpu().numpy()


def _inputs(workload: Workload, view: Callable[[Any, Any], Any], memories: Any) -> list[Any]:
    tensors = {**dict(enumerate(workload.operands)), OUT_SLOT + 1: workload.bias}
    return [view(memories[slot], tensor) for slot, tensor in tensors.items() if tensor]


def _our_view(memory: Any, tensor: Tensor) -> Any:
    return Packed(Packing(tensor, HOST), memory, 0) if tensor.coding else array_over(memory, tensor)


def _unquantized(workload: Workload) -> Workload:
    """What peers run in place of quantised weights, whose packing is ours alone: floats of the activations' type."""
    a, b, *others = workload.operands
    return replace(workload, operands=(a, Tensor.dense(a.dtype, b.shape, (1, 0)) if b.coding else b, *others))


def _samples(problem: Checked) -> dict[int, Any]:
    inputs = (pair for pair in enumerate(problem.tensors) if pair[0] not in problem.output_slots)
    return {slot: normal_memory(tensor, seed=slot) for slot, tensor in inputs}


def _on_host(
    workload: Workload, plan: Plan | None, machine: MachineName, prepacked: bool
) -> tuple[float, dict[str, Stopwatch]]:
    problem = cast(Checked, workload.lower().problem)
    memories = _samples(problem)
    arrays = _inputs(workload, _our_view, memories)
    operands, options = arrays[: len(workload.operands)], {**workload.options, "machine": machine, "plan": plan}
    if workload.bias:
        options["bias"] = arrays[-1]
    if prepacked and not workload.operands[1].coding:
        operands[1] = prepack(operands[1], groups=workload.options.get("groups", 1), machine=machine)
    calls = {OURS: partial(getattr(tilewright, workload.call.name), *operands, **options)}
    poisoned = aligned_bytes(len(problem.out.span))
    poisoned[:] = POISON
    error = _checked(OURS, problem, memories, calls[OURS](out=array_over(poisoned, workload.lower().results[0])))
    note = _UNQUANTIZED if workload.operands[1].coding else ""
    if note:
        workload = _unquantized(workload)
        memories = _samples(problem := cast(Checked, workload.lower().problem))
    if peer := peers.numpy_peer(workload):
        calls[name := f"NumPy{note}"] = partial(peer, *_inputs(workload, array_over, memories))
        _checked(name, problem, memories, np.asarray(calls[name]()))
    if peer := peers.torch_peer(workload, on_gpu=False):
        calls[name := f"PyTorch{note}"] = partial(peer, *_inputs(workload, peers.torch_view, memories))
        _checked(name, problem, memories, _from_torch(calls[name]()))
        if isinstance(problem, Conv):
            dense = [tensor.contiguous() for tensor in _inputs(workload, peers.torch_view, memories)]
            calls["PyTorch NCHW"] = partial(peer, *dense)
    return error, {name: host_stopwatch(call, pause=PAUSE_SECONDS) for name, call in calls.items()}


def _on_gpu(workload: Workload, plan: Plan, mixed: bool) -> tuple[float, dict[str, Stopwatch]]:
    from tilewright.runtime.cuda.testbed import Testbed

    problem = cast(Checked, plan._schedule.problem)
    bed = Testbed(problem, device=0)
    ours = bed.calls(plan._schedule)
    (out,) = bed.outputs.values()
    out.fill(POISON)
    ours[0]()
    error = _checked(OURS, problem, bed.memories, array_over(out.read(), problem.out))
    stopwatches = {OURS: bed.stopwatch(ours, plan.predicted_seconds)}
    name, their_bed = "cuDNN" if isinstance(problem, Conv | Attention) else "cuBLAS", bed
    if workload.operands[1].coding:
        workload, name = _unquantized(workload), name + _UNQUANTIZED
        their_bed = Testbed(problem := cast(Checked, workload.lower().problem), device=0)
    if peer := peers.torch_peer(workload, on_gpu=True):
        cuda = peers.installed_torch().cuda
        theirs: list[Callable[[], object]] = [
            partial(peer, *_inputs(workload, peers.torch_view, each)) for each in their_bed.copies
        ]
        with cuda.stream(cuda.ExternalStream(bed.stream.handle)):
            _checked(name, problem, their_bed.memories, _from_torch(theirs[0]()))
            stopwatches[name] = bed.stopwatch(theirs, plan.predicted_seconds)
            if mixed:
                between = peers.small_kernel()
                stopwatches[_BETWEEN] = bed.stopwatch([between], _SMALL_KERNEL_SECONDS)
                for contender, calls in (OURS, ours), (name, theirs):
                    stopwatches[_MIXED + contender] = bed.stopwatch(calls, plan.predicted_seconds, between)
    return error, stopwatches
