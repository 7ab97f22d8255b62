"""During a deployment, workers of one model run different code. This finds one that can run a call."""

import hashlib
import time
from collections.abc import Callable, Collection, Sequence
from contextlib import suppress
from functools import lru_cache
from inspect import Parameter, Signature
from typing import Any

from ..broker.connection import REDIS_ERRORS
from ..broker.records import Holder, dump
from ..declarations import TaskSpec

REFRESH_SECONDS = 0.5

Parameters = tuple[tuple[str, int, bool], ...]


class CodeVersions:
    """Each worker publishes its tasks' signatures, and serves a side queue that is named after them."""

    def __init__(
        self,
        specs: Sequence[TaskSpec],
        workers: Callable[[], list[Holder]],
        side_queue_for: Callable[[str, str], str],
    ) -> None:
        self.signatures: dict[str, Parameters] = {
            spec.name: tuple(
                (name, int(each.kind), each.default is not Parameter.empty)
                for name, each in spec.signature.parameters.items()
            )
            for spec in specs
        }
        self.label = _label(self.signatures)
        self._read_workers = workers
        self._side_queue_for = side_queue_for
        self._workers: list[Holder] = []
        self._read_at = -REFRESH_SECONDS

    def elsewhere(self, tag: str, task: str, positional: int, keywords: Collection[str]) -> str | None:
        """The label of another worker's side queue, if its code takes this call and ours does not."""
        call = (positional, frozenset(keywords))
        if _takes(self.signatures.get(task), *call):
            return None
        if time.monotonic() - self._read_at >= REFRESH_SECONDS:
            with suppress(*REDIS_ERRORS):
                self._workers, self._read_at = self._read_workers(), time.monotonic()
        for worker in sorted(self._workers, key=lambda worker: not worker.accepting):
            if _takes(worker.signatures.get(task), *call):
                label = _label(worker.signatures)
                if self._side_queue_for(tag, label) in worker.side_queues:
                    return label
        return None


def _label(signatures: dict[str, Parameters]) -> str:
    return f"code:{hashlib.sha256(dump(sorted(signatures.items())).encode()).hexdigest()[:12]}"


@lru_cache(maxsize=1024)
def _takes(parameters: Parameters | None, positional: int, keywords: frozenset[str]) -> bool:
    if parameters is None:
        return False
    kinds: Any = type(Parameter.KEYWORD_ONLY)
    signature = Signature(
        [
            Parameter(name, kinds(kind), default=None if optional else Parameter.empty)
            for name, kind, optional in parameters
        ]
    )
    with suppress(TypeError):
        signature.bind(*range(positional), **dict.fromkeys(keywords))
        return True
    return False
