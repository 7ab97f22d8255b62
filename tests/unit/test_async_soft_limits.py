"""An async call's soft time limit, in a model process's own `Runner`."""

import asyncio
import pickle

import pytest
from celery import Celery
from celery.exceptions import SoftTimeLimitExceeded

from gpuworkers import GpuPool, Slot
from gpuworkers.bridge.model.tracer import CeleryTracer
from gpuworkers.calls.event_loop import model_loop
from gpuworkers.client.binding import CallOptions, bind
from gpuworkers.model.protocol import Order
from gpuworkers.model.runner import Runner
from gpuworkers.runtime import runtime_of


@pytest.fixture
def outcome(monkeypatch):
    """Gives the error or the value of one call of a function, whose soft limit passes as it waits."""
    monkeypatch.setattr("gpuworkers.model.loop_watch.LoopWatch._run", lambda self: None)
    monkeypatch.setattr("gpuworkers.model.answers.Answers.send", lambda self, work, tags: {})
    gpu = GpuPool(Celery(broker="redis://127.0.0.1:1", set_as_current=False))
    glue, runtime = gpu.model(name="glue", cards=0)(lambda slot: None), runtime_of(gpu.app)
    runtime.loaded["glue"] = None

    def run(function):
        task = gpu.task(model=glue, name="limited")(function)
        slot = Slot(name="glue", gpu=None, memory_limit=1, memory_fraction=None, threads=1)
        runner = Runner(runtime, slot, CeleryTracer(runtime, slot, "host"), lambda *reports: None)
        call = bind(runtime.sender.target(task), CallOptions(), (), {})
        call.mailbox = "mailbox"
        work = runner.read(Order(1, task.name, {"tag": call}, 0.0, 0.02, None))
        model_loop.run_to_end(*runner.join(work, lambda work: None))
        (item,) = work.items["tag"]
        return item.error or item.value

    yield run
    model_loop.close()


async def in_a_group(child):
    async with asyncio.TaskGroup() as group:
        group.create_task(child)


@pytest.mark.parametrize("awaiting", [in_a_group, lambda child: asyncio.wait_for(child, 600), asyncio.gather])
def test_the_tasks_that_a_call_waits_for_have_ended_when_it_sees_the_limit(outcome, awaiting):
    async def limited(_):
        others = asyncio.all_tasks()
        try:
            await awaiting(asyncio.sleep(600))
        except SoftTimeLimitExceeded:
            return len(asyncio.all_tasks() - others), await asyncio.wait_for(asyncio.sleep(0, "on"), 600)

    assert outcome(limited) == (0, "on")


def test_a_limit_that_is_not_caught_is_celerys_own_error(outcome):
    async def limited(_):
        await in_a_group(asyncio.sleep(600))

    assert type(outcome(limited)) is SoftTimeLimitExceeded


def test_a_limit_within_another_error_is_pickled_as_celerys_own(outcome):
    async def limited(_):
        async with asyncio.TaskGroup():
            try:
                await asyncio.sleep(600)
            except SoftTimeLimitExceeded as error:
                raise ValueError(error) from None

    (inner,) = pickle.loads(pickle.dumps(outcome(limited))).exceptions
    assert type(*inner.args) is SoftTimeLimitExceeded
