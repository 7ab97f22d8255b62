"""Each option, setting, flag and signal of the installed Celery works, or is warned about and documented."""

import inspect
import re
from fnmatch import fnmatchcase
from pathlib import Path

import pytest
from celery import Celery, Task, signals
from celery.app import autoretry
from celery.app import task as task_module
from celery.app.defaults import DEFAULTS
from celery.bin.worker import worker
from celery.utils.dispatch import Signal

from gpuworkers import GpuPool
from gpuworkers.bridge.worker.differences import DIFFERENCES, differences_in_use
from tests.support.celery_names import AS_UNDER_PREFORK

PAGE = Path(__file__).parents[2] / "docs" / "reference" / "celery.md"
KINDS = ("options", "settings", "flags", "signals")


def celerys_task_options():
    """Celery keeps no list of them, so they are gathered from each place that reads one."""
    not_options = {"self", "fun", "options", "request_stack", "from_config"}
    attributes = {
        name
        for name, value in vars(Task).items()
        if not name.startswith("_") and not hasattr(value, "__get__") and not inspect.isclass(value)
    }
    return {
        *attributes,
        *dict(Task.from_config),
        *task_module.extract_exec_options(None),
        *inspect.signature(Celery._task_from_fun).parameters,
        *re.findall(r"options\.get\(\s*'(\w+)'", inspect.getsource(autoretry)),
        *re.findall(
            r"(\w+)=", re.search(r"def inner_create_task_cls\(.*", inspect.getsource(Celery.task))[0]
        ),
    } - not_options


CELERYS = {
    "options": celerys_task_options(),
    "settings": set(DEFAULTS),
    "flags": {"--" + parameter.name.replace("_", "-") for parameter in worker.params},
    "signals": {name for name, value in vars(signals).items() if isinstance(value, Signal)},
}


@pytest.mark.parametrize("kind", KINDS)
def test_every_name_of_celery_is_classified_once(kind):
    classified = [*AS_UNDER_PREFORK[kind].split(), *(n for each in DIFFERENCES for n in getattr(each, kind))]
    assert len(CELERYS[kind]) > 30
    counts = {name: sum(fnmatchcase(name, each) for each in classified) for name in CELERYS[kind]}
    assert {name: count for name, count in counts.items() if count != 1} == {}


def test_the_manual_has_the_same_table():
    def row(difference):
        names = [f"{name}=" for name in difference.options]
        names += [*difference.settings, *difference.flags, *difference.signals]
        return f"| {', '.join(f'`{name}`' for name in names)} | {difference.text} |"

    table = PAGE.read_text().partition("## What differs")[2].partition("\n## ")[0]
    assert [line for line in table.splitlines() if line.startswith("| `")] == list(map(row, DIFFERENCES))


@pytest.fixture
def gpu():
    pool = GpuPool(Celery("shop", broker="memory://", set_as_current=False))
    pool.model(name="net", memory="1GiB", framework="other")(lambda slot: None)
    return pool


def in_use(gpu, flags=None, **options):
    gpu.task(model="net", name="score", **options)(lambda model: None)
    with worker.make_context("worker", [], obj=type("Context", (), {"app": gpu.app})) as context:
        return differences_in_use(gpu.app, ["score"], context.params | (flags or {}))


@pytest.mark.filterwarnings("error")
def test_an_app_that_asks_for_nothing_that_differs_hears_nothing(gpu):
    gpu.app.conf.update(
        task_acks_late=True,
        task_reject_on_worker_lost=True,
        worker_prefetch_multiplier=1,
        worker_concurrency=1,
        worker_max_tasks_per_child=100,
        accept_content=["json", "pickle"],
        broker_connection_max_retries=None,
        broker_transport_options={"global_keyprefix": "shop:"},
    )
    assert in_use(gpu, {"optimization": "fair", "queues": ["extra"]}, acks_late=True, max_retries=1) == []


@pytest.mark.parametrize(
    "options", [{"reject_on_worker_lost": False}, {"shared": True}, {"routing_key": "a"}, {"Strategy": "a:b"}]
)
def test_an_option_that_differs_is_warned_about_where_it_is_given(gpu, options):
    with pytest.warns(UserWarning, match=f"score: {next(iter(options))}= differs") as caught:
        gpu.task(model="net", name="score", **options)(lambda model: None)
    assert [each.filename for each in caught] == [__file__]


@pytest.mark.parametrize(
    ("settings", "flags", "named"),
    [
        ({"worker_prefetch_multiplier": 16}, {}, "worker_prefetch_multiplier."),
        ({}, {"prefetch_multiplier": 16}, "--prefetch-multiplier."),
        ({"worker_concurrency": 8}, {}, "worker_concurrency."),
        ({"worker_pool": "threads"}, {}, "worker_pool."),
        ({"worker_direct": True}, {"exclude_queues": ["a"]}, "worker_direct, --exclude-queues."),
        ({}, {"purge": True}, "--purge."),
        ({"task_protocol": 1}, {}, "task_protocol."),
        ({"broker_connection_max_retries": 3}, {}, "broker_connection_max_retries."),
        ({"broker_transport_options": {"visibility_timeout": 5}}, {}, "broker_transport_options."),
        ({"task_annotations": {"*": {"acks_late": False}}}, {}, "acks_late of score."),
    ],
)
def test_a_worker_names_what_it_was_given_that_differs(gpu, settings, flags, named):
    gpu.app.conf.update(settings)
    (line,) = in_use(gpu, flags)
    assert line.startswith(f"A GPU worker differs in {named}")


def test_a_worker_names_a_handler_that_it_will_never_call_and_an_inherited_option(gpu):
    def handler(**_):
        pass

    signals.task_unknown.connect(handler)
    try:
        lines = in_use(gpu, base=type("Base", (Task,), {"Request": "shop:Request"}))
    finally:
        signals.task_unknown.disconnect(handler)
    assert [line.split(".")[0].rpartition(" in ")[2] for line in lines] == [
        "Request of score",
        "the signal task_unknown",
    ]
