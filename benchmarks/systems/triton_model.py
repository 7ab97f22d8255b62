"""What Triton's Python back end runs."""

# mypy: disable-error-code="import-not-found"

from typing import Any

import numpy as np
import triton_python_backend_utils as backend  # It gains its classes only after this import.

from .server_config import ServerConfig


class TritonPythonModel:
    def initialize(self, arguments: object) -> None:
        self._function: Any = ServerConfig.inherited().load()

    def execute(self, requests: list[Any]) -> list[Any]:
        items = [
            backend.get_input_tensor_by_name(request, "item").as_numpy().tobytes() for request in requests
        ]
        return [
            backend.InferenceResponse([backend.Tensor("answer", np.frombuffer(answer, np.uint8)[None])])
            for answer in self._function(items)
        ]
