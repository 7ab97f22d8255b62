import os
from collections import Counter
from pathlib import Path

import pytest
from PIL import Image

from gpuworkers.tasks.media.inputs import survey
from gpuworkers.tasks.media.walking import walk
from tests.media.clips import write_numbered, write_sound


def touch(folder, *names):
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).touch()


def walked(folder):
    return [str(each.path.relative_to(folder)) for each in walk(folder, Counter())]


def test_a_folder_gives_its_media_by_name_whatever_the_names_hold(tmp_path):
    names = ["A.JPG", "b/c d.mov", "b/é.heic", os.fsdecode(b"caf\xe9.png")]
    touch(tmp_path, *reversed(names))
    assert walked(tmp_path) == names


def test_hidden_and_sidecar_files_are_passed_over_and_counted(tmp_path):
    touch(
        tmp_path,
        "a.jpg",
        "._a.jpg",
        "a.jpg.xmp",
        "a.aae",
        "a.thm",
        "Thumbs.db",
        ".cache/b.jpg",
        "@eaDir/c.jpg",
        "b.XMP",
        "README",
    )
    passed_over = Counter()
    assert [each.path.name for each in walk(tmp_path, passed_over)] == ["a.jpg"]
    assert passed_over == {".xmp": 2, ".aae": 1, ".thm": 1, ".db": 1, "hidden": 3, "no suffix": 1}


def test_the_suffixes_of_real_cameras_are_looked_for(tmp_path):
    names = ["a.CR3", "b.dng", "c.insv", "d.jxl", "e.m2t", "f.nef"]
    touch(tmp_path, *names)
    assert walked(tmp_path) == names


def test_a_hidden_file_or_folder_is_taken_when_it_is_named(tmp_path):
    touch(tmp_path, ".a.jpg", ".b/c.jpg")
    found = walk([tmp_path / ".a.jpg", tmp_path / ".b"], Counter())
    assert [each.path for each in found] == [tmp_path / ".a.jpg", tmp_path / ".b/c.jpg"]


def test_links_are_followed_and_a_loop_ends(tmp_path):
    touch(tmp_path, "photos/a.jpg", "elsewhere/b.jpg")
    (tmp_path / "photos/again").symlink_to(tmp_path / "photos")
    (tmp_path / "photos/more").symlink_to(tmp_path / "elsewhere")
    assert walked(tmp_path / "photos") == ["a.jpg", "more/b.jpg"]


def test_what_is_not_a_readable_file_fails_by_name_in_its_place(tmp_path):
    Image.new("RGB", (8, 8)).save(tmp_path / "b.jpg")
    (tmp_path / "a.jpg").symlink_to("a.jpg")
    os.mkfifo(tmp_path / "c.mp4")

    loop, photo, pipe, missing, url = survey(
        [tmp_path, tmp_path / "d.jpg", "https://ann:secret@example.invalid/e.jpg"], Counter()
    )

    assert photo.path == tmp_path / "b.jpg"
    assert [Path(each.source).name for each in (loop, pipe, missing)] == ["a.jpg", "c.mp4", "d.jpg"]
    assert all(each.error.startswith(each.source) for each in (loop, pipe, missing, url))
    assert "secret" not in url.error


@pytest.mark.parametrize(("photo", "clip"), [("photo", "clip.part"), ("photo.mp4", "clip.jpg")])
def test_a_file_is_judged_by_its_content_whatever_it_is_called(tmp_path, photo, clip):
    Image.new("RGB", (8, 8)).save(tmp_path / photo, "JPEG")
    write_numbered(tmp_path / "clip.mp4", 50).rename(tmp_path / clip)
    (tmp_path / "notes.txt").write_text("hello")

    photo, clip, notes = survey([tmp_path / name for name in (photo, clip, "notes.txt")], Counter())

    assert photo.timing is None
    assert clip.timing.duration == 2
    assert "not an image" in notes.error


def test_a_file_with_only_sound_is_counted_in_a_folder_and_an_error_when_it_is_named(tmp_path):
    memo, passed_over = write_sound(tmp_path / "memo.mp4"), Counter()
    assert (survey(tmp_path, passed_over), passed_over) == ([], {".mp4": 1})
    assert "no video track" in survey(memo, Counter())[0].error
