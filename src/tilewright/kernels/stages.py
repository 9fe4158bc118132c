"""An op that runs as a few tile programs in order. Its choices are the last one's; the others take their defaults."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import Any, TypeAlias

from tilewright.hardware.machine import Machine
from tilewright.ops.op import Op
from tilewright.ops.tensor import Tensor, round_up
from tilewright.planning.backend import Planner
from tilewright.planning.schedule import Choices, Command, Kernel, Price, Schedule
from tilewright.planning.search import default
from tilewright.planning.tile_programs import WORKSPACE, Places, at_example
from tilewright.tile.lang.binding import Binding
from tilewright.tile.parts import Group, Ring, Tile
from tilewright.tile.program import TileProgram

_ALIGNMENT = 128


Link: TypeAlias = Callable[[Sequence[Command], int], Callable[[Sequence[Any]], Kernel]]


def stage(function: Callable[..., None], tensors: Mapping[str, Tensor], **constants: object) -> TileProgram:
    """Its tensors go by name: each is one of the op's, or else lies in the workspace."""
    return Binding(function, tuple(tensors), (), tuple(constants.items())).trace(tuple(tensors.values()))


@dataclass(frozen=True)
class StagedSchedule(Schedule[Any, Machine, Choices]):
    """Its problem names its tensors, in `named`."""

    schedules: Sequence[Any]  # of its tile programs
    link: Link | None  # a simulated machine has none

    @cached_property
    def given(self) -> dict[str, tuple[int, int]]:
        """For each tensor that is the op's, its slot, and the bytes past that address at which it starts."""
        return {name: (slot, 0) for slot, name in enumerate(self.problem.named)}

    @cached_property
    def _temporaries(self) -> tuple[dict[str, int], int]:
        """Their offsets in the workspace, and where they end."""
        offsets, end = {}, 0
        for program in (schedule.problem for schedule in self.schedules):
            for slot in program.output_slots:
                if program.names[slot] not in self.given:
                    offsets[program.names[slot]] = end
                    end += round_up(program.tensors[slot].span_bytes, _ALIGNMENT)
        return offsets, end

    @property
    def workspace_bytes(self) -> int:
        own: int = max(schedule.workspace_bytes for schedule in self.schedules)
        return self._temporaries[1] + own + _ALIGNMENT * bool(self._temporaries[0])  # even empty ones need an address

    def places(self, program: TileProgram) -> Places:
        offsets, end = self._temporaries
        places = [(WORKSPACE, offsets[name]) if name in offsets else self.given[name] for name in program.names]
        return Places(places, len(self.problem.tensors), end)

    def commands(self) -> list[Command]:
        return [command for each in self.schedules for command in each.commands_at(self.places(each.problem))]

    def build(self, device: int) -> Kernel:
        if self.link:
            commands = self.commands()
            return self.link(commands, device)([command.numbers for command in commands])
        calls = [(each.build(device), self.places(each.problem).tensors) for each in self.schedules]

        def run(addresses: tuple[int, ...], scalars: tuple[float, ...], stream: int) -> None:
            for kernel, places in calls:
                kernel(tuple(addresses[slot] + offset for slot, offset in places), (), stream)

        return run

    @cached_property
    def price(self) -> Price:
        limits: dict[str, float] = {}
        for schedule in self.schedules:
            limits |= {name: limits.get(name, 0) + seconds for name, seconds in schedule.price.limits.items()}
        return Price(sum(schedule.price.seconds for schedule in self.schedules), limits)

    def sources(self) -> dict[str, str]:
        files = {}
        for schedule in self.schedules:
            for name, text in schedule.sources().items():
                files[name if name.endswith(".cuh") else f"{schedule.problem.name}_{name}"] = text
        return files

    @property
    def steps(self) -> list[str]:
        return [step for schedule in self.schedules for step in schedule.steps]

    @property
    def parts(self) -> Sequence[Tile | Ring | Group]:
        return list(self.schedules[-1].parts)

    @property
    def peak_flops(self) -> float:
        return float(self.schedules[-1].peak_flops)


def staged_planner(
    tiles: Planner,
    link: Link | None,
    stages_of: Callable[[Any], Sequence[TileProgram]],
    representative: Callable[[Any], Op],
    family: type[StagedSchedule] = StagedSchedule,
) -> Planner:
    """`tiles` is a machine's planner of tile programs."""
    traced: Callable[[Any], Sequence[TileProgram]] = lru_cache(16)(stages_of)

    def schedule(op: Op, machine: Machine, choices: Choices) -> StagedSchedule:
        *others, last = traced(op)
        schedules = [
            tiles.schedule(each, machine, default(tiles, at_example(each), machine).schedule.choices) for each in others
        ]
        return family(op, machine, choices, (*schedules, tiles.schedule(last, machine, choices)), link)

    return Planner(lambda op, machine: tiles.candidates(traced(op)[-1], machine), schedule, representative)
