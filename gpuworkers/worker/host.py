"""Where the model lives, as the rest of the worker sees it."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol

from ..model.protocol import Order, Report


@dataclass(frozen=True)
class Exited:
    how: str
    """Such as "was killed by SIGSEGV"."""
    output: str = ""
    """Its last lines."""
    killed: bool = False
    """By SIGKILL, which comes from outside more often than from the process itself."""


Listener = Callable[[Report | Exited], None]


class Host(Protocol):
    """Every method is called on the loop's thread, and none of them blocks."""

    pid: int

    def submit(self, order: Order) -> None:
        """Hand over the next order. At most one may be waiting to start."""

    def recall(self) -> bool:
        """Take that order back. False if it has started."""

    def drop(self, tags: list[str]) -> None: ...

    def signal(self, number: int) -> None: ...

    def stop(self) -> None:
        """Ask an idle host to end."""

    def kill(self) -> None: ...
