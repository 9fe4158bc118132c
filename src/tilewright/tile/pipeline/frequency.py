"""How often each statement of a routine runs, so that a back end can price a kernel as it writes it."""

from collections.abc import Iterator
from contextlib import contextmanager

from tilewright.tile.pipeline.scalars import Scalars
from tilewright.tile.values import Int

MASKED_SHARE = 0.1  # of a loop's iterations, which are taken to need their masks


class FrequencyTracker:
    """The statement being written runs `frequency` times in an average parallel iteration."""

    def __init__(self, scalars: Scalars) -> None:
        self.scalars, self.frequency = scalars, 1.0

    @contextmanager
    def repeated(self, times: float) -> Iterator[None]:
        outer, self.frequency = self.frequency, self.frequency * times
        yield
        self.frequency = outer

    @contextmanager
    def counting(self, name: str, count: int) -> Iterator[Int]:
        """A loop of a known length. One of a single trip is left out."""
        if count == 1:
            yield 0
            return
        with self.repeated(count), self.scalars.scope(self.scalars.code.loop(name, count)) as index:
            yield index
