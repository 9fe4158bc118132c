"""What torch.export assumed of the inputs' shapes, as when it took one side of `if x.shape[0] > 4`.

Each guard is kept as an expression in Python, over the inputs by name. Checking them needs no PyTorch.
"""

import math
import re
from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
from types import CodeType
from typing import Any

from tilewright.errors import InputError
from tilewright.ops.tensor import Tensor

_FUNCTIONS: dict[str, Any] = {each.__name__: each for each in (abs, float, max, min, round)}
_FUNCTIONS |= {each.__name__: each for each in (math.ceil, math.floor, math.sqrt, math.trunc)}
_SPELLINGS = {"torch.sym_float": "float", "torch._sym_sqrt": "sqrt", "math.": ""}
_PYTORCHS_EXTENT = re.compile(r"L((?:\[[^\]]+\]|\.\w+)+?)\.size\(\)\[(\d+)\]")
_EXTENT = re.compile(r"([A-Za-z_]\w*)\.shape\[\d+\]")
_WORDS = "|".join([*_FUNCTIONS, "and", "or", "not", "if", "else"])
_TOKEN = re.compile(rf"{_EXTENT.pattern}|\b(?:{_WORDS})\b|\d+(?:\.\d+)?(?:e[-+]\d+)?|[-+*/%<>=!(), ]")


def _is_arithmetic(text: str) -> bool:
    """On extents. Nothing else is ever evaluated."""
    return not _TOKEN.sub("", text)


def translated(codes: Sequence[str], names: Mapping[str, str]) -> Iterator[str]:
    """From PyTorch's spelling. `names` has the input at each path, whose keys are joined as in "masks_0".

    Those that speak of anything but the inputs' extents are left out: strides are ours to choose.
    """

    def extent(found: re.Match[str]) -> str:
        keys = re.findall(r"[^][.']+", found[1])
        name = names.get("_".join(keys)) or names.get("_".join(keys[1:]))  # the first may be that of **kwargs
        return f"{name}.shape[{found[2]}]" if name else found[0]

    for code in codes:
        for theirs, ours in _SPELLINGS.items():
            code = code.replace(theirs, ours)
        if _is_arithmetic(code := _PYTORCHS_EXTENT.sub(extent, code)):
            yield code


class Guards:
    def __init__(self, title: str, texts: Sequence[str]) -> None:
        self._title, self._texts = title, texts

    @cached_property
    def _codes(self) -> dict[str, CodeType]:
        return {text: compile(text, self._title, "eval") for text in self._texts if _is_arithmetic(text)}

    def check(self, inputs: Mapping[str, Tensor]) -> None:
        scope = {"__builtins__": _FUNCTIONS, **inputs}
        for text, code in self._codes.items():
            try:
                holds = eval(code, scope)
            except ZeroDivisionError:
                holds = False
            if not holds:
                shapes = (f"{name} has shape {inputs[name].shape}" for name in dict.fromkeys(_EXTENT.findall(text)))
                raise InputError(
                    f"{self._title} holds only where {text}, but {' and '.join(shapes)}; "
                    "if those sizes are meant, export it for them or use torch.compile"
                )
