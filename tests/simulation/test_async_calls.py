"""Async calls start as places come free, and each ends by itself."""

import signal

import pytest

from gpuworkers.scheduling.batching import HOLD_SECONDS
from gpuworkers.worker import commands
from gpuworkers.worker.transitions import MOST_STORING_BATCHES, DeliveryState
from tests.simulation.messages import ASYNC_TASKS, TIME_LIMIT
from tests.simulation.world import World


def running(world):
    return len(world.record.calls_in(DeliveryState.RUNNING))


def started(*kinds, seconds=1000, **settings):
    world = World.serving(4, **settings)
    world.seconds_a_batch = seconds
    ids = [world.send(kind, task="async") for kind in kinds]
    world.run_until(lambda: running(world) == min(4, len(kinds)))
    return world, ids


def test_a_backlog_stays_in_redis_and_a_place_is_filled_the_moment_that_it_is_free(monkeypatch):
    monkeypatch.setattr("tests.simulation.world.batch_sizes", lambda batch: {"async": batch})
    world, ids = started(*["plain"] * 12, seconds=1)
    while world.broker.queue:
        assert running(world) == 4 and not world.snapshot().waiting
        world.run_until(lambda: running(world) < 4)
        freed_at = world.now
        world.run_until(lambda: running(world) == 4)
        assert world.now == freed_at
    world.run_until(world.has_ended)
    assert world.runs == dict.fromkeys(ids, 1) and not world.snapshot().figures.returns


def test_calls_of_other_tasks_pass_one_that_waits_for_a_place():
    world, _ = started(*["plain"] * 5)
    other = world.send("plain", task="other async")
    world.run_until(lambda: world.runs[other], seconds=0.2)


def test_a_call_with_no_place_is_left_in_redis_for_long_enough_that_another_worker_can_take_it():
    world, _ = started(*["plain"] * 5)
    world.run_until(lambda: world.snapshot().figures.returns)
    world.run_for(0.8 * HOLD_SECONDS)
    assert len(world.broker.queue) == 1


def test_a_batch_may_wait_to_fill_for_longer_than_a_call_is_held_while_async_calls_run():
    world, _ = started("plain")
    patient = world.send("patient")
    world.run_until(lambda: world.runs[patient], seconds=1)
    assert not world.snapshot().figures.returns


def test_a_call_that_is_cancelled_at_its_time_limit_costs_the_others_nothing():
    world, (hangs, plain) = started("hangs", "plain", seconds=5)
    world.run_until(world.has_ended)
    assert world.backend.results == {hangs: "timed_out", plain: "SUCCESS"}
    assert world.snapshot().figures.restarts == 0


def test_of_the_calls_that_a_blocked_loop_keeps_past_their_limits_only_the_one_that_blocks_fails():
    world, (timed,) = started("timed", seconds=TIME_LIMIT / 4)
    world.pass_time(0.1)
    deaf = world.send("deaf", task="async")
    world.run_until(world.has_ended)
    assert world.backend.results == {timed: "SUCCESS", deaf: "timed_out"}


def test_a_long_batch_is_not_killed_for_the_async_calls_that_it_keeps_from_stopping():
    world, (hangs, revoked) = started("hangs", "plain", seconds=10 * TIME_LIMIT)
    plain = world.send("single")
    world.run_until(lambda: world.record.batches_in(DeliveryState.RUNNING))
    world.revoke(revoked, signal.SIGTERM)
    world.run_until(world.has_ended)
    assert (world.backend.results[hangs], world.runs[plain]) == ("timed_out", 1)
    assert world.snapshot().figures.restarts == 0


@pytest.mark.parametrize(("kind", "restarts"), [("plain", 0), ("deaf", 1)])
def test_a_terminated_call_ends_its_process_only_if_it_does_not_stop(kind, restarts):
    world, (other, revoked) = started("plain", kind, seconds=5, cancel_grace=0.5)
    world.revoke(revoked, signal.SIGKILL)
    world.run_until(world.has_ended)
    assert (world.backend.results[other], world.runs[other]) == ("SUCCESS", 1 + restarts)
    assert world.snapshot().figures.restarts == restarts and not world.asked(commands.SignalProcess)


def test_the_rate_counts_the_calls_that_run_side_by_side():
    world, _ = started(*["plain"] * 60, seconds=0.1)
    began = world.now
    world.run_until(lambda: len(world.backend.results) >= 40)
    assert world.snapshot().figures.rate == pytest.approx(40 / (world.now - began), rel=0.4)


@pytest.mark.parametrize(("task", "is_lowered"), [("async", False), ("batched", True)])
def test_a_long_call_lowers_the_rate_before_it_ends_only_if_it_holds_up_the_others(task, is_lowered):
    world = World.serving()
    world.send("plain", task=task)
    world.run_until(world.has_ended)
    before, world.seconds_a_batch = world.snapshot().figures.rate, 1000
    world.send("plain", task=task)
    world.run_for(1)
    assert (world.snapshot().figures.rate < before) == is_lowered


@pytest.mark.parametrize(("task", "wanted"), [("async", 1), ("other async", None)])
def test_a_call_that_waits_counts_against_the_next_fetch_only_if_it_has_a_place(monkeypatch, task, wanted):
    monkeypatch.setattr("tests.simulation.world.batch_sizes", lambda batch: dict.fromkeys(ASYNC_TASKS, batch))
    world, _ = started(*["plain"] * 4)
    for _ in range(3):
        world.send("plain", task="other async")
    world.run_for(0.01)
    world.send("plain", task=task, history={"limit": 1})  # A suspect waits for the others to end.
    world.fetch()
    assert (world.record.exchange and world.record.exchange.wanted) == wanted


def test_a_batchs_worth_of_async_results_counts_as_one_batch_that_is_storing():
    world = World.serving()
    while world.record.exchange:
        world.send("plain", task="async")
        world.fetch()
        world.step_process()
        world.step_process()
    assert len(world.record.calls_in(DeliveryState.STORING)) == MOST_STORING_BATCHES * world.batch


def test_a_call_with_no_place_is_held_for_its_own_time_behind_an_older_one_that_waits_for_company():
    world, _ = started(*["plain"] * 4)
    world.send("patient")
    world.run_for(HOLD_SECONDS + 0.01)
    world.send("plain", task="async")
    world.fetch()
    assert len(world.snapshot().waiting) == 2


@pytest.mark.parametrize(("task", "is_kept"), [("async", True), ("batched", False)])
def test_a_call_waits_on_for_company_beside_an_async_result_but_not_beside_a_batchs(task, is_kept):
    world = World.serving()
    world.send("plain", task=task)
    world.start()
    world.step_process()  # It has run, and is storing.
    world.fetch("patient")
    world.pass_time(HOLD_SECONDS + 0.01)
    assert bool(world.snapshot().waiting) == is_kept


@pytest.mark.parametrize("ends_just_then", [False, True])
def test_async_calls_are_not_suspected_when_a_batch_passes_its_time_limit(ends_just_then):
    world, _ = started("plain")
    world.start("timed")
    if ends_just_then:
        world.seconds_a_batch = 0
        world.process.turn()  # The worker has yet to hear.
    world.pass_time(TIME_LIMIT)
    world.run_until(lambda: world.snapshot().figures.returns)
    assert world.snapshot().figures.returns == {"bystander": 1 + ends_just_then}
