"""Frozen weights. Dynamo makes several graphs of one function, for a prompt and for each next token, say.

Those share each weight, and so its prepacked copy.
"""

import gc
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache
from operator import ne
from typing import Any
from weakref import WeakValueDictionary

import torch
from torch.nn.modules.batchnorm import _NormBase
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
    batch_counters: Collection[Any]
    batches: int
    plans: Recent[Any] = field(default_factory=lambda: Recent(_REMEMBERED_FORMS))
    runs: Recent[Any] = field(default_factory=lambda: Recent(_REMEMBERED_SIZES))


def _batches(counters: Collection[Any]) -> int:
    """It grows whenever a norm counts another. Reading the counts themselves would wait for a GPU."""
    return sum([counter._version for counter in counters])


def _running_statistics(module: Any) -> set[int]:
    """The positions of those of batch norms, among a graph's arguments."""
    target = torch.ops.aten._native_batch_norm_legit_no_training.default
    read = {each for norm in module.graph.find_nodes(op="call_function", target=target) for each in norm.args[3:5]}
    return {at for at, node in enumerate(module.graph.find_nodes(op="placeholder")) if node in read}


def _batch_counters(statistics: Mapping[int, Any]) -> dict[int, Any]:
    """The `num_batches_tracked` beside each. It is no argument of the graph, so its module is sought on the heap."""
    norms = (each for each in gc.get_objects() if issubclass(type(each), _NormBase)) if statistics else ()
    buffers = [vars(norm).get("_buffers", {}) for norm in norms]
    owners = {id(tensor): own.get("num_batches_tracked") for own in buffers for tensor in own.values()}
    counters = {at: owners.get(id(tensor)) for at, tensor in statistics.items()}
    return {at: counter for at, counter in counters.items() if counter is not None and not counter.is_inference()}


class FrozenWeights:
    """A weight that was written to is frozen again. One that keeps changing is state, and is read on every call.

    Eager training moves running statistics without counting it. So they are state once a norm has counted another
    batch, or other weights have changed alone.
    """

    def __init__(self, module: Any, positions: Sequence[int]) -> None:
        self._positions, self._statistics = positions, _running_statistics(module).intersection(positions)
        self._function = getattr(torch._guards.CompileContext.current_compile_id(), "frame_id", object())
        self._modules = Recent[list[Weights]](_REMEMBERED_MODULES)

    def _freeze(self, tensor: Any, batch_counter: Any) -> Constant:
        _watch_optimizers()
        version = _version(tensor), batch_counter is not None and batch_counter._version
        key = tensor.data_ptr(), self._function, tensor.device, version, describe(tensor)
        return _frozen.setdefault(key, known(tensor))

    def _weights(self, arguments: Sequence[Any], changes: Counter[int]) -> Weights:
        frozen = {at: arguments[at] for at in self._positions if changes[at] <= _MOST_CHANGES}
        counters = _batch_counters({at: frozen[at] for at in self._statistics if at in frozen})
        constants = {at: self._freeze(tensor, counters.get(at)) for at, tensor in frozen.items()}
        counted = [at for at, tensor in frozen.items() if not tensor.is_inference()]
        versions, watched = [arguments[at]._version for at in counted], set(counters.values())
        return Weights(constants, versions, counted, changes, watched, _batches(watched))

    def of(self, arguments: Sequence[Any]) -> Weights:
        # Dynamo reuses a graph for other modules of one class, which are told apart by their weights' addresses.
        key = tuple([arguments[at].data_ptr() for at in self._positions])
        latest = self._modules.get(key, lambda: [self._weights(arguments, Counter())])
        weights = latest[0]
        versions = [arguments[at]._version for at in weights.counted]
        if versions != weights.versions or _batches(weights.batch_counters) != weights.batches:
            changed = {at for at, *pair in zip(weights.counted, versions, weights.versions, strict=True) if ne(*pair)}
            uncounted = Counter(dict.fromkeys(self._statistics - changed, _MOST_CHANGES + 1))
            weights = latest[0] = self._weights(arguments, weights.changes + Counter(changed) + uncounted)
        return weights
