"""How many replicas a model should have, and how many workers a host should run."""

from collections import Counter
from dataclasses import replace

from hypothesis import given
from hypothesis import strategies as st

from gpuworkers.scheduling.scaling import Demand, idle_limit, most_lacking, wanted_replicas, wanted_workers
from gpuworkers.settings.schema import Replicas

WIDE = Replicas(0, 100, start=0)

bounds = st.builds(lambda least, more: Replicas(least, max(1, least + more), least), *[st.integers(0, 8)] * 2)
demands = st.builds(
    Demand,
    backlog=st.integers(0, 10**6),
    pressed_for=st.floats(0, 600),
    active=st.integers(0, 20),
    rate=st.none() | st.floats(0.001, 10**5),
    load_seconds=st.floats(0, 600),
)


def demand(backlog, **fields):
    return Demand(
        **{"backlog": backlog, "pressed_for": 0, "active": 1, "rate": 10, "load_seconds": 5, **fields}
    )


@given(demands, bounds)
def test_the_wanted_replicas_stay_within_the_bounds_and_work_always_gets_one(asked, limits):
    assert max(limits.min, min(1, asked.backlog)) <= wanted_replicas(asked, limits) <= limits.max


@given(demands, bounds, st.integers(1, 1000))
def test_a_longer_backlog_never_wants_fewer_replicas(asked, limits, more):
    assert wanted_replicas(replace(asked, backlog=asked.backlog + more), limits) >= wanted_replicas(
        asked, limits
    )


@given(demands)
def test_no_replica_is_added_that_would_have_no_task(asked):
    assert wanted_replicas(asked, WIDE) <= asked.active + asked.backlog


def test_a_backlog_that_ends_before_a_load_would_adds_no_replica():
    assert [wanted_replicas(demand(backlog), WIDE) for backlog in (50, 51, 500)] == [1, 2, 10]


def test_a_short_backlog_that_lasts_as_long_as_a_load_adds_one_replica():
    assert [wanted_replicas(demand(2, active=3, pressed_for=each), WIDE) for each in (4.9, 5)] == [1, 4]


def test_an_unmeasured_model_starts_with_one_replica():
    assert wanted_replicas(demand(10_000, active=0, rate=None), WIDE) == 1


def test_a_slow_load_lengthens_the_idle_limit_unless_one_is_set():
    assert [idle_limit(None, 1), idle_limit(None, 60), idle_limit(3, 60)] == [20, 300, 3]


@given(bounds, st.data())
def test_a_host_keeps_a_worker_ready_to_wake_and_enough_to_reach_the_minimum(limits, data):
    here = data.draw(st.integers(0, limits.max))
    elsewhere = data.draw(st.integers(0, limits.max - here))

    workers = wanted_workers(limits, here, elsewhere)

    assert min(here + 1, limits.max) <= workers <= limits.max
    assert workers + elsewhere >= limits.min
    assert workers == here + 1 or workers == limits.max or workers + elsewhere == limits.min


def test_workers_that_choose_for_themselves_fill_each_models_share():
    shares = {"off": Replicas(0, 0, 0), "one": Replicas(1, 1, 1), "three": Replicas(3, 3, 3)}
    workers = Counter()

    for _ in range(4):
        workers[most_lacking(shares, workers)] += 1

    assert workers == {"one": 1, "three": 3}
