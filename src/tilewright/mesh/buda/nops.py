"""TT-BUDA's last remedy for a fork and join: operators that only hold tiles, on the shorter path."""

from collections import Counter
from collections.abc import Callable, Sequence
from math import ceil

from tilewright.hardware.tensix import Tensix
from tilewright.mesh.balancer import Balancer
from tilewright.mesh.buda.first_fit import Nops
from tilewright.mesh.buda.listing import preferring
from tilewright.mesh.buffering import Choice, Edge
from tilewright.mesh.jobs import copy_job
from tilewright.mesh.l1 import usable_l1
from tilewright.mesh.legaliser import best_models
from tilewright.mesh.operators import MeshTensor, Operator, Read
from tilewright.mesh.placer import Pick

_ATTEMPTS = 2  # for one edge, before it is left to DRAM


def _nop(read: Read, number: int) -> Operator:
    tensor = read.tensor
    out = MeshTensor(f"{tensor.name}.nop{number}", tensor.view, tensor.shape)
    reads = [Read(tensor, "side", tensor.nbytes)]
    out.producer = Operator(out.name, "nop", out, reads, copy_job(tensor.view.dtype, tensor.shape), carries=read)
    return out.producer


def _nops_for(edge: Edge, first: int, rows: int, pace: float, machine: Tensix) -> list[Pick]:
    """Enough to hold the deficit, each on the fewest cores that keep the pace, and `rows` high if it can be."""
    models = preferring(tuple(best_models(_nop(edge.read, first), machine)), lambda model: model.cycles <= pace)
    model = min(preferring(models, lambda model: model.grid[0] == rows), key=lambda model: model.cores)
    count = ceil(edge.deficit / (usable_l1(machine) * model.cores))
    return [(_nop(edge.read, first + number), model) for number in range(count)]


def with_nops(
    balancer: Balancer, start: int, solve: Callable[[Sequence[Operator], Nops], Choice], are_tall: bool = False
) -> Choice:
    """Solves an epoch again whenever its nops change. If they push their join out, they go, and it ends there.

    Nops that `are_tall` have as many rows as their fork.
    """
    run, nops = balancer.run_from(start), dict[Read, list[Pick]]()
    attempts, numbers = Counter[Read](), Counter[MeshTensor]()
    while True:
        choice = solve(run, nops)
        if pushed := [op for op in run if op not in choice.seats and any(read in nops for read in op.reads)]:
            end = run.index(pushed[0])
            if end > 1 and run[end - 1].kind == "windows":  # they go with their matmul
                end -= 1
            run = run[:end]
            nops = {read: nops[read] for op in run for read in op.reads if read in nops}
            continue
        epoch = balancer.estimate(choice)
        spills = [(op.operator, edge) for op in epoch.ops for edge in op.edges if edge.spill]
        wanting = [e for op, e in spills if e.is_shortcut and op not in choice.cuts and attempts[e.read] < _ATTEMPTS]
        useless = [read for op, edge in spills if (read := op.carries or edge.read) in nops]
        if wanting:  # the first join is the innermost
            edge, tensor = wanting[0], wanting[0].read.tensor
            rows = choice.seats[edge.producer].model.grid[0] if are_tall else 1
            more = _nops_for(edge, numbers[tensor], rows, epoch.pace, balancer.machine)
            nops[edge.read] = nops.get(edge.read, []) + more
            attempts[edge.read] += 1
            numbers[tensor] += len(more)
        elif useless:
            attempts[useless[0]] = _ATTEMPTS
            del nops[useless[0]]
        else:
            return choice
