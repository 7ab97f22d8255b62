"""Threads that are woken in a line all wake, whatever has become of those ahead of them."""

import math
import threading
import time
from concurrent.futures import Future
from unittest import mock

import pytest

from gpuworkers.bridge.results.watching import Watch
from gpuworkers.client import waiter as waking
from gpuworkers.client.waiter import Waiter, hand_over
from tests.support.waiting import PATIENCE_SECONDS, until


@pytest.fixture(autouse=True)
def line(monkeypatch):
    """One of this test's own, which a slow machine does not make wake everybody at once."""
    made, stock, ours = waking._Line(), waking._line, (threading.current_thread().name, "asleep")
    monkeypatch.setattr(waking, "_line", lambda: made if threading.current_thread().name in ours else stock())
    monkeypatch.setattr(waking, "LINE_SECONDS", math.inf)
    return made


def asleep():
    """A waiter on which a thread sleeps, and what that thread takes."""
    waiter, taken = Waiter(), Future()
    threading.Thread(target=lambda: taken.set_result(waiter.take()), name="asleep", daemon=True).start()
    until(lambda: waiter.signal is not None)
    return waiter, taken


def stuck(*, is_main=False):
    """A waiter whose thread does not get to run."""
    waiter = Waiter()
    waiter.signal, waiter.is_main = threading.Lock(), is_main
    waiter.signal.acquire()
    return waiter


def test_each_of_many_threads_takes_its_own():
    waiters, taken = zip(*(asleep() for _ in range(12)), strict=True)
    hand_over((waiter, number) for number, waiter in enumerate(waiters))
    assert [each.result(PATIENCE_SECONDS) for each in taken] == list(range(12))


def test_a_thread_is_woken_only_once_the_one_before_has_run(line):
    first, second = stuck(), stuck()
    hand_over([(first, 1), (second, 2)])
    assert (first.signal.locked(), second.signal.locked()) == (False, True)
    line.wake_next()
    assert not second.signal.locked()


def test_a_line_that_moves_slowly_is_woken_at_once(monkeypatch):
    monkeypatch.setattr(waking, "LINE_SECONDS", -1)
    waiters = [stuck() for _ in range(3)]
    hand_over((waiter, 1) for waiter in waiters)
    assert not any(waiter.signal.locked() for waiter in waiters)


def test_one_that_has_timed_out_and_the_main_thread_hold_up_nobody(line):
    gone, (waiter, taken) = Waiter(), asleep()
    assert gone.take(time.monotonic()) is None
    waiter.arrived.append("mine")
    line.join([gone, stuck(is_main=True), waiter])
    assert taken.result(PATIENCE_SECONDS) == "mine"


def test_the_main_thread_takes_nobody_out_of_the_line_since_a_signal_could_keep_it_from_waking_them(line):
    first, second = stuck(), stuck()
    hand_over([(first, 1), (second, 2)])
    with mock.patch.object(threading, "main_thread", threading.current_thread):
        assert Waiter().take(time.monotonic()) is None
    assert second.signal.locked()


def test_a_thread_whose_wait_ends_in_an_error_still_wakes_the_next(line):
    behind, taken = asleep()

    def acquire(timeout=None):
        if timeout is not None:
            hand_over([(failing, 1), (behind, 2)])
            raise TimeoutError  # As gevent's `Timeout` does to a greenlet.

    failing = Waiter()
    with mock.patch.object(
        waking, "threading", wraps=threading, TIMEOUT_MAX=threading.TIMEOUT_MAX
    ) as patched:
        patched.Lock.return_value = mock.Mock(acquire=acquire)
        patched.get_ident.return_value = None
        with pytest.raises(TimeoutError):
            failing.take()
    assert taken.result(PATIENCE_SECONDS) == 2


def test_a_streams_wait_that_has_ended_leaves_the_listener_nothing_to_look_for():
    watcher = mock.Mock()
    listener = watcher.listener_of.return_value
    listener.take_recent.return_value = None
    with Watch(watcher, None, b"key", time.monotonic() + 600, is_one_of_many=True) as watch:
        assert watch.next_wake(math.inf, math.inf) < math.inf
    assert not listener.expect.called
    assert not listener.watch.called
