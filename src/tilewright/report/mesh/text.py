"""A mapping onto the mesh in words: all of it, or why one operator or tensor is where it is."""

from collections.abc import Iterator, Sequence
from typing import Any

from tilewright.backends.tensix.formats import TILE
from tilewright.backends.tensix.mesh.blocking import Blocking
from tilewright.backends.tensix.mesh.epoch import Epoch, PlacedOp
from tilewright.backends.tensix.mesh.l1 import Buffer, usable_l1
from tilewright.backends.tensix.mesh.mapping import MeshMapping
from tilewright.backends.tensix.mesh.op_model import OpModel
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


def _blocks(form: Blocking | OpModel) -> str:
    return f"mblock {_by(form.mblock)}, ublock {_by(form.ublock)}"


def _home(queue: Queue) -> str:
    (rows, columns), count = queue.form.grid, len(queue.places)
    matrices, height, width = queue.form.tiles
    if queue.is_interleaved:
        return f"{_count(matrices * height * width, 'page')} interleaved over {count} banks; {queue.total_hops} hops"
    panel = _by([matrices] * (matrices > 1) + [ceil_div(height, rows) * TILE, ceil_div(width, columns) * TILE])
    panels = f"{_count(count, 'panel')} of {panel}"
    if queue.is_on_host:
        return f"{panels} in host hugepage {', '.join(map(str, sorted({place.bank for place in queue.places})))}"
    banks = ", ".join(str(place.bank) for place in queue.places)
    return f"{panels} in bank{'s' * (count > 1)} {banks}; {queue.total_hops} hops"


def explain_mapping(mapping: MeshMapping) -> str:
    machine, options = mapping.machine, mapping.options
    seconds = sum(epoch.cycles for epoch in mapping.epochs) / machine.clock_hz
    in_dram = [queue for queue in mapping.queues.values() if not queue.is_on_host]
    rate = f", {options.microbatch / seconds:,.0f} inputs/s" if seconds else ""
    operators, epochs = _count(len(mapping.flow.operators), "operator"), _count(len(mapping.epochs), "epoch")
    hops = sum(queue.total_hops for queue in in_dram)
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
    queues = [f"  {tensor.name}: {_home(queue)}" for tensor, queue in mapping.queues.items()]
    return "\n".join([*lines, "", "queues", *queues])


def _grid(mapping: MeshMapping, epoch: Epoch, op: PlacedOp) -> Iterator[str]:
    """Why it has that one, and the nearest rivals."""
    if read := op.operator.carries:
        join = next(user for user in read.tensor.consumers if read in user.reads)
        yield f"  grid        {_position(op)}: it holds {read.tensor.name} while {join.name} waits for a longer path"
        return
    yield f"  grid        {_position(op)}: {'set by an override' if op.name in mapping.options.grid else epoch.reason}"
    legal, own = mapping.legal[op.operator], op.model
    smaller = min((m for m in legal if m.cores < own.cores), key=lambda model: model.cycles, default=None)
    faster = next((model for model in legal if model.cycles < own.cycles and model.grid != own.grid), None)
    for label, model in (("fewer cores", smaller), ("faster", faster)):
        rival = model and f"{_by(model.grid)} would take {model.cycles:,.0f} cycles on {model.cores} cores"
        yield f"  {label:<12}{rival or 'no legal grid'}"


def why_operator(mapping: MeshMapping, number: int, op: PlacedOp) -> str:
    model, epoch, options, operator = op.model, mapping.epochs[number], mapping.options, op.operator
    place = "set by an override" if options.pins(op.name) else "packed, and then moved for few hops and quiet links"
    lines = [
        f"operator {op.name}: {operator.kind} that makes {_by(operator.out.shape)}, in epoch {number}",
        *_grid(mapping, epoch, op),
        f"  cores       {op.cores[0]} to {op.cores[-1]}: {place}",
        f"  cycles      {op.cycles:,} an input, bound by its {model.bound}; the slowest takes {epoch.slowest.cycles:,}",
        f"  blocks      t {_by(model.t)}{' z-major' * model.streaming.is_z_major}, {_blocks(model)}"
        + f", u_kt {model.u_kt}" * bool(model.u_kt),
        f"  L1          {_size(op.l1_bytes)} of {_size(usable_l1(mapping.machine))}, laid out alike on each core",
        *(f"    {_extent(each)}{_size(each.nbytes):>11}  {each.purpose:<14}{each.tensor.name}" for each in op.buffers),
    ]
    if any(read.can_preload for read in operator.reads):
        weights = model.storage.weights
        is_used_once = options.policy in BUDA_POLICIES and options.microbatch == 1 and weights == "streamed"
        lines.append(f"  weights     {_USED_ONCE if is_used_once else _WEIGHTS[weights]}")
    for read in operator.reads:
        lines.append(f"  reads       {read.tensor.name}, from {'its queue' if read in op.queued_reads else 'L1'}")
    return "\n".join(lines)


def why_tensor(mapping: MeshMapping, tensor: Tensor) -> str:
    lines = [f"tensor {tensor.name}: {_by(tensor.shape)} of {tensor.dtype}, {_size(tensor.nbytes)} in tiles"]
    edges = [(number, op, edge) for number, epoch in enumerate(mapping.epochs) for op in epoch.ops for edge in op.edges]
    for number, op, edge in (each for each in edges if each[2].read.tensor is tensor):
        where = f"in DRAM, as {edge.spill}" if edge.spill else "in L1"
        lines.append(f"  for {op.name}, in the same epoch ({number}), {edge.capacity:.2f} inputs wait {where}")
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
    lines += [f"  queue       {_home(queue)}", f"  because     {cause}"]
    if not queue.is_on_host and not queue.is_interleaved:
        dram = mapping.options.dram
        choice = "set by an override" if tensor.name in mapping.options.bank else f"{dram} {_ALLOCATORS[dram]}"
        lines.append(f"  banks       {choice}")
    form = queue.form
    blocks = f"t {form.t}, {_blocks(form)}" if isinstance(form, Blocking) else "interleaved, a tile to a page"
    return "\n".join(
        [
            *lines,
            f"  buffers     {_size(queue.buffer_bytes)} each, {queue.entries} deep, at "
            + ", ".join(f"{bank}:{address:#x}" for bank, address in queue.places),
            f"  form        {blocks}: {queue.reason}",
            f"  layout      {form.layout}",
        ]
    )


def why(mapping: MeshMapping, text: str) -> str:
    """An operator and the tensor that it makes have one name."""
    tensors = {tensor.name: tensor for tensor in mapping.flow.tensors}
    placed = {op.name: (number, op) for number, epoch in enumerate(mapping.epochs) for op in epoch.ops}
    name = find_name("operator or tensor", text, tensors | placed)
    of_operator = [why_operator(mapping, *placed[name])] if name in placed else []
    return "\n\n".join(of_operator + ([why_tensor(mapping, tensors[name])] if name in tensors else []))


def facts(mapping: MeshMapping) -> dict[str, Any]:
    def of_op(op: PlacedOp) -> dict[str, Any]:
        l1 = [
            {"purpose": purpose, "tensor": tensor.name, "address": address, "nbytes": nbytes}
            for purpose, tensor, _, address, nbytes in op.buffers
        ]
        return {"name": op.name, "grid": op.model.grid, "cores": op.cores, "cycles": op.cycles, "l1": l1}

    def of_queue(queue: Queue) -> dict[str, Any]:
        where = (
            {"memory": "host"}
            if queue.is_on_host
            else {"memory": "dram", "interleaved": queue.is_interleaved, "hops": queue.total_hops}
        )
        return {**where, "buffer_bytes": queue.buffer_bytes, "buffers": [place._asdict() for place in queue.places]}

    return {
        "machine": mapping.machine.name,
        **{key: getattr(mapping.options, key) for key in ("policy", "dram", "microbatch")},
        "epochs": [{"cycles": epoch.cycles, "ops": list(map(of_op, epoch.ops))} for epoch in mapping.epochs],
        "queues": {tensor.name: of_queue(queue) for tensor, queue in mapping.queues.items()},
    }
