"""Choices, the schedule that follows from them, and its price."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Generic, NamedTuple, Protocol, Self, TypeVar

from msgspec.structs import asdict

from tilewright.errors import PlanError
from tilewright.hardware.machine import Machine, Record
from tilewright.ops.op import Op
from tilewright.planning.assignment import Assignment
from tilewright.tile.parts import Group, Ring, Tile


class Choices(Record, frozen=True):
    """The few free decisions of one family of kernels. Each field is a key of `overrides` and of a saved plan."""

    SELECTED_BY: ClassVar[Mapping[str, object]] = {}  # the overrides that pick this family among others

    @property
    def settings(self) -> list[str]:
        """Each as `--set` takes it."""
        return [f"{key}={str(value).lower()}" for key, value in {**self.SELECTED_BY, **asdict(self)}.items()]

    def __str__(self) -> str:
        return " ".join(self.settings)

    @classmethod
    def taken_from(cls, other: Choices) -> Self:
        return cls(**{key: getattr(other, key) for key in cls.__struct_fields__})


class Price(NamedTuple):
    """A predicted time, and the time that each resource would take alone."""

    seconds: float
    limits: Mapping[str, float]

    @property
    def bound(self) -> str:
        return max(self.limits, key=self.limits.__getitem__)


class Command(NamedTuple):
    """One launch as data. The `form` is what its back end needs to link it, and only the `numbers` vary with sizes.

    Both are nested tuples of plain values.
    """

    source: str
    form: tuple[Any, ...]
    numbers: tuple[Any, ...]


P = TypeVar("P", bound=Op, covariant=True)
M = TypeVar("M", bound=Machine, covariant=True)
C = TypeVar("C", bound=Choices, covariant=True)


@dataclass(frozen=True)
class Schedule(ABC, Generic[P, M, C]):
    """Everything that follows from an op, a machine and some choices. Illegal ones raise PlanError."""

    problem: P
    machine: M
    choices: C

    @property
    @abstractmethod
    def price(self) -> Price: ...

    @abstractmethod
    def sources(self) -> Mapping[str, str]:
        """The generated code, by file name."""

    def harness(self) -> Mapping[str, str | bytes]:
        """The files that test it on a machine that we cannot reach."""
        return {}

    @abstractmethod
    def build(self, device: int) -> Kernel: ...

    def commands(self) -> Sequence[Command]:
        """What `build` links, on a machine that runs real code."""
        raise NotImplementedError

    @property
    def parts(self) -> Sequence[Tile | Ring | Group]:
        return ()

    @property
    @abstractmethod
    def steps(self) -> Sequence[str]:
        """Every launch and copy, in order."""

    @property
    def output_tile(self) -> tuple[int, int] | None:
        """The rows and columns of a contraction's output that one worker takes at a time."""
        return None

    @property
    def assignment(self) -> Assignment | None:
        """Who takes each of those tiles, where the kernel fixes that."""
        return None

    @property
    def peak_flops(self) -> float:
        """The most that the machine's arithmetic could do each second, in this op's type."""
        return 0.0

    @property
    def workspace_bytes(self) -> int:
        """Memory that the caller lends to each run."""
        return 0


AnySchedule = Schedule[Op, Machine, Choices]


@dataclass(frozen=True)
class Facade(Schedule[P, M, C]):
    """An op that runs as another, on the same memory. Each back end passes the launches on."""

    inner: Schedule[Any, Any, Any]

    @property
    def parts(self) -> Sequence[Tile | Ring | Group]:
        return self.inner.parts

    @property
    def steps(self) -> list[str]:
        return list(self.inner.steps)

    @property
    def output_tile(self) -> tuple[int, int] | None:
        return self.inner.output_tile

    @property
    def peak_flops(self) -> float:
        return self.inner.peak_flops

    @property
    def workspace_bytes(self) -> int:
        return self.inner.workspace_bytes


def require(condition: object, reason: str) -> None:
    if not condition:
        raise PlanError(reason)


class Kernel(Protocol):
    def __call__(self, addresses: tuple[int, ...], scalars: tuple[float, ...], stream: int, /) -> None:
        """`addresses` are those of the op's tensors, then of the workspace if the schedule needs one."""
