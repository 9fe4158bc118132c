"""An operator of an exported program that we lack, run by PyTorch on NumPy arrays."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import torch

from tilewright.frontends.pytorch.formulas import symbols_in, value_of
from tilewright.runtime.arrays import HOST, library_of


def on_host(
    name: str, arguments: Callable[..., Any], keywords: Sequence[str]
) -> Callable[[Mapping[str, Any]], list[Any]]:
    """`arguments` gives the args, and the values of the `keywords`, once it is told how to fill them in."""
    namespace, _, operator = name.rpartition("::")
    packet, _, overload = operator.partition(".")
    target = getattr(getattr(getattr(torch.ops, namespace or "aten"), packet), overload or "default")
    library = library_of(torch.Tensor)

    def run(values: Mapping[str, Any]) -> list[Any]:
        def fill(kind: str, content: Any) -> Any:
            if kind == "size":
                return value_of(content, {symbol: int(values[symbol]) for symbol in symbols_in(content)})
            return (
                library.from_host(np.array(values[content], order="C"), HOST)
                if kind == "value"
                else getattr(torch, content)
            )

        args, named = arguments(fill)
        results = target(*args, **dict(zip(keywords, named, strict=True)))
        return [library.to_host(each) for each in (results if isinstance(results, list | tuple) else [results])]

    return run
