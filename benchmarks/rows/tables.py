"""The rows of the two runs, by the names that `--only` takes."""

from . import latency, memory, overhead, ready_made, throughput
from .method import Row

NO_CARD: dict[str, Row] = {
    "drain": throughput.drain_small,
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
