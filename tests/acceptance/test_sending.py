"""What a sender puts in Redis for an ordinary call, and how it waits for the result."""

import asyncio
import contextvars
import json
import threading
import time
from fractions import Fraction

import pytest
from celery import chain, chord, exceptions, group, signals
from kombu import Queue

from gpuworkers import BrokerError, DeadlineError, OverloadedError, PayloadError
from tests.support.waiting import until

APP = """
@gpu.model(memory="1GiB", framework="other")
def net(slot):
    pass

@gpu.model(memory="1GiB", framework="other")
def idle(slot):
    '''No test starts a worker for it.'''

@gpu.model(memory="1GiB", framework="other", max_waiting=2)
def narrow(slot):
    '''Nor for this one.'''

@gpu.task(model=net, batch=8)
def echo(model, values):
    return values

@gpu.task(model=net, bind=True, deadline=600)
def stubborn(self, model):
    note("try", deadline=self.request.get("gpuworkers_deadline"))
    if not self.request.retries:
        raise self.retry(countdown=0)

@gpu.task(model=net, bind=True)
def slow(self, model, gate):
    self.update_state(state="HALFWAY")
    wait_for(gate)
    return gate

@gpu.task(model=idle, batch=4, cost=len, max_cost=100_000)
def unserved(model, texts):
    return texts

@gpu.task(model=narrow, batch=4)
def limited(model, values):
    return values

@app.task
def ordinary(value):
    return value
"""


@pytest.fixture(scope="module")
def started(shared_site):
    shared_site.redis()
    shared_site.app(APP)
    shared_site.worker("net", "-Q", "extra")
    return shared_site


@pytest.fixture
def pool(started):
    yield started
    for key in started.server.keys("*gpu.idle*") + started.server.keys("*gpu.narrow*"):
        started.server.client.delete(key)


def queued(site, name):
    return [json.loads(raw) for raw in site.server.client.lrange(name, 0, -1)][::-1]


def together(calls):
    async def gather():
        return await asyncio.wait_for(asyncio.gather(*calls, return_exceptions=True), 60)

    return asyncio.run(gather())


@pytest.mark.parametrize(
    "options", [{}, {"compression": "gzip", "expires": 60, "priority": 3}, {"serializer": "pickle"}]
)
def test_a_message_is_the_one_that_kombu_would_have_stored(pool, options):
    def stored(task, queue):
        task.apply_async(["text"], task_id="id", queue=queue, argsrepr="()", kwargsrepr="{}", **options)
        message = json.loads(pool.server.client.brpop([queue, f"{queue}\x06\x163"], 1)[1])
        message.pop("share", None)  # Its priority once more, for Redis's scripts.
        headers, properties = message["headers"], message["properties"]
        assert properties.pop("delivery_info") == {"exchange": "", "routing_key": queue}
        assert properties.pop("delivery_tag")
        message["headers"] = {name: value for name, value in headers.items() if "gpuworkers" not in name}
        message["headers"] |= {"task": None, "expires": bool(headers["expires"])}
        message["body"] = "compression" in options or message["body"]  # gzip may hold the time.
        return message

    assert stored(pool.module.unserved, "gpu.idle") == stored(pool.module.ordinary, "plain")


def test_a_call_carries_its_cost_and_its_deadline_and_one_too_costly_is_not_sent(pool):
    pool.module.unserved.apply_async(["abc"], deadline="2m")
    with pytest.raises(PayloadError, match="max_cost"):
        pool.module.unserved.delay(bytes(100_001))
    (headers,) = [message["headers"] for message in queued(pool, "gpu.idle")]
    assert headers["gpuworkers_cost"] == 3
    assert headers["gpuworkers_deadline"] - headers["gpuworkers_sent"] == pytest.approx(120)


def test_a_retry_keeps_the_first_deadline(pool):
    pool.module.stubborn.delay().get(60)
    first, second = pool.notes("try")
    assert first["deadline"] == second["deadline"] > time.time()


def test_every_way_of_waiting_hears_of_the_deadline_with_no_worker(pool):
    task = pool.module.unserved

    def hurried():
        return task.apply_async(["a"], deadline=0.2)

    for options in ({}, {"on_interval": lambda: None}):
        with pytest.raises(DeadlineError, match=r"deadline of 0\.2 s"):
            hurried().get(60, **options)
    outcomes = together([hurried().aget(), task.using(deadline=0.2).acall("a")])
    assert list(map(type, outcomes)) == [DeadlineError] * 2
    with pytest.raises(exceptions.TimeoutError):
        task.apply_async(["a"], deadline=600).get(0.05)


def test_a_result_that_came_in_time_is_read_after_its_deadline_and_with_no_patience(pool, monkeypatch):
    monkeypatch.setattr("gpuworkers.bridge.results.result.LOOK_SECONDS", 60)
    results = [pool.module.unserved.apply_async(["a"], deadline=0.001) for _ in range(2)]
    for result in results:
        pool.module.app.backend.mark_as_done(result.id, "stored")
    time.sleep(0.002)
    assert [results[0].get(), *together([results[1].aget()])] == ["stored"] * 2
    assert pool.module.app.AsyncResult(results[0].id).get(1e-6) == "stored"


def test_waiters_pass_over_progress_share_a_result_and_leave_no_subscription(pool):
    result = pool.module.slow.delay("gate")
    until(lambda: result.state == "HALFWAY")
    twin = pool.module.app.AsyncResult(result.id)
    threading.Timer(0.2, pool.release, ["gate"]).start()
    assert together([result.aget(), asyncio.to_thread(twin.get, 60)]) == ["gate"] * 2
    until(lambda: not pool.server.client.pubsub_channels(f"*{result.id}"))


def test_waiting_for_an_ordinary_task_reads_what_celery_has_subscribed_to(pool):
    shop = pool.module
    result = shop.ordinary.delay(1)
    shop.app.backend.mark_as_done(result.id, "x" * 100_000)
    assert len(result.get(60)) == 100_000
    assert shop.app.backend.get_key_for_task(result.id) not in shop.app.backend.result_consumer.subscribed_to


def test_a_waiter_whose_subscription_is_cut_still_gets_its_result(pool):
    def cut():
        until(lambda: all(pool.server.client.pubsub_channels(f"*{each.id}") for each in (first, second)))
        pool.server.client.client_kill_filter(_type="pubsub")
        pool.release("cut")

    first, second = (pool.module.slow.delay("cut") for _ in range(2))
    outcomes = together([first.aget(), asyncio.to_thread(second.get, 60), asyncio.to_thread(cut)])
    assert outcomes == ["cut", "cut", None]


def test_the_acalls_of_one_turn_are_tasks_of_their_own_in_their_callers_contexts(pool):
    caller, seen = contextvars.ContextVar("caller"), {}

    def on_publish(body, **_):
        seen[caller.get()] = body[0][0]

    async def call(n, value):
        caller.set(n)
        return await pool.module.echo.acall(value)

    signals.before_task_publish.connect(on_publish)
    try:
        outcomes = together(call(*each) for each in enumerate([0, 1, {2}, bytes(50_000)]))
    finally:
        signals.before_task_publish.disconnect(on_publish)
    assert [type(outcomes.pop(2)).__name__, *outcomes] == ["EncodeError", 0, 1, bytes(50_000)]
    assert (seen[0], seen[1]) == (0, 1)


def test_past_max_waiting_every_way_of_calling_is_refused_and_leaves_no_payload(pool):
    task, large = pool.module.limited, bytes(50_000)
    before = pool.server.keys("*payload*")
    for n in range(2):
        task.delay(n)
    for call in (task.delay, task.infer):
        with pytest.raises(OverloadedError):
            call(large)
    refusals = together([task.acall(large), task.ainfer(1), task.ainfer(2)])
    assert all(type(each) is OverloadedError and each.retry_after > 0 for each in refusals)
    assert set(pool.server.keys("*payload*")) <= set(before)
    assert len(queued(pool, "gpu.narrow")) == 2


@pytest.mark.parametrize("shape", ["group", "chord", "chains", "chords"])
def test_a_canvas_is_accepted_or_refused_whole(pool, shape):
    task = pool.module.limited

    def send():
        if shape == "chains":
            return group(chain(task.s(n), task.s()) for n in range(5)).delay()
        if shape == "chords":
            return group(chord([task.s(n)], task.s()) for n in range(5)).delay()
        header = [task.s(n) for n in range(5)]
        return (group(header) if shape == "group" else chord(header, task.s())).delay()

    send()
    with pytest.raises(OverloadedError):
        send()
    assert len(queued(pool, "gpu.narrow")) == 5


def test_a_later_step_is_never_refused(pool):
    shop = pool.module
    for n in range(2):
        shop.limited.delay(n)
    chain(shop.echo.s(1), shop.limited.s()).delay()
    until(lambda: len(queued(pool, "gpu.narrow")) == 3)


@pytest.fixture
def route(pool):
    def route(routes):
        pool.module.app.conf.task_routes = routes
        pool.module.app.amqp.flush_routes()
        pool.module.app.amqp.router = pool.module.app.amqp.Router()

    yield route
    route(None)


def test_a_routes_priority_counts_and_a_queue_that_no_worker_serves_is_ignored_once_aloud(
    pool, route, caplog
):
    route({"*": {"queue": "default", "priority": 6}})
    for options in ({}, {"priority": 0}):
        pool.module.unserved.apply_async(["a"], **options)
    assert [len(queued(pool, name)) for name in ("gpu.idle\x06\x166", "gpu.idle", "default")] == [1, 1, 0]
    assert sum("queue 'default', which no worker" in record.getMessage() for record in caplog.records) == 1


@pytest.mark.parametrize("queue", ["extra", Queue("extra")])
def test_a_routes_queue_is_used_if_a_worker_of_the_model_serves_it(pool, route, queue):
    route({"*.echo": {"queue": queue}})
    with pool.server.client.monitor() as monitor:
        assert [pool.module.echo.delay(1).get(60), pool.module.echo.infer(2)] == [1, 2]
        commands = (each["command"].split()[:2] for each in monitor.listen())
        pushes = (words[1] for words in commands if words[0] == "LPUSH" and ":bell:" not in words[1])
        assert [next(pushes), next(pushes)] == ["extra"] * 2


def test_the_publish_retry_policy_carries_a_call_over_a_restart_of_redis(site):
    site.redis()
    task = site.app(APP).unserved
    task.delay("a")
    site.server.kill()
    with pytest.raises(BrokerError, match="Check that it is running"):
        task.apply_async(["b"], retry=False)
    threading.Timer(0.2, site.server.start).start()
    task.apply_async(["c"], retry_policy={"max_retries": 600, "interval_max": 0.1, "interval_step": 0.1})
    assert len(queued(site, "gpu.idle")) == 1


def test_with_pickle_and_a_backend_that_is_not_redis_every_way_of_calling_agrees(site):
    site.redis()
    (site.folder / "results").mkdir()
    site.env["SHOP_BACKEND"] = f"file://{site.folder}/results"
    settings = 'task_serializer="pickle", result_serializer="pickle", accept_content=["pickle", "json"]'
    shop = site.app(f"app.conf.update({settings})\n" + APP)
    site.worker("net", env={"C_FORCE_ROOT": "1"})
    values = [Fraction(1, 3), {1, 2}, bytes(50_000), {"__gpuworkers__": 1}]
    assert [shop.echo.delay(value).get(60, interval=0.02) for value in values] == values
    assert list(shop.echo.imap(values)) == values
    assert together(map(shop.echo.ainfer, values)) == values
    assert together(map(shop.echo.acall, values)) == values
    with pytest.raises(DeadlineError):
        shop.unserved.apply_async(["a"], deadline=0.1).get()
    assert type(*together([shop.unserved.using(deadline=0.1).acall("a")])) is DeadlineError
