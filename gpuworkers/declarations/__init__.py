"""Models and tasks as the decorators declare them."""

from .model import Model
from .task import Steps, TaskSpec, WholeBatchError, is_batch_of

__all__ = ["Model", "Steps", "TaskSpec", "WholeBatchError", "is_batch_of"]
