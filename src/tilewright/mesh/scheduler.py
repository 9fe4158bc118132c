"""The order in which operators are placed."""

from collections import deque
from collections.abc import Container, Iterable, Sequence

from tilewright.mesh.operators import MeshTensor, Operator


def _with_producers(wanted: Iterable[Operator], done: Container[Operator]) -> set[Operator]:
    """Those that are not done, and all that they still lack."""
    found, unseen = set[Operator](), list(wanted)
    while unseen:
        if (op := unseen.pop()) not in done and op not in found:
            found.add(op)
            unseen += [read.tensor.producer for read in op.reads if read.tensor.producer]
    return found


def breadth_first(operators: Sequence[Operator], inputs: Iterable[MeshTensor]) -> list[Operator]:
    """From the inputs. What an operator still lacks goes just before it, and windows go with their matmul."""
    position = {op: index for index, op in enumerate(operators)}
    waiting, order = deque(user for tensor in inputs for user in tensor.consumers), dict[Operator, None]()
    for unreached in operators:  # some depend on no input
        waiting.append(unreached)
        while waiting:
            first = waiting.popleft()
            wanted = first.out.consumers if first.kind == "windows" else [first]
            for op in sorted(_with_producers(wanted, order), key=position.__getitem__):
                order[op] = None
                waiting += op.out.consumers
    return list(order)
