"""The function under LitServe: batched, on uvloop, and with msgpack in the place of its base64 JSON."""

# mypy: disable-error-code="import-not-found, import-untyped"

from typing import Annotated

import msgpack
from fastapi import Body, Response
from litserve import LitAPI, LitServer

from ..harness.redis_server import LOOPBACK
from ..workloads.items import Answer, Item
from .http_load import ROUTE
from .server_config import ServerConfig


class Api(LitAPI):
    def setup(self, device: str) -> None:
        self._function = ServerConfig.inherited().load()

    def decode_request(self, request: Annotated[bytes, Body()]) -> Item:
        item: Item = msgpack.unpackb(request)
        return item

    def batch(self, inputs: list[Item]) -> list[Item]:
        return inputs

    def predict(self, items: list[Item]) -> list[Answer]:
        return self._function(items)

    def encode_response(self, output: Answer) -> Response:
        return Response(msgpack.packb(output), media_type="application/msgpack")


if __name__ == "__main__":
    config = ServerConfig.inherited()
    api = Api(
        max_batch_size=config.workload.batch, batch_timeout=config.setting["batch_timeout"], api_path=ROUTE
    )
    server = LitServer(
        api,
        accelerator="cpu",  # It only names a device to `setup`. The function places itself.
        workers_per_device=config.workers,
        timeout=False,
        fast_queue=config.setting["fast_queue"],
    )
    server.run(
        host=LOOPBACK,
        port=config.port,
        num_api_servers=config.setting["api_servers"],
        log_level="warning",
        generate_client_file=False,
        access_log=False,
        timeout_keep_alive=600,
    )
