"""Any part of a graph, with its open sizes replaced."""

import dataclasses
from collections.abc import Callable
from operator import is_
from typing import Any, TypeVar

from msgspec import Struct, structs

from tilewright.graph.views import Buffer
from tilewright.scalar.expr import Expr, nodes, size, substitute
from tilewright.sizes import Size

T = TypeVar("T")


class Resizer:
    """What holds no size is given back itself. A buffer that several parts share stays shared."""

    def __init__(self, replacement: Callable[[Any], int]) -> None:
        self._replacement = replacement
        self._buffers: dict[Buffer, Buffer] = {}

    def __call__(self, part: T) -> T:
        resized: T = part if type(part) in (int, str) else self._resized(part)
        return resized

    def _resized(self, part: Any) -> Any:
        if isinstance(part, Size):
            return self._replacement(part)
        if isinstance(part, Buffer):
            if part not in self._buffers:
                self._buffers[part] = self._with_fields(part, ["size", "fault"], dataclasses.replace)
            return self._buffers[part]
        if isinstance(part, Expr):
            leaves = {node: size(self(node.index)) for node in nodes(part) if node.op == "size"}
            return substitute(part, leaves) if leaves else part
        if isinstance(part, tuple | list):
            items = [self(item) for item in part]
            return part if all(map(is_, items, part)) else getattr(part, "_make", type(part))(items)
        if isinstance(part, dict):
            return {self(key): self(value) for key, value in part.items()}
        if isinstance(part, Struct):
            return self._with_fields(part, part.__struct_fields__, structs.replace)
        if dataclasses.is_dataclass(part):
            return self._with_fields(part, [field.name for field in dataclasses.fields(part)], dataclasses.replace)
        return part

    def _with_fields(self, record: Any, names: Any, replace: Callable[..., Any]) -> Any:
        changes = {name: new for name in names if (new := self(old := getattr(record, name))) is not old}
        return replace(record, **changes) if changes else record
