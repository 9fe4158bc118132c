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


def _running_statistics(module: Any) -> set[int]:
    """The positions of those of batch norms, among a graph's arguments."""
    target = torch.ops.aten._native_batch_norm_legit_no_training.default
    read = {each for norm in module.graph.find_nodes(op="call_function", target=target) for each in norm.args[3:5]}
    return {at for at, node in enumerate(module.graph.find_nodes(op="placeholder")) if node in read}


class FrozenWeights:
    """A weight that was written to is frozen again. One that keeps changing is state, and is read on every call.

    Eager training moves running statistics without counting it. So they are state once other weights change alone.
    """

    def __init__(self, module: Any, positions: Sequence[int]) -> None:
        self._positions, self._statistics = positions, _running_statistics(module)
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
            changed = {at for at, *pair in zip(weights.counted, versions, weights.versions, strict=True) if ne(*pair)}
            uncounted = Counter(dict.fromkeys(self._statistics - changed, _MOST_CHANGES + 1))
            weights = latest[0] = self._weights(arguments, weights.changes + Counter(changed) + uncounted)
        return weights
