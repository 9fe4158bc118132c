"""The nodes of attention and of its gradients."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any, ClassVar, Self

from tilewright.graph.nodes.maps import Remap
from tilewright.graph.views import View
from tilewright.ops.attention import Attention, AttentionGradients, Visibility


@dataclass(frozen=True, eq=False)
class AttentionNode:
    """Over (batch, heads, length, width). `mask` has the shape of the scores.

    The diagonal starts at key 0, unless there are `lengths`: then it ends at each sequence's last key.
    """

    name: str
    q: View
    k: View
    v: View
    out: View
    mask: View | None
    scale: float
    is_causal: bool = False
    lengths: View | None = None
    left: int | None = None
    softcap: float | None = None
    bounds: View | None = None
    logsumexp: View | None = None  # which the gradients need
    out_scale: View | None = None

    operator: ClassVar[str] = "attention"

    @property
    def reads(self) -> tuple[View, ...]:
        return (self.q, self.k, self.v, *filter(None, (self.mask, self.lengths, self.bounds)))

    @property
    def writes(self) -> tuple[View, ...]:
        return (self.out, *filter(None, (self.logsumexp, self.out_scale)))

    def remapped(self, remap: Remap) -> Self:
        views: dict[str, Any] = {name: remap(view) for name, view in vars(self).items() if isinstance(view, View)}
        return replace(self, **views)

    @property
    def arguments(self) -> tuple[View, ...]:
        return (*self.reads[:3], *self.writes, *self.reads[3:])

    @property
    def problem(self) -> Attention:
        mask, lengths, bounds = (view.tensor if view else None for view in (self.mask, self.lengths, self.bounds))
        right, top_left = 0 if self.is_causal else None, self.is_causal and not lengths
        seen = Visibility(self.left, right, top_left, mask, lengths, bounds=bounds)
        q, k, v, out = (view.tensor for view in (self.q, self.k, self.v, self.out))
        results = (view.tensor if view else None for view in (self.logsumexp, self.out_scale))
        return Attention(q, k, v, out, self.scale, self.softcap, seen, *results)


@dataclass(frozen=True, eq=False)
class AttentionGradientsNode:
    """It reads all that `forward` read and wrote."""

    name: str
    forward: AttentionNode
    d_out: View
    writes: tuple[View, ...]  # the gradients of q, k and v

    operator: ClassVar[str] = "the gradients of attention"

    @property
    def reads(self) -> tuple[View, ...]:
        return (*self.forward.arguments, self.d_out)

    def remapped(self, remap: Remap) -> Self:
        writes = tuple(map(remap, self.writes))
        return replace(self, forward=self.forward.remapped(remap), d_out=remap(self.d_out), writes=writes)

    @property
    def arguments(self) -> tuple[View, ...]:
        given = self.forward.arguments
        return (*given[:5], self.d_out, *self.writes, *given[5:])

    @property
    def problem(self) -> AttentionGradients:
        return AttentionGradients(self.forward.problem, *(view.tensor for view in (self.d_out, *self.writes)))
