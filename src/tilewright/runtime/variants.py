"""One op's launches over a region of sizes, as data and as something to call."""

from typing import NamedTuple

from tilewright.hardware.machine import Machine
from tilewright.planning.schedule import AnySchedule, Command, Kernel
from tilewright.runtime.machines import linker_of
from tilewright.sizes import OPENING, Numbers, evaluator


class Variant(NamedTuple):
    """How one op runs over some of the sizes."""

    commands: tuple[Command, ...]
    workspace_bytes: int

    @staticmethod
    def of(schedule: AnySchedule) -> "Variant":
        commands = tuple(schedule.commands())
        if any(OPENING in command.source for command in commands):
            raise TypeError("a size is a literal in the kernel")
        return Variant(commands, schedule.workspace_bytes)


class LinkedVariant:
    def __init__(self, variant: Variant, machine: Machine, device: int) -> None:
        self._bind = linker_of(machine).link(variant.commands, device)
        self._evaluate = evaluator(([command.numbers for command in variant.commands], variant.workspace_bytes))
        self._latest: tuple[object, Kernel] | None = None

    def at(self, numbers: Numbers) -> tuple[Kernel, int]:
        """And the bytes of its workspace. A new shape often leaves most ops as they were."""
        own, workspace_bytes = self._evaluate(numbers)
        if not (latest := self._latest) or latest[0] != own:
            latest = self._latest = own, self._bind(own)
        return latest[1], workspace_bytes
