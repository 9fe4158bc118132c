"""Products on a unit of their own, beside a vector unit: which sums stay there, and which products run ahead."""

from collections.abc import Collection
from typing import NamedTuple

from msgspec.structs import replace

from tilewright.dtypes import DType
from tilewright.tile.passes.ranges import integer_ranges
from tilewright.tile.passes.rewrite import Rewriter
from tilewright.tile.program import TileProgram, reachable


def resident_sums(program: TileProgram) -> dict[int, int]:
    """The products that add into a carry which starts as zeros, and which nothing reads until their loop has ended.

    The loop is sure to run, so its first product can stand for the zeros.
    """
    found, ranges = {}, integer_ranges(program)
    for loop, carried in program.carried.items():
        start, stop = (ranges[arg] for arg in program[loop].args)
        for carry, dot in carried.items():
            initial = program[program[carry].args[0]]
            while initial.op in ("broadcast", "cast", "to_real"):
                initial = program[initial.args[0]]
            is_zero = initial.op in ("int", "real") and not float(initial.text or initial.number)
            readers = [user for user in program.users[carry] if loop in program.enclosing(user)]
            adds = program[dot].op == "dot" and program[dot].args[2:] == (carry,) and carry not in program[dot].args[:2]
            is_alone = readers == [dot] and len(program.users[dot]) == 1 and program.scopes[dot] == loop
            if is_zero and adds and is_alone and start.high < stop.low:
                found[dot] = carry
    return found


def without_addends(program: TileProgram) -> TileProgram:
    """Any other product gives only itself, and the vector unit adds."""
    new, resident = Rewriter(program), resident_sums(program)
    for position, old in enumerate(program.nodes):
        node = new.translated(position)
        if old.op == "dot" and old.args[2:] and position not in resident:
            product = new.add(replace(node, args=node.args[:2]))
            new.moved[position] = new.apply("add", node.args[2], product, dtype=DType.f32)
        else:
            new.copy(position)
    return new.finish()


class Skew(NamedTuple):
    """A software pipeline: a loop whose `tail` runs one iteration late, so that neither unit waits for the other.

    The tail is the products that need the vector unit's results, with the carries that they feed. It reads the
    values in `saved` as the rest of the body left them an iteration before.
    """

    tail: frozenset[int]
    saved: tuple[int, ...]


def skew_of(program: TileProgram, loop: int, early: Collection[int]) -> Skew | None:
    """`early` are the products that need nothing of the vector unit."""
    body, carried = program.body(loop), program.carried[loop]
    dots = [position for position in body if program[position].op == "dot"]
    late = {dot for dot in dots if dot not in early}
    if not late or len(late) == len(dots) or any(program[position].op == "loop" for position in body):
        return None
    if not program.uniform.isdisjoint(carried):
        return None
    followers = [*body, *carried]
    tail = reachable(late, lambda at: (each for each in followers if at in program.inputs(each)))
    is_plain = all(at in late or program[at].is_elementwise or program[at].op == "carry" for at in tail)
    if not is_plain or any(not tail.isdisjoint(program[dot].args[:2]) for dot in late):
        return None
    if any(carry in tail and value not in tail for carry, value in carried.items()):
        return None
    read = (arg for at in sorted(tail - late) if program[at].op != "carry" for arg in program[at].args)
    own = (arg for arg in read if program.scopes[arg] == loop and arg not in tail)
    return Skew(frozenset(tail), tuple(dict.fromkeys(own)))
