"""`python -m benchmarks.elasticity`: taking turns on a card, and waking.

The workers, `up` and Redis are real. The card is a stand-in, and a load is a sleep. It exits 1 if a task
is not finished, or the card is ever over-committed.
"""

import argparse
import random
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from statistics import median
from typing import Any

from gpuworkers.settings.schema import Settings
from gpuworkers.settings.units import GiB
from tests.support.cards import Cards
from tests.support.site import Site
from tests.support.waiting import until

from .harness.waiting import PATIENCE_SECONDS
from .standin_site import standin_site

LOAD_SECONDS = 2
CARD_GIB = 9
MODELS = 6
TASKS_A_SECOND = 30
WAKES = 5

APP = """
def declare(name):
    @gpu.model(name=name, memory="3GiB", overhead="1GiB", framework="torch", **SETTINGS)
    def hook(slot):
        import torch
        note("load")
        weights = torch.empty(2 * 2**30)
        time.sleep(LOAD_SECONDS)
        return weights

    @gpu.task(model=hook, name=name)
    def wait_of(model, sent):
        waited = time.time() - sent
        time.sleep(0.005)
        return waited

    return wait_of

tasks = [declare(f"model{number}") for number in range(MODELS)]
"""


def _open(site: Site, models: int, **settings: object) -> list[Any]:
    shop = site.app(f"LOAD_SECONDS, MODELS, SETTINGS = {LOAD_SECONDS}, {models}, {settings!r}\n{APP}")
    up = site.start("up")
    until(lambda: "The pool is ready" in up.output, 300)
    return list(shop.tasks)


def _taken(site: Site, cards: Cards) -> int:
    """The ledger's sum or what the processes really hold, whichever is more."""
    return int(max(sum(claim.size for claim in cards.slots(site.runtime)[0]), cards.held()[0]))


@contextmanager
def _watching_the_card(site: Site, cards: Cards) -> Iterator[list[int]]:
    readings: list[int] = []
    done = threading.Event()

    def watch() -> None:
        while not done.wait(0.1):
            readings.append(_taken(site, cards))

    thread = threading.Thread(target=watch)
    thread.start()
    try:
        yield readings
    finally:
        done.set()
        thread.join()


def _show(measure: str, seen: str) -> None:
    print(f"| {measure} | {seen} |", flush=True)


def taking_turns(seed: int, seconds: float) -> bool:
    """Returns whether every task finished, on a card that was never over-committed."""
    chance = random.Random(seed)
    with standin_site(CARD_GIB) as (site, cards):
        tasks = _open(site, MODELS, replicas={"min": 0, "max": 1})
        with _watching_the_card(site, cards) as readings:
            results, began, offset = [], time.monotonic(), 0.0
            while (offset := offset + chance.expovariate(TASKS_A_SECOND)) < seconds:
                time.sleep(max(0.0, began + offset - time.monotonic()))
                results.append(chance.choice(tasks).delay(time.time()))
            outcomes = [result.get(timeout=PATIENCE_SECONDS, propagate=False) for result in results]
        sent, loads = len(results), len(site.notes("load"))
        del results
    waits = [outcome for outcome in outcomes if isinstance(outcome, float)]
    fullest = (max(readings) + Settings().headroom) / (CARD_GIB * GiB)
    _show("Tasks finished", f"{len(waits):,} of {sent:,}")
    _show("Longest wait", f"{max(waits):.1f} s (median {median(waits):.1f} s)")
    _show("Loads", str(loads))
    _show(f"Fullest of {len(readings)} readings of the card, with headroom", f"{fullest:.0%}")
    return len(waits) == sent and fullest <= 1


def waking() -> None:
    waits, loads, held = [], [], 0
    with standin_site(CARD_GIB) as (site, cards):
        (task,) = _open(site, 1, idle_timeout=0.5)
        for _ in range(WAKES):
            until(lambda: site.status()["workers"][0]["state"] == "parked")
            held = max(held, _taken(site, cards))
            waits.append(task.delay(time.time()).get(timeout=120))
            loads.append(until(lambda: site.status()["workers"][0]["load_seconds"]))
    beyond_load = max(wait - load for wait, load in zip(waits, loads, strict=True))
    _show("Held while parked", f"{held} bytes")
    _show(
        f"Slowest of {WAKES} wakes, beyond the load (median {median(loads):.2f} s with process start)",
        f"{beyond_load:.2f} s",
    )
    _show(f"The same, beyond the hook's {LOAD_SECONDS} s alone", f"{max(waits) - LOAD_SECONDS:.2f} s")


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--seconds", type=float, default=60, help="how long tasks keep arriving")
    options = parser.parse_args()
    print("| Measure | Seen |\n|---|---|")
    is_sound = taking_turns(options.seed, options.seconds)
    waking()
    return 0 if is_sound else 1


if __name__ == "__main__":
    sys.exit(main())
