"""How much one request, and all requests together, may take of the server."""

import math

from ..settings.units import KiB, MiB, format_size
from .errors import HttpError, busy

BODY_BYTES = 32 * MiB
BODY_SECONDS = 60.0
HEAD_BYTES = 64 * KiB
JSON_DEPTH = 32
JSON_VALUES = 1_000_000
FORM_PARTS = 256
BATCH_ITEMS = 1024
EMBEDDING_INPUTS = 2048
OPEN_STREAMS = 1024
UNREAD_BYTES = MiB
UNREAD_SECONDS = 2.0
"""For how long the reader of a live stream may be more than `UNREAD_BYTES` behind."""
DEADLINE_SECONDS = 7 * 86400

HELD_BYTES = 256 * MiB
"""For all open requests together, or four of the largest bodies if that is more."""
BYTES_A_CALL = 32 * KiB
BYTES_A_VALUE = 64
"""What a value takes once parsed, however short its JSON."""


class Limits:
    """Counts what the open requests hold. Only the event loop's thread uses it."""

    def __init__(self, max_body: int, max_streams: int) -> None:
        self.max_body = max_body
        self.max_streams = max_streams
        self.max_held = max(HELD_BYTES, 4 * max_body)
        self.max_open = math.inf
        """Calls and streams together. A server that has only so many descriptors lowers it."""
        self.held = self.streams = self.open = 0

    def check_body(self, size: int) -> None:
        if size > self.max_body:
            raise HttpError(
                413, f"The body is over the limit of {format_size(self.max_body)}. Send less at a time."
            )


class Share:
    """One request's part of what `Limits` counts."""

    __slots__ = ("_is_open", "_size", "_streams", "limits")

    def __init__(self, limits: Limits) -> None:
        self.limits = limits
        self._size = self._streams = 0
        self._is_open = False

    def open_call(self) -> None:
        """Only a request that may have to wait is counted, so that a full server still answers the others."""
        if self._is_open:
            return
        if self.limits.open >= self.limits.max_open:
            raise busy(f"The server has its limit of {self.limits.max_open} open calls. Try again shortly.")
        self.take(BYTES_A_CALL)
        self.limits.open += 1
        self._is_open = True

    def take(self, size: int) -> None:
        limits = self.limits
        if limits.held + size > limits.max_held:
            if self._size + size > limits.max_held:
                raise HttpError(
                    413, f"This request alone would take over {format_size(limits.max_held)}. Split it."
                )
            raise busy(
                f"The server holds its limit of {format_size(limits.max_held)} in open requests. "
                "Try again shortly."
            )
        limits.held += size
        self._size += size

    def open_stream(self) -> None:
        limits = self.limits
        if limits.streams >= limits.max_streams:
            raise busy(f"The server has its limit of {limits.max_streams} open streams. Try again shortly.")
        self.open_call()
        self.take(-BYTES_A_CALL)  # Streams have a limit of their own.
        limits.streams += 1
        self._streams += 1

    def release_bytes(self) -> None:
        self.limits.held -= self._size
        self._size = 0

    def release(self) -> None:
        self.release_bytes()
        self.limits.streams -= self._streams
        self.limits.open -= self._is_open
        self._streams, self._is_open = 0, False
