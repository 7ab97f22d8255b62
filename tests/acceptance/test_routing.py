"""Two workers on two cards, one three times as fast."""

import time
from collections import Counter

import pytest

from tests.support.site import Site
from tests.support.waiting import until

APP = """
@gpu.model(memory="1GiB", framework="other")
def net(slot):
    return slot.gpu, 0.24 if slot.gpu.startswith("GPU-0") else 0.08

@gpu.task(model=net, bind=True)
def work(self, model):
    time.sleep(model[1])
    return model[0], self.request.delivery_info["routing_key"]

@gpu.task(model=net)
def hold(model, name):
    note("holding", gpu=model[0])
    wait_for(name)
"""


@pytest.fixture(
    scope="module",
    params=[[], pytest.param(["--pool=solo"], marks=pytest.mark.slow)],
    ids=["default", "solo"],
)
def pool(request, tmp_path_factory):
    site = Site(tmp_path_factory.mktemp("routing"))
    try:
        site.slow, site.fast = site.cards(8, 8).uuids
        site.redis()
        site.app(APP)
        for worker in [site.start_worker("net", "--gpu", gpu, *request.param) for gpu in "01"]:
            site.await_state(worker, "ready")
        yield site
    finally:
        site.close()


def settle(site):
    """Until both workers have said that they are idle, and the router's snapshot has had to follow."""
    until(lambda: all(worker["state"] == "ready" for worker in site.status()["workers"]))
    site.module.app.send_task.router._refreshed.clear()


def test_under_load_the_work_splits_by_speed(pool):
    for gpu in (pool.slow, pool.fast):
        pool.module.hold.apply_async(("filled",), queue=f"gpu.net@{gpu}")
    until(lambda: len(pool.notes("holding")) == 2)
    results = [pool.module.work.delay() for _ in range(60)]
    pool.release("filled")
    done = Counter(result.get(60)[0] for result in results)
    assert 2 <= done[pool.fast] / done[pool.slow] <= 4


def test_once_rates_are_known_lone_tasks_go_to_the_faster_cards_queue(pool):
    for result in [pool.module.work.delay() for _ in range(16)]:
        result.get(60)
    for _ in range(4):
        settle(pool)
        assert pool.module.work.delay().get(30)[1] == f"gpu.net@{pool.fast}"


def test_no_short_task_waits_for_a_long_one(pool):
    settle(pool)
    name = f"long-{time.monotonic()}"
    held = len(pool.notes("holding"))
    long = pool.module.hold.delay(name)
    short = [pool.module.work.delay() for _ in range(8)]
    busy = until(lambda: pool.notes("holding")[held:])[0]["gpu"]
    stranded = pool.module.work.apply_async(queue=f"gpu.net@{busy}")
    for result in short:
        result.get(60)
    assert stranded.get(60)[0] != busy
    assert not long.ready()
    pool.release(name)
    long.get(30)


def test_routing_leaves_no_bindings(pool):
    pool.module.work.delay().get(30)
    bindings = pool.server.keys("_kombu.binding*")
    assert not [key for key in bindings if "gpu." in key]


def test_an_explicit_queue_wins_and_a_worker_can_serve_it(site):
    site.cards(8)
    site.redis()
    shop = site.app(APP)
    result = shop.work.apply_async(queue="tenant")
    assert site.server.client.llen("tenant") == 1
    site.worker("net", "-Q", "tenant")
    assert result.get(30)[1] == "tenant"


def test_a_sender_warns_once_of_a_model_with_no_worker(site, caplog):
    site.redis()
    shop = site.app(APP)
    for _ in range(3):
        shop.work.delay()
        shop.app.send_task.router._refreshed.clear()
    assert caplog.text.count("has no worker") == 1
    assert site.status()["queues"] == [{"name": "gpu.net", "model": "net", "waiting": 3}]
    assert "No worker for this model" in site.cli("status").stdout
