"""`make mutate`: break the state machine in every small way, and see that the simulation notices.

Arguments choose the mutants whose names contain one of them.
"""

import sys
from fnmatch import fnmatchcase
from importlib import import_module
from pathlib import Path

import pytest

from tests.mutation.mutants import mutants_of
from tests.mutation.trials import Trials

MODULES = ("state", "table", "sizes", "exchanges", "staging", "running", "settling", "throttle", "cancelling")
MODULES += ("exits", "faults", "replica", "lifecycle", "replacement")
EXPLANATIONS = Path(__file__).with_name("survivors.txt")
PYTEST = "tests/simulation -qq -s --tb=no --assert=plain --noconftest --disable-plugin-autoload"
PYTEST += " -p no:cacheprovider -p no:logging -W ignore::pytest.PytestConfigWarning"
SELECTION = "not (more_seeds or catches_a_broken_transition)"


def main(words):
    modules = [import_module(f"gpuworkers.worker.{name}") for name in MODULES]
    mutants = [mutant for module in modules for mutant in mutants_of(module)]
    mutants = [mutant for mutant in mutants if not words or any(word in mutant.name for word in words)]
    patterns = [line for line in EXPLANATIONS.read_text().splitlines() if line and not line.startswith("#")]
    used, explained, left = set(), [], []

    def on_survivor(mutant):
        matching = {each for each in patterns if fnmatchcase(mutant.name, each.replace("[", "[[]"))}
        used.update(matching)
        (explained if matching else left).append(mutant)
        if not matching:
            print(f"Survived: {mutant.name}", flush=True)

    if status := pytest.main([*PYTEST.split(), "-k", SELECTION], plugins=[Trials(mutants, on_survivor)]):
        return status
    stale = [] if words else [each for each in patterns if each not in used]
    for pattern in stale:
        print(f"Explains no survivor: {pattern}")
    killed = len(mutants) - len(explained) - len(left)
    print(f"{len(mutants)} mutants: {killed} killed, {len(explained)} explained, {len(left)} left.")
    if left or stale:
        print(f"Add an invariant or a test for each survivor, or bring {EXPLANATIONS.name} up to date.")
    return 1 if left or stale or not mutants else 0


sys.exit(main(sys.argv[1:]))
