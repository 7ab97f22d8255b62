"""The Lua scripts against a real Redis, with no worker processes."""

import json
import pickle
import random
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime

import pytest
from celery import Celery

from gpuworkers import OverloadedError
from gpuworkers.broker.census import take_census
from gpuworkers.broker.inbox import Requeue
from gpuworkers.broker.keys import ANNOUNCED_MARK, NEWS_SECONDS, SENT_HEADER
from gpuworkers.calls.call import is_frame
from tests.support.queues import CARD, SHARED, Pool, fetch, headers_of, run
from tests.support.waiting import until


def shares(done):
    return sum((Counter({each["of"]: each["items"]}) for each in done), Counter())


@pytest.fixture
def pool(broker):
    return Pool(broker)


@pytest.mark.parametrize("priority", [0, 9])
def test_live_calls_count_as_items_and_only_imap_is_fetched_alone(pool, priority):
    inbox = pool.worker()
    for items in (3, 1, 3, 3, 3):
        pool.send(items=items, priority=priority)
    pool.send(items=2, bulk=True), pool.send(items=2, bulk=True)

    fetches = [inbox.exchange([], 8, {}, whole_batch=True, steal=False) for _ in range(5)]

    sizes = [[headers_of(raw)["items"] for raw in each.messages.values()] for each in fetches]
    assert sizes == [[3, 1, 3, 3], [3], [2], [2], []]
    assert [each.is_full for each in fetches] == [True, False, True, True, False]


def test_tenants_and_calls_without_one_get_equal_items_whatever_their_messages_hold(pool):
    for tenant, items in (("large", 8), ("small", 1), (None, 2)):
        for _ in range(240 // items):
            pool.send(tenant, items)
    one, other = pool.worker(), pool.worker("gpu.net@other")

    done = [each for _ in range(15) for inbox in (one, other) for each in run(inbox, 8)]

    got = shares(done)
    assert got.keys() == {"large", "small", None}
    assert max(got.values()) - min(got.values()) <= 8 + 2  # One message ahead, and one behind.
    assert [int(each["id"]) for each in done if each["of"] == "large"] == list(range(got["large"] // 8))


def test_a_tenant_gains_nothing_by_sending_each_large_message_when_the_last_has_gone(pool):
    inbox, done = pool.worker(), []
    for _ in range(100):
        pool.send("steady")
    while len(done) < 60:
        if not done or done[-1]["of"] == "sly":
            pool.send("sly", 8)
        done += run(inbox, 1, batch=1)
    assert 0 < shares(done)["sly"] <= shares(done)["steady"]


def test_ever_new_tenants_go_in_their_order_and_starve_no_old_one(pool):
    inbox, done = pool.worker(), []
    for _ in range(5):
        pool.send("old")
    for number in range(40):
        pool.send(f"new {number}a"), pool.send(f"new {number}b")
        done += run(inbox, 1, batch=1)
    assert shares(done)["old"] >= 4
    newcomers = [int(each["id"]) for each in done if each["of"] != "old"]
    assert newcomers == sorted(newcomers)


def test_a_tenant_that_refills_what_each_fetch_takes_starves_no_call_without_one(pool):
    inbox, done = pool.worker(), []
    pool.send()
    for _ in range(3):
        pool.send("busy")
        done += run(inbox, 1, batch=1)
    assert None in [each["of"] for each in done]


def test_calls_in_a_queue_that_nobody_serves_hold_up_only_sends_to_it(pool):
    for _ in range(2):
        pool.send(queue="typo", limit=2)
    with pytest.raises(OverloadedError):
        pool.send(queue="typo", limit=2)
    pool.send(limit=2)
    assert len(run(pool.worker(), 9)) == 1


def test_priority_comes_before_turns(pool):
    pool.send("a", priority=6), pool.send("b"), pool.send("b"), pool.send(priority=3)
    assert [each["of"] for each in run(pool.worker(), 4)] == ["b", "b", None, "a"]


@pytest.mark.parametrize("detour", ["kill", "return", "countdown", "rate limit", "abandoned side queue"])
def test_a_backlog_that_comes_back_still_takes_turns(pool, detour):
    first, second = pool.worker(), pool.worker()
    for _ in range(100):
        pool.send("large")
    held = fetch(first, 100)
    if detour == "kill":
        pool.registry.reap(first.holder, "net")
    elif detour in ("return", "countdown"):
        first.give_back([Requeue(tag, 0.001 * (detour == "countdown"), announced=True) for tag in held])
        until(lambda: pool.registry.backlog("net").waiting == 100)
        fetch(second, 1)
    else:
        first.set_aside(dict.fromkeys(held, "slow"))
        if detour != "rate limit":
            pool.sweep()
    pool.send("small")
    if detour == "rate limit":
        first.set_aside(dict.fromkeys(fetch(first, 1), "slow"))

    assert "small" in [each["of"] for each in fetch(second, 3, side={"slow": 3}).values()]


def test_a_turn_takes_as_many_commands_among_a_thousand_tenants_as_among_ten(pool):
    inbox, costs = pool.worker(), []
    for tenants in (10, 1000):
        for number in range(2 * tenants):
            pool.send(str(number % tenants))
        before = pool.commands()
        pool.send("another"), run(inbox, 8)
        costs.append(pool.commands() - before)
        run(inbox, 10**6, batch=2000)
    assert costs[1] <= costs[0] + 2  # The first fetch also connects.
    assert pool.message_keys() == []


@pytest.mark.parametrize("afterwards", ["fetch", "send"])
def test_purging_the_fair_queue_drops_the_tenants_messages(pool, broker, afterwards):
    inbox = pool.worker()
    pool.send("a", 4), pool.send("b", priority=6), pool.send("b", 2, bulk=True)
    app = Celery(broker=broker.address, set_as_current=False)
    with app.connection_for_write() as connection:
        assert connection.default_channel.queue_purge("gpu.net@fair") == 3
    assert pool.registry.backlog("net").waiting == 0
    if afterwards == "send":
        pool.send("c")
    assert [each["of"] for each in run(inbox, 100)] == ["c"] * (afterwards == "send")
    assert pool.message_keys() == []


def test_the_limit_counts_calls_in_every_queue_of_the_model_but_not_those_of_imap(pool):
    inbox = pool.worker(rate=2.0)
    pool.send()
    inbox.set_aside(dict.fromkeys(fetch(inbox, 1), "slow"))
    pool.send(items=32, bulk=True), pool.send("a", 32, bulk=True)
    for where in ({"queue": CARD}, {"priority": 3}, {"tenant": "a"}, {"priority": 9}):
        pool.send(items=2, limit=10, **where)

    with pytest.raises(OverloadedError, match="has 10 calls waiting and its max_waiting is 10") as refusal:
        pool.send(items=2, limit=10)
    pool.send(limit=10)  # The one of the two that fitted.
    with pytest.raises(OverloadedError, match="has 10 calls waiting"):
        pool.send("b", limit=10)

    assert pickle.loads(pickle.dumps(refusal.value)).retry_after == 1.8
    assert pool.redis.hget(pool.broker.keys("totals", "net"), "refusals") == b"2"
    assert pool.registry.backlog("net").waiting == 74
    census = take_census(pool.broker, "net", [SHARED])
    assert (census.overflow, census.routed, census.messages) == (70 + 1, 2, 7)


def test_senders_at_once_never_pass_the_limit(pool):
    def is_taken(_):
        try:
            return bool(pool.send(limit=25))
        except OverloadedError:
            return False

    with ThreadPoolExecutor(8) as threads:
        assert sum(threads.map(is_taken, range(100))) == pool.redis.llen(SHARED) == 25


def test_calls_that_were_purged_stop_counting(pool):
    pool.send(items=8, limit=8)
    pool.redis.rpop(SHARED)
    pool.send(items=4, limit=8), pool.send(items=4, limit=8)
    assert pool.registry.backlog("net").waiting == 8


@pytest.mark.parametrize("options", [{"tenant": "a"}, {"limit": 5}])
def test_a_full_redis_refuses_a_send_by_script_too(pool, options):
    pool.redis.config_set("maxmemory", 1)
    try:
        with pytest.raises(Exception, match="maxmemory"):
            pool.send(**options)
    finally:
        pool.redis.config_set("maxmemory", 0)
    assert pool.message_keys() == []


def test_the_backlog_has_the_oldest_calls_age_and_lists_countdowns(pool):
    inbox, now = pool.worker(), time.time()
    pool.send(), pool.send()
    inbox.give_back([Requeue(tag, delay) for tag, delay in zip(fetch(inbox, 2), (900, 600), strict=True)])
    assert pool.registry.backlog("net").oldest is None
    ((due, message),) = pool.registry.scheduled("net", limit=1)
    assert (json.loads(message)["headers"]["id"], round((due - now) / 300)) == ("2", 2)

    ended = datetime.fromtimestamp(now - 1000, UTC).isoformat()
    pool.send(eta=ended, **{SENT_HEADER: now - 9000})
    assert round(pool.registry.backlog("net").oldest, -3) == 1000
    pool.send("a"), pool.send("b", priority=6, **{SENT_HEADER: now - 2000})
    assert round(pool.registry.backlog("net").oldest, -3) == 2000


def test_queues_are_added_and_cancelled_while_their_messages_are_held(pool):
    inbox = pool.worker()
    pool.send(queue="vip"), pool.send("a", queue="vip"), pool.send(queue=CARD), pool.send()
    assert (inbox.cancel_queue(CARD), inbox.cancel_queue(SHARED), inbox.queues) == (True, False, [])
    pool.renew(inbox, None)
    assert pool.registry.snapshot("net").workers == []
    assert fetch(inbox, 8) == {}

    assert (inbox.add_queue("vip"), inbox.add_queue("vip")) == (True, False)
    held = fetch(inbox, 8)
    assert len(held) == 2
    inbox.cancel_queue("vip"), inbox.add_queue(SHARED)
    inbox.set_aside(dict.fromkeys(held, "slow"))
    assert [each["id"] for each in run(inbox, 8)] == ["3", "4"]
    with pytest.raises(ValueError, match="is part of vip"):
        inbox.add_queue("vip@fair")


def test_an_idle_worker_hears_of_a_countdown_a_new_sibling_and_a_siblings_message(pool):
    idle, news = pool.worker(), pool.broker.keys("news", "net")

    def hears_of(change):
        pool.redis.delete(news)
        assert idle.exchange([], 1, {}, whole_batch=True, steal=True).is_quiet
        assert not idle.has_news([])
        began, made = time.monotonic(), change()
        assert idle.has_news([]) or time.monotonic() - began > NEWS_SECONDS
        return made

    sibling = hears_of(lambda: pool.worker("gpu.net@other"))
    pool.send()
    (tag,) = fetch(sibling, 1)
    hears_of(lambda: sibling.give_back([Requeue(tag, 600)]))
    hears_of(lambda: pool.send(queue="gpu.net@other", **{SENT_HEADER: time.time() - 1}))
    assert idle.has_news([])
    assert len(fetch(idle, 1)) == 1


@pytest.mark.parametrize("seed", range(6))
def test_nothing_is_lost_doubled_or_miscounted_in_any_order(pool, seed):
    chance = random.Random(seed)
    cards = [CARD, "gpu.net@other"]
    workers = {pool.worker(card): {} for card in cards}
    unfinished, marked = {}, set()

    def take(inbox, wanted, acks):
        fetched = inbox.exchange(acks, wanted, {"slow": chance.randrange(3)}, whole_batch=True, steal=True)
        assert not fetched.disowned
        for tag in acks:
            del unfinished[workers[inbox].pop(tag)]
        for tag, raw in fetched.messages.items():
            name = headers_of(raw)["id"]
            assert name in unfinished
            assert all(name not in held.values() for held in workers.values())
            assert raw.endswith(ANNOUNCED_MARK) == (name in marked and not is_frame(raw))
            workers[inbox][tag] = name

    for _ in range(250):
        inbox, held = chance.choice(list(workers.items()))
        some = [tag for tag in held if chance.random() < 0.5]
        step = chance.choice(["send"] * 6 + ["fetch"] * 3 + ["return", "aside", "reap", "sweep", "withdraw"])
        if step == "send":
            bulk = chance.random() < 0.2
            outgoing = pool.send(
                chance.choice([None, None, "a", "b", "c", ""]),
                chance.choice([1, 1, 5]),
                queue=SHARED if bulk else chance.choice([SHARED, SHARED, *cards]),
                priority=chance.choice([0, 0, 0, 1, 2, 3, 7, 9]),
                bulk=bulk,
                limit=chance.choice([None, 10**6]),
            )
            unfinished[headers_of(outgoing.element)["id"]] = outgoing
        elif step == "fetch":
            take(inbox, chance.randrange(9), some)
        elif step in ("return", "aside"):
            if step == "return":
                inbox.give_back([Requeue(tag, chance.choice([0, 0.001]), announced=True) for tag in some])
            else:
                inbox.set_aside(dict.fromkeys(some, "slow"), some)
            marked |= {held.pop(tag) for tag in some}
        elif step == "reap":
            pool.registry.reap(inbox.holder, "net")
            del workers[inbox]
            workers[pool.worker(chance.choice(cards))] = {}
        elif step == "sweep":
            pool.sweep()
            for each, card in zip(workers, cards, strict=True):
                pool.renew(each, card)
        elif unfinished and pool.withdraw(unfinished[name := chance.choice(list(unfinished))]):
            del unfinished[name]

        away = {name for each in workers.values() for name in each.values()}
        away |= {headers_of(raw)["id"] for _, raw in pool.registry.scheduled("net", 1000)}
        expected = sum(outgoing.count for name, outgoing in unfinished.items() if name not in away)
        assert sum(pool.registry.backlog("net", cards).queues.values()) == expected

    pool.sweep()

    def finish():
        for inbox, held in workers.items():
            take(inbox, 8, list(held))
        return not unfinished

    until(finish, every=0)
    assert pool.message_keys() == []
