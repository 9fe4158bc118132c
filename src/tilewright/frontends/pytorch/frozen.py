"""Frozen weights. Dynamo makes several graphs of one function, for a prompt and for each next token, say.

Those share each weight, and so its prepacked copy.
"""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache
from operator import ne
from typing import Any
from weakref import WeakValueDictionary

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook

from tilewright.frontends.pytorch.memory import TorchMemory
from tilewright.frontends.pytorch.traced import describe, known
from tilewright.graph.views import Constant
from tilewright.runtime.memory import Constants
from tilewright.runtime.recent import Recent

_REMEMBERED_MODULES, _REMEMBERED_FORMS, _REMEMBERED_SIZES = 64, 64, 256
_MOST_CHANGES = 2
_frozen: WeakValueDictionary[tuple[Any, ...], Constant] = WeakValueDictionary()
forget_weights = _frozen.clear


@cache
def constants_on(device: Any) -> Constants:
    return Constants(TorchMemory(device))


def _version(tensor: Any) -> int:
    return 0 if tensor.is_inference() else int(tensor._version)


def _count_fused_step(optimizer: Any, *_: Any) -> None:
    """A fused optimiser leaves the version counters as they were, so frozen weights would go stale."""
    if stepped := [each for group in optimizer.param_groups if group.get("fused") for each in group["params"]]:
        addresses = {address for address, *_ in _frozen}
        changed = (each for each in stepped if type(each.grad) is torch.Tensor)  # a DTensor has no address
        torch.autograd.graph.increment_version([each for each in changed if each.data_ptr() in addresses])


@cache
def _watch_optimizers() -> None:
    register_optimizer_step_post_hook(torch.compiler.disable(_count_fused_step))


@dataclass
class Weights:
    """One module's frozen arguments by position, as they were at these `versions`, and the plans that fold them."""

    constants: Mapping[int, Constant]
    versions: list[int]
    counted: Sequence[int]  # the positions of those that have a version counter
    changes: Counter[int]
    plans: Recent[Any] = field(default_factory=lambda: Recent(_REMEMBERED_FORMS))
    runs: Recent[Any] = field(default_factory=lambda: Recent(_REMEMBERED_SIZES))


class FrozenWeights:
    """A weight that was written to is frozen again. One that keeps changing is state, and is read on every call."""

    def __init__(self, positions: Sequence[int]) -> None:
        self._positions = positions
        self._function = getattr(torch._guards.CompileContext.current_compile_id(), "frame_id", object())
        self._modules = Recent[list[Weights]](_REMEMBERED_MODULES)

    def _freeze(self, tensor: Any) -> Constant:
        _watch_optimizers()
        key = tensor.data_ptr(), self._function, tensor.device, _version(tensor), describe(tensor)
        return _frozen.setdefault(key, known(tensor))

    def _weights(self, arguments: Sequence[Any], changes: Counter[int]) -> Weights:
        constants = {at: self._freeze(arguments[at]) for at in self._positions if changes[at] <= _MOST_CHANGES}
        counted = [at for at in constants if not arguments[at].is_inference()]
        return Weights(constants, [arguments[at]._version for at in counted], counted, changes)

    def of(self, arguments: Sequence[Any]) -> Weights:
        # Dynamo reuses a graph for other modules of one class, which are told apart by their weights' addresses.
        key = tuple([arguments[at].data_ptr() for at in self._positions])
        latest = self._modules.get(key, lambda: [self._weights(arguments, Counter())])
        weights = latest[0]
        versions = [arguments[at]._version for at in weights.counted]
        if versions != weights.versions:
            changed = (at for at, *pair in zip(weights.counted, versions, weights.versions, strict=True) if ne(*pair))
            weights = latest[0] = self._weights(arguments, weights.changes + Counter(changed))
        return weights
