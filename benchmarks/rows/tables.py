"""The rows of the two runs, by the names that `--only` takes. A row's docstring is its title."""

from collections.abc import Callable

from ..harness.rig import Rig
from ..results import RowResult
from . import latency, memory, overhead, ready_made, throughput
from .method import Conditions

Row = Callable[[Rig, Conditions], RowResult]

NO_CARD: dict[str, Row] = {
    "drain": throughput.drain_small,
    "live": throughput.live_calls,
    "cpu": overhead.worker_cpu,
    "files": throughput.files,
    "lone": latency.lone_request,
    "backfill": latency.backfill,
    "send": overhead.send,
    "memory": memory.memory,
}
CARD: dict[str, Row] = {
    "files": throughput.files,
    "files-3": throughput.files_three_workers,
    "bytes": throughput.bytes_in_memory,
    "drain": throughput.drain_bytes,
    "indexer": ready_made.indexer,
    "detector": ready_made.detector,
}
