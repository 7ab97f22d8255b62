"""A model process that takes more than it booked: shown by default, and ended with `enforce`."""

import pytest

from gpuworkers import TaskCrashedError
from tests.support.cards import GiB, MiB
from tests.support.waiting import PATIENCE_SECONDS, until

APP = """
def declare(name, enforce):
    @gpu.model(name=name, memory="1GiB", overhead="512MiB", framework="other", enforce=enforce)
    def hook(slot):
        import pynvml
        pynvml.allocate(int(os.environ.get("HOLD", 2**30)))
        return pynvml

    @gpu.task(model=hook, name=name)
    def take(pynvml, size, until="."):
        note("take")
        pynvml.allocate(size)
        wait_for(until)
        return os.getpid()

    return take

strict, lenient = declare("strict", True), declare("lenient", False)
"""
BOTH_NUMBERS = "holding 2,048 MiB on GPU 0, past its slot of 1,536 MiB"


def open_shop(site, **driver):
    site.redis()
    site.cards(12, **driver)
    return site.app(APP)


def test_a_task_past_the_slot_fails_with_both_numbers_while_a_neighbours_excess_is_only_shown(site):
    shop = open_shop(site)
    workers = [site.start_worker("strict"), site.start_worker("lenient")]
    neighbour = shop.lenient.delay(3 * GiB, "go")

    with pytest.raises(TaskCrashedError, match=BOTH_NUMBERS):
        shop.strict.delay(2 * GiB, "never").get(2 * PATIENCE_SECONDS)

    assert shop.strict.delay(1536 * MiB).get(PATIENCE_SECONDS)
    site.release("go")
    assert neighbour.get(PATIENCE_SECONDS)
    assert site.record(workers[1])["restarts"] == 0

    def slots():
        return [
            (slot["bytes"] // MiB, slot["excess_bytes"] // MiB) for slot in site.status()["gpus"][0]["slots"]
        ]

    until(lambda: slots() == [(3072 + 16, 1536), (1536, 0)])
    assert "lenient holds 1.5 GiB more than it booked." in site.cli("status").stdout


@pytest.mark.parametrize("pool", [[], ["--pool=solo"]], ids=["default", "solo"])
def test_a_hook_past_the_slot_fails_its_load_and_no_waiting_task_is_blamed(site, pool):
    waiting = open_shop(site).strict.delay(GiB)

    worker = site.start_worker("strict", *pool, env={"HOLD": str(2 * GiB)})

    assert worker.wait() == 1
    assert f"Error: Model 'strict' was ended by `enforce` for {BOTH_NUMBERS}" in worker.output
    assert (waiting.state, site.notes("take")) == ("PENDING", [])


def test_where_nvml_has_no_figures_the_worker_and_doctor_say_that_it_cannot_be_enforced(site):
    shop = open_shop(site, lacks=["processes"])

    worker = site.worker("strict")

    assert shop.strict.delay(2 * GiB).get(PATIENCE_SECONDS)
    assert worker.output.count("The slot of strict cannot be enforced") == 1
    assert "the slots of strict cannot be enforced" in site.cli("doctor").stdout
