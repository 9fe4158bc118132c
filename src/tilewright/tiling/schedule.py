"""Schedules, and what a back end must answer."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Generic, NamedTuple, Protocol, TypeVar

from msgspec.structs import asdict

from tilewright.errors import PlanError
from tilewright.hardware.machine import Machine, Record
from tilewright.tiling.parts import Group, Ring, Tile
from tilewright.tiling.problem import Problem
from tilewright.tiling.tensor import Tensor


class Choices(Record, frozen=True):
    """The few free decisions of a schedule. Each field is a key of `overrides` and of a saved plan."""

    @property
    def settings(self) -> list[str]:
        """Each as `--set` takes it."""
        return [f"{key}={str(value).lower()}" for key, value in asdict(self).items()]

    def __str__(self) -> str:
        return " ".join(self.settings)


class Price(NamedTuple):
    """A predicted time, and the time that each resource would take alone."""

    seconds: float
    limits: Mapping[str, float]

    @property
    def bound(self) -> str:
        return max(self.limits, key=self.limits.__getitem__)


P = TypeVar("P", bound=Problem, covariant=True)
M = TypeVar("M", bound=Machine, covariant=True)
C = TypeVar("C", bound=Choices, covariant=True)


@dataclass(frozen=True)
class Schedule(ABC, Generic[P, M, C]):
    """Everything that follows from a problem, a machine and some choices. Illegal ones raise PlanError."""

    problem: P
    machine: M
    choices: C

    @property
    @abstractmethod
    def price(self) -> Price: ...

    @property
    @abstractmethod
    def parts(self) -> Sequence[Tile | Ring | Group]: ...

    @property
    @abstractmethod
    def steps(self) -> Sequence[str]:
        """Every launch and copy, in order."""

    @property
    @abstractmethod
    def output_tile(self) -> tuple[int, int]:
        """The rows and columns of the output that one worker takes at a time."""

    @property
    @abstractmethod
    def peak_flops(self) -> float:
        """The most that the machine's arithmetic could do each second, in this problem's type."""

    @property
    def workspace_bytes(self) -> int:
        """Memory that the caller lends to each run."""
        return 0


AnySchedule = Schedule[Problem, Machine, Choices]


def require(condition: object, reason: str) -> None:
    if not condition:
        raise PlanError(reason)


class Kernel(Protocol):
    def __call__(self, addresses: tuple[int, ...], scalars: tuple[float, ...], stream: int, /) -> None:
        """`addresses` are those of the problem's tensors, then of the workspace if the schedule needs one."""


class Backend(Protocol):
    """A kind of machine. Each package under `backends` has a module `backend` that answers this."""

    @property
    def CHOICES(self) -> type[Choices]: ...

    def candidates(self, problem: Problem, machine: Any, /) -> Iterable[Choices]:
        """The choices worth pricing; of equal prices the first wins. Raises PlanError if none could work."""

    def schedule(self, problem: Problem, machine: Any, choices: Any, /) -> AnySchedule:
        """Raises PlanError, with the reason, if the choices are illegal."""

    def representative(self, problem: Problem, /) -> Problem:
        """The problem whose best choices serve this one, so that neighbouring sizes share a kernel."""

    def sources(self, schedule: Any, /) -> Mapping[str, str]:
        """The generated code, by file name."""

    def build(self, schedule: Any, device: int, /) -> Kernel: ...

    def prepack(self, weights: Tensor, groups: int, machine: Any, device: int, /) -> tuple[Tensor, int, Kernel]:
        """Lays out an (n, k) matrix or (K, C, R, S) filters: the new tensor, its bytes, and the copy."""
