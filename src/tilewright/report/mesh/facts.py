"""A mapping as plain values, for JSON."""

from typing import Any

from tilewright.mesh.epoch import PlacedOp
from tilewright.mesh.mapping import MeshMapping
from tilewright.mesh.queues import Queue


def _of_op(op: PlacedOp) -> dict[str, Any]:
    l1 = [
        {"purpose": purpose, "tensor": tensor.name, "address": address, "nbytes": nbytes}
        for purpose, tensor, _, address, nbytes in op.buffers
    ]
    return {"name": op.name, "grid": op.model.grid, "cores": op.cores, "cycles": op.cycles, "l1": l1}


def _of_queue(queue: Queue) -> dict[str, Any]:
    buffers = {"buffer_bytes": queue.buffer_bytes, "buffers": [place._asdict() for place in queue.places]}
    if queue.is_on_host:
        return {"memory": "host", **buffers}
    return {"memory": "dram", "interleaved": queue.is_interleaved, "hops": queue.total_hops, **buffers}


def facts(mapping: MeshMapping) -> dict[str, Any]:
    return {
        "predicted_seconds": mapping.predicted_seconds,
        "machine": mapping.machine.name,
        **{key: getattr(mapping.options, key) for key in ("policy", "dram", "microbatch")},
        "over_target": [op.name for op in mapping.over_target],
        "epochs": [{"cycles": epoch.cycles, "ops": list(map(_of_op, epoch.ops))} for epoch in mapping.epochs],
        "queues": {tensor.name: _of_queue(queue) for tensor, queue in mapping.queues.items()},
    }
