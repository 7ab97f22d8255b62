"""The part of the state machine that holds an ended delivery until Celery has done its part."""

import math

from ..scheduling import blame
from ..scheduling.blame import ChordState
from . import commands, events
from .agenda import Agenda
from .delivery import Ending, Reason, ReturnCause
from .table import CHORD_WAIT, RELEASING, REPORTING, Table

CHORD_POLL_SECONDS = 0.05


class Settling:
    def __init__(self, table: Table, agenda: Agenda) -> None:
        self._table, self._agenda = table, agenda
        self._check_chords_at = -math.inf

    def advance(self) -> None:
        if self._table.by_state[CHORD_WAIT] and self._agenda.due(self._check_chords_at):
            self._check_chords_at = math.inf
            self._agenda.ask(commands.CheckChords(self._table.deliveries(CHORD_WAIT)))

    def _on_reported(self, event: events.Reported) -> None:
        for held in self._table.those(event.tags, REPORTING):
            delivery = held.delivery
            if delivery.tag in event.unstored:
                held.release = held.release or Ending(delivery, Reason.UNSTORED)
            if (
                delivery.tag in event.requeued
                and held.release is None
                and delivery.requeues < blame.REQUEUE_LIMIT
            ):
                delay = blame.requeue_delay(delivery.requeues + 1)
                self._table.hand_back(
                    [held], ReturnCause.REQUEUED, delay=delay, history={"requeues": delivery.requeues + 1}
                )
            else:
                self._table.move(held, CHORD_WAIT if delivery.in_chord else RELEASING)

    def _on_chords_checked(self, event: events.ChordsChecked) -> None:
        """Hold a chord's part until nobody has an unfinished claim to send the chord's body.

        Celery's claim outlasts a lease. If its maker dies, the redelivered part finds the claim and does
        nothing, and acknowledging it then would lose the chord. Once the claim lapses, the part runs again.
        """
        self._check_chords_at = -math.inf
        for held in self._table.those(event.states, CHORD_WAIT):
            chord, reruns = event.states[held.delivery.tag], held.delivery.chord_reruns
            if chord is ChordState.CLAIMED:
                self._check_chords_at = self._agenda.now + CHORD_POLL_SECONDS
            elif chord is ChordState.ABANDONED and reruns < blame.CHORD_RERUN_LIMIT:
                self._table.hand_back([held], ReturnCause.BYSTANDER, history={"chord_reruns": reruns + 1})
            else:
                self._table.move(held, RELEASING)
