"""What a back end answers: a planner for each op that it runs."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

from tilewright.dtypes import DType
from tilewright.errors import PlanError
from tilewright.hardware.machine import Machine
from tilewright.ops.op import Op
from tilewright.ops.tensor import Tensor
from tilewright.planning.schedule import AnySchedule, Choices, Command, Kernel


class Spelling:
    """How overrides and saved plans write choices. Where several families run an op, they share one set of keys."""

    def settings(self, op: Any, machine: Any, choices: Any) -> Choices:
        """`choices`, with a value for every key."""
        settings: Choices = choices
        return settings

    def choices(self, op: Any, machine: Any, settings: Any) -> Choices:
        """Those of the family that `settings` select. Raises PlanError if they contradict each other."""
        choices: Choices = settings
        return choices

    def why_unused(self, op: Any, machine: Any, key: str) -> str:
        return "it means nothing to this kernel"


@dataclass(frozen=True)
class Planner:
    """How one kind of machine runs one kind of op."""

    # (op, machine): the choices worth pricing. Of equal prices the first wins. Raises PlanError if none could work.
    candidates: Callable[[Any, Any], Iterable[Choices]]
    # (op, machine, choices). Raises PlanError, with the reason, if the choices are illegal.
    schedule: Callable[[Any, Any, Any], AnySchedule]
    # The op whose best choices serve this one, so that neighbouring sizes share a kernel.
    representative: Callable[[Any], Op] = lambda op: op
    spelling: Spelling = Spelling()  # noqa: RUF009  # it has no state
    # (schedule, op): the schedule's choices, fitted to an op of neighbouring sizes. They must select the same kernel.
    stretched: Callable[[Any, Any], Choices] = lambda schedule, op: schedule.choices
    # (op, given): whose choices serve all open sizes, of which `given` has one call's. Else each bucket has its own.
    typical: Callable[[Any, Any], Op] | None = None
    # Whether the best tile hangs on how a matmul's rows fill the last wave, so that its buckets must be narrow.
    has_waves: bool = False
    # (op, machine): another planner, whose choices have other keys, if this one does not run that op.
    delegate: Callable[[Any, Any], "Planner | None"] = lambda op, machine: None


class Backend(Protocol):
    """A kind of machine. Each package under `backends` has a module `backend` that answers this."""

    @property
    def PLANNERS(self) -> Mapping[type[Op], Planner]: ...

    def prepack(self, weights: Tensor, groups: int, machine: Any, device: int, /) -> tuple[Tensor, int, Kernel]:
        """Lays out an (n, k) matrix or (K, C, R, S) filters: the new tensor, its bytes, and the copy."""


class Linker(Protocol):
    """The module `linking` of a back end whose schedules have commands."""

    def link(self, commands: Sequence[Command], device: int) -> Callable[[Sequence[Any]], Kernel]:
        """What makes a kernel from a value for each command's `numbers`."""

    def is_compiled(self, machine: Any, source: str, /) -> bool: ...

    def compile_all(self, sources: Sequence[str], machine: Any, advance: Callable[[int], object]) -> dict[str, bytes]:
        """The binaries by their keys in the cache. It needs no device, and counts the sources as they are done."""


def planner_of(backend: Backend, op: Op, machine: Machine) -> Planner:
    if type(op) not in backend.PLANNERS:
        runs = " and ".join(kind.__name__.lower() for kind in backend.PLANNERS)
        raise PlanError(f"{machine.name} runs {runs}, but has no kernel for {op}")
    if machine.kind not in ("cpu", "cuda") and any(t.coding or t.dtype is DType.e4m3 for t in op.tensors):
        raise PlanError(f"quantised weights and fp8 run on CPUs and NVIDIA GPUs, not on {machine.name}; pass floats")
    planner = backend.PLANNERS[type(op)]
    return planner.delegate(op, machine) or planner
