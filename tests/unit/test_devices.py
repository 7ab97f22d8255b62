import pytest

from gpuworkers import ConfigError
from gpuworkers.devices import inventory
from gpuworkers.devices.nvml import Device, Nvml
from gpuworkers.devices.visibility import entries, granted
from gpuworkers.settings.schema import Settings

# As a cgroup leaves them: the host's cards 2 and 5, the second cut into two slices.
DEVICES = [
    Device(2, "GPU-aa"),
    Device(5, "MIG-b1", aliases=("GPU-ab", "MIG-GPU-ab/1/0")),
    Device(5, "MIG-b2", aliases=("GPU-ab", "MIG-GPU-ab/2/0")),
]


@pytest.mark.parametrize(
    ("value", "uuids"),
    [
        ("0", ["GPU-aa"]),
        ("1, 0", ["MIG-b1", "MIG-b2", "GPU-aa"]),
        ("0,-1,1", ["GPU-aa"]),
        ("GPU-ab", ["MIG-b1", "MIG-b2"]),
        ("MIG-GPU-ab/2/0", ["MIG-b2"]),
    ],
)
def test_a_grant_is_read_as_cuda_reads_it(value, uuids):
    assert [device.uuid for device in granted(DEVICES, entries(value))] == uuids


@pytest.mark.parametrize(("value", "words"), [("2", "not here"), ("GPU-z", "not here"), ("GPU-a", "several")])
def test_a_grant_of_nothing_that_is_here_is_an_error_and_not_the_cpu(value, words):
    with pytest.raises(ConfigError, match=words):
        granted(DEVICES, entries(value))


@pytest.mark.parametrize("value", ["0,2,1", "GPU-aa,GPU-z,GPU-ab"])
def test_a_grant_ends_with_a_warning_at_the_first_entry_that_is_not_here(value, caplog):
    assert granted(DEVICES, entries(value)) == DEVICES[:1]
    assert f"names {value.split(',')[1]!r}, which is not here" in caplog.text


def test_a_jetson_with_no_nvml_has_one_card_pinned_by_index(monkeypatch, tmp_path):
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    monkeypatch.setattr(Nvml, "devices", lambda self: None)
    monkeypatch.setattr(inventory, "TEGRA_MARKERS", [tmp_path])
    (card,) = inventory.Inventory(Settings()).cards()
    assert (card.name, card.pin) == ("NVIDIA Jetson", "0")
    assert 0 < card.used <= card.total
