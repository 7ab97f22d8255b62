"""What a peer's processes are told. Triton's import it too, so it needs nothing that is installed."""

import json
import os
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, Self

from ..workloads.functions import Workload
from ..workloads.items import Function

_VARIABLE = "BENCHMARK_SERVER"


@dataclass(frozen=True)
class ServerConfig:
    port: int
    workload: Workload
    workers: int
    setting: Mapping[str, Any]
    loaded_marker: str

    @classmethod
    def inherited(cls) -> Self:
        values = json.loads(os.environ[_VARIABLE])
        return cls(**values | {"workload": Workload(**values["workload"])})

    def environment(self) -> dict[str, str]:
        return {_VARIABLE: json.dumps(asdict(self))}

    def load(self) -> Function:
        """A server takes requests before all its workers have loaded, so each one signs in."""
        function = self.workload.load()
        with Path(self.loaded_marker).open("a") as marker:
            marker.write(".")
        return function
