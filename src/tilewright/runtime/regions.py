"""What was planned for open sizes, each with the guards under which it holds."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import combinations
from math import prod
from typing import Any, Generic, TypeVar

import numpy as np
from numpy.typing import NDArray

from tilewright.errors import InputError
from tilewright.hardware.system import ForkSafeLock
from tilewright.runtime.log import CHOICES, log
from tilewright.sizes import Guard, Numbers, Polynomial, Trace, admission, compute

T = TypeVar("T")
Product = tuple[int, Sequence[int]]
_MOST_RETRACES = 2
_MOST_FACTORS = 3  # extents in a stride


def _as_product(values: Numbers, extents: Sequence[Numbers]) -> Product | None:
    """A factor, and the fewest of the `extents`, whose product gives the `values` at every call."""
    for count in range(_MOST_FACTORS + 1):
        for rows in combinations(range(len(extents)), count):
            own = [prod(extents[row][call] for row in rows) for call in range(len(values))]
            if own[0] and all(values[0] // own[0] * each == value for each, value in zip(own, values, strict=True)):
                return values[0] // own[0], rows
    return None


@dataclass(frozen=True)
class Calls:
    """Many calls at once. Each of their numbers is a product: of a factor, and of some rows of `extents`."""

    extents: NDArray[np.int64]  # a column for each call
    products: Sequence[Product]

    @staticmethod
    def over(ranges: Sequence[range], products: Sequence[Product], most: int) -> "Calls":
        """Every combination of extents or, of more than `most`, a sample."""
        counts = [len(each) for each in ranges]
        if prod(counts) <= most:
            picks = np.indices(counts).reshape(len(counts), prod(counts))
        else:  # half of the draws are logarithmic, for buckets are
            rng, tops = np.random.default_rng(0), np.array(counts)[:, None]
            even, scaled = rng.random((2, len(counts), most // 2))
            picks = np.hstack([even * tops, (tops + 1.0) ** scaled - 1]).astype(np.int64)
        grid = [each.start + each.step * pick for each, pick in zip(ranges, picks, strict=True)]
        return Calls(np.array(grid, np.int64).reshape(picks.shape), products)

    @staticmethod
    def like(seen: Sequence[Numbers], most: int) -> "Calls":
        """Calls whose numbers are related as those `seen` are, with each extent up to its next power of two."""
        extents, products = list[Numbers](), list[Product]()
        for values in zip(*seen, strict=True):
            if not (product := _as_product(values, extents)):
                product = 1, [len(extents)]
                extents.append(values)
            products.append(product)
        bits = (min((max(each) - 1).bit_length(), 31) for each in extents)  # an integer argument can be any size
        return Calls.over([range(1, (1 << each) + 1) for each in bits], products, most)

    def __len__(self) -> int:
        return int(self.extents.shape[1])

    def number(self, position: int) -> Any:
        factor, rows = self.products[position]
        return prod((self.extents[row] for row in rows), start=factor)

    def one(self, index: int) -> Numbers:
        extents = self.extents[:, index].tolist()
        return tuple(prod((extents[row] for row in rows), start=factor) for factor, rows in self.products)

    def largest(self) -> Numbers:
        return Calls(self.extents.max(axis=1, keepdims=True), self.products).one(0)

    def where(self, mask: NDArray[np.bool_]) -> "Calls":
        return Calls(self.extents[:, mask], self.products)


@dataclass(eq=False)
class Region(Generic[T]):
    guards: tuple[Guard, ...]
    value: T
    _admits: Callable[[Numbers], bool] | None = None

    def admits(self, numbers: Numbers) -> bool:
        if self._admits is None:
            self._admits = admission(self.guards)
        return self._admits(numbers)

    @property
    def is_exact(self) -> bool:
        return all(guard.lowest == guard.highest and not guard.excluded for guard in self.guards)

    def admitted(self, calls: Calls) -> NDArray[np.bool_]:
        passed = np.ones(len(calls), bool)
        with np.errstate(all="ignore"):
            for guard in self.guards:
                passed &= guard.admits(compute(guard.terms, calls.number, np.maximum))
        return passed


class Regions(Generic[T]):
    """`make` plans under a trace. Past the `limit`, the oldest region that was not asked for ahead is dropped.

    Regions that refine another are given its guards as `assumed`. They are traced through the back ends' prices.
    """

    def __init__(self, limit: int, known: Iterable[Region[T]] = (), assumed: Iterable[Guard] | None = None) -> None:
        self._limit, self._assumed, self._lock = limit, assumed, ForkSafeLock()
        self.regions = list(known)
        self._kept = set(self.regions)
        self._fixed: set[int] = set()  # numbers that planning has needed as ints, and so will again

    def find(self, numbers: Numbers) -> Region[T] | None:
        for region in self.regions:
            if region.admits(numbers):
                return region
        return None

    def get(self, numbers: Numbers, make: Callable[[Trace], T]) -> Region[T]:
        if region := self.find(numbers):
            return region
        with self._lock:
            if not (region := self.find(numbers)):
                region = self._traced(numbers, make)
                passing = [each for each in self.regions if each not in self._kept]
                oldest = passing[0] if len(passing) >= self._limit else None
                self.regions = [*(each for each in self.regions if each is not oldest), region]
            return region

    def alone(self, numbers: Numbers, make: Callable[[Trace], T]) -> Region[T]:
        """One for just these numbers, which goes before any other that admits them."""
        with self._lock:
            if not (region := self.find(numbers)) or not region.is_exact:
                value = make(trace := Trace(numbers, range(len(numbers))))
                self._kept.add(region := Region(trace.end(), value))
                self.regions = [region, *self.regions]
            return region

    def cover(self, calls: Calls, make: Callable[[Trace], T]) -> Iterator[tuple[Region[T], Calls]]:
        """Regions that admit the calls between them, each with its own. Sizes that do not fit together are left out."""
        refusal, is_covered = None, False
        while calls:
            numbers = calls.one(middle := len(calls) // 2)
            try:
                region = self.get(numbers, make)
            except InputError as error:
                refusal, trace = refusal or error, Trace(numbers)
                with suppress(InputError):
                    make(trace)
                passed = Region(trace.end(), None).admitted(calls)
            else:
                self._kept.add(region)
                passed, is_covered = region.admitted(calls), True
                yield region, calls.where(passed)
            passed[middle] = True
            calls = calls.where(~passed)
        if refusal and not is_covered:
            raise refusal

    def _traced(self, numbers: Numbers, make: Callable[[Trace], T]) -> Region[T]:
        try:
            return self._refinement(numbers, make) if self._assumed is not None else self._simplest(numbers, make)
        except (ValueError, TypeError, LookupError, ArithmeticError, AttributeError) as error:
            if not numbers:
                raise
            reason = repr(error)
        # A mistake in the call now shows with its real sizes. If there is none, some code could not follow a size.
        trace = Trace(numbers, range(len(numbers)), pricing=self._assumed is not None)
        value = make(trace)
        log(CHOICES, f"planning for these sizes alone, after {reason}")
        return Region(trace.end(), value)

    def _refinement(self, numbers: Numbers, make: Callable[[Trace], T]) -> Region[T]:
        value = make(trace := Trace(numbers, assumed=self._assumed or (), pricing=True))
        return Region(trace.end(), value)

    def _simplest(self, numbers: Numbers, make: Callable[[Trace], T]) -> Region[T]:
        """Sizes that proved equal are planned again as one, and fixed ones as ints, so that more folds and fuses."""
        solved: dict[int, Polynomial] = {}
        for _ in range(1 + _MOST_RETRACES):
            value = make(trace := Trace(numbers, frozenset(self._fixed), solved))
            if not (found := trace.solutions()):
                break
            solved = solved | found
            self._fixed |= trace.needed_as_ints & found.keys()
        return Region(trace.end(), value)
