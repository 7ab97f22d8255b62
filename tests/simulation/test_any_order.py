"""The real `WorkerState` meets faults in any order, and the invariants check each step."""

from dataclasses import replace

import pytest

from gpuworkers.scheduling import blame
from gpuworkers.worker import commands
from gpuworkers.worker.staging import Staging
from gpuworkers.worker.state import WorkerState
from gpuworkers.worker.table import RELEASING, STAGED, STORING, Table
from tests.simulation.scenario import Scenario

SEEDS = range(200)
QUICK_SEEDS = 50
"""`make mutate` runs only so many, since it runs them for every mutant."""


@pytest.fixture(autouse=True)
def few_requeues(monkeypatch):
    monkeypatch.setattr(blame, "REQUEUE_LIMIT", 3)


@pytest.mark.parametrize("seed", SEEDS[:QUICK_SEEDS])
def test_every_promise_holds_whatever_goes_wrong_in_whatever_order(seed):
    assert Scenario(seed).run().has_ended()


def test_every_promise_holds_with_more_seeds():
    assert sum(len(Scenario(seed).run().messages) for seed in SEEDS[QUICK_SEEDS:]) >= 1500


def acknowledges_once_it_has_run(move, table, held, to):
    move(table, held, to)
    if to is STORING:
        move(table, held, RELEASING)


def keeps_what_was_recalled(hand_back, table, deliveries, cause, **how):
    hand_back(table, [held for held in deliveries if held.state is not STAGED], cause, **how)


def stages_while_the_store_is_away(may_stage, staging, process):
    return may_stage(staging, replace(process, storing={}, outage=None))


def frees_the_spare_slot_with_its_process_in_it(handle, state, event, now, **how):
    asked = handle(state, event, now, **how)
    spare = state._replacement.spare
    stops = [commands.StopProcess(spare.number, kill) for kill in (True, False)] if spare else []
    return [commands.ReleaseSlot(each.replica) if each in stops else each for each in asked]


def waits_for_every_async_call_to_end(may_stage, staging, process):
    return not process.concurrent and may_stage(staging, process)


@pytest.mark.parametrize(
    ("part", "method", "broken", "complaint"),
    [
        (
            Table,
            "move",
            acknowledges_once_it_has_run,
            "acknowledged before it was stored|left with the model process",
        ),
        (Table, "hand_back", keeps_what_was_recalled, "stuck|too many are staged|wrong about being idle"),
        (Staging, "may_stage", stages_while_the_store_is_away, "too many are storing|a suspect is not alone"),
        (WorkerState, "handle", frees_the_spare_slot_with_its_process_in_it, "no booked memory"),
        (
            Staging,
            "may_stage",
            waits_for_every_async_call_to_end,
            "does not fetch|a place is left free|the model idles",
        ),
    ],
)
def test_the_simulation_catches_a_broken_transition(monkeypatch, part, method, broken, complaint):
    sound = getattr(part, method)
    monkeypatch.setattr(part, method, lambda *arguments, **how: broken(sound, *arguments, **how))
    with pytest.raises(AssertionError, match=complaint):
        for seed in SEEDS:
            Scenario(seed).run()
