"""Frozen weights. Dynamo makes several graphs of one function, for a prompt and for each next token, say.

Those share each weight, and so its prepacked copy.
"""

from collections.abc import Callable
from functools import cache
from typing import Any
from weakref import WeakValueDictionary

import torch

from tilewright.frontends.pytorch.memory import TorchMemory
from tilewright.frontends.pytorch.traced import describe, known
from tilewright.graph.views import Constant
from tilewright.runtime.memory import Constants

_frozen: WeakValueDictionary[object, Constant] = WeakValueDictionary()
forget_weights = _frozen.clear


@cache
def constants_on(device: Any) -> Constants:
    return Constants(TorchMemory(device))


def freezer() -> Callable[[Any], Constant]:
    """What freezes a tensor for the function that is being compiled."""
    function = getattr(torch._guards.CompileContext.current_compile_id(), "frame_id", object())

    def freeze(tensor: Any) -> Constant:
        version = None if tensor.is_inference() else tensor._version
        key = function, tensor.device, tensor.data_ptr(), version, describe(tensor)
        return _frozen.setdefault(key, known(tensor))

    return freeze
