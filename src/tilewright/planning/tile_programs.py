"""What all machines share in planning a tile program: the keys of its choices, and its one or two launches."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from functools import cache, lru_cache
from itertools import product
from math import gcd, prod
from typing import Any, NamedTuple, TypeVar

import msgspec
from msgspec.structs import replace

from tilewright.hardware.machine import Count
from tilewright.ops.tensor import Tensor, round_up
from tilewright.planning.schedule import Choices
from tilewright.sizes import example
from tilewright.tile.passes.rewrite import free_loops, sized
from tilewright.tile.passes.split import split, split_loop, whole
from tilewright.tile.program import TileProgram

C = TypeVar("C", bound=Choices)
WORKSPACE = -1  # the slot of its address
_PREFIX = "block_"
_SIZES_IN_AN_OCTAVE = 8
_ALIGNED, _LINE = 16, 128  # elements: no kernel depends on more in a size, and no price in a stride


@cache
def _with_blocks(base: type[C], loops: tuple[str, ...]) -> Any:
    fields = [(_PREFIX + name, Count) for name in loops]
    return msgspec.defstruct(base.__name__, fields, bases=(base,), frozen=True, kw_only=True)


def choices_with(base: type[C], blocks: Mapping[str, int], **others: object) -> C:
    """Each loop whose tile size is open adds the key `block_` and its variable's name."""
    choices: C = _with_blocks(base, tuple(blocks))(**others, **{_PREFIX + name: size for name, size in blocks.items()})
    return choices


def blocks_of(choices: Choices) -> dict[str, int]:
    keys = (key for key in choices.__struct_fields__ if key.startswith(_PREFIX))
    return {key.removeprefix(_PREFIX): getattr(choices, key) for key in keys}


def combinations(program: TileProgram, sizes: Mapping[int, Sequence[int]], most: int) -> Iterator[dict[str, int]]:
    """Of the sizes of each open loop. While there are too many, the longest list loses its last."""
    lists = {loop: list(dict.fromkeys(sizes[loop])) for loop in free_loops(program)}
    while prod(map(len, lists.values())) > most:
        max(lists.values(), key=len).pop()
    names = [program[loop].text for loop in lists]
    return (dict(zip(names, chosen, strict=True)) for chosen in product(*lists.values()))


class Places(NamedTuple):
    """Where a program's tensors lie, each as a slot of the call and an offset, and where its own workspace starts."""

    tensors: Sequence[tuple[int, int]]
    slots: int  # of the call, before that of the workspace
    workspace: int = 0

    @staticmethod
    def own(program: TileProgram) -> "Places":
        return Places([(slot, 0) for slot in range(len(program.tensors))], len(program.tensors))

    def with_temporaries(self, offsets: Sequence[int]) -> list[tuple[int, int]]:
        return [*self.tensors, *((WORKSPACE, self.workspace + offset) for offset in offsets)]


class Launches(NamedTuple):
    """`main` has its tile sizes. `merging` follows it if a loop is split, and is planned for itself."""

    main: TileProgram
    merging: TileProgram | None = None
    offsets: Sequence[int] = ()  # in the workspace, of the tensors that both take after the call's own
    workspace_bytes: int = 0


@lru_cache(256)
def _launches(program: TileProgram, blocks: tuple[tuple[str, int], ...], splits: int) -> Launches:
    if splits == 1:
        return Launches(sized(_whole(program), dict(blocks)))
    loop = split_loop(program)
    block = 1 if loop is None else program[loop].number or dict(blocks)[program[loop].text]
    parts, *rest = split(program, block, splits)
    return Launches(sized(parts, dict(blocks)), *rest)  # type: ignore[arg-type]


_whole = lru_cache(8)(whole)


def launches(program: TileProgram, choices: Any) -> Launches:
    return _launches(program, tuple(blocks_of(choices).items()), choices.splits)


def at_example(program: TileProgram) -> TileProgram:
    """With any sizes that a model leaves open fixed, and no guards left."""
    nodes = (replace(node, number=example(node.number)) for node in program.nodes)
    tensors = (
        each.with_axes([(example(extent), example(step)) for extent, step in each.axes]) for each in program.tensors
    )
    return replace(program, nodes=tuple(nodes), tensors=tuple(tensors))


def _blurred(size: int, kept: Collection[int]) -> int:
    """Rounded up by at most an eighth, and as well aligned as it was."""
    if size < _SIZES_IN_AN_OCTAVE * _ALIGNED or size in kept:
        return size
    return round_up(size, (1 << size.bit_length()) // (2 * _SIZES_IN_AN_OCTAVE)) - (size & -size) % _ALIGNED


def blurred(tensor: Tensor, kept: Collection[int]) -> Tensor:
    """Like those of neighbouring lengths, in all that a price or a rule depends on."""
    strides = (stride if stride < _LINE else _LINE + gcd(stride, _LINE) for stride in tensor.strides)
    return replace(tensor, shape=tuple(_blurred(extent, kept) for extent in tensor.shape), strides=tuple(strides))


def representative(program: TileProgram) -> TileProgram:
    """With its long sizes blurred, so that neighbouring lengths share their choices, and so their kernel."""
    fixed = {-axis for node in program.nodes for axis in node.axes}
    nodes = (
        replace(node, number=_blurred(node.number, fixed)) if node.op == "size" else node for node in program.nodes
    )
    return replace(
        program, nodes=tuple(nodes), tensors=tuple(blurred(each, fixed) for each in program.tensors), flops=0
    )
