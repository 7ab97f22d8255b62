"""What we rely on in Celery, kombu and redis-py, and they do not promise. CI runs it on each Celery."""

import json
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace
from unittest import mock

import pytest
import redis
from celery import Celery, current_task, signals, states
from celery._state import _task_stack
from celery.app import trace
from celery.app.task import Context
from celery.exceptions import TaskRevokedError, TimeLimitExceeded
from celery.result import allow_join_result
from celery.worker.consumer import Consumer
from celery.worker.request import Request
from kombu import Connection
from kombu.transport.redis import Transport

from gpuworkers.bridge.connection import open_broker
from gpuworkers.bridge.messages import Stored
from gpuworkers.bridge.results.writer import ResultWriter, chord_state
from gpuworkers.bridge.sending import shortcut
from gpuworkers.bridge.upstream import app as app_steps
from gpuworkers.bridge.upstream import backend as steps
from gpuworkers.bridge.upstream import codecs, requests, sending
from gpuworkers.bridge.upstream.chords import count_parts_once
from gpuworkers.bridge.upstream.current import as_current_task, bare_request, keep_stacks_by_thread
from gpuworkers.bridge.upstream.sockets import with_connection_class
from gpuworkers.bridge.upstream.versions import BEFORE_5_7
from gpuworkers.bridge.worker.celery_parts import ControlOnlyConsumer
from gpuworkers.broker.sockets import socket_of
from gpuworkers.scheduling.blame import ChordState
from tests.support.site import drop_subscriptions


def echo(value):
    return value


@pytest.fixture
def app(server):
    """Stock Celery, with one task."""
    server.client.flushall()
    with Celery(broker=server.url, backend=server.url, set_as_current=False) as made:
        made.echo = made.task(echo, name="echo", shared=False)
        yield made
        drop_subscriptions(made)


def spy(owner, name):
    return mock.patch.object(owner, name, wraps=getattr(owner, name))


def queued(app, server):
    """The one message that has been sent."""
    (raw,) = server.client.lrange("celery", 0, -1)
    return Stored.parse(raw).message({"application/json"})


def test_every_connection_and_backend_is_made_where_we_wrap_it(app):
    made = []
    app_steps.wrap_connections(app, lambda stock, url, **options: made.append(url) or stock(url, **options))
    app_steps.wrap_backends(app, lambda stock: made.append("backend") or stock())
    assert app_steps.backend_made_so_far(app) is None
    app.connection_for_read("memory://read"), app.connection_for_write("memory://write")
    assert app.backend is app_steps.backend_made_so_far(app)
    assert made == ["memory://read", "memory://write", "backend"]


def test_a_tasks_reply_to_is_made_where_we_wrap_it(app):
    stock = app.thread_oid
    app_steps.wrap_reply_addresses(app, lambda uuid: f"our {uuid}")
    step = app.echo.s()
    step.freeze()
    assert step.options["reply_to"] == app.thread_oid == f"our {stock}"


def test_a_backend_goes_through_the_steps_that_we_replace(app):
    backend = app.backend
    request = Context(id="id", errbacks=[app.echo.s()], delivery_info={})
    with (
        spy(backend, steps.STORE) as store,
        spy(backend, steps.BUILD_META) as build,
        spy(backend, steps.CALL_ERRBACKS) as errbacks,
        spy(backend, steps.WAIT_FOR_RESULT) as wait,
    ):
        backend.mark_as_failure("id", KeyError(), "trace", request)
        assert isinstance(app.AsyncResult("id").get(60, propagate=False), KeyError)
    assert store.call_args.args[::2] == ("id", states.FAILURE)
    assert store.call_args.kwargs["request"] is build.call_args.kwargs["request"] is request
    assert errbacks.call_args.args[0] is request
    assert "on_interval" in wait.call_args.kwargs


def test_a_backend_encodes_and_a_message_decodes_by_the_steps_that_we_replace(app):
    with spy(app.backend, steps.ENCODE) as encode:
        assert app.backend.encode([1]) == "[1]"
    encode.assert_called_once_with([1])
    with mock.patch.object(codecs, "read_plain", return_value=["ours"]):
        assert codecs.CeleryMessage(
            b"[]", content_type="application/json", accept={"application/json"}
        ).payload == ["ours"]


def test_a_key_added_to_the_reply_of_rpc_reaches_the_caller(server):
    with Celery(broker="memory://", backend="rpc://", set_as_current=False) as app:
        result = app.send_task("any")
        stock = getattr(app.backend, steps.BUILD_RPC_REPLY)
        setattr(app.backend, steps.BUILD_RPC_REPLY, lambda *args: stock(*args) | {"ours": 1})
        app.backend.mark_as_done(result.id, 2, Context(id=result.id, reply_to=app.thread_oid))
        assert (result.get(60), steps.meta_of(result)["ours"]) == (2, 1)


@pytest.mark.parametrize("state", [states.SUCCESS, states.FAILURE, states.STARTED])
def test_our_writer_stores_what_celery_would_and_for_as_long(app, server, state):
    def stored(backend, task_id):
        value = KeyError(1) if state == states.FAILURE else 1
        backend.store_result(task_id, value, state, request=Context(group="g", parent_id="p"))
        key = backend.get_key_for_task(task_id)
        meta = json.loads(server.client.get(key))
        return meta | {"task_id": "", "date_done": (meta["date_done"] or "")[-6:]}, round(
            server.client.ttl(key), -3
        )

    stock = stored(app.backend, "stock")
    ResultWriter.of(app.backend)
    assert stored(app.backend, "ours") == stock


def return_part(app, place, value):
    request = Context(id=f"part{place}", group="g", group_index=place, chord=app.echo.s())
    app.backend.mark_as_done(request.id, value, request)


def test_a_chords_claim_is_where_we_look_for_it(app):
    seen = []

    def look(**_):
        seen.append(chord_state(app.backend, "g"))

    app.backend.set_chord_size("g", 2)
    return_part(app, 0, 1)
    look()
    signals.before_task_publish.connect(look)
    with spy(app.backend, steps.UNPACK_CHORD_PART) as unpack:
        return_part(app, 1, 2)
    signals.before_task_publish.disconnect(look)
    look()
    sending = ChordState.COUNTING if BEFORE_5_7 else ChordState.CLAIMED
    assert seen == [ChordState.COUNTING, sending, ChordState.SETTLED]
    assert unpack.call_count == 2


@pytest.mark.skipif(BEFORE_5_7, reason="Celery 5.6 makes no claims")
def test_a_chord_whose_claim_has_lapsed_is_abandoned_until_a_part_runs_again(app, server):
    app.backend.set_chord_size("g", 1)
    app.backend.add_to_chord("g", None)
    return_part(app, 0, 1)
    assert chord_state(app.backend, "g") is ChordState.COUNTING
    with (
        mock.patch.object(app.backend, steps.UNPACK_CHORD_PART, side_effect=SystemExit),
        pytest.raises(SystemExit),
    ):
        return_part(app, 1, 2)
    assert chord_state(app.backend, "g") is ChordState.CLAIMED
    server.client.expire(app.backend.get_key_for_group("g", ".c"), 0)
    assert chord_state(app.backend, "g") is ChordState.ABANDONED
    return_part(app, 0, 1)
    assert chord_state(app.backend, "g") is ChordState.SETTLED


def test_a_chords_part_that_runs_twice_with_two_answers_counts_once(app, server):
    count_parts_once(app.backend)
    app.backend.set_chord_size("g", 2)
    return_part(app, 0, 0.1)
    return_part(app, 0, 0.10001)
    assert server.client.llen("celery") == 0
    return_part(app, 1, 2)
    assert queued(app, server).payload[0] in ([[0.1, 2]], [[0.10001, 2]])


DJANGO_CHORD = """
import django
from django.conf import settings
from django.core.management import call_command
settings.configure(
    INSTALLED_APPS=["django_celery_results"],
    DATABASES={"default": {"ENGINE": "django.db.backends.sqlite3", "NAME": ":memory:"}},
)
django.setup()
call_command("migrate", verbosity=0)

from celery import Celery, signals
from celery.app.task import Context
from gpuworkers.bridge.upstream.chords import count_parts_once
app = Celery(broker="memory://", backend="django-db")
@app.task
def echo(value): ...
signals.before_task_publish.connect(lambda body, **_: print(body[0]), weak=False)
count_parts_once(app.backend)
app.backend.apply_chord(("g", [app.AsyncResult("a"), app.AsyncResult("b")]), echo.s())
for part, again in [("a", False), ("a", True), ("b", False)]:
    request = Context(id=part, group="g", chord=echo.s(), delivery_info={"redelivered": again})
    app.backend.mark_as_done(part, part, request)
"""


def test_with_djangos_backend_too_a_part_that_runs_twice_counts_once():
    done = subprocess.run([sys.executable, "-c", DJANGO_CHORD], capture_output=True, text=True)
    assert done.stdout == "(['a', 'b'],)\n", done.stderr


@pytest.mark.parametrize("priority", [0, 2, 3, 9])
def test_kombu_keeps_a_queue_where_and_as_we_read_it(app, server, priority):
    app.conf.broker_transport_options = {"global_keyprefix": "app:"}
    app.echo.apply_async([1], task_id="id", priority=priority)
    message = Stored.parse(server.client.rpop(open_broker(app).keys.list_for("celery", priority))).message(
        None
    )
    assert (message.headers["id"], message.payload[0], message.properties["priority"]) == (
        "id",
        [1],
        priority,
    )


def test_kombu_uses_the_class_of_connection_that_we_give_it_and_that_has_a_socket(server):
    transport = with_connection_class(Transport, lambda stock: type("Ours", (stock,), {}))
    with Connection("127.0.0.1", port=server.port, transport=transport) as connection:
        made = connection.default_channel.pool.get_connection()
        assert (type(made).__name__, socket_of(made).getpeername()[1]) == ("Ours", server.port)
    assert socket_of(redis.Connection()) is None


@pytest.mark.parametrize(
    ("end", "event", "signal", "error"),
    [
        (lambda r: requests.announce_timeout(r, 2), "task-failed", signals.task_failure, TimeLimitExceeded),
        (
            lambda r: requests.announce_revoked(r, "why", terminated=False, signum=None, expired=True),
            "task-revoked",
            signals.task_revoked,
            TaskRevokedError,
        ),
    ],
    ids=["a time limit", "a revoke"],
)
def test_an_ending_that_we_decide_on_is_stored_and_announced_once(app, server, end, event, signal, error):
    requests.show_wrapped_errors()
    result, events, heard = app.echo.delay(1), mock.Mock(), []

    def hear(**_):
        heard.append(1)

    request = Request(queued(app, server), app=app, eventer=events)
    request.request_dict["ours"] = 1
    signal.connect(hear)
    with spy(app.backend, steps.STORE) as store:
        end(request)
    signal.disconnect(hear)
    assert isinstance(result.result, error)
    assert store.call_args.kwargs["request"].ours == 1
    (sent,) = events.send.call_args_list
    assert (sent.args, heard) == ((event,), [1])
    assert "ExceptionWithTraceback" not in str(sent)


def test_a_pools_description_is_in_its_info():
    class Pool(requests.DescribedPool):
        def describe(self):
            return {"model": "net"}

    assert {"model": "net", "max-concurrency": 1}.items() <= Pool(limit=1).info.items()


def test_what_our_consumer_overrides_is_there_to_override():
    ours = [name for name in vars(ControlOnlyConsumer) if not name.startswith("_")]
    assert [name for name in ours if not hasattr(Consumer, name)] == []


def test_a_result_can_be_told_of_its_ending_and_raises_its_parents(app):
    first = app.AsyncResult("first")
    second = app.AsyncResult("second", parent=first)
    sending.tell_result(first, {"status": states.STARTED, "result": None})
    assert steps.is_waiting(first)
    error = app.backend.prepare_exception(KeyError(1))
    sending.tell_result(first, {"status": states.FAILURE, "result": error, "traceback": None})
    assert not steps.is_waiting(first)
    with pytest.raises(KeyError):
        steps.raise_parent_error(second)


def test_a_result_that_is_told_quietly_keeps_its_promise_for_later_unless_that_has_callbacks(app):
    ending = {"status": states.SUCCESS, "result": 1}
    for callbacks in range(3):
        result, heard = app.AsyncResult("id"), []
        for _ in range(callbacks):
            result.on_ready.then(heard.append)
        sending.tell_result(result, {"status": states.STARTED, "result": None}, quietly=True)
        assert steps.is_waiting(result)
        sending.tell_result(result, ending, quietly=True)
        assert (result.get(), result.on_ready.ready) == (1, bool(callbacks))
        sending.fulfil(result)
        assert (result.on_ready.ready, heard) == (True, [result] * callbacks)


@pytest.mark.parametrize("weak", [False, True])
def test_a_result_is_untracked_until_celery_waits_for_it(app, weak):
    result = app.AsyncResult("id")
    assert steps.is_untracked(app.backend, result)
    app.backend.add_pending_result(result, weak=weak)
    assert not steps.is_untracked(app.backend, app.AsyncResult("another"))
    app.backend.result_consumer.subscribed_to.clear()
    assert not steps.is_untracked(app.backend, result)


def test_a_task_has_no_option_for_sending_that_the_shortcut_does_not_know(app):
    assert set(sending.own_options(app.echo)) == {
        *shortcut._RARE,
        *("queue", "priority", "serializer", "time_limit", "soft_time_limit"),
        *("immediate", "mandatory"),  # The producer drops these.
    }


@pytest.mark.parametrize("change", [None, "task_always_eager", "given"])
@pytest.mark.parametrize(
    ("namespace", "given"),
    [
        (None, "task_always_eager"),
        (None, "CELERY_ALWAYS_EAGER"),
        ("CELERY", "CELERY_TASK_ALWAYS_EAGER"),
        ("CELERY", "CELERY_ALWAYS_EAGER"),
        ("shop", "shop_task_always_eager"),
    ],
)
def test_a_setting_is_found_under_the_name_and_in_the_layer_that_celery_would_take(namespace, given, change):
    app = Celery(set_as_current=False)
    app.config_from_object(SimpleNamespace(**{given: "configured"}), namespace=namespace)
    assert app_steps.setting(app, "task_always_eager") == app.conf.task_always_eager
    if change:
        app.conf[given if change == "given" else change] = "changed"
    assert app_steps.setting(app, "task_always_eager") == app.conf.task_always_eager


def test_waiting_for_a_result_can_be_forbidden(app):
    with allow_join_result():  # Which puts the flag back.
        app_steps.forbid_waiting_for_results()
        with pytest.raises(RuntimeError, match="Never call"):
            app.AsyncResult("id").get(0.01)


def test_a_task_can_be_made_the_current_one(app):
    with as_current_task(app.echo, Context(id="id")):
        assert (current_task.name, current_task.request.id) == ("echo", "id")
    assert not current_task


def test_leaving_the_current_task_restores_the_outer_one_and_celery_can_use_the_stacks_afterwards(app):
    with as_current_task(app.echo, Context(id="outer")):
        with as_current_task(app.echo, Context(id="inner")):
            assert app.echo.request.id == "inner"
        assert (current_task.name, app.echo.request.id) == ("echo", "outer")
    assert (app.current_worker_task, app.echo.request.id) == (None, None)
    assert app.echo.apply([1]).get() == 1
    assert (bool(current_task), len(app.echo.request_stack)) == (False, 0)


def test_stacks_that_are_kept_by_thread_serve_a_tracer_on_any_thread(app, monkeypatch):
    @app.task(bind=True, shared=False)
    def own_id(self):
        with ThreadPoolExecutor(1) as other:
            return self.request.id, current_task.name, other.submit(lambda: self.request.id).result()

    monkeypatch.setattr(_task_stack, "_local", _task_stack._local)
    keep_stacks_by_thread([own_id])
    tracer = trace.build_tracer(own_id.name, own_id, app=app, eager=True)
    with ThreadPoolExecutor(1) as thread:
        assert thread.submit(tracer, "one", (), {}, {"id": "one"}).result().retval == (
            "one",
            own_id.name,
            None,
        )
    assert tracer("two", (), {}, {"id": "two"}).retval == ("two", own_id.name, None)
    assert (app.current_worker_task, len(own_id.request_stack)) == (None, 0)


def test_a_bare_request_is_one_that_celery_would_make_of_an_id():
    ours, stock = bare_request("id"), Context(id="id")
    names = [name for name in dir(stock) if not name.startswith("_") and not callable(getattr(stock, name))]
    assert {name: getattr(ours, name) for name in names} == {name: getattr(stock, name) for name in names}
    assert ours.children is not bare_request("other").children


@pytest.mark.parametrize("headers", [None, {"ours": 1}])
def test_we_find_the_headers_of_a_request_that_celery_would(app, server, headers):
    app.echo.apply_async([1], headers=headers, time_limit=5, compression="zlib")
    request = Request(queued(app, server), app=app).request_dict | {"headers": None}
    for each in (request, request | {"headers": {"given": 2}}, {"id": "id"}):
        assert requests.with_own_headers(dict(each))["headers"] == Context(each).headers
    assert Context(requests.with_own_headers(request)).headers == headers


def test_the_tracer_formats_a_result_with_the_function_that_we_replace(app):
    with mock.patch.object(trace, "saferepr", return_value="ours"):
        assert trace.build_tracer("echo", app.echo, app=app)("id", [1], {}, {"id": "id"}).retstr == "ours"
