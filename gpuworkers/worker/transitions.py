"""The states of a delivery, a replica and a reload, the moves between them, and how much a worker holds."""

from collections.abc import Mapping
from enum import StrEnum, auto

from ..scheduling.batching import MOST_QUICK_CALLS

MOST_STORING_BATCHES = 3


class DeliveryState(StrEnum):
    FETCHED = auto()
    """In this worker's in-flight record, waiting for a batch."""
    STAGED = auto()
    """With the model process, which reads it while the batch before runs."""
    RUNNING = auto()
    STORING = auto()
    """The function has returned, and the model process is storing the result."""
    REPORTING = auto()
    """Celery's `Request` is being told. It stores an ending that the worker decided on, such as a revoke."""
    CHORD_WAIT = auto()
    """It is part of a chord, and is held for as long as the chord's body is claimed and not sent."""
    RELEASING = auto()
    """Its end is decided, and Redis has yet to hear of it."""
    ACKNOWLEDGED = auto()
    RETURNED = auto()
    """Back in a queue, to run later or elsewhere."""
    DEAD = auto()
    """Kept as a dead letter."""


class ReplicaState(StrEnum):
    PARKED = auto()
    """No slot, and no process on a card. It may keep one that has done its imports, or that sleeps."""
    BOOKED = auto()
    """A slot, and no process."""
    LOADING = auto()
    READY = auto()
    """Loaded. It takes work, unless it is a spare."""
    DRAINING = auto()
    """Finishing what has started, and taking no more."""
    OFFLOADING = auto()
    """The process moves its memory from the card to host RAM, to sleep there."""
    STOPPING = auto()
    """Waiting for the process to exit."""
    VACATING = auto()
    """Giving up the slot."""
    STOPPED = auto()


class ReplacementState(StrEnum):
    IDLE = auto()
    PREPARING = auto()
    """The settings are read again, and a spare slot is asked for."""
    LOADING = auto()
    """The spare replica loads."""
    PREPARED = auto()
    """It waits to be told to switch. With no room for a spare, nothing has loaded."""
    SWITCHING = auto()
    """The old replica finishes its batches, and the spare then takes over."""
    RESIZING = auto()
    """With no spare, the worker's own slot is made large enough for either version."""
    RESTARTING = auto()
    """The old process ends, and the new one loads in its place."""
    CLEARING = auto()
    """The replica that does not serve ends its process and gives up its slot."""


_T, _M, _R = DeliveryState, ReplicaState, ReplacementState

# A delivery goes straight to RETURNED only when the lease ran out, since Redis has then returned it.
DELIVERY_TRANSITIONS: Mapping[DeliveryState, set[DeliveryState]] = {
    _T.FETCHED: {_T.STAGED, _T.REPORTING, _T.RELEASING, _T.RETURNED},
    _T.STAGED: {_T.RUNNING, _T.REPORTING, _T.RELEASING, _T.RETURNED},
    _T.RUNNING: {_T.STORING, _T.REPORTING, _T.RELEASING, _T.RETURNED},
    _T.STORING: {_T.REPORTING, _T.RELEASING, _T.RETURNED},
    _T.REPORTING: {_T.CHORD_WAIT, _T.RELEASING},
    _T.CHORD_WAIT: {_T.RELEASING},
    _T.RELEASING: {_T.ACKNOWLEDGED, _T.RETURNED, _T.DEAD},
    _T.ACKNOWLEDGED: set(),
    _T.RETURNED: set(),
    _T.DEAD: set(),
}

REPLICA_TRANSITIONS: Mapping[ReplicaState, set[ReplicaState]] = {
    _M.PARKED: {_M.BOOKED, _M.STOPPED},
    _M.BOOKED: {_M.LOADING, _M.PARKED, _M.VACATING, _M.STOPPED},
    _M.LOADING: {_M.READY, _M.STOPPING},
    _M.READY: {_M.DRAINING, _M.STOPPING},
    _M.DRAINING: {_M.OFFLOADING, _M.STOPPING},
    _M.OFFLOADING: {_M.BOOKED, _M.STOPPING},
    _M.STOPPING: {_M.BOOKED, _M.STOPPED},
    _M.VACATING: {_M.PARKED, _M.STOPPED},
    _M.STOPPED: set(),
}

REPLACEMENT_TRANSITIONS: Mapping[ReplacementState, set[ReplacementState]] = {
    _R.IDLE: {_R.PREPARING},
    _R.PREPARING: {_R.LOADING, _R.PREPARED, _R.CLEARING},
    _R.LOADING: {_R.PREPARED, _R.CLEARING},
    _R.PREPARED: {_R.SWITCHING, _R.RESIZING, _R.CLEARING},
    _R.SWITCHING: {_R.RESIZING, _R.CLEARING},
    _R.RESIZING: {_R.RESTARTING, _R.CLEARING},
    _R.RESTARTING: {_R.CLEARING},
    _R.CLEARING: {_R.IDLE},
}


def capacity(batch: int) -> int:
    """The most messages that a worker holds in all: a batch in each stage, and those on their way out."""
    return (3 + MOST_STORING_BATCHES) * batch + 4 * MOST_QUICK_CALLS
