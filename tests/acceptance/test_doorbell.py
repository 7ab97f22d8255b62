"""A fetch that is sent ahead and waits in Redis, against a real Redis and with no worker process."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from gpuworkers.broker.doorbell import BELL_SECONDS, Doorbell
from tests.support.queues import SHARED, Pool, fetch, headers_of
from tests.support.waiting import PATIENCE_SECONDS, until

BRIEF_SECONDS = 0.05


class Worker:
    def __init__(self, broker):
        self.pool = Pool(broker)
        self.redis, self.inbox = broker.redis, self.pool.worker()
        self.doorbell = Doorbell(broker, self.inbox.holder)
        self.bell = broker.keys("bell", self.inbox.holder)
        self.threads = ThreadPoolExecutor(1)

    def fetch(self, seconds=PATIENCE_SECONDS):
        """The ids of what it takes after a wait."""
        waiting = self.doorbell.wait_ahead(self.inbox.watched([]), seconds)
        fetched = self.inbox.exchange([], 1, {}, whole_batch=True, steal=True, ahead=waiting)
        return [headers_of(raw)["id"] for raw in fetched.messages.values()]

    def start_waiting(self):
        future = self.threads.submit(self.fetch)
        until(lambda: any(each["cmd"] == "blpop" for each in self.redis.client_list()))
        return future


@pytest.fixture
def worker(broker):
    made = Worker(broker)
    yield made
    made.threads.shutdown()
    made.doorbell.reset()


@pytest.mark.parametrize("how", [{}, {"priority": 9}, {"priority": 4}, {"tenant": "ann"}], ids=str)
def test_a_waiting_fetch_takes_each_message_as_it_comes_and_empties_the_bell(worker, how):
    for name in ("first", "second"):
        waiting = worker.start_waiting()
        worker.pool.send(id=name, **how)
        assert (waiting.result(), worker.doorbell.has_rung) == ([name], True)
        assert not worker.redis.exists(worker.bell)


def test_with_no_message_the_fetch_returns_empty_handed(worker):
    assert (worker.fetch(BRIEF_SECONDS), worker.doorbell.has_rung) == ([], False)


def test_a_ring_that_nobody_hears_expires(worker):
    worker.doorbell.prepare(worker.inbox.watched([]))
    worker.pool.send()
    assert 0 < until(lambda: max(0, worker.redis.ttl(worker.bell))) <= BELL_SECONDS


def test_a_ring_that_an_acknowledgement_wiped_out_comes_again(worker):
    worker.pool.send(id="queued")
    worker.doorbell.wait(worker.inbox.watched([]), PATIENCE_SECONDS)
    until(lambda: worker.redis.exists(worker.bell))
    fetch(worker.inbox, 0)
    assert not worker.redis.exists(worker.bell)
    assert (worker.fetch(), worker.doorbell.has_rung) == (["queued"], True)


def test_a_fetch_that_was_waiting_takes_nothing_from_a_queue_that_has_been_cancelled(worker):
    waiting = worker.start_waiting()
    worker.inbox.cancel_queue(SHARED)
    worker.pool.send()
    assert waiting.result() == []


def test_a_fetch_that_was_waiting_takes_nothing_once_the_lease_has_gone(worker):
    waiting = worker.start_waiting()
    worker.redis.delete(worker.pool.broker.keys("leases"))
    worker.pool.send()
    assert waiting.result() == []


def test_a_redis_that_has_forgotten_the_script_is_sent_it_with_no_second_wait(worker):
    worker.pool.send(id="queued")
    worker.redis.script_flush()
    assert (worker.fetch(), worker.doorbell.has_rung) == (["queued"], True)


def test_a_full_redis_rings_no_bell_and_is_drained_all_the_same(worker):
    worker.pool.send(id="first"), worker.pool.send(id="second")
    worker.redis.config_set("maxmemory", 1)
    try:
        assert [worker.fetch(BRIEF_SECONDS) for _ in range(3)] == [["first"], ["second"], []]
    finally:
        worker.redis.config_set("maxmemory", 0)
