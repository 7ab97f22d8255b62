"""What is worked out about a call before it is sent, in whichever way."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from ..broker.keys import BULK_PRIORITY
from ..declarations import TaskSpec
from ..errors import ConfigError, DeadlineError
from ..runtime import Runtime
from ..settings.schema import check_table, parse_deadline

TENANT_CHARACTERS = 256


class CallOptions(NamedTuple):
    """What `using` was given."""

    deadline: float | None = None
    priority: int | None = None


class Deadline(NamedTuple):
    """Of a task that this process sent."""

    task: str
    seconds: float
    at: float
    """By the monotonic clock."""


def too_late(name: str, seconds: float | None) -> DeadlineError:
    return DeadlineError(
        f"{name} had no answer within its deadline of {seconds:g} s. If that is common, look at "
        "`gpuworkers status`, and add workers or allow more time."
    )


def is_pickled(task: Any) -> bool:
    return bool(task.serializer == "pickle")


def checked_deadline(deadline: float | str | None) -> float | None:
    """In seconds. Raises ConfigError."""
    if deadline is None:
        return None
    return float(check_table({"deadline": deadline}, {"deadline": parse_deadline}, "the call")["deadline"])


def checked_priority(priority: int | None) -> int | None:
    if priority is not None and (type(priority) is not int or not 0 <= priority <= BULK_PRIORITY):
        raise ConfigError(
            f"priority={priority!r}: give a whole number from 0, which runs first, to {BULK_PRIORITY}."
        )
    return priority


def max_waiting(runtime: Runtime, model: str) -> int | None:
    """The setting, without the cost of checking all the model's others."""
    declared = runtime.models[model]._declared.get("max_waiting")
    limit: int | None = runtime.settings.models.get(model, {}).get("max_waiting", declared)
    return limit


def tenant_of(spec: TaskSpec, args: Sequence[Any], kwargs: Mapping[str, Any]) -> str | None:
    """The call's `fair_by` value as text that can be stored."""
    if spec.fair_by is None:
        return None
    return str(spec.tenant_of(args, kwargs))[:TENANT_CHARACTERS].encode(errors="backslashreplace").decode()
