"""What is stored with a result, who can still read it, and how many round trips that takes."""

import json
from unittest import mock

import pytest
import redis
from celery import Celery
from celery.app.task import Context
from celery.exceptions import BackendStoreError
from celery.utils.serialization import UnpickleableExceptionWrapper

from gpuworkers.bridge.results.timings import Timings
from gpuworkers.bridge.results.writer import ResultWriter
from gpuworkers.bridge.upstream.current import as_current_task
from gpuworkers.broker.wire import Wire
from tests.support.waiting import until

APP = """
@gpu.model(memory="1GiB", framework="other", version="v2")
def net(slot): ...

@gpu.task(model=net, batch=2, max_wait=60)
def pair(model, values):
    time.sleep(0.05)
    return [value or ValueError("empty") for value in values]

@gpu.task(model=net)
def hold(model, name):
    note("holding", name=name)
    wait_for(name)
"""


@pytest.fixture(scope="module")
def pool(shared_site):
    shared_site.redis()
    shared_site.app(APP)
    shared_site.worker("net", "-n", "net@lab")
    return shared_site


def test_a_success_and_a_failure_have_timings_and_stock_celery_reads_them(pool):
    good = pool.module.pair.delay(1)
    assert good.timings is None
    bad = pool.module.pair.delay(0)
    assert (good.get(60), str(bad.get(60, propagate=False))) == (1, "empty")
    for timings in (good.timings, bad.timings):
        assert (timings.batch_size, timings.worker, timings.version) == (2, "net@lab", "v2")
        assert timings.ran >= 0.05
    stock = Celery(backend=pool.server.url, set_as_current=False)
    assert (stock.AsyncResult(good.id).result, stock.AsyncResult(bad.id).state) == (1, "FAILURE")


def test_calls_that_are_terminated_or_expire_have_timings(pool):
    running = pool.module.hold.delay("terminated")
    until(lambda: pool.notes("holding"))
    until(lambda: pool.module.app.control.inspect(["net@lab"], timeout=60).active()["net@lab"])
    expired = pool.module.hold.apply_async(["never"], expires=0)
    running.revoke(terminate=True)
    assert until(lambda: running.timings).batch_size == 1
    assert until(lambda: expired.timings).batch_size == 0
    assert (running.state, expired.state) == ("REVOKED", "REVOKED")


@pytest.mark.parametrize(
    ("stored", "read"),
    [
        ({"gpuworkers_timings": [1, 0.5, 2.0, 4, "w", None, "v"]}, Timings(0.5, 2.0, 4, "w", None, "v")),
        ({"gpuworkers_timings": [2, "a later format"]}, None),
        ({}, None),
    ],
    ids=["version 1", "a later version", "none"],
)
def test_stored_timings_open_or_are_passed_over(pool, stored, read):
    pool.server.client.set("celery-task-meta-id", json.dumps({"status": "SUCCESS", "result": 1} | stored))
    assert pool.module.app.AsyncResult("id").timings == read


@pytest.fixture
def backend(site):
    """As a model process has it, within a task that a `GpuPool` sent."""
    site.redis()
    site.app(APP)
    site.runtime.in_worker = True
    with as_current_task(site.module.pair, Context(called_directly=False, gpuworkers_sent=1.0)):
        site.module.app.backend.mark_as_done("connects", b"x" * 100_000, Context())
        yield site.module.app.backend


def store_large_results(backend, count):
    with ResultWriter.of(backend).together():
        for number in range(count):
            backend.mark_as_done(str(number), bytes([number]) * 100_000, Context())


def test_a_batchs_large_results_take_one_round_trip_and_its_states_another(backend):
    with mock.patch.object(Wire, "write", autospec=True, side_effect=Wire.write) as trips:
        store_large_results(backend, 16)
    sent = [repr(call.args[1]) for call in trips.call_args_list]
    counts = [(each.count(":payload:"), each.count("celery-task-meta-")) for each in sent]
    assert counts == [(16, 0), (0, 16)], [each[:80] for each in sent]
    assert [backend.get_result(str(n)) for n in range(16)] == [bytes([n]) * 100_000 for n in range(16)]


def test_the_reason_of_a_retry_that_celery_has_wrapped_is_read_as_celery_reads_it(backend):
    backend.mark_as_retry("again", UnpickleableExceptionWrapper("shop", "Odd", ("seven",), "Odd('seven')"))
    assert backend.get_result("again").exc_args == ("seven",)


def test_results_that_are_held_go_early_once_they_are_large(backend, monkeypatch):
    monkeypatch.setattr("gpuworkers.bridge.results.writer.MOST_HELD_BYTES", 15_000)
    with ResultWriter.of(backend).together():
        for name in "abc":
            backend.mark_as_done(name, name * 10_000, Context())
        assert [backend.get_state(name) for name in "abc"] == ["SUCCESS", "SUCCESS", "PENDING"]


def test_a_result_that_is_too_large_for_redis_is_refused(backend, monkeypatch):
    monkeypatch.setattr(backend, "_MAX_STR_VALUE_SIZE", 10_240)
    with pytest.raises(BackendStoreError, match="Redis stores at most 10 KiB"):
        backend.mark_as_done("large", "x" * 20_000, Context())


def test_no_result_is_stored_whose_large_value_was_refused(site, backend):
    site.server.client.config_set("maxmemory", 1)
    with pytest.raises(redis.ResponseError, match="maxmemory"):
        store_large_results(backend, 2)
    assert backend.get_state("0") == "PENDING"
    # From now on the error reaches the call that it belongs to.
    with ResultWriter.of(backend).together(), pytest.raises(redis.ResponseError, match="maxmemory"):
        backend.mark_as_done("0", bytes(100_000), Context())
