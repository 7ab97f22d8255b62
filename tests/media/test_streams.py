import itertools
import signal
from types import SimpleNamespace

import pytest

from gpuworkers.tasks.media import streams
from gpuworkers.tasks.media.results import Failure, Gap
from gpuworkers.tasks.media.streams import LiveStreams, keep_up, stream_name
from tests.media.camera import PASSWORD, Camera
from tests.media.clips import RATE, number_of
from tests.support.waiting import until


@pytest.fixture
def camera(tmp_path):
    with Camera(tmp_path) as camera:
        yield camera


def news(live):
    while True:
        notices, snapshots = live.take(timeout=30)
        assert notices or snapshots, "the stream gave nothing"
        yield from (*notices, *snapshots)


def test_a_slow_consumer_gets_the_newest_frame_and_none_of_those_it_missed(camera):
    with LiveStreams([camera.url], fps=RATE) as live:
        first = number_of(next(news(live)).pixels())
        until(lambda: (held := live._newest.get(camera.url)) and number_of(held.pixels()) > first + RATE)
        _, (snapshot,) = live.take()
    assert number_of(snapshot.pixels()) > first + RATE


def test_no_more_frames_are_offered_than_the_rate_asks_for(camera):
    with LiveStreams([camera.url], fps=2) as live:
        ticks = [int(snapshot.time * 2) for snapshot in itertools.islice(news(live), 4)]
    assert ticks == sorted(set(ticks))


def test_a_server_that_goes_silent_times_out_and_its_gap_is_reported(camera, caplog):
    with LiveStreams([camera.url], fps=RATE, timeout=1.5) as live:
        events = news(live)
        before = next(events)
        camera.server.send_signal(signal.SIGSTOP)
        until(live.loose_ends)
        camera.server.send_signal(signal.SIGCONT)
        gap = next(event for event in events if isinstance(event, Gap))
        after = next(events)

    assert before.time <= gap.start < gap.end <= after.time
    assert "timed out" in gap.reason
    assert "Reconnecting" in caplog.text
    assert PASSWORD not in caplog.text + repr(gap)


def test_a_stream_that_never_opens_fails_without_its_password_while_the_others_go_on(camera, monkeypatch):
    with LiveStreams([camera.url], fps=RATE) as live:
        next(news(live))
    monkeypatch.setattr(streams, "FIRST_CONTACT_SECONDS", 0)

    with LiveStreams([camera.url.replace(PASSWORD, "wr0ng"), camera.url], fps=RATE) as live:
        events = news(live)
        failure = next(event for event in events if isinstance(event, Failure))
        assert next(events).pixels().any()

    assert "401" in failure.error
    assert "wr0ng" not in repr(failure)


@pytest.mark.parametrize(
    ("url", "name"),
    [
        ("rtsp://ann:p/@ss?@camera:554/live?channel=2", "rtsp://camera:554/live?channel=2"),
        ("rtsps://camera/live?token=abc&channel=2", "rtsps://camera/live?token=***&channel=2"),
        ("rtsp://camera/user=ann&Password=a@b&channel=1", "rtsp://camera/user=ann&Password=***&channel=1"),
    ],
)
def test_a_stream_is_named_without_its_secrets(url, name):
    assert stream_name(url) == name


def decoded_and_lag(seconds_to_decode):
    """Play a minute of 25 packets a second, with a key frame in every 25, against a simulated clock."""
    now = 0.0

    def clock():
        return now

    def packets():
        nonlocal now
        for number in range(60 * RATE):
            now = max(now, number / RATE)
            yield SimpleNamespace(number=number, is_keyframe=number % RATE == 0)

    decoded, lag = [], 0
    for packet in keep_up(packets(), clock):
        decoded.append(packet.number)
        lag = max(lag, now - packet.number / RATE)
        now += seconds_to_decode
    return decoded, lag


def test_a_decoder_that_keeps_up_loses_no_packet():
    assert decoded_and_lag(0.01)[0] == list(range(60 * RATE))


def test_a_slow_decoder_skips_to_key_frames_rather_than_fall_behind():
    decoded, lag = decoded_and_lag(0.1)
    assert lag < 2
    assert all(b == a + 1 or b % RATE == 0 for a, b in itertools.pairwise(decoded))
