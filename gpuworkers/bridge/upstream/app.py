"""Where a Celery app makes its connections and result backends, and the state of its process."""

from collections.abc import Callable
from typing import Any

from celery._state import _set_task_join_will_block
from celery.app import base
from kombu.common import oid_from

from .versions import BEFORE_5_7

_searches: dict[tuple[str | None, str], list[tuple[str, ...]]] = {}
"""By an app's namespace and a setting's name, the spellings that each pass over the layers looks for."""


def wrap_connections(app: Any, wrapper: Callable[..., Any]) -> None:
    """`wrapper(stock, url, ...)` then makes every connection, for reading and for writing."""
    stock = app._connection
    app._connection = lambda *args, **options: wrapper(stock, *args, **options)


def wrap_backends(app: Any, wrapper: Callable[[Callable[[], Any]], Any]) -> None:
    """`wrapper(stock)` then makes each result backend. Most kinds are made once for each thread."""
    stock = app._get_backend
    app._get_backend = lambda: wrapper(stock)


def wrap_reply_addresses(app: Any, wrapper: Callable[[str], str]) -> None:
    """`wrapper(uuid)` then makes each thread's `app.thread_oid`, which is the `reply_to` of its tasks."""
    app._gpuworkers_reply_address, base.oid_from = wrapper, _oid_from
    renew_reply_address(app)


def renew_reply_address(app: Any) -> None:
    """For a process that becomes a worker. This thread has one already if a task was sent at import."""
    vars(app._local).pop("oid", None)


def _oid_from(app: Any, threads: bool = True) -> str:
    oid: str = oid_from(app, threads)
    return getattr(app, "_gpuworkers_reply_address", str)(oid) if threads else oid


def backend_made_so_far(app: Any) -> Any:
    """None where `app.backend` would read the configuration and make one."""
    return app._backend


def forbid_waiting_for_results() -> None:
    """As in a child of Celery's own pool, where `get` inside a task raises and cannot deadlock."""
    _set_task_join_will_block(True)


def router_of(app: Any) -> Any:
    """`app.amqp.router`, for what every call asks. Each of those two look-ups would take a lock."""
    try:
        return vars(vars(app)["amqp"])["router"]
    except KeyError:
        return app.amqp.router


def setting(app: Any, name: str) -> Any:
    """`app.conf[name]`, for what every call asks. Celery's own look-up raises and catches six errors."""
    conf = app.conf
    if app.configured:
        for spellings in _searches.get((conf.prefix, name), ()):
            for layer in conf.maps:
                for spelling in spellings:
                    if spelling in layer:
                        return layer[spelling]
    value = conf[name]
    spellings = tuple(dict.fromkeys(conf._to_keys(name)))
    # In Celery 5.6 the namespace's spelling wins whichever layer has it. Later, the first layer wins.
    _searches[conf.prefix, name] = [(each,) for each in spellings] if BEFORE_5_7 else [spellings]
    return value
