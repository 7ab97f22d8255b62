"""Ten priorities, against a real Redis and with no worker processes."""

import asyncio
import random
from unittest import mock

import pytest
from celery import Celery
from kombu import Queue

from gpuworkers import GpuPool
from gpuworkers.bridge.messages import Stored
from gpuworkers.broker.inbox import Requeue
from gpuworkers.calls.call import from_frame, is_frame
from gpuworkers.client.binding import CallOptions, bind
from gpuworkers.runtime import runtime_of
from tests.support.queues import CARD, SHARED, Pool, fetch, run
from tests.support.waiting import free_port, until


@pytest.fixture
def pool(broker):
    return Pool(broker)


def send_shuffled(pool, queues=(SHARED,), tenants=(None,)):
    chance = random.Random(0)
    for priority in chance.sample([*range(10)] * 6, 60):
        where = {"queue": chance.choice(queues), "tenant": chance.choice(tenants)}
        pool.send(items=chance.choice([1, 2]), priority=priority, rank=priority, **where)


def order(done):
    return [(each["rank"], int(each["id"])) for each in done]


def gpu_app(broker, url=None, **settings):
    app = Celery("shop", broker=url or broker.address, set_as_current=False)
    app.conf.update(settings)
    gpu = GpuPool(app, broker=url and broker.address)

    @gpu.model(memory="1GiB", framework="other")
    def net(slot):
        pass

    @gpu.task(model=net, name="echo")
    def echo(model, value):
        return value

    return app, echo


def queued_messages(pool):
    fetched = pool.worker().exchange([], 1000, {}, whole_batch=True, steal=False).messages.items()
    return [from_frame(raw) if is_frame(raw) else Stored.parse(raw).message(None) for _, raw in fetched]


def queued_values(pool):
    return [message.payload[0][0] for message in queued_messages(pool)]


@pytest.mark.parametrize("batch", [1, 7])
def test_calls_run_by_priority_and_then_in_their_order(pool, batch):
    send_shuffled(pool)
    done = order(run(pool.worker(), 1000, batch))
    assert len(done) == 60 and done == sorted(done)
    assert pool.message_keys() == []


def test_priorities_hold_across_tenants_and_all_of_a_workers_queues(pool):
    inbox = pool.worker()
    inbox.add_queue("vip")
    send_shuffled(pool, [SHARED, CARD, "vip"], [None, None, "a", "b"])
    assert [rank for rank, _ in order(run(inbox, 1000))] == sorted([*range(10)] * 6)


@pytest.mark.parametrize("detour", ["kill", "return", "rate limit", "abandoned side queue"])
def test_a_call_that_comes_back_keeps_its_priority(pool, detour):
    first, second = pool.worker(), pool.worker()
    for priority in reversed(range(10)):
        pool.send(priority=priority, rank=priority)
        held = fetch(first, 1)
        if detour == "return":
            first.give_back([Requeue(tag) for tag in held])
            fetch(first, 1)
        elif detour != "kill":
            first.set_aside(dict.fromkeys(held, "slow"))
    if detour == "rate limit":
        done = [each for _ in range(10) for each in fetch(second, 1, side={"slow": 1}).values()]
    else:
        pool.sweep() if detour == "abandoned side queue" else pool.registry.reap(first.holder, "net")
        done = run(second, 10)
    assert [each["rank"] for each in done] == [*range(10)]


def test_a_task_of_priority_0_passes_100_of_priority_2_and_a_stock_senders_task_runs_too(pool, broker):
    _, echo = gpu_app(broker)
    for _ in range(100):
        echo.apply_async(["later"], priority=2)
    echo.apply_async(["urgent"], priority=0)
    Celery(broker=broker.address, set_as_current=False).send_task("echo", ["stock"], queue=SHARED, priority=4)
    assert queued_values(pool) == ["urgent", *["later"] * 100, "stock"]


def test_every_priority_rings_one_of_the_same_few_doorbells(pool):
    inbox = pool.worker()
    watched = inbox.watched([])
    assert len(watched) == 6
    for priority in range(10):
        pool.send(priority=priority)
        assert pool.redis.exists(*watched) == 1
        run(inbox, 1)


@pytest.mark.parametrize("prefix", ["", "shop:"])
def test_celery_counts_and_purges_every_priority(pool, broker, prefix):
    app, echo = gpu_app(broker, broker_transport_options={"global_keyprefix": prefix})
    for priority in range(10):
        echo.apply_async([1], priority=priority)
    with app.connection_for_write() as connection:
        channel = connection.default_channel
        assert channel.queue_declare(SHARED, passive=True).message_count == 10
        assert channel.queue_purge(SHARED) == 10
        echo.apply_async(["kept"], priority=1)
        assert channel.queue_declare(SHARED, passive=True).message_count == 1
    assert queued_values(Pool(runtime_of(app).connect())) == ["kept"]


RABBITMQ = f"amqp://127.0.0.1:{free_port()}//"
"""It is never dialled."""


@pytest.mark.parametrize(
    "settings",
    [
        {"task_queue_max_priority": 10},
        {"task_queues": [Queue("celery", max_priority=10)]},
        {"task_queues": [Queue("celery", queue_arguments={"x-max-priority": 10})]},
        {"task_default_queue_type": "quorum"},
    ],
    ids=["setting", "max_priority", "argument", "quorum"],
)
def test_an_app_whose_rabbitmq_queues_have_priorities_runs_the_highest_first(pool, broker, settings):
    _, echo = gpu_app(broker, RABBITMQ, **settings)
    for priority in (None, 0, 1, 4, 5, 9):
        echo.apply_async([priority], priority=priority)
    messages = queued_messages(pool)
    assert [each.payload[0][0] for each in messages] == [9, 5, 4, 1, None, 0]
    # A retry, or an ordinary task that inherits it, goes by the message's own.
    assert [each.properties["priority"] for each in messages] == [9, 5, 4, 1, 0, 0]


def test_on_rabbitmq_a_route_keeps_its_meaning_and_using_keeps_its_own(pool, broker):
    routes = {"echo": {"priority": 7}}
    app, echo = gpu_app(broker, RABBITMQ, task_queue_max_priority=9, task_routes=routes)
    echo.apply_async([6], priority=6), echo.delay("routed"), echo.apply_async([8], priority=8)
    assert queued_values(pool) == [8, "routed", 6]
    target = runtime_of(app).sender.target(echo)
    assert [bind(target, CallOptions(priority=each), [1], {}).priority for each in (None, 0)] == [2, 0]


def test_on_rabbitmq_acall_with_priority_0_still_runs_first(pool, broker):
    _, echo = gpu_app(broker, RABBITMQ, task_queue_max_priority=9, result_backend=broker.address)
    echo.apply_async(["8"], priority=8)

    async def send():
        call = asyncio.ensure_future(echo.using(priority=0).acall("first"))
        await asyncio.to_thread(until, lambda: pool.registry.backlog("net").waiting == 2)
        values = queued_values(pool)
        with mock.patch.object(runtime_of(echo.app).sender, "revoker"):  # It would dial RabbitMQ.
            call.cancel()
            await asyncio.wait([call])
        return values

    assert asyncio.run(send()) == ["first", "8"]


def test_on_a_rabbitmq_with_no_priorities_0_runs_first(pool, broker):
    _, echo = gpu_app(broker, RABBITMQ)
    echo.apply_async([9], priority=9), echo.delay(None)
    assert queued_values(pool) == [None, 9]
