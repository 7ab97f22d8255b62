"""What `gpuworkers reload` and a worker say to each other. Both pass through Redis, as JSON."""

from dataclasses import dataclass
from enum import StrEnum, auto


@dataclass(frozen=True, kw_only=True)
class ReloadOrder:
    """What the command wants of one worker now. When it lapses, the worker drops what it has prepared."""

    id: str
    load: bool = True
    """Whether to load the new version beforehand. A parked worker may only need the new settings."""
    switch: bool = False
    """Whether to serve with it, once it is prepared."""
    revert: bool = False
    """The new version is the one that served before the worker's last switch."""


class Stage(StrEnum):
    READING = auto()
    """A fresh process imports the app and reads the config, and then a second slot is asked for."""
    LOADING = auto()
    """The new process loads in that slot, while the old one serves."""
    WARM = auto()
    """It is ready to switch at once."""
    CRAMPED = auto()
    """There is no room for two. To switch, the old process must end before the new one loads."""
    SWITCHING = auto()
    DONE = auto()
    FAILED = auto()


@dataclass(frozen=True, kw_only=True)
class Progress:
    """How far a worker has got with an order."""

    order: str
    stage: str
    """A `Stage`, or one that a later release has added."""
    version: str | None = None
    """The new one."""
    detail: str | None = None
    """Why it failed, or why there is no room for two."""
    needs_restart: tuple[str, ...] = ()
    """The settings that have changed and that a running worker cannot take up."""
