"""Where a Celery app makes its connections and its result backends."""

from collections.abc import Callable
from typing import Any


def wrap_connections(app: Any, wrapper: Callable[..., Any]) -> None:
    """`wrapper(stock, url, ...)` then makes every connection, for reading and for writing."""
    stock = app._connection
    app._connection = lambda *args, **options: wrapper(stock, *args, **options)


def wrap_backends(app: Any, wrapper: Callable[[Callable[[], Any]], Any]) -> None:
    """`wrapper(stock)` then makes each result backend. Most kinds are made once for each thread."""
    stock = app._get_backend
    app._get_backend = lambda: wrapper(stock)


def backend_made_so_far(app: Any) -> Any:
    """None where `app.backend` would read the configuration and make one."""
    return app._backend
