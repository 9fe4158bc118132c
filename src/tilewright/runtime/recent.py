"""A small cache for values that are made on demand."""

from collections import OrderedDict
from collections.abc import Callable, Hashable
from contextlib import suppress
from typing import Any, Generic, TypeVar

from tilewright.hardware.system import ForkSafeLock

T = TypeVar("T")


class Recent(Generic[T]):
    """The values that were asked for last. Threads may share it: one makes a value at a time, and a hit never waits."""

    def __init__(self, limit: int) -> None:
        self._limit, self._lock = limit, ForkSafeLock()
        self._values: OrderedDict[Hashable, T] = OrderedDict()

    def items(self) -> list[tuple[Any, T]]:
        with self._lock:
            return list(self._values.copy().items())

    def get(self, key: Hashable, make: Callable[[], T]) -> T:
        if (value := self._values.get(key)) is not None:
            with suppress(KeyError):  # another thread has dropped it meanwhile
                self._values.move_to_end(key)
            return value
        with self._lock:
            if (value := self._values.get(key)) is None:
                value = self._values[key] = make()
                if len(self._values) > self._limit:
                    self._values.popitem(last=False)
            return value
