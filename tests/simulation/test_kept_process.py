"""The process that a parked model keeps: one with its imports done, or one that sleeps."""

import pytest

from gpuworkers.model import protocol
from gpuworkers.scheduling import blame
from gpuworkers.worker import commands, events
from gpuworkers.worker.replica import COPY_SECONDS, EXIT_SECONDS
from gpuworkers.worker.transitions import ReplicaState
from tests.simulation.scenario import PARKS, Scenario
from tests.simulation.states import ELASTIC, delay_after_a_crash, until
from tests.simulation.world import World


def answer_a_call(world):
    world.send("plain")
    world.run_until(world.has_ended)
    return world.process


def park_until(world, state):
    world.pass_time(ELASTIC["idle_timeout"])
    until(world, state)


def test_a_parked_model_keeps_its_imports_until_it_wakes():
    world = World.serving(**ELASTIC)
    park_until(world, ReplicaState.PARKED)
    world.run_for(1)
    assert world.slots.preloaded is world.on_disk and not world.asked(commands.Offload)

    answer_a_call(world)

    assert world.asked(commands.Keep) == [commands.Keep(world.on_disk), commands.Keep(None)]


def test_a_solo_worker_keeps_no_process_while_it_waits_for_a_slot():
    world = World(solo=True, begins=False)
    world.tell(events.Begin(has_slot=False))
    assert not world.asked(commands.Keep)


def test_a_model_that_slept_wakes_as_the_same_process_with_no_load_and_its_count_of_calls():
    world = World.serving(**ELASTIC, sleep=True, max_tasks=3, enforce=True)
    pids = [answer_a_call(world).pid]
    for _ in range(3):
        park_until(world, ReplicaState.PARKED)
        world.send("plain")
        world.run_until(lambda: world.process.running)
        pids.append(world.process.pid)
        world.run_until(lambda: world.has_ended() and world.state.model is ReplicaState.READY)

    assert pids == [1, 1, 1, 2]
    assert world.snapshot().figures.loads == 2


def test_the_slot_is_kept_until_the_memory_has_gone_and_a_stay_counts_both_moves():
    world = World.serving(**ELASTIC, sleep=True)
    park_until(world, ReplicaState.OFFLOADING)
    world.pass_time(3)
    world.tell_of(world.replica, events.Offloaded(world.process.pid + 1))  # Of an earlier process.
    assert world.snapshot().state == "draining" and not world.asked(commands.ReleaseSlot)

    until(world, ReplicaState.PARKED)
    answer_a_call(world)

    assert world.snapshot().load_seconds == pytest.approx(3)


@pytest.mark.parametrize("step", ["offload_fault", "restore_fault"])
@pytest.mark.parametrize("fault", ["fails", "crashes", "hangs"])
def test_any_fault_of_sleep_costs_only_a_cold_load(step, fault):
    world = World.serving(**ELASTIC, sleep=True)
    setattr(world.slots, step, fault)
    park_until(world, ReplicaState.OFFLOADING)
    start = world.now
    until(world, ReplicaState.PARKED)

    assert answer_a_call(world).pid == 2
    assert world.now - start == pytest.approx(COPY_SECONDS * (fault == "hangs"), abs=0.5)
    assert (world.snapshot().figures.restarts, world.snapshot().figures.loads) == (0, 2)
    says_why = any("cannot sleep" in log.text for log in world.asked(commands.Log))
    assert says_why or (step, fault) in [("offload_fault", "crashes"), ("restore_fault", "fails")]


@pytest.mark.parametrize("state", [ReplicaState.DRAINING, ReplicaState.OFFLOADING, ReplicaState.PARKED])
def test_a_reload_ends_a_process_that_sleeps_or_is_about_to(state):
    world = World.serving(**ELASTIC, sleep=True)
    world.ship()
    world.give_order(load=False)
    world.slots.room_for_two = False
    world.run_for(2)
    world.start("plain")
    world.tell(events.StepDownAnswered(allowed=True))
    until(world, state)

    world.say_switch()
    world.run_for(2)

    assert answer_a_call(world).revision is world.on_disk


def test_a_process_that_has_outgrown_a_limit_does_not_sleep():
    world = World.serving(**ELASTIC, sleep=True)
    world.start("plain")
    world.tell(events.StepDownAnswered(allowed=True))
    world.tell_of(world.replica, protocol.Outgrown())

    until(world, ReplicaState.PARKED)

    assert not world.asked(commands.Offload)


@pytest.mark.parametrize("flaw", ["outgrown", "broken", "spent", "unmeasured"])
def test_only_a_sound_process_sleeps(flaw):
    max_tasks = 1 if flaw == "spent" else None
    world = World.serving(**ELASTIC, sleep=True, max_tasks=max_tasks, enforce=flaw == "unmeasured")
    if flaw != "unmeasured":
        world.fetch("plain")
        world.process.turn()  # It has started, and the worker has yet to hear.
    if report := {"outgrown": protocol.Outgrown(), "broken": protocol.Broken("an assert")}.get(flaw):
        world.tell_of(world.replica, report)
    world.tell(events.StepDownAnswered(allowed=True))

    until(world, ReplicaState.PARKED)

    assert not world.asked(commands.Offload)


def asleep():
    world = World.serving(**ELASTIC, sleep=True)
    park_until(world, ReplicaState.PARKED)
    return world


def test_a_process_that_has_woken_may_drain_for_longer_than_a_copy_may_take():
    world = asleep()
    world.seconds_a_batch = 2 * COPY_SECONDS
    world.send("plain")
    world.run_until(lambda: world.snapshot().active)
    world.tell_of(world.replica, protocol.Outgrown())
    world.run_until(world.has_ended)
    assert world.runs == {0: 1} and not any("cannot sleep" in log.text for log in world.asked(commands.Log))


def test_the_crash_of_a_process_that_has_woken_is_a_restart():
    world = asleep()
    answer_a_call(world)
    delay_after_a_crash(world)
    assert world.snapshot().figures.restarts == 1


def test_a_process_that_loses_its_slot_as_it_wakes_is_killed_once_it_is_known():
    world = asleep()
    world.send("plain")
    until(world, ReplicaState.LOADING)
    world.tell_of(world.replica, events.SlotLost())
    world.run_for(EXIT_SECONDS / 2)
    assert world.asked(commands.StopProcess) == [commands.StopProcess(world.replica, kill=True)]


def test_a_process_that_was_killed_as_it_offloaded_keeps_its_slot_until_it_has_exited():
    world = World.serving(**ELASTIC, sleep=True)
    park_until(world, ReplicaState.OFFLOADING)
    world.tell_of(world.replica, protocol.Outgrown())
    world.tell_of(world.replica, events.Offloaded(world.process.pid))
    assert world.state.model is ReplicaState.STOPPING


class Sleepy(Scenario):
    """The model parks between the faults, and the driver has faults of its own."""

    def __init__(self, seed):
        super().__init__(seed, **PARKS, sleep=True)

    def do_come_back(self):
        super().do_come_back()
        slots, faults = self.world.slots, (None, None, None, "fails", "crashes", "hangs")
        slots.offload_fault, slots.restore_fault = self._any(*faults), self._any(*faults)
        stop = self._any(ReplicaState.OFFLOADING, ReplicaState.PARKED)
        end = self.world.now + 2
        self.world.run_until(lambda: self.world.state.model is stop or self.world.now >= end, 2)


def test_every_promise_holds_through_sleep_whatever_goes_wrong(monkeypatch):
    monkeypatch.setattr(blame, "REQUEUE_LIMIT", 3)
    worlds = [Sleepy(seed).run() for seed in range(40)]
    assert sum(len(world.asked(commands.Offload)) for world in worlds) >= 40
