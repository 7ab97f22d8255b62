"""Puts the routes together."""

from collections.abc import Callable, Iterable, Mapping
from itertools import product
from typing import Any
from urllib.parse import quote

from starlette.applications import Starlette
from starlette.responses import Response
from starlette.routing import Match, Route
from starlette.types import ASGIApp, Receive, Scope, Send

from ..errors import ConfigError
from ..pool import GpuPool
from ..runtime import runtime_of
from ..settings.schema import check_table, whole_number
from ..settings.units import parse_size
from .calls import CallRoutes
from .errors import HttpError
from .guard import Guard, TokenGuard, guard_of
from .inference import InferenceRoutes
from .limits import BODY_BYTES, OPEN_STREAMS, Limits
from .openai import answers
from .openai.requests import PATHS
from .openai.routes import OpenAiRoutes
from .openapi import DocumentRoutes
from .request import Endpoint, error_response
from .served import Catalog

_TASKS = "/tasks/"


def create_app(
    gpu: GpuPool,
    *,
    tasks: Iterable[str] | None = None,
    token: str | Mapping[str, str | None] | None = None,
    guarded: bool = True,
    max_body: str | None = None,
    max_streams: int = OPEN_STREAMS,
) -> Starlette:
    """An ASGI app that serves the pool's GPU tasks, or only the tasks that are named.

    Callers need `token`, which defaults to GPUWORKERS_HTTP_TOKEN, and may be a dict from tokens to their
    tenants. With none, it serves only programs on this machine. `guarded=False` drops both checks, for an app
    that decides for itself who may call.
    """
    if not isinstance(gpu, GpuPool):
        raise ConfigError(f"create_app takes the GpuPool, not a {type(gpu).__name__}.")
    if token is not None and not guarded:
        raise ConfigError("With guarded=False the token would never be checked. Leave one of the two out.")
    guard = None if not guarded else guard_of(None) if token is None else TokenGuard(token)
    return build_app(gpu.app, tasks=tasks, guard=guard, limits=limits_of(max_body, max_streams))


def limits_of(max_body: str | None, max_streams: int) -> Limits:
    given = {"max_body": max_body or f"{BODY_BYTES}B", "max_streams": max_streams}
    return Limits(**check_table(given, {"max_body": parse_size, "max_streams": whole_number(1)}, ""))


def build_app(celery: Any, *, tasks: Iterable[str] | None, guard: Guard | None, limits: Limits) -> Starlette:
    runtime = runtime_of(celery)
    catalog = Catalog(runtime, [tasks] if isinstance(tasks, str) else tasks)
    for served, tenant in product(catalog, guard.tenants if isinstance(guard, TokenGuard) else ()):
        served.check_tenant(tenant)
    calls = CallRoutes(celery, catalog)
    inference = InferenceRoutes(runtime, catalog)
    openai = OpenAiRoutes(catalog)
    documents = DocumentRoutes(celery.main or "the app", catalog, has_token=isinstance(guard, TokenGuard))
    models = ("/v2/models/{name:path}/versions/{version}", "/v2/models/{name:path}")

    def route(method: str, path: str, handle: Any, *, is_open: bool = False) -> Route:
        endpoint = Endpoint(handle, None if is_open else guard, limits, _refuser(path))
        return Route(path, endpoint, methods=[method])

    routes = [  # They are tried in turn, so the busiest come first.
        route("POST", _TASKS + "{name:path}", calls.call),
        *(route("POST", f"{model}/infer", inference.infer) for model in models),
        route("POST", PATHS["chat"], openai.chat),
        route("POST", PATHS["embeddings"], openai.embeddings),
        route("POST", PATHS["transcriptions"], openai.transcriptions),
        route("GET", "/v1/models", openai.models),
        route("GET", "/v1/models/{name:path}", openai.model),
        route("GET", "/results/{id}", calls.result),
        route("GET", "/results/{id}/stream", calls.stream),
        route("DELETE", "/results/{id}", calls.revoke),
        *(route("GET", f"{model}/ready", inference.model_ready) for model in models),
        *(route("GET", model, inference.model) for model in models),
        route("GET", "/v2", inference.server),
        route("GET", "/v2/health/live", inference.live, is_open=True),
        route("GET", "/v2/health/ready", inference.ready, is_open=True),
        route("GET", "/openapi.json", documents.document),
        route("GET", "/docs", documents.page, is_open=True),
        route("GET", "/", documents.home, is_open=True),
    ]
    app = Starlette(routes=routes, exception_handlers={404: _no_route, 405: _no_route})
    app.router.redirect_slashes = False
    return app


def with_shortcut(app: Starlette, root_path: str = "") -> ASGIApp:
    """For a server that adds no middleware: a call is spared the cost of Starlette's, and of its router."""
    call = next(
        route.app for route in app.routes if isinstance(route, Route) and route.path.startswith(_TASKS)
    )
    tasks = root_path + _TASKS

    async def serve(scope: Scope, receive: Receive, send: Send) -> None:
        if scope["method"] == "POST" and scope["path"].startswith(tasks):
            scope["path_params"] = {"name": scope["path"].removeprefix(tasks)}
            await call(scope, receive, send)
        else:
            await app(scope, receive, send)

    return serve


def _refuser(path: str) -> Callable[[HttpError], Response]:
    return answers.error_response if path.startswith("/v1/") else error_response


async def _no_route(request: Any, error: Any) -> Response:
    """Starlette's `Allow` has the methods of only the first route with that path."""
    scope, prefix = request.scope, request.scope.get("root_path", "")
    same_path = [route for route in request.app.routes if route.matches(scope)[0] is not Match.NONE]
    allowed = ", ".join(sorted({method for route in same_path for method in route.methods}))
    message = f"There is no such route for {request.method}. {quote(prefix)}/docs lists the routes."
    refusal = HttpError(error.status_code, message, headers={"Allow": allowed} if allowed else None)
    return _refuser(scope["path"].removeprefix(prefix))(refusal)
