"""A model's inputs and outputs, and the shapes that a user declares for them."""

import re
from collections.abc import Mapping, Sequence
from numbers import Integral
from typing import Any, TypeAlias

from msgspec import Struct

from tilewright.dtypes import DType
from tilewright.errors import InputError, unknown
from tilewright.ops.tensor import Tensor
from tilewright.runtime.regions import Calls, Product

Extents: TypeAlias = tuple[range, ...]  # all that each axis may have
_MOST_CALLS = 1 << 20
_LARGEST_EXTENT = 1 << 58


class Port(Struct, frozen=True):
    """An extent is a number, or the name of one that is open. What the model does not declare is None."""

    name: str
    dtype: DType | None
    shape: tuple[int | str, ...] | None

    def check(self, shape: Sequence[Any]) -> None:
        fixed = (own != given for own, given in zip(self.shape or (), shape, strict=False) if isinstance(own, int))
        if self.shape is not None and (len(shape) != len(self.shape) or any(fixed)):
            raise InputError(f"input {self} cannot have shape {tuple(shape)}")

    def axis_name(self, axis: int) -> str:
        """Axes of one name have one extent."""
        own = self.shape[axis] if self.shape else "?"
        return own if isinstance(own, str) and own != "?" else f"{self.name}\0{axis}"

    def __str__(self) -> str:
        shape = "of any shape" if self.shape is None else f"[{', '.join(map(str, self.shape))}]"
        return f"{self.name} ({self.dtype} {shape})"


def _extent(part: object) -> range | None:
    if isinstance(part, Integral):
        part = str(part)
    if isinstance(part, str) and (found := re.fullmatch(r"\s*(\d{1,18})\s*(?:\.\.\s*(\d{1,18})\s*)?", part)):
        part = range(int(found[1]), int(found[2] or found[1]) + 1)
    is_valid = isinstance(part, range) and part and part.step > 0 and part.start >= 0 and part.stop < _LARGEST_EXTENT
    return part if is_valid and isinstance(part, range) else None


def _extents(name: str, shape: object) -> Extents:
    parts = shape.lower().replace("×", "x").split("x") if isinstance(shape, str) else shape
    found = [*map(_extent, parts)] if isinstance(parts, Sequence) and not isinstance(parts, range) else [None]
    if None in found:
        raise InputError(
            f"the shape of {name} is {shape!r}; give whole numbers or rising ranges, "
            "as in (8, 128), (8, range(1, 513)), '8x128' or '8x1..512'"
        )
    return tuple(extent for extent in found if extent)


class Declared:
    """The shapes of all the inputs. That of one input fixes those of others that name the same extents."""

    def __init__(self, ports: Sequence[Port], extents: Mapping[str, Extents]) -> None:
        self.ports, self.extents = ports, extents

    @staticmethod
    def of(ports: Sequence[Port], shapes: Mapping[str, Any]) -> "Declared | None":
        """None if some extents stay unknown."""
        by_name, named = {port.name: port for port in ports}, dict[str, range]()
        extents = {name: _extents(name, shape) for name, shape in shapes.items()}
        for name, own in extents.items():
            if name not in by_name:
                raise unknown("input", name, by_name)
            by_name[name].check([extent[0] if len(extent) == 1 else extent for extent in own])
            named |= {by_name[name].axis_name(axis): extent for axis, extent in enumerate(own)}
        for port in (port for port in ports if port.name not in extents):
            found = [_extent(own) if isinstance(own, int) else named.get(own) for own in port.shape or ()]
            if port.shape is None or None in found:
                return None
            extents[port.name] = tuple(extent for extent in found if extent)
        return Declared(ports, extents)

    @property
    def has_ranges(self) -> bool:
        return any(len(extent) > 1 for own in self.extents.values() for extent in own)

    def largest(self) -> dict[str, Tensor]:
        return {
            port.name: Tensor.dense(port.dtype or DType.f32, [extent[-1] for extent in self.extents[port.name]])
            for port in self.ports
        }

    def calls(self, names: Sequence[str]) -> Calls:
        """Every call with dense arrays or, of too many, a sample. Their numbers are each input's shape and strides."""
        rows: dict[tuple[str, range], int] = {}
        products: list[Product] = []
        for port in sorted((port for port in self.ports if port.name in names), key=lambda p: names.index(p.name)):
            axes = enumerate(self.extents[port.name])
            own = [rows.setdefault((port.axis_name(axis), extent), len(rows)) for axis, extent in axes]
            products += [(1, [row]) for row in own] + [(1, own[axis + 1 :]) for axis in range(len(own))]
        return Calls.over([extent for _, extent in rows], products, _MOST_CALLS)


def open_sizes(ports: Sequence[Port]) -> InputError:
    return InputError(
        f"the model's inputs have open sizes: {', '.join(map(str, ports))}; give shapes=, or --shape NAME=8x128"
    )
