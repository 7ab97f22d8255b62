"""A mistaken option is refused with the right name, and an attribute of the user's own is kept."""

import inspect

import pytest
from celery import Celery, Task

from gpuworkers import ConfigError, GpuPool
from gpuworkers.bridge.worker.differences import DIFFERENCES
from gpuworkers.settings.option_names import MODEL_OPTIONS, TASK_OPTIONS, check_task_options
from gpuworkers.settings.schema import MODEL_KEYS
from tests.support.celery_names import AS_UNDER_PREFORK


@pytest.fixture
def gpu():
    pool = GpuPool(Celery("shop", broker="memory://", set_as_current=False))
    pool.model(name="net", memory="1GiB", framework="other")(lambda slot: None)
    return pool


@pytest.mark.parametrize(
    ("typed", "remedy"),
    [
        ("batch_size", "Use batch="),
        ("max_batch_size", "Use batch="),
        ("batch_szie", "Use batch="),
        ("Batch", "Use batch="),
        ("bacth", "Use batch="),
        ("batchsizes", "Use batch_sizes="),
        ("fairby", "Use fair_by="),
        ("maxWait", "Use max_wait="),
        ("batch_wait_timeout_s", "Use max_wait="),
        ("examples", "Use example="),
        ("perpare", "Use prepare="),
        ("prepare_thread", "Use prepare_threads="),
        ("dedline", "Use deadline="),
        ("deadlime", "Use deadline="),
        ("timeout", "Use deadline="),
        ("max_waiting", "Give max_waiting= to @gpu.model"),
        ("num_replicas", "Give replicas= to @gpu.model"),
    ],
)
def test_a_mistaken_option_of_a_task_is_refused_with_the_right_name(gpu, typed, remedy):
    with pytest.raises(ConfigError, match=f"count: {typed}= is not an option of a GPU task. {remedy}"):
        gpu.task(model="net", name="count", **{typed: 32})(lambda model, texts: 1)


@pytest.mark.parametrize(
    "name",
    [
        "owner",
        "host",
        "cast",
        "patch",
        "headline",
        "sample",
        "batch_id",
        "cost_center",
        "max_count",
        "version",
    ],
)
def test_an_attribute_of_the_users_own_reaches_the_task(gpu, name):
    assert getattr(gpu.task(model="net", name="count", **{name: 7})(lambda model: 1), name) == 7


def test_any_name_is_the_users_own_once_the_base_class_declares_it(gpu):
    class Paged(Task):
        batch_size = 10

    assert gpu.task(model="net", name="count", base=Paged, batch_size=32)(lambda model: 1).batch_size == 32


def test_no_option_of_celery_is_taken_for_a_mistake():
    differing = [name for each in DIFFERENCES for name in each.options]
    check_task_options("count", [*dir(Task), *AS_UNDER_PREFORK["options"].split(), *differing], None)


def test_the_tables_keep_up_with_the_decorators():
    named = inspect.signature(GpuPool.task).parameters.keys() - {"self", "model", "bind", "options"}
    assert named <= TASK_OPTIONS.keys()
    assert MODEL_OPTIONS.keys() <= MODEL_KEYS.keys()


@pytest.mark.parametrize(
    ("typed", "remedy"),
    [
        ("max_wait", "Give max_wait= to @gpu.task"),
        ("max_batch_size", "Give batch= to @gpu.task"),
        ("max_queue_size", "Did you mean 'max_waiting'"),
        ("colour", "Choose from"),
    ],
)
def test_a_mistaken_option_of_a_model_is_refused_with_the_right_name(gpu, typed, remedy):
    with pytest.raises(ConfigError, match=remedy):
        gpu.model(name="new", memory="1GiB", framework="other", **{typed: 2})(lambda slot: None)
