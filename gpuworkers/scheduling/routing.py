"""Which queue a call goes to."""

from collections.abc import Sequence
from dataclasses import dataclass

UNKNOWN_RATE = 1.0
"""Items a second assumed of a card, until any card of the model has been measured."""


@dataclass(frozen=True)
class Capacity:
    """What one worker registered."""

    queue: str
    batch: int
    rate: float | None
    running: int
    waiting: int
    """In its card's queue, which its neighbours on the card share."""


@dataclass
class _Lane:
    queue: str
    rate: float
    room: int
    pending: float
    measured: bool


class Routes:
    """A snapshot of a model's workers, plus what has been sent since."""

    def __init__(self, workers: Sequence[Capacity], shared_waiting: int, now: float) -> None:
        self._overflowed = shared_waiting > 0
        self._time = now
        # An unmeasured card is taken for as fast as the best, so that it gets work and a measurement.
        best = max((worker.rate for worker in workers if worker.rate), default=UNKNOWN_RATE)
        lanes: dict[str, _Lane] = {}
        for worker in sorted(workers, key=lambda worker: worker.queue):
            lane = lanes.setdefault(worker.queue, _Lane(worker.queue, 0, 0, worker.waiting, True))
            lane.rate += worker.rate or best
            lane.room += 2 * worker.batch  # One batch running and one on its way.
            lane.pending += worker.running
            lane.measured &= bool(worker.rate)
        self._lanes = list(lanes.values())

    def choose(self, now: float) -> str | None:
        """The card queue with the least expected wait and room to spare, or None for the shared queue."""
        if self._overflowed:
            return None
        elapsed, self._time = now - self._time, now
        for lane in self._lanes:
            lane.pending = max(0.0, lane.pending - elapsed * lane.rate)
        spare = [lane for lane in self._lanes if lane.pending + 1 <= lane.room]
        if not spare:
            self._overflowed = True  # Later calls must not overtake this one.
            return None
        lane = min(spare, key=lambda lane: ((lane.pending + 1) / lane.rate, lane.measured))
        lane.pending += 1
        return lane.queue
