"""Declaring async tasks and batched functions, and running them with no worker."""

import asyncio
import functools
import threading
import time

import pydantic
import pytest
from celery import Celery

from gpuworkers import ConfigError, GpuPool, PayloadError
from gpuworkers.declarations.checks import MOST_CONCURRENCY
from gpuworkers.testing import inline
from tests.support.ways import together


@pytest.fixture
def gpu(monkeypatch, tmp_path):
    monkeypatch.setenv("GPUWORKERS_HOME", str(tmp_path))
    pool = GpuPool(Celery("shop", broker="memory://", backend="cache+memory://", set_as_current=False))
    pool.model(name="net", cards=0)(lambda slot: 10)
    return pool


async def echo(model, value):
    return value


@pytest.mark.parametrize(
    ("function", "options", "words"),
    [
        (lambda model, value: value, {"concurrency": 2}, "is for an `async def`"),
        (echo, {"batch": 4}, "@gpu.batched"),
        (echo, {"concurrency": 0}, "from 1 up"),
        (echo, {"concurrency": "many"}, "from 1 up"),
        (echo, {"concurrency": MOST_CONCURRENCY + 1}, "1024 at most"),
        (echo, {"max_ongoing_requests": 4}, "Use concurrency="),
    ],
)
def test_a_task_that_could_not_work_is_refused_where_it_is_declared(gpu, function, options, words):
    with pytest.raises(ConfigError, match=words):
        gpu.task(model="net", name="read", **options)(function)


@pytest.mark.parametrize(
    ("function", "options", "words"),
    [
        (echo, {}, "Use a plain def"),
        (lambda model, items: (yield), {}, "is a generator"),
        (lambda model: [], {}, "names each list"),
        (lambda model, items: items, {"batch": 0}, "from 1 up"),
        (lambda model, items: items, {"max_cost": 5}, "needs cost="),
    ],
)
def test_a_batched_function_that_could_not_work_is_refused(gpu, function, options, words):
    with pytest.raises(ConfigError, match=words):
        gpu.batched(**{"batch": 4} | options)(function)


def test_a_decorator_that_has_already_awaited_the_function_is_told_apart(gpu):
    task = gpu.task(model="net", name="read", concurrency=2)(functools.wraps(echo)(lambda model, value: 1))
    with inline(gpu), pytest.raises(ConfigError, match="Remove concurrency="):
        task.infer(1)


def recording(gpu, **options):
    runs = []

    @gpu.batched(**options)
    def step(model, items, *, scale=1):
        runs.append(list(items))
        return [KeyError(item) if item == "bad" else item * scale for item in items]

    return step, runs


def test_those_who_wait_share_runs_of_at_most_the_batch_in_their_order(gpu):
    step, runs = recording(gpu, batch=3)
    assert together(step(None, item) for item in range(7)) == list(range(7))
    assert runs == [[0, 1, 2], [3, 4, 5], [6]]


def test_calls_that_reach_it_some_turns_apart_stay_in_one_batch(gpu):
    step, runs = recording(gpu, batch=8)

    async def generate(wrap):
        for _ in range(3):
            await wrap(step(None, 1))

    together(
        map(generate, [lambda call: call, asyncio.gather, functools.partial(asyncio.wait_for, timeout=60)])
    )
    assert runs == [[1, 1, 1]] * 3


def test_a_run_has_one_first_argument_and_one_value_of_each_keyword(gpu):
    step, runs = recording(gpu, batch=8)
    small, large = object(), object()
    calls = [step(small, 1), step(large, 2), step(small, 3, scale=1), step(small, 4, scale=2)]
    assert together(calls) == [1, 2, 3, 8]
    assert runs == [[1, 3], [2], [4]]


def test_a_run_keeps_to_max_cost_and_an_item_above_it_fails_alone(gpu):
    step, runs = recording(gpu, batch=8, cost=len, max_cost=6)
    *_, refused = together(step(None, text) for text in ["aaa", "b", "ccc", "ddd", "too long"])
    assert runs == [["aaa", "ccc"], ["b"], ["ddd"]] and type(refused) is PayloadError


def test_an_exception_in_an_items_place_is_raised_for_that_item(gpu):
    step, runs = recording(gpu, batch=8)
    first, bad, last = together(step(None, item) for item in ["a", "bad", "b"])
    assert (first, type(bad), last, len(runs)) == ("a", KeyError, "b", 1)


def test_an_item_that_is_cancelled_does_not_run(gpu):
    step, runs = recording(gpu, batch=8)

    async def cancel_one():
        calls = [asyncio.create_task(step(None, item)) for item in range(3)]
        await asyncio.sleep(0)
        calls[1].cancel()
        await asyncio.wait(calls)

    asyncio.run(cancel_one())
    assert runs == [[0, 2]]


def test_a_run_of_plain_values_that_raises_is_narrowed_down_to_its_item(gpu):
    invert = gpu.batched(batch=8)(lambda model, items: [1 / item for item in items])
    first, zero, last = together(invert(None, item) for item in [1, 0, 4])
    assert (first, type(zero), last) == (1, ZeroDivisionError, 0.25)


def test_items_that_a_failed_run_may_have_changed_are_not_run_again(gpu):
    @gpu.batched(batch=8)
    def step(model, states):
        states[0].append("stepped")
        raise KeyError

    states = [[], []]
    assert [type(outcome) for outcome in together(step(None, state) for state in states)] == [KeyError] * 2
    assert states == [["stepped"], []]


def test_running_out_of_memory_lowers_the_batch_for_good(gpu):
    sizes = []

    @gpu.batched(batch=4)
    def step(model, items):
        sizes.append(len(items))
        if len(items) > 2:
            raise MemoryError
        return items

    for _ in range(2):
        assert together(step(None, item) for item in range(4)) == [0, 1, 2, 3]
    assert sizes == [4, 2, 2, 2, 2]


def test_a_result_of_the_wrong_length_is_no_calls_answer(gpu):
    step = gpu.batched(batch=8)(lambda model, items: [])
    assert "0 results for 1 items" in str(*together([step(None, 1)]))


def test_inline_has_one_loop_for_a_hook_its_tasks_and_a_pipeline_through_them(gpu):
    @gpu.model(cards=0)
    async def engine(slot):
        return asyncio.get_running_loop(), asyncio.create_task(asyncio.sleep(600))

    @gpu.task(model=engine, concurrency=2, bind=True)
    async def spell(self, model, word):
        assert model[0] is asyncio.get_running_loop() and not model[1].done() and self.request.id
        for letter in word:
            yield letter

    @gpu.task(model="net", concurrency=2)
    async def relay(model, word):
        return [*await spell.ainfer(word), *[letter async for letter in spell.astream(word)], model]

    with inline(gpu):
        assert relay.infer("ab") == ["a", "b", "a", "b", 10]
        loop, background = gpu._runtime.loaded["engine"]
    assert loop.is_closed() and background.cancelled()


def test_under_inline_awaited_calls_load_a_model_once_and_keep_its_plain_tasks_to_one_thread(gpu):
    loads = []

    @gpu.model(cards=0)
    def slow(slot):
        loads.append(slot)
        time.sleep(0.05)

    where = gpu.task(model=slow, name="where")(lambda model: threading.get_ident())
    same = gpu.task(model=slow, name="same", concurrency=4)(echo)
    with inline(gpu):
        outcomes = together([*map(same.ainfer, range(4)), *(where.ainfer() for _ in range(4))])
    assert (len(loads), outcomes[:4], len(set(outcomes[4:]))) == (1, [0, 1, 2, 3], 1)


def test_under_inline_pipelines_run_at_their_concurrency_and_none_waits_for_a_thread(gpu):
    inside, most, is_full = set(), [], asyncio.Event()

    @gpu.task(model="net", concurrency=40)
    async def outer(model, number):
        inside.add(number)
        most.append(len(inside))
        if len(inside) == 40:
            is_full.set()
        await is_full.wait()
        value = await inner.ainfer(number)
        inside.remove(number)
        return value

    @gpu.task(model="net", concurrency=40)
    async def inner(model, number):
        return await plain.ainfer(number)

    @gpu.task(model="net")
    def plain(model, number):
        return number if number else asyncio.run(plain.acall(-1))

    with inline(gpu):
        assert together(map(outer.ainfer, range(44))) == [-1, *range(1, 44)]
    assert max(most) == 40


def test_a_stream_under_inline_gives_its_parts_and_then_its_error(gpu):
    @gpu.task(model="net")
    async def fail(model):
        yield 1
        raise KeyError

    with inline(gpu):
        parts = fail.stream()
        assert next(parts) == 1
        with pytest.raises(KeyError):
            next(parts)


class Count(pydantic.BaseModel):
    number: int


def test_pydantic_validates_and_dumps_for_an_async_task(gpu):
    @gpu.task(model="net", pydantic=True)
    async def add(model, count: Count):
        return Count(number=count.number + model)

    @gpu.task(model="net", pydantic=True)
    async def parts(model, count: Count):
        yield count

    with inline(gpu):
        assert add.infer({"number": "1"}) == {"number": 11}
        assert list(parts.stream({"number": "1"})) == [{"number": 1}]
