"""Judges a mapping from its rectangles, blocks and addresses alone, with none of the mapper's own arithmetic."""

from collections import Counter
from itertools import combinations, product
from math import ceil, prod

from tilewright.mesh.op_model import profile_of
from tilewright.mesh.options import BUDA_POLICIES

HOST_WINDOW = (0x3000_0000, 0x4000_0000)


def meet(one, other):
    return one[0] < other[1] and other[0] < one[1]


def check_l1(op, machine):
    """No other operator of the epoch has these cores, so its own buffers are all that they hold."""
    for one, other in combinations([(each.address, each.address + each.nbytes) for each in op.buffers], 2):
        assert not meet(one, other), "L1 overlaps"
    for buffer in op.buffers:
        assert machine.l1_first_address <= buffer.address <= machine.l1_bytes - buffer.nbytes, "outside L1"
        assert buffer.address % 64 == 0

    def tiles(purpose, read=None):
        own = (buffer for buffer in op.buffers if (buffer.purpose, buffer.read) == (purpose, read))
        return sum(buffer.nbytes // (2048 if buffer.tensor.dtype == "bf16" else 4096) for buffer in own)

    model = op.model
    assert tiles("output") >= 2 * model.streaming.stacks * prod(model.mblock + model.ublock)
    for read in {read.slot: read for read in reversed(op.operator.reads)}.values():  # an operand's parts share buffers
        if tiles("weights", read):
            assert read.tensor.is_constant
            assert tiles("weights", read) * len(op.cores) >= prod(read.tensor.tiles)
        elif read.tensor.dtype == "bf16" and profile_of(op.operator, machine).program:  # indices are fetched one by one
            assert tiles("input", read) >= 2 * (model.u_kt if read.role in ("left", "right") else 1)


def origin(edge, placed):
    """The operator whose tensor an edge brings, through any nops."""
    while edge.producer.kind == "nop":
        (edge,) = placed[edge.producer].edges
        assert not edge.spill, "a nop is fed through DRAM"
    return edge.producer


def check_edge_rules(epoch, placed):
    """TT-BUDA's, one pair at a time."""
    consumers, streams = set(), Counter()
    direct = [(op, edge) for op in epoch.ops for edge in op.edges if not edge.spill]
    for op, edge in direct:
        made, taken, role = placed[edge.producer].model, op.model, edge.read.role
        consumers.add((edge.producer, op))
        receivers = {"left": (taken.split[0], 1), "right": (1, taken.split[1])}.get(role, taken.split)
        streams[edge.producer] += prod(ceil(receivers[axis] / made.split[axis]) for axis in (0, 1))
        if "nop" in (op.operator.kind, edge.producer.kind):
            continue
        ublock = {"left": (taken.ublock[0], taken.u_kt), "right": (taken.u_kt, taken.ublock[1])}.get(role, taken.ublock)
        for axis in (axis for axis in (0, 1) if made.t[axis] > 1):
            assert edge.read.halo or made.split[axis] * made.mblock[axis] * made.ublock[axis] % ublock[axis] == 0
            if taken.t != (1, 1):
                assert taken.t[axis] > 1, "the ends stream different ways"
                assert role != ("right", "left")[axis]
                assert made.streaming.is_z_major or not taken.streaming.is_z_major
                fewer, more = sorted((made.t[axis], taken.t[axis]))
                assert more % fewer == 0
                assert more // fewer % taken.split[axis] == 0 or taken.split[axis] % (more // fewer) == 0
    assert max(Counter(producer for producer, _ in consumers).values(), default=0) <= 8, "too many consumers"
    assert max(streams.values(), default=0) <= 16, "too many streams"


def check_epochs(mapping):
    machine, when = mapping.machine, {}
    for number, epoch in enumerate(mapping.epochs):
        cores, placed = [core for op in epoch.ops for core in op.cores], {}
        assert len(cores) == len(set(cores)), "cores overlap"
        assert set(cores) <= set(machine.rectangle(*machine.grid))
        for op in epoch.ops:
            model, out = op.model, op.operator.out
            assert op.operator not in when
            for axis in (0, 1):
                assert (
                    model.t[axis] * model.mblock[axis] * model.ublock[axis] * model.split[axis] * 32
                    >= out.shape[1 + axis]
                )
            check_l1(op, machine)
            direct = {edge.read: edge for edge in op.edges if not edge.spill}
            for read in op.operator.reads:
                source, queue = read.tensor.producer, mapping.queues.get(read.tensor)
                assert source is None or source in when, "read before it is made"
                if read in direct:
                    assert direct[read].producer in placed
                    assert origin(direct[read], placed) is source
                else:
                    assert queue.live[0] <= when.get(source, 0) <= number <= queue.live[-1], "the queue is not live"
                    assert read.tensor.is_constant or queue.entries >= mapping.options.microbatch
                    assert source is None or read.tensor in mapping.epochs[when[source]].stores
            when[op.operator], placed[op.operator] = number, op
        takers = Counter(edge.producer for op in epoch.ops for edge in op.edges if not edge.spill)
        assert all(takers[op] == 1 for op in placed if op.kind == "nop"), "a nop feeds nothing"
        if mapping.author in BUDA_POLICIES:
            check_edge_rules(epoch, placed)
    assert {op for op in when if op.kind != "nop"} == set(mapping.flow.operators)


def buffers_read(grid, split, role):
    """The most that one core reads."""
    parts = (1 if role == "right" else split[0], 1 if role == "left" else split[1])

    def met(part, parts, buffers):
        return sum(meet((part * buffers, (part + 1) * buffers), (n * parts, (n + 1) * parts)) for n in range(buffers))

    return max(met(r, parts[0], grid[0]) * met(c, parts[1], grid[1]) for r, c in product(*map(range, parts)))


def check_queues(mapping):
    dram, extents = mapping.machine.dram, []
    for tensor, queue in mapping.queues.items():
        assert queue.buffer_bytes * len(queue.places) >= queue.entries * prod(tensor.shape) * min(
            tensor.dtype.itemsize, 4
        )
        low, high = (0, 1 << 30) if queue.is_on_host else (dram.first_address, dram.bank_bytes)
        for bank, address in queue.places:
            assert low <= address <= high - queue.buffer_bytes
            extent = (address, address + queue.buffer_bytes)
            assert queue.is_on_host or bank or not meet(extent, HOST_WINDOW), "in the host's window"
            extents.append(((queue.is_on_host, bank), extent, set(queue.live)))
        if queue.is_interleaved:
            assert queue.places == [(bank, queue.places[0].address) for bank in range(len(dram.banks))]
        elif not queue.is_on_host and tensor.name not in mapping.options.bank | mapping.options.interleave:
            readers = (use for use in queue.uses if use.op.operator is not tensor.producer)
            assert all(buffers_read(queue.form.grid, use.op.model.split, use.role) <= 39 for use in readers)
    for one, other in combinations(extents, 2):
        assert not (one[0] == other[0] and meet(one[1], other[1]) and one[2] & other[2]), "DRAM overlaps"


def check(plan):
    check_epochs(plan._mapping)
    check_queues(plan._mapping)
