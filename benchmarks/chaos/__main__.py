"""`python -m benchmarks.chaos`"""

import json
import multiprocessing
import sys
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path

import click
from rich.console import Console
from rich.table import Table

from ..harness.rig import isolate
from .apps import SETUPS
from .schedule import draw_schedule
from .trial import Outcome, run_trial


@click.command(context_settings={"show_default": True})
@click.option("--system", type=click.Choice(list(SETUPS)), help="Run only this one.")
@click.option("--seed", default=1)
@click.option("--tasks", type=click.IntRange(1), default=20_000)
@click.option("--faults", type=click.IntRange(0), default=100)
@click.option("--lease", type=click.FloatRange(1), default=2.0, help="Also stock's visibility timeout.")
@click.option(
    "--json", "json_file", type=click.Path(dir_okay=False, path_type=Path), help="Write the counts."
)
@click.option("--logs", type=click.Path(file_okay=False, path_type=Path), help="Keep the workers' logs here.")
def main(
    system: str | None,
    seed: int,
    tasks: int,
    faults: int,
    lease: float,
    json_file: Path | None,
    logs: Path | None,
) -> None:
    """Run stock Celery and gpuworkers through the same faults. Exits 1 if gpuworkers loses anything."""
    isolate()
    schedule = draw_schedule(seed, tasks, faults)
    names = [system] if system else list(SETUPS)
    # Nothing here is timed, so the systems run side by side, each with its own Redis.
    with multiprocessing.get_context("spawn").Pool(len(names)) as pool:
        outcomes = pool.starmap(run_trial, [(name, schedule, lease, logs) for name in names])
    Console().print(_table(outcomes, f"{tasks:,} tasks, {faults} faults, seed {seed}, lease {lease:g} s"))
    if json_file:
        settings = {"seed": seed, "tasks": tasks, "faults": faults, "lease": lease}
        systems = {outcome.system: asdict(outcome) for outcome in outcomes}
        json_file.write_text(json.dumps(settings | {"systems": systems}, indent=2))
    sys.exit(any(outcome.system == "gpuworkers" and not outcome.tally.intact for outcome in outcomes))


def _table(outcomes: Sequence[Outcome], title: str) -> Table:
    columns = [_counts(outcome) for outcome in outcomes]
    table = Table("", *(outcome.system for outcome in outcomes), title=title)
    for label in columns[0]:
        table.add_row(label, *(f"{column[label]:,}" for column in columns))
    return table


def _counts(outcome: Outcome) -> dict[str, int]:
    tally = outcome.tally
    return {
        "Faults that struck": outcome.faults_struck,
        "Tasks lost": len(tally.lost),
        "Tasks failed": len(tally.failed),
        "Wrong results": len(tally.wrong_results),
        "Unfinished chains": len(tally.unfinished_chains),
        "Unfinished chords": len(tally.unfinished_chords),
        "Repeats": tally.repeats,
        "Messages still in Redis": outcome.messages_left,
        "Workers that exited unprovoked": outcome.unprovoked_exits,
        "Seconds": round(outcome.seconds),
    }


if __name__ == "__main__":
    main()
