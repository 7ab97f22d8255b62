"""What the rows ask of a system."""

import itertools
import statistics
import time
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import ClassVar

from ..workloads.items import Answer, Item


def repeated(items: Sequence[Item], count: int) -> Iterator[Item]:
    return itertools.islice(itertools.cycle(items), count)


class System(ABC):
    """Creating one starts its processes, so that several can load at once. `await_ready` comes next."""

    name: ClassVar[str]

    @abstractmethod
    def await_ready(self) -> None: ...

    @abstractmethod
    def stream(self, items: Iterable[Item]) -> Iterator[Answer]:
        """The answers in order, by this system's fastest means."""

    @abstractmethod
    def call(self, item: Item) -> Answer: ...

    def turn(self) -> AbstractContextManager[object]:
        """Surrounds each use, and is not timed."""
        return nullcontext()

    def answers(self, items: Sequence[Item]) -> list[Answer]:
        with self.turn():
            return list(self.stream(items))

    def stream_rate(self, items: Sequence[Item], count: int) -> float:
        """Items a second, from the first send to the last answer in hand."""
        with self.turn():
            started = time.perf_counter()
            deque(self.stream(repeated(items, count)), maxlen=0)
            return count / (time.perf_counter() - started)

    def median_latency(self, items: Sequence[Item], count: int, pause: float) -> float:
        """Seconds for one call to an idle system."""
        latencies = []
        with self.turn():
            for item in repeated(items, count):
                time.sleep(pause)
                started = time.perf_counter()
                self.call(item)
                latencies.append(time.perf_counter() - started)
        return statistics.median(latencies)
