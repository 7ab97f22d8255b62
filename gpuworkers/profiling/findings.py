"""What profiling finds. Field names are those of `profile --json`."""

from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class Workload:
    task: str
    batch: int
    files: tuple[Path, ...]
    """With none, the task's example is the input."""
    seconds: float


@dataclass(frozen=True)
class Failure:
    cause: str
    out_of_memory: bool = False


@dataclass(frozen=True, kw_only=True)
class Point:
    """One task at one batch size."""

    task: str
    batch: int
    rate: float
    """Items a second through the function alone."""
    latency_seconds: float
    """The median of a whole call."""
    prepare_seconds: float | None
    """For one item, on one thread."""
    peak_bytes: int | None
    """The most that tensors have needed so far, inside the cap."""
    pool_bytes: int | None
    """What the framework's allocator holds for them."""


@dataclass(frozen=True, kw_only=True)
class Proof:
    """The recommendation, run in a fresh process."""

    capped: bool
    smallest_cap_bytes: int | None = None
    """The smallest that was seen to work."""
    on_card_bytes: int | None
    """The most that NVML showed for the process."""
    outside_cap_bytes: int | None = None
    points: list[Point]


@dataclass(frozen=True, kw_only=True)
class Recommendation:
    memory_bytes: int | None = None
    overhead_bytes: int | None = None
    """Only where the present `overhead` is too small."""
    batch: int | None = None


@dataclass(frozen=True, kw_only=True)
class Profile:
    model: str
    framework: str
    gpu: str | None
    device: str
    load_seconds: float
    points: list[Point]
    recommended: Recommendation
    proof: Proof | None
    notes: list[str]
