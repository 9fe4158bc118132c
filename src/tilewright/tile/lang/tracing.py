"""A kernel's Python, recorded as a program.

A sequential loop's body is traced twice. Wherever the second pass reads a value of the first, and the first read
one from before the loop, that value is carried. The second pass is kept. So no source text is needed, and helper
functions, tuples and lists all work.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from msgspec.structs import replace

from tilewright.errors import InputError
from tilewright.tile.lang.session import Session, located, refuse, users_frame
from tilewright.tile.lang.values import TensorRef, TileRange, TileValue
from tilewright.tile.program import LOOPS, TileNode

_SAME_STEPS = "every iteration must take the same steps; Python's own numbers and flags cannot change in a loop"


def _state(name: str, value: object) -> Iterator[tuple[str, object]]:
    """A local variable as it can be compared later: tiles, plain values, and containers of those."""
    if isinstance(value, list | tuple | set | dict):
        yield f"len({name})", len(value)
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            if not isinstance(item, list | dict) or item is not value:
                yield from _state(f"{name}[{key!r}]", item)
    elif isinstance(value, TileValue | TileRange | TensorRef | int | float | str | None):
        yield name, value


def _locals() -> dict[str, object]:
    return dict(entry for name, value in users_frame().f_locals.items() for entry in _state(name, value))


class Tracer(Session):
    def __init__(self, file: str) -> None:
        super().__init__()
        self.file, self.order = file, list[int]()
        self.expired: set[int] = set()  # values of loops that have ended
        self.results: dict[int, int] = {}  # from a loop's last value to the carry that keeps it
        self.open: list[int] = []  # loops whose bodies have not come to their end

    def value(self, position: int) -> None:
        return None

    def _live(self, position: int) -> int:
        while position in self.results:
            position = self.results[position]
        return position

    def emit(self, node: TileNode) -> int:
        node = replace(node, args=tuple(map(self._live, node.args)))
        for source in self.expired.intersection(node.reads):
            raise refuse(
                f"this uses a value from line {self.nodes[source].line}, inside a loop that has ended; to keep it, "
                "give one variable a tile before the loop, and update that variable from its own value in the loop"
            )
        self.order.append(self.add(node))
        return self.order[-1]

    def _error(self, position: int, message: str) -> InputError:
        return InputError(located(self.file, self.nodes[position].line, message))

    def _name(self, positions: Sequence[int]) -> None:
        """Overrides and errors call a loop by its variable."""
        for name, value in users_frame().f_locals.items():
            if isinstance(value, TileRange) and value.axis in positions and not self.nodes[value.axis].text:
                self.nodes[value.axis] = replace(self.nodes[value.axis], text=name)

    def describe(self, axes: Sequence[int]) -> str:
        self._name(axes)
        return super().describe(axes)

    def iterate(self, loops: Sequence[TileNode], wrap: Callable[[list[int]], Any]) -> Iterator[Any]:
        states, passes = [_locals()], []
        for _ in range(2):
            first = len(self.order)
            positions = [self.emit(loop) for loop in loops]
            self.open.append(positions[0])
            yield wrap(positions)
            if (unfinished := self.open.pop()) != positions[0]:
                raise self._left_early(unfinished)
            self._name(positions)
            passes.append(self.order[first:])
            states.append(_locals())
        del self.order[-len(passes[0]) - len(passes[1]) :]
        self._close(passes[0], passes[1], states)

    def _left_early(self, loop: int) -> InputError:
        return self._error(loop, "this loop is left by break or return; give it a bound instead, or use tl.where")

    def _carries(self, first: Sequence[int], second: Sequence[int]) -> dict[tuple[int, int], int]:
        """Finds them, as (initial value, next value), and has the second pass read them."""
        carries: dict[tuple[int, int], int] = {}
        shift = second[0] - first[0]
        if len(first) != len(second):
            raise self._error(second[0], f"{_SAME_STEPS}. Start a carried value as a tile, with tl.zeros or tl.full")
        for before, position in zip(first, second, strict=True):
            earlier, node = self.nodes[before], self.nodes[position]
            if replace(earlier, args=node.args, axes=node.axes, dtype=node.dtype) != node:
                raise self._error(position, _SAME_STEPS)
            args = []
            for was, arg in zip(earlier.args, node.args, strict=True):
                if was < first[0] <= arg < second[0]:
                    if (was, arg + shift) not in carries:
                        carries[was, arg + shift] = self._carry(was, arg + shift, position)
                    args.append(carries[was, arg + shift])
                elif arg == (was if was < first[0] else was + shift):
                    args.append(arg)
                else:
                    raise self._error(position, "a carried value must be computed in the loop from the last iteration")
            if any(first[0] <= axis < second[0] for axis in node.axes):
                raise self._error(position, "a tile cannot be carried along the axis that the loop steps through")
            self.nodes[position] = replace(node, args=tuple(args))
        return carries

    def _carry(self, initial: int, following: int, user: int) -> int:
        start, end = self.nodes[initial], self.nodes[following]
        if (start.dtype, start.axes) != (end.dtype, end.axes):
            was, becomes = (f"{node.dtype} {self.describe(node.axes)}" for node in (start, end))
            raise self._error(user, f"a carried value starts as {was}, but becomes {becomes}; start it as the latter")
        return self.add(TileNode("carry", (initial,), start.dtype, start.axes))

    def _is_left_over(self, value: TileValue, body: Sequence[int]) -> bool:
        """Whether it is from a loop that has ended, such as this one in the last iteration of an outer loop."""
        is_from_here = value.position in self.results and self.nodes[value.position].line in (
            self.nodes[at].line for at in body
        )
        return is_from_here or self._live(value.position) in self.expired

    def _close(self, first: list[int], second: list[int], states: Sequence[Mapping[str, object]]) -> None:
        loop, carries = second[0], self._carries(first, second)
        before, once, twice = states
        if self.nodes[loop].op == "parallel" and carries:
            raise self._error(loop, "iterations of a parallel loop cannot pass values on; use a sequential loop inside")
        lasts = [following for _, following in carries]
        results = {last: carry for (_, last), carry in carries.items() if lasts.count(last) == 1}
        initials = {last: initial for initial, last in carries}
        for name, value in twice.items():
            earlier = before.get(name, value)
            if isinstance(earlier, TileValue) and self._is_left_over(earlier, first):
                continue
            if isinstance(value, TileValue) and value.position >= first[0]:
                # After no iteration at all, the variable must hold what the carry would.
                last = self._live(value.position)
                is_same = isinstance(earlier, TileValue) and self._live(earlier.position) == initials.get(last)
                if earlier is not value and not is_same:
                    results.pop(last, None)
            elif not isinstance(value, TileRange) and not _same(earlier, once.get(name), value):
                raise self._error(loop, f"`{name}` changes in this loop, but {_SAME_STEPS}")
        self.expired.update(range(first[0], len(self.nodes)))
        self.expired.difference_update(results.values())
        self.results |= results
        if self.nodes[loop].op == "parallel":
            self.order += second
        else:
            self.order += [loop, *carries.values(), *second[1:], self.add(TileNode("end", (loop, *lasts)))]

    def merge(self, carries: Sequence[int], combine: Callable[[list[int]], Sequence[int]]) -> None:
        carries = [self._live(carry) for carry in carries]
        landmarks = [op for op in (self.nodes[position].op for position in self.order) if op in ("parallel", "merge")]
        if self.depth != 1 or landmarks[-1:] != ["parallel"]:
            raise refuse("tl.merge may stand once, directly inside the parallel loop")
        if any(self.nodes[carry].op != "carry" for carry in carries) or len(set(carries)) != len(carries):
            raise refuse("tl.merge takes the values that a loop carries, each once, just as the loop leaves them")
        others = [self.emit(replace(self.nodes[carry], op="other", args=(carry,))) for carry in carries]
        self.emit(TileNode("merge", (*carries, *combine(others))))

    def finished(self) -> tuple[TileNode, ...]:
        """The nodes that were kept, numbered in order."""
        if self.open:
            raise self._left_early(self.open[-1])
        numbers = {position: number for number, position in enumerate(self.order)}
        nodes, names = [], list[str]()
        for node in (self.nodes[position] for position in self.order):
            rows, columns = (numbers.get(axis, axis) for axis in node.axes)
            node = replace(node, args=tuple(numbers[arg] for arg in node.args), axes=(rows, columns))
            if node.op in LOOPS:
                names.append(name := node.text or "tiles")
                node = replace(node, text=name if names.count(name) == 1 else f"{name}_{names.count(name)}")
            nodes.append(node)
        return tuple(nodes)


def _same(*values: Any) -> bool:
    def key(value: Any) -> object:
        return value.position if isinstance(value, TileValue) else repr(value)

    return len(set(map(key, values))) == 1
