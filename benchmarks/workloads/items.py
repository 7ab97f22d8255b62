"""What a served function takes and gives."""

from collections.abc import Callable, Sequence
from pathlib import Path

Item = int | str | bytes
"""A small argument, the path of a JPEG, or its bytes."""
Answer = int | bytes
Function = Callable[[Sequence[Item]], list[Answer]]


def content(item: str | bytes) -> bytes:
    return Path(item).read_bytes() if isinstance(item, str) else item
