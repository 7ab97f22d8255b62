"""The rate and time limits that a worker holds its tasks to, and the words for a change of one."""

from typing import Any

from celery.utils.time import rate

TaskLimits = dict[str, float | None]
"""`rate` in calls a second, and `soft` and `hard` in seconds. None is no limit."""

_WORDS = {
    "rate": "rate limit of {:g} a second",
    "soft": "soft time limit of {:g} s",
    "hard": "hard time limit of {:g} s",
}


def limits_of(worker: Any, task_name: str) -> TaskLimits:
    task = worker.app.tasks[task_name]
    return {
        "rate": None if worker.disable_rate_limits else rate(task.rate_limit) or None,
        "soft": task.soft_time_limit or worker.soft_time_limit or None,
        "hard": None if worker.engine.options.solo else task.time_limit or worker.time_limit or None,
    }


def describe_change(task_name: str, before: TaskLimits, after: TaskLimits) -> str:
    """Celery says "set successfully" even where it has removed a limit."""
    removed = [_WORDS[kind].format(old) for kind, old in before.items() if old and not after[kind]]
    in_force = [f"a {_WORDS[kind].format(new)}" for kind, new in after.items() if new]
    now = f"On this worker, {task_name} now has {' and '.join(in_force) or 'no limit'}."
    return " ".join([*(f"The {words} was removed." for words in removed), now])
