"""When the model's process is started, replaced, parked and ended."""

import pytest

from gpuworkers.errors import ConfigError, GpuWorkersError, LoadError, NoRoomError, OutOfMemoryError
from gpuworkers.model import protocol
from gpuworkers.scheduling.admission import MIN_STAY_SECONDS
from gpuworkers.scheduling.blame import CRASH_LIMIT
from gpuworkers.worker import commands, events
from gpuworkers.worker.lifecycle import STABLE_SECONDS, STALL_SECONDS
from gpuworkers.worker.replica import EXIT_SECONDS
from gpuworkers.worker.transitions import DeliveryState, ReplicaState
from tests.simulation.states import ELASTIC, delay_after_a_crash, until
from tests.simulation.world import World


@pytest.fixture
def world():
    return World.serving()


def error_at_exit(world):
    first = world.state
    world.run_until(lambda: world.state is not first)
    return first.error


def test_a_snapshot_describes_the_process_as_it_loads_serves_and_leaves():
    world = World(begins=False)
    world.pass_time(1)
    world.tell(events.Begin(has_slot=True))
    world.pass_time(1)
    loading = world.snapshot()
    assert loading.load_seconds == 0
    assert (loading.state, loading.pid, loading.version, loading.loaded_for) == ("loading", None, "1", 0)

    world.run_until(lambda: world.snapshot().pid)
    world.process.outbox.clear()
    world.tell_of(world.replica, protocol.Loaded(None, version="from the hook"))
    world.pass_time(2)
    ready = world.snapshot()
    assert (ready.state, ready.pid, ready.version, ready.leaving) == ("ready", 1, "from the hook", False)
    assert (ready.load_seconds, ready.loaded_for, ready.idle_for, ready.batch_size) == (1, 2, 2, 4)

    world.send("plain")
    world.run_until(world.has_ended)
    assert world.snapshot().idle_for < 1
    world.tell(events.Shutdown())
    assert (world.snapshot().state, world.snapshot().loaded_for) == ("draining", 0)


@pytest.mark.parametrize(("solo", "size"), [(False, 4), (True, 1)])
def test_nothing_starts_before_the_worker_has_begun(solo, size):
    world = World(solo=solo, begins=False)
    world.tell(events.Restart())
    world.tell(events.LeaseLapsed(reaped=False))
    world.pass_time(1)
    assert (world.asked(object), world.snapshot().batch_size, world.snapshot().idle_for) == ([], size, 1)


def test_a_worker_that_begins_with_no_slot_is_parked_and_a_reconnection_changes_nothing():
    world = World(begins=False)
    world.tell(events.Begin(has_slot=False))
    assert (world.state.model, world.asked(commands.RequestSlot)) == ("parked", [commands.RequestSlot()])

    world = World.serving()
    delay_after_a_crash(world)
    world.kill_process()
    until(world, ReplicaState.BOOKED)
    world.tell(events.Begin(has_slot=False))
    assert world.state.model is ReplicaState.BOOKED


def test_the_back_off_of_a_crash_loop_doubles_and_ends_with_a_finished_batch_or_a_long_life(world):
    assert [delay_after_a_crash(world) for _ in range(4)] == [0, 0.2, 0.4, 0.8]
    world.send("plain")
    world.run_until(world.has_ended)
    assert [delay_after_a_crash(world) for _ in range(2)] == [0, 0.2]
    world.run_for(STABLE_SECONDS + 1)
    assert [delay_after_a_crash(world) for _ in range(2)] == [0, 0.2]
    assert world.snapshot().figures.restarts == 8


def test_a_process_is_replaced_after_max_tasks_calls_and_that_is_no_restart():
    world = World.serving(max_tasks=5)
    world.send_all(*["plain"] * 11)
    world.run_until(world.has_ended)
    assert [len(submit.deliveries) for submit in world.asked(commands.Submit)] == [4, 1, 4, 1, 1]
    assert (world.snapshot().figures.loads, world.snapshot().figures.restarts) == (3, 0)


def test_a_batch_that_is_recalled_does_not_count_against_max_tasks():
    world = World.serving(max_tasks=5)
    world.fetch("plain", "plain")
    world.revoke(0)
    world.run_until(world.has_ended)
    assert world.snapshot().figures.loads == 1
    world.send_all(*["plain"] * 4)
    world.run_until(world.has_ended)
    assert [len(submit.deliveries) for submit in world.asked(commands.Submit)] == [2, 1, 4]


def test_a_process_that_has_outgrown_the_host_finishes_its_batch_and_is_replaced(world):
    world.start("plain")
    first = world.process
    world.tell_of(world.replica, protocol.Outgrown())
    world.run_until(lambda: world.process is not first)
    assert (world.backend.results, world.snapshot().figures.restarts) == ({0: "SUCCESS"}, 0)


def test_a_crash_while_it_drains_is_a_restart(world):
    world.start("hangs")
    world.tell_of(world.replica, protocol.Outgrown())
    delay_after_a_crash(world)
    assert world.snapshot().figures.restarts == 1


def test_a_process_that_will_not_stop_is_killed(world):
    world.pass_time(1)
    world.tell(events.Shutdown())
    world.pass_time(EXIT_SECONDS - 0.1)
    assert not world.process.dead
    world.pass_time(0.2)
    assert world.process.dead


@pytest.mark.parametrize(
    ("corrupt", "words", "seconds"),
    [("raises", "corrupt", 0), ("crashes", "last output is above", 0), ("hangs", "within 100 s", 100)],
)
def test_a_first_load_that_fails_ends_the_worker_with_the_reason(corrupt, words, seconds):
    world = World()
    world.corrupt["1"] = corrupt
    error = error_at_exit(world)
    assert (type(error), words in str(error), world.now) == (LoadError, True, seconds)


def test_a_mistake_in_the_config_keeps_its_exit_code_and_later_errors_do_not_replace_it():
    world = World()
    world.tell_of(world.replica, protocol.LoadFailed("no such key", ConfigError.exit_code))
    world.tell(events.Shutdown(error=GpuWorkersError("later")))
    assert type(error_at_exit(world)) is ConfigError


def test_a_load_that_is_killed_from_outside_is_tried_a_few_times_and_a_good_load_starts_the_count_anew():
    def kill_loads(count):
        world.corrupt["1"] = "hangs"
        for _ in range(count):
            world.run_until(lambda: world.process and not world.process.dead)
            world.kill_process()

    world = World()
    first = world.state
    for kills in (CRASH_LIMIT - 1, CRASH_LIMIT):  # The second time, the first to be killed has loaded.
        kill_loads(kills)
        world.corrupt.clear()
        until(world, ReplicaState.BOOKED)
        assert world.snapshot().fault is None
        until(world, ReplicaState.READY)
    assert world.state is first

    assert world.snapshot().fault is None
    kill_loads(1 + CRASH_LIMIT)
    until(world, ReplicaState.BOOKED)
    assert "Check the host's free memory" in world.snapshot().fault and world.state is first
    assert len(world.asked(commands.StartProcess)) == 3 * CRASH_LIMIT

    world = World()
    kill_loads(CRASH_LIMIT)
    assert "Check the host's free memory" in str(error_at_exit(world))


def test_a_shutdown_does_not_wait_for_a_load():
    world = World()
    world.corrupt["1"] = "hangs"
    world.run_for(1)
    world.tell(events.Shutdown())
    assert world.process.dead and error_at_exit(world) is None


def test_a_warm_shutdown_waits_for_a_batch_however_long_it_takes(world):
    world.seconds_a_batch = 3 * STALL_SECONDS
    world.start("plain")
    world.tell(events.Shutdown())
    assert (error_at_exit(world), world.backend.results, world.runs) == (None, {0: "SUCCESS"}, {0: 1})


@pytest.mark.parametrize(("outage_at", "shutdown_at"), [(1, 3), (3, 1)])
def test_a_shutdown_waits_only_briefly_for_a_backend_that_is_away(world, outage_at, shutdown_at):
    world.start("plain")
    outage = events.FromReplica(world.replica, protocol.Outage("away"))
    for at, event in sorted(
        [(outage_at, outage), (shutdown_at, events.Shutdown())], key=lambda pair: pair[0]
    ):
        world.pass_time(at - world.now)
        world.tell(event)
    world.pass_time(EXIT_SECONDS - 0.1)
    world.tell(outage)
    assert not world.process.dead
    world.pass_time(0.2)
    assert world.process.dead


def test_a_shutdown_goes_on_waiting_if_the_backend_comes_back(world):
    world.start("plain")
    world.tell(events.Shutdown())
    for error in ("away", None):
        world.tell_of(world.replica, protocol.Outage(error))
    world.pass_time(2 * EXIT_SECONDS)
    assert not world.process.dead


def test_only_a_shutdown_gives_up_on_results_that_wait_for_the_backend(world):
    world.backend.up = False
    world.send("plain")
    world.run_until(lambda: world.snapshot().deliveries[DeliveryState.STORING])
    world.tell_of(world.replica, protocol.Outgrown())
    world.run_for(2 * STALL_SECONDS)
    assert not world.asked(commands.StopProcess)


def test_a_process_is_not_called_stuck_the_moment_that_it_is_killed(world):
    world.start("plain")
    world.tell_of(world.replica, events.SlotLost())
    world.pass_time(EXIT_SECONDS - 0.1)
    assert (world.snapshot().fault, len(world.snapshot().active)) == (None, 1)


def test_the_late_exit_of_a_stuck_process_does_not_disturb_a_worker_that_has_stopped(world):
    world.start("plain")
    world.tell(events.Shutdown(at_once=True))
    world.pass_time(EXIT_SECONDS)
    assert world.state.model is ReplicaState.STOPPED
    assert error_at_exit(world) is None


@pytest.mark.parametrize(
    ("strike", "kind", "words"),
    [
        (World.kill_process, GpuWorkersError, "only a restart mends that"),
        (lambda world: world.lose_lease(room_is_taken=True), NoRoomError, "given away"),
        (lambda world: world.slots.drain(), NoRoomError, "cannot move"),
        (lambda world: world.send("outgrows"), OutOfMemoryError, "Raise its `memory`"),
    ],
)
def test_a_solo_worker_exits_with_the_reason_where_another_would_replace_its_process(strike, kind, words):
    world = World.serving(solo=True, enforce=True)
    strike(world)
    error = error_at_exit(world)
    assert (type(error), words in str(error)) == (kind, True)


def test_a_solo_worker_on_a_drained_card_finishes_its_call_first():
    world = World.serving(solo=True)
    world.start("plain")
    world.tell(events.Drained(True))
    error_at_exit(world)
    assert world.backend.results == {0: "SUCCESS"}


def test_a_worker_that_has_lost_its_slot_parks_and_asks_for_another_at_intervals(world):
    world.slots.has_room = False
    world.lose_lease(room_is_taken=True)
    until(world, ReplicaState.PARKED)
    world.run_for(0.95)
    assert (len(world.asked(commands.RequestSlot)), world.snapshot().figures.restarts) == (10, 0)


@pytest.mark.parametrize(("stayed", "parks"), [(MIN_STAY_SECONDS - 0.5, False), (MIN_STAY_SECONDS, True)])
def test_a_busy_model_makes_room_for_another_once_it_has_had_its_stay(stayed, parks):
    world = World(**ELASTIC)
    world.pass_time(MIN_STAY_SECONDS)
    world.tell(events.SlotWanted())
    until(world, ReplicaState.READY)
    world.start("plain")
    world.pass_time(stayed)
    world.tell(events.SlotWanted())
    assert bool(world.asked(commands.StepDown)) == parks


def test_a_wish_for_the_slot_is_forgotten_when_the_model_loads_anew():
    world = World.serving(**ELASTIC)
    world.pass_time(MIN_STAY_SECONDS)
    world.slots.may_step_down = False
    for _ in range(2):
        world.tell(events.SlotWanted())
        world.run_for(0.1)
    delay_after_a_crash(world)
    world.run_for(2 * MIN_STAY_SECONDS)
    assert len(world.asked(commands.StepDown)) == 1


@pytest.mark.parametrize(("idle_timeout", "times"), [(1000, 1), (0.5, 3)])
def test_a_model_that_may_not_park_asks_again_after_a_while_only_if_it_is_idle(idle_timeout, times):
    world = World.serving(**ELASTIC | {"idle_timeout": idle_timeout})
    world.slots.may_step_down = False
    world.pass_time(MIN_STAY_SECONDS)
    world.tell(events.SlotWanted())
    world.run_for(2.5 * MIN_STAY_SECONDS)
    assert (len(world.asked(commands.StepDown)), world.state.model) == (times, ReplicaState.READY)


def test_a_model_does_not_park_while_it_works_and_once_parked_it_asks_to_wake_at_once():
    world = World.serving(**ELASTIC | {"idle_timeout": 0.5})
    world.seconds_a_batch = 1
    world.send("plain")
    assert until(world, ReplicaState.PARKED) == pytest.approx(1.5, abs=0.15)
    assert world.asked(commands.RequestSlot)


def test_a_model_with_a_fixed_number_of_replicas_never_parks():
    world = World.serving(idle_timeout=0.5)
    world.run_for(2)
    assert not world.asked(commands.StepDown)


def test_a_load_times_out_even_if_its_process_is_never_started():
    world = World()
    world.pass_time(100)
    assert "within 100 s" in str(world.state.error)


def test_a_second_reason_to_stop_does_not_make_a_restart_of_it(world):
    world.tell_of(world.replica, protocol.Outgrown())
    world.tell(events.StepDownAnswered(allowed=True))
    until(world, ReplicaState.PARKED)
    world.run_for(STALL_SECONDS + 1)
    assert (world.snapshot().figures.restarts, world.snapshot().fault) == (0, None)


def test_a_shutdown_waits_for_a_result_that_is_slow_to_store(world):
    world.start("plain")
    world.step_process()
    world.tell(events.Shutdown())
    world.pass_time(STALL_SECONDS - 1)
    assert not world.process.dead
    world.pass_time(2)
    world.tell(events.Tick())
    assert world.process.dead and len(world.asked(commands.Log)) == 1


@pytest.mark.parametrize("ending", ["warm", "cold", "overrun"])
def test_a_solo_workers_own_exit_is_not_counted_as_a_restart(ending):
    world = World.serving(solo=True, enforce=True)
    world.run_for(0.1)
    first = world.state
    world.start("outgrows" if ending == "overrun" else "plain")
    if ending != "overrun":
        world.tell(events.Shutdown(at_once=ending == "cold"))
    assert (error_at_exit(world) is None) == (ending != "overrun")
    assert first.snapshot(world.now).figures.restarts == 0


@pytest.mark.parametrize(("kind", "logged"), [("crashes", 1), ("hangs", 0)])
def test_a_crash_is_logged_as_one_and_a_time_limit_is_not(world, kind, logged):
    world.send(kind)
    world.run_until(lambda: world.snapshot().figures.restarts)
    assert len(world.asked(commands.Log)) == logged


@pytest.mark.parametrize("after_a_reload", [False, True])
def test_a_process_that_never_fitted_its_slot_is_killed_at_once(after_a_reload):
    world = World.serving(enforce=True)
    if after_a_reload:
        world.give_order(revert=True)
    world.tell_of(world.replica, events.Measured(world.process.pid, "too much"))
    assert world.process.dead


@pytest.mark.parametrize("enforce", [False, True])
def test_a_figure_ends_no_worker_if_nothing_is_enforced_or_the_process_is_already_killed(enforce):
    world = World.serving(enforce=enforce)
    if enforce:
        world.tell_of(world.replica, events.SlotLost())
    world.tell_of(world.replica, events.Measured(world.process.pid, "too much"))
    assert (world.state.error, world.process.dead) == (None, enforce)


def test_a_worker_that_loses_its_slot_before_it_has_a_process_says_so():
    world = World(begins=False)
    world.tell_of(world.replica, events.SlotLost())
    assert ["given away" in log.text for log in world.asked(commands.Log)] == [True]


@pytest.mark.parametrize("room_for_two", [False, True])
def test_a_new_version_does_not_inherit_the_back_off_of_the_old(world, room_for_two):
    assert [delay_after_a_crash(world) for _ in range(3)] == [0, 0.2, 0.4]
    world.slots.room_for_two = room_for_two
    world.tell(events.Restart())
    world.run_for(0.1)
    assert [delay_after_a_crash(world) for _ in range(2)] == [0, 0.2]


def test_a_new_version_does_not_inherit_the_killed_loads_of_the_old():
    world = World()
    world.slots.room_for_two = False
    for version in ("1", "2"):
        world.corrupt[version] = "hangs"
        for _ in range(CRASH_LIMIT - 1):
            world.run_for(1)
            world.kill_process()
        world.run_for(1)
        assert (world.snapshot().version, world.snapshot().fault) == (version, None)
        world.ship(corrupt="hangs")
        world.tell(events.Restart())


def test_the_old_processs_exit_is_not_taken_for_that_of_the_new_one(world):
    world.give_order(switch=True)
    world.run_until(lambda: world.asked(commands.Switch))
    old, world.spare.dead = world.spare, True
    world.corrupt["1"] = "hangs"
    world.kill_process()
    until(world, ReplicaState.LOADING)
    world.tell_of(old.replica, events.ProcessExited("exited with status 0"))
    assert (world.state.model, world.snapshot().fault) == (ReplicaState.LOADING, None)


def test_a_slot_that_is_lost_before_the_worker_begins_is_still_given_up():
    world = World(begins=False)
    world.tell_of(world.replica, events.SlotLost())
    world.tell(events.Begin(has_slot=False))
    assert world.state.model is ReplicaState.VACATING


def test_a_slot_that_is_granted_after_a_shutdown_wakes_nothing():
    world = World(begins=False)
    for event in (
        events.Begin(False),
        events.LeaseLapsed(False),
        events.Shutdown(),
        events.SlotAnswered(True),
    ):
        world.tell(event)
    assert world.state.model is ReplicaState.STOPPED


@pytest.mark.parametrize(("idle_timeout", "words"), [(1000, "needs the room"), (0.5, "it is idle")])
def test_the_log_says_why_a_model_parks(idle_timeout, words):
    world = World.serving(**ELASTIC | {"idle_timeout": idle_timeout})
    world.run_for(MIN_STAY_SECONDS)
    world.tell(events.SlotWanted())
    until(world, ReplicaState.PARKED)
    assert [words in log.text for log in world.asked(commands.Log)] == [True]


def test_a_process_that_is_stuck_at_a_shutdown_is_given_up_on_once_and_its_exit_is_no_restart(world):
    first = world.state
    world.backend.up = False
    world.start("plain")
    world.step_process()  # It has run, and is storing.
    world.tell(events.Shutdown())
    world.pass_time(STALL_SECONDS)
    world.tell(events.Tick())
    world.pass_time(EXIT_SECONDS)
    world.step_process()
    assert (first.model, len(world.asked(commands.Log))) == (ReplicaState.STOPPED, 1)
    assert first.snapshot(world.now).figures.restarts == 0
