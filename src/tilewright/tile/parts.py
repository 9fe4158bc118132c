"""Tile, Ring and Group: the three values that every machine's schedule is made of."""

from dataclasses import dataclass
from functools import cached_property

from tilewright.dtypes import DType
from tilewright.layout import Layout, Swizzle, cosize, size


@dataclass(frozen=True)
class Tile:
    """A layout of elements in a memory of fixed size. The swizzle acts on element offsets."""

    name: str
    memory: str
    dtype: DType
    layout: Layout
    swizzle: Swizzle | None = None

    @cached_property
    def shape(self) -> tuple[int, ...]:
        return tuple(size(mode) for mode in self.layout.modes)

    @cached_property
    def nbytes(self) -> int:
        return cosize(self.layout) * self.dtype.itemsize

    def __str__(self) -> str:
        layout = f"{self.swizzle} o {self.layout}" if self.swizzle else self.layout
        return f"{self.name}: {self.dtype} {layout}, {self.nbytes:,} bytes in {self.memory}"


@dataclass(frozen=True)
class Ring:
    """Stages of tiles that a producer fills and a consumer drains, in order."""

    name: str
    tiles: tuple[Tile, ...]
    stages: int

    @property
    def stage_bytes(self) -> int:
        return sum(tile.nbytes for tile in self.tiles)

    @property
    def nbytes(self) -> int:
        return self.stages * self.stage_bytes

    def __str__(self) -> str:
        tiles = " and ".join(tile.name for tile in self.tiles)
        return f"{self.name}: {self.stages} stages of {tiles}, {self.nbytes:,} bytes"


@dataclass(frozen=True)
class Group:
    """Workers that split a product along m, n and k.

    Those along m need the same `b`, and those along n the same `a`. With `multicast` it is read once for all.
    """

    workers: str
    m: int = 1
    n: int = 1
    k: int = 1
    multicast: bool = False

    @property
    def size(self) -> int:
        return self.m * self.n * self.k

    @property
    def sharing_a(self) -> int:
        return self.n if self.multicast else 1

    @property
    def sharing_b(self) -> int:
        return self.m if self.multicast else 1

    def __str__(self) -> str:
        shared = [name for name, count in (("a", self.sharing_a), ("b", self.sharing_b)) if count > 1]
        multicast = f", multicasting {' and '.join(shared)}" if shared else ""
        return f"{self.workers}: {self.m} along m × {self.n} along n × {self.k} along k{multicast}"
