import codecs
from pathlib import Path

import pytest

from gpuworkers import ConfigError
from gpuworkers.settings.config_file import load_settings
from gpuworkers.settings.schema import MODEL_KEYS, POOL_KEYS, Replicas, Settings, model_settings
from gpuworkers.settings.units import GiB, MiB, parse_duration, parse_size

ANNOTATED = Path(__file__).parents[2] / "config" / "gpuworkers.toml"
CLEAN = '[pool]\nheadroom = "1GiB"  # café\n\n[models.net]\nmemory = "3GiB"\nreplicas = {min = 0, max = 4}\n'


def load(tmp_path, data):
    (tmp_path / "pool.toml").write_bytes(data if isinstance(data, bytes) else data.encode())
    return load_settings(tmp_path / "pool.toml")


@pytest.mark.parametrize(
    ("text", "size"),
    [
        ("2GiB", 2 * GiB),
        ("2 gb", 2 * 10**9),
        ("2048M", 2 * GiB),
        ("1.5G", 1536 * MiB),
        (" 2Gi ", 2 * GiB),
        ("0", 0),
    ],
)
def test_sizes_are_read_as_people_type_them(text, size):
    assert parse_size(text) == size


@pytest.mark.parametrize(
    ("value", "reason"),
    [
        (2048, "no unit"),
        ("2", "no unit"),
        (0.4, "fraction"),
        ("40%", "fraction"),
        ("-1G", "not a size"),
        ("1,5G", "not a size"),
    ],
)
def test_a_doubtful_size_is_refused_with_the_reason(value, reason):
    with pytest.raises(ConfigError, match=reason):
        parse_size(value)


def test_durations():
    assert [parse_duration(each) for each in (90, "90s", "5m", "1.5 hours", "250ms", 1e-05)] == [
        90,
        90,
        300,
        5400,
        0.25,
        1e-05,
    ]


@pytest.mark.parametrize(
    "data",
    [
        codecs.BOM_UTF8 + CLEAN.encode(),
        CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("\n", "\r"),
        CLEAN.encode("utf-16"),
    ],
    ids=["BOM", "CRLF", "CR", "UTF-16"],
)
def test_a_file_as_editors_save_it_reads_like_a_clean_one(tmp_path, data):
    assert load(tmp_path, data) == load(tmp_path, CLEAN)
    assert load(tmp_path, data).headroom == GiB


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("[pool]\nheadrom = '1G'", r"\[pool\]: unknown key 'headrom'. Did you mean 'headroom'\?"),
        ("[model.net]\nmemory = '1G'", r"Did you mean 'models'\?"),
        ("[models.net]\nmemory = 3GiB", "not valid TOML.*line 2.*quotes"),
        ("[models.net]\nreplicas = {min = 3, max = 2}", r"\[models.net\]: replicas: min \(3\) is above max"),
        ("[models.net]\nframework = 'pytorch'", r"Did you mean 'torch'\?"),
        ("[pool]\nrequire_gpu = 'yes'", "true or false"),
        ("[devices]\nindex = 0", "double brackets"),
        ("[[devices]]\nindex = 0", "both `index` and `memory`"),
        ("version = 2", "Upgrade gpuworkers"),
    ],
)
def test_a_wrong_file_names_the_place_and_the_remedy(tmp_path, text, words):
    with pytest.raises(ConfigError, match=rf"pool\.toml.*{words}"):
        load(tmp_path, text)


def test_a_relative_payload_dir_is_beside_the_file(tmp_path):
    assert load(tmp_path, "[pool]\npayload_dir = 'big'").payload_dir == tmp_path / "big"


def test_the_file_overrides_the_decorator_and_merges_its_options():
    declared = {"framework": "torch", "memory": GiB, "options": {"a": 1, "b": 1}}
    model = model_settings("net", declared, {"framework": "tensorflow", "options": {"b": 2}})
    assert (model.framework, model.size, model.options) == ("tensorflow", 2.5 * GiB, {"a": 1, "b": 2})


def test_an_idle_timeout_may_park_a_plain_count_but_not_a_stated_minimum():
    declared = {"framework": "torch", "memory": GiB, "idle_timeout": 5}
    assert model_settings("net", declared, {"replicas": 2}).replicas == Replicas(0, 2, start=2)
    assert model_settings("net", declared, {"replicas": Replicas(1, 2, 1)}).replicas.min == 1


def test_the_annotated_copy_shows_every_key_and_the_true_defaults(tmp_path):
    text = ANNOTATED.read_text()
    assert all(f"{key} = " in text for key in (*POOL_KEYS, *MODEL_KEYS))
    shipped = load_settings(ANNOTATED)
    assert all(getattr(shipped, key) == getattr(Settings(), key) for key in POOL_KEYS)
