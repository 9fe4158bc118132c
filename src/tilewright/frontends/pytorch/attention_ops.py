"""Attention as PyTorch operators, which autograd and tracing can see."""

from collections.abc import Callable
from numbers import Integral, Real
from typing import Any

import torch

from tilewright.errors import InputError
from tilewright.frontends.eager.attention import GRADIENTS, TOP_LEFT, TRAINING
from tilewright.frontends.eager.call import call
from tilewright.frontends.pytorch.ops import fits_schema, is_untraceable, saved_plan, untraced

_SEEN = "Tensor? mask, Tensor? lengths, Tensor? pages, int causal, int? left, int? right, float? scale, float? softcap"
_CAUSAL = (False, True, TOP_LEFT)


def _options(
    causal: int, left: int | None, right: int | None, scale: float | None, softcap: float | None
) -> tuple[Any, ...]:
    return _CAUSAL[causal], (left, right), scale, softcap


def _run(q: Any, k: Any, v: Any, mask: Any, lengths: Any, pages: Any, *rest: Any) -> Any:
    *options, machine, plan = rest
    return call(
        TRAINING, (q, k, v, None, None, mask, lengths, pages), _options(*options), (), machine, saved_plan(plan)
    )


def _run_gradients(*arguments: Any) -> Any:
    saved, seen, (*options, machine) = arguments[:6], arguments[6:9], arguments[9:]
    return call(GRADIENTS, (*saved, None, None, None, *seen), _options(*options), (), machine, None)


_attention = torch.library.custom_op(
    "tilewright::attention",
    _run,
    mutates_args=(),
    schema=f"(Tensor q, Tensor k, Tensor v, {_SEEN}, str? machine, str? plan) -> (Tensor, Tensor)",
)
_gradients = torch.library.custom_op(
    "tilewright::attention_gradients",
    _run_gradients,
    mutates_args=(),
    schema=f"(Tensor q, Tensor k, Tensor v, Tensor out, Tensor logsumexp, Tensor d_out, {_SEEN}, str? machine)"
    " -> (Tensor, Tensor, Tensor)",
)


def _like(tensor: Any, width: Any) -> Any:
    """As `order_of` lays a result out."""
    order = [*sorted(range(3), key=lambda axis: -tensor.stride(axis)), 3]
    return torch.empty_permuted((*tensor.shape[:3], width), order, dtype=tensor.dtype, device=tensor.device)


def _results(q: Any, k: Any, v: Any, mask: Any, *options: Any) -> tuple[Any, Any]:
    (batch, heads, queries, _), is_additive = q.shape, mask is not None and mask.dtype is not torch.bool
    return _like(q, v.shape[3]), q.new_empty((batch, heads * (1 + is_additive), queries), dtype=torch.float32)


def _remember(ctx: Any, inputs: tuple[Any, ...], output: tuple[Any, Any]) -> None:
    ctx.save_for_backward(*inputs[:3], *output, *inputs[3:6])
    ctx.options = inputs[6:-1]
    ctx.mark_non_differentiable(output[1])


def _differentiate(ctx: Any, d_out: Any, _: Any) -> tuple[Any, ...]:
    saved = ctx.saved_tensors
    gradients = torch.ops.tilewright.attention_gradients(*saved[:5], d_out.to(saved[0].dtype), *saved[5:], *ctx.options)
    return *gradients, *[None] * (4 + len(ctx.options))


_attention.register_fake(_results)
_gradients.register_fake(lambda *tensors: tuple(_like(tensor, tensor.shape[3]) for tensor in tensors[:3]))
_attention.register_autograd(_differentiate, setup_context=_remember)


def differentiable(
    tensors: tuple[Any, ...], causal: Any, window: Any, scale: Any, softcap: Any, machine: Any = None, plan: Any = None
) -> Any:
    options = _CAUSAL.index(causal), *(window or (None, None)), scale, softcap
    return torch.ops.tilewright.attention(*tensors, *options, machine, plan)[0]


def _check_options(causal: Any, window: Any, scale: Any, softcap: Any) -> None:
    """Their types. PyTorch would read a tensor as a number, and drop its gradient."""
    if isinstance(causal, torch.Tensor) or causal not in _CAUSAL:
        raise InputError(f"causal={causal!r} must be True or False")
    sides = (None, None) if window is None else window
    is_pair = isinstance(sides, tuple) and len(sides) == 2
    if not is_pair or not all(side is None or isinstance(side, (int, Integral, torch.SymInt)) for side in sides):
        raise InputError(f"window={window!r} must be (left, right), each a count of keys or None, such as (1023, 0)")
    for name, value in ("scale", scale), ("softcap", softcap):
        if not (value is None or isinstance(value, (float, Real, torch.SymFloat))):
            raise InputError(f"{name}={value!r} must be a number or None; to learn a scale, multiply q by it")


def tracked(
    eager: Callable[..., Any], arrays: tuple[Any, ...], options: tuple[Any, ...], machine: Any, plan: Any
) -> Any:
    """Dynamo traces this."""
    (q, k, v, out, mask, lengths, pages), (causal, window, scale, softcap) = arrays, options
    tensors = q, k, v, mask, lengths, pages
    if is_untraceable(tensors, out):
        seen = {"mask": mask, "causal": causal, "window": window, "lengths": lengths, "pages": pages}
        return untraced(eager, q, k, v, scale=scale, softcap=softcap, out=out, machine=machine, plan=plan, **seen)
    if not fits_schema(tensors, out):
        raise InputError("a call that needs gradients takes only PyTorch tensors and no out; use torch.no_grad()")
    if torch.is_grad_enabled() and mask is not None and mask.requires_grad:
        raise InputError("mask requires a gradient, which attention does not give; pass mask.detach()")
    if torch.is_grad_enabled() and pages is not None and (q.requires_grad or k.requires_grad or v.requires_grad):
        raise InputError("attention over pages gives no gradients; use torch.no_grad(), or pass dense keys and values")
    if isinstance(causal, bool):  # it may be a comparison of open sizes, which only a branch makes Dynamo decide
        causal = _CAUSAL[1 if causal else 0]
    _check_options(causal, window, scale, softcap)
    return differentiable(tensors, causal, window, scale, softcap, machine and str(machine), plan and plan.to_json())
