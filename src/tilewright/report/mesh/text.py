"""A mapping in words: all of it, or why one operator or tensor is where it is."""

from collections.abc import Iterator, Sequence
from math import ceil

from tilewright.backends.tensix.formats import FIDELITIES, TILE
from tilewright.mesh.blocking import MeshBlocking
from tilewright.mesh.epoch import Epoch, PlacedOp
from tilewright.mesh.l1 import L1Buffer, usable_l1
from tilewright.mesh.mapping import MeshMapping
from tilewright.mesh.op_model import OpModel
from tilewright.mesh.operators import MeshTensor
from tilewright.mesh.options import BUDA_POLICIES, find_name
from tilewright.mesh.queues import Queue
from tilewright.ops.tensor import ceil_div
from tilewright.report.units import duration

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


def by(extents: Sequence[int]) -> str:
    return "×".join(map(str, extents))


def count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def size(nbytes: float) -> str:
    return f"{nbytes / 2**20:,.1f} MiB" if nbytes >= 2**20 else f"{nbytes / 2**10:,.0f} KiB"


def extent(buffer: L1Buffer) -> str:
    return f"{buffer.address:#08x} to {buffer.address + buffer.nbytes - 1:#08x}"


def _position(op: PlacedOp) -> str:
    (row, column), is_transposed, _ = op.seat.spot
    turned = " transposed" if is_transposed and op.model.cores > 1 else ""
    return f"{by(op.model.grid)} at {row},{column}{turned}"


def _blocks(form: MeshBlocking | OpModel) -> str:
    return f"mblock {by(form.mblock)}, ublock {by(form.ublock)}"


def blocking(model: OpModel) -> str:
    order, depth = " z-major" if model.streaming.is_z_major else "", f", u_kt {model.u_kt}" if model.u_kt else ""
    return f"t {by(model.t)}{order}, {_blocks(model)}{depth}"


def _home(queue: Queue) -> str:
    (rows, columns), (matrices, height, width) = queue.form.grid, queue.form.tiles
    banks, hops = [place.bank for place in queue.places], count(queue.total_hops, "hop")
    if queue.is_interleaved:
        return f"{count(matrices * height * width, 'page')} interleaved over {len(banks)} banks; {hops}"
    panel = [ceil_div(height, rows) * TILE, ceil_div(width, columns) * TILE]
    panels = f"{count(len(banks), 'panel')} of {by([matrices, *panel] if matrices > 1 else panel)}"
    if queue.is_on_host:
        return f"{panels} in host hugepage {', '.join(map(str, sorted(set(banks))))}"
    return f"{panels} in {'banks' if len(banks) > 1 else 'bank'} {', '.join(map(str, banks))}; {hops}"


def _arithmetic(mapping: MeshMapping) -> str:
    matmuls = [op for op in mapping.flow.operators if op.kind == "matmul"]
    formats = {read.tensor.format.name for op in matmuls for read in op.reads if read.tensor.format} - {"bf16"}
    weights = f" with {' and '.join(sorted(formats))} weights" if formats else ""
    fidelities = sorted({op.phases for op in matmuls}) or [len(FIDELITIES)]
    return f"in bf16{weights} at {' and '.join(FIDELITIES[phases - 1] for phases in fidelities)}"


def _calls(mapping: MeshMapping, why_cpu: str | None) -> str:
    if why_cpu:
        return f"the last was computed on the CPU, not by the printed kernels: {why_cpu}"
    otherwise = ", or the CPU's if they cannot take it or would be slow" if mapping.has_full_precision else ""
    return f"each runs the printed kernels in the chip simulator{otherwise}"


def missed_target(mapping: MeshMapping) -> list[str]:
    """One line, or none if `target_cycles` is met."""
    if not (late := mapping.over_target):
        return []
    least = ceil(min(model.cycles for model in mapping.legal.get(late[0].operator, [late[0].model])))
    return [
        f"target      {mapping.options.target_cycles:,} cycles is not met by {count(len(late), 'operator')}: "
        f"{late[0].name} takes {late[0].cycles:,}, and {least:,} on its fastest grid"
    ]


def explain_mapping(mapping: MeshMapping, why_cpu: str | None = None) -> str:
    machine, options, seconds = mapping.machine, mapping.options, mapping.predicted_seconds
    in_dram = [queue for queue in mapping.queues.values() if not queue.is_on_host]
    rate = f", {options.microbatch / seconds:,.0f} inputs/s" if seconds else ""
    operators, epochs = count(len(mapping.flow.operators), "operator"), count(len(mapping.epochs), "epoch")
    hops = count(sum(queue.total_hops for queue in in_dram), "hop")
    lines = [
        f"mapping of {operators} in {epochs} on {machine.name}",
        f"policy      {options.policy}, on {by(machine.grid)} cores, {_arithmetic(mapping)}",
        f"predicted   {duration(seconds)} for a microbatch of {options.microbatch}{rate}",
        f"DRAM        {options.dram}: {count(len(in_dram), 'queue')}, {hops} in all",
        f"calls       {_calls(mapping, why_cpu)}",
    ]
    if mapping.author != options.policy:
        lines.append(f"mapping     {mapping.author}'s, which the timing model finds faster than optimal's own")
    lines += missed_target(mapping)
    for number, epoch in enumerate(mapping.epochs):
        bound = max(epoch.limits, key=epoch.limits.__getitem__)
        lines += [
            "",
            f"epoch {number}: {count(epoch.cores, 'core')}, {epoch.cycles:,.0f} cycles, "
            f"bound by {epoch.slowest.name if bound == 'operator' else bound}",
            f"  {'grid':<24}{'cycles':>11}{'t':>7}{'L1':>10}  operator",
            *(
                f"  {_position(op):<24}{op.cycles:>11,}{by(op.model.t):>7}{size(op.l1_bytes):>10}  {op.name}"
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
    if op.name in mapping.options.grid:
        yield f"  grid        {_position(op)}: set by an override"
        return
    yield f"  grid        {_position(op)}: {epoch.reason}"
    legal, own = mapping.legal[op.operator], op.model
    smaller = min((m for m in legal if m.cores < own.cores), key=lambda model: model.cycles, default=None)
    faster = next((model for model in legal if model.cycles < own.cycles and model.grid != own.grid), None)
    for label, model in (("fewer cores", smaller), ("faster", faster)):
        rival = model and f"{by(model.grid)} would take {model.cycles:,.0f} cycles on {count(model.cores, 'core')}"
        yield f"  {label:<12}{rival or 'no legal grid'}"


def why_operator(mapping: MeshMapping, number: int, op: PlacedOp) -> str:
    model, epoch, options, operator = op.model, mapping.epochs[number], mapping.options, op.operator
    place = "set by an override" if options.pins(op.name) else "packed, and then moved for few hops and quiet links"
    lines = [
        f"operator {op.name}: {operator.kind} that makes {by(operator.out.shape)}, in epoch {number}",
        *_grid(mapping, epoch, op),
        f"  cores       {op.cores[0]} to {op.cores[-1]}: {place}",
        f"  cycles      {op.cycles:,} an input, bound by its {model.bound}; the slowest takes {epoch.slowest.cycles:,}",
        f"  blocks      {blocking(model)}",
        f"  L1          {size(op.l1_bytes)} of {size(usable_l1(mapping.machine))}, laid out alike on each core",
        *(f"    {extent(each)}{size(each.nbytes):>11}  {each.purpose:<14}{each.tensor.name}" for each in op.buffers),
    ]
    if any(read.can_preload for read in operator.reads):
        weights = model.storage.weights
        is_used_once = mapping.author in BUDA_POLICIES and options.microbatch == 1 and weights == "streamed"
        lines.append(f"  weights     {_USED_ONCE if is_used_once else _WEIGHTS[weights]}")
    for read in operator.reads:
        lines.append(f"  reads       {read.tensor.name}, from {'its queue' if read in op.queued_reads else 'L1'}")
    return "\n".join(lines)


def _queue(mapping: MeshMapping, queue: Queue) -> Iterator[str]:
    tensor, form, options = queue.tensor, queue.form, mapping.options
    yield f"  queue       {_home(queue)}"
    if tensor.is_constant:
        yield "  because     it is a constant"
    elif tensor.from_host:
        yield f"  because     the host copies these windows from the input {tensor.from_host.input}"
    elif tensor.is_output or tensor.is_input:
        yield f"  because     it is the model's {'output' if tensor.is_output else 'input'}"
    else:
        yield f"  because     it is made in epoch {queue.live[0]} and last read from DRAM in epoch {queue.live[-1]}"
    if tensor.name in options.bank:
        yield "  banks       set by an override"
    elif not queue.is_on_host and not queue.is_interleaved:
        yield f"  banks       {options.dram} {_ALLOCATORS[options.dram]}"
    addresses = ", ".join(f"{bank}:{address:#x}" for bank, address in queue.places)
    yield f"  buffers     {size(queue.buffer_bytes)} each, {queue.entries} deep, at {addresses}"
    order = f"t {form.t}, {_blocks(form)}" if isinstance(form, MeshBlocking) else "interleaved, a tile to a page"
    yield f"  form        {order}: {queue.reason}"
    yield f"  layout      {form.layout}"


def why_tensor(mapping: MeshMapping, tensor: MeshTensor) -> str:
    lines = [f"tensor {tensor.name}: {by(tensor.shape)} of {tensor.dtype}, {size(tensor.nbytes)} in tiles"]
    placed = [(number, op) for number, epoch in enumerate(mapping.epochs) for op in epoch.ops]
    for number, op in placed:
        for edge in (edge for edge in op.edges if edge.read.tensor is tensor):
            where = f"in DRAM, as {edge.spill}" if edge.spill else "in L1"
            lines.append(f"  for {op.name}, in the same epoch ({number}), {edge.capacity:.2f} inputs wait {where}")
    for _, op in placed:
        own = (buffer for buffer in op.buffers if buffer.tensor is tensor)
        lines += [f"  L1          {extent(buffer)} on the cores of {op.name}: {buffer.purpose}" for buffer in own]
    if queue := mapping.queues.get(tensor):
        lines += _queue(mapping, queue)
    elif not tensor.consumers:
        lines.append("  nothing reads it, so it is not stored")
    return "\n".join(lines)


def why(mapping: MeshMapping, text: str) -> str:
    """An operator and the tensor that it makes have one name."""
    tensors = {tensor.name: tensor for tensor in mapping.flow.tensors}
    placed = {op.name: (number, op) for number, epoch in enumerate(mapping.epochs) for op in epoch.ops}
    name = find_name("operator or tensor", text, tensors | placed)
    of_operator = [why_operator(mapping, *placed[name])] if name in placed else []
    return "\n\n".join(of_operator + ([why_tensor(mapping, tensors[name])] if name in tensors else []))
