"""A model's real rate, its callers' latency, its capacity, and the text and the log of its errors."""

import logging
import math
import tracemalloc

import pytest
from hypothesis import given
from hypothesis import strategies as st

from gpuworkers.calls.error_text import (
    LONGEST_LINE,
    MOST_TRACEBACK_LINES,
    ErrorText,
    one_line,
    summary_of,
    texts_of,
)
from gpuworkers.monitor.flower import charts
from gpuworkers.scheduling import traffic
from gpuworkers.scheduling.figures import Figures
from gpuworkers.scheduling.traffic import STEP_SECONDS, TrafficStep
from gpuworkers.worker.error_log import LOG_PERIOD_SECONDS, MOST_LOGGED_KINDS, MOST_UNSENT_KINDS, ErrorLog


def step(*latencies):
    figures = Figures()
    for latency in latencies:
        figures.add_batch(0.02, [(1, 0.0)])
        figures.add_answer(1, latency)
    return TrafficStep(
        STEP_SECONDS, {k: n for k, n in figures.totals().items() if n and traffic.is_traffic(k)}
    )


def in_letters(number):
    """So that each is an error of another kind."""
    return "".join(chr(ord("a") + int(digit)) for digit in str(number))


def test_the_rate_is_that_of_the_calls_and_falls_to_nothing_when_they_stop():
    busy, begun = [step(*[0.02] * 25)] * 12, TrafficStep(0.0, {})
    assert traffic.present([*busy, begun]).items_per_second == 5
    assert traffic.present([*busy, step(), begun]).items_per_second == 2.5
    quiet = traffic.present([*busy, step(), step(), begun])
    assert (quiet.items_per_second, quiet.latency_p50) == (0, pytest.approx(0.02, rel=0.1))
    assert traffic.present([*busy, *[step()] * 12, begun]).latency_p50 is None


def test_the_history_leaves_out_the_step_that_is_under_way():
    found = traffic.history([step(1, 1), step(), TrafficStep(0.1, {"items": 1})])
    assert [(each.items_per_second, each.latency_p99 is None) for each in found] == [(0.4, False), (0, True)]


@given(st.lists(st.floats(0.0002, 80_000), min_size=1, max_size=200))
def test_the_median_and_p99_are_within_a_tenth_of_the_true_ones(latencies):
    found = traffic.present([step(*latencies[::2]), step(*latencies[1::2])])
    for share, shown in ((0.5, found.latency_p50), (0.99, found.latency_p99)):
        assert shown == pytest.approx(sorted(latencies)[math.ceil(share * len(latencies)) - 1], rel=0.1)


@pytest.mark.parametrize("batch", [1, 32, 500])
def test_after_one_long_task_the_capacity_is_that_of_the_quick_ones(batch):
    figures = Figures()
    figures.add_batch(60, [(1, 0.0)])
    assert figures.reading(0).rate == pytest.approx(1 / 60)
    for _ in range(500 // batch):
        figures.add_batch(0.001 * batch, [(batch, 0.0)])
    assert figures.reading(0).rate == pytest.approx(1000)


def test_the_capacity_of_mixed_work_is_its_items_over_its_time():
    figures = Figures()
    for seconds in (0.001, 0.199) * 50:
        figures.add_batch(seconds, [(1, 0.0)])
    assert figures.reading(0).rate == pytest.approx(10)


def test_a_chart_is_scaled_to_a_round_number_and_has_gaps_where_nothing_was_answered():
    chart = charts.lines([{"p": 0.01}, {"p": 0.04}, {"p": None}, {"p": 0.025}], "p")
    assert (chart.width, chart.top) == (4, pytest.approx(0.05))
    assert chart.paths["p"] == "M0.45 80.0h0.1L1.45 20.0h0.1M3.45 50.0h0.1"
    assert charts.areas([{"p": 0}, {"p": 150}], "p").paths["p"] == "M0 100V100.0h1V25.0h1V100z"


@given(st.text(st.characters(), max_size=20), st.integers(1, 100))
def test_any_text_becomes_one_short_printable_line(text, times):
    line = one_line(text * times)
    assert line.isprintable() and len(line) <= LONGEST_LINE


def test_an_errors_escape_sequences_are_written_out_and_its_end_is_cut():
    assert summary_of(ValueError("\x1b[2J\nnaïve\ud800")) == r"ValueError: \x1b[2J\nnaïve\ud800"
    assert summary_of(KeyError("x" * 10**6)).endswith("xx…")


def test_an_error_that_cannot_be_shown_is_known_by_its_class():
    class Unspeakable(Exception):
        def __str__(self):
            raise SystemExit

    assert [each.summary for each in texts_of([Unspeakable()])] == ["Unspeakable"]


def test_a_traceback_keeps_its_frames_and_no_line_of_it_passes_for_a_record_of_the_log():
    with pytest.raises(ValueError) as raised:
        raise ValueError("\n[ERROR] forged\x1b[0m" * 10_000)
    (text,) = texts_of([raised.value] * 3)
    lines = text.traceback.split("\n")
    assert (text.calls, __file__ in text.traceback) == (3, True)
    assert len(lines) <= MOST_TRACEBACK_LINES
    assert all(line.startswith("  ") and line.isprintable() for line in lines)


def test_errors_that_differ_only_in_numbers_are_counted_together():
    log = ErrorLog()
    for summary in ("OSError: no file 3f2a-17.png", "OSError: no file 9.png", "OSError: the disk is full"):
        log.add("read", ErrorText(summary, 2), is_logged=True)
    log.add("write", ErrorText("OSError: the disk is full"), is_logged=True)
    assert [(each.task, each.text, each.calls) for each in log.take()] == [
        ("read", "OSError: no file 9.png", 4),
        ("read", "OSError: the disk is full", 2),
        ("write", "OSError: the disk is full", 1),
    ]
    assert log.take() == []


def test_the_first_error_of_a_kind_is_logged_at_once_and_the_rest_are_counted(caplog):
    now = 0
    log = ErrorLog(lambda: now)
    for _ in range(28):
        log.add("score", ErrorText("ValueError: bad", 1, "  the frames"), is_logged=False)
    log.add("score", ErrorText("KeyError: Celery has logged this"), is_logged=True)
    log.log_the_rest()
    assert caplog.messages == ["A call of score failed with ValueError: bad\n  the frames"]
    now = LOG_PERIOD_SECONDS
    log.log_the_rest()
    log.add("score", ErrorText("ValueError: bad"), is_logged=False)
    assert caplog.messages[1:] == [
        "More calls of score have failed: 27, the latest with ValueError: bad",
        "A call of score failed with ValueError: bad",
    ]
    assert {record.levelno for record in caplog.records} == {logging.ERROR}


def test_a_flood_of_different_errors_costs_bounded_memory_and_log_and_each_is_counted(caplog):
    log, flood = ErrorLog(), 3000
    tracemalloc.start()
    try:
        for number in range(flood):
            log.add("score", ErrorText(f"E: {in_letters(number)} {'x' * 200}"), is_logged=False)
        snapshot = tracemalloc.take_snapshot().filter_traces([tracemalloc.Filter(True, "*/error_log.py")])
    finally:
        tracemalloc.stop()
    assert sum(trace.size for trace in snapshot.traces) < 100_000
    log.log_the_rest(at_once=True)
    assert caplog.messages[MOST_LOGGED_KINDS:] == [f"Calls that failed with other errors: {flood - 10}."]
    counts = log.take()
    assert (len(counts), sum(each.calls for each in counts)) == (MOST_UNSENT_KINDS + 1, flood)
