"""What the state machine counts of its callers' waits, and passes on of their errors."""

import pytest

from gpuworkers.worker import commands
from tests.simulation.world import World


@pytest.fixture
def world():
    return World.serving()


def answers(world):
    figures = world.snapshot().figures
    return sum(figures.buckets["latency"]), figures.latency_seconds


def test_latency_runs_from_sending_to_the_answer(world):
    world.pass_time(1)
    world.seconds_a_batch = 0.5
    world.send("plain")
    world.run_until(lambda: answers(world)[0])
    assert answers(world) == (1, pytest.approx(world.now - world.messages[0].sent))


@pytest.mark.parametrize(
    ("kind", "count"), [("failing", 1), ("crashes", 1), ("unreadable", 0), ("rejects", 0)]
)
def test_an_error_is_an_answer_unless_nobody_is_known_to_have_waited_for_it(world, kind, count):
    world.send(kind)
    world.run_until(world.has_ended)
    assert answers(world)[0] == count


@pytest.mark.parametrize(("kind", "failed"), [("failing", [1]), ("plain", [])])
def test_a_live_call_is_reported_only_if_it_failed(world, kind, failed):
    world.send(kind, is_live=True)
    world.run_until(world.has_ended)
    endings = [ending for report in world.asked(commands.Report) for ending in report.endings]
    assert [ending.failed_items for ending in endings] == failed


def test_the_rate_is_a_batchs_items_over_its_time(world):
    world.seconds_a_batch = 0.5
    world.send_all("plain", "plain")
    world.run_until(world.has_ended)
    assert world.snapshot().figures.rate == pytest.approx(4)
