"""Attention that never writes its scores."""

from typing import Any

from tilewright.api.plan import Plan, pin_of
from tilewright.frontends.eager.attention import ATTENTION
from tilewright.frontends.eager.call import call
from tilewright.frontends.eager.tracking import is_tracked
from tilewright.runtime.machines import MachineName


def attention(
    q: Any,
    k: Any,
    v: Any,
    *,
    mask: Any = None,
    causal: bool = False,
    window: tuple[int | None, int | None] | None = None,
    scale: float | None = None,
    softcap: float | None = None,
    lengths: Any = None,
    pages: Any = None,
    out: Any = None,
    machine: MachineName = None,
    plan: Plan | None = None,
) -> Any:
    """Computes `softmax(scale · q kᵀ + mask) v`, on arrays of (batch, heads, length, width) with any strides.

    `k` and `v` may have fewer heads than `q`. `causal` lines the last query up with the last key, and `window`
    is how many keys to the (left, right) of its own a query sees. `mask` is boolean or additive, and broadcasts.
    `softcap` bounds each score s to `softcap · tanh(s / softcap)`. `lengths` is each sequence's count of keys.
    With `pages`, a table of (batch, pages), `k` and `v` are (pages, heads, page length, width).
    A query that sees no key gives zeros.
    """
    options = causal, tuple(window) if isinstance(window, list) else window, scale, softcap
    if is_tracked(q, k, v, mask):
        from tilewright.frontends.pytorch.attention_ops import tracked

        return tracked(attention, (q, k, v, out, mask, lengths, pages), options, machine, plan)
    return call(ATTENTION, (q, k, v, out, mask, lengths, pages), options, (), machine, pin_of(plan))
