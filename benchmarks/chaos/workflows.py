"""The tasks to be sent, each with an answer that no other task has."""

import hashlib
import random
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
from celery import chain, chord
from numpy.typing import ArrayLike

Shape = Literal["single", "chain", "chord"]

TASKS_IN: dict[Shape, int] = {"single": 1, "chain": 3, "chord": 5}
_WEIGHTS = (15, 2, 1)
ANSWER_LENGTH = 8
SEED_VALUE = [0] * ANSWER_LENGTH


def mix(previous: ArrayLike, key: str) -> list[int]:
    """What every task computes. A chain's link gets the answer before it, a chord's body all its header's."""
    return list(hashlib.sha256(f"{np.asarray(previous).tolist()} {key}".encode()).digest()[:ANSWER_LENGTH])


@dataclass(frozen=True)
class Workflow:
    """One call, a chain or a chord."""

    shape: Shape
    keys: tuple[str, ...]
    """The ids of its tasks. The last one finishes the workflow."""

    def answers(self) -> dict[str, list[int]]:
        *leading, last = self.keys
        if self.shape == "chord":
            header = {key: mix(SEED_VALUE, key) for key in leading}
            return header | {last: mix(list(header.values()), last)}
        answers, previous = {}, SEED_VALUE
        for key in self.keys:
            previous = answers[key] = mix(previous, key)
        return answers

    def signature(self, task: Any) -> Any:
        def opening(key: str) -> Any:
            return task.s(SEED_VALUE, key).set(task_id=key)

        def following(key: str) -> Any:
            return task.s(key).set(task_id=key)

        if self.shape == "chord":
            return chord([opening(key) for key in self.keys[:-1]], following(self.keys[-1]), app=task.app)
        if self.shape == "chain":
            return chain(opening(self.keys[0]), *map(following, self.keys[1:]), app=task.app)
        return opening(self.keys[0])


def draw_workflows(tasks: int, chance: random.Random) -> list[Workflow]:
    """Workflows with exactly `tasks` tasks among them."""
    workflows: list[Workflow] = []
    while tasks:
        (shape,) = chance.choices(list(TASKS_IN), _WEIGHTS)
        if (size := TASKS_IN[shape]) <= tasks:
            workflows.append(
                Workflow(shape, tuple(f"{shape}-{len(workflows)}-{place}" for place in range(size)))
            )
            tasks -= size
    return workflows
