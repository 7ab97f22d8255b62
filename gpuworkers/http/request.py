"""A request as the routes see it, and what surrounds every route: the guard, the limits and the errors."""

import asyncio
import logging
import zlib
from collections.abc import Awaitable, Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, TypeVar, cast
from urllib.parse import quote

from starlette.requests import ClientDisconnect
from starlette.responses import Response
from starlette.types import ASGIApp, Receive, Scope, Send

from ..broker.connection import REDIS_ERRORS
from ..errors import ConfigError, GpuWorkersError
from ..settings.schema import parse_deadline
from ..settings.units import KiB
from .errors import HttpError, as_http_error, stopping
from .guard import Guard, Headers
from .json_values import json_response
from .limits import BODY_SECONDS, Limits, Share
from .reminders import Reminders

logger = logging.getLogger(__name__)

T = TypeVar("T")
Interruption = Callable[[], Exception]
"""Makes the error with which a request is cut short."""

ON_THE_LOOP_BYTES = 256 * KiB
"""A larger body is parsed on a thread, so that other calls go on."""
LAST_WORD_SECONDS = 1.0
"""How long a server that is stopping tries to tell a client so."""

_reminders = Reminders()
_this_task = cast(Callable[[], asyncio.Task[Any]], asyncio.current_task)


class Request:
    """Lighter than Starlette's, whose headers are searched afresh for each name."""

    __slots__ = ("_interruption", "_receive", "_watcher", "headers", "params", "scope", "share", "tenant")

    def __init__(self, scope: Scope, receive: Receive, share: Share) -> None:
        self.scope = scope
        self.headers: Headers = dict(scope["headers"])
        if len(self.headers) < len(scope["headers"]):
            self.headers = _combined(scope["headers"])
        self.tenant: str | None = None
        """That of the caller's token."""
        self.params: dict[str, str] = scope["path_params"]
        self.share = share
        self._receive = receive
        self._interruption: Interruption | None = None
        self._watcher: asyncio.Task[None] | None = None

    @property
    def prefix(self) -> str:
        """The path at which callers reach the app: where it is mounted, or what a proxy strips."""
        return quote(self.scope.get("root_path", ""))

    def header(self, name: bytes) -> str:
        return self.headers.get(name, b"").decode("latin-1")

    def deadline(self) -> float | None:
        if b"deadline" not in self.headers:
            return None
        try:
            return parse_deadline(self.header(b"deadline")[:32])
        except ConfigError as error:
            raise HttpError(400, f"The Deadline header: {error}") from None

    async def body(self) -> bytes:
        self.share.open_call()
        limits = self.share.limits
        if declared := self.headers.get(b"content-length"):
            limits.check_body(int(declared))
        chunks, size, more = [], 0, True
        self._watch_if_slow(self._end_of_patience)
        try:
            while more:
                message = await self._receive()
                if message["type"] != "http.request":
                    raise ClientDisconnect
                chunk, more = message.get("body", b""), message.get("more_body", False)
                size += len(chunk)
                limits.check_body(size)
                self.share.take(len(chunk))
                chunks.append(chunk)
        except asyncio.CancelledError:
            self._raise_interruption()
            raise
        finally:
            self._stop_watching()
        body = b"".join(chunks)
        if self.headers.get(b"content-encoding", b"identity").lower() != b"identity":
            return await self._inflated(body)
        return body

    async def _inflated(self, body: bytes) -> bytes:
        if self.header(b"content-encoding").lower() not in ("gzip", "x-gzip", "deflate"):
            raise HttpError(415, "Send the body as it is, or with a Content-Encoding of gzip or deflate.")
        inflater, pieces, size = zlib.decompressobj(zlib.MAX_WBITS | 32), [], 0  # 32: either format.
        try:
            while piece := inflater.decompress(body, 4 * ON_THE_LOOP_BYTES):
                size += len(piece)
                self.share.limits.check_body(size)
                self.share.take(len(piece))
                pieces.append(piece)
                body = inflater.unconsumed_tail
                await asyncio.sleep(0)
        except zlib.error:
            pass
        if not inflater.eof or inflater.unused_data:
            raise HttpError(400, "The compressed body is damaged or cut off. Send it again.")
        return b"".join(pieces)

    async def while_connected(self, work: Awaitable[T]) -> T:
        """Await `work`, but cancel it and raise `ClientDisconnect` if the client hangs up."""
        self._watch_if_slow(self._hanging_up)
        try:
            return await work
        except asyncio.CancelledError:
            self._raise_interruption()
            raise
        finally:
            self._stop_watching()

    async def _end_of_patience(self) -> Interruption:
        await asyncio.sleep(BODY_SECONDS)
        return _too_slow

    async def _hanging_up(self) -> Interruption:
        while (await self._receive())["type"] != "http.disconnect":
            pass
        return ClientDisconnect

    def _watch_if_slow(self, awaited: Callable[[], Awaitable[Interruption]]) -> None:
        """Cancel this task once `awaited` returns. Most requests are over before anything is awaited."""
        task = _this_task()

        async def watch() -> None:
            self._interruption = await awaited()
            task.cancel()

        def begin() -> None:
            self._watcher = asyncio.create_task(watch())

        _reminders.add(self, begin, task.get_loop())

    def _stop_watching(self) -> None:
        _reminders.remove(self)
        if self._watcher is not None:
            self._watcher.cancel()
            self._watcher = None  # Or a cancelled task would keep this request in a cycle.

    def _raise_interruption(self) -> None:
        """If the watcher alone has cancelled the task, raise its error in place of the cancellation."""
        if self._interruption is not None and not _this_task().uncancel():
            raise self._interruption() from None


def _combined(lines: Iterable[tuple[bytes, bytes]]) -> Headers:
    """A header that comes on several lines is one list."""
    values: dict[bytes, list[bytes]] = {}
    for name, value in lines:
        values.setdefault(name, []).append(value)
    return {name: b", ".join(each) for name, each in values.items()}


def _too_slow() -> HttpError:
    return HttpError(408, f"The body did not arrive within {BODY_SECONDS:g} s.")


async def parsed(size: int, parse: Callable[..., T], *arguments: Any) -> T:
    return parse(*arguments) if size <= ON_THE_LOOP_BYTES else await asyncio.to_thread(parse, *arguments)


def error_response(error: HttpError) -> Response:
    return json_response(error.body, error.status, error.headers)


@dataclass(frozen=True, eq=False)
class Endpoint:
    """The ASGI app of one route."""

    handle: Callable[[Request], Awaitable[ASGIApp]]
    guard: Guard | None
    limits: Limits
    refuse: Callable[[HttpError], Response]
    """Puts an error in the form of the route's protocol."""

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        request = Request(scope, receive, Share(self.limits))
        try:
            try:
                if self.guard is not None:
                    request.tenant = self.guard(scope, request.headers)
                response = await self.handle(request)
            except ClientDisconnect:
                raise
            except Exception as error:
                response = self._refusal(error)
            except asyncio.CancelledError:  # How a server ends its requests as it stops.
                with suppress(TimeoutError, OSError):
                    async with asyncio.timeout(LAST_WORD_SECONDS):
                        await self.refuse(stopping())(scope, receive, send)
                raise
            await response(scope, receive, send)
        except ClientDisconnect:
            pass
        finally:
            request.share.release()

    def _refusal(self, error: Exception) -> Response:
        """Apart from the `except`, where a name for the error would keep its frames and body in a cycle."""
        if not isinstance(error, (HttpError, GpuWorkersError, *REDIS_ERRORS)):
            logger.error("A request failed.", exc_info=error)
        return self.refuse(as_http_error(error))
