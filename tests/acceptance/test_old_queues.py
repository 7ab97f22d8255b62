"""Callers with stock Celery go on naming the app's old queue, which may hold tasks of several kinds."""

import json
import signal

import pytest
from celery import Celery
from celery.exceptions import NotRegistered

from gpuworkers import ConfigError
from gpuworkers.broker.inbox import Inbox
from gpuworkers.monitor.route_checks import check_routes
from gpuworkers.settings.schema import MODEL_KEYS, check_table
from gpuworkers.worker.passing_on import PassingOn
from tests.support.rabbitmq import RabbitMq
from tests.support.site import drop_subscriptions
from tests.support.waiting import PATIENCE_SECONDS, until

APP = """
app.conf.task_routes = {"shout": {"queue": "old"}}

@gpu.model(memory="1GiB", framework="other", queues=["old"], replicas={"min": 0, "max": 2})
def speech(slot):
    note("loaded", model="speech")

@gpu.model(memory="1GiB", framework="other")
def vision(slot):
    pass

@gpu.task(model=speech, name="shout", batch=4)
def shout(model, texts):
    return [text.upper() for text in texts]

@gpu.task(model=speech, name="hold")
def hold(model, name):
    note("holding")
    wait_for(name)
    return name

@gpu.task(model=vision, name="flip", bind=True)
def flip(self, model, text):
    if text == "again" and not self.request.retries:
        raise self.retry(countdown=0)
    return text[::-1]

@app.task(name="count", shared=False)
def count(text):
    note("counted")
    return len(text)
"""
ANSWERS = {"shout": "ABC", "flip": "cba", "count": 3}


@pytest.fixture
def stock_caller():
    made = []

    def make(site):
        made.append(Celery(broker=site.env["SHOP_BROKER"], backend=site.server.url, set_as_current=False))
        return made[-1]

    yield make
    for app in made:
        drop_subscriptions(app)
        app.close()


def send(caller, task, text="abc", **options):
    return caller.send_task(task, [text], queue="old", **options)


def tasks_in(site, name):
    return [json.loads(each)["headers"].get("task") for each in site.server.client.lrange(name, 0, -1)][::-1]


def model(site, name):
    return next(each for each in site.status()["models"] if each["name"] == name)


@pytest.mark.parametrize("value", ["old", [""], [1], ["old@fair"], ["a\nb"]])
def test_queues_that_are_not_a_list_of_names_are_refused(value):
    with pytest.raises(ConfigError, match=r"queues: .*name"):
        check_table({"queues": value}, MODEL_KEYS, "model speech")


def test_status_counts_an_old_queue_that_has_no_worker_yet(site, stock_caller):
    site.redis()
    site.app(APP)
    send(stock_caller(site), "shout")
    assert {"name": "old", "model": "speech", "waiting": 1} in site.status()["queues"]
    assert model(site, "speech")["waiting"] == 1


def test_a_sender_with_the_pool_skips_the_old_queue_and_warns_of_no_route(site, caplog):
    site.redis()
    shop = site.app(APP)
    shop.shout.delay("routed")
    shop.hold.apply_async(["named"], queue="old")
    assert tasks_in(site, "gpu.speech") == ["shout", "hold"]
    assert "task_routes" not in caplog.text


def test_a_parked_worker_passes_on_what_is_ahead_of_its_own_task_in_order_and_by_priority(site, stock_caller):
    site.redis()
    site.app(APP)
    caller, broker = stock_caller(site), site.runtime.connect()
    passing_on = PassingOn(site.runtime, Inbox(broker, "holder", "speech", ["old"]))
    for task in ("count", "flip", "celery.chord_unlock"):
        send(caller, task)
    send(caller, "flip", priority=9)
    assert passing_on.queues_to_wake_for() == ["gpu.speech"]
    assert tasks_in(site, "old@ordinary") == ["count", "celery.chord_unlock"]
    assert [len(tasks_in(site, name)) for name in broker.keys.lists("gpu.vision")] == [1, 0, 0, 1]

    for task in ("flip", "shout", "count"):
        send(caller, task)
    assert passing_on.queues_to_wake_for() == ["old", "gpu.speech"]
    assert tasks_in(site, "old") == ["shout", "count"]


@pytest.mark.parametrize("headers", [{"headers": {}}, {"headers": None}, {}])
def test_a_message_of_protocol_1_is_passed_on_however_its_client_writes_no_headers(site, headers):
    site.redis()
    site.app(APP)
    message = json.dumps({"body": "e30=", "content-type": "application/json", "properties": {}, **headers})
    site.server.client.lpush("old", message, '{"not": "a message"}')
    PassingOn(site.runtime, Inbox(site.runtime.connect(), "holder", "speech", ["old"])).queues_to_wake_for()
    assert site.server.client.lrange("old@ordinary", 0, -1) == [message.encode()]


def test_a_task_that_only_the_ordinary_workers_may_have_is_left_to_them(site, stock_caller):
    site.redis()
    site.app(APP)
    send(stock_caller(site), "deployed_since")
    PassingOn(site.runtime, Inbox(site.runtime.connect(), "holder", "speech", ["old"])).queues_to_wake_for()
    assert tasks_in(site, "old@ordinary") == ["deployed_since"]


def test_a_backlog_in_an_old_queue_takes_turns_with_the_models_own_queue(site, stock_caller):
    site.redis()
    site.app(APP)
    caller, broker = stock_caller(site), site.runtime.connect()
    for queue in ["old", "gpu.speech"] * 4:
        caller.send_task("shout", ["abc"], queue=queue)
    broker.redis.zadd(broker.keys("leases"), {"holder": 2**50})
    inbox, homes = Inbox(broker, "holder", "speech", ["old"]), []
    for _ in range(4):
        (tag,) = inbox.exchange([], 1, {}, whole_batch=True, steal=False).messages
        inbox.exchange([tag], 0, {}, whole_batch=True, steal=False)
        homes.append(inbox.queue_of(tag))
    assert homes == ["old", "gpu.speech"] * 2


@pytest.mark.parametrize("queue", ["gpu.speech", "gpu.vision"])
def test_nothing_is_passed_on_from_a_models_own_queue(site, stock_caller, queue):
    site.redis()
    site.app(APP)
    stock_caller(site).send_task("flip", ["abc"], queue=queue)
    inbox = Inbox(site.runtime.connect(), "holder", "speech", ["gpu.vision"])
    assert queue in PassingOn(site.runtime, inbox).queues_to_wake_for()
    assert tasks_in(site, queue) == ["flip"]


@pytest.mark.slow
def test_under_up_an_old_queue_wakes_and_scales_its_model_and_each_task_reaches_its_worker(
    site, stock_caller
):
    site.redis()
    site.app(APP)
    caller = stock_caller(site)
    site.up()
    ordinary = [send(caller, "count") for _ in range(3)]
    assert send(caller, "flip", "again").get(PATIENCE_SECONDS) == "niaga"
    assert tasks_in(site, "old@ordinary") == ["count"] * 3
    assert site.notes("loaded") == []

    mixed = {send(caller, task, compression="zlib"): answer for task, answer in [*ANSWERS.items()] * 10}
    until(lambda: not tasks_in(site, "old"))
    site.start_worker(None, "--pool=solo", "-Q", "old")
    mixed |= {send(caller, task): answer for task, answer in [*ANSWERS.items()] * 10}
    assert [each.get(PATIENCE_SECONDS) for each in (*ordinary, *mixed)] == [3, 3, 3, *mixed.values()]
    assert len(site.notes("counted")) == 23
    assert site.status()["dead_letters"] == 0

    assert isinstance(send(caller, "nonesuch").get(PATIENCE_SECONDS, propagate=False), NotRegistered)
    site.processes[-1].stop()
    held = [send(caller, "hold", "go") for _ in range(20)]
    until(lambda: len({note["pid"] for note in site.notes("holding")}) == 2)
    site.release("go")
    assert {each.get(PATIENCE_SECONDS) for each in held} == {"go"}


@pytest.mark.slow
def test_in_an_app_with_no_ordinary_tasks_an_unknown_one_fails_and_is_kept(site, stock_caller):
    site.redis()
    site.app(APP.partition("@app.task")[0])
    site.start_worker("speech")
    unknown = send(stock_caller(site), "nonesuch")
    assert isinstance(unknown.get(PATIENCE_SECONDS, propagate=False), NotRegistered)
    until(lambda: site.status()["dead_letters"] == 1)


@pytest.mark.slow
def test_a_loaded_worker_passes_on_from_a_queue_that_only_its_flag_names(site, stock_caller):
    site.redis()
    site.app(APP)
    caller, worker = stock_caller(site), site.worker("vision", "-Q", "old")
    *_, own = [send(caller, task) for task in ("shout", "count", "shout", "flip")]
    assert own.get(PATIENCE_SECONDS) == "cba"
    assert (tasks_in(site, "gpu.speech"), tasks_in(site, "old@ordinary")) == (["shout"] * 2, ["count"])
    assert "start an ordinary worker with -Q old@ordinary" in worker.output


@pytest.mark.slow
def test_an_ordinary_worker_forwards_a_gpu_task_whose_own_queue_leads_back_to_it(site, stock_caller):
    site.redis()
    site.app(APP.replace('name="flip"', 'name="flip", queue="old"'))
    send(stock_caller(site), "flip")
    site.start_worker(None, "--pool=solo", "-Q", "old")
    until(lambda: tasks_in(site, "gpu.vision") == ["flip"])


@pytest.mark.slow
def test_a_worker_is_refused_another_models_queue(site):
    site.redis()
    site.write_app(APP.replace('queues=["old"]', 'queues=["gpu.vision"]'))
    worker = site.start_worker("speech")
    assert worker.wait() != 0
    assert "gpu.vision is a queue of model 'vision'" in worker.output


@pytest.mark.slow
def test_an_old_queue_on_rabbitmq_is_served_through_a_kill_and_an_outage_of_redis(site, stock_caller):
    (site.folder / "rabbit").mkdir()
    rabbit = RabbitMq(site.folder / "rabbit")
    try:
        site.env["GPUWORKERS_BROKER_URL"] = (queues := site.redis("--appendonly", "yes")).url
        site.redis()  # The result backend, which stays up.
        site.env["SHOP_BROKER"] = rabbit.url
        site.app(APP + "app.conf.task_create_missing_queues = 'STRICT' not in os.environ")
        caller = stock_caller(site)
        strict = site.start_worker("speech", env={"STRICT": "1"})
        mixed = {send(caller, task, compression="zlib"): answer for task, answer in [*ANSWERS.items()] * 5}
        first = site.worker("speech")
        site.start_worker("vision")
        site.start_worker(None, "--pool=solo")
        assert [each.get(PATIENCE_SECONDS) for each in mixed] == [*mixed.values()]
        assert strict.wait() != 0
        assert "Add it to `task_queues`" in strict.output

        queues.kill()
        caught = [send(caller, "shout", "x") for _ in range(3)]
        until(lambda: "Tasks wait in the queue old" in first.output)
        first.signal(signal.SIGKILL)
        queues.start()
        site.start_worker("speech")
        assert [each.get(PATIENCE_SECONDS) for each in caught] == ["X"] * 3
    finally:
        rabbit.close()


@pytest.mark.slow
def test_what_the_relay_holds_as_rabbitmq_restarts_is_moved_once_and_doctor_sees_what_nobody_takes(
    site, stock_caller
):
    (site.folder / "rabbit").mkdir()
    rabbit = RabbitMq(site.folder / "rabbit")
    try:
        site.env["GPUWORKERS_BROKER_URL"] = (queues := site.redis()).url
        site.env["SHOP_BROKER"] = rabbit.url
        site.app(APP)
        caller, worker = stock_caller(site), site.worker("speech")
        caller.conf.broker_transport_options = {"confirm_publish": True}
        queues.client.config_set("maxmemory", 1)
        for task in ("count", "deployed_since", "flip", "flip"):  # The kill must not catch one on its way.
            send(caller, task, ignore_result=True)
        until(lambda: "Tasks wait in the queue old" in worker.output)
        rabbit.kill()
        until(lambda: "Connection to broker lost" in worker.output)
        rabbit.start()
        queues.client.config_set("maxmemory", 0)
        with caller.connection() as connection:
            send(caller, "shout", connection=connection).get(PATIENCE_SECONDS)
        until(lambda: len(tasks_in(site, "gpu.vision")) >= 2)
        # The check takes as long as the relay's pause between tries, so a second copy would have come.
        until(lambda: any("wait in 'old@ordinary'" in each.message for each in check_routes(site.runtime)))
        assert tasks_in(site, "gpu.vision") == ["flip"] * 2
        assert "start an ordinary worker" in worker.output
    finally:
        rabbit.close()
