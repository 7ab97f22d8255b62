"""`gpuworkers detect`, through real workers with stand-in models."""

import os
import signal
import sys
from collections import Counter
from pathlib import Path

import pytest
from PIL import Image

from tests.media.camera import PASSWORD, Camera
from tests.media.clips import HEIGHT, RATE, WIDTH, numbered, write_numbered, write_sound, zero
from tests.media.pools import json_lines, printed
from tests.support.waiting import until


def test_good_and_bad_files_come_out_in_order_and_the_status_says_that_some_failed(pool, media):
    odd = os.fsdecode(b"e caf\xe9.JPG")
    for name in ("a.png", odd, ".hidden.png"):
        Image.fromarray(numbered(30)).save(media / name, "PNG")
    write_numbered(media / "b.mp4", 2 * RATE)
    (media / "c.jpg").touch()
    (media / "d.mp4").write_text("not a video")

    lines = json_lines(pool.site.cli("detect", media.relative_to(pool.site.folder), "--json"), status=1)

    assert [(Path(line["source"]).name, line.get("time"), "error" in line) for line in lines] == [
        ("a.png", None, False),
        ("b.mp4", 0, False),
        ("b.mp4", 1, False),
        ("c.jpg", None, True),
        ("d.mp4", None, True),
        (odd, None, False),
    ]
    assert lines[0] == {
        "source": f"media/{media.name}/a.png",
        "width": WIDTH,
        "height": HEIGHT,
        "detections": [{"label": "car", "score": 0.95, "box": [30, 48, 40, 96]}],
    }
    assert "c.jpg: the file is empty" in lines[3]["error"]


def test_damaged_files_give_what_decodes_with_a_warning_and_the_rest_are_counted(pool, media):
    zero(write_numbered(media / "a.mp4", 20 * RATE, muxer={"movflags": "faststart"}), 0.6)
    Image.fromarray(numbered(30)).save(media / "b.jpg")
    os.truncate(media / "b.jpg", (media / "b.jpg").stat().st_size - 2)
    part = write_numbered(media / "c.ts", 10 * RATE).read_bytes()
    (media / "c.ts").write_bytes(part + part)
    write_sound(media / "memo.mp4")
    (media / "b.xmp").touch()

    done = pool.site.cli("detect", media, "--json")

    frames = Counter(Path(line["source"]).name for line in json_lines(done))
    assert (frames["b.jpg"], frames["c.ts"]) == (1, 20)
    assert done.stderr.splitlines() == [
        "Passed over: 1 .mp4, 1 .xmp.",
        "The pool is ready.",
        f"Warning: {media}/a.mp4: {20 - frames['a.mp4']} of 20 sampled frames are lost to damage.",
        f"Warning: {media}/b.jpg: the file is cut off, and none of the picture is missing. "
        "Copy it again if you can.",
    ]


def test_one_video_is_shared_among_the_workers_and_each_frame_comes_once(pool, media):
    clip = write_numbered(media / "long.mp4", 140)
    before = len(pool.calls("detector"))
    with pool.holding("detector"):
        command = pool.site.start("detect", clip, "--fps", RATE, "--json")
        until(lambda: len({pid for pid, _ in pool.calls("detector")[before:]}) == 2)
    assert command.wait() == 0

    lines = printed(command)
    assert [(line["time"], line["detections"][0]["box"][0]) for line in lines] == [
        (number / RATE, pytest.approx(number, abs=1)) for number in range(140)
    ]
    assert sum(images for _, images in pool.calls("detector")[before:]) == 140


def test_drawn_boxes_follow_the_object_and_odd_names_print_as_text(pool, media, tmp_path):
    write_numbered(media / "clip.mp4", 3 * RATE)
    Image.fromarray(numbered(0)).save(media / os.fsdecode(b"\x1b[2J\xff.png"))

    done = pool.site.cli("detect", media, "--draw", tmp_path / "new", "--fps", 0.5)

    assert done.stdout.splitlines() == [
        f"{media}/\\x1b[2J\\xff.png: car 0.95",
        f"{media}/clip.mp4 at 0:00.00: car 0.95",
        f"{media}/clip.mp4 at 0:02.00: car 0.95",
    ]
    assert len(list((tmp_path / "new").iterdir())) == 3
    with Image.open(tmp_path / "new/clip-00002.000s.boxes.jpg") as drawn:
        edge = drawn.getpixel((50, 80))
    assert max(edge) - min(edge) > 30, "the clip is grey, and only a box has colour"


@pytest.mark.parametrize("flags", [("--labels", "cat"), ("--threshold", "0.96")])
def test_labels_and_threshold_reach_the_detector_for_photos_and_videos(pool, media, flags):
    write_numbered(media / "clip.mp4", 1)
    Image.fromarray(numbered(0)).save(media / "photo.png")
    lines = json_lines(pool.site.cli("detect", media, "--json", *flags))
    assert [line["detections"] for line in lines] == [[], []]


def test_an_unknown_label_is_one_error_rather_than_one_a_file(pool, media):
    done = pool.site.cli("detect", write_numbered(media / "clip.mp4", 1), "--labels", "car,cta", "--json")
    assert (done.returncode, done.stdout) == (2, "")
    assert "no label 'cta'" in done.stderr


def test_a_video_outside_the_media_roots_fails_once_however_many_spans_it_has(pool, tmp_path):
    clip = write_numbered(tmp_path / "private.mp4", 50)
    (line,) = json_lines(pool.site.cli("detect", clip, "--fps", RATE, "--json"), status=1)
    assert line["error"].startswith(f"{clip}: outside media_roots")


@pytest.fixture
def interruptible():
    """A shell starts background jobs with Ctrl-C ignored, and their children would inherit that."""
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, before)


@pytest.mark.usefixtures("interruptible")
def test_a_stream_that_is_stopped_and_started_gives_detections_on_both_sides_of_its_gap(pool, tmp_path):
    with Camera(tmp_path) as camera:
        command = pool.site.start("detect", camera.url, "--fps", 5, "--json", "--draw", tmp_path / "drawn")
        until(lambda: printed(command))
        camera.stop()
        until(lambda: "Reconnecting" in command.output)
        camera.start()
        until(lambda: any("gap" in line for line in printed(command)[:-1]))
        command.signal(signal.SIGINT)
        assert command.wait() == 0

    lines = printed(command)
    ((place, gap),) = [(place, line["gap"]) for place, line in enumerate(lines) if "gap" in line]
    before, after = lines[place - 1], lines[place + 1]
    assert before["time"] <= gap[0] < gap[1] <= after["time"]
    assert before["detections"] and after["detections"]
    assert len(list((tmp_path / "drawn").iterdir())) >= 2
    assert PASSWORD not in command.output


def test_watching_ends_after_the_duration_and_a_stream_that_gave_nothing_has_failed(pool, tmp_path):
    with Camera(tmp_path) as camera:
        done = pool.site.cli("detect", f"{camera.url}-mistyped", "--duration", 1, "--json")
    (line,) = json_lines(done, status=1)
    assert "door-mistyped: " in line["error"]


@pytest.mark.parametrize("flags", [("--fps", "0"), ("--fps", "nan"), ("--threshold", "90")])
def test_a_number_out_of_range_is_wrong_usage(site, flags):
    assert site.cli("detect", "a.jpg", *flags).returncode == 2


def test_a_path_that_is_not_there_fails_without_starting_a_pool(site):
    done = site.cli("detect", "missing.jpg")
    assert (done.returncode, done.stdout) == (1, "")
    assert "missing.jpg: No such file" in done.stderr
    assert not (site.folder / "home" / "broker").exists()


def test_without_the_media_packages_tasks_import_and_the_commands_say_what_to_install(site):
    script = """if True:
        import sys
        sys.modules.update(dict.fromkeys(["numpy", "PIL", "av", "keras", "pillow_heif"]))
        import gpuworkers.tasks
        from gpuworkers.cli.main import main
        main()
    """
    assert "--draw" in site.run(sys.executable, "-c", script, "detect", "--help").stdout
    for command in (["detect", "a.jpg"], ["index", ".", "--index", "a.index"], ["demo"]):
        done = site.run(sys.executable, "-c", script, *command)
        assert done.returncode == 1
        assert done.stderr.startswith("Error:")
        assert "pip install '.[" in done.stderr
