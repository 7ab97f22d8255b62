"""When the state machine fetches, how much, and how long a call waits for company or to be released."""

import math

import pytest

from gpuworkers.model import protocol
from gpuworkers.scheduling.batching import (
    AHEAD_SECONDS,
    HOLD_SECONDS,
    LAST_FETCH_SECONDS,
    MOST_QUICK_CALLS,
    POLL_SECONDS,
    TOP_UP_SECONDS,
)
from gpuworkers.scheduling.deadlines import last_start
from gpuworkers.worker import commands, events
from gpuworkers.worker.exchanges import RETRY_SECONDS
from gpuworkers.worker.table import ACK_DELAY_SECONDS
from gpuworkers.worker.transitions import DeliveryState, capacity
from tests.simulation.world import RATE, World


def held(world, state):
    return len(world.snapshot().deliveries[state])


def test_an_idle_worker_waits_in_redis_and_a_backlog_is_fetched_with_no_wait():
    world = World.serving()
    assert (world.record.exchange.wanted, world.record.exchange.wait) == (world.batch, 0)
    world.run_for(0.05)
    assert world.record.exchange.wait == POLL_SECONDS


def test_a_lone_call_is_staged_the_moment_that_it_comes():
    world = World.serving()
    world.send("plain")
    world.fetch()
    assert held(world, DeliveryState.STAGED) == 1


def test_a_short_batch_waits_briefly_for_calls_that_are_known_to_be_queued():
    world = World.serving()
    world.send_all("plain", "single", "single", "single")
    world.fetch()
    assert held(world, DeliveryState.STAGED) == 1  # The fetch was full, so no more can be held.

    world = World.serving()
    world.fetch("plain", more_queued=True)
    world.pass_time(TOP_UP_SECONDS - 0.001)
    assert (held(world, DeliveryState.STAGED), world.record.exchange.wanted) == (0, world.batch - 1)
    world.pass_time(0.002)
    assert held(world, DeliveryState.STAGED) == 1


def test_a_patient_call_waits_for_company_until_its_max_wait_and_no_longer():
    world = World.serving()
    first = world.send("patient")
    world.run_for(0.45)
    second = world.send("patient")
    world.run_until(lambda: world.record.exchange and held(world, DeliveryState.FETCHED) == 2)
    assert (world.record.exchange.wait, world.runs) == (pytest.approx(0.05), {})

    world.run_until(lambda: world.runs)
    assert (world.now, world.runs) == (pytest.approx(0.5), {first: 1, second: 1})


def test_a_full_batch_of_patient_calls_does_not_wait():
    world = World.serving()
    world.fetch(*["patient"] * world.batch)
    assert held(world, DeliveryState.STAGED) == world.batch


def test_a_short_batch_is_left_open_while_another_runs():
    world = World.serving()
    world.start("hangs")
    world.fetch("plain")
    world.pass_time(HOLD_SECONDS - 0.001)
    assert held(world, DeliveryState.FETCHED) == 1
    world.pass_time(0.002)
    assert held(world, DeliveryState.RELEASING) == 1


def test_a_batch_staged_behind_another_is_recalled_a_while_after_its_fetch():
    world = World.serving()
    world.fetch("hangs", "hangs", "hangs", "hangs", more_queued=True)
    world.step_process()
    world.fetch(*["plain"] * world.batch)
    world.pass_time(HOLD_SECONDS - 0.001)
    assert world.process.staged
    world.pass_time(0.002)
    assert not world.process.staged


def test_the_next_batch_is_fetched_once_and_shortly_before_a_slow_one_should_end():
    world = World.serving()
    world.seconds_a_batch = 1
    world.send("single")
    world.run_until(world.has_ended)
    world.start("single")
    assert world.record.exchange is None

    world.pass_time(1 - AHEAD_SECONDS + 0.001)
    assert (world.record.exchange.wanted, world.record.exchange.wait) == (1, 0)
    world.fetch()
    world.pass_time(1)
    world.tell(events.Tick())
    assert world.record.exchange is None


@pytest.mark.parametrize(
    ("calls", "seconds", "tops_up"), [(2, 0.05, True), (1, 0.05, False), (2, LAST_FETCH_SECONDS / 2, False)]
)
def test_the_next_batch_is_topped_up_once_near_the_end_of_one_with_several_callers(calls, seconds, tops_up):
    world = World.serving()
    world.seconds_a_batch = seconds
    world.send("plain")
    world.run_until(world.has_ended)
    world.start(*["plain"] * calls)
    world.fetch()
    world.pass_time(max(0, seconds - LAST_FETCH_SECONDS - 0.001))
    assert world.record.exchange is None

    world.pass_time(0.002)
    assert bool(world.record.exchange) == tops_up
    if tops_up:
        world.fetch("plain")
        assert world.record.exchange is None


def test_no_batch_is_topped_up_behind_a_task_that_has_never_run():
    world = World.serving()
    world.start("plain", "plain")
    world.fetch()
    assert world.state.wake_at == math.inf


@pytest.mark.parametrize(
    ("more_queued", "pause", "looks"), [(True, 0, True), (False, 0, False), (False, 0.11, True)]
)
def test_a_busy_worker_looks_ahead_only_if_calls_may_be_queued(more_queued, pause, looks):
    world = World.serving()
    world.pass_time(1)
    world.fetch("single", more_queued=more_queued)
    world.pass_time(pause)
    world.step_process()
    assert bool(world.record.exchange) == looks


@pytest.mark.parametrize(
    ("kind", "seconds", "more_queued", "prefetches"),
    [
        ("plain", 0, True, True),
        ("plain", 0, False, False),
        ("plain", 0.1, True, False),
        ("imap", 0, True, False),
    ],
)
def test_behind_a_quick_staged_batch_the_next_is_fetched_at_once(kind, seconds, more_queued, prefetches):
    world = World.serving()
    world.seconds_a_batch = seconds
    world.send(kind)
    world.run_until(world.has_ended)
    world.fetch(*[kind] * (world.batch if kind == "plain" else 1), more_queued=more_queued)
    exchange = world.record.exchange
    assert (exchange and (exchange.wanted, exchange.wait)) == ((world.batch, 0) if prefetches else None)


def test_nothing_is_prefetched_behind_a_task_that_has_never_run():
    world = World.serving()
    world.fetch(*["plain"] * world.batch, more_queued=True)
    assert world.record.exchange is None


@pytest.mark.parametrize(
    ("batch", "seconds", "wanted"), [(1, 0, 20), (1, 1e-6, MOST_QUICK_CALLS), (1, 0.1, 1), (4, 0, 4)]
)
def test_quick_unbatched_calls_are_fetched_several_at_a_time(batch, seconds, wanted):
    world = World.serving(batch)
    world.seconds_a_batch = seconds
    world.send("single")
    world.run_until(world.has_ended)
    assert (world.record.exchange.wanted, world.record.exchange.batch) == (wanted, 1)


def test_live_calls_count_by_their_items_against_the_next_fetch():
    world = World.serving()
    world.send("plain")
    world.run_until(world.has_ended)
    world.fetch("live", more_queued=True)
    assert world.record.exchange.wanted == world.batch - 2


@pytest.mark.parametrize(("kind", "delay"), [("expired", ACK_DELAY_SECONDS), ("countdown", 0)])
def test_an_acknowledgement_waits_for_a_fetch_to_travel_with_and_a_return_does_not(kind, delay):
    world = World.serving()
    world.pass_time(1)
    world.start("hangs")
    world.fetch(kind)
    world.run_until(lambda: held(world, DeliveryState.RELEASING))
    start = world.now
    world.run_until(lambda: world.record.exchange)
    assert world.now - start == pytest.approx(delay)


def test_a_countdown_waits_in_redis_and_is_fetched_only_twice():
    world = World.serving()
    world.pass_time(1)
    world.send("countdown")
    world.run_until(world.has_ended)
    assert (world.snapshot().figures.returns, 2.5 <= world.now < 3) == ({"not_due": 1}, True)


def test_a_lapsed_lease_is_told_to_redis_even_by_a_worker_with_nothing_to_fetch():
    world = World()
    world.lose_lease()
    assert world.record.exchange == commands.Exchange(
        acks=[],
        returns=[],
        dead_letters=[],
        batch=world.batch,
        takes_whole_batch=True,
        steals=True,
        lapse=events.LeaseLapsed(True),
    )


@pytest.mark.parametrize(("rate", "turns"), [(RATE, 1), (35, 3)])
def test_calls_under_a_rate_limit_start_in_small_bursts_at_that_rate(rate, turns):
    world = World.serving()
    world.tell(events.RateLimits({"limited": rate}))
    assert world.snapshot().throttled == ("throttled:limited",)
    world.send_all(*["limited"] * 12)
    world.run_until(lambda: world.runs)
    assert world.runs.total() == turns

    world.run_for(0.05)
    waiting = world.asked(commands.Exchange)[-1]
    assert (waiting.turns, waiting.wait) == ({}, pytest.approx(min(POLL_SECONDS, turns / rate)))
    world.run_until(world.has_ended)
    assert (12 - turns) / rate <= world.now <= 12 / turns * (turns / rate + POLL_SECONDS)


def test_raising_a_rate_limit_shortens_the_wait_for_the_next_turn():
    world = World.serving()
    world.tell(events.RateLimits({"limited": 0.01}))
    world.send_all("limited", "limited")
    world.run_for(1)
    world.tell(events.RateLimits({"limited": 2}))
    world.run_for(0.4)
    assert world.runs.total() == 1
    world.run_for(0.3)
    assert world.runs.total() == 2


def test_a_worker_still_fetches_what_was_set_aside_under_a_limit_that_is_lifted():
    world = World.serving()
    world.set_limit(False)
    world.fetch()
    assert world.batch <= world.record.exchange.turns["limited"] < math.inf


def with_history(*kinds, seconds=0.0, **settings):
    """A world in which a call of each kind has run, and has taken so long."""
    world = World.serving(**settings)
    world.seconds_a_batch = seconds
    world.send_all(*kinds)
    world.run_until(world.has_ended)
    world.pass_time(1)
    return world


@pytest.mark.parametrize("solo", [False, True])
def test_while_endings_cannot_be_reported_it_fetches_up_to_its_capacity_and_no_more(solo):
    world = World.serving(solo=solo)
    world.backend.up = False
    world.send_all(*["expired"] * 300)
    world.run_for(0.1)
    assert len(world.record.held) == capacity(1 if solo else world.batch)


@pytest.mark.parametrize(("waiting", "wanted"), [(2, 2), (3, None)])
def test_prefetching_goes_on_until_more_than_half_a_batch_waits(waiting, wanted):
    world = with_history("plain")
    world.fetch(*["plain"] * world.batch)
    world.fetch(*["plain"] * waiting, more_queued=True)
    assert (world.record.exchange and world.record.exchange.wanted) == wanted


@pytest.mark.parametrize(("running_for", "prefetches"), [(0, True), (HOLD_SECONDS, False)])
def test_nothing_is_prefetched_behind_a_batch_that_has_turned_out_slow(running_for, prefetches):
    world = with_history("single", "plain")
    world.start("single")
    world.pass_time(running_for)
    world.fetch("single", more_queued=True)
    assert bool(world.record.exchange) == prefetches


@pytest.mark.parametrize(("solo", "history"), [(True, {}), (False, {"limit": 2})])
def test_a_suspect_or_a_solo_call_waits_for_no_company_and_has_nothing_fetched_behind_it(solo, history):
    world = with_history("plain", solo=solo)
    world.send("plain", history=history)
    world.fetch(more_queued=True)
    assert (held(world, DeliveryState.STAGED), world.record.exchange) == (1, None)


def test_no_more_unbatched_calls_are_fetched_while_one_cannot_start():
    world = with_history("plain", batch=1)
    world.start("plain")
    world.step_process()  # It has run, and is storing.
    world.send("plain", history={"limit": 1})
    world.fetch(more_queued=True)
    assert (held(world, DeliveryState.FETCHED), world.record.exchange) == (1, None)


def test_a_batch_that_has_spent_its_budget_is_staged_at_once():
    world = World.serving()
    world.fetch("costly", "costly", more_queued=True)
    assert held(world, DeliveryState.STAGED) == 2


def test_time_spent_waiting_behind_one_batch_counts_when_a_call_is_staged_behind_the_next():
    world = with_history("plain")
    for _ in range(2):
        world.fetch(*["plain"] * world.batch)
    world.pass_time(HOLD_SECONDS - 0.05)
    world.step_process()
    assert world.process.staged
    world.pass_time(0.06)
    assert not world.process.staged


def test_after_an_outage_or_a_load_it_looks_for_a_backlog_before_it_waits():
    world = World.serving()
    world.fetch()
    world.broker.up = False
    world.fetch()
    world.pass_time(RETRY_SECONDS)
    assert (world.record.exchange.wanted, world.record.exchange.wait) == (world.batch, 0)

    world.broker.up = True
    world.kill_process()
    world.step_process()
    world.fetch()
    world.run_until(lambda: world.record.exchange)
    assert (world.record.exchange.wanted, world.record.exchange.wait) == (world.batch, 0)


@pytest.mark.parametrize(("limit_on", "has_turns"), [(True, False), (False, True)])
def test_a_staged_call_has_taken_its_tasks_turn_under_a_rate_limit(limit_on, has_turns):
    world = with_history("limited")
    world.set_limit(limit_on)
    world.fetch("limited", more_queued=True)
    world.pass_time(TOP_UP_SECONDS)
    world.fetch(more_queued=True)
    assert bool(world.record.exchange.turns) == has_turns


def test_once_every_tasks_batch_is_lowered_it_fetches_no_more_than_that():
    world = World.serving()
    for task in world.on_disk.batch_sizes:
        world.send("greedy", task=task)
    world.run_until(world.has_ended)
    assert world.snapshot().batch_size == 2


@pytest.mark.parametrize("report", [protocol.Broken("an assert"), protocol.Outage("away")])
def test_nothing_is_staged_in_a_process_that_is_broken_or_cannot_store(report):
    world = World.serving()
    world.tell_of(world.replica, report)
    world.fetch("plain")
    assert held(world, DeliveryState.FETCHED) == 1


def test_an_expired_call_ends_as_it_is_fetched_even_if_nothing_can_be_staged():
    world = World.serving()
    world.tell_of(world.replica, protocol.Outage("away"))
    world.fetch("expired")
    assert held(world, DeliveryState.REPORTING) == 1


def test_a_late_call_makes_room_for_another_in_the_next_batch():
    world = World.serving()
    world.start(*["hangs"] * world.batch)
    world.fetch("late", more_queued=True)
    assert world.record.exchange.wanted == world.batch


def test_a_call_with_a_deadline_is_handed_back_if_the_process_has_gone_since_it_was_asked_for():
    world = World.serving()
    world.tell(events.Shutdown())
    world.step_process()
    assert world.snapshot().pid is None
    world.fetch("hurried")
    assert [each.cause for each in world.record.exchange.returns] == ["draining"]


def test_a_worker_that_has_no_room_for_more_does_not_wait_for_any():
    world = World.serving()
    world.start(*["plain"] * world.batch)
    world.step_process()  # It has run, and is storing.
    for _ in range(world.batch):
        world.send("plain", history={"limit": 1})
    world.fetch(more_queued=False)
    world.tell(events.LeaseLapsed(reaped=False))
    assert (world.record.exchange.wanted, world.record.exchange.wait) == (0, 0)


@pytest.mark.parametrize(("kind", "age", "result"), [("perishable", 0, "expired"), ("hurried", 0.9, "late")])
def test_a_call_whose_time_runs_out_as_it_waits_for_a_batch_does_not_run(kind, age, result):
    world = World.serving()
    world.seconds_a_batch = 0.2
    world.start("single")
    call = world.send(kind, sent=world.now - age)
    world.fetch(more_queued=False)
    world.pass_time(0.2)
    world.run_until(world.has_ended)
    assert (world.backend.results[call], world.runs[call]) == (result, 0)


@pytest.mark.parametrize("margin", [-0.005, 0.005])
@pytest.mark.parametrize("has_run", [False, True])
@pytest.mark.parametrize(
    ("ahead", "seconds"), [(None, 0.1), ("staged", 0.2), ("running", 0.16), ("overdue", 0.1)]
)
def test_with_a_backlog_a_call_needs_time_for_itself_and_what_is_ahead_of_it(ahead, seconds, has_run, margin):
    world = with_history(*["plain", "cheap"] * has_run, seconds=0.1)
    world.send_all(*["plain", "cheap"] * has_run)
    world.run_until(world.has_ended)
    world.pass_time(1)
    if ahead:
        world.fetch("cheap", more_queued=True)
        world.pass_time(TOP_UP_SECONDS)
    if ahead in ("running", "overdue"):
        world.step_process()
        world.pass_time(0.04 if ahead == "running" else 0.15)
    world.send("hurried", sent=world.now - last_start(0, 1, seconds * has_run) - margin)
    world.fetch(more_queued=True)
    assert world.snapshot().figures.missed_deadlines == (margin > 0)


def test_an_idle_model_keeps_the_calls_behind_one_that_waits_for_company():
    world = World.serving()
    world.send("patient")
    world.send("single", history={"limit": 1})
    world.fetch()
    world.pass_time(HOLD_SECONDS + 0.01)
    assert held(world, DeliveryState.FETCHED) == 2
