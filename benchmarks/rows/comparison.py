"""The systems of one row, started together and checked against the bare function."""

from collections.abc import Callable, Sequence
from functools import partial

from ..harness.rig import Rig
from ..harness.waiting import BenchmarkError
from ..systems.bare import BareLoop
from ..systems.base import System
from ..systems.http_peers import HttpPeer
from ..workloads.items import Item
from .method import Conditions, sized

CHECKED_ITEMS = 3


class Comparison:
    def __init__(self, rig: Rig, conditions: Conditions, items: Sequence[Item]) -> None:
        self.notes: list[str] = []
        self.systems: list[System] = []
        self.bare = BareLoop(rig, conditions.workload)
        self._rig, self._conditions, self._items = rig, conditions, items

    def add_peers(self, *peers: type[HttpPeer], workers: int = 1) -> None:
        conditions = self._conditions
        for peer in peers:
            if peer.installed():
                self.systems.append(peer(self._rig, conditions.workload, workers, tune=not conditions.quick))
            else:
                self.notes.append(f"{peer.name} is skipped: it is not installed.")

    def await_ready(self) -> None:
        for system in self.systems:
            system.await_ready()
        sample = self._items[:CHECKED_ITEMS]
        expected = self.bare.answers(sample)
        for system in self.systems:
            answers = system.answers(sample)
            if len(answers) != len(expected) or not all(
                map(self._conditions.workload.agree, answers, expected)
            ):
                raise BenchmarkError(f"{system.name} does not give the function's own answers.")

    def tune(self, system: System, merit: Callable[[], float]) -> None:
        if isinstance(system, HttpPeer):
            setting = ", ".join(f"{name}={value}" for name, value in system.keep_best(merit).items())
            self.notes.append(f"{system.name} ran with {setting}.")

    def streaming(self, system: System | BareLoop) -> Callable[[], float]:
        """A measure of end-to-end rate, with a peer at its fastest setting."""
        seconds, step = self._conditions.seconds, self._conditions.workload.batch
        rate_of = partial(system.stream_rate, self._items)
        if isinstance(system, System):
            self.tune(system, lambda: sized(rate_of, seconds / 2, step=step)())
        return sized(rate_of, seconds, step=step)
