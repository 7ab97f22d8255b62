"""`python -m benchmarks.elasticity`: taking turns on a card, and waking. Exits 1 if a target is missed.

The workers, `up` and Redis are real. The card is a stand-in, and a load is a sleep.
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

from .standin_site import standin_site

LOAD_SECONDS = 2
CARD_GIB = 9
MODELS = 6
TASKS_A_SECOND = 30
LONGEST_WAIT_SECONDS = 30
LOADS_A_MINUTE = 40
WAKE_ALLOWANCE_SECONDS = 1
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


def _check(what: str, seen: str, target: str, met: bool) -> bool:
    print(f"| {what} | {seen} | {target} | {'met' if met else 'MISSED'} |", flush=True)
    return met


def taking_turns(seed: int, seconds: float) -> list[bool]:
    chance = random.Random(seed)
    with standin_site(CARD_GIB) as (site, cards):
        tasks = _open(site, MODELS, replicas={"min": 0, "max": 1})
        with _watching_the_card(site, cards) as readings:
            results, began, offset = [], time.monotonic(), 0.0
            while (offset := offset + chance.expovariate(TASKS_A_SECOND)) < seconds:
                time.sleep(max(0.0, began + offset - time.monotonic()))
                results.append(chance.choice(tasks).delay(time.time()))
            outcomes = [result.get(timeout=3 * LONGEST_WAIT_SECONDS, propagate=False) for result in results]
        sent, loads = len(results), len(site.notes("load"))
        del results
    waits = [outcome for outcome in outcomes if isinstance(outcome, float)]
    fullest = (max(readings) + Settings().headroom) / (CARD_GIB * GiB)
    most_loads = LOADS_A_MINUTE * seconds / 60
    return [
        _check("Tasks finished", f"{len(waits):,} of {sent:,}", "all", len(waits) == sent),
        _check(
            "Longest wait",
            f"{max(waits):.1f} s (median {median(waits):.1f} s)",
            f"{LONGEST_WAIT_SECONDS} s",
            max(waits) <= LONGEST_WAIT_SECONDS,
        ),
        _check("Loads", str(loads), f"{most_loads:g}", loads <= most_loads),
        _check(
            f"Fullest of {len(readings)} readings of the card, with headroom",
            f"{fullest:.0%}",
            "100%",
            fullest <= 1,
        ),
    ]


def waking() -> list[bool]:
    waits, loads, held = [], [], 0
    with standin_site(CARD_GIB) as (site, cards):
        (task,) = _open(site, 1, idle_timeout=0.5)
        for _ in range(WAKES):
            until(lambda: site.status()["workers"][0]["state"] == "parked")
            held = max(held, _taken(site, cards))
            waits.append(task.delay(time.time()).get(timeout=120))
            loads.append(until(lambda: site.status()["workers"][0]["load_seconds"]))
    beyond_load = max(wait - load for wait, load in zip(waits, loads, strict=True))
    beyond_hook, allowance = max(waits) - LOAD_SECONDS, WAKE_ALLOWANCE_SECONDS
    return [
        _check("Held while parked", f"{held} bytes", "0", not held),
        _check(
            f"Slowest of {WAKES} wakes, beyond the load (median {median(loads):.2f} s with process start)",
            f"{beyond_load:.2f} s",
            f"{allowance} s",
            beyond_load <= allowance,
        ),
        _check(
            f"The same, beyond the hook's {LOAD_SECONDS} s alone",
            f"{beyond_hook:.2f} s",
            f"{allowance} s",
            beyond_hook <= allowance,
        ),
    ]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--seconds", type=float, default=60, help="how long tasks keep arriving")
    options = parser.parse_args()
    print("| Measure | Seen | At most | |\n|---|---|---|---|")
    return 0 if all(taking_turns(options.seed, options.seconds) + waking()) else 1


if __name__ == "__main__":
    sys.exit(main())
