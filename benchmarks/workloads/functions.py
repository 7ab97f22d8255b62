"""The one function that every system serves in a row."""

import select
import time
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from .items import Answer, Function, Item, content

CALL_SECONDS = 0.005
ITEM_SECONDS = 0.0001
ANSWER_BYTES = 4096
EAGER_OPERATIONS = 100
SLEEP, HOLD_GIL = b"s", b"g"
"""The first byte of an item for `either_stand_in`."""


@dataclass(frozen=True)
class Workload:
    name: Literal["no-op", "echo", "stand-in", "either-stand-in", "resnet"]
    batch: int
    device: Literal["cpu", "cuda"] = "cpu"

    def load(self) -> Function:
        if self.name == "resnet":
            from .embedding import Embedder

            return Embedder(self.device, self.batch)
        functions = {"no-op": no_op, "echo": echo, "stand-in": stand_in, "either-stand-in": either_stand_in}
        return functions[self.name]

    def agree(self, answer: Answer, expected: Answer) -> bool:
        """Half precision rounds differently at each batch size, so embeddings need only be close."""
        if self.name != "resnet" or isinstance(answer, int) or isinstance(expected, int):
            return answer == expected
        import numpy as np

        found, wanted = (np.frombuffer(each, np.float16).astype(np.float32) for each in (answer, expected))
        return found.shape == wanted.shape and bool(
            np.linalg.norm(found - wanted) < 0.02 * np.linalg.norm(wanted)
        )


def no_op(items: Sequence[Item]) -> list[Answer]:
    return [0] * len(items)


def echo(items: Sequence[Item]) -> list[Answer]:
    """Takes no time, yet gives each item an answer of its own. An image gets an embedding's worth back."""
    return [item if isinstance(item, int) else content(item)[-ANSWER_BYTES:] for item in items]


def stand_in(items: Sequence[Item]) -> list[Answer]:
    """Reads its input, then waits as a host waits for its card."""
    answers = echo(items)
    time.sleep(CALL_SECONDS + ITEM_SECONDS * len(items))
    return answers


def eager_stand_in(items: Sequence[Item]) -> list[Answer]:
    """Takes as long as `stand_in`, but holds the GIL for the fixed part, as an eager model's dispatch does.

    Like PyTorch, it lets go for an instant in each operation, and then has to win the GIL back.
    """
    answers = echo(items)
    for _ in range(EAGER_OPERATIONS):
        select.select([], [], [], 0)
        done = time.perf_counter() + CALL_SECONDS / EAGER_OPERATIONS
        while time.perf_counter() < done:
            pass
    time.sleep(ITEM_SECONDS * len(items))
    return answers


def either_stand_in(items: Sequence[Item]) -> list[Answer]:
    """The items say which, so that one start of a server serves both."""
    is_eager = isinstance(items[0], bytes) and items[0].startswith(HOLD_GIL)
    return eager_stand_in(items) if is_eager else stand_in(items)
