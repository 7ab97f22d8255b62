"""What happens to each call of a batch: its class's hooks, its cost, its deadline, a cancel, its timings."""

import asyncio

import pytest
from celery import chain
from celery.exceptions import TaskRevokedError, TimeLimitExceeded

from gpuworkers import DeadlineError, PayloadError
from gpuworkers.testing import inline
from tests.support.waiting import until

APP = """
import sys, threading
from celery import Task, current_task
from celery.exceptions import SoftTimeLimitExceeded
from celery.utils.log import get_task_logger

local = threading.local()

@gpu.model(memory="1GiB", framework="other", version="v7", cancel_grace=60)
def net(slot):
    if "pytest" not in sys.modules:
        note("load")

class Guarded(Task):
    def before_start(self, task_id, args, kwargs):
        if args[0] == "forbidden":
            raise PermissionError("not for you")

    def __call__(self, word, **kwargs):
        local.depth = getattr(local, "depth", 0) + 1
        try:
            try:
                return "<" + super().__call__(word.upper(), **kwargs) + ">"
            except ConnectionError:
                return "<" + super().__call__("again", **kwargs) + ">"
        finally:
            local.depth -= 1

def inside(words):
    note("guarded", words=words, depth=local.depth)
    return [{"FLAKY": ConnectionError(), "BAD": KeyError(word)}.get(word, word) for word in words]

@gpu.task(model=net, base=Guarded, batch=200, max_wait=0.5)
def guarded(model, words):
    return inside(words)

@gpu.task(model=net, base=Guarded, batch=4, max_wait=0.5, prepare=lambda word: word + "+")
def guarded_and_prepared(model, words):
    return inside(words)

@gpu.task(model=net, base=Guarded)
def guarded_alone(model, word):
    (value,) = inside([word])
    if isinstance(value, Exception):
        raise value
    return value

class Tenanted(Task):
    def before_start(self, task_id, args, kwargs):
        kwargs["tenant"] = args[0][0]

@gpu.task(model=net, base=Tenanted, batch=4, max_wait=5)
def tenanted(model, words, *, tenant=None):
    return [f"{tenant}:{word}" for word in words]

class Watching(Task):
    def on_success(self, value, task_id, args, kwargs):
        note("own state", state=self.AsyncResult(task_id).state)

@gpu.task(model=net, base=Watching, batch=4, max_wait=5)
def watched(model, numbers):
    get_task_logger("shop").warning("inside the batch")
    return [current_task.name] * len(numbers)

@gpu.task(model=net, batch=2, max_wait=5, ignore_result=True, track_started=True)
def unheard(model, numbers):
    note("unheard")
    return numbers

def act(item):
    if str(item).startswith("wait"):
        try:
            note(item)
            wait_for(item)
        except SoftTimeLimitExceeded:
            note("soft")
        except Exception:
            note("swallowed")
        finally:
            note("finally", item=item)
    if item == "fail":
        raise KeyError(item)
    time.sleep(item if isinstance(item, float) else 0)
    return item

@gpu.task(model=net, bind=True)
def single(self, model, item):
    if item == "retry" and not self.request.retries:
        raise self.retry(countdown=0)
    return sorted(self.request.headers) if item == "retry" else act(item)

@gpu.task(model=net, batch=3, max_wait=60)
def batched(model, items):
    note("batch", items=items, depth=len(batched.request_stack))
    return [act(item) for item in items]

@gpu.task(model=net, batch=8, cost=len, max_cost=100, max_wait=0.2)
def costed(model, texts):
    note("costed", lengths=[len(text) for text in texts])
    return [len(text) for text in texts]

@gpu.task(model=net, batch=2, max_wait=5, prepare=lambda item: act(item))
def slowly_prepared(model, items):
    note("prepared", items=items)
    return items
"""


@pytest.fixture(scope="module")
def worker(shared_site):
    shared_site.redis()
    shared_site.app(APP)
    return shared_site.worker("net")


@pytest.fixture
def shop(shared_site, worker):
    (shared_site.folder / "notes.jsonl").write_text("")
    yield shared_site.module
    assert not shared_site.notes("load"), "the model was loaded again"


def outcomes(values):
    return [type(value) if isinstance(value, Exception) else value for value in values]


WORDS = ["a", "forbidden", "bad", "flaky", "b"]
ANSWERS = ["<A>", PermissionError, KeyError, "<again>", "<B>"]


@pytest.mark.parametrize("name", ["guarded", "guarded_alone"])
@pytest.mark.parametrize("way", ["delay", "imap", "ainfer", "inline"])
def test_a_base_class_surrounds_the_function_however_it_is_called(shared_site, shop, name, way):
    task = getattr(shop, name)

    async def live():
        return await asyncio.gather(*map(task.ainfer, WORDS), return_exceptions=True)

    if way == "delay":
        values = [result.get(60, propagate=False) for result in list(map(task.delay, WORDS))]
    elif way == "ainfer":
        values = asyncio.run(live())
    elif way == "imap":
        values = list(task.imap(WORDS, return_exceptions=True))
    else:
        with inline(shop.gpu):
            values = list(task.imap(WORDS, return_exceptions=True))
    assert outcomes(values) == ANSWERS
    calls = shared_site.notes("guarded")
    assert sorted(word for call in calls for word in call["words"]) == ["A", "B", "BAD", "FLAKY", "again"]
    assert all(call["depth"] >= len(call["words"]) for call in calls)


def test_a_large_batch_is_still_one_call_inside_its_hooks(shared_site, shop):
    async def live():
        return await asyncio.gather(*(shop.guarded.ainfer(f"w{number}") for number in range(200)))

    assert asyncio.run(live()) == [f"<W{number}>" for number in range(200)]
    assert [len(call["words"]) for call in shared_site.notes("guarded")] == [200]


def test_prepare_and_the_function_get_the_arguments_that_the_hooks_pass_on(shop):
    assert [each.get(60) for each in list(map(shop.guarded_and_prepared.delay, "ab"))] == ["<A+>", "<B+>"]
    results = list(map(shop.tenanted.delay, ["a1", "b1", "a2", "b2"]))
    assert [each.get(60) for each in results] == ["a:a1", "b:b1", "a:a2", "b:b2"]


def test_a_batch_knows_its_task_and_a_handler_finds_its_own_ending_stored(shared_site, worker, shop):
    results = list(map(shop.watched.delay, range(4)))
    assert [each.get(60) for each in results] == [shop.watched.name] * 4
    until(lambda: len(shared_site.notes("own state")) == 4)
    assert {note["state"] for note in shared_site.notes("own state")} == {"SUCCESS"}
    until(lambda: f"{shop.watched.name}[{results[0].id}]: inside the batch" in worker.output)


def test_a_call_that_ignores_its_result_is_never_left_started(shared_site, shop):
    ids = [shop.app.send_task(shop.unheard.name, (number,)).id for number in range(2)]
    until(lambda: shared_site.notes("unheard"))
    assert shop.single.delay(1).get(60) == 1
    assert {shop.app.AsyncResult(each).state for each in ids} <= {"PENDING", "SUCCESS"}


def test_terminate_runs_finally_and_keeps_the_model(shared_site, shop):
    result = shop.single.delay("wait-alone")
    until(lambda: shared_site.notes("wait-alone"))
    result.revoke(terminate=True)
    assert shop.single.delay("next").get(30) == "next"
    assert (len(shared_site.notes("finally")), shared_site.notes("swallowed")) == (1, [])
    with pytest.raises(TaskRevokedError):
        result.get(60)


def test_terminate_with_sigusr1_is_a_soft_time_limit_as_in_celery(shared_site, shop):
    result = shop.single.delay("wait-soft")
    until(lambda: shared_site.notes("wait-soft"))
    result.revoke(terminate=True, signal="SIGUSR1")
    assert shop.single.delay("next").get(30) == "next"
    assert len(shared_site.notes("soft")) == 1
    until(lambda: result.state == "REVOKED")


def test_the_batch_mates_of_a_terminated_call_get_their_answers(shared_site, shop):
    first, stuck, last = map(shop.batched.delay, [1, "wait-batch", 3])
    until(lambda: shared_site.notes("wait-batch"))
    stuck.revoke(terminate=True)
    assert (first.get(30), last.get(30)) == (1, 3)
    assert [note["items"] for note in shared_site.notes("batch")] == [[1, "wait-batch", 3], [1, 3]]
    assert shared_site.notes("batch")[0]["depth"] == 1, "with no hooks, the calls need not be nested"
    until(lambda: stuck.state == "REVOKED")


def test_an_interrupt_that_comes_late_never_strikes_the_next_call(shop):
    pairs = []
    for step in range(60):
        pairs.append((shop.single.delay(step / 10_000), shop.single.delay(0.005)))
        pairs[-1][0].revoke(terminate=True)
        assert pairs[-1][1].get(30) == 0.005
    until(lambda: {cancelled.state for cancelled, _ in pairs} <= {"REVOKED", "SUCCESS"})


def test_calls_of_like_cost_share_a_batch_within_the_budget(shared_site, shop):
    texts = ["x" * length for length in (2, 90, 3, 40, 2, 45, 3, 40)]
    for values in ([each.get(60) for each in list(map(shop.costed.delay, texts))], shop.costed.imap(texts)):
        assert list(values) == list(map(len, texts))
    batches = [note["lengths"] for note in shared_site.notes("costed")]
    assert all(max(each) * len(each) <= 100 and max(each) <= 2 * min(each) for each in batches)
    assert max(map(len, batches)) > 1


def test_a_later_step_above_max_cost_fails_with_both_numbers(shop):
    with pytest.raises(PayloadError, match=r"costs 101.*max_cost of 100"):
        chain(shop.single.s("x" * 101), shop.costed.s()).delay().get(60)


def test_a_call_whose_deadline_passes_beside_the_model_never_reaches_the_function(shared_site, shop):
    late = shop.slowly_prepared.apply_async(("late",), deadline=2)
    slow = shop.slowly_prepared.delay(2.0)  # Preparing it takes as long as the whole deadline.
    with pytest.raises(DeadlineError):
        late.get(60)
    assert slow.get(60) == 2.0
    assert [note["items"] for note in shared_site.notes("prepared")] == [[2.0]]
    with pytest.raises(DeadlineError):
        shop.app.AsyncResult(late.id).get(60)


def test_every_finished_call_has_timings(shared_site, shop):
    batch = list(map(shop.batched.delay, [0.1, 2, 3]))
    batch[0].get(60)  # Fetched among other tasks' calls, it could be cut short, and the rest would wait.
    blocking = shop.single.delay(0.3)
    failed, late = shop.single.delay("fail"), shop.single.apply_async((1,), deadline=0.001)
    late = shop.app.AsyncResult(late.id)
    for result in (blocking, *batch, failed, late):
        result.get(60, propagate=False)
        assert (result.timings.version, result.timings.gpu) == ("v7", None)
        assert result.timings.worker == shared_site.status()["workers"][0]["name"]
    assert (blocking.timings.ran >= 0.3, blocking.timings.batch_size) == (True, 1)
    assert all(each.timings.ran >= 0.1 and each.timings.batch_size == 3 for each in batch)
    assert (failed.timings.batch_size, late.timings.batch_size, late.timings.waited > 0) == (1, 0, True)
    assert "gpuworkers_timings" not in shop.single.delay("retry").get(60)


def test_a_call_that_the_worker_ends_is_signalled_and_has_timings_too(site):
    site.redis()
    receiver = "lambda exception, **_: note('failure', error=type(exception).__name__)"
    shop = site.app(f"{APP}from celery import signals; signals.task_failure.connect({receiver}, weak=False)")
    shop.single.apply_async((1,), deadline=0.001)
    worker = site.worker("net")
    assert until(lambda: site.notes("failure"))[0]["error"] == "DeadlineError"
    assert "Traceback" not in worker.output
    result = shop.single.apply_async(("wait-limit",), time_limit=0.5)
    with pytest.raises(TimeLimitExceeded):
        result.get(60)
    assert (result.timings.ran >= 0.5, result.timings.batch_size, result.timings.version) == (True, 1, "v7")
