"""The function under Mosec: one batching stage, and msgpack both ways."""

# mypy: disable-error-code="import-not-found, no-untyped-call"

import os

from mosec import Server, Worker
from mosec.mixin import MsgpackMixin

from ..harness.redis_server import LOOPBACK
from ..harness.waiting import PATIENCE_SECONDS
from ..workloads.items import Answer, Item
from .http_load import ROUTE
from .server_config import ServerConfig


class Stage(MsgpackMixin, Worker):
    def __init__(self) -> None:
        super().__init__()
        self._function = ServerConfig.inherited().load()

    def forward(self, data: list[Item]) -> list[Answer]:
        return self._function(data)


if __name__ == "__main__":
    config = ServerConfig.inherited()
    os.environ.update(
        MOSEC_ADDRESS=LOOPBACK,
        MOSEC_PORT=str(config.port),
        MOSEC_CAPACITY="4096",
        MOSEC_TIMEOUT=str(round(1000 * PATIENCE_SECONDS)),
        MOSEC_LOG_LEVEL="warning",
    )
    server = Server()
    server.append_worker(
        Stage, num=config.workers, max_batch_size=config.workload.batch, route=ROUTE, **config.setting
    )
    server.run()
