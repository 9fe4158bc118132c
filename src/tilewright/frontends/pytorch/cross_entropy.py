"""Cross-entropy that saves two numbers for each row, where PyTorch's saves the whole log-softmax in f32."""

from typing import Any

import torch
from torch._subclasses import FakeTensor
from torch.nn.functional import cross_entropy

_PARAMETERS = ("input", "target", "weight", "size_average", "ignore_index", "reduce", "reduction", "label_smoothing")
_UNUSED = {"weight": None, "size_average": None, "reduce": None, "label_smoothing": 0}


def _widened(x: Any) -> Any:
    return x.to(torch.promote_types(x.dtype, torch.float32))


class _RowLosses(torch.autograd.Function):  # type: ignore[misc]
    @staticmethod
    def forward(ctx: Any, logits: Any, target: Any, counts: Any) -> Any:
        wide = _widened(logits)
        peak = wide.amax(1, keepdim=True)
        log_total = (wide - peak).exp().sum(1, keepdim=True).log()
        ctx.save_for_backward(logits, target, counts, peak, log_total)
        chosen = logits.gather(1, torch.where(counts, target, 0))
        return torch.where(counts, log_total - (chosen - peak), 0)

    @staticmethod
    def backward(ctx: Any, gradient: Any) -> tuple[Any, None, None]:
        logits, target, counts, peak, log_total = ctx.saved_tensors
        share, classes = torch.where(counts, gradient, 0), torch.arange(logits.shape[1], device=logits.device)
        expected = (_widened(logits) - peak - log_total).exp() * share
        return torch.where(classes.int() == target.int(), expected - share, expected).to(logits.dtype), None, None


def _cross_entropy(logits: Any, target: Any, ignored: int, reduction: str, dtype: Any) -> Any:
    counts = target != ignored
    losses = _RowLosses.apply(logits, target.unsqueeze(1), counts.unsqueeze(1)).squeeze(1)
    if reduction != "none":
        losses = losses.sum() / counts.sum() if reduction == "mean" else losses.sum()
    return losses.to(dtype)


def fuse_cross_entropy(module: Any) -> None:
    """Rewrites, in Dynamo's graph, the calls on rows of logits and class indices, with no weights or smoothing."""
    for node in module.graph.find_nodes(op="call_function", target=cross_entropy):
        given = _UNUSED | dict(zip(_PARAMETERS, node.args, strict=False)) | node.kwargs
        result, logits, target = (each.meta.get("example_value") for each in (node, given["input"], given["target"]))
        is_plain = all(type(each) is FakeTensor for each in (result, logits, target))
        if not is_plain or any(given[name] != value for name, value in _UNUSED.items()):
            continue
        if logits.dim() == 2 and target.dtype is torch.int64 and logits.is_floating_point():
            options = given.get("ignore_index", -100), given.get("reduction", "mean"), result.dtype
            node.target, node.args, node.kwargs = _cross_entropy, (given["input"], given["target"], *options), {}
    module.recompile()
