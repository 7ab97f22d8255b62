"""Makes a `Call` of a caller's arguments. It is the one place where they are checked, measured and copied."""

import math
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import msgspec

from ..calls.call import LOWEST_PRIORITY, Call, tenant_digest, variant_digest
from ..calls.parent import parent
from ..calls.values import Serializer, encode
from ..declarations import TaskSpec
from ..errors import ConfigError, DeadlineError
from ..settings.schema import check_table, parse_deadline

TENANT_CHARACTERS = 256
SHORTEST_DEADLINE_SECONDS = 0.001

Args = Sequence[Any]
Kwargs = Mapping[str, Any]

_to_bytes = msgspec.msgpack.encode


class CallOptions(NamedTuple):
    """What `using` was given."""

    deadline: float | None = None
    priority: int | None = None


class Target(NamedTuple):
    """A task as a sender needs to know it. The bridge works it out from the app's settings."""

    spec: TaskSpec
    batch: int
    max_waiting: int | None
    serializer: Serializer
    results: Serializer
    check: Callable[[Args, Kwargs], tuple[Args, Kwargs]]
    """Raises TypeError for arguments that do not fit. It returns them as they are to be sent."""
    route: Callable[[Args, Kwargs], tuple[str, int]]
    """The queue that a call is meant for, and its priority. It does no I/O."""


def bind(target: Target, options: CallOptions, args: Args, kwargs: Kwargs, *, streams: bool = False) -> Call:
    """The call shares nothing with the caller's objects, so the caller may go on to change them."""
    spec, serializer = target.spec, target.serializer
    args, kwargs = target.check(args, kwargs)
    tenant, variant, cost = measure(spec, args, kwargs)
    queue, priority = target.route(args, kwargs)
    call = Call(
        task=spec.name,
        timeout=options.deadline or spec.deadline or math.inf,
        queue=queue,
        priority=priority if options.priority is None else options.priority,
        tenant=tenant,
        variant=variant,
        cost=cost,
        streams=streams,
        content_type=serializer.content_type,
        arity=len(args),
    )
    row = [encode(value, serializer) for value in args]
    if kwargs:
        # Named arguments stay named, since the worker's code may have its parameters in another order.
        shared = {name: encode(value, serializer) for name, value in sorted(spec.keywords(kwargs).items())}
        own = sorted(kwargs.keys() - shared.keys())
        row += [encode(kwargs[name], serializer) for name in own]
        call.names, call.key = (*own, *shared), spec.batch_key(shared)
        call.keywords = _to_bytes(list(shared.values()))
    call.rows = [_to_bytes(row)]
    return call


def inherited(options: CallOptions, spec: TaskSpec) -> CallOptions:
    """A call that an async task makes has that task's priority, and no later a deadline."""
    if (caller := parent()) is None:
        return options
    seconds = min(options.deadline or spec.deadline or math.inf, caller.deadline - time.monotonic())
    return CallOptions(
        max(seconds, SHORTEST_DEADLINE_SECONDS) if seconds < math.inf else None,
        caller.priority if options.priority is None else options.priority,
    )


def measure(spec: TaskSpec, args: Args, kwargs: Kwargs) -> tuple[str, str, float]:
    """A call's tenant, its variant and its cost. Raises VariantError, or PayloadError above `max_cost`."""
    tenant = variant = ""
    row = spec.row(args, kwargs) if spec.is_measured else ()
    if spec.variant_by is not None:
        variant = variant_digest(spec.variant_of(row, kwargs))
    if spec.fair_by is not None:
        text = str(spec.argument(spec.fair_by, row, kwargs))[:TENANT_CHARACTERS]
        tenant = tenant_digest(text.encode(errors="backslashreplace").decode())
    return tenant, variant, spec.cost_of(row) if spec.cost else 0.0


def checked_deadline(deadline: float | str | None) -> float | None:
    """In seconds. Raises ConfigError."""
    if deadline is None:
        return None
    return float(check_table({"deadline": deadline}, {"deadline": parse_deadline}, "the call")["deadline"])


def checked_priority(priority: int | None) -> int | None:
    if priority is not None and (type(priority) is not int or not 0 <= priority <= LOWEST_PRIORITY):
        raise ConfigError(
            f"priority={priority!r}: give a whole number from 0, which runs first, to {LOWEST_PRIORITY}."
        )
    return priority


def too_late(task: str, seconds: float) -> DeadlineError:
    return DeadlineError(
        f"{task} had no answer within its deadline of {seconds:g} s. If that is common, look at "
        "`gpuworkers status`, and add workers or allow more time."
    )
