"""A plain `delay` passes over Celery's own steps only where nobody could tell. No test here has a worker."""

import asyncio
import functools
import gc
import json
import weakref
from contextlib import contextmanager
from unittest import mock

import numpy as np
import pytest
from celery import Celery, Task, signals
from celery.app.task import Context
from celery.result import ResultSet
from kombu.exceptions import EncodeError

from gpuworkers import GpuPool
from gpuworkers.bridge.sending.shortcut import Shortcut
from gpuworkers.bridge.sending.task import GpuTask
from gpuworkers.bridge.upstream.current import as_current_task
from gpuworkers.runtime import runtime_of
from tests.support.site import drop_subscriptions
from tests.support.waiting import PATIENCE_SECONDS

pytestmark = pytest.mark.filterwarnings(
    "ignore::celery.exceptions.CDeprecationWarning", "ignore:.* differs for a GPU task"
)


@pytest.fixture
def declare(server, monkeypatch):
    """Makes an app with one GPU task, and returns the task."""
    server.client.flushall()
    for each in (signals.before_task_publish, signals.after_task_publish, signals.task_sent):
        monkeypatch.setattr(each, "receivers", [])  # Whatever earlier tests have left connected.
    apps = []

    def declare(settings=None, namespace=None, before_the_pool=lambda app: None, **options):
        apps.append(app := Celery("shop", broker=server.url, backend=server.url, set_as_current=False))
        app.config_from_object(dict(settings or {}), namespace=namespace)
        before_the_pool(app)
        gpu = GpuPool(app)

        @gpu.model(memory="1GiB", framework="other", queues=["old"])
        def net(slot):
            pass

        @gpu.task(model=net, name="echo", **options)
        def echo(model, value, tenant="anyone"):
            return value

        return app.tasks["echo"]

    yield declare
    for app in apps:
        drop_subscriptions(app)
        app.close()


@contextmanager
def shortcuts():
    with mock.patch.object(Shortcut, "send", autospec=True, side_effect=Shortcut.send) as send:
        yield send


def closed():
    return mock.patch.object(Shortcut, "is_open", return_value=False)


def sent(server, task, args=("text",), kwargs=None, **options):
    """Where a call's message went, what it holds but for the time, and what its caller got."""
    server.client.flushall()
    result = task.apply_async(args, kwargs, task_id="id", **options)
    lists = server.client.scan_iter(_type="list")
    (queue,) = {name for name in lists if b'"body"' in server.client.lindex(name, 0)}
    message = json.loads(server.client.rpop(queue))
    headers, properties = message["headers"], message["properties"]
    sent_at = headers.pop("gpuworkers_sent")
    headers["gpuworkers_deadline"] = round(headers.get("gpuworkers_deadline", sent_at) - sent_at, 3)
    assert properties.pop("delivery_tag").startswith("id-")
    for name in ("argsrepr", "kwargsrepr"):  # Celery repeats these headers among the properties.
        properties.pop(name, None)
    return queue, message, type(result), result.id, result.ignored


class Undecodable:
    def __repr__(self):
        return "<\udcff>"


SAME = {
    "plain": {},
    "by name": {"call": {"args": None, "kwargs": {"value": [1, None], "tenant": "b"}}},
    "a list": {"call": {"args": [{"a": b"\xff"}]}},
    "rare values": {"call": {"args": [["żółw 🐢", "\udcff", float("nan"), 2**100, np.eye(2)]]}},
    "a repr that is not UTF-8": {"options": {"serializer": "pickle"}, "call": {"args": [Undecodable()]}},
    "the call's priority": {"options": {"priority": 6}, "call": {"priority": 2}},
    "the call's priority 0": {"options": {"priority": 6}, "call": {"priority": 0}},
    "the call's deadline": {"options": {"deadline": 5}, "call": {"deadline": "2m"}},
    "priority": {"options": {"priority": 6}},
    "deadline": {"options": {"deadline": 5}},
    "queue": {"options": {"queue": "elsewhere"}},
    "an old queue": {"options": {"queue": "old"}},
    "limits": {"options": {"time_limit": 9, "soft_time_limit": 0.5}},
    "a limit from numpy": {"options": {"time_limit": np.float64(9)}},
    "ignore_result": {"options": {"ignore_result": True}},
    "pickle": {"options": {"serializer": "pickle"}},
    "fair_by": {"options": {"fair_by": "tenant"}},
    "cost": {"options": {"batch": 4, "cost": lambda value, **_: np.float64(3), "max_cost": 9}},
    "routes": {"settings": {"task_routes": {"ec*": {"queue": "gpu.net", "priority": 3}}}},
    "annotations": {"settings": {"task_annotations": {"*": {"priority": 4, "time_limit": 7}}}},
    "defaults": {
        "settings": {
            "task_default_priority": 5,
            "task_default_queue": "other",
            "task_default_delivery_mode": "transient",
            "task_compression": "zlib",
            "task_serializer": "pickle",
            "task_ignore_result": True,
            "task_publish_retry": False,
        }
    },
    "old names": {"settings": {"CELERY_MESSAGE_COMPRESSION": "zlib", "CELERY_TASK_SERIALIZER": "pickle"}},
    "a namespace": {"settings": {"SHOP_TASK_COMPRESSION": "zlib"}, "namespace": "SHOP"},
}


@pytest.mark.parametrize("case", SAME.values(), ids=list(SAME))
def test_the_shortcuts_message_and_result_are_celerys(server, declare, case):
    task = declare(case.get("settings"), case.get("namespace"), **case.get("options", {}))
    with shortcuts() as taken:
        ours = sent(server, task, **case.get("call", {}))
        with closed():
            celerys = sent(server, task, **case.get("call", {}))
    assert ours == celerys
    assert taken.call_count == 1


@pytest.mark.parametrize("args", [(), (1, 2, 3), ({"a set"},), "text"], ids=str)
def test_the_shortcuts_errors_are_celerys(declare, args):
    task = declare()
    with pytest.raises((TypeError, EncodeError)) as ours:
        task.apply_async(args)
    with closed(), pytest.raises(ours.type) as celerys:
        task.apply_async(args)
    assert repr(ours.value) == repr(celerys.value)


def test_delay_and_acall_take_the_shortcut(declare):
    task = declare()
    with shortcuts() as taken:
        task.delay(1)
        with mock.patch.object(task.app.AsyncResult, "aget", return_value=2):
            assert asyncio.run(task.using(deadline=600, priority=1).acall(2)) == 2
    assert taken.call_count == 2


class Shadowed(Task):
    def shadow_name(self, args, kwargs, options):
        return "shadow"


LEFT_TO_CELERY = {
    "a call's option": {"call": {"countdown": 1}},
    "a priority as text": {"call": {"priority": "3"}},
    "expires": {"options": {"expires": 60}},
    "compression": {"options": {"compression": "zlib"}},
    "delivery_mode": {"options": {"delivery_mode": 1}},
    "an exchange": {"options": {"exchange": "tasks", "routing_key": "echo"}},
    "shadow_name": {"options": {"base": Shadowed}},
    "task-sent": {"settings": {"task_send_sent_event": True}},
    "task-sent by its old name": {"settings": {"CELERY_SEND_TASK_SENT_EVENT": True}},
    "protocol 1": {"settings": {"task_protocol": 1}},
    "a router": {"settings": {"task_routes": [lambda name, args, kwargs, options, task: None]}},
}


@pytest.mark.parametrize("case", LEFT_TO_CELERY.values(), ids=list(LEFT_TO_CELERY))
def test_what_the_shortcut_would_miss_closes_it(server, declare, case):
    task = declare(case.get("settings"), **case.get("options", {}))
    with shortcuts() as taken:
        for _ in range(2):  # A setting is looked up differently the second time.
            task.apply_async([1], **case.get("call", {}))
    assert not taken.called
    assert sum(map(server.client.llen, server.client.scan_iter("gpu.net*", _type="list"))) == 2


def test_limits_that_celery_refuses_are_still_refused(declare):
    with pytest.raises(ValueError, match="soft_time_limit"):
        declare({"task_annotations": {"*": {"time_limit": 1, "soft_time_limit": 2}}}).delay(1)


@pytest.mark.parametrize("name", ["before_task_publish", "after_task_publish", "task_sent"])
def test_a_receiver_that_is_connected_after_the_first_call_closes_it(declare, name):
    task = declare()
    with shortcuts() as taken:
        task.delay(1)
        getattr(signals, name).connect(lambda **_: None, weak=False)
        task.delay(2)
    assert taken.call_count == 1


@pytest.mark.parametrize("how", ["wraps", "autospec"])
@pytest.mark.parametrize(
    ("owner", "name"),
    [
        (lambda _: Task, "apply_async"),
        (lambda _: Celery, "send_task"),
        (lambda app: app, "send_task"),
        (lambda app: app.amqp, "create_task_message"),
        (lambda app: app.amqp, "send_task_message"),
    ],
    ids=["Task.apply_async", "Celery.send_task", "app.send_task", "create_message", "send_message"],
)
def test_a_patch_that_is_made_after_the_first_call_sees_the_next(declare, owner, name, how):
    task, seen = declare(), []
    task.delay(1)
    stock = getattr(owner(task.app), name)

    @functools.wraps(stock)
    def patch(*args, **options):
        seen.append(True)
        return stock(*args, **options)

    replacement = patch if how == "wraps" else mock.create_autospec(lambda *_, **__: None, side_effect=patch)
    with mock.patch.object(owner(task.app), name, replacement):
        task.delay(2)
    assert seen == [True]


def test_a_patch_that_is_older_than_the_pool_sees_each_call(declare):
    send_task = mock.Mock()
    declare(before_the_pool=lambda app: setattr(app, "send_task", send_task)).delay(1)
    assert send_task.call_count == 1


def test_a_worker_never_takes_it_since_its_sends_wait_out_an_outage(declare):
    task = declare()
    runtime_of(task.app).in_ordinary_worker = True
    with shortcuts() as taken:
        task.delay(1)
    assert not taken.called


def test_a_call_from_within_a_task_is_its_child(server, declare):
    task = declare()
    with as_current_task(task, Context(id="parent", called_directly=False)):
        _, message, *_ = sent(server, task)
    assert message["headers"]["parent_id"] == "parent"


def test_an_ordinary_task_that_only_has_our_class_goes_to_its_own_queue(server, declare):
    def ordinary():
        pass

    declare().app.task(ordinary, base=GpuTask, shared=False).delay()
    assert server.client.llen("celery") == 1


def finished(task, value):
    result = task.delay(value)
    task.app.backend.mark_as_done(result.id, value)
    return result


def get(result):
    return result.get(PATIENCE_SECONDS)


def aget(result):
    return asyncio.run(result.aget(PATIENCE_SECONDS))


def test_a_result_is_freed_without_the_collector(declare):
    task = declare()
    gc.disable()
    try:
        result = finished(task, 1)
        assert get(result) == 1
        left = weakref.ref(result)
        del result
        assert left() is None
    finally:
        gc.enable()


@pytest.mark.parametrize("wait", [get, aget])
@pytest.mark.parametrize("when", ["then before", "on_ready before", "then after"])
def test_a_results_callback_is_called_once(declare, wait, when):
    result, heard = finished(declare(), 1), []
    if when != "then after":
        (result if when == "then before" else result.on_ready).then(heard.append)
    assert wait(result) == 1
    if when == "then after":
        result.then(heard.append)
    assert heard == [result]


@pytest.mark.parametrize("is_group", [False, True], ids=["ResultSet", "GroupResult"])
def test_results_that_have_been_read_can_still_be_joined_with_others(declare, is_group):
    task, heard = declare(), []
    results = [finished(task, value) for value in range(3)]
    assert [get(each) for each in results[:2]] == [0, 1]
    joined = task.app.GroupResult("group", results) if is_group else ResultSet(results, app=task.app)
    joined.then(lambda *_: heard.append(True))
    assert (get(joined), heard) == ([0, 1, 2], [True])
