"""What `profile` makes of its measurements, and how it edits the config file."""

import codecs
import tomllib

import pytest
from hypothesis import given
from hypothesis import strategies as st

from gpuworkers.profiling import advice
from gpuworkers.profiling.findings import Recommendation
from gpuworkers.profiling.writing import config_values, write_values
from gpuworkers.settings.units import GiB, MiB, parse_size

VALUES = {"memory": "2GiB", "batch": 16}


def search(needed, guess, ceiling):
    tries = []

    def works(cap):
        tries.append(cap)
        return cap >= needed

    return advice.smallest_cap(works, guess, ceiling), tries


@given(st.integers(64 * MiB, 80 * GiB), st.integers(0, 160 * GiB), st.floats(1, 50))
def test_the_recommendation_is_within_thirty_percent_of_the_need_however_wrong_the_guess(needed, guess, room):
    ceiling = int(needed * room)

    smallest, tries = search(needed, guess, ceiling)

    assert needed <= smallest <= ceiling
    assert 1.1 * needed <= advice.with_margin(smallest) <= 1.3 * needed
    assert len(tries) == len(set(tries)) <= 14


def test_a_good_guess_costs_two_loads():
    assert len(search(needed=GiB, guess=GiB, ceiling=8 * GiB)[1]) == 2


def test_the_search_ends_for_a_model_that_needs_nothing():
    assert search(needed=0, guess=0, ceiling=GiB)[0] <= 1.1 * advice.LEAST_CAP_BYTES


def test_sizes_double_and_end_at_the_limit():
    assert [advice.batch_sizes(most) for most in (1, 4, 6)] == [[1], [1, 2, 4], [1, 2, 4, 6]]


def test_one_flat_step_does_not_end_the_survey_but_two_do():
    assert not advice.has_levelled_off({1: 10, 2: 20, 4: 20})
    assert advice.has_levelled_off({1: 10, 2: 20, 4: 20, 8: 20.5})


def test_the_smallest_batch_near_the_best_rate_is_chosen():
    assert advice.best_batch({1: 10, 2: 85, 4: 92, 8: 100, 16: 60}) == 4


@given(st.integers(1, 200_000))
def test_a_written_size_reads_back_exactly(mebibytes):
    assert (
        parse_size(config_values(Recommendation(memory_bytes=mebibytes * MiB))["memory"]) == mebibytes * MiB
    )


@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize(
    ("mark", "encoding"), [(b"", "utf-8"), (codecs.BOM_UTF8, "utf-8"), (codecs.BOM_UTF16_BE, "utf-16-be")]
)
def test_comments_encoding_and_line_endings_are_kept(tmp_path, newline, mark, encoding):
    def saved(text):
        return mark + text.replace("\n", newline).encode(encoding)

    path = tmp_path / "pool.toml"
    path.write_bytes(saved('# Größe\n[models.a]\nmemory = "10240MiB"   # why\nbatch = 128\n'))

    write_values(path, "a", VALUES)

    assert path.read_bytes() == saved('# Größe\n[models.a]\nmemory = "2GiB"   # why\nbatch = 16\n')


@pytest.mark.parametrize(
    "text",
    [
        "",
        "[pool]\nlease = 3",
        "[pool]\r\nlease = 3\n# mixed\r\n",
        "[models.b]\nbatch = 1\n\n# Devices\n[[devices]]\nindex = 0\n",
        "[models.'a.v2'.options]\nweights = 'w'\n",
        "[models.'a.v2']\nbatch = 1\n[pool]\nlease = 3\n[models.b]\nbatch = 1\n",
        "[models]\n'a.v2' = {batch = 1}\n",
        "models.'a.v2'.batch = 1\n",
        "models = {b = {batch = 1}}\n",
    ],
)
def test_the_values_land_in_the_models_table_however_the_file_is_laid_out(tmp_path, text):
    path, link = tmp_path / "pool.toml", tmp_path / "link.toml"
    path.write_bytes(text.encode())
    link.symlink_to(path)

    write_values(link, "a.v2", VALUES)

    assert tomllib.loads(path.read_text())["models"]["a.v2"].items() >= VALUES.items()
