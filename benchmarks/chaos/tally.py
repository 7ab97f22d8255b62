"""Compares what Redis holds at the end with what it should."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from .workflows import Workflow


@dataclass(frozen=True)
class Tally:
    lost: list[str]
    """Tasks with no result, those behind a lost link or header included."""
    failed: list[str]
    wrong_results: list[str]
    unfinished_chains: list[str]
    unfinished_chords: list[str]
    repeats: int
    """Starts of a task beyond its first."""

    @property
    def intact(self) -> bool:
        return not (self.lost or self.failed or self.wrong_results)


def take_tally(
    workflows: Sequence[Workflow], stored: Mapping[str, Mapping[str, Any]], starts: Counter[str]
) -> Tally:
    """`stored` holds Celery's record of each task that has one."""
    expected = {key: answer for workflow in workflows for key, answer in workflow.answers().items()}
    answers = {key: record["result"] for key, record in stored.items() if record["status"] == "SUCCESS"}
    unfinished = [workflow for workflow in workflows if workflow.keys[-1] not in answers]
    return Tally(
        lost=[key for key in expected if key not in stored],
        failed=[key for key in stored if key not in answers],
        wrong_results=[key for key, answer in answers.items() if answer != expected[key]],
        unfinished_chains=[workflow.keys[-1] for workflow in unfinished if workflow.shape == "chain"],
        unfinished_chords=[workflow.keys[-1] for workflow in unfinished if workflow.shape == "chord"],
        repeats=starts.total() - len(starts),
    )
