"""In a backlog, a quick unbatched call's success is written while the next call runs."""

import pickle
import time

import pytest
from celery import Celery
from celery.app import trace

from gpuworkers import GpuPool, Slot
from gpuworkers.bridge.model import hooks, tracer
from gpuworkers.calls.call import Call
from gpuworkers.model.protocol import Finished, Order, OutcomeKind
from gpuworkers.model.runner import Runner
from gpuworkers.runtime import runtime_of
from tests.support.redis_server import RedisServer
from tests.support.site import drop_subscriptions
from tests.support.waiting import PATIENCE_SECONDS, until

SLOT = Slot(name="net", gpu=None, memory_limit=2**30, memory_fraction=None, threads=1)
NEXT_STEP = {"task": "next", "args": [], "kwargs": {}, "options": {}}
APP = """
@gpu.model(memory="1GiB", framework="other")
def net(slot): ...

@gpu.task(model=net)
def echo(model, number):
    if number < 0:
        os.kill(os.getpid(), signal.SIGKILL)
    return number
"""


class Bench:
    """A runner in this process, whose stages the test takes in turn."""

    def __init__(self, app, **options):
        gpu, self.app, self.reports = GpuPool(app), app, []
        model = gpu.model(name="net", memory="1GiB", framework="other")(lambda slot: None)
        gpu.task(model=model, name="invert", shared=False, **options)(lambda model, number: 1 / number)
        runtime = runtime_of(app)
        runtime.loaded["net"] = None
        celerys = tracer.CeleryTracer(runtime, SLOT, "host")
        self.runner = Runner(runtime, SLOT, celerys, lambda *reports: self.reports.extend(reports))

    def run(self, number=2, *, is_idle=False, **request):
        """Whether anything is left for `finish`."""
        request |= {"id": "id", "args": [number], "kwargs": {}, "delivery_info": {}}
        call = Call(task="invert", rows=[pickle.dumps(request)], sent=time.monotonic())
        self.work = self.runner.read(Order(1, "invert", {"tag": call}, 0.0, None, None))
        return self.runner.run(self.work, is_idle=is_idle)

    def seen(self):
        """The stored state, and the endings that the worker has been told of."""
        endings = [each.outcomes["tag"].kind for each in self.reports if isinstance(each, Finished)]
        return self.app.backend.get_task_meta("id", cache=False)["status"], endings


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    made = RedisServer(tmp_path_factory.mktemp("redis"))
    yield made
    made.kill()


@pytest.fixture
def app(server, monkeypatch):
    server.client.flushall()
    monkeypatch.setattr(tracer, "QUICK_WORK_SECONDS", PATIENCE_SECONDS)
    monkeypatch.setattr(hooks, "_ENDING_SIGNALS", ())  # Other tests' apps may have left receivers.
    monkeypatch.setattr(trace, "saferepr", trace.saferepr)  # The tracer replaces it.
    with Celery(broker=server.url, backend=server.url, set_as_current=False) as made:
        yield made
        drop_subscriptions(made)


def test_the_worker_hears_of_a_deferred_success_only_once_it_is_stored(app):
    bench = Bench(app)
    assert bench.run()
    assert bench.seen() == ("PENDING", [])
    bench.runner.finish(bench.work)
    assert bench.seen() == ("SUCCESS", [OutcomeKind.SUCCEEDED])
    assert app.backend.get_result("id") == 0.5


@pytest.mark.parametrize(
    ("options", "call"),
    [
        ({}, {"is_idle": True}),
        ({}, {"chain": [NEXT_STEP]}),
        ({}, {"callbacks": [NEXT_STEP]}),
        ({}, {"chord": NEXT_STEP, "group": "group", "group_index": 0}),
        ({"on_success": lambda *_: None}, {}),
    ],
    ids=["no backlog", "a chain", "a link", "a chord", "a handler"],
)
def test_a_success_that_something_follows_on_is_stored_at_once(app, options, call):
    bench = Bench(app, **options)
    assert not bench.run(**call)
    assert bench.seen() == ("SUCCESS", [OutcomeKind.SUCCEEDED])


def test_a_slow_calls_success_is_stored_at_once(app, monkeypatch):
    monkeypatch.setattr(tracer, "QUICK_WORK_SECONDS", 0)
    bench = Bench(app)
    assert not bench.run()
    assert bench.seen() == ("SUCCESS", [OutcomeKind.SUCCEEDED])


def test_a_failure_is_stored_at_once(app):
    bench = Bench(app)
    assert not bench.run(0)
    assert bench.seen() == ("FAILURE", [OutcomeKind.FAILED])


def test_a_deferred_success_that_redis_refuses_is_not_acknowledged(app, server):
    bench = Bench(app)
    assert bench.run()
    server.client.lpush(key := app.backend.get_key_for_task("id"), "of another type")
    bench.runner.finish(bench.work)
    server.client.delete(key)
    assert bench.seen() == ("PENDING", [OutcomeKind.UNSTORED])


@pytest.mark.slow
def test_a_crash_amid_a_backlog_of_quick_calls_fails_only_the_call_at_fault(site):
    site.redis()
    shop = site.app(APP)
    results = {number: shop.echo.delay(number) for number in [*range(100), -1, *range(100, 200)]}
    site.worker("net")
    assert isinstance(results.pop(-1).get(4 * PATIENCE_SECONDS, propagate=False), Exception)
    assert [each.get(PATIENCE_SECONDS) for each in results.values()] == [*range(200)]
    assert until(lambda: site.server.client.hlen("gpuworkers:1:dead")) == 1
