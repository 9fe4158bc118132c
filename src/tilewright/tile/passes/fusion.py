"""Fusion: which tiles need a home in memory. The others are computed inside the statements that read them."""

from collections.abc import Callable, Collection

from tilewright.dtypes import FLOATS
from tilewright.tile.program import SCALAR, TileProgram

_CHEAP = ("iota", "add", "sub", "less", "at_most", "equal", "and", "or", "xor")


def _cheaper_to_repeat(program: TileProgram) -> set[int]:
    """Scalars that are broadcast, and the positions and masks that follow from them."""
    found: set[int] = set()
    for position, node in enumerate(program.nodes):
        is_cheap = node.op == "broadcast" or (node.op in _CHEAP and node.dtype not in FLOATS)
        if is_cheap and all(arg in found or program[arg].axes == SCALAR for arg in node.args):
            found.add(position)
    return found


def inlined(
    program: TileProgram,
    may_inline: Callable[[int], bool],
    always: Collection[int] = (),
    factors: Collection[int] = (),
) -> dict[int, set[int]]:
    """Each with the statements that compute it. `may_inline` is the machine's say on a tile that has one reader.

    Products do not read the `factors` through their homes, so they do not count as readers.
    """
    statements: dict[int, set[int]] = {}
    cheap = _cheaper_to_repeat(program)
    for position in reversed(range(len(program.nodes))):
        node = program[position]
        if node.axes == SCALAR or not (node.is_elementwise or node.op in ("load", "iota")):
            continue
        users = program.readers(position) if position in factors else program.users[position]
        readers = {each for user in users for each in statements.get(user, {user})}
        if any(program[each].op == "end" for each in readers) and position not in always:
            continue  # a carry that it reads may be assigned first
        is_local = len(readers) == 1 and all(program.scopes[each] == program.scopes[position] for each in readers)
        if position in cheap or position in always or (is_local and may_inline(position)):
            statements[position] = readers
    return statements


def accumulators(program: TileProgram) -> dict[int, int]:
    """A product adds into its carry in place if nothing else in the loop reads either."""
    found = {}
    for loop, carried in program.carried.items():
        for carry, dot in carried.items():
            node = program[dot]
            if node.op != "dot" or len(node.args) < 3 or program.scopes[dot] != loop or len(program.users[dot]) > 1:
                continue
            readers = [user for user in program.users[carry] if loop in program.enclosing(user)]
            addend = node.args[2]
            is_rescaled = readers == [addend] and program[addend].is_elementwise and program.users[addend] == [dot]
            if is_rescaled or (readers == [dot] and addend == carry):
                found[dot] = carry
    return found


def swept_axes(program: TileProgram, statement: int) -> tuple[int, int]:
    """The axes that a statement's loop runs over."""
    node = program[statement]
    return program[node.args[0]].axes if node.op in ("reduce", "transpose") else node.axes
