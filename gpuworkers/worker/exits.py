"""What becomes of the calls that a model process held when it ended."""

from ..scheduling import blame
from ..scheduling.blame import Cause, Verdict
from . import events
from .delivery import Ending, Reason, ReturnCause
from .holdings import Process
from .table import RUNNING, STAGED, STORING, Table


def judge(table: Table, process: Process, exited: events.ProcessExited, *, stops_at_once: bool) -> Cause:
    """Deal with all that a process held when it ended, and above all with what may have ended it."""
    started = process.started
    was_revoked = any(batch.terminating for batch in started)
    cause = process.ending or (Cause.ORDERED if was_revoked else Cause.CRASH)
    cause = Cause.ORDERED if stops_at_once else cause
    if cause is Cause.CRASH:
        # Behind a running batch, a staged one can do harm only through its `prepare` step.
        is_harmless = process.running and process.staged and not process.staged.head.prepares
        implicated = process.batches[:-1] if is_harmless else process.batches
    elif cause is Cause.TIME_LIMIT and process.overdue in started:
        # An async call that could not be cancelled may have been kept from its turn by any other.
        is_batch = process.overdue is process.running
        implicated = started[-1:] if is_batch else [*process.concurrent.values()]
    else:
        implicated = started if cause is Cause.BROKEN_CONTEXT else []
    items = sum(batch.items for batch in implicated)
    how = {Cause.TIME_LIMIT: "passed its time limit", Cause.BROKEN_CONTEXT: "broke its CUDA context"}
    company = "while this ran alone" if items == 1 else f"with {items} items in it"
    note = f"the model process {how.get(cause, exited.how)} {company}"
    for batch in process.batches:
        for held in batch.those(STAGED, RUNNING, STORING):
            delivery, history = held.delivery, {"limit": (items + 1) // 2}
            verdict = blame.judge(cause, items, delivery.crashes) if batch in implicated else Verdict.RETURN
            if verdict is Verdict.RETURN:
                table.hand_back([held], ReturnCause.BYSTANDER)
            elif verdict is Verdict.FAIL:
                reason = Reason.TIMED_OUT if cause is Cause.TIME_LIMIT else Reason.CRASHED
                table.end([Ending(delivery, reason, exited)])
            else:
                history |= {"crashes": delivery.crashes + 1} if verdict is Verdict.STRIKE else {}
                table.hand_back([held], ReturnCause.SUSPECT, history=history, note=note)
    return cause
