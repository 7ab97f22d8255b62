"""`python -m benchmarks`"""

import importlib.util
import sys
import time
from dataclasses import asdict
from pathlib import Path

import click

from . import report
from .harness.rig import isolate
from .results import RowResult
from .rows.tables import CARD, NO_CARD
from .running import FILE, choose_conditions, json_option, on_cpu_option, quick_option, require_rows, run_row

CHARTED_ROWS = ("files", "drain")


@click.command()
@click.option("--card", is_flag=True, help="Run ResNet-50 and the ready-made models on the first card.")
@on_cpu_option
@click.option(
    "--only", metavar="ROW", multiple=True, help=f"{', '.join(NO_CARD)}; with --card, {', '.join(CARD)}."
)
@quick_option
@json_option
@click.option("--chart", type=FILE, help="Draw the files and drain rows into this .svg or .png.")
@click.option(
    "--weights",
    type=click.Path(exists=True, file_okay=False, resolve_path=True, path_type=Path),
    help="Holds indexer/ and detector/. The default is the Hugging Face cache.",
)
@click.option(
    "--minutes", type=click.FloatRange(0, min_open=True), help="Stop then. [default: 7, or 8 with --card]"
)
def main(
    card: bool,
    on_cpu: bool,
    only: tuple[str, ...],
    quick: bool,
    json_file: Path | None,
    chart: Path | None,
    weights: Path | None,
    minutes: float | None,
) -> None:
    """Compare gpuworkers with the bare loop, Celery, Mosec and LitServe. Exits 1 if a row cannot run."""
    rows = CARD if card else NO_CARD
    require_rows(only, rows)
    if chart and chart.suffix not in (".svg", ".png"):
        raise click.UsageError("--chart takes a name that ends in .svg or .png.")
    if chart and importlib.util.find_spec("matplotlib") is None:
        raise click.UsageError("--chart needs matplotlib. Run: pip install -e '.[bench]'")
    if chart:
        chart.parent.mkdir(parents=True, exist_ok=True)

    deadline = time.monotonic() + 0.98 * 60 * (minutes or (8 if card else 7))
    conditions, caption = choose_conditions(card, on_cpu, quick=quick, weights=weights)
    isolate(conditions.card or "")
    print(caption, flush=True)
    results: dict[str, RowResult] = {}
    for name in only or rows:
        results[name] = run_row(rows[name], conditions, deadline)
        report.show(f"{name}: {rows[name].__doc__}", results[name])
        if json_file:
            report.write_json(
                json_file, results, caption=caption, quick=quick, workload=asdict(conditions.workload)
            )
    if chart:
        from .chart import draw

        drawn = [name for name in CHARTED_ROWS if name in results and results[name].series]
        if not drawn:
            raise click.ClickException(f"The chart needs one of the rows {' and '.join(CHARTED_ROWS)}.")
        draw(chart, {str(rows[name].__doc__): results[name].series for name in drawn}, caption)
    sys.exit(any(result.error for result in results.values()))


if __name__ == "__main__":
    main()
