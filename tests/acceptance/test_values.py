"""A value arrives as what it was, whichever way it travels, or is refused."""

import base64
import json
import pickle

import numpy as np
import pytest
from celery import chord

from gpuworkers import PayloadError
from gpuworkers.testing import inline
from tests.support.waiting import until

APP = """
import numpy as np

@gpu.model(memory="1GiB", framework="other")
def net(slot):
    pass

@gpu.task(model=net, batch=4)
def echo(model, values):
    return values

def described(*values, **named):
    return [repr(value) for value in (*values, *named.values())]

@gpu.task(model=net)
def seen(model, *values, **named):
    return described(*values, **named)

@app.task
def ordinary_seen(*values, **named):
    return described(*values, **named)

@app.task
def ordinary_echo(value):
    return value

def retry_twice(self, value):
    if self.request.retries < 2:
        raise self.retry(countdown=0)
    return value

@gpu.task(model=net, bind=True)
def retried(self, model, value):
    return retry_twice(self, value)

ordinary_retried = app.task(retry_twice, bind=True)

@gpu.task(model=net, batch=4, autoretry_for=(KeyError,), default_retry_delay=0)
def autoretried(model, values, names):
    first = [not (HERE / name).exists() for name in names]
    for name in names:
        (HERE / name).touch()
    return [KeyError() if fails else value for value, fails in zip(values, first)]

@gpu.task(model=net, bind=True)
def replaced(self, model, value):
    return self.replace(echo.s(value))

@gpu.task(model=net, bind=True)
def reporting(self, model, value):
    self.update_state(state="HALFWAY", meta=value)
    wait_for(self.request.id)

@gpu.task(model=net)
def complain(model, value):
    raise ValueError(value)

@app.task
def errback(request, error, traceback, *, extra):
    note("errback", extra=repr(extra))

@gpu.task(model=net)
def counts(model):
    return dict(zip(*np.unique(["cat", "dog", "cat"], return_counts=True))) | {np.int64(7): 0}
"""

LOOKALIKES = [
    {"__gpuworkers__": 1, "type": "path", "path": "/a"},
    {"__gpuworkers__": 2, "type": "dict", "items": [["a", 1]]},
    {"__gpuworkers__": "mine", "inner": {"__gpuworkers__": b"bytes"}},
    {"__type__": "decimal", "__value__": "1.5"},
    {"__type__": "unheard of", "__value__": 1},
]
DATA = {"all": LOOKALIKES}
SEEN = repr(DATA)


@pytest.fixture(scope="module")
def shop(shared_site):
    shared_site.redis()
    shop = shared_site.app(APP)
    shared_site.start_worker(None, "--pool=solo")
    shared_site.worker("net")
    return shop


@pytest.mark.parametrize("value", LOOKALIKES)
def test_data_that_looks_like_an_envelope_is_still_data(shop, value):
    for task in (shop.seen, shop.ordinary_seen):
        assert task.delay(value, named=value).get(60) == [repr(value)] * 2
    for task in (shop.echo, shop.ordinary_echo):
        assert task.delay(value).get(60) == value
    assert list(shop.echo.imap([1, value, 2])) == [1, value, 2]
    assert list(shop.seen.imap([1], kwargs={"named": value})) == [["1", repr(value)]]
    with inline(shop.gpu):
        assert shop.seen.delay(value).get() == [repr(value)]
        assert shop.retried.delay(value).get() == value
        assert (shop.echo.s(value) | shop.seen.s(value)).delay().get() == [repr(value)] * 2


@pytest.mark.parametrize("first", ["echo", "ordinary_echo", "retried", "ordinary_retried", "replaced"])
def test_the_later_steps_of_a_canvas_are_packed_once(shop, first):
    step, array = getattr(shop, first).s(DATA), np.arange(3)
    for last in (shop.seen, shop.ordinary_seen):
        steps = step.clone() | shop.echo.s() | shop.ordinary_echo.s() | last.s(DATA, array, named=DATA)
        assert steps.delay().get(60) == [SEEN, SEEN, repr(array), SEEN]
        gathered = chord([step.clone(), step.clone()], last.s(DATA, array))
        assert gathered.delay().get(60) == [repr([DATA, DATA]), SEEN, repr(array)]


def test_states_retries_errors_and_errbacks_carry_such_data_too(shared_site, shop):
    assert shop.autoretried.delay(DATA, "once").get(60) == DATA
    running = shop.reporting.delay(DATA)
    until(lambda: running.state == "HALFWAY")
    assert running.info == DATA
    shared_site.release(running.id)
    failed = shop.complain.apply_async((DATA,), link_error=shop.errback.s(extra=LOOKALIKES[0]))
    (by_imap,) = shop.complain.imap([DATA], return_exceptions=True)
    for error in (failed.get(60, propagate=False), by_imap):
        assert type(error) is ValueError
        assert repr(LOOKALIKES[-1]) in str(error)
    assert until(lambda: shared_site.notes("errback"))[0]["extra"] == repr(LOOKALIKES[0])


def test_an_app_that_pickles_keeps_such_data_too(site):
    redis = site.redis().client
    settings = 'task_serializer="pickle", result_serializer="pickle", accept_content=["pickle"]'
    shop = site.app(f"app.conf.update({settings})\n{APP}")
    sent = shop.ordinary_echo.delay(DATA)
    args, _, _ = pickle.loads(base64.b64decode(json.loads(redis.rpop("celery"))["body"]))
    assert site.runtime.payloads.unpack(args) == [DATA]
    shop.app.backend.mark_as_done(sent.id, DATA)
    assert sent.get(60) == DATA


def test_a_keyword_with_a_reserved_name_is_refused(shop):
    for named in (LOOKALIKES[0], LOOKALIKES[3]):
        with pytest.raises(PayloadError, match="keyword"):
            shop.seen.delay(**named)
        with pytest.raises(PayloadError, match="keyword"):
            (shop.echo.s(1) | shop.seen.s(**named)).delay()


def test_a_masked_array_keeps_its_mask(shop):
    sent = np.ma.array(np.arange(9000.0), mask=np.arange(9000) % 2, fill_value=-1)
    for back in (shop.echo.delay(sent).get(60), *shop.echo.imap([sent])):
        assert back.filled().tolist() == sent.filled().tolist()


def test_numpy_keys_become_plain_ones(shop):
    assert shop.counts.delay().get(60) == {"cat": 2, "dog": 1, "7": 0}
