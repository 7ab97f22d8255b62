"""What is worked out about a call before it is sent, in whichever way."""

from collections.abc import Mapping, Sequence
from typing import Any

from ..declarations import TaskSpec
from ..runtime import Runtime
from ..settings.schema import check_table, parse_deadline

TENANT_CHARACTERS = 256


def checked_deadline(deadline: float | str | None) -> float | None:
    """In seconds. Raises ConfigError."""
    if deadline is None:
        return None
    return float(check_table({"deadline": deadline}, {"deadline": parse_deadline}, "the call")["deadline"])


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
