"""The part of the state machine that follows a batch through the model process, until it is stored."""

import math

from ..model import protocol
from ..scheduling import blame
from ..scheduling.durations import Durations
from ..scheduling.figures import Figures
from . import commands
from .agenda import Agenda
from .cancelling import Cancelling
from .delivery import Delivery, Ending, Reason, ReturnCause
from .lifecycle import Lifecycle
from .table import RUNNING, STAGED, STORING, Table
from .throttle import Throttle


class Running:
    def __init__(
        self,
        model: Lifecycle,
        table: Table,
        throttle: Throttle,
        cancelling: Cancelling,
        agenda: Agenda,
        figures: Figures,
        *,
        solo: bool,
    ) -> None:
        self.durations = Durations()
        self.paused_until, self.unstored_error = -math.inf, ""
        """After the backend has refused a result, until when nothing is staged, and what the backend said."""
        self._unstored_in_a_row = 0
        self._model, self._table, self._throttle, self._cancelling = model, table, throttle, cancelling
        self._agenda, self._figures, self._solo = agenda, figures, solo

    def is_concurrent(self, delivery: Delivery) -> bool:
        return delivery.is_async and not self._solo

    def _on_started(self, event: protocol.Started) -> None:
        """With a hard limit this comes before each call of the function, and the limit starts anew."""
        process = self._model.replica.process
        assert process is not None and process.pid is not None
        if (batch := process.staged) is not None and batch.number == event.order:
            process.staged, batch.since = None, self._agenda.now
            members = batch.those(STAGED)
            batch.waits = [
                (h.delivery.items, max(0.0, self._agenda.now - h.delivery.available)) for h in batch.members
            ]
            for held in members:
                held.started = self._agenda.now
                held.batch_size = held.delivery.items if batch.head.is_async else batch.items
                self._table.move(held, RUNNING)
            if batch.head.name in self._throttle.rates:
                self._throttle.next_turn[batch.head.name] = (
                    self._agenda.now + batch.items / self._throttle.rates[batch.head.name]
                )
            if started := [held.delivery for held in members if not held.delivery.is_live]:
                self._agenda.ask(commands.ReportStart(started, process.pid, self._agenda.now))
            if self.is_concurrent(batch.head):
                process.concurrent |= {each.number: each for each in batch.apart()}
                begun = [process.concurrent[batch.number + place] for place in range(len(batch.members))]
            else:
                process.running, begun = batch, [batch]
            for each in begun:
                self._cancelling.terminate(each)
                self._cancelling.start_clock(each, timed=event.timed)
        elif (batch := process.started_as(event.order)) is not None:
            self._cancelling.start_clock(batch, timed=event.timed)

    def _on_ran(self, event: protocol.Ran) -> None:
        process = self._model.replica.process
        assert process is not None
        if (batch := process.started_as(event.order)) is not None:
            if batch is process.running:
                process.running, beside = None, 0
                self._cancelling.resume_concurrent(process)
            else:
                del process.concurrent[batch.number]
                beside, process.fetches_again_at = len(process.concurrent), -math.inf
            process.storing[batch.number], batch.since = batch, self._agenda.now
            self._figures.add_batch(event.seconds, batch.waits, beside)
            self.durations.add(batch.head.name, event.seconds)
            for held in batch.those(RUNNING):
                self._table.move(held, STORING)

    def _on_variants_changed(self, event: protocol.VariantsChanged) -> None:
        assert self._model.replica.process is not None
        self._model.replica.process.variants.update(event.contents, self._agenda.now, self._figures)

    def _on_finished(self, event: protocol.Finished) -> None:
        process = self._model.replica.process
        assert process is not None
        batch = process.storing.pop(event.order)
        self._model.note_a_finished_batch()
        self._figures.missed_deadlines += event.late_items
        process.variants.note_use(batch.head.variant, self._agenda.now)
        if event.batch_limit is not None and not self._solo:
            process.batch_sizes[batch.head.name] = event.batch_limit
        endings, refusal = [], None
        for held in batch.those(STORING):
            delivery, outcome = held.delivery, event.outcomes[held.delivery.tag]
            if outcome.kind is protocol.OutcomeKind.TIMED_OUT:
                endings.append(Ending(delivery, Reason.TIMED_OUT))
            elif outcome.kind is not protocol.OutcomeKind.UNSTORED:
                is_spent = (
                    outcome.kind is protocol.OutcomeKind.REQUEUED and delivery.requeues >= blame.REQUEUE_LIMIT
                )
                endings.append(
                    Ending(delivery, Reason.REQUEUED_TOO_OFTEN if is_spent else Reason.RAN, outcome)
                )
            elif (runs := delivery.unstored + 1) >= blame.UNSTORED_LIMIT:
                refusal = outcome.text
                endings.append(Ending(delivery, Reason.UNSTORED, outcome))
            else:  # Alone, since one result that is refused takes those that share its round trip along.
                refusal, history = outcome.text, {"unstored": runs, "limit": 1}
                note = f"its result was refused: {refusal}"
                self._table.hand_back(
                    [held], ReturnCause.UNSTORED, delay=blame.backoff(runs), history=history, note=note
                )
        self._table.end(endings)
        self._unstored_in_a_row = 0 if refusal is None else self._unstored_in_a_row + 1
        if refusal is not None:  # If every result is refused, the queue must not pour into dead letters.
            self.unstored_error, self.paused_until = (
                refusal,
                self._agenda.now + blame.backoff(self._unstored_in_a_row),
            )
