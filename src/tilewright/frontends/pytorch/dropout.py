"""Dropout whose mask is a function of a seed and of each element's position, so that it fuses like any other map.

PyTorch's generator gives only the seeds, in one draw for a graph. The backward pass computes the masks again.
"""

from collections import defaultdict
from collections.abc import Sequence
from functools import lru_cache
from math import prod
from typing import Any

import torch
from torch._inductor import config as inductor_config
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils.checkpoint import CheckpointPolicy

from tilewright.frontends.pytorch.compiled import Compiled
from tilewright.frontends.pytorch.traced import is_ours, runs_our_kernels

_SEEDS = 1 << 62


@lru_cache(64)
def _rows_of_mask(device: Any, p: float) -> Compiled:
    trace = make_fx(lambda seed, rows, width: [_MASK(seed, 0, [rows, width], p)], tracing_mode="symbolic")
    return Compiled(trace(torch.zeros(1, dtype=torch.int64, device=device), 2, 3), (), False, False, {})


def _mask_alone(seeds: Any, number: int, shape: Sequence[int], p: float) -> Any:
    """For a backward pass that is left to PyTorch whole."""
    *leading, width = shape or [1]
    (rows,) = _rows_of_mask(seeds.device, p)([seeds[number : number + 1], prod(leading), width])
    return rows.view(shape)


torch.library.custom_op(
    "tilewright::dropout_mask",
    _mask_alone,
    mutates_args=(),
    schema="(Tensor seeds, int number, SymInt[] shape, float p) -> Tensor",
).register_fake(lambda seeds, number, shape, p: seeds.new_empty(shape, dtype=torch.bool))
_MASK = torch.ops.tilewright.dropout_mask.default


def dropout(x: Any, p: float, train: bool | None) -> Any:
    """Stands in for `native_dropout`. The mask is numbered in the order of x's memory."""
    is_plain = train and 0 < p < 1 and x.is_floating_point() and is_ours(x) and runs_our_kernels(x.device)
    if not is_plain or inductor_config.fallback_random:
        return NotImplemented
    order = x.dim_order()
    mask = _MASK(torch.randint(_SEEDS, [1], device=x.device), 0, [x.shape[axis] for axis in order], p)
    mask = mask.permute([order.index(axis) for axis in range(x.dim())])
    return x * mask * (1 / (1 - p)), mask


def share_seeds(module: Any) -> None:
    """The first draw of each pass, on each device, gives the seeds of all its masks. Only those are saved."""
    sharers = defaultdict(list)
    for mask in module.graph.find_nodes(op="call_function", target=_MASK):
        sharers[mask.meta["val"].device, mask.meta.get("partitioner_tag") == "is_backward"].append(mask)
        mask.meta = {"ac_graph_id": 0} | mask.meta | {"recompute": CheckpointPolicy.MUST_RECOMPUTE}
    for masks in sharers.values():
        first, *others = [mask.args[0] for mask in masks]
        first.args = (*first.args[:-1], [len(masks)])
        first.meta["val"] = first.meta["val"].new_empty(len(masks))
        first.meta.pop("recompute", None)  # as a checkpoint would have it
        for number, mask in enumerate(masks):
            mask.args = (first, number, *mask.args[2:])
        for draw in others:
            module.graph.erase_node(draw)
    if sharers:
        module.recompile()
