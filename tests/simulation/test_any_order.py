"""Hypothesis drives the real `WorkerState` through faults in any order, and `World` checks each step."""

from collections import Counter
from dataclasses import replace

import pytest
from hypothesis import HealthCheck, Phase, settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    initialize,
    precondition,
    rule,
    run_state_machine_as_test,
)

from gpuworkers.model.protocol import Outgrown
from gpuworkers.scheduling import blame
from gpuworkers.settings.schema import Replicas
from gpuworkers.worker import commands, events, state
from gpuworkers.worker.state import WorkerState
from tests.simulation.world import GUILTY, INNOCENT, SIGKILL, World

SETTINGS = [{}, {"max_tasks": 5}, {"enforce": True}, {"replicas": Replicas(0, 1, 1), "idle_timeout": 0.5}]


def simulate(state_class=WorkerState, **options):
    """Returns how many faults of each kind were struck."""
    faults = Counter()

    class Simulation(RuleBasedStateMachine):
        world = None

        @initialize(
            batch=st.sampled_from([1, 4]),
            model=st.sampled_from(SETTINGS),
            chance=st.randoms(use_true_random=True),
        )
        def start(self, batch, model, chance):
            self.world, self.chance = World(batch, state_class, **model), chance
            self.world.run_for(0.1)
            self.send("plain", 6)

        def work(self):
            """Some parts get some turns, so that the next fault finds tasks in every state."""
            turns = self.chance.sample(self.world.turns(), self.chance.randint(9, 11))
            for _ in range(self.chance.randint(0, 50)):
                if self.chance.choice(turns)() is False and self.chance.random() < 0.1:
                    self.world.pass_time(0.02)

        def strike(self, kind):
            faults[kind] += 1
            self.work()

        @rule(kind=st.sampled_from(INNOCENT), count=st.integers(1, 12))
        def send(self, kind, count):
            for _ in range(count):
                self.world.send(kind)
            self.work()

        @rule(among=st.sampled_from(["plain", "timed", "live"]))
        def send_a_bad_one(self, among):
            kind = self.chance.choice(GUILTY)
            for each in (among, kind, among):
                self.world.send(each)
            self.strike(kind)

        @rule(seconds=st.sampled_from([0.01, 0.3, 2.5, 70]))
        def stall(self, seconds):
            self.world.pass_time(seconds)
            self.strike("stall")

        @rule()
        def kill_the_process(self):
            self.world.kill_process()
            self.strike("kill")

        @rule()
        def load_a_model_that_is_past_its_slot(self):
            self.world.next_hook_outgrows = True
            self.world.tell(self.chance.choice([events.Restart(), Outgrown()]))
            self.strike("large hook")

        @rule(
            memory=st.sampled_from([1, 2, 3]),
            corrupt=st.sampled_from([None, None, None, "config", "raises", "crashes", "hangs"]),
            room_for_two=st.booleans(),
            how=st.sampled_from([{}, {"switch": True}, {"switch": True, "load": False}, {"revert": True}]),
        )
        def reload(self, memory, corrupt, room_for_two, how):
            self.world.room_for_two = room_for_two
            self.world.ship(memory, corrupt)
            self.world.give_order(**how)
            self.strike("reload")

        @rule(what=st.sampled_from(["say_switch", "say_switch", "withdraw_order", "kill_spare"]))
        def go_on_with_a_reload(self, what):
            getattr(self.world, what)()
            self.strike(what)

        @rule(on=st.booleans())
        def drain(self, on):
            self.world.drain(on)
            self.strike("drain")

        @precondition(lambda self: self.world.held)
        @rule(signal=st.sampled_from([None, 15, SIGKILL]))
        def revoke(self, signal):
            self.world.kills += signal == SIGKILL  # It may land on the next batch.
            self.world.revoke(self.chance.choice(list(self.world.held.values())).delivery.id, signal)
            self.strike("revoke")

        @rule(part=st.sampled_from(["broker_up", "store_up", "has_room"]))
        def go_away_or_come_back(self, part):
            setattr(self.world, part, not getattr(self.world, part))
            self.strike(part)

        @rule()
        def come_back(self):
            self.world.broker_up = self.world.store_up = self.world.has_room = True
            self.work()

        @rule()
        def lose_a_reply(self):
            self.world.loses_reply = True
            self.strike("lost reply")

        @rule(room_is_taken=st.booleans())
        def lose_the_lease(self, room_is_taken):
            self.world.lose_lease(room_is_taken)
            self.strike("lost lease")

        @rule(
            event=st.sampled_from(
                [events.Shutdown(), events.Shutdown(True), events.Restart(), events.SlotWanted(), Outgrown()]
            )
        )
        def ask_it_to_go(self, event):
            self.world.tell(event)
            self.strike(type(event).__name__)

        @rule(on=st.booleans())
        def change_the_rate_limit(self, on):
            self.world.set_limit(on)
            self.work()

        def teardown(self):
            if (world := self.world) is None:
                return
            self.come_back()
            world.withdraw_order()
            world.corrupt.clear()
            world.run_until(lambda: world.has_ended() and world.has_settled(), seconds=600)
            for message in world.messages.values():
                # Passing time can strike a time limit, and `World` has checked the blame for each crash.
                allowed = {"SUCCESS", "crashed", "timed_out" if message.kind == "timed" else None}
                allowed |= {"late"} if message.kind == "hurried" else set()
                if message.kind in INNOCENT and message.id not in world.revoked:
                    assert world.results[message.id] in allowed

    options = {
        "max_examples": 150,
        "stateful_step_count": 25,
        "suppress_health_check": list(HealthCheck),
    } | options
    run_state_machine_as_test(Simulation, settings=settings(**options))
    return faults


@pytest.fixture(autouse=True)
def few_requeues(monkeypatch):
    monkeypatch.setattr(blame, "REQUEUE_LIMIT", 3)


def test_every_promise_holds_whatever_goes_wrong_in_whatever_order():
    faults = simulate()
    assert faults.total() >= 1000
    assert faults.keys() >= {*GUILTY, "kill", "revoke", "store_up", "broker_up", "lost lease", "Shutdown"}
    assert faults.keys() >= {"reload", "say_switch", "withdraw_order", "kill_spare", "drain"}


class AcknowledgesOnceItHasRun(WorkerState):
    def _move(self, held, to):
        super()._move(held, to)
        if to is state.STORING:
            super()._move(held, state.RELEASING)


class KeepsWhatWasRecalled(WorkerState):
    def _return(self, tasks, cause, **how):
        super()._return([held for held in tasks if held.state is not state.STAGED], cause, **how)


class StagesWhileTheStoreIsAway(WorkerState):
    def _may_stage(self, process):
        return super()._may_stage(replace(process, storing={}, outage=None))


class FreesTheSpareSlotWithItsProcessInIt(WorkerState):
    def handle(self, event, now):
        asked = super().handle(event, now)
        return [commands.ReleaseSpare() if isinstance(each, commands.StopSpare) else each for each in asked]


@pytest.mark.parametrize(
    ("broken", "complaint"),
    [
        (AcknowledgesOnceItHasRun, "acknowledged before it was stored"),
        (KeepsWhatWasRecalled, "stuck|too many are staged"),
        (StagesWhileTheStoreIsAway, "too many are storing"),
        (FreesTheSpareSlotWithItsProcessInIt, "no booked memory"),
    ],
)
def test_the_simulation_catches_a_broken_transition(broken, complaint):
    with pytest.raises(AssertionError, match=complaint):
        simulate(broken, max_examples=1000, phases=[Phase.generate], report_multiple_bugs=False)
