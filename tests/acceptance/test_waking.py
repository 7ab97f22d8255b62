"""A parked model keeps its imports, or with `sleep` all of itself, in host RAM and not on the card."""

import signal

import pytest

from gpuworkers import OutOfMemoryError
from tests.support.cards import GiB
from tests.support.cuda_driver import cuda_cards
from tests.support.parking import await_kept
from tests.support.waiting import PATIENCE_SECONDS, is_running, until

pytestmark = pytest.mark.slow

APP = """
@gpu.model(memory="512MiB", overhead="512MiB", framework="torch", idle_timeout=1, preload=["library"])
def net(slot):
    import library, torch
    library.lift_the_cap(1.0)
    note("load", gpu=slot.gpu)
    return torch.empty(2**28)

@gpu.task(model=net)
def ask(weights, size=0):
    import library, torch
    torch.empty(size)
    return {"pid": os.getpid(), "card": torch.state.pin, "edition": library.EDITION}
"""
VARIANTS = """
@net.variants(memory="2MiB", each="1MiB")
def heads(weights, name):
    return name

@gpu.task(model=net, variant_by="name")
def pick(head, name):
    return head
"""
LIBRARY = """
import os, torch
os.environ["CUDA_VISIBLE_DEVICES"] = "7"
lift_the_cap = torch.cuda.set_per_process_memory_fraction
EDITION = {}
"""


def open_shop(site, config="", more="", app=APP, **driver):
    site.redis()
    cards = cuda_cards(site, 8, 8, bare=True, torch=True, **driver)
    site.configure(config)
    publish(site, 1, more)
    site.app(app)
    return cards, site.start_worker("net")


def publish(site, edition, more=""):
    """Editions differ in length, or Python might take the compiled file of the last for this one's."""
    (site.folder / "library.py").write_text(LIBRARY.format(edition) + more + "\n" * edition)


def ask(site, size=0):
    return site.module.ask.delay(size).get(timeout=PATIENCE_SECONDS)


def test_a_preloaded_process_holds_no_card_and_is_pinned_and_capped_on_whichever_it_gets(site):
    cards, worker = open_shop(site)
    kept = await_kept(site, worker, "preloaded")
    assert (cards.slots(site.runtime), cards.held()) == ([(), ()], [0, 0])
    assert "parked (preloaded, " in site.cli("status").stdout

    cards.change(0, foreign=7 * GiB)
    within, beyond = site.module.ask.delay(GiB // 8), site.module.ask.delay(GiB // 2)
    assert within.get(timeout=PATIENCE_SECONDS) == {"pid": kept, "card": cards.uuids[1], "edition": 1}
    with pytest.raises(OutOfMemoryError):
        beyond.get(timeout=PATIENCE_SECONDS)

    stale = await_kept(site, worker, "preloaded")
    publish(site, 2)
    assert ask(site)["edition"] == 2
    assert not is_running(stale) and "library.py has changed" in worker.output

    orphan = await_kept(site, worker, "preloaded")
    worker.signal(signal.SIGKILL)
    until(lambda: not is_running(orphan))


def test_a_model_sleeps_off_the_card_and_wakes_with_no_hook_or_else_loads_afresh(site):
    cards, worker = open_shop(site, "[models.net]\nsleep = true", app=APP + VARIANTS)
    first = await_kept(site, worker, "asleep")
    assert (cards.slots(site.runtime), cards.held()) == ([(), ()], [0, 0])

    cards.change(0, utilisation=100)  # A cold load would now go to the other card.
    assert ask(site) == {"pid": first, "card": cards.uuids[0], "edition": 1}
    assert len(site.notes("load")) == 1

    assert site.module.pick.delay("a").get(timeout=PATIENCE_SECONDS) == "a"
    until(lambda: (record := site.record(worker))["kept"] and record["variants"] == ["a"])
    cards.change(0, foreign=7 * GiB)
    assert ask(site)["card"] == cards.uuids[1]
    assert not is_running(first)

    second = await_kept(site, worker, "asleep")
    cards.spoil_checkpoints("restore")
    assert ask(site)["pid"] != second
    assert "cuCheckpointProcessRestore failed" in worker.output

    stale = await_kept(site, worker, "asleep")
    publish(site, 2)
    assert site.cli("reload", "net").returncode == 0
    assert ask(site)["edition"] == 2
    assert not is_running(stale)

    last = await_kept(site, worker, "asleep")
    assert site.record(worker)["restarts"] == 0
    assert worker.stop() == 0
    assert not is_running(last)


@pytest.mark.parametrize("pid_offset", [0, 10**7], ids=["on the host", "in a container"])
def test_the_slot_is_kept_until_nvml_shows_the_memory_gone(site, pid_offset):
    cards, worker = open_shop(site, "[models.net]\nsleep = true", pid_offset=pid_offset)
    pid = await_kept(site, worker, "asleep")
    cards.spoil_checkpoints("lingers")
    assert ask(site)["pid"] == pid

    until(lambda: not any(cards.slots(site.runtime)))

    assert not is_running(pid)
    until(lambda: "NVML still shows its memory" in worker.output)


def test_a_model_that_is_too_large_to_sleep_keeps_its_imports_until_they_are_too_large_too(site):
    _, worker = open_shop(site, "[pool]\nparked_memory = '512MiB'\n[models.net]\nsleep = true")
    await_kept(site, worker, "preloaded")
    assert "net cannot sleep" in worker.output and "of the 512 MiB that `parked_memory`" in worker.output

    publish(site, 2, "BALLAST = b'x' * 2**29 if not torch.cuda.is_initialized() else None")
    ask(site)

    until(lambda: "net keeps no imports" in worker.output and not site.record(worker)["kept"])


def test_imports_that_start_cuda_are_not_kept_and_a_misspelt_one_fails_the_load(site):
    _, worker = open_shop(site, more="import ctypes; ctypes.CDLL('libcuda.so.1').cuInit(0)")
    until(lambda: "Take the module that starts it out of `preload`" in worker.output)
    assert ask(site)["edition"] == 1
    worker.stop()

    site.configure("[models.net]\npreload = ['librray']")
    misspelt = site.start_worker("net")

    assert misspelt.wait() == 1
    assert "librray cannot be imported" in misspelt.output
