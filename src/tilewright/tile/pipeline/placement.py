"""Where values lie: in a ring, staged in shared memory, or in the consumers' registers."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, replace

from tilewright.dtypes import FLOATS, DType
from tilewright.ops.tensor import round_up
from tilewright.tile.memory import Region, first_fit
from tilewright.tile.parts import Ring, Tile
from tilewright.tile.passes.edges import TileExtents, is_bulk_operand
from tilewright.tile.passes.fusion import inlined
from tilewright.tile.pipeline.form import FilledRing, RingLoad, SharedOperand
from tilewright.tile.program import NOWHERE, UNIT, TileNode, TileProgram

_MOST_STAGES = 6


@dataclass(frozen=True)
class Workers:
    """What a machine and its choices tell the shared passes."""

    consumers: int
    alignment: int
    # A tile in shared memory, from a name, a type, and its slow and its dense extent.
    shared_tile: Callable[[str, DType, int, int], Tile]
    # How many partial results of a reduction, along each side, must meet in shared memory.
    partials: tuple[int, int]
    capacity: int
    stages: int = 0  # of rings in innermost loops, or 0 for as many as fit
    rotate: bool = False
    turns: bool = False
    paired: int | None = None  # the parallel axis along which two blocks share their loads
    may_multicast: Callable[[TileProgram, int, SharedOperand], bool] = lambda *_: False
    may_prefetch: Callable[[TileProgram, int, SharedOperand], bool] = lambda *_: False


def dense_side(program: TileProgram, load: TileNode) -> int:
    """The side of a loaded tile along which its tensor's elements lie closest."""
    strides = program.tensors[load.number].strides
    steps = {side: abs(stride) for side, stride in zip(load.along, strides, strict=True) if side != NOWHERE}
    return 0 if steps.get(0) == 1 != steps.get(1) else 1


class Placement:
    def __init__(self, program: TileProgram, extents: TileExtents, workers: Workers) -> None:
        self.program, self.extents, self.workers = program, extents, workers
        operands = (arg for dot in program.find("dot") for arg in program[dot].args[:2])
        self.factors = {operand for operand in operands if is_bulk_operand(program, operand)}
        gathers = program.sources(index for load in self.factors for index in program[load].args) & program.indexing
        # A column is a few values that many elements read. The producer has no tiles, so it works out its own indices.
        self.inlined = inlined(program, lambda tile: program[tile].axes[1] != UNIT, gathers, self.factors)
        self.statements = {
            scope: [at for at in program.body(scope) if at not in self.inlined and not self._is_only_factor(at)]
            for scope in (NOWHERE, *program.find("loop"))
        }
        self.shared: dict[tuple[int, int], SharedOperand] = {}
        self.prefetched: dict[int, SharedOperand] = {}
        self.rings: list[FilledRing] = []
        self.uses: list[tuple[int, int]] = []  # for each ring, the first and last statements of its scope that read it
        self._stage_operands()
        self._fill_rings()
        self.prefetches = self._prefetch(excluded=gathers)  # for each statement that has one, its ring
        self._deepen_rings()

    def _is_only_factor(self, position: int) -> bool:
        return position in self.factors and not self.program.readers(position)

    def _tile(self, name: str, dtype: DType, value: int, dense: int) -> Tile:
        extents = [self.extents.of(self.program, axis) for axis in self.program[value].axes]
        return self.workers.shared_tile(name, dtype, extents[1 - dense], extents[dense])

    def _stage_operands(self) -> None:
        program = self.program
        for position, node in enumerate(program.nodes):
            held = DType.f32 if node.dtype in FLOATS else DType.i64
            name = f"{node.op} at line {node.line}"
            if node.op == "transpose":
                self.shared[position, 0] = SharedOperand(self._tile(name, held, node.args[0], 1), 1)
            elif node.op == "reduce" and (partials := self.workers.partials[node.number]) > 1:
                kept = self.extents.of(program, node.axes[1 - node.number])
                self.shared[position, 0] = SharedOperand(self.workers.shared_tile(name, held, partials, kept), 1)
            elif node.op == "dot":
                for side in (0, 1) if node.text == DType.f32 else (1,):  # tensor cores take `a` from registers
                    if not is_bulk_operand(program, node.args[side]):
                        tile = self._tile(name, DType(node.text), node.args[side], 1)
                        self.shared[position, side] = SharedOperand(tile, 1)

    def _statement_in(self, scope: int, dot: int) -> int:
        return next(each for each in (dot, *self.program.enclosing(dot)) if self.program.scopes[each] == scope)

    def _batch(self, statement: int) -> list[int]:
        """It, and the products beside it that are issued together."""
        program = self.program
        batches: list[list[int]] = []
        for each in self.statements[program.scopes[statement]]:
            if (
                batches
                and program[each].op == program[batches[-1][0]].op == "dot"
                and not self._reads(each, batches[-1])
            ):
                batches[-1].append(each)
            else:
                batches.append([each])
        return next(batch for batch in batches if statement in batch)

    def inputs(self, statement: int) -> set[int]:
        """The values with homes that a statement reads, through whatever is inlined in it."""
        found = set()
        for arg in self.program[statement].args:
            found |= self.inputs(arg) if arg in self.inlined else {arg}
        return found

    def _reads(self, statement: int, values: list[int]) -> bool:
        return not self.inputs(statement).isdisjoint(values)

    def _fill_rings(self) -> None:
        """A slice that is read both as it is and transposed is fetched once. Tiles that live alike share a ring."""
        program = self.program
        readers: dict[object, list[tuple[int, int]]] = {}
        for dot in program.find("dot"):
            for side, position in enumerate(program[dot].args[:2]):
                if is_bulk_operand(program, position):
                    load, dense = program[position], dense_side(program, program[position])
                    runs = tuple(axis != NOWHERE and (axis == dense, load.axes[axis]) for axis in load.along)
                    key = load.number, load.args, runs, program[dot].text, program.scopes[position]
                    readers.setdefault(key, []).append((dot, side))
        by_life: dict[tuple[int, int], list[list[tuple[int, int]]]] = {}
        for users in readers.values():
            scope = program.scopes[program[users[0][0]].args[users[0][1]]]
            statements = [self._statement_in(scope, dot) for dot, _ in users]
            by_life.setdefault((self._batch(min(statements))[0], self._batch(max(statements))[-1]), []).append(users)
        for life, members in sorted(by_life.items()):
            self.uses.append(life)
            firsts = (users[0] for users in members)
            loads = [(program[dot].args[side], DType(program[dot].text)) for dot, side in firsts]
            operands = self._add_ring([(load, self._loaded_tile(load, dtype)) for load, dtype in loads])
            for users, operand in zip(members, operands, strict=True):
                for dot, side in users:
                    dense = dense_side(program, program[program[dot].args[side]])
                    self.shared[dot, side] = operand._replace(dense_side=dense)

    def _add_ring(self, tiles: Sequence[tuple[int, Tile]]) -> list[SharedOperand]:
        """From loads, and their tiles."""
        program, workers, fills, offset = self.program, self.workers, [], 0
        for load, tile in tiles:
            operand = SharedOperand(tile, dense_side(program, program[load]), len(self.rings), offset)
            axes = program.find("parallel")
            is_common = workers.paired is not None and axes[workers.paired] not in program.sources([load])
            fills.append(RingLoad(load, operand, is_common and workers.may_multicast(program, load, operand)))
            offset += round_up(tile.nbytes, workers.alignment)
        name = f"ring of {' and '.join(tile.name for _, tile in tiles)}"
        self.rings.append(FilledRing(Ring(name, tuple(tile for _, tile in tiles), 1), fills, offset))
        return [fill.operand for fill in fills]

    def _loaded_tile(self, load: int, dtype: DType) -> Tile:
        node = self.program[load]
        return self._tile(self.program.names[node.number], dtype, load, dense_side(self.program, node))

    def _prefetch(self, excluded: Collection[int]) -> dict[int, int]:
        """Other loads that the producer can fetch. Waiting for memory itself, a consumer would stall."""
        program, by_statement = self.program, dict[int, dict[int, Tile]]()
        for load in program.find("load"):
            if load in program.indexing and load not in excluded and not self._is_only_factor(load):
                tile = self._loaded_tile(load, program.tensors[program[load].number].dtype)
                if self.workers.may_prefetch(program, load, SharedOperand(tile, dense_side(program, program[load]))):
                    (statement,) = self.inlined.get(load, [load])
                    by_statement.setdefault(statement, {})[load] = tile
        rings = {}
        for statement, tiles in by_statement.items():
            rings[statement] = len(self.rings)
            self.uses.append((statement, statement))
            self.prefetched |= zip(tiles, self._add_ring(list(tiles.items())), strict=True)
        return rings

    def _deepen_rings(self) -> None:
        """Inner rings come first, up to two stages. Outer factors then get a second, and inner rings the rest."""
        program, workers, inner, outer = self.program, self.workers, [], []
        for ring, (statement, _) in enumerate(self.uses):
            if all(program[at].op != "loop" for at in program.body(program.scopes[statement])):
                inner.append(ring)
            elif ring not in self.prefetches.values():
                outer.append(ring)
        inner_pitch, outer_pitch = (sum(self.rings[ring].stage_pitch for ring in each) for each in (inner, outer))
        spare = workers.capacity - max((region.end for region in self.regions().values()), default=0)
        outer_stages = 2 if ((workers.stages or 2) - 1) * inner_pitch + outer_pitch <= spare else 1
        spare -= (outer_stages - 1) * outer_pitch
        self.stages = workers.stages or min(1 + max(spare, 0) // max(inner_pitch, 1), _MOST_STAGES)
        for ring, stages in (dict.fromkeys(inner, self.stages) | dict.fromkeys(outer, outer_stages)).items():
            self.rings[ring] = self.rings[ring]._replace(ring=replace(self.rings[ring].ring, stages=stages))

    def regions(self) -> dict[object, Region]:
        """A ring is always in use, for its producer runs ahead. A staged tile lives only in its statement."""
        regions: dict[object, Region] = {}
        lives: dict[object, range] = {}
        for number, each in enumerate(self.rings):
            regions[number] = Region(each.ring.name, 0, each.ring.stages * each.stage_pitch)
            lives[number] = range(len(self.program.nodes))
        for key, operand in self.shared.items():
            if operand.ring is None:
                regions[key] = Region(operand.tile.name, 0, round_up(operand.tile.nbytes, self.workers.alignment))
                lives[key] = range(key[0], key[0] + 1)
        return first_fit(regions, lives)
