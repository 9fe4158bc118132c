"""A tile program's schedule on a GPU: one kernel, or two if a loop is split."""

from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property, lru_cache
from itertools import accumulate

from tilewright.backends.cuda.copy import Copy
from tilewright.backends.cuda.launch import Launch, LaunchSchedule
from tilewright.backends.cuda.operands import LINE_BYTES
from tilewright.backends.cuda.params import WORKSPACE, Address
from tilewright.backends.cuda.tiles import cost, emit
from tilewright.backends.cuda.tiles.block import TileBlock
from tilewright.backends.cuda.tiles.candidates import candidates
from tilewright.backends.cuda.tiles.choices import GpuTileChoices
from tilewright.backends.cuda.tiles.repacking import repacked
from tilewright.errors import PlanError
from tilewright.hardware.machine import Gpu
from tilewright.ops.tensor import round_up
from tilewright.planning import tile_programs
from tilewright.planning.backend import Planner
from tilewright.planning.schedule import Command, Price, require
from tilewright.tile.parts import Group, Ring, Tile
from tilewright.tile.passes.simplify import with_column_stores
from tilewright.tile.program import TileProgram


@lru_cache(32)
def _cheapest(program: TileProgram, machine: Gpu) -> GpuTileChoices:
    legal = []
    for choices in candidates(program, machine):
        with suppress(PlanError):
            legal.append(GpuTileSchedule(program, machine, choices))
    require(legal, "the merge's tiles are too large; cut their long axes with tl.tiles")
    return min(legal, key=lambda schedule: schedule.price.seconds).choices


@dataclass(frozen=True)
class GpuTileSchedule(LaunchSchedule[TileProgram, GpuTileChoices]):
    def __post_init__(self) -> None:
        _ = self.blocks

    @cached_property
    def pieces(self) -> tile_programs.Launches:
        program = repacked(self.problem)[0] if self.copies else self.problem
        return tile_programs.launches(with_column_stores(program), self.choices)

    @property
    def copies(self) -> dict[int, Copy]:
        return repacked(self.problem)[1] if self.choices.repack else {}

    @property
    def _copy_offsets(self) -> list[int]:
        """In the workspace, after the parts of a split loop. The last is where they end."""
        sizes = (round_up(copy.nbytes, LINE_BYTES) for copy in self.copies.values())
        return list(accumulate(sizes, initial=self.pieces.workspace_bytes))

    @cached_property
    def blocks(self) -> list[TileBlock]:
        main, merging = TileBlock(self.pieces.main, self.machine, self.choices), self.pieces.merging
        if merging is None:
            return [main]
        choices = _cheapest(tile_programs.at_example(merging), self.machine)
        return [main, *GpuTileSchedule(merging, self.machine, choices).blocks]

    def launches(self) -> list[Launch]:
        return self._launches_at(tile_programs.Places.own(self.problem))

    def commands_at(self, places: tile_programs.Places) -> list[Command]:
        return [launch.command for launch in self._launches_at(places)]

    def _launches_at(self, places: tile_programs.Places) -> list[Launch]:
        addresses = [Address(*place) for place in places.with_temporaries(self.pieces.offsets)]
        copying = []
        for (slot, copy), offset in zip(self.copies.items(), self._copy_offsets, strict=False):
            source, addresses[slot] = addresses[slot], Address(WORKSPACE, places.workspace + offset)
            copying.append(copy.launch(source, addresses[slot], dependent=True))
        return [*copying, *(emit.launch(block, addresses) for block in self.blocks if block.workers)]

    @cached_property
    def price(self) -> Price:
        prices = [cost.price(block) for block in self.blocks]
        limits = {name: sum(each.limits[name] for each in prices) for name in prices[0].limits}
        copying = sum(copy.seconds(self.machine) for copy in self.copies.values())
        return Price(copying + sum(each.seconds for each in prices), limits | ({"copies": copying} if copying else {}))

    @property
    def parts(self) -> list[Tile | Ring | Group]:
        return self.blocks[0].plan.parts

    @property
    def steps(self) -> list[str]:
        return [*map(str, self.copies.values())] + [
            f"{block.program.name}: {block.workers * block.plan.group.size} blocks of {block.threads} threads and "
            f"{block.shared_bytes:,} shared bytes take {block.plan.order.tiles * block.plan.group.size} tiles"
            for block in self.blocks
        ]

    @property
    def workspace_bytes(self) -> int:
        return self._copy_offsets[-1]

    @property
    def peak_flops(self) -> float:
        return self.machine.tensor_flops_per_cycle * self.machine.sms * self.machine.clock_hz


PLANNER = Planner(candidates, GpuTileSchedule, tile_programs.representative)
