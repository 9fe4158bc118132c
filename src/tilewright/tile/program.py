"""A tile program: what a kernel computes, in values. It names no thread, memory or barrier.

It is a flat list of nodes, which refer to earlier ones by position. Every value has two axes. Each is either a
loop, whose tiles it follows, or minus a fixed extent. `UNIT` broadcasts, and a scalar has it twice.

| op | args | |
|---|---|---|
| parallel, loop | start, stop | Where the present tile starts. `number` is its size, or 0 if the planner picks it |
| carry | initial value | A variable of the loop just before it. After the loop it keeps its last value |
| end | loop, next values | Closes the loop, and gives each of its carries the next value |
| block | perhaps a loop | The size of that loop's tiles, or else of the later one whose name is `text` |
| int, real | | A literal: `number`, or `text` |
| size | | `number`, which kernels take at run time, so that one serves many shapes |
| parameter | | Likewise the f32 in `text` |
| scalar | | The call's scalar at position `number` |
| iota | | 0, 1, 2... along its one axis |
| load, store | indices; value | Of tensor `number`. Outside it, loads give zero and stores are dropped |
| dot | a, b, perhaps an addend | `a` and `b` are first rounded to the type in `text` |
| reduce | value | Combines along axis `number`, by the operation in `text` |
| transpose, broadcast, cast | value | A cast rounds to a float type |
| other | carry | That carry as the next part of a split loop left it |
| merge | carries, merged values | Says how the parts of a split loop combine |

Any other op is elementwise, and is defined in `tile/meaning.py`.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cached_property
from typing import TypeAlias

import numpy as np

from tilewright.dtypes import FLOATS, DType
from tilewright.hardware.machine import Record
from tilewright.ops.tensor import Tensor

UNIT, NOWHERE = -1, -1
Axes: TypeAlias = tuple[int, int]
SCALAR: Axes = (UNIT, UNIT)
LOOPS = ("parallel", "loop")
STRUCTURAL = frozenset(
    (*LOOPS, "carry", "end", "block", "int", "real", "size", "scalar", "iota", "load", "store", "dot", "reduce")
) | {"parameter", "transpose", "other", "merge"}
PACKINGS = ("int4", "uint4")


def reachable(roots: Iterable[int], neighbours: Callable[[int], Iterable[int]]) -> set[int]:
    found, waiting = set(), list(roots)
    while waiting:
        if (position := waiting.pop()) not in found:
            found.add(position)
            waiting += neighbours(position)
    return found


class TileNode(Record, frozen=True, omit_defaults=True):
    """Values are bool, i64 or floats. A 16-bit float is held as the f32 of the same value.

    `along` has an entry for each axis of a loaded or stored tensor: 0 or 1 if its index counts up from the
    argument along that axis of the tile, and `NOWHERE` if the argument is the whole index, as in a gather.
    """

    op: str
    args: tuple[int, ...] = ()
    dtype: DType = DType.i64
    axes: Axes = SCALAR
    number: int = 0
    text: str = ""
    along: tuple[int, ...] = ()
    line: int = 0
    overruns: bool = False  # of a loop whose body itself hides all that lies past its stop
    usually_once: bool = False  # of a loop whose stop is loaded, for prices
    grain: int = 0  # of a loop whose length is mostly a multiple of this, for candidates
    stretches: bool = False  # of a loop that is there only to be split: each part takes its tiles in one step

    @property
    def is_elementwise(self) -> bool:
        return self.op not in STRUCTURAL

    @property
    def word(self) -> int:
        """What a kernel is passed for a size or a parameter."""
        return self.number if self.op == "size" else int(np.float32(self.text).view(np.int32))

    @property
    def indices(self) -> tuple[int, ...]:
        return self.args[: len(self.along)]

    @property
    def transposed_along(self) -> tuple[int, ...]:
        return tuple(side if side == NOWHERE else 1 - side for side in self.along)

    @property
    def reads(self) -> tuple[int, ...]:
        """Its arguments, and the loops whose tiles it follows."""
        return (*self.args, *(axis for axis in self.axes if axis >= 0))


class TileProgram(Record, frozen=True, dict=True, cache_hash=True, tag_field="kind", tag="program"):
    """It answers `Op`. Its parallel loops enclose everything, wherever they stand among the nodes."""

    name: str
    file: str
    nodes: tuple[TileNode, ...]
    tensors: tuple[Tensor, ...]
    names: tuple[str, ...]  # of the tensors
    scalars: int = 0
    flops: int = 0

    def __getitem__(self, position: int) -> TileNode:
        return self.nodes[position]

    def find(self, *ops: str) -> list[int]:
        return sorted(position for op in ops for position in self._by_op.get(op, ()))

    @cached_property
    def _by_op(self) -> dict[str, list[int]]:
        found: dict[str, list[int]] = {}
        for position, node in enumerate(self.nodes):
            found.setdefault(node.op, []).append(position)
        return found

    @cached_property
    def output_slots(self) -> tuple[int, ...]:
        return tuple(sorted({self[store].number for store in self.find("store")}))

    @property
    def real_scalars(self) -> set[int]:
        """The positions of the call's scalars that it reads as floats."""
        return {self[at].number for at in self.find("scalar") if self[at].dtype in FLOATS}

    @property
    def least_bytes(self) -> int:
        return sum(tensor.distinct_bytes for tensor in self.tensors)

    @property
    def pin_key(self) -> tuple[object, ...]:
        return self.name, *((self[loop].text, self[loop].number) for loop in self.find(*LOOPS))

    @cached_property
    def users(self) -> list[list[int]]:
        users: list[list[int]] = [[] for _ in self.nodes]
        for position, node in enumerate(self.nodes):
            for arg in node.args:
                users[arg].append(position)
        return users

    def readers(self, position: int) -> list[int]:
        """Its users, other than the products that it is only a factor of."""
        return [user for user in self.users[position] if self[user].op != "dot" or position in self[user].args[2:]]

    @cached_property
    def scopes(self) -> list[int]:
        """The innermost sequential loop round each node, or `NOWHERE`. A loop is outside itself, and its end inside."""
        scopes, inside = [], [NOWHERE]
        for position, node in enumerate(self.nodes):
            scopes.append(inside[-1])
            if node.op == "loop":
                inside.append(position)
            elif node.op == "end":
                inside.pop()
        return scopes

    def body(self, loop: int) -> list[int]:
        """The nodes directly inside a loop, without its carries and its end."""
        inside = (position for position, scope in enumerate(self.scopes) if scope == loop)
        return [position for position in inside if self[position].op not in ("carry", "end")]

    @cached_property
    def carried(self) -> dict[int, dict[int, int]]:
        """For each sequential loop, its carries and their next values."""
        carries = self.find("carry")
        return {
            loop: dict(zip((each for each in carries if self.scopes[each] == loop), values, strict=True))
            for loop, *values in (self[end].args for end in self.find("end"))
        }

    def sources(self, roots: Iterable[int]) -> set[int]:
        """The `roots`, and all that they depend on."""
        return reachable(roots, self._dependencies)

    def _dependencies(self, position: int) -> Sequence[int]:
        node = self[position]
        if node.op != "carry":
            return node.reads
        loop = self.scopes[position]
        return *node.reads, loop, self.carried[loop][position]

    @cached_property
    def uniform(self) -> set[int]:
        """The scalars that depend on no tile. Any worker can compute them for itself."""
        scalars = {at for at, node in enumerate(self.nodes) if node.axes == SCALAR and node.op not in ("store", "end")}
        while stray := {at for at in scalars if not scalars.issuperset(self.inputs(at))}:
            scalars -= stray
        return scalars

    @cached_property
    def indexing(self) -> set[int]:
        """The tiles that follow from positions, uniform scalars and tensors alone, as a gather's indices mostly do."""
        found: set[int] = set()
        for position, node in enumerate(self.nodes):
            is_plain = node.is_elementwise or node.op in ("iota", "load")
            if is_plain and node.axes != SCALAR and all(arg in found or arg in self.uniform for arg in node.args):
                found.add(position)
        return found

    def inputs(self, position: int) -> Sequence[int]:
        """Its arguments and, of a carry, its next value."""
        node = self[position]
        return (*node.args, self.carried[self.scopes[position]][position]) if node.op == "carry" else node.args

    def enclosing(self, position: int) -> Iterator[int]:
        while (position := self.scopes[position]) != NOWHERE:
            yield position

    def extents(self, access: TileNode) -> tuple[int, ...]:
        """Of the tensor that a load or a store sees. Packed bytes hold two elements each."""
        shape = self.tensors[access.number].shape
        return (*shape[:-1], 2 * shape[-1]) if access.text else shape

    def __str__(self) -> str:
        tensors = (f"{t.dtype}[{'x'.join(map(str, t.shape))}]" for t in self.tensors)
        return f"{self.name}({', '.join(tensors)})"
