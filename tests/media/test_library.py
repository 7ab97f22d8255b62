"""An index follows its files as they move, change, break and vanish."""

import os
import shutil
import tempfile
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from gpuworkers.tasks import IndexFileError, PruneRefused
from tests.media.clips import RATE, write_numbered, write_sound, zero
from tests.media.library import Library

FASTSTART = {"movflags": "faststart"}


def counts(report):
    return report.indexed, report.moved, report.unchanged, report.removed


@pytest.mark.parametrize("prune", [False, True])
def test_a_renamed_folder_is_not_embedded_again_and_leaves_no_dead_hit(library, prune):
    for name, number in {"a.jpg": 1, "b.jpg": 2, "b again.jpg": 2}.items():
        library.photo(f"trip/{name}", number)
    library.update()
    (library.root / "trip").rename(library.root / "rome")

    assert counts(library.update(prune=prune)) == (0, 3, 0, 0)
    assert library.embedded == []
    assert library.numbers() == {"rome/a.jpg": 1, "rome/b.jpg": 2, "rome/b again.jpg": 2}


def test_a_library_that_is_copied_to_another_disk_with_new_times_is_recognised(library):
    write_numbered(library.photo("old/a.jpg", 1).with_name("clip.mp4"), 10 * RATE)
    entries = library.update().entries
    shutil.copytree(library.root / "old", library.root / "new", copy_function=shutil.copy)
    shutil.rmtree(library.root / "old")
    (library.root / "old").symlink_to("new")

    assert counts(library.update(library.root / "new")) == (0, 2, 0, 0)
    query = "SELECT CAST(path AS TEXT), count(*) FROM entries JOIN files ON files.id = file GROUP BY 1"
    assert library.sql(query) == [
        (f"{library.root}/new/a.jpg", 1),
        (f"{library.root}/new/clip.mp4", entries - 1),
    ]


def test_copies_are_embedded_once_and_each_has_its_hit(library):
    library.photo("a.jpg", 1)
    library.photo("b.jpg", 1)
    assert (counts(library.update()), library.embedded) == ((1, 1, 0, 0), ["a.jpg"])
    library.photo("c.jpg", 1)
    assert (counts(library.update()), library.embedded) == ((0, 1, 2, 0), [])
    assert library.numbers() == {"a.jpg": 1, "b.jpg": 1, "c.jpg": 1}


def test_an_edited_file_is_embedded_again_and_a_touched_one_is_not(library):
    library.photo("edited.jpg", 1)
    library.photo("touched.jpg", 2)
    library.update()
    library.photo("edited.jpg", 3)
    library.photo("touched.jpg", 2)
    assert (counts(library.update()), library.embedded) == ((1, 0, 1, 0), ["edited.jpg"])
    assert (counts(library.update(reindex=True)), library.embedded) == (
        (2, 0, 0, 0),
        ["edited.jpg", "touched.jpg"],
    )
    assert library.numbers() == {"edited.jpg": 3, "touched.jpg": 2}


def test_a_file_that_moves_while_the_options_change_is_embedded_and_leaves_no_dead_hit(library):
    path = library.photo("a.jpg", 1)
    library.update()
    path.rename(library.root / "b.jpg")
    assert counts(library.update(objects=False)) == (1, 0, 0, 0)
    assert library.numbers() == {"b.jpg": 1}


@pytest.mark.parametrize("options", [{"reindex": True}, {"objects": False}])
def test_a_disk_that_goes_away_while_files_are_done_again_costs_no_entry(library, options):
    library.photo("a.jpg", 1)
    library.update()
    away = library.root.with_name("away")

    report = library.update(on_progress=lambda done, _: done or library.root.rename(away), **options)

    assert (len(report.failures), library.numbers()) == (1, {"a.jpg": 1})
    away.rename(library.root)
    assert library.update(objects=False).indexed == 1


NAMES = st.sampled_from(["a.jpg", "b.jpg", "c.jpg", "d.jpg"])
CHANGES = st.tuples(
    st.sampled_from(["write", "write", "move", "copy", "delete"]), NAMES, NAMES, st.integers(1, 4)
)


@settings(max_examples=40)
@given(st.lists(st.lists(CHANGES, min_size=2, max_size=6), min_size=2, max_size=4))
def test_after_any_changes_the_index_matches_the_disk_and_no_known_content_was_embedded(rounds):
    with tempfile.TemporaryDirectory() as folder, pytest.MonkeyPatch.context() as monkeypatch:
        library, disk = Library(Path(folder).resolve(), monkeypatch), {}
        for changes in rounds:
            known = set(disk.values())
            for action, name, other, number in changes:
                if action == "write" or (action == "copy" and other in disk):
                    disk[name] = number if action == "write" else disk[other]
                    library.photo(name, disk[name])
                elif action == "move" and name in disk:
                    disk[other] = disk.pop(name)
                    (library.root / name).rename(library.root / other)
                elif action == "delete" and disk.pop(name, None):
                    (library.root / name).unlink()

            report = library.update(confirm_prune=True)

            assert library.numbers() == disk
            assert sorted(disk[name] for name in library.embedded) == sorted(set(disk.values()) - known)
            assert report.indexed + report.moved + report.unchanged == len(disk)


def test_an_unchanged_library_is_rescanned_without_opening_a_file(library, monkeypatch):
    library.photo("a.jpg", 1)
    write_numbered(library.root / "whole.mp4", RATE)
    zero(write_numbered(library.root / "damaged.mp4", 20 * RATE, muxer=FASTSTART), 0.6)
    write_sound(library.root / "memo.mp4")
    first = library.update()
    monkeypatch.setattr(Path, "open", lambda path, *_: pytest.fail(f"{path} was opened"))

    second = library.update()

    assert (second.unchanged, second.partly_read, second.passed_over) == (2, first.partly_read, {".mp4": 1})


def test_a_damaged_clip_keeps_its_warning_until_it_changes_and_is_then_read_again(library):
    clip = write_numbered(library.root / "clip.mp4", 20 * RATE, muxer=FASTSTART)
    whole = clip.read_bytes()
    os.utime(zero(clip, 0.6), (1, 1))
    warnings = []
    report = library.update(on_warning=warnings.append)
    assert (counts(report), list(report.partly_read)) == ((0, 0, 0, 0), warnings)
    assert f"{20 - report.entries} of 20 sampled frames are lost" in warnings[0].warning

    clip = clip.rename(library.root / "renamed.mp4")
    assert [each.source for each in library.update().partly_read] == [str(clip)]
    assert library.embedded == []

    clip.write_bytes(whole)
    report = library.update()
    assert (report.indexed, report.entries, report.partly_read) == (1, 20, ())


def test_a_clip_of_which_nothing_decodes_fails_on_every_run_and_so_does_its_copy(library):
    clip = write_numbered(library.root / "a.mp4", 20 * RATE, muxer=FASTSTART)
    content = clip.read_bytes()
    clip.write_bytes(content[: content.index(b"mdat") + 4].ljust(len(content), b"\0"))
    shutil.copy(clip, library.root / "b.mp4")
    for _ in range(2):
        report = library.update()
        assert counts(report) == (0, 0, 0, 0)
        assert [each.error.startswith(each.source) for each in report.failures] == [True, True]
        assert all("no frame of it can be decoded" in each.error for each in report.failures)


@pytest.fixture
def disks(library):
    """Two photos on a small disk, and five on a large one."""
    for number in range(7):
        library.photo(f"{'small' if number < 2 else 'large'}/2020/{number}.jpg", number)
    library.update()
    return library.root / "small", library.root / "large"


@pytest.mark.parametrize(
    ("left", "named", "reason"),
    [
        (None, "small", "small is missing"),
        ([], "small", "small holds no photos or videos"),
        (["NOT MOUNTED.txt"], "small", "small holds no photos or videos"),
        ([], ".", "small holds no photos or videos"),
        ([".placeholder"], ".", "small holds no photos or videos"),
        (["NOT MOUNTED.txt"], ".", "small holds no photos or videos"),
    ],
)
def test_pruning_with_a_disk_away_loses_nothing_until_it_is_confirmed(library, disks, left, named, reason):
    small, large = disks
    unmount(small, left)

    with pytest.raises(PruneRefused, match=f"{reason}. Pruning would remove 2 of 7 files") as refusal:
        library.update(library.root / named, large, prune=True)

    assert refusal.value.paths == (f"{small}/2020/0.jpg", f"{small}/2020/1.jpg")
    assert len(library.numbers()) == 7
    report = library.update(library.root / named, large, prune=True, confirm_prune=True)
    assert (report.removed, report.failures, len(library.numbers())) == (2, (), 5)


def test_pruning_most_of_the_index_is_refused_and_pruning_a_little_is_not(library, disks):
    small, large = disks
    large.rename(library.root.with_name("away"))
    with pytest.raises(PruneRefused, match="most of the index would go"):
        library.update(prune=True)
    library.root.with_name("away").rename(large)
    shutil.rmtree(small)
    assert library.update(large, prune=True).removed == 0
    assert library.update(prune=True).removed == 2


def unmount(disk, left):
    """`left` is what the mount point then holds, or None if it goes with the disk."""
    shutil.rmtree(disk)
    if left is not None:
        disk.mkdir()
        for name in left:
            (disk / name).touch()


@pytest.mark.parametrize("named", ["work", "."])
@pytest.mark.parametrize(
    ("left", "copied", "copy"),
    [
        ([], 5, shutil.copy2),
        (["NOT MOUNTED.txt"], 5, shutil.copy2),
        (None, 2, shutil.copy2),
        (None, 4, shutil.copy),
    ],
)
def test_copies_from_a_disk_that_is_away_take_none_of_its_entries(library, disks, named, left, copied, copy):
    _, large = disks
    before, work = library.numbers(), library.root / "work"
    work.mkdir()
    copies = {f"work/{number}.jpg": number for number in range(2, 2 + copied)}
    for number in copies.values():
        copy(large / f"2020/{number}.jpg", work)
    unmount(large, left)

    assert (library.update(library.root / named).moved, library.embedded) == (copied, [])
    assert library.numbers() == before | copies


def test_a_whole_copy_of_a_disk_whose_mount_point_has_gone_takes_none_of_its_entries(library):
    disk = library.photo("mnt/archive/a.jpg", 1).parent
    library.update()
    shutil.copytree(disk, library.root / "work")
    unmount(disk, None)
    library.update(library.root / "work")
    assert library.numbers() == {"mnt/archive/a.jpg": 1, "work/a.jpg": 1}


@pytest.mark.parametrize("backup", ["a backup", "the backup"])
def test_a_renamed_folder_leaves_no_dead_hit_while_its_backup_is_away(library, backup):
    for folder in (backup, "old"):
        library.photo(f"{folder}/a.jpg", 1)
    library.update()
    unmount(library.root / backup, [])
    (library.root / "old").rename(library.root / "new")

    assert counts(library.update(library.root / "new", prune=True)) == (0, 1, 0, 0)
    assert library.numbers() == {f"{backup}/a.jpg": 1, "new/a.jpg": 1}


def test_a_renamed_folder_is_followed_though_one_of_its_files_was_deleted(library, disks):
    _, large = disks
    (large / "2020/6.jpg").unlink()
    large.rename(library.root / "big")
    assert (counts(library.update(prune=True)), library.embedded) == ((0, 4, 2, 1), [])
    assert not any(name.startswith("large") for name in library.numbers())


def test_a_file_that_moves_out_of_a_folder_that_is_not_named_leaves_no_dead_hit(library, disks):
    small, large = disks
    (small / "2020/0.jpg").rename(large / "0.jpg")
    library.update(large)
    assert [name for name, number in library.numbers().items() if number == 0] == ["large/0.jpg"]


@pytest.mark.parametrize("reindex", [False, True])
def test_a_run_with_another_model_is_refused_before_anything_changes(library, disks, reindex):
    small, _ = disks
    library.sql("UPDATE meta SET value = 'older-model'")
    before = library.index_path.read_bytes()
    small.rename(library.root / "renamed")
    library.photo("new.jpg", 9)
    with pytest.raises(IndexFileError, match="made by older-model"):
        library.update(reindex=reindex)
    assert library.index_path.read_bytes() == before
