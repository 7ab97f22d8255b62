"""The Redis servers of each layout, and the faults that strike them."""

import tempfile
from collections.abc import Sequence
from typing import Any

import redis

from ..harness.recipe import Recipe
from ..harness.redis_server import RedisServer, connect, drop_connections
from ..harness.rig import Rig
from ..harness.sentinel import SAFE_SETTINGS, SentinelGroup
from ..harness.waiting import until
from .schedule import Layout


class Servers:
    """`broker` and `results` are one server unless the layout parts them. Under Sentinel, `group` is both."""

    def __init__(self, rig: Rig, layout: Layout) -> None:
        self._folder = rig.folder
        self._layout = layout
        self._transport_options = {}
        if layout is Layout.SENTINEL:
            self.group = SentinelGroup(
                rig.spawn, rig.folder, settings={**SAFE_SETTINGS, "appendfsync": "always"}
            )
            self._broker_url = self._results_url = self.group.url
            self._transport_options = self.group.transport_options
            return
        self.broker = self.results = rig.redis
        self._broker_url = self._results_url = self.broker.new_database()
        if layout is Layout.SEPARATE_RESULTS:
            self.results = RedisServer(rig.spawn, rig.folder, "always")
            self._results_url = self.results.new_database()
        self._clients = connect(self._broker_url), connect(self._results_url)

    def recipe(self, builder: str, lease: float) -> Recipe:
        parameters = {"lease": lease, "results": self._results_url, "transport": self._transport_options}
        return Recipe(builder, self._broker_url, tempfile.mkdtemp(dir=self._folder), parameters)

    @property
    def broker_client(self) -> Any:
        return self.group.master if self._layout is Layout.SENTINEL else self._clients[0]

    @property
    def results_client(self) -> Any:
        return self.group.master if self._layout is Layout.SENTINEL else self._clients[1]

    def push(self, queue: str, messages: Sequence[bytes]) -> None:
        """Put raw messages on a queue. A new master refuses writes until a replica follows it."""

        def is_accepted() -> bool:
            try:
                return bool(self.broker_client.lpush(queue, *messages))
            except redis.ResponseError:
                return False

        until(is_accepted, "the broker to take a write")

    def drop_connections(self) -> None:
        for client in {self.broker_client, self.results_client}:
            drop_connections(client)
