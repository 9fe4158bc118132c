"""How DTensor may split our operators over devices. Importing this registers the rules."""

from typing import Any

import torch
from torch.distributed.tensor import Partial, Replicate, Shard
from torch.distributed.tensor.experimental import register_sharding

Rule = tuple[list[Any], list[Any]]


def _along(spec: Any, axis: int) -> Any:
    """The placement of a tensor that is broadcast against the result, whose `axis` from the end is split."""
    if spec is None:
        return None
    return Shard(spec.ndim + axis) if spec.ndim >= -axis and spec.shape[axis] > 1 else Replicate()


def _rule(result: Any, tensors: list[Any], options: int) -> Rule:
    return [result], [*tensors, *[None] * options]


def _matmul_rules(a: Any, b: Any, bias: Any, residual: Any, activation: int, *options: Any) -> list[Rule]:
    rank, count, addends = max(a.ndim, b.ndim), 1 + len(options), (bias, residual)
    rules = [_rule(Replicate(), [spec and Replicate() for spec in (a, b, *addends)], count)]
    if min(a.ndim, b.ndim) < 2:
        return rules
    for axis in range(-rank, 0):  # the batch axes, then data-parallel rows, then column-parallel
        operands = [Replicate() if axis == -1 else _along(a, axis), Replicate() if axis == -2 else _along(b, axis)]
        if any(placement.is_shard() for placement in operands):
            rules.append(_rule(Shard(rank + axis), [*operands, *(_along(spec, axis) for spec in addends)], count))
    if not activation:  # row-parallel: an activation of a partial sum would be wrong
        rules.append(
            _rule(Partial(), [Shard(a.ndim - 1), Shard(b.ndim - 2), *(spec and Partial() for spec in addends)], count)
        )
    return rules


def _conv2d_rules(x: Any, w: Any, bias: Any, residual: Any, activation: int, *options: Any) -> list[Rule]:
    count, groups = 1 + len(options), options[3]
    rules = [_rule(Replicate(), [spec and Replicate() for spec in (x, w, bias, residual)], count)]
    if x.ndim == 4:
        rules.append(_rule(Shard(0), [Shard(0), Replicate(), _along(bias, -4), _along(residual, -4)], count))
    if groups == 1:
        per_filter = _along(bias, -1 if bias and bias.ndim == 1 else -3)
        rules.append(_rule(Shard(x.ndim - 3), [Replicate(), Shard(0), per_filter, _along(residual, -3)], count))
    return rules


register_sharding(torch.ops.tilewright.matmul.default)(_matmul_rules)
register_sharding(torch.ops.tilewright.conv2d.default)(_conv2d_rules)
