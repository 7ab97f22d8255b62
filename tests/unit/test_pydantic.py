"""`pydantic=True`, for each form that a task's function can take."""

from __future__ import annotations

from typing import TYPE_CHECKING

import pytest
from celery import Celery
from kombu.exceptions import EncodeError
from pydantic import BaseModel, SecretStr, ValidationError, ValidationInfo, field_validator

from gpuworkers import GpuPool
from gpuworkers.runtime import runtime_of
from gpuworkers.testing import inline

if TYPE_CHECKING:
    from torch.nn import Module


class Query(BaseModel):
    size: int


class Answer(BaseModel):
    total: int
    note: str | None = None


class Login(BaseModel):
    password: SecretStr


class Contextual(BaseModel):
    seen: str

    @field_validator("seen")
    @classmethod
    def from_context(cls, _: str, info: ValidationInfo) -> str:
        return f"{info.context['celery_task_name']} {info.context['unit']}"


@pytest.fixture
def gpu():
    pool = GpuPool(Celery("shop", broker="memory://", backend="cache+memory://", set_as_current=False))
    pool.model(name="net", memory="1GiB", framework="other")(lambda slot: 3)
    with inline(pool):
        yield pool


def single(model: Module, query: Query, *, extra: Query | None = None) -> Answer:
    return Answer(total=model * query.size + (extra.size if extra else 0))


def bound(self, model: Module, query: Query, *, extra: Query | None = None) -> Answer:
    return single(model, query, extra=extra)


def batched(model: Module, query: list[Query], *, extra: Query | None = None) -> list[Answer]:
    return [single(model, each, extra=extra) for each in query]


def size_of(query: Query) -> int:
    return query.size


def prepared(model: Module, query: list[int], *, extra: Query | None = None) -> list[Answer]:
    return batched(model, [Query(size=size) for size in query], extra=extra)


@pytest.mark.parametrize(
    ("function", "options"),
    [
        (single, {}),
        (bound, {"bind": True}),
        (batched, {"batch": 4}),
        (batched, {"batch_sizes": [4]}),
        (prepared, {"batch": 4, "prepare": size_of}),
    ],
)
def test_arguments_are_validated_and_results_are_dumped(gpu, function, options):
    task = gpu.task(model="net", pydantic=True, **options)(function)
    assert task.delay({"size": "2"}).get() == {"total": 6, "note": None}
    assert task.delay(query=Query(size=2), extra=Query(size=1)).get()["total"] == 7
    assert task.delay({"size": 2}, extra=None).get()["total"] == 6
    assert [answer["total"] for answer in task.imap([{"size": 1}, {"size": 2}])] == [3, 6]
    with pytest.raises(ValidationError, match="size"):
        task.delay({"size": "many"}).get()


def test_celerys_further_options_apply(gpu):
    strict = gpu.task(model="net", pydantic=True, pydantic_strict=True, name="strict")(single)
    with pytest.raises(ValidationError):
        strict.delay({"size": "2"}).get()
    terse = gpu.task(model="net", pydantic=True, pydantic_dump_kwargs={"exclude_none": True})(single)
    assert terse.delay({"size": 2}).get() == {"total": 6}

    @gpu.task(model="net", pydantic=True, pydantic_context={"unit": "cm"}, name="measure")
    def measure(model, value: Contextual):
        return value.seen

    assert measure.delay({"seen": ""}).get() == "measure cm"


def test_a_model_whose_dump_would_lose_a_value_is_not_sent(gpu):
    @gpu.task(model="net", pydantic=True)
    def log_in(model, login: Login):
        return login.password.get_secret_value()

    assert log_in.delay({"password": "opensesame"}).get() == "opensesame"
    with pytest.raises((EncodeError, TypeError), match="Login"):
        log_in.delay(Login(password="opensesame"))


def test_a_generator_stays_one_and_each_of_its_parts_is_dumped(gpu):
    @gpu.task(model="net", pydantic=True)
    def count(model, query: Query):
        yield from (Answer(total=n) for n in range(query.size))

    spec = runtime_of(gpu.app).tasks[count.name]
    assert spec.streams
    assert [part["total"] for part in spec.function(3, {"size": 2})] == [0, 1]
