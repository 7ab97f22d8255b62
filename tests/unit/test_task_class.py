"""A GPU task has the base class that an ordinary task of its app would have."""

import abc

import pytest
from celery import Celery, Task

from gpuworkers import GpuPool, GpuTask
from gpuworkers.testing import inline


class Tagged(Task):
    def __call__(self, *args, **kwargs):
        return ["tagged", super().__call__(*args, **kwargs)]


class Abstract(Tagged, abc.ABC):
    pass


class OfOurs(Tagged, GpuTask):
    pass


def declare(app, **options):
    gpu = GpuPool(app)
    gpu.model(name="net", memory="1GiB", framework="other")(lambda slot: 3)
    return gpu, gpu.task(model="net", name="scale", **options)(lambda model, value: model * value)


def make_app(**options):
    return Celery("shop", broker="memory://", backend="cache+memory://", set_as_current=False, **options)


def called(gpu, task):
    assert isinstance(task, GpuTask)
    with inline(gpu):
        return task.delay(2).get()


@pytest.mark.parametrize("task_cls", [Tagged, f"{__name__}:Tagged", Abstract, OfOurs])
def test_the_class_given_to_the_app_is_the_base(task_cls):
    assert called(*declare(make_app(task_cls=task_cls))) == ["tagged", 6]


def test_the_app_may_be_given_its_class_and_configuration_after_the_task_is_declared():
    app = make_app()
    gpu, task = declare(app)
    assert not app.configured
    assert not app.finalized
    app.Task = Tagged
    app.conf.task_track_started = True
    assert called(gpu, task) == ["tagged", 6]
    assert task.track_started


def test_a_task_may_be_declared_after_the_app_is_finalized():
    app = make_app(task_cls=Tagged)
    app.finalize()
    assert called(*declare(app)) == ["tagged", 6]


@pytest.mark.parametrize("base", [Task, GpuTask, type("Plain", (Task,), {}), type("Mixin", (), {})])
def test_a_base_of_its_own_replaces_the_apps_class(base):
    assert called(*declare(make_app(task_cls=Tagged), base=base)) == 6


def test_the_apps_class_may_be_named_as_the_base():
    app = make_app(task_cls=Tagged)
    assert called(*declare(app, base=app.Task)) == ["tagged", 6]


def test_inline_runs_a_map_and_an_errback_as_a_worker_would():
    gpu, scale = declare(make_app())
    heard = []

    @gpu.task(model="net")
    def on_error(model, request, exc, traceback):
        heard.append((request.id, type(exc), model))

    with inline(gpu):
        assert scale.map([1, 2]).delay().get() == [3, 6]
        assert scale.chunks([(1,), (2,), (3,)], 2).delay().get() == [[3, 6], [9]]
        failed = scale.apply_async((None,), link_error=on_error.s())
    assert heard == [(failed.id, TypeError, 3)]
