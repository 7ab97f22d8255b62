"""`python -m benchmarks.simulation`"""

import argparse
import sys

from .policies import elastic, static
from .pool import Outcome
from .scenario import make_scenario

WARM_UP_SECONDS = 120


def _row(name: str, outcome: Outcome) -> Outcome:
    waits = " | ".join(f"{outcome.wait(quantile):.1f} s" for quantile in (0.5, 0.9, 0.99, 1))
    print(f"| {name} | {waits} | {outcome.memory_share:.0%} | {outcome.loads:,} |", flush=True)
    if outcome.unfinished or outcome.over_committed:
        sys.exit(f"{outcome.unfinished:,} tasks never ran; {outcome.over_committed} loads did not fit.")
    return outcome


def _simulate(seed: int, cards: int, models: int, seconds: float) -> None:
    scenario = make_scenario(seed, cards, models, WARM_UP_SECONDS + seconds, WARM_UP_SECONDS)
    print(
        f"Seed {seed}: {cards:,} cards on {len(scenario.hosts)} hosts, {models} models, "
        f"{len(scenario.tasks):,} tasks in {scenario.seconds:g} s, of which the last {seconds:g} s count.\n"
    )
    print("| Policy | Median wait | 90% | 99% | Longest | Memory reserved | Loads |\n" + "|---" * 7 + "|")
    for name, floor in (("0", 0), ("4 times its mean load", 4)):
        outcome = _row(f"Elastic, `min` = {name}", elastic(scenario, floor))
        _row("Static, in that much memory", static(scenario, outcome.memory_share))
    _row("Static, in all the memory", static(scenario))
    _row("Static, in all the memory, round robin", static(scenario, round_robin=True))


def main() -> None:
    parser = argparse.ArgumentParser(description="Compare ways to run a large pool.")
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--cards", type=int, default=1000)
    parser.add_argument("--models", type=int, default=50)
    parser.add_argument("--seconds", type=float, default=600, help="of simulated time, after a warm-up")
    options = parser.parse_args()
    _simulate(options.seed, options.cards, options.models, options.seconds)


if __name__ == "__main__":
    main()
