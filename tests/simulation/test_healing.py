"""What the state machine does about a load that fails: at a wake, at a recycle, and in a drain."""

import pytest

from gpuworkers.model import protocol
from gpuworkers.scheduling.reloading import Stage
from gpuworkers.scheduling.scaling import SHORTEST_PATIENCE_SECONDS
from gpuworkers.settings.schema import Replicas
from gpuworkers.worker import commands, events
from gpuworkers.worker.lifecycle import STALE_SECONDS
from gpuworkers.worker.replica import EXIT_SECONDS
from gpuworkers.worker.transitions import ReplicaState
from tests.simulation.world import World

ELASTIC = {"replicas": Replicas(0, 1, 1), "idle_timeout": 0.5}


def times_of(world, kind):
    return [at for at, _, asked in world.trace if any(isinstance(each, kind) for each in asked)]


def failing(how="raises", **settings):
    """Its process is recycled while the weights are away."""
    world = World.serving(**settings)
    world.corrupt["1"] = how
    world.tell_of(world.replica, protocol.Outgrown())
    world.run_until(lambda: world.snapshot().load_failure)
    return world


@pytest.mark.parametrize("how", ["raises", "crashes", "hangs"])
@pytest.mark.parametrize("settings", [{}, ELASTIC, {"under_up": True}], ids=["fixed", "elastic", "under up"])
def test_a_waiting_call_is_answered_once_the_weights_are_back(how, settings):
    world = failing(how, **settings)
    first, call = world.state, world.send("plain")
    world.run_for(300)
    assert "It keeps trying" in world.snapshot().fault and call not in world.backend.results

    world.corrupt.clear()

    world.run_until(world.has_ended)
    assert (world.state, world.backend.results[call], world.snapshot().fault) == (first, "SUCCESS", None)


def test_a_worker_of_up_tries_even_its_first_load_again_ever_less_often_with_no_call_waiting():
    world = World(under_up=True)
    world.corrupt["1"] = "raises"
    world.run_for(100)
    assert times_of(world, commands.StartProcess) == pytest.approx([0, 1, 3, 7, 15, 31, 61, 91])


def test_a_worker_that_started_parked_does_not_exit_when_its_first_wake_fails():
    world = World(begins=False, **ELASTIC)
    first, world.corrupt["1"] = world.state, "raises"
    world.tell(events.Begin(has_slot=False))
    world.send("plain")
    world.run_for(10)
    assert world.state is first and "corrupt" in world.snapshot().fault


@pytest.mark.parametrize(("settings", "keeps"), [({}, True), (ELASTIC, False), ({"under_up": True}, False)])
def test_between_tries_only_a_fixed_worker_that_a_person_started_keeps_its_slot(settings, keeps):
    world = failing(**settings)
    world.run_for(0.5)
    assert world.slots.has_slot == keeps


@pytest.mark.parametrize(
    ("needed", "seconds", "is_forgotten"),
    [(False, STALE_SECONDS, True), (False, 1, False), (True, 1000, False)],
)
def test_a_failure_is_forgotten_only_after_a_minute_with_neither_a_try_nor_a_need(
    needed, seconds, is_forgotten
):
    world = failing(under_up=True)
    world.run_until(lambda: world.asked(commands.RequestSlot))
    world.pass_time(seconds)
    world.tell(events.SlotAnswered(False, 1.0, needed))
    assert (world.snapshot().fault is None) == is_forgotten


@pytest.mark.parametrize("room_for_two", [True, False])
@pytest.mark.parametrize("under_up", [True, False])
def test_a_reload_does_not_wait_for_the_back_off(under_up, room_for_two):
    world = failing(under_up=under_up)
    world.run_for(70)
    world.slots.room_for_two, call, start = room_for_two, world.send("plain"), world.now
    world.ship()

    world.give_order(switch=True)

    world.run_until(world.has_ended)
    assert world.answered_by[call] == "2" and world.now - start < 1


def test_calls_that_pass_their_time_limit_one_after_another_delay_no_process():
    world = World.serving(batch=1)
    world.send_all(*["hangs"] * 6, "plain")
    world.run_until(world.has_ended)
    assert times_of(world, commands.StartProcess)[1:] == times_of(world, commands.StopProcess)
    assert world.snapshot().figures.restarts == 6


def fail_a_load(world):
    """It then finds no room to try again."""
    world.slots.has_room = True
    world.run_until(lambda: world.state.model is ReplicaState.LOADING)
    world.slots.has_room = False
    world.run_until(lambda: world.state.model is ReplicaState.PARKED)


def is_patient_after(world, seconds):
    world.pass_time(seconds)
    world.run_for(0.3)
    return world.asked(commands.RequestSlot)[-1].patient


def failing_for(seconds):
    world = World.serving(under_up=True)
    world.pass_time(1000)
    world.corrupt["1"] = "raises"
    world.tell_of(world.replica, protocol.Outgrown())
    fail_a_load(world)
    world.pass_time(seconds)
    fail_a_load(world)
    return world


@pytest.mark.parametrize(("seconds", "patience"), [(1, SHORTEST_PATIENCE_SECONDS), (100, 100)])
def test_a_model_that_fails_to_load_displaces_no_other_for_as_long_as_it_has_been_failing(seconds, patience):
    world = failing_for(seconds)
    assert (is_patient_after(world, patience - 2), is_patient_after(world, 4)) == (True, False)


@pytest.mark.parametrize("since", ["served", "reloaded", "forgotten"])
def test_patience_starts_anew_once_the_earlier_failures_are_over(since):
    world = failing_for(100)
    if since == "served":
        world.corrupt["1"], world.slots.has_room = None, True
        world.run_until(lambda: world.state.model is ReplicaState.READY)
        world.corrupt["1"] = "raises"
        world.tell_of(world.replica, protocol.Outgrown())
    elif since == "reloaded":
        world.ship(corrupt="raises")
        world.give_order(switch=True, load=False)
        world.run_for(0.1)
    else:
        world.pass_time(2 * STALE_SECONDS)
        world.tell(events.SlotAnswered(False, 1.0, needed=False))
    world.send("plain")
    fail_a_load(world)
    assert not is_patient_after(world, SHORTEST_PATIENCE_SECONDS + 1)


def test_a_failure_is_not_forgotten_by_a_model_that_is_needed_again():
    world = failing_for(1)
    world.tell(events.SlotAnswered(False, 1.0, needed=False))
    world.pass_time(2 * STALE_SECONDS)
    world.slots.has_room = True
    world.run_until(lambda: world.state.model is ReplicaState.LOADING)
    assert world.snapshot().fault
    fail_a_load(world)
    world.run_for(10)
    assert world.snapshot().fault


def test_a_bad_reload_does_not_end_a_worker_that_is_still_on_its_first_load():
    world = World()
    first, world.corrupt["1"], world.slots.room_for_two = world.state, "hangs", False
    world.ship(corrupt="raises")
    world.give_order(switch=True)
    world.run_for(5)
    assert world.state is first and world.progress[-1].stage is Stage.FAILED


def unable_to_move():
    world = World.serving()
    world.corrupt["1"] = "raises"
    world.slots.drain()
    world.run_until(lambda: world.progress and world.progress[-1].stage is Stage.FAILED)
    return world


def test_a_replica_whose_copy_fails_to_load_serves_on_says_so_at_once_and_moves_when_it_can():
    world = unable_to_move()
    old, failed = world.process, world.progress[-1]
    assert (world.now, failed.moving, failed.detail) == (0, True, "the checkpoint is corrupt")
    world.send("plain")
    world.run_for(10)
    assert world.has_ended() and not old.dead
    assert times_of(world, commands.Prepare) == pytest.approx([0, 1, 3, 7])

    world.corrupt.clear()

    world.run_until(world.has_settled)
    assert (world.state.model, world.slots.own.card) == (ReplicaState.READY, 1)


def test_a_failed_move_is_no_longer_shown_or_tried_once_the_card_is_put_back():
    world = unable_to_move()
    world.slots.drain(False)
    world.run_for(10)
    assert (world.progress[-1].stage, len(world.asked(commands.Prepare))) == (Stage.DONE, 1)


def test_a_card_that_is_drained_anew_starts_the_back_off_anew():
    world = unable_to_move()
    world.slots.drain(False)
    world.slots.drain()
    world.run_for(2)
    assert times_of(world, commands.Prepare) == pytest.approx([0, 0, 1])


def test_a_move_that_is_called_off_is_over_once_its_copy_has_gone_and_has_not_failed():
    world = World.serving()
    world.corrupt["1"] = "hangs"
    world.tell(events.Drained(True))
    world.run_for(0.1)
    world.tell(events.Drained(False))
    assert world.progress[-1].stage is Stage.LOADING
    world.tell(events.Drained(True))
    world.run_for(0.1)
    assert times_of(world, commands.Prepare) == pytest.approx([0, 0.1])


@pytest.mark.parametrize(("is_put_back", "state"), [(False, ReplicaState.PARKED), (True, ReplicaState.READY)])
def test_with_nowhere_to_go_a_replica_parks_unless_its_card_is_put_back(is_put_back, state):
    world = World.serving()
    world.slots.room_for_two = False
    world.tell(events.Drained(True))
    world.tell(events.Drained(not is_put_back))
    world.run_for(0.1)
    assert (world.state.model, world.progress[-1].stage) == (state, Stage.DONE)


def test_a_drain_goes_before_a_reload_that_has_not_begun():
    world = World.serving()
    world.tell(events.Restart())
    world.give_order()
    world.tell(events.Drained(True))
    world.run_until(lambda: len(world.asked(commands.Prepare)) == 2)
    assert world.asked(commands.Prepare)[-1].moving


def test_a_reload_does_not_wait_for_the_last_batch_of_a_replica_that_is_parking():
    world = World.serving(**ELASTIC)
    world.start("hangs")
    world.give_order()
    world.run_for(0.1)
    world.tell(events.StepDownAnswered(allowed=True))
    world.say_switch()
    assert world.asked(commands.ResizeSlot)


def test_a_replica_that_cannot_move_is_restarted_where_it_is():
    world = unable_to_move()
    world.corrupt["1"] = "hangs"
    world.kill_process()
    world.run_for(10)
    assert (world.state.model, world.slots.own.card) == (ReplicaState.LOADING, 0)


def test_a_reload_is_taken_up_between_failed_moves_and_its_answer_stays_until_it_is_read():
    world = unable_to_move()
    world.ship(corrupt="config")
    world.give_order()
    world.run_for(5)
    assert (world.progress[-1].order, world.progress[-1].stage) == (world.order.id, Stage.FAILED)

    world.withdraw_order()

    assert [each.moving for each in world.asked(commands.Prepare)] == [True, False, True]


def test_a_replica_serves_on_while_the_room_to_move_to_may_yet_come_free():
    world = World.serving()
    world.tell(events.Drained(True))
    world.tell(events.Prepared(world.on_disk, None))
    assert (world.progress[-1].stage, world.state.model) == (Stage.CRAMPED, ReplicaState.READY)
    world.pass_time(1)
    assert times_of(world, commands.Prepare) == [0, 1]


@pytest.mark.parametrize("after_a_restart", [False, True])
def test_an_old_process_that_does_not_leave_its_drained_card_fails_the_move_by_name(after_a_restart):
    world = World.serving()
    if after_a_restart:
        world.tell(events.Restart())
        world.run_until(lambda: world.asked(commands.Switch))
    world.slots.drain()
    world.run_until(lambda: world.asked(commands.Switch))
    world.spare.dead = True  # So it reports nothing more, not even its exit.
    world.spare.outbox.clear()
    world.run_for(2 * EXIT_SECONDS + 1)
    assert world.progress[-1].moving and "Process 1 was killed" in world.progress[-1].detail


def test_a_worker_that_stops_during_a_reload_says_so_and_logs_no_failure():
    world = World.serving()
    world.start("hangs")
    world.give_order()
    world.run_for(0.1)
    world.tell(events.Shutdown())
    world.run_for(0.1)
    assert world.snapshot().stopping and not world.asked(commands.Log)


def test_a_solo_worker_of_up_exits_with_the_error_of_its_first_load():
    world = World(solo=True, under_up=True)
    first, world.corrupt["1"] = world.state, "raises"
    world.run_until(lambda: world.state is not first)
    assert "corrupt" in str(first.error)


def test_a_back_off_that_is_over_by_the_time_the_process_has_gone_does_not_cost_the_slot():
    world = failing(under_up=True)
    world.pass_time(2)
    world.corrupt.clear()
    world.run_until(lambda: world.state.model is ReplicaState.READY)
    assert not world.asked(commands.ReleaseSlot)
