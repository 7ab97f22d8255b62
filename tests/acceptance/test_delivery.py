"""No task is lost, whatever is killed, paused or cut off."""

import os
import signal

import pytest
from celery import chord

from gpuworkers import BrokerError, TaskCrashedError
from tests.support.cards import GiB
from tests.support.proxy import Proxy
from tests.support.waiting import is_running, until

APP = """
from celery import signals

@gpu.model(memory="3GiB", framework="other")
def net(slot):
    note("load")

@gpu.task(model=net, batch=4)
def add_one(model, numbers):
    for number in numbers:
        note("ran", number=number)
    return [number + 1 for number in numbers]

@gpu.task(model=net)
def whoami(model):
    note("ran", number=None)
    return os.getpid()

@gpu.task(model=net)
def total(model, numbers):
    return sum(numbers)

@gpu.task(model=net)
def hold(model, name):
    note("holding")
    wait_for(name)
    return os.getpid()

@gpu.task(model=net)
def large(model):
    note("holding")
    wait_for("go")
    note("returning")
    return bytes(100_000)

if "PAUSABLE" in os.environ:
    from gpuworkers.broker.registry import Registry
    renew = Registry.renew

    def renew_and_pause(*args):
        reply = renew(*args)
        if (HERE / "pause").exists():
            (HERE / "pause").unlink()
            signal.raise_signal(signal.SIGSTOP)
        return reply

    Registry.renew = renew_and_pause

def die(point, worker):
    if os.environ.get("DIE_AT") == point:
        note("died", point=point)
        os.kill(worker, signal.SIGKILL)
        os.kill(os.getpid(), signal.SIGKILL)

@signals.task_received.connect
def fetched(**_):
    die("after the fetch", os.getpid())

@signals.task_postrun.connect
def stored(**_):
    die("before the acknowledgement", os.getppid())

@signals.before_task_publish.connect
def sending(**_):
    die("before sending the next task", os.getppid())

@signals.after_task_publish.connect
def sent(**_):
    die("after sending the next task", os.getppid())
"""
POOLS = pytest.mark.parametrize("pool", [[], ["--pool=solo"]], ids=["default", "solo"])
LEASE = 3


def shop_with(site, *redis_options, **redis):
    site.configure(f"[pool]\nlease = {LEASE}\nsolo_lease = {LEASE}")
    site.redis(*redis_options, **redis)
    return site.app(APP)


def die_at(site, point):
    """One worker dies at `point`, and another takes over."""
    assert site.start_worker("net", env={"DIE_AT": point}).wait() == -signal.SIGKILL
    assert [note["point"] for note in site.notes("died")] == [point]
    site.worker("net")


@pytest.fixture
def proxy(site):
    made = []
    yield lambda: made.append(Proxy(site.server.port)) or made[0]
    made[0].close()


def test_killed_after_the_fetch(site):
    results = [shop_with(site).add_one.delay(0), site.module.add_one.delay(1)]
    die_at(site, "after the fetch")
    assert [result.get(60) for result in results] == [1, 2]


def test_killed_between_result_and_acknowledgement_the_first_result_stands(site):
    shop = shop_with(site)
    result = shop.whoami.delay()
    die_at(site, "before the acknowledgement")
    until(lambda: len(site.notes("ran")) == 2 and not site.server.keys("*inflight*"))
    assert result.get(30) == site.notes("ran")[0]["pid"]


def test_killed_between_a_chords_claim_and_its_body(site):
    shop = shop_with(site)
    result = chord([shop.add_one.s(n) for n in range(3)], shop.total.s().set(retry=False)).delay()
    die_at(site, "before sending the next task")
    assert result.get(90) == 6


@pytest.mark.parametrize("point", ["before sending the next task", "after sending the next task"])
def test_killed_between_two_links_of_a_chain(site, point):
    shop = shop_with(site)
    result = (shop.add_one.s(0) | shop.add_one.s() | shop.add_one.s()).delay()
    die_at(site, point)
    assert (result.get(60), result.parent.parent.get(60)) == (3, 1)


@POOLS
def test_a_dead_cards_work_goes_to_the_front_and_its_traces_are_cleaned_up(site, pool):
    cards = site.cards(4, 4)
    shop = shop_with(site)
    doomed = site.worker("net", "--gpu=0", *pool)
    held = shop.hold.delay("go")
    until(lambda: site.notes("holding"))
    queued = shop.add_one.apply_async((1,), queue=site.record(doomed)["queue"])
    behind = shop.add_one.apply_async((2,), queue="gpu.net")
    bystander = site.start("run", "--gpu=1", "--memory=1GiB", "--", "sleep", "600")  # Any live process reaps.
    until(lambda: site.status()["jobs"])
    doomed.popen.kill()
    until(lambda: site.server.client.llen("gpu.net") == 3)
    order = [message.decode() for message in reversed(site.server.client.lrange("gpu.net", 0, -1))]
    assert all(result.id in message for result, message in zip((held, queued, behind), order, strict=True))
    until(lambda: not site.server.keys(f"*{cards.uuids[0]}*") and not site.server.keys("*:net"))
    assert not site.server.keys("*inflight*")

    bystander.stop()
    site.release("go")
    site.worker("net", *pool)
    assert [queued.get(30), behind.get(30), bool(held.get(30))] == [2, 3, True]


def test_a_killed_model_process_is_replaced_and_its_task_moves_on(site):
    shop = shop_with(site)
    worker = site.worker("net")
    result = shop.hold.delay("go")
    first = until(lambda: site.notes("holding"))[0]["pid"]
    os.kill(first, signal.SIGKILL)
    until(lambda: len(site.notes("holding")) == 2)
    site.release("go")
    assert result.get(30) == site.notes("holding")[1]["pid"] != first
    until(lambda: site.record(worker)["restarts"] == 1)


def test_a_task_that_loses_ten_leases_is_buried(site):
    shop = shop_with(site)
    result = shop.whoami.delay()
    message = site.server.client.rpop("gpu.net")
    site.server.client.lpush("gpu.net", b'{"lost_leases": 9, ' + message[1:])
    die_at(site, "after the fetch")
    with pytest.raises(TaskCrashedError, match="10 workers died"):
        result.get(60)
    until(lambda: site.status()["dead_letters"] == 1)


def test_a_paused_worker_drops_what_was_handed_on_and_takes_its_slot_back(site):
    """It pauses at the worst moment, with a reply in hand which says that its lease is good."""
    site.cards(8)
    shop = shop_with(site)
    paused = site.worker("net", env={"PAUSABLE": "1"})
    result = shop.hold.delay("go")
    model_pid = until(lambda: site.notes("holding"))[0]["pid"]
    site.worker("net")
    os.kill(model_pid, signal.SIGSTOP)
    site.release("pause")
    until(lambda: len(site.notes("holding")) == 2)
    os.kill(model_pid, signal.SIGCONT)
    paused.signal(signal.SIGCONT)
    until(lambda: "drops 1 tasks" in paused.output and len(site.status()["gpus"][0]["slots"]) == 2)
    until(lambda: site.record(paused)["returns"].get("lease_lost"))  # The log can be ahead of the drop.
    site.release("go")
    assert result.get(30) == site.notes("holding")[1]["pid"]
    assert site.await_state(paused, "ready")["model_pid"] == model_pid


def test_a_host_that_is_cut_off_and_healed_loses_nothing_and_overcommits_nothing(site, proxy):
    site.cards(4, 4)
    shop = shop_with(site)
    network = proxy()
    far = site.worker("net", "--gpu=0", env={"SHOP_BROKER": network.url, "SHOP_BACKEND": network.url})
    held = shop.hold.delay("go")
    model_pid = until(lambda: site.notes("holding"))[0]["pid"]
    site.worker("net", "--gpu=1")
    network.cut()
    results = [shop.add_one.delay(n) for n in range(50)]
    until(lambda: len(site.notes("holding")) == 2)
    site.release("go")
    assert [result.get(60) for result in results] == list(range(1, 51))
    assert held.get(30) != model_pid

    usurper = site.worker("net", "--gpu=0")
    network.heal()
    assert "0 has" in until(lambda: (site.record(far) or {}).get("waiting_for"))
    assert not is_running(model_pid)
    assert [gpu["reserved_bytes"] for gpu in site.status()["gpus"]] == [3.75 * GiB] * 2
    usurper.stop()
    site.await_state(far, "ready")


def test_a_fetch_whose_reply_is_lost_strands_nothing(site, proxy):
    shop = shop_with(site)
    network = proxy()
    result = shop.add_one.delay(1)
    network.lose_reply_holding = [result.id.encode(), b":gpu.net"]
    site.worker("net", env={"SHOP_BROKER": network.url})
    assert result.get(60) == 2
    assert network.lose_reply_holding is None


@POOLS
@pytest.mark.parametrize("lose_data", [False, True], ids=["with its data", "without its data"])
def test_redis_away_for_longer_than_the_lease_costs_no_task_and_no_reload(site, pool, lose_data):
    site.cards(8)
    shop = shop_with(site, "--appendonly", "yes", "--appendfsync", "always")
    workers = [site.worker("net", *pool) for _ in range(2)]
    for turn in range(2):
        result = shop.hold.delay(f"go{turn}")
        until(lambda turn=turn: len(site.notes("holding")) == turn + 1)
        site.server.kill(lose_data=lose_data)
        until(lambda turn=turn: all(worker.output.count("is away") == turn + 1 for worker in workers))
        if turn == 0:
            site.run("sleep", LEASE + 1)  # The outage itself, not a wait for something.
            site.release("go0")
        site.server.start()
        until(lambda: [len(gpu["slots"]) for gpu in site.status()["gpus"]] == [2])
        site.release(f"go{turn}")
        assert result.get(60) == site.notes("holding")[turn]["pid"]
    assert shop.add_one.delay(1).get(60) == 2
    assert (len(site.notes("load")), len(site.notes("holding"))) == (2, 2)
    until(lambda: len(shop.app.control.ping(limit=2, timeout=2)) == 2)


def test_a_large_result_waits_for_redis_to_come_back(site):
    shop = shop_with(site)
    worker = site.worker("net")
    result = shop.large.delay()
    until(lambda: site.notes("holding"))
    site.server.kill()
    site.release("go")
    until(lambda: site.notes("returning") and "is away" in worker.output)
    site.server.start()
    assert result.get(60) == bytes(100_000)


def test_after_redis_loses_its_data_a_newcomer_cannot_take_an_incumbents_room(site):
    site.cards(4)
    site.configure("[pool]\nlease = 40")
    site.redis()
    site.app(APP)
    incumbent = site.worker("net")
    incumbent.signal(signal.SIGSTOP)
    site.server.kill(lose_data=True)
    site.server.start()
    newcomer = site.start_worker("net")
    site.await_state(newcomer, "loading")
    incumbent.signal(signal.SIGCONT)
    until(lambda: [len(gpu["slots"]) for gpu in site.status()["gpus"]] == [1])
    site.server.client.delete("gpuworkers:1:grace")  # Cuts the rest of the grace period short.
    assert newcomer.wait() == 1
    assert len(site.notes("load")) == 1


def test_a_full_redis_gives_the_sender_a_clear_error_and_workers_drain_it(site):
    shop = shop_with(site)
    site.worker("net")
    shop.hold.delay("go")
    until(lambda: site.notes("holding"))
    waiting = [shop.add_one.delay(n) for n in range(10)]
    site.server.client.config_set("maxmemory", 1)
    with pytest.raises(BrokerError, match=r"is full.*maxmemory"):
        shop.add_one.delay(1)
    site.release("go")
    until(lambda: all(result.ready() for result in waiting))


def test_an_eviction_policy_that_could_drop_tasks_draws_a_warning(site):
    shop_with(site, "--maxmemory-policy", "allkeys-lru")
    assert "Set maxmemory-policy to noeviction" in site.worker("net").output
