import itertools
import math
import os
import random
import socket
from fractions import Fraction

import av
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from gpuworkers.tasks.media import containers
from gpuworkers.tasks.media.containers import measure
from gpuworkers.tasks.media.sampling import FRAMES_PER_SPAN, Span, Timing
from gpuworkers.tasks.media.video import read_frame, read_span
from gpuworkers.tasks.sources import MediaError
from tests.media.clips import HEIGHT, RATE, WIDTH, number_of, numbered, write_clip, write_numbered

FRAMES = 300
B_FRAMES = {"x264-params": "keyint=40:bframes=3:b-adapt=0:scenecut=0"}
OPEN_GOP = {"x264-params": B_FRAMES["x264-params"] + ":open-gop=1"}
LATE = range(100 * RATE, 100 * RATE + FRAMES)
KINDS = {
    "plain.mp4": {"options": B_FRAMES},
    "late.mp4": {"options": B_FRAMES, "stamps": LATE},
    "open-gop.mp4": {"options": OPEN_GOP},
    "fragmented.mp4": {"options": B_FRAMES, "muxer": {"movflags": "frag_keyframe+empty_moov"}},
    "late.mkv": {"options": B_FRAMES, "stamps": LATE},
    "no-length.webm": {"codec": "libvpx", "muxer": {"live": "1"}},
    "late-open-gop.ts": {"options": OPEN_GOP, "stamps": LATE},
    "intra-refresh.ts": {"options": {"x264-params": "intra-refresh=1:keyint=40"}},
    "h264.avi": {"options": B_FRAMES},
    "mpeg4.avi": {"codec": "mpeg4", "options": {"bf": "2"}},
    "dvd.mpg": {"codec": "mpeg2video", "options": {"bf": "2"}},
    "plain.flv": {"options": B_FRAMES},
    "plain.wmv": {"codec": "wmv2"},
}


def by_spans(path, fps):
    return [sample for span in measure(path).spans(fps) for sample in read_span(path, span)]


def times_and_numbers(samples):
    return [(sample.time, number_of(sample.pixels)) for sample in samples]


@pytest.mark.parametrize("name", KINDS)
def test_spans_give_every_frame_once_at_its_true_time(tmp_path, name):
    path = write_numbered(tmp_path / name, FRAMES, **KINDS[name])

    samples = by_spans(path, RATE)

    assert times_and_numbers(samples) == [(number / RATE, number) for number in range(FRAMES)]
    straight = read_span(path, Span(RATE))
    assert all(np.array_equal(a.pixels, b.pixels) for a, b in zip(samples, straight, strict=True))


@pytest.mark.parametrize("fps", [0.3, 1, 7, 1000])
def test_a_variable_rate_gives_the_first_frame_of_each_tick_however_it_is_split(tmp_path, fps):
    pauses = random.Random(1).choices([1, 2, 3, 40, 1100], weights=[8, 8, 8, 3, 1], k=119)
    stamps = [0, *itertools.accumulate(pauses)]
    path = write_numbered(tmp_path / "screen.mkv", len(stamps), rate=100, stamps=stamps, options=B_FRAMES)
    ticks = itertools.groupby(
        enumerate(stamps), key=lambda pair: math.floor(Fraction(str(fps)) * pair[1] / 100)
    )
    expected = [(stamp / 100, number) for number, stamp in (next(frames) for _, frames in ticks)]

    spans = list(Timing(measure(path).duration, frame_rate=5).spans(fps))

    assert len(spans) > 1
    assert times_and_numbers(s for span in spans for s in read_span(path, span)) == expected
    assert times_and_numbers(read_span(path, Span(fps))) == expected


def test_a_rate_that_no_float_holds_still_lands_on_whole_seconds(tmp_path):
    path = write_numbered(tmp_path / "clip.mp4", FRAMES)
    assert [sample.time for sample in by_spans(path, 0.3)] == [0, 3.36, 6.68, 10]


@given(st.floats(0, 2000), st.floats(0.1, 240), st.floats(0.001, 1000))
def test_spans_leave_no_hole_and_the_last_is_open(duration, frame_rate, fps):
    timing = Timing(min(duration, 2000 / frame_rate), frame_rate)
    spans = list(timing.spans(fps))
    assert [span.first for span in spans] == [0, *(span.stop for span in spans[:-1])]
    assert spans[-1].stop is None
    assert all(timing.share(span) <= FRAMES_PER_SPAN + 1 for span in spans)


def test_a_frame_is_found_again_by_its_reported_time(tmp_path):
    path = write_numbered(tmp_path / "clip.mp4", 90, rate=30, options=B_FRAMES)
    for sample in by_spans(path, 7):
        assert number_of(read_frame(path, sample.time).pixels) == number_of(sample.pixels)
    with pytest.raises(MediaError, match="ends before"):
        read_frame(path, 60)


@pytest.mark.parametrize("mirrored", [False, True])
@pytest.mark.parametrize("quarter_turns", range(4))
def test_turned_and_mirrored_clips_come_out_upright(tmp_path, quarter_turns, mirrored):
    upright = numbered(77)
    stored = np.rot90(upright[:, ::-1] if mirrored else upright, -quarter_turns)
    path = write_clip(
        tmp_path / "phone.mp4",
        [stored],
        adjust=lambda stream: stream.set_display_rotation(90 * quarter_turns, hflip=mirrored),
    )
    (sample,) = by_spans(path, 1)
    assert sample.pixels.shape == upright.shape
    assert np.abs(sample.pixels.astype(int) - upright).mean() < 3


def test_pixels_that_are_not_square_are_shown_at_their_display_size(tmp_path):
    def stretch(stream):
        stream.codec_context.sample_aspect_ratio = Fraction(2)

    path = write_numbered(tmp_path / "wide.mp4", 1, adjust=stretch)
    assert by_spans(path, 1)[0].pixels.shape == (HEIGHT, 2 * WIDTH, 3)


def test_sound_that_outlasts_the_pictures_is_not_taken_for_damage(tmp_path):
    path = write_numbered(tmp_path / "clip.mkv", 2 * RATE, sound=30)
    assert [number_of(sample.pixels) for sample in by_spans(path, 1000)] == list(range(2 * RATE))


def test_a_damaged_packet_costs_only_the_frames_near_it(tmp_path):
    path = write_numbered(tmp_path / "clip.mp4", FRAMES, options=B_FRAMES)
    with av.open(path) as container:
        position = next(itertools.islice(container.demux(), 50, None)).pos
    with path.open("r+b") as file:
        file.seek(position)
        file.write(b"\xff" * 8)
    assert times_and_numbers(by_spans(path, 1))[4:] == [(second, second * RATE) for second in range(4, 12)]


def test_a_video_that_has_lost_its_index_fails_by_name(tmp_path):
    path = write_numbered(tmp_path / "a.mp4", FRAMES)
    os.truncate(path, path.stat().st_size * 2 // 3)
    with pytest.raises(MediaError, match=r"a\.mp4: .*cut off"):
        measure(path)


@pytest.mark.parametrize("content", [b"", b"not a video" * 100])
def test_a_file_that_is_no_video_fails_by_name(tmp_path, content):
    (tmp_path / "notes.mp4").write_bytes(content)
    with pytest.raises(MediaError, match=r"notes\.mp4: (not a video|the file is empty)"):
        measure(tmp_path / "notes.mp4")


@pytest.mark.parametrize(
    "playlist",
    [
        "ffconcat version 1.0\nfile private.ts\n",
        "#EXTM3U\n#EXT-X-TARGETDURATION:1\n#EXTINF:1,\nprivate.ts\n#EXT-X-ENDLIST\n",
        "#EXTM3U\n#EXT-X-TARGETDURATION:1\n#EXTINF:1,\nhttp://127.0.0.1:{port}/a.ts\n#EXT-X-ENDLIST\n",
    ],
)
@pytest.mark.parametrize("name", ["holiday.mp4", "holiday.m3u8"])
def test_a_playlist_disguised_as_a_video_opens_nothing_else(tmp_path, playlist, name):
    write_numbered(tmp_path / "private.ts", RATE)
    with socket.create_server(("127.0.0.1", 0)) as server:
        (tmp_path / name).write_text(playlist.format(port=server.getsockname()[1]))
        with pytest.raises(MediaError, match="Playlists are not followed"):
            list(read_span(tmp_path / name, Span(1)))
        server.setblocking(False)
        with pytest.raises(BlockingIOError):
            server.accept()


def test_a_video_outside_the_media_roots_is_refused_even_through_a_link(tmp_path):
    (root := tmp_path / "root").mkdir()
    (root / "link.mp4").symlink_to(write_numbered(tmp_path / "outside.mp4", 1))
    with pytest.raises(MediaError, match="outside media_roots"):
        list(read_span(root / "link.mp4", Span(1), [root]))


def test_frames_past_the_pixel_limit_are_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(containers, "MAX_FRAME_PIXELS", WIDTH * HEIGHT - 1)
    with pytest.raises(MediaError, match="past the limit"):
        measure(write_numbered(tmp_path / "clip.mp4", 1))


def test_a_name_with_odd_bytes_and_signs_is_only_a_name(tmp_path):
    path = write_numbered(tmp_path / "clip.mp4", 1).rename(tmp_path / os.fsdecode(b"concat:caf\xe9 %d.MP4"))
    assert len(by_spans(path, 1)) == 1
