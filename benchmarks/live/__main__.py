"""`python -m benchmarks.live`"""

import sys
from dataclasses import asdict, replace
from pathlib import Path

import click

from .. import report
from ..harness.rig import isolate, open_rig
from ..harness.waiting import BenchmarkError
from ..results import RowResult
from ..running import choose_conditions, json_option, on_cpu_option, quick_option, require_rows
from .rows import CARD, NO_CARD, measure_row
from .ways import LABELS, start_ways


@click.command(context_settings={"show_default": True})
@click.option(
    "--only", metavar="ROW", multiple=True, help=f"{', '.join(NO_CARD)}; with --card, {', '.join(CARD)}."
)
@click.option("--way", "names", type=click.Choice(list(LABELS)), multiple=True, help="Run only these.")
@click.option("--rounds", type=click.IntRange(1), default=5)
@click.option(
    "--seconds",
    type=click.FloatRange(0, min_open=True),
    default=0.9,
    help="The length of one run. A lone caller's is a third of it.",
)
@click.option("--card", is_flag=True, help="Run ResNet-50 on the first card.")
@on_cpu_option
@quick_option
@json_option
def main(
    only: tuple[str, ...],
    names: tuple[str, ...],
    rounds: int,
    seconds: float,
    card: bool,
    on_cpu: bool,
    quick: bool,
    json_file: Path | None,
) -> None:
    """Compare live calls with Mosec, Triton and LitServe. Exits 1 on a wrong answer or a failed row."""
    rows = CARD if card else NO_CARD
    require_rows(only, rows)
    conditions, caption = choose_conditions(card, on_cpu, quick=quick, rounds=rounds)
    if not card:
        conditions = replace(conditions, workload=replace(conditions.workload, name="either-stand-in"))
    isolate(conditions.card or "")
    results: dict[str, RowResult] = {}
    with open_rig() as rig:
        try:
            ways, skipped = start_ways(rig, conditions, names or list(LABELS))
        except BenchmarkError as error:
            raise click.ClickException(str(error)) from None
        print(caption, *skipped, flush=True)
        for name in only or rows:
            row = rows[name]
            if quick:
                row = replace(row, callers=min(row.callers, 2 * conditions.workload.batch))
            try:
                result = measure_row(rig, conditions, row, ways, conditions.seconds if quick else seconds)
            except BenchmarkError as error:
                result = RowResult(error=str(error))
            results[name] = result
            report.show(f"{name}: {row.title}", result)
            if json_file:
                report.write_json(json_file, results, caption=caption, workload=asdict(conditions.workload))
    sys.exit(any(result.error for result in results.values()))


if __name__ == "__main__":
    main()
