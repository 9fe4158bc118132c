"""One block of memory for all intermediate buffers, shared between those that are never alive together."""

from collections import defaultdict
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import reduce

from tilewright.graph.nodes import Graph
from tilewright.graph.views import Buffer
from tilewright.ops.tensor import round_up
from tilewright.sizes import example, is_open, maximum

ALIGNMENT = 128  # a cache line on a GPU, and two on a CPU
Lifetimes = Mapping[Buffer, range]


@dataclass(frozen=True)
class Arena:
    offsets: Mapping[Buffer, int]
    nbytes: int
    peak_bytes: int


def lifetimes(graph: Graph) -> dict[Buffer, range]:
    """The positions of the nodes during which each intermediate buffer holds something."""
    fixed = graph.fixed
    spans = {buffer: range(users[0], users[-1] + 1) for buffer, users in graph.users().items()}
    return {buffer: span for buffer, span in spans.items() if not buffer.constant and buffer not in fixed}


def _first_fit(lives: Lifetimes, priority: Callable[[Buffer], tuple[int, int]]) -> dict[Buffer, int]:
    offsets = {}
    taken: dict[int, list[tuple[int, int]]] = defaultdict(list)
    for buffer in sorted(lives, key=priority):
        size, offset = round_up(buffer.nbytes, ALIGNMENT), 0
        for start, stop in sorted({extent for position in lives[buffer] for extent in taken[position]}):
            if offset + size <= start:
                break
            offset = max(offset, stop)
        offsets[buffer] = offset
        for position in lives[buffer]:
            taken[position].append((offset, offset + size))
    return offsets


def _alive(lives: Lifetimes) -> dict[int, int]:
    alive: dict[int, int] = defaultdict(int)
    for buffer, span in lives.items():
        for position in span:
            alive[position] += round_up(example(buffer.nbytes), ALIGNMENT)
    return alive


def peak_bytes(lives: Lifetimes) -> int:
    """Of the largest set of buffers alive at once, which no placement can beat."""
    return max(_alive(lives).values(), default=0)


def _in_slots(lives: Lifetimes) -> Arena:
    """Buffers take turns in a few slots, each as large as its largest. That holds at any sizes."""
    slots: list[list[Buffer]] = []
    taken: dict[int, set[int]] = defaultdict(set)
    for buffer in sorted(lives, key=lambda buffer: (-example(buffer.nbytes), lives[buffer].start)):
        busy = set().union(*(taken[position] for position in lives[buffer]))
        if (free := next((slot for slot in range(len(slots)) if slot not in busy), len(slots))) == len(slots):
            slots.append([])
        slots[free].append(buffer)
        for position in lives[buffer]:
            taken[position].add(free)
    offsets, end = dict[Buffer, int](), 0
    for members in slots:
        offsets |= dict.fromkeys(members, end)
        end += round_up(reduce(maximum, dict.fromkeys(buffer.nbytes for buffer in members)), ALIGNMENT)
    return Arena(offsets, end, peak_bytes(lives))


def place(lives: Lifetimes) -> Arena:
    """First fit, in whichever of a few orders packs tightest."""
    if is_open(*(buffer.size for buffer in lives)):
        return _in_slots(lives)
    alive = _alive(lives)
    priorities: list[Callable[[Buffer], tuple[int, int]]] = [
        lambda buffer: (-buffer.nbytes, lives[buffer].start),
        lambda buffer: (-max(alive[position] for position in lives[buffer]), -buffer.nbytes),
        lambda buffer: (-len(lives[buffer]), -buffer.nbytes),
    ]

    def arena(offsets: dict[Buffer, int]) -> Arena:
        end = max((offset + buffer.nbytes for buffer, offset in offsets.items()), default=0)
        return Arena(offsets, round_up(end, ALIGNMENT), max(alive.values(), default=0))

    return min((arena(_first_fit(lives, priority)) for priority in priorities), key=lambda each: each.nbytes)
