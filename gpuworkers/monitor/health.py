"""What heartbeat files say to a start-up, readiness or liveness probe. It must stay quick to import."""

from collections.abc import Sequence
from dataclasses import dataclass

from ..processes.heartbeat import Heartbeat

QUESTIONS = ("startup", "ready", "live")

_WORST_FIRST = ("stuck", "broker-down", "blocked", "draining", "loading", "busy", "ready", "parked")
_TAKES_WORK = ("busy", "ready", "parked")
"""A parked worker counts, since work wakes it."""
_DETAILS = {
    "broker-down": "Redis does not answer. It keeps trying, so mend the broker and leave this running.",
    "draining": "It is finishing the work in hand.",
    "loading": "It takes work once loaded.",
    "parked": "It loads when there is work for it.",
    "ready": "It takes work.",
}


@dataclass(frozen=True)
class StuckLimits:
    silence: float
    """Seconds without a beat, or without a turn of the loop, that mean stuck."""
    call: float | None = None
    """Seconds in one call of a task's function that mean stuck."""


@dataclass(frozen=True)
class Diagnosis:
    beat: Heartbeat
    condition: str
    detail: str


def diagnose(beat: Heartbeat, now: float, limits: StuckLimits) -> Diagnosis:
    silent_for = now - beat.time + beat.stalled_for
    if silent_for > limits.silence:
        return Diagnosis(beat, "stuck", f"It has not responded for {silent_for:.0f} s. Restart it.")
    if limits.call is not None and beat.busy_for > limits.call:
        detail = f"One call has run for {beat.busy_for:.0f} s. Restart it, or give the task a `time_limit`."
        return Diagnosis(beat, "stuck", detail)
    if beat.broker and beat.fault:
        return Diagnosis(beat, "blocked", beat.fault)
    condition = beat.state if beat.broker else "broker-down"
    detail = _DETAILS.get(condition, f"This call has run {beat.busy_for:.0f} s.")
    return Diagnosis(beat, condition, f"{detail} {beat.device_fault or ''}".rstrip())


def overall(diagnoses: Sequence[Diagnosis]) -> str:
    """The worst condition, where a model is as well off as its best worker unless one is stuck."""
    if not diagnoses:
        return "down"
    conditions = [each.condition for each in diagnoses if each.condition == "stuck" or each.beat.kind == "up"]
    for model in {model for each in diagnoses for model in each.beat.models}:
        own = [each.condition for each in diagnoses if each.beat.kind != "up" and model in each.beat.models]
        if "blocked" in own:  # A parked worker would meet the same fault as it woke.
            own = [condition for condition in own if condition != "parked"]
        taking = [condition for condition in own if condition in _TAKES_WORK]
        conditions += taking or own or ["loading"]  # With no worker at all, `up` is starting one.
    return min(conditions, key=_WORST_FIRST.index)


def passes(question: str, diagnoses: Sequence[Diagnosis]) -> bool:
    if not diagnoses:
        return False
    if question == "live":
        return overall(diagnoses) != "stuck"
    # `up` speaks for its workers: one that it adds later does not make the host start up again.
    beats = [each.beat for each in diagnoses]
    started = all(beat.served for beat in [beat for beat in beats if beat.kind == "up"] or beats)
    return started if question == "startup" else started and overall(diagnoses) in _TAKES_WORK
