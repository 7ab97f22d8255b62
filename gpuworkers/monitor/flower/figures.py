"""The status, worded and measured out for the GPUs page. The templates escape all of it."""

from dataclasses import dataclass
from typing import Any

from ..notes import out_of_service
from ..status import Status
from ..words import format_duration, where

HUES = 6
"""How many `hue-N` classes the page's style sheet has."""
MISSING = "\N{EM DASH}"


@dataclass(frozen=True)
class Segment:
    """One stretch of a card's memory bar."""

    label: str
    style: str
    size: int
    held: int | None = None
    excess: int = 0


def hue(status: Status, name: str) -> str:
    """A model has one colour all over the page. Jobs share one."""
    models = [model["name"] for model in status["models"]]
    return f"hue-{models.index(name) % HUES}" if name in models else "hue-job"


def segments(status: Status, gpu: dict[str, Any]) -> list[Segment]:
    slots = [
        Segment(
            slot["name"], hue(status, slot["name"]), slot["bytes"], slot["held_bytes"], slot["excess_bytes"]
        )
        for slot in sorted(gpu["slots"], key=lambda slot: slot["name"])
    ]
    rest = [
        Segment("other programs", "others", gpu["other_bytes"]),
        Segment("free", "free", gpu["free_bytes"]),
        Segment("out of service", "free", out_of_service(gpu)),
        Segment("headroom", "headroom", gpu["headroom_bytes"]),
    ]
    return [segment for segment in slots + rest if segment.size]


def place(status: Status, worker: dict[str, Any]) -> str:
    return MISSING if worker["state"] == "parked" else where(worker, status["gpus"])


def number(value: float | None, decimals: int = 0) -> str:
    return MISSING if value is None else f"{value:,.{decimals}f}"


def duration(seconds: float | None) -> str:
    return format_duration(seconds) or MISSING


def counts(model: dict[str, Any]) -> list[tuple[str, str, str]]:
    """Each with its label and its meaning."""
    return [
        ("Waiting", number(model["waiting"]), "Calls that no worker has fetched"),
        ("Wait", duration(model["oldest_wait"]), "The age of the oldest waiting call"),
        ("Delayed", number(model["delayed"]), "Countdowns that have not ended"),
        ("Failed", number(model["failures"]), "All that have ever failed"),
        ("Refused", number(model["refusals"]), "Not sent, since max_waiting calls were waiting"),
        ("Too late", number(model["missed_deadlines"]), "Not run, since their deadline had passed"),
    ]


def has_traffic(model: dict[str, Any]) -> bool:
    return any(each["items_per_second"] or each["failures_per_second"] for each in (model, *model["history"]))
