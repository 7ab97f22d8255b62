"""The states of a task and of the model, the moves between them, and how much each state may hold."""

from collections.abc import Mapping
from enum import StrEnum, auto

from ..scheduling.batching import MOST_QUICK_CALLS

MOST_STORING_BATCHES = 3


class TaskState(StrEnum):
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


class ModelState(StrEnum):
    PARKED = auto()
    """No slot and no process."""
    BOOKED = auto()
    """A slot, and no process."""
    LOADING = auto()
    READY = auto()
    DRAINING = auto()
    """Finishing what has started, and taking no more."""
    STOPPING = auto()
    """Waiting for the process to exit."""
    VACATING = auto()
    """Giving up the slot."""
    STOPPED = auto()


_T, _M = TaskState, ModelState

# A task goes straight to RETURNED only when the lease ran out, since Redis has then returned it already.
TASK_TRANSITIONS: Mapping[TaskState, set[TaskState]] = {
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

MODEL_TRANSITIONS: Mapping[ModelState, set[ModelState]] = {
    _M.PARKED: {_M.BOOKED, _M.STOPPED},
    _M.BOOKED: {_M.LOADING, _M.PARKED, _M.VACATING, _M.STOPPED},
    _M.LOADING: {_M.READY, _M.STOPPING},
    _M.READY: {_M.DRAINING, _M.STOPPING},
    _M.DRAINING: {_M.STOPPING},
    _M.STOPPING: {_M.BOOKED, _M.STOPPED},
    _M.VACATING: {_M.PARKED, _M.STOPPED},
    _M.STOPPED: set(),
}


def capacity(batch: int) -> int:
    """The most messages that a worker holds in all: a batch in each stage, and those on their way out."""
    return (3 + MOST_STORING_BATCHES) * batch + 4 * MOST_QUICK_CALLS


def bounds(batch: int) -> Mapping[TaskState, int]:
    """The most messages in each state, for a model whose largest batch is `batch`."""
    return {
        _T.FETCHED: batch if batch > 1 else MOST_QUICK_CALLS,
        _T.STAGED: batch,
        _T.RUNNING: batch,
        _T.STORING: MOST_STORING_BATCHES * batch,
        **dict.fromkeys((_T.REPORTING, _T.CHORD_WAIT, _T.RELEASING), capacity(batch)),
    }
