"""Cards that are not simply shared: MIG's compute instances, the compute modes, and MPS."""

import os
import subprocess
import sys
from contextlib import contextmanager

import pytest

from gpuworkers import DeviceError
from gpuworkers.monitor.doctor import examine
from gpuworkers.scheduling.accounting import Account, Card, Claim
from gpuworkers.scheduling.admission import Resident, Ticket, evict
from gpuworkers.scheduling.placement import ReplicaSpec, arrange
from gpuworkers.scheduling.reloading import in_place
from gpuworkers.slots.booking import Answer
from tests.support.bookings import Host
from tests.support.cards import STANDINS, GiB

EXCLUSIVE = {"gib": 12, "mode": "Exclusive_Process"}
PROHIBITED = {"gib": 12, "mode": "Prohibited"}
SPLIT = {
    "gib": 40,
    "slices": [{"uuid": f"MIG-{n}", "name": "1c.3g.20gb", "total": 20 * GiB, "instance": 1} for n in "abc"],
}


@pytest.fixture(scope="module")
def server(shared_site):
    return shared_site.redis()


@pytest.fixture
def host_with(tmp_path, monkeypatch, server):
    return lambda *cards, **driver: Host(tmp_path, monkeypatch, server, *cards, **driver)


def granted(booking):
    return booking.ask(wait=False) is Answer.GRANTED


@contextmanager
def program_on(pin, size):
    source = f"import pynvml; pynvml.allocate({size}); print(flush=True); open(0).read()"
    environment = os.environ | {"CUDA_VISIBLE_DEVICES": pin, "PYTHONPATH": str(STANDINS / "nvml")}
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", source], env=environment, **pipes) as program:
        assert program.stdout.readline()
        yield program.pid


def test_compute_instances_share_their_memory_and_each_slot_gets_the_least_used(host_with):
    host = host_with(SPLIT)
    bookings = [host.booking(6) for _ in range(4)]

    assert [granted(each) for each in bookings] == [True, True, True, False]
    assert [each.cards[0].pin for each in bookings[:3]] == ["MIG-a", "MIG-b", "MIG-c"]
    assert "GPU 0 instance 1 has 1.75 GiB left of 20 GiB" in bookings[3].refusal


def test_processes_that_were_granted_one_compute_instance_each_keep_to_it_and_share_a_ledger(
    host_with, monkeypatch
):
    host, bookings = host_with(SPLIT), []
    for pin in ("MIG-c", "MIG-b"):
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", pin)
        bookings.append(host.booking(15))

    assert [granted(each) for each in bookings] == [True, False]
    assert bookings[0].cards[0].pin == "MIG-c"


def test_a_process_on_any_compute_instance_is_seen_and_counted_once(host_with):
    inventory = host_with(SPLIT).inventory()

    with program_on("MIG-b", 3 * GiB) as pid:
        (card,) = inventory.cards()

        assert (card.used, inventory.processes(card.uuid)) == (3 * GiB, {pid: 3 * GiB})
    assert inventory.select(["MIG-c"]) == inventory.select([card.uuid]) == [card.uuid]


def test_an_exclusive_card_has_one_slot_and_the_refusal_names_the_mode(host_with):
    host = host_with(EXCLUSIVE)
    first, second = host.booking(1, name="first"), host.booking(1)

    assert (granted(first), granted(second), first.retake()) == (True, False, True)
    assert "GPU 0 is in Exclusive_Process mode, and first has it. Wait for first to end" in second.refusal
    assert "nvidia-smi -i 0 -c DEFAULT" in second.refusal

    first.release()

    assert granted(second)


def test_an_exclusive_card_that_another_program_uses_has_no_slot(host_with):
    host = host_with(EXCLUSIVE)
    booking = host.booking(1)

    with program_on(host.cards.uuids[0], GiB):
        assert not granted(booking)

    assert "and another program has it" in booking.refusal
    assert granted(booking)


def test_plans_evictions_and_reloads_know_that_a_slot_takes_all_of_an_exclusive_card():
    def card(*claims):
        reading = Card(uuid="A", index=0, name="", total=12, exclusive=True, occupied=bool(claims))
        return Account(reading, claims)

    taken = card(Claim(holder="h", name="small", size=1, held=0))
    idle = Resident(loaded_for=600, load_seconds=1, idle_for=60, spare=1)

    assert arrange([card()], [ReplicaSpec(name, 1, frozenset("A")) for name in "ab"]) == [("A",), ()]
    assert evict(
        Ticket(holder="t", name="large", size=8, cards=("A",), since=0), [taken], [], {"h": idle}
    ) == ["h"]
    assert in_place(taken, "small", 8).free == 12


def test_under_mps_an_exclusive_card_is_shared_and_each_clients_memory_is_known(host_with):
    host = host_with(EXCLUSIVE, mps=True)

    with program_on(host.cards.uuids[0], GiB) as pid:
        assert [granted(host.booking(1)) for _ in range(2)] == [True, True]
        assert host.inventory().processes(host.cards.uuids[0]) == {pid: GiB}


def test_a_prohibited_card_is_left_out_and_refused_by_name_if_it_is_asked_for_or_alone(host_with):
    host = host_with(PROHIBITED, 12)
    assert host.inventory().select([]) == host.cards.uuids[1:]

    with pytest.raises(DeviceError, match=r"GPU 0 is in the compute mode Prohibited.*-i 0 -c DEFAULT"):
        host.inventory().select(["0"])
    with pytest.raises(DeviceError, match="GPU 0 is in the compute mode Prohibited"):
        host_with(PROHIBITED).inventory()


@pytest.mark.parametrize(
    ("mps", "warned"),
    [
        (False, ["GPU 0 is in the compute", "GPU 1 is in Exclusive"]),
        (True, ["GPU 0 is in the compute", "The Multi-Process"]),
    ],
)
def test_doctor_says_what_each_mode_and_mps_change(host_with, mps, warned):
    host = host_with(PROHIBITED, EXCLUSIVE, mps=mps)

    findings = [each for each in examine(host.runtime()) if each.check in ("compute mode", "MPS", "ledger")]

    assert [each.result for each in findings] == ["warning", "warning", "ok"]
    assert all(each.message.startswith(words) for each, words in zip(findings, warned, strict=False))
