"""Sinks transposes into loads, folds constants, and makes products accumulate."""

from functools import lru_cache

from msgspec.structs import replace

from tilewright.dtypes import FLOATS, DType
from tilewright.tile.meaning import evaluate, held
from tilewright.tile.passes.rewrite import Rewriter
from tilewright.tile.program import SCALAR, UNIT, TileNode, TileProgram


def simplified(program: TileProgram) -> TileProgram:
    return _accumulating(_folded(program))


def _is_free_to_transpose(new: Rewriter, position: int) -> bool:
    node = new[position]
    if node.axes == SCALAR or node.op in ("transpose", "iota"):
        return True
    return (node.is_elementwise or node.op == "load") and all(_is_free_to_transpose(new, arg) for arg in node.args)


def _transposed(new: Rewriter, position: int) -> int:
    node = new[position]
    if node.axes == SCALAR:
        return position
    if node.op == "transpose":
        return node.args[0]
    if not _is_free_to_transpose(new, position):
        return new.add(TileNode("transpose", (position,), node.dtype, node.axes[::-1], line=node.line))
    args = tuple(_transposed(new, arg) for arg in node.args)
    return new.add(replace(node, args=args, axes=node.axes[::-1], along=node.transposed_along))


def _unrounded(new: Rewriter, position: int, dtype: DType) -> int:
    """Products and stores round for themselves. Widening changes no value."""
    node = new[position]
    return node.args[0] if node.op == "cast" and node.dtype in (dtype, DType.f32) else position


def _folded(program: TileProgram) -> TileProgram:
    new = Rewriter(program)
    for position in range(len(program.nodes)):
        node = new.translated(position)
        args = [new[arg] for arg in node.args]
        if node.op == "transpose":
            new.moved[position] = _transposed(new, node.args[0])
        elif node.op == "dot":
            new.copy(position, args=tuple(_unrounded(new, arg, DType(node.text)) for arg in node.args))
        elif node.op == "end":  # with copies of any carries among them, the next values can be assigned in any order
            copies = (
                new.apply("broadcast", at, dtype=new[at].dtype) if new[at].op == "carry" else at for at in node.args
            )
            new.copy(position, args=tuple(copies))
        elif node.op == "store":
            new.copy(position, args=(*node.indices, _unrounded(new, node.args[-1], node.dtype)))
        elif node.is_elementwise and node.axes == SCALAR and all(arg.op in ("int", "real") for arg in args):
            values = [held([[arg.text or arg.number]], arg.dtype) for arg in args]
            value = evaluate(node, values, (1, 1)).item()
            literal = {"op": "real", "text": repr(value)} if node.dtype in FLOATS else {"op": "int", "number": value}
            new.copy(position, args=(), **literal)
        else:
            new.copy(position)
    return new.finish()


@lru_cache(32)
def with_column_stores(program: TileProgram) -> TileProgram:
    """A column that is transposed only to be stored as a vector is stored as it is."""
    new = Rewriter(program)
    for position, node in enumerate(program.nodes):
        is_vector = node.op == "store" and node.axes[0] == UNIT and program[node.args[-1]].op == "transpose"
        if is_vector and all(program[index].axes == SCALAR for index in node.indices):
            store = new.translated(position)
            column = new[store.args[-1]].args[0]
            new.copy(position, args=(*store.indices, column), axes=store.axes[::-1], along=store.transposed_along)
        else:
            new.copy(position)
    return new.finish()


def _accumulating(program: TileProgram) -> TileProgram:
    """`c + a @ b` becomes one node, where the product has no other use."""
    new = Rewriter(program)
    for position, node in enumerate(program.nodes):
        for product, addend in (node.args[::-1], node.args) if node.op == "add" else ():
            dot = program[product]
            is_alone = program.users[product] == [position] and program.scopes[product] == program.scopes[position]
            if dot.op == "dot" and is_alone and program[addend].axes == dot.axes:
                factors = new.translated(product)
                new.moved[position] = new.add(replace(factors, args=(*factors.args, new.moved[addend])))
                break
        else:
            new.copy(position)
    return new.finish()
