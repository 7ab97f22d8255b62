"""Every task option, setting, worker flag and signal of Celery, by whether a GPU task differs in it.

The comparison is with an ordinary task under the prefork pool. docs/reference/celery.md has the same table,
and a test fails when Celery has a name that is neither there nor in tests/support/celery_names.py.
"""

import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from celery import Task, signals
from celery.app.defaults import DEFAULTS


class Difference(NamedTuple):
    text: str
    options: Sequence[str] = ()
    settings: Sequence[str] = ()
    flags: Sequence[str] = ()
    signals: Sequence[str] = ()
    matters: Callable[[Any], bool] = bool
    """Whether to warn of a value that is not Celery's default. A signal's value is True."""


def _never(_: Any) -> bool:
    return False


def _if_off(value: Any) -> bool:
    return value is False


def _always(_: Any) -> bool:
    return True


DIFFERENCES = (
    Difference(
        "A call is acknowledged once its result is stored, whatever this says.",
        options=["acks_late"],
        settings=["task_acks_late"],
        matters=_if_off,
    ),
    Difference(
        "A call whose model process dies always runs again, and becomes a dead letter if it goes on killing "
        "it.",
        options=["reject_on_worker_lost"],
        settings=["task_reject_on_worker_lost"],
        matters=_if_off,
    ),
    Difference(
        "A call whose model process dies runs again at once, and that is not one of its retries.",
        options=["retry_on_worker_lost"],
        settings=["task_retry_on_worker_lost"],
    ),
    Difference(
        "A GPU task belongs to one app. Import it from there.",
        options=["shared"],
    ),
    Difference(
        "The worker reads its messages itself. Use the signal `task_received`.",
        options=["Strategy"],
        settings=["worker_consumer"],
    ),
    Difference(
        "The class is used, but `execute` and `execute_using_pool` are not called, and `on_failure` gets "
        "only the text of what the function raised. Use the task's own `on_failure`.",
        options=["Request"],
    ),
    Difference(
        "It is passed over, and the call goes to its model's queue. Use `queue=`, and `-Q` on the workers.",
        options=["exchange", "routing_key"],
    ),
    Difference(
        "A route's priority counts, but its queue only if it is in the model's `queues` or a worker's `-Q`.",
        settings=["task_routes"],
        matters=_never,  # The sender warns, since only it knows the route of a call.
    ),
    Difference(
        "A GPU worker always serves its model's queues, and `-Q` adds to them.",
        flags=["--queues"],
        matters=_never,
    ),
    Difference(
        "A GPU worker serves only its model's queues and those that `queues` or `-Q` names. Use those.",
        settings=["worker_direct"],
        flags=["--exclude-queues"],
    ),
    Difference(
        "Nothing is purged. Use `celery purge -Q gpu.MODEL`.",
        flags=["--purge"],
    ),
    Difference(
        "A GPU worker has one model process. For more, set the model's `replicas`. Of the flags, it takes "
        "only `--concurrency=1` and `--pool=solo`.",
        settings=["worker_concurrency", "worker_autoscaler", "worker_pool"],
        flags=["--concurrency", "--autoscale", "--pool"],
        matters=lambda value: isinstance(value, int | str) and value not in (0, 1, "1", "solo"),
    ),
    Difference(
        "A GPU worker fetches the next batch and no more, and countdowns wait in Redis. Use `batch=`.",
        settings=[
            *("worker_prefetch_multiplier", "worker_disable_prefetch", "worker_eta_task_limit"),
            *("worker_enable_prefetch_count_reduction", "worker_pool_putlocks"),
        ],
        flags=["--prefetch-multiplier", "--disable-prefetch", "--optimization"],
        matters=lambda value: value not in (1, "fair", "default"),  # These ask for what it does anyway.
    ),
    Difference(
        "A model process is always freshly executed, and its death is seen at once. To bound its start, set "
        "the model's `load_timeout`.",
        settings=["worker_pool_start_method", "worker_proc_alive_timeout", "worker_lost_wait"],
        flags=["--pool-start-method"],
        matters=lambda value: value not in ("fork", "spawn"),
    ),
    Difference(
        "The model process is replaced after the batch that leaves it above the limit. A limit that it is "
        "above as soon as it has loaded is passed over, with a warning.",
        settings=["worker_max_memory_per_child"],
        flags=["--max-memory-per-child"],
        matters=_never,
    ),
    Difference(
        "SIGTERM finishes the running batch, and SIGQUIT hands it back at once. Use SIGTERM.",
        settings=["worker_soft_shutdown_timeout", "worker_enable_soft_shutdown_on_idle"],
    ),
    Difference(
        "A GPU worker waits out an outage for as long as it lasts. Use `gpuworkers probe` to have it "
        "restarted.",
        settings=["broker_connection_retry", "broker_connection_max_retries", "broker_channel_error_retry"],
        matters=lambda value: value is False or (type(value) is int and value > 0),
    ),
    Difference(
        "Nothing is cancelled when a connection is lost. A call is handed on only if its worker's lease "
        "runs out.",
        settings=["worker_cancel_long_running_tasks_on_connection_loss"],
    ),
    Difference(
        "`visibility_timeout` does not apply to GPU queues. A call is held for as long as its worker lives.",
        settings=["broker_transport_options"],
        matters=lambda options: "visibility_timeout" in (options or ()),
    ),
    Difference(
        "GPU queues take only protocol 2, and make a dead letter of any other message. Remove the setting.",
        settings=["task_protocol"],
    ),
    Difference(
        "Arguments are described briefly, with arrays by their shape. Pass `argsrepr=` and `kwargsrepr=`.",
        settings=["task_repr_maxlevels"],
        matters=_always,
    ),
    Difference(
        "What a task prints goes to the worker's standard error, and what it logs has no colour. To reach "
        "the log file, use `logging`.",
        settings=["worker_redirect_stdouts", "worker_redirect_stdouts_level", "worker_log_color"],
        flags=["--logfile"],
    ),
    Difference(
        "It is sent in the worker, and again in each model process, with `model_process=True`.",
        signals=["user_preload_options", "celeryd_init", "worker_init", "celeryd_after_setup"],
        matters=_never,
    ),
    Difference(
        "It is not sent, since a model process inherits nothing that would need closing. Use "
        "`worker_process_init`.",
        signals=["worker_before_create_process"],
    ),
    Difference(
        "It is not sent. Such a message fails, and is kept. Use `gpuworkers dead`.",
        signals=["task_unknown", "task_rejected"],
    ),
)

_FLAGS_OF_SETTINGS = {
    "--concurrency": "worker_concurrency",
    "--prefetch-multiplier": "worker_prefetch_multiplier",
}
"""Celery fills these in from the setting where they are not given."""


def warn_of_options(task: str, options: Mapping[str, Any]) -> None:
    """Where a task is declared. The warning points at the caller's caller."""
    for difference in DIFFERENCES:
        for name in options.keys() & difference.options:
            if _option_matters(difference, name, options[name]):
                warnings.warn(f"{task}: {name}= differs for a GPU task. {difference.text}", stacklevel=3)


def differences_in_use(app: Any, tasks: Sequence[str], flags: Mapping[str, Any]) -> list[str]:
    """A line for each difference that a worker's settings, flags, signal handlers or tasks run into."""
    return [
        f"A GPU worker differs in {', '.join(names)}. {difference.text}"
        for difference in DIFFERENCES
        if (names := list(_names_in_use(difference, app, tasks, flags)))
    ]


def _names_in_use(
    difference: Difference, app: Any, tasks: Sequence[str], flags: Mapping[str, Any]
) -> Iterator[str]:
    for name in difference.settings:
        if name in DEFAULTS and (value := app.conf[name]) != DEFAULTS[name] and difference.matters(value):
            yield name
    for flag in difference.flags:
        value = flags.get(flag.removeprefix("--").replace("-", "_"))
        is_given = value and not (flag in _FLAGS_OF_SETTINGS and value == app.conf[_FLAGS_OF_SETTINGS[flag]])
        if is_given and difference.matters(value):
            yield flag
    for name in difference.signals:
        if getattr(signals, name).receivers and difference.matters(True):
            yield f"the signal {name}"
    # An option may also come from a base class, or from `task_annotations`.
    for name in difference.options:
        for task in tasks:
            if _option_matters(difference, name, getattr(app.tasks[task], name, None)):
                yield f"{name} of {task}"


def _option_matters(difference: Difference, name: str, value: Any) -> bool:
    return bool(value != getattr(Task, name, None)) and difference.matters(value)
