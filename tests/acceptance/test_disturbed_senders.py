"""What befalls one caller, or Redis in the middle of a round trip, leaves every call accounted for."""

import signal
import sys
import textwrap
import threading

import pytest
import redis

from gpuworkers import BrokerError
from gpuworkers.broker import outbox
from gpuworkers.broker.replies import send_replies
from gpuworkers.calls.event import Event, Kind, Reply
from gpuworkers.client.waiter import Waiter

APP = """
@gpu.model(memory="1GiB", framework="other")
def net(slot):
    pass

@gpu.task(model=net)
def echo(model, value):
    note("ran", value=value)
    if value == "held":
        os.kill(int((HERE / "caller").read_text()), signal.SIGUSR1)
        wait_for("signalled")
    return value
"""
LARGE = "x" * 8000


@pytest.fixture
def shop(site):
    site.redis()
    return site.app(APP)


def nearly_fill(client):
    client.config_set("maxmemory", client.info("memory")["used_memory"] + 400_000)


def test_a_nearly_full_redis_takes_all_of_a_round_of_tasks_or_none(site, shop):
    broker, messages = site.runtime.connect(), [outbox.Message(LARGE.encode(), "net", "gpu.net")] * 60
    nearly_fill(site.server.client)
    try:
        outbox.send(broker, site.runtime.payloads, messages)
    except redis.ResponseError:
        messages = []
    assert site.server.client.llen("gpu.net") == len(messages)


def test_a_nearly_full_redis_takes_each_reply_once(site, shop):
    broker = site.runtime.connect()
    nearly_fill(site.server.client)
    send_replies(broker, [("m", Reply([Event(number, Kind.PART, LARGE)])) for number in range(60)])
    assert site.server.client.llen(broker.keys("replies", "m")) == 60


def test_imap_does_not_wait_for_a_refused_password_to_pass(site, shop):
    site.runtime.connect()
    site.server.client.config_set("requirepass", "changed")
    site.server.client.client_kill_filter(_type="normal", skipme=True)
    with pytest.raises(BrokerError, match=r"(?i)password|auth"):
        list(shop.echo.imap([1]))


@pytest.mark.parametrize(
    ("handler", "printed"),
    [("raise TimeoutError('mine')", "mine"), ("print(shop.echo.delay('inner').id and 'sent')", "sent\nheld")],
    ids=["raises", "calls"],
)
def test_a_signal_handler_is_its_own_callers_affair(site, shop, handler, printed):
    site.worker("net")
    script = f"""
        import os, signal, {site.name} as shop

        def handle(*_):
            (shop.HERE / "signalled").touch()
            {handler}

        signal.signal({signal.SIGUSR1}, handle)
        (shop.HERE / "caller").write_text(str(os.getpid()))
        try:
            print(shop.echo.infer("held"))
        except TimeoutError as error:
            print(error)
        assert shop.echo.infer("after") == "after"
    """
    done = site.run(sys.executable, "-c", textwrap.dedent(script))
    assert (done.stdout.strip(), done.returncode) == (printed, 0), done.stderr
    assert [note["value"] for note in site.notes("ran")].count("held") == 1


def test_a_signal_handler_can_make_a_live_call_in_the_middle_of_a_send(site, shop):
    site.worker("net")
    script = f"""
        import signal, {site.name} as shop
        from gpuworkers.broker import outbox
        from gpuworkers.client.gathering import Gatherer

        def interrupt(owner, name):
            def interrupted(*args, **options):
                setattr(owner, name, stock)
                done = stock(*args, **options)
                signal.raise_signal(signal.SIGUSR1)
                return done

            stock = getattr(owner, name)
            setattr(owner, name, interrupted)

        def handle(*_):
            print(shop.echo.infer("inner"), shop.echo.using(deadline=600).infer("hurried"))

        signal.signal(signal.SIGUSR1, handle)
        for step in [(outbox, "send"), (Gatherer, "add")]:
            interrupt(*step)
            print(shop.echo.infer("outer"))
    """
    done = site.run(sys.executable, "-c", textwrap.dedent(script), timeout=60)
    assert done.stdout.split() == ["inner", "hurried", "outer"] * 2, done.stderr
    assert len(site.notes("ran")) == 6


@pytest.mark.parametrize(
    "call",
    ["infer(1)", "delay(1)", "imap([1], return_exceptions=True).__next__()"],
    ids=lambda call: call[:4],
)
def test_a_timeout_from_a_signal_handler_is_not_taken_for_that_of_redis(site, shop, call):
    script = f"""
        import signal, {site.name} as shop
        from gpuworkers.broker.wire import Wire

        def time_out(*_):
            raise TimeoutError("timed out")

        def read_with_an_alarm(wire, count):
            Wire.read = read
            signal.setitimer(signal.ITIMER_REAL, 0.05)
            return read(wire, count + 1)

        shop.echo.delay(0)
        signal.signal(signal.SIGALRM, time_out)
        read, Wire.read = Wire.read, read_with_an_alarm
        try:
            shop.echo.{call}
        except TimeoutError as error:
            print(repr(error))
    """
    done = site.run(sys.executable, "-c", textwrap.dedent(script))
    assert done.stdout.strip() == "TimeoutError('timed out')", done.stderr


def test_a_wake_that_was_cut_short_is_made_up_for_by_the_next():
    waiter = Waiter()
    waiter.signal = threading.Lock()
    waiter.signal.acquire()
    waiter.arrived.append(True)
    waiter.wake()
    assert (waiter.signal.locked(), len(waiter.arrived)) == (False, 1)


def test_a_signal_that_does_not_interrupt_a_wait_is_still_handled(site):
    script = """
        import signal, threading, time
        from gpuworkers.client.waiter import Waiter

        def signal_this_thread():
            while waiter.signal is None:
                time.sleep(0.05)
            signal.pthread_kill(threading.get_ident(), signal.SIGINT)

        signal.signal(signal.SIGINT, signal.default_int_handler)
        waiter = Waiter()
        threading.Thread(target=signal_this_thread).start()
        waiter.take()
    """
    assert "KeyboardInterrupt" in site.run(sys.executable, "-c", textwrap.dedent(script), timeout=60).stderr
