"""Each system's usual client, as a function from an item to its answer.

Each imports its library itself, since Triton's runs in an environment that has none of the others.
"""

# mypy: disable-error-code="import-not-found, import-untyped"

import base64
import functools
import json
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import AbstractAsyncContextManager, asynccontextmanager
from typing import Any

NAME = "function"
"""Of the model and the task."""
_HOST = "127.0.0.1"

Call = Callable[[bytes], bytes]
AsyncCall = Callable[[bytes], Awaitable[bytes]]


@functools.cache
def _task() -> Any:
    from ..harness.recipe import Recipe

    return Recipe.inherited().build().tasks[NAME]


@asynccontextmanager
async def _ainfer(port: int) -> AsyncIterator[AsyncCall]:
    yield _task().ainfer


@asynccontextmanager
async def _acall(port: int) -> AsyncIterator[AsyncCall]:
    yield _task().acall


def _http_session(port: int) -> Any:
    import aiohttp

    connector = aiohttp.TCPConnector(limit=0)  # The default would hold back all but 100 callers.
    return aiohttp.ClientSession(f"http://{_HOST}:{port}", connector=connector, raise_for_status=True)


@asynccontextmanager
async def _msgpack_over_http(port: int) -> AsyncIterator[AsyncCall]:
    import msgpack

    from ..systems.http_load import ROUTE

    headers = {"Content-Type": "application/msgpack"}

    async def call(item: bytes) -> bytes:
        async with session.post(ROUTE, data=msgpack.packb(item), headers=headers) as response:
            return bytes(msgpack.unpackb(await response.read()))

    async with _http_session(port) as session:
        yield call


@asynccontextmanager
async def _bytes_over_http(port: int) -> AsyncIterator[AsyncCall]:
    """The body is the task's first argument. Bytes come back as base64, in JSON."""
    headers = {"Content-Type": "application/octet-stream"}

    async def call(item: bytes) -> bytes:
        async with session.post(f"/tasks/{NAME}", data=item, headers=headers) as response:
            return base64.b64decode(json.loads(await response.read())["result"])

    async with _http_session(port) as session:
        yield call


@asynccontextmanager
async def _triton_grpc(port: int) -> AsyncIterator[AsyncCall]:
    import numpy as np
    from tritonclient.grpc import aio

    async def call(item: bytes) -> bytes:
        tensor = aio.InferInput("item", [1, len(item)], "UINT8")
        tensor.set_data_from_numpy(np.frombuffer(item, np.uint8)[None])
        return bytes((await client.infer(NAME, [tensor])).as_numpy("answer").tobytes())

    async with aio.InferenceServerClient(f"{_HOST}:{port}") as client:
        yield call


ASYNC_CLIENTS: dict[str, Callable[[int], AbstractAsyncContextManager[AsyncCall]]] = {
    "ainfer": _ainfer,
    "acall": _acall,
    "serve": _bytes_over_http,
    "mosec": _msgpack_over_http,
    "litserve": _msgpack_over_http,
    "triton": _triton_grpc,
}
BLOCKING_CLIENTS: dict[str, Call] = {
    "infer": lambda item: _task().infer(item),
    "delay": lambda item: _task().delay(item).get(),
}
