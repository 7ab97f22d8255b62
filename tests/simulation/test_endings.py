"""How calls end when something goes wrong: blame, signals, refused results and the worker's own exit."""

import signal

import pytest

from gpuworkers.model import protocol
from gpuworkers.scheduling import blame
from gpuworkers.worker import commands, events
from gpuworkers.worker.delivery import Reason, ReturnCause
from gpuworkers.worker.lifecycle import STALL_SECONDS
from gpuworkers.worker.replica import EXIT_SECONDS
from gpuworkers.worker.settling import CHORD_POLL_SECONDS
from gpuworkers.worker.transitions import DeliveryState
from tests.simulation.messages import TIME_LIMIT, message_of
from tests.simulation.world import World


@pytest.fixture
def world():
    return World.serving()


def returns(world):
    """By the kind of message, the first return of each since the world began."""
    every = [each for exchange in world.asked(commands.Exchange) for each in exchange.returns]
    return {message_of(each.delivery).kind: each for each in reversed(every)}


def endings(world):
    return [ending for report in world.asked(commands.Report) for ending in report.endings]


@pytest.mark.parametrize(
    ("staged", "causes", "history"),
    [
        ("single", ("suspect", "bystander"), {"limit": 1, "crashes": 1}),
        ("prepared", ("suspect", "suspect"), {"limit": 1}),
    ],
)
def test_a_batch_behind_a_crash_is_suspected_only_if_it_had_code_to_run(world, staged, causes, history):
    world.start("hangs")
    world.fetch(staged)
    world.kill_process()
    world.run_until(lambda: len(returns(world)) == 2)
    running, behind = returns(world)["hangs"], returns(world)[staged]
    assert ((running.cause, behind.cause), running.history) == (causes, history)


@pytest.mark.parametrize(
    ("kinds", "note", "limit"),
    [
        (["crashes"], "was killed by SIGSEGV while this ran alone", 1),
        (["hangs", "timed", "timed"], "passed its time limit with 3 items in it", 2),
        (["breaks", "plain", "plain", "plain"], "broke its CUDA context with 4 items in it", 2),
    ],
)
def test_a_suspect_goes_back_with_half_the_batch_and_a_note_of_what_happened(world, kinds, note, limit):
    world.send_all(*kinds)
    world.run_until(lambda: returns(world))
    suspect = returns(world)[kinds[0]]
    assert (suspect.note, suspect.history["limit"]) == (f"the model process {note}", limit)


def test_a_batch_that_ends_just_as_its_time_limit_strikes_is_not_blamed(world):
    world.start("timed")
    world.process.turn()  # It has run, and the worker has yet to hear.
    world.pass_time(TIME_LIMIT)
    world.run_until(world.has_ended)
    assert (returns(world)["timed"].cause, world.backend.results) == (ReturnCause.BYSTANDER, {0: "SUCCESS"})


def test_a_time_limit_starts_anew_for_each_call_of_the_function_and_not_between_them(world):
    world.start("hangs")
    world.pass_time(TIME_LIMIT - 0.1)
    world.tell(protocol.Started(world.process.running.batch, timed=False))
    world.pass_time(10)
    world.tell(protocol.Started(world.process.running.batch))
    world.pass_time(TIME_LIMIT - 0.1)
    assert not world.process.dead
    world.pass_time(0.2)
    assert world.process.dead


def test_solo_has_no_time_limits():
    world = World.serving(solo=True)
    call = world.send("hangs")
    world.run_until(world.has_ended)
    assert (world.backend.results[call], world.runs[call]) == ("SUCCESS", 1)


@pytest.mark.parametrize(
    ("mates", "number", "command"),
    [
        (0, signal.SIGTERM, commands.Interrupt(["0"], signal.SIGTERM)),
        (0, signal.SIGKILL, commands.SignalProcess(signal.SIGKILL)),
        (1, signal.SIGKILL, commands.Interrupt(["0"], signal.SIGKILL)),
    ],
)
def test_a_fatal_signal_is_sent_as_it_is_only_to_a_call_that_runs_alone(world, mates, number, command):
    world.start("hangs", *["timed"] * mates)
    world.revoke(0, number)
    assert world.asked(commands.Interrupt | commands.SignalProcess) == [command]
    assert [(each.reason, each.detail) for each in endings(world)] == [(Reason.TERMINATED, number)]


def test_of_two_terminated_calls_the_one_that_does_not_stop_still_loses_its_process():
    world = World.serving(cancel_grace=0.5)
    world.start("hangs", "deaf", "timed")
    world.revoke(0, signal.SIGTERM)
    world.pass_time(0.3)
    world.revoke(1, signal.SIGINT)
    assert world.asked(commands.Interrupt)[-1] == commands.Interrupt(["0", "1"], signal.SIGINT)
    world.tell(protocol.Interrupted(["0"]))
    world.pass_time(0.21)
    assert world.process.dead


def test_a_process_that_dies_of_a_revoke_is_not_held_against_the_other_calls(world):
    world.start("deaf", "timed")
    world.revoke(0, signal.SIGTERM)
    world.kill_process()
    world.run_until(world.has_ended)
    assert returns(world)["timed"].cause is ReturnCause.BYSTANDER


def test_without_terminate_a_call_that_has_started_is_left_to_finish(world):
    world.start("plain")
    world.revoke(0)
    world.run_until(world.has_ended)
    assert (world.backend.results, world.asked(commands.SignalProcess)) == ({0: "SUCCESS"}, [])


def test_without_terminate_a_generator_is_revoked_and_not_interrupted(world):
    world.start("stream")
    world.revoke(0)
    assert ([each.reason for each in endings(world)], world.process.interrupts) == ([Reason.REVOKED], set())


def test_a_call_that_starts_as_it_is_terminated_is_interrupted_once_the_worker_hears_of_its_start(world):
    world.fetch("hangs")
    world.process.turn()
    world.revoke(0, signal.SIGTERM)
    assert not world.process.interrupts
    world.run_until(world.has_ended)
    assert (world.asked(commands.Interrupt), world.process.dead) == ([commands.Interrupt(["0"], 15)], False)


def test_revoking_a_staged_call_sends_its_batch_mates_back_as_bystanders(world):
    world.fetch("plain", "urgent")
    world.revoke(1)
    world.run_until(world.has_ended)
    assert (world.runs, returns(world)["plain"].cause) == ({0: 1}, ReturnCause.BYSTANDER)


def test_revoking_a_call_that_waits_leaves_the_model_process_alone(world):
    world.fetch("single", "single")
    world.revoke(1, signal.SIGTERM)
    assert not world.asked(commands.Drop | commands.Recall)


def test_refused_results_pause_the_worker_for_longer_each_time_until_one_is_stored(world):
    def pause_after(*kinds):
        world.send_all(*kinds)
        world.run_until(lambda: world.snapshot().fault)
        assert "refuses its results (too large)" in world.snapshot().fault
        start = world.now
        world.run_until(lambda: world.broker.delayed)
        world.broker.delayed.clear()
        world.run_until(lambda: not world.snapshot().fault)
        return round(world.now - start, 6)

    assert [pause_after("unstorable"), pause_after("unstorable")] == [1, 2]
    refused = returns(world)["unstorable"]
    assert (refused.history, refused.delay) == ({"unstored": 1, "limit": 1}, 1)
    world.send("plain")
    world.run_until(lambda: world.backend.results)
    assert pause_after("unstorable") == 1


def test_a_task_that_keeps_putting_itself_back_is_delayed_from_its_eleventh_time(world):
    world.send("requeues")
    world.run_until(lambda: world.broker.delayed)
    assert (world.runs[0], world.broker.delayed[0][0] - world.now) == (
        11,
        pytest.approx(blame.requeue_delay(11)),
    )


def test_a_claimed_chord_is_looked_at_again_after_a_pause_and_a_settled_one_at_once(world):
    world.send_all("chord", "chord")
    world.run_for(10 * CHORD_POLL_SECONDS)
    assert 10 <= len(world.asked(commands.CheckChords)) <= 12
    assert world.broker.acknowledged == {0}


def test_what_the_model_process_reports_of_failures_and_deadlines_is_counted(world):
    for _ in range(2):
        world.send("failing")
        world.run_until(world.has_ended)
    figures = world.snapshot().figures
    assert (figures.failures, figures.missed_deadlines) == (2, 2)


def test_a_rejected_call_gets_its_timings_from_the_worker(world):
    world.seconds_a_batch = 0.2
    world.send_all("rejects", "plain")
    world.run_until(world.has_ended)
    assert [(each.batch_size, each.ran) for each in endings(world)] == [(2, pytest.approx(0.2)), (0, 0)]


@pytest.mark.parametrize(("solo", "size"), [(False, 2), (True, 1)])
def test_running_out_of_memory_lowers_that_tasks_batch(solo, size):
    world = World.serving(solo=solo)
    world.send("greedy")
    world.run_until(world.has_ended)
    world.send_all(*["plain"] * 4)
    world.run_until(world.has_ended)
    assert max(len(submit.deliveries) for submit in world.asked(commands.Submit)) == size
    assert world.snapshot().batch_size == (1 if solo else world.batch)


def test_a_report_that_hangs_is_a_fault_a_minute_after_it_was_asked_for(world):
    world.pass_time(10)
    world.start("plain")
    world.pass_time(10)
    world.run_until(lambda: world.snapshot().deliveries[DeliveryState.REPORTING])
    world.backend.up = False
    world.run_for(STALL_SECONDS - 1)
    assert world.snapshot().fault is None
    world.run_for(2)
    assert "to be stored" in world.snapshot().fault


def test_no_more_is_run_behind_a_result_that_has_hung_for_a_minute(world):
    world.pass_time(10)
    world.start("plain")
    world.pass_time(10)
    world.run_until(lambda: world.snapshot().deliveries[DeliveryState.STORING])
    world.process.storing.clear()
    world.process.outbox.clear()
    world.run_for(STALL_SECONDS - 1)
    before = world.send("plain")
    world.run_for(2)
    after = world.send("plain")
    world.run_for(1)
    assert (world.runs[before], world.runs[after]) == (1, 0)


def test_a_worker_hands_everything_back_before_it_exits_and_then_says_no_more(world):
    first = world.state
    world.fetch("single", "single")
    world.tell(events.Shutdown())
    world.run_until(lambda: world.state is not first)
    assert first.snapshot(world.now).figures.returns == {"draining": 2}
    assert not any(first.snapshot(world.now).deliveries.values())
    assert first.handle(events.Tick(), world.now) == []


@pytest.mark.parametrize(("answer", "seconds"), [(None, EXIT_SECONDS), (events.ExchangeFailed("away"), 0)])
def test_a_worker_exits_without_a_redis_that_is_silent_or_away(world, answer, seconds):
    first = world.state
    world.pass_time(1)
    world.fetch("expired")
    world.broker.disconnect()
    world.tell(events.Shutdown())
    if answer:
        world.tell(answer)
    world.run_until(lambda: world.state is not first)
    assert world.now == pytest.approx(1 + seconds)


def test_a_cold_shutdown_blames_no_call_even_for_a_crash_on_its_way(world):
    world.start("breaks", "plain")
    world.tell_of(world.replica, protocol.Broken("an assert"))
    world.tell(events.Shutdown(at_once=True))
    world.tell(events.Shutdown())
    world.run_until(lambda: returns(world))
    assert returns(world)["breaks"].cause is ReturnCause.BYSTANDER


@pytest.mark.parametrize(("kind", "is_kept"), [("crashes", False), ("unreadable", True)])
def test_a_live_call_becomes_a_dead_letter_only_if_it_could_not_be_read(world, kind, is_kept):
    world.send(kind, is_live=True)
    world.run_until(world.has_ended)
    assert bool(world.broker.dead) == is_kept


def test_a_call_that_succeeds_on_its_last_requeue_is_no_dead_letter(world):
    world.send("plain", history={"requeues": blame.REQUEUE_LIMIT})
    world.run_until(world.has_ended)
    assert world.broker.acknowledged == {0}


@pytest.mark.parametrize(
    ("kind", "requeues", "report", "dead_letter"),
    [
        ("expired", 0, {"unstored": ["0"]}, Reason.UNSTORED),
        ("unreadable", 0, {"unstored": ["0"]}, Reason.REFUSED),
        ("unreadable", 0, {"requeued": ["0"]}, Reason.REFUSED),
        ("expired", blame.REQUEUE_LIMIT, {"requeued": ["0"]}, None),
    ],
)
def test_what_comes_of_reporting_an_ending_never_loses_a_call_or_loops(
    world, kind, requeues, report, dead_letter
):
    world.send(kind, history={"requeues": requeues})
    world.fetch()
    world.backend.turn()
    world.tell(events.Reported(["0"], **report))
    world.fetch()
    exchange = world.record.exchange
    assert [each.reason for each in exchange.dead_letters] == ([dead_letter] if dead_letter else [])
    assert not exchange.returns


def test_a_crash_is_laid_to_all_that_was_storing_or_running_or_staged_in_an_idle_process(world):
    world.start("single")
    world.step_process()  # It has run, and is storing.
    world.start("hangs")
    world.fetch("stream", "stream", "stream", "stream")
    world.kill_process()
    world.run_until(lambda: len(returns(world)) == 3)
    causes = {kind: each.cause for kind, each in returns(world).items()}
    assert causes == {"single": "suspect", "hangs": "suspect", "stream": "bystander"}

    world = World.serving()
    world.fetch("plain")
    world.kill_process()
    world.run_until(world.has_ended)
    assert returns(world)["plain"].cause is ReturnCause.SUSPECT


def test_reports_of_one_batch_are_not_taken_for_the_next(world):
    world.start("hangs")
    world.fetch("single")
    world.tell(protocol.Started(world.process.running.batch))
    world.tell(events.Recalled(world.process.running.batch))
    assert [
        len(world.snapshot().deliveries[state]) for state in (DeliveryState.RUNNING, DeliveryState.STAGED)
    ] == [1, 1]


def test_solo_lets_a_terminated_call_run_on_and_stores_nothing_for_it():
    world = World.serving(solo=True, cancel_grace=0.5)
    world.start("hangs")
    process = world.process
    world.revoke(0, signal.SIGKILL)
    world.run_for(3 * TIME_LIMIT)
    assert (world.backend.results, process.dead) == ({0: "terminated"}, False)


def test_a_stream_that_was_terminated_with_no_interrupt_does_not_excuse_a_later_crash(world):
    world.start("stream", "stream")
    world.revoke(0, signal.SIGTERM)
    world.kill_process()
    world.run_until(world.has_ended)
    assert returns(world)["stream"].cause is ReturnCause.SUSPECT


def test_a_process_that_is_killed_for_a_cancelled_call_says_so_and_blames_no_other():
    world = World.serving(cancel_grace=0.5)
    world.start("deaf", "timed")
    world.revoke(0, signal.SIGTERM)
    world.run_until(world.has_ended)
    assert returns(world)["timed"].cause is ReturnCause.BYSTANDER
    assert ["did not stop within 0.5 s" in log.text for log in world.asked(commands.Log)] == [True]


@pytest.mark.parametrize(
    ("first", "then", "words"),
    [("broken", "time", "broke its"), ("time", "broken", "time limit"), ("broken", "overrun", "broke its")],
)
def test_of_two_reasons_for_a_process_to_end_the_first_is_given(first, then, words):
    world = World.serving(enforce=True)
    world.run_for(0.1)
    world.start("hangs", "timed")
    strikes = {
        "broken": lambda: world.tell_of(world.replica, protocol.Broken("an assert")),
        "overrun": lambda: world.tell_of(world.replica, events.Measured(world.process.pid, "too much")),
        "time": lambda: world.pass_time(TIME_LIMIT),
    }
    strikes[first]()
    strikes[then]()
    world.run_until(lambda: returns(world))
    assert words in returns(world)["timed"].note


def test_a_lost_slot_is_no_fault_of_the_call_that_was_running(world):
    world.start("plain")
    for _ in range(2):
        world.tell_of(world.replica, events.SlotLost())
    world.run_until(lambda: returns(world))
    assert returns(world)["plain"].cause is ReturnCause.BYSTANDER
    assert ["given away" in log.text for log in world.asked(commands.Log)] == [True]


def test_a_batch_that_hangs_as_it_stores_is_a_fault_even_once_its_calls_are_handed_on(world):
    world.start("plain")
    world.step_process()
    world.process.storing.clear()
    world.lose_lease()
    world.broker.queue.clear()
    world.run_for(STALL_SECONDS + 1)
    assert (world.record.held, "to be stored" in world.snapshot().fault) == ({}, True)


def test_a_batch_is_recalled_once_and_for_the_first_reason(world):
    world.fetch("plain", "urgent")
    world.revoke(1)
    world.tell(events.Shutdown())
    world.run_until(lambda: returns(world))
    assert (len(world.asked(commands.Recall)), returns(world)["plain"].cause) == (1, ReturnCause.BYSTANDER)


def test_a_process_that_dies_of_what_it_outgrew_is_said_to_have(world):
    world.start("hangs")
    for how in ("ran out of host memory", "ran out of files"):
        world.tell_of(world.replica, protocol.Outgrown(how))
    world.kill_process()
    world.run_until(lambda: returns(world))
    assert "ran out of host memory" in returns(world)["hangs"].note


def test_a_process_that_says_it_is_stuck_is_killed_at_once_and_its_batch_is_not_blamed(world):
    world.start("hangs")
    world.tell_of(world.replica, protocol.Stuck())
    assert world.process.dead
    world.run_until(lambda: returns(world))
    assert returns(world)["hangs"].cause is ReturnCause.BYSTANDER
