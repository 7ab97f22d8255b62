"""The part of the state machine that stops calls: for a revoke, a time limit or a lost lease."""

import math
import signal
from logging import WARNING

from ..model import protocol
from ..scheduling.blame import Cause
from . import commands, events
from .agenda import Agenda
from .delivery import Ending, Reason, ReturnCause
from .holdings import Batch, Held, Process
from .lifecycle import Lifecycle
from .table import FETCHED, RETURNED, RUNNING, STAGED, STORING, Table

INTERRUPTING_SIGNALS = (signal.SIGTERM, signal.SIGINT, signal.SIGUSR1)
"""A revoke that names one of these raises an exception in the function. Any other is sent as it is."""


class Cancelling:
    def __init__(self, model: Lifecycle, table: Table, agenda: Agenda, *, solo: bool) -> None:
        self._model, self._table, self._agenda, self._solo = model, table, agenda, solo

    def enforce_time_limits(self, process: Process) -> None:
        running = process.running
        if running is None and process.concurrent:
            running = min(process.concurrent.values(), key=lambda each: min(each.time_limit_at, each.kill_at))
        if running and not process.killed and self._agenda.due(min(running.time_limit_at, running.kill_at)):
            if self._agenda.now >= running.time_limit_at and process.ending is None:
                process.ending, process.overdue = Cause.TIME_LIMIT, running
            elif process.ending is None:
                name, grace = running.head.name, self._model.replica.settings.cancel_grace
                message = f"A cancelled call of {name} did not stop within {grace:g} s (`cancel_grace`)."
                self._agenda.log(WARNING, f"{message} Replacing its process.")
            self._model.replica.kill()

    def start_clock(self, batch: Batch, *, timed: bool) -> None:
        if (limit := batch.head.hard_limit) and not self._solo:
            if batch.head.is_async:  # Its process cancels it at the limit, and is killed only if that fails.
                limit += self._model.replica.settings.cancel_grace
            batch.time_limit_at = self._agenda.now + limit if timed else math.inf

    def resume_concurrent(self, process: Process) -> None:
        """While a batch had the thread, no async call could end, so each now gets the time to."""
        for batch in process.concurrent.values():
            grace_ends = self._agenda.now + self._model.replica.settings.cancel_grace
            batch.time_limit_at = max(batch.time_limit_at, grace_ends)
            batch.kill_at = max(batch.kill_at, grace_ends)

    def terminate(self, batch: Batch) -> None:
        """Interrupt the function, and replace the process only if that does not get the calls out of it."""
        if not batch.terminating or self._solo:
            return
        if batch.head.streams and batch.those(RUNNING):  # Its batch-mates' streams would have to restart.
            batch.terminating.clear()
            return
        batch.kill_at = min(batch.kill_at, self._agenda.now + self._model.replica.settings.cancel_grace)
        if batch.head.is_async:  # It was cancelled when it was dropped.
            return
        number = [*batch.terminating.values()][-1]
        if number in INTERRUPTING_SIGNALS or batch.items > 1:
            self._agenda.ask(commands.Interrupt([*batch.terminating], number))
        else:
            self._agenda.ask(commands.SignalProcess(number))

    def _withdraw(self, deliveries: list[Held]) -> None:
        """Keep the model process from starting these, and from storing anything for them."""
        if submitted := [held.delivery for held in deliveries if held.state is not FETCHED]:
            self._agenda.ask(commands.Drop(submitted))
        if any(held.state is STAGED for held in deliveries):
            self._model.replica.recall(ReturnCause.BYSTANDER)

    def _on_revoke(self, event: events.Revoke) -> None:
        """Without `terminate`, a call that has started is left to finish. A generator stops at a yield."""
        number, process = event.terminate_with, self._model.replica.process
        unstarted = self._table.those(event.tags, FETCHED, STAGED)
        running = [held for held in self._table.those(event.tags, RUNNING) if number or held.delivery.streams]
        self._withdraw(unstarted + running)
        reason = Reason.TERMINATED if number else Reason.REVOKED
        endings = [Ending(held.delivery, Reason.REVOKED) for held in unstarted]
        self._table.end(endings + [Ending(held.delivery, reason, number) for held in running])
        if process is not None and number:
            # One that is staged may have started by now, and one that has ended may still be in the function.
            for batch in filter(None, (*process.started, process.staged)):
                if tags := [held.delivery.tag for held in batch.members if held.delivery.tag in event.tags]:
                    batch.terminating |= dict.fromkeys(tags, number)
                    if batch is not process.staged:
                        self.terminate(batch)

    def _on_interrupted(self, event: protocol.Interrupted) -> None:
        if self._model.replica.process and (batch := self._model.replica.process.running):
            batch.terminating = {tag: n for tag, n in batch.terminating.items() if tag not in event.tags}
            if not batch.terminating:
                batch.kill_at = math.inf

    def _on_handed_on(self, event: events.HandedOn) -> None:
        gone = self._table.those(event.tags, FETCHED, STAGED, RUNNING, STORING)
        self._agenda.log(
            WARNING, f"This worker's lease ran out. It drops {len(gone)} tasks that were handed on."
        )
        self._withdraw(gone)
        for held in gone:
            self._table.count_return(ReturnCause.LEASE_LOST)
            self._table.move(held, RETURNED)
