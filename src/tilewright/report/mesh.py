"""A mapping onto the mesh in words: all of it, or why one operator or tensor is where it is."""

from collections.abc import Iterator, Sequence
from typing import Any

from tilewright.backends.tensix.formats import TILE
from tilewright.backends.tensix.mesh.epoch import PlacedOp
from tilewright.backends.tensix.mesh.l1 import Buffer, usable_l1
from tilewright.backends.tensix.mesh.mapping import MeshMapping
from tilewright.backends.tensix.mesh.operators import Tensor
from tilewright.backends.tensix.mesh.options import BUDA_POLICIES, find_name
from tilewright.backends.tensix.mesh.queues import Queue
from tilewright.report.units import duration
from tilewright.tiling.tensor import ceil_div

_ALLOCATORS = {
    "balanced": "weighs the hops to its cores against each bank's traffic and free space",
    "round_robin": "gives each buffer the next bank, largest buffers first",
    "flip_flop": "gives even and odd epochs a half of the banks each to write, and takes banks in turn",
    "greatest_capacity": "gives each buffer the emptiest bank",
    "closest": "gives each buffer the nearest bank that its queue has not used yet",
}
_WEIGHTS = {
    "resident": "stay in L1, on every core that needs them",
    "shared": "stay in L1, divided among the cores of a column, which multicast them",
    "streamed": "are streamed from DRAM, as they do not fit in L1 with these blocks",
}
_USED_ONCE = "are streamed from DRAM, as a microbatch of 1 uses them only once"


def _by(extents: Sequence[int]) -> str:
    return "×".join(map(str, extents))


def _count(number: int, noun: str) -> str:
    return f"{number} {noun}{'s' * (number != 1)}"


def _size(nbytes: float) -> str:
    return f"{nbytes / 2**20:,.1f} MiB" if nbytes >= 2**20 else f"{nbytes / 2**10:,.0f} KiB"


def _extent(buffer: Buffer) -> str:
    return f"{buffer.address:#08x} to {buffer.address + buffer.nbytes - 1:#08x}"


def _position(op: PlacedOp) -> str:
    (row, column), is_transposed, _ = op.seat.spot
    return f"{_by(op.model.grid)} at {row},{column}{' transposed' * is_transposed}"


def _home(mapping: MeshMapping, queue: Queue) -> str:
    (rows, columns), count = queue.blocking.grid, len(queue.places)
    matrices, height, width = queue.blocking.tiles
    panel = _by([matrices] * (matrices > 1) + [ceil_div(height, rows) * TILE, ceil_div(width, columns) * TILE])
    panels = f"{_count(count, 'panel')} of {panel}"
    if queue.is_on_host:
        return f"{panels} in host hugepage {', '.join(map(str, sorted({place.bank for place in queue.places})))}"
    banks = ", ".join(str(place.bank) for place in queue.places)
    return f"{panels} in bank{'s' * (count > 1)} {banks}; {queue.total_hops(mapping.machine)} hops"


def explain_mapping(mapping: MeshMapping) -> str:
    machine, options = mapping.machine, mapping.options
    seconds = sum(epoch.cycles for epoch in mapping.epochs) / machine.clock_hz
    in_dram = [queue for queue in mapping.queues.values() if not queue.is_on_host]
    rate = f", {options.microbatch / seconds:,.0f} inputs/s" if seconds else ""
    operators, epochs = _count(len(mapping.flow.operators), "operator"), _count(len(mapping.epochs), "epoch")
    hops = sum(queue.total_hops(machine) for queue in in_dram)
    lines = [
        f"mapping of {operators} in {epochs} on {machine.name}",
        f"policy      {options.policy}, on {_by(machine.grid)} cores, in bf16 at HiFi4",
        f"predicted   {duration(seconds)} for a microbatch of {options.microbatch}{rate}",
        f"DRAM        {options.dram}: {_count(len(in_dram), 'queue')}, {hops:,} hops in all",
    ]
    for number, epoch in enumerate(mapping.epochs):
        bound = max(epoch.limits, key=epoch.limits.__getitem__)
        lines += [
            "",
            f"epoch {number}: {sum(len(op.cores) for op in epoch.ops)} cores, {epoch.cycles:,.0f} cycles, "
            f"bound by {epoch.slowest.name if bound == 'operator' else bound}",
            f"  {'grid':<24}{'cycles':>11}{'t':>7}{'L1':>10}  operator",
            *(
                f"  {_position(op):<24}{op.cycles:>11,}{_by(op.model.t):>7}{_size(op.l1_bytes):>10}  {op.name}"
                for op in epoch.ops
            ),
        ]
    queues = [f"  {tensor.name}: {_home(mapping, queue)}" for tensor, queue in mapping.queues.items()]
    return "\n".join([*lines, "", "queues", *queues])


def _rivals(mapping: MeshMapping, op: PlacedOp) -> Iterator[str]:
    legal, own = mapping.legal[op.operator], op.model
    smaller = min((m for m in legal if m.cores < own.cores), key=lambda model: model.cycles, default=None)
    faster = next((model for model in legal if model.cycles < own.cycles and model.grid != own.grid), None)
    for label, model in (("fewer cores", smaller), ("faster", faster)):
        rival = model and f"{_by(model.grid)} would take {model.cycles:,.0f} cycles on {model.cores} cores"
        yield f"  {label:<12}{rival or 'no legal grid'}"


def why_operator(mapping: MeshMapping, number: int, op: PlacedOp) -> str:
    model, epoch, options, operator = op.model, mapping.epochs[number], mapping.options, op.operator
    is_pinned = op.name in options.position or op.name in options.transpose
    place = (
        "set by an override" if is_pinned else "packed, and then moved for the fewest hops to and from its neighbours"
    )
    lines = [
        f"operator {op.name}: {operator.kind} that makes {_by(operator.out.shape)}, in epoch {number}",
        f"  grid        {_position(op)}: {'set by an override' if op.name in options.grid else epoch.reason}",
        *_rivals(mapping, op),
        f"  cores       {op.cores[0]} to {op.cores[-1]}: {place}",
        f"  cycles      {op.cycles:,} an input, bound by its {model.bound}; the slowest takes {epoch.slowest.cycles:,}",
        f"  blocks      t {_by(model.t)}, mblock {_by(model.mblock)}, ublock {_by(model.ublock)}"
        + f", u_kt {model.u_kt}" * bool(model.u_kt),
        f"  L1          {_size(op.l1_bytes)} of {_size(usable_l1(mapping.machine))}, laid out alike on each core",
        *(f"    {_extent(each)}{_size(each.nbytes):>11}  {each.purpose:<14}{each.tensor.name}" for each in op.buffers),
    ]
    if any(read.tensor.is_constant and read.role != "table" for read in operator.reads):
        is_used_once = options.policy in BUDA_POLICIES and options.microbatch == 1 and model.weights == "streamed"
        lines.append(f"  weights     {_USED_ONCE if is_used_once else _WEIGHTS[model.weights]}")
    for read in operator.reads:
        lines.append(f"  reads       {read.tensor.name}, from {'its queue' if read in op.queued_reads else 'L1'}")
    return "\n".join(lines)


def why_tensor(mapping: MeshMapping, tensor: Tensor) -> str:
    lines = [f"tensor {tensor.name}: {_by(tensor.shape)} of {tensor.dtype}, {_size(tensor.nbytes)} in tiles"]
    edges = [(number, op, edge) for number, epoch in enumerate(mapping.epochs) for op in epoch.ops for edge in op.edges]
    for number, op, edge in (each for each in edges if each[2].read.tensor is tensor):
        need = f"{edge.capacity:.2f} inputs must wait for it, {_size(edge.l1_bytes)} on each core"
        verdict = "spilled: its L1 is too small, as" if edge.is_spilled else "in L1:"
        lines.append(f"  for {op.name}, in the same epoch ({number}), {verdict} {need}")
    for op in (op for epoch in mapping.epochs for op in epoch.ops):
        own = (buffer for buffer in op.buffers if buffer.tensor is tensor)
        lines += [f"  L1          {_extent(buffer)} on the cores of {op.name}: {buffer.purpose}" for buffer in own]
    if not (queue := mapping.queues.get(tensor)):
        return "\n".join(lines if tensor.consumers else [*lines, "  nothing reads it, so it is not stored"])
    if tensor.is_constant:
        cause = "it is a constant"
    elif tensor.is_output or not tensor.producer:
        cause = f"it is the model's {'output' if tensor.is_output else 'input'}"
    else:
        cause = f"it is made in epoch {queue.live[0]} and last read from DRAM in epoch {queue.live[-1]}"
    lines += [f"  queue       {_home(mapping, queue)}", f"  because     {cause}"]
    if not queue.is_on_host:
        dram = mapping.options.dram
        choice = "set by an override" if tensor.name in mapping.options.bank else f"{dram} {_ALLOCATORS[dram]}"
        lines.append(f"  banks       {choice}")
    blocking = queue.blocking
    return "\n".join(
        [
            *lines,
            f"  buffers     {_size(queue.buffer_bytes)} each, {queue.entries} deep, at "
            + ", ".join(f"{bank}:{address:#x}" for bank, address in queue.places),
            f"  blocks      t {blocking.t}, mblock {_by(blocking.mblock)}, ublock {_by(blocking.ublock)}",
            f"  layout      {blocking.layout}",
        ]
    )


def why(mapping: MeshMapping, text: str) -> str:
    """An operator and the tensor that it makes have one name."""
    tensors = {tensor.name: tensor for tensor in mapping.flow.tensors}
    name = find_name("operator or tensor", text, tensors)
    placed = [(number, op) for number, epoch in enumerate(mapping.epochs) for op in epoch.ops if op.name == name]
    return "\n\n".join([*(why_operator(mapping, *each) for each in placed), why_tensor(mapping, tensors[name])])


def facts(mapping: MeshMapping) -> dict[str, Any]:
    def of_op(op: PlacedOp) -> dict[str, Any]:
        l1 = [{**buffer._asdict(), "tensor": buffer.tensor.name} for buffer in op.buffers]
        return {"name": op.name, "grid": op.model.grid, "cores": op.cores, "cycles": op.cycles, "l1": l1}

    def of_queue(queue: Queue) -> dict[str, Any]:
        where = (
            {"memory": "host"} if queue.is_on_host else {"memory": "dram", "hops": queue.total_hops(mapping.machine)}
        )
        return {**where, "buffer_bytes": queue.buffer_bytes, "buffers": [place._asdict() for place in queue.places]}

    return {
        "machine": mapping.machine.name,
        **{key: getattr(mapping.options, key) for key in ("policy", "dram", "microbatch")},
        "epochs": [{"cycles": epoch.cycles, "ops": list(map(of_op, epoch.ops))} for epoch in mapping.epochs],
        "queues": {tensor.name: of_queue(queue) for tensor, queue in mapping.queues.items()},
    }
