"""What the parts of the state machine share while they handle one event."""

import math
from collections.abc import Callable
from typing import Any

from . import commands


class Agenda:
    """The time of the event, the commands that it leads to, and when to look again."""

    __slots__ = ("commands", "now", "wake_at")

    def __init__(self, now: float) -> None:
        self.begin(now)

    def begin(self, now: float) -> None:
        self.now, self.wake_at = now, math.inf
        self.commands: list[commands.Command] = []

    def due(self, moment: float) -> bool:
        """Whether `moment` has come. If not, a `Tick` is asked for."""
        if self.now >= moment:
            return True
        if moment < self.wake_at:
            self.wake_at = moment
        return False

    def ask(self, command: commands.Command) -> None:
        self.commands.append(command)

    def log(self, level: int, text: str) -> None:
        self.commands.append(commands.Log(level, text))


def handlers_of(*parts: object) -> dict[type, Callable[[Any], None]]:
    """Each `_on_` method handles the type of event that it is annotated with."""
    methods = [getattr(part, name) for part in parts for name in dir(part) if name.startswith("_on_")]
    return {method.__annotations__["event"]: method for method in methods}
