"""Tells each job's `Request` how it ended, whether the model process reported that or died."""

import time
from collections.abc import Sequence
from functools import partial
from types import SimpleNamespace

from celery.exceptions import Ignore, Reject, Retry, TimeLimitExceeded
from celery.worker import state

from ..broker.inbox import Return
from ..broker.messages import History
from ..errors import PayloadError, TaskCrashedError
from ..model.protocol import Kind, Outcome
from ..scheduling.blame import CRASH_LIMIT, Cause, Verdict, judge
from .host import Exited
from .job import Job
from .settlement import UNSTORED_DELAY_SECONDS, Settlement

MOST_EVENTS = 20


class _Described(Exception):
    """Stands for an exception in the model process, of which only the text came over."""

    def __repr__(self) -> str:
        return str(self)


def report(settlement: Settlement, job: Job, outcome: Outcome) -> None:
    job.answered = True
    if outcome.kind is Kind.SUCCEEDED:
        job.request.on_success((False, outcome.text, outcome.runtime))
    elif outcome.kind is Kind.UNSTORED:
        settlement.give_back(job, Return(job.tag, UNSTORED_DELAY_SECONDS))
    else:
        described = _Described(outcome.text)
        error = {
            Kind.RETRIED: Retry(exc=described),
            Kind.IGNORED: Ignore(),
            Kind.REJECTED: Reject(outcome.text, requeue=False),
            Kind.REQUEUED: Reject(outcome.text, requeue=True),
        }.get(outcome.kind, described)
        info = SimpleNamespace(exception=error, traceback=outcome.traceback, exc_info=None)
        settlement.conclude(job, partial(job.request.on_failure, info, return_ok=True))


def sentence(
    settlement: Settlement, suspects: Sequence[Job], cause: Cause, exited: Exited, worker: str
) -> None:
    """Deal with the jobs that may have caused the end of the model process."""
    items = sum(job.items for job in suspects)
    how = {Cause.TIME_LIMIT: "passed its time limit", Cause.BROKEN_CONTEXT: "broke its CUDA context"}
    company = "while this ran alone" if items == 1 else f"with {items} items in it"
    when = time.strftime("%Y-%m-%d %H:%M:%S %z")
    event = f"{when}: on {worker}, the model process {how.get(cause, exited.how)} {company}"
    for job in suspects:
        before = job.stored.history
        history: History = {
            "events": [*before.get("events", []), event][-MOST_EVENTS:],
            "limit": (items + 1) // 2,
        }
        verdict = judge(cause, items, before.get("crashes", 0))
        # In a cold shutdown, Celery would acknowledge a timeout without storing it.
        if verdict is Verdict.RETURN or state.should_terminate is not None:
            settlement.give_back(job)
        elif verdict is Verdict.NARROW:
            parts = job.halves(history) if job.items > 1 else [job.with_history(history)]
            settlement.give_back(job, Return(job.tag, replacements=parts))
        elif verdict is Verdict.STRIKE:
            history["crashes"] = before.get("crashes", 0) + 1
            settlement.give_back(job, Return(job.tag, replacements=[job.with_history(history)]))
        elif cause is Cause.TIME_LIMIT:
            job.error = TimeLimitExceeded(job.hard_limit)
            settlement.conclude(job, partial(job.request.on_timeout, False, job.hard_limit))
        else:
            job.stored = job.stored.with_history(history)
            settlement.bury(job, _crashed(job, exited))


def too_deep(settlement: Settlement, jobs: Sequence[Job]) -> None:
    """Some job's arguments cannot be passed to the model process. Each is tried alone to find which."""
    for job in jobs:
        if len(jobs) == 1:
            settlement.bury(job, PayloadError("The arguments are nested too deeply. Flatten them."))
        else:
            settlement.give_back(job, Return(job.tag, replacements=[job.with_history({"limit": 1})]))


def _crashed(job: Job, exited: Exited) -> TaskCrashedError:
    request = job.request
    if job.chunk is None:
        what, remedy = (
            f"{request.name}[{request.id}]",
            f" Once that is mended: `gpuworkers dead retry {request.id}`.",
        )
    else:
        what, remedy = f"Item {job.chunk['first']} of {request.name}", ""
    output = f" Its last output:\n{exited.output}" if exited.output else ""
    return TaskCrashedError(
        f"{what} ended its model process {CRASH_LIMIT} times while running alone. "
        f"The last one {exited.how}.{remedy}{output}"
    )
