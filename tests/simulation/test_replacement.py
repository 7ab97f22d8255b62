"""What the state machine does in a reload or a drain, in a world where every part works promptly."""

import pytest

from gpuworkers.model import protocol
from gpuworkers.scheduling.reloading import Stage
from gpuworkers.settings.schema import Replicas
from gpuworkers.worker import commands, events
from gpuworkers.worker.replica import EXIT_SECONDS
from gpuworkers.worker.transitions import ReplicaState
from tests.simulation.slots import OVERRUN
from tests.simulation.world import World


@pytest.fixture
def world():
    return World.serving()


def reach(world, stage):
    def has_reached():
        progress = world.snapshot().reload
        return progress and progress.stage == stage and (not world.order or progress.order == world.order.id)

    world.run_until(has_reached)
    return world.snapshot().reload


def version_that_answers(world):
    call = world.send("plain")
    world.run_until(world.has_ended)
    return world.answered_by[call]


def test_the_old_version_answers_until_the_order_to_switch_and_the_new_one_from_then_on(world):
    world.ship(memory=2)
    world.give_order()
    reach(world, Stage.WARM)
    warm = world.spare
    assert (version_that_answers(world), world.snapshot().version) == ("1", "1")

    world.say_switch()

    assert world.state.model is ReplicaState.READY and world.process is warm and not world.spare.dead
    reach(world, Stage.DONE)
    assert (version_that_answers(world), world.snapshot().version) == ("2", "2")
    assert (world.slots.own.size, world.slots.spare, world.spare.dead) == (2, None, True)


def test_a_batch_that_has_started_ends_on_the_old_version_and_runs_once(world):
    world.ship()
    world.give_order()
    reach(world, Stage.WARM)
    call = world.send("plain")
    world.run_until(lambda: world.snapshot().active)

    world.say_switch()

    reach(world, Stage.DONE)
    assert (world.backend.results[call], world.answered_by[call], world.runs[call]) == ("SUCCESS", "1", 1)


@pytest.mark.parametrize("room_for_two", [True, False])
@pytest.mark.parametrize(
    ("corrupt", "words"),
    [("config", "prepared"), ("raises", "corrupt"), ("crashes", "while loading"), ("hangs", "load_timeout")],
)
def test_after_a_load_that_fails_the_old_version_answers(world, room_for_two, corrupt, words):
    old, world.slots.room_for_two = world.process, room_for_two
    world.ship(memory=2, corrupt=corrupt)
    world.give_order(switch=True)

    assert words in reach(world, Stage.FAILED).detail
    assert version_that_answers(world) == "1"
    assert (world.process is old) == (room_for_two or corrupt == "config")
    assert (world.slots.own.size, world.slots.spare) == (1, None)


@pytest.mark.parametrize("room_for_two", [True, False])
def test_a_new_version_that_is_past_its_enforced_slot_never_serves(room_for_two):
    world = World.serving(enforce=True)
    world.slots.room_for_two, world.slots.next_hook_outgrows = room_for_two, True
    world.ship()
    world.give_order(switch=True)

    assert OVERRUN in reach(world, Stage.FAILED).detail
    assert version_that_answers(world) == "1"


def test_a_spare_that_outgrows_its_enforced_slot_while_it_waits_never_serves():
    world = World.serving(enforce=True)
    old = world.process
    world.ship()
    world.give_order()
    reach(world, Stage.WARM)

    world.tell_of(world.spare.replica, events.Measured(world.spare.pid, OVERRUN))
    world.say_switch()

    assert OVERRUN in reach(world, Stage.FAILED).detail
    assert world.process is old and version_that_answers(world) == "1"


def test_a_spare_that_does_not_die_keeps_its_slot_and_fails_the_next_order_by_name(world):
    world.ship()
    world.give_order()
    reach(world, Stage.WARM)

    world.give_order()
    world.pass_time(EXIT_SECONDS + 1)  # The worker does not hear of its exit meanwhile.

    progress = world.snapshot().reload
    assert (progress.order, progress.stage) == (world.order.id, Stage.FAILED)
    assert f"Process {world.spare.pid} was killed, and does not exit" in progress.detail
    assert world.slots.spare is not None


def test_a_crash_after_a_failed_reload_brings_the_old_version_back_once_its_files_load_again(world):
    first = world.state
    world.ship(corrupt="raises")
    world.give_order(switch=True)
    reach(world, Stage.FAILED)
    world.corrupt["1"] = "raises"
    world.kill_process()
    call = world.send("plain")

    world.run_for(100)

    assert "the checkpoint is corrupt" in world.snapshot().fault and call not in world.backend.results
    world.corrupt.clear()
    world.run_until(world.has_ended)
    assert (world.state, world.answered_by[call], world.snapshot().fault) == (first, "1", None)


def test_a_slot_that_cannot_grow_leaves_the_old_process_as_it_was(world):
    old, world.slots.room_for_two = world.process, False
    world.ship(memory=world.slots.largest + 1)
    world.give_order(switch=True)

    assert reach(world, Stage.FAILED).detail == "no room"
    assert world.process is old and not old.dead


def test_an_order_that_lapses_frees_the_spare_slot(world):
    world.ship()
    world.give_order()
    reach(world, Stage.WARM)

    world.withdraw_order()

    world.run_until(world.has_settled)
    assert world.spare.dead and version_that_answers(world) == "1"


def test_a_worker_goes_back_to_the_version_before_its_last_switch(world):
    world.ship()
    world.give_order(switch=True)
    reach(world, Stage.DONE)

    world.give_order(switch=True, revert=True)

    reach(world, Stage.DONE)
    assert version_that_answers(world) == "1"


@pytest.mark.parametrize("load", [True, False])
def test_a_parked_worker_stays_parked_and_wakes_with_the_new_version(load):
    world = World.serving(replicas=Replicas(0, 1, 1), idle_timeout=0.5)
    world.run_until(lambda: world.state.model is ReplicaState.PARKED)
    world.ship(memory=2)
    world.give_order(switch=True, load=load)

    reach(world, Stage.DONE)

    assert (world.state.model, world.spare is not None) == (ReplicaState.PARKED, load)
    assert version_that_answers(world) == "2"


def test_a_version_that_a_parked_worker_had_no_room_to_try_does_not_end_it_on_waking():
    world = World.serving(replicas=Replicas(0, 1, 1), idle_timeout=0.5)
    world.run_until(lambda: world.state.model is ReplicaState.PARKED)
    first, world.slots.room_for_two = world.state, False
    world.ship(corrupt="raises")
    world.give_order(switch=True)
    assert not reach(world, Stage.DONE).has_loaded

    world.send("plain")
    world.run_for(10)

    assert world.state is first and "the checkpoint is corrupt" in world.snapshot().fault


def test_celerys_pool_restart_is_a_reload_of_one_worker(world):
    world.ship()
    world.tell(events.Restart())

    reach(world, Stage.DONE)
    assert version_that_answers(world) == "2"


@pytest.mark.parametrize("room_elsewhere", [True, False])
def test_a_replica_leaves_a_drained_card_with_the_version_that_it_had(world, room_elsewhere):
    world.slots.room_for_two = world.slots.has_room = room_elsewhere
    world.ship(corrupt="raises")

    world.slots.drain()

    world.run_until(world.has_settled)
    world.run_for(1)
    assert world.state.model is (ReplicaState.READY if room_elsewhere else ReplicaState.PARKED)
    world.slots.has_room = True
    assert (version_that_answers(world), world.process.slot.card) == ("1", 1)


def stages(world):
    """Of every reload so far, with whether the new version had been seen to load."""
    return [(each.stage, each.has_loaded) for each in world.progress]


@pytest.mark.parametrize(
    ("room_for_two", "middle"),
    [
        (True, [("loading", False), ("warm", True), ("switching", True)]),
        (False, [("cramped", False), ("switching", False)]),
    ],
)
def test_a_reload_tells_of_each_stage(world, room_for_two, middle):
    world.slots.room_for_two = room_for_two
    world.ship()
    world.give_order(load=False)
    world.run_for(1)
    world.say_switch()
    world.run_for(1)

    assert stages(world) == [("reading", False), *middle, ("done", True)]
    assert (world.progress[0].version, world.progress[-1].version) == (None, "2")
    assert world.progress[-1].needs_restart == ("broker",)
    assert world.asked(commands.StopProcess) == [commands.StopProcess(0, kill=False)]


def test_a_parked_worker_that_is_not_asked_to_load_is_warm_at_once():
    world = World.serving(replicas=Replicas(0, 1, 1), idle_timeout=0.5)
    world.run_until(lambda: world.state.model is ReplicaState.PARKED)
    world.give_order(load=False)
    assert not reach(world, Stage.WARM).has_loaded and world.spare is None


def test_a_cramped_reload_books_for_either_version_until_the_process_that_failed_has_gone():
    world = World.serving(memory=2)
    world.slots.room_for_two = False
    for memory in (1, 3):
        world.ship(memory=memory, corrupt="raises", enforce=True)
        world.give_order(switch=True)
        reach(world, Stage.FAILED)
    sizes = [
        (each.model.size, each.model.enforce, each.answered) for each in world.asked(commands.ResizeSlot)
    ]
    assert sizes == [(2, True, True), (2, False, False), (3, True, True), (2, False, False)]
    assert (world.snapshot().fault, world.state.model) == (None, ReplicaState.LOADING)


@pytest.mark.parametrize(
    ("strike", "words"),
    [
        (World.kill_spare, "Check the host's free memory"),
        (lambda world: world.slots.give_away(world.slots.spare), "given away"),
        (lambda world: world.tell_of(1, events.Measured(world.spare.pid, OVERRUN)), "Raise its `memory`"),
        (lambda world: world.tell(events.Shutdown()), "called off"),
        (lambda world: world.tell(events.Ordered(None)), "called off"),
    ],
)
def test_what_befalls_a_warm_spare_fails_the_reload_and_the_spare_is_killed(strike, words):
    world = World.serving(enforce=True)
    world.ship()
    world.give_order()
    reach(world, Stage.WARM)
    spare, first = world.spare, world.state

    strike(world)

    world.run_until(lambda: world.progress[-1].stage is Stage.FAILED or world.state is not first)
    assert spare.dead and commands.StopProcess(1, kill=False) not in world.asked(commands.StopProcess)
    assert words == "called off" or words in world.progress[-1].detail


def test_a_later_order_does_not_make_the_worker_switch_to_the_version_of_an_earlier_one(world):
    world.ship()
    world.give_order()
    reach(world, Stage.WARM)
    world.ship()
    world.give_order(switch=True)
    reach(world, Stage.DONE)
    assert [switch.revision.model.version for switch in world.asked(commands.Switch)] == ["3"]


def test_a_switch_is_not_called_off_once_it_has_begun_except_by_a_shutdown(world):
    world.ship()
    world.give_order()
    reach(world, Stage.WARM)
    world.start("plain")
    world.say_switch()
    world.withdraw_order()
    assert not world.spare.dead

    world.tell(events.Shutdown())
    assert world.spare.dead


def test_a_worker_does_not_exit_before_its_spare_has_gone(world):
    first = world.state
    world.give_order()
    reach(world, Stage.WARM)
    world.spare.dead = True  # So it reports nothing more, not even its exit.
    world.tell(events.Shutdown())
    world.run_until(lambda: world.state is not first)
    assert world.now == pytest.approx(EXIT_SECONDS, abs=0.2)


def test_a_cold_shutdown_kills_the_old_process_that_is_tidying_up_and_a_warm_one_does_not_undo_it(world):
    world.give_order()
    reach(world, Stage.WARM)
    world.say_switch()
    world.tell(events.Shutdown())
    assert not world.spare.dead
    world.tell(events.Shutdown(at_once=True))
    assert world.spare.dead


def test_a_spare_that_does_not_die_fails_every_order_until_it_has_gone(world):
    world.give_order()
    reach(world, Stage.WARM)
    world.spare.dead = True
    world.withdraw_order()
    world.run_for(EXIT_SECONDS + 1)

    world.give_order()

    assert "Process 2 was killed, and does not exit" in reach(world, Stage.FAILED).detail
    world.run_for(1)
    assert len(world.asked(commands.Prepare)) == 1


def test_a_worker_that_is_parking_as_it_is_told_to_switch_parks_and_wakes_with_the_new_version(world):
    world.ship()
    world.give_order()
    reach(world, Stage.WARM)
    world.tell(events.StepDownAnswered(allowed=True))
    world.say_switch()

    assert reach(world, Stage.DONE).has_loaded
    assert (world.asked(commands.Switch), version_that_answers(world)) == ([], "2")


def test_a_worker_whose_process_has_crashed_switches_with_no_wait_for_the_back_off(world):
    world.ship()
    world.give_order()
    reach(world, Stage.WARM)
    world.corrupt["1"] = "raises"
    world.kill_process()
    world.run_until(lambda: world.state.model is ReplicaState.BOOKED)

    world.say_switch()

    assert (world.state.model, world.snapshot().fault) == (ReplicaState.READY, None)


def test_a_new_versions_stay_counts_from_the_switch(world):
    world.give_order()
    reach(world, Stage.WARM)
    world.run_for(3)
    world.say_switch()
    assert (world.snapshot().loaded_for, world.snapshot().idle_for) == (0, 0)


@pytest.mark.parametrize("has_reloaded", [False, True])
def test_a_worker_does_not_go_back_to_weights_that_the_config_does_not_name(world, has_reloaded):
    if has_reloaded:  # With the same `options`.
        world.give_order(switch=True)
        reach(world, Stage.DONE)
    world.give_order(switch=True, revert=True)
    assert "cannot go back" in reach(world, Stage.FAILED).detail


@pytest.mark.parametrize("reverts", [False, True])
def test_a_failed_load_does_not_end_the_worker_after_a_good_reload_or_after_going_back(world, reverts):
    first = world.state
    world.ship()
    for revert in (False, True)[: 1 + reverts]:
        world.give_order(switch=True, revert=revert)
        reach(world, Stage.DONE)
    world.corrupt |= {"1": "raises", "2": "raises"}
    world.kill_process()
    world.run_for(0.5)
    assert world.state is first and "corrupt" in world.snapshot().load_failure


def test_a_load_that_keeps_failing_after_a_reload_is_tried_ever_less_often(world):
    world.ship(corrupt="config")
    world.give_order()
    reach(world, Stage.FAILED)
    world.corrupt["1"] = "raises"
    world.kill_process()
    world.run_for(15)
    starts = [at for at, _, asked in world.trace if any(type(c) is commands.StartProcess for c in asked)]
    assert starts == pytest.approx([0, 0, 2, 6, 14])


def test_each_restart_is_one_reload_and_no_order_of_the_command_calls_it_off(world):
    for _ in range(2):
        world.tell(events.Restart())
        world.withdraw_order()
        world.run_for(1)
    assert [each.order for each in world.progress if each.stage is Stage.DONE] == ["own-1", "own-2"]


def test_a_move_off_a_drained_card_is_published_as_a_reload_is(world):
    world.slots.drain()
    world.run_until(world.has_settled)
    world.run_for(0.1)
    assert (len(world.asked(commands.Switch)), world.state.model) == (1, "ready")
    assert [each.stage for each in world.progress if each.moving] == ["loading", "switching", "done"]


@pytest.mark.parametrize("event", [events.Drained(False), events.StepDownAnswered(allowed=True)])
def test_a_move_is_called_off_if_the_card_is_put_back_or_the_model_parks(world, event):
    world.corrupt["1"] = "hangs"
    world.slots.drain()
    world.run_for(0.2)
    world.tell(event)
    assert world.spare.dead
    world.run_for(0.2)
    assert world.state.model == ("ready" if event == events.Drained(False) else "parked")


def test_putting_a_card_back_does_not_make_a_failed_reload_look_done(world):
    world.ship(corrupt="raises")
    world.give_order()
    failed = reach(world, Stage.FAILED)
    world.run_until(world.has_settled)
    world.tell(events.Drained(False))
    assert world.snapshot().reload == failed


def test_a_model_that_is_loading_on_a_drained_card_parks():
    world = World()
    world.slots.drain()
    world.tell(world.slots.outbox.pop())
    world.run_for(0.2)
    assert (world.state.model, world.asked(commands.Prepare)) == (ReplicaState.PARKED, [])


def never_woken():
    world = World(begins=False)
    world.slots.has_room = False
    world.slots.own.size = 0
    world.tell(events.Begin(has_slot=False))
    world.ship()
    return world


def test_a_restart_loads_nothing_in_a_worker_that_has_never_woken_and_a_reload_only_tries_it():
    world = never_woken()
    world.tell(events.Restart())
    reach(world, Stage.DONE)
    assert world.spare is None

    world.give_order(switch=True)
    assert reach(world, Stage.DONE).has_loaded and world.state.model is ReplicaState.PARKED


def test_a_stuck_spare_does_not_fail_an_order_that_is_still_under_way():
    world = never_woken()
    world.give_order()
    reach(world, Stage.WARM)
    world.say_switch()
    world.pass_time(EXIT_SECONDS + 1)
    assert world.progress[-1].stage is Stage.SWITCHING


def test_a_late_failure_of_the_old_process_is_not_held_against_the_new_version():
    world = World.serving(enforce=True)
    world.ship()
    world.give_order(switch=True)
    world.tell(events.Prepared(world.on_disk, None))
    world.tell(events.SlotResized())
    world.tell_of(world.replica, events.Measured(world.process.pid, OVERRUN))
    world.step_process()
    assert world.progress[-1].stage is Stage.SWITCHING


def test_a_reload_that_fails_is_logged(world):
    world.ship(corrupt="raises")
    world.give_order()
    reach(world, Stage.FAILED)
    assert [log.text for log in world.asked(commands.Log)] == [
        "net is not reloaded. the checkpoint is corrupt"
    ]


def test_a_model_that_has_moved_to_a_card_that_is_then_drained_moves_again(world):
    world.slots.drain()
    world.run_until(lambda: world.slots.own.card == 1)
    world.slots.drain()
    world.run_until(world.has_settled)
    assert (world.state.model, world.slots.own.card) == (ReplicaState.READY, 2)
    assert [prepare.moving for prepare in world.asked(commands.Prepare)] == [True, True]


def test_a_switch_waits_for_an_old_process_that_is_already_stopping(world):
    world.give_order()
    reach(world, Stage.WARM)
    world.tell_of(world.replica, protocol.Outgrown())
    world.say_switch()
    assert not world.asked(commands.Switch)
    world.step_process()
    assert world.asked(commands.Switch)


def test_an_exit_does_not_wait_for_the_spares_slot_which_goes_with_its_lease(world):
    first = world.state
    world.give_order()
    reach(world, Stage.WARM)
    world.tell(events.Shutdown())
    world.tell_of(world.spare.replica, world.spare.outbox.pop())
    world.step_process()
    world.fetch()
    assert world.state is not first


def test_a_model_that_is_parking_on_a_drained_card_takes_up_an_order_at_once(world):
    world.tell(events.StepDownAnswered(allowed=True))
    world.tell(events.Drained(True))
    world.give_order()
    assert [prepare.moving for prepare in world.asked(commands.Prepare)] == [False]


def test_a_move_that_fails_once_the_model_has_given_up_its_slot_is_not_logged(world):
    world.tell(events.Drained(True))
    world.tell(events.StepDownAnswered(allowed=True))
    world.step_process()
    world.tell(events.PrepareFailed("no room"))
    assert not [log for log in world.asked(commands.Log) if "drained" in log.text]
