"""`python -m benchmarks`"""

import importlib.util
import os
import signal
import sys
import time
import traceback
from dataclasses import asdict
from pathlib import Path

import click

from gpuworkers import GpuWorkersError
from gpuworkers.devices.inventory import Inventory
from gpuworkers.settings.schema import Settings

from . import report
from .harness.rig import isolate, open_rig
from .harness.waiting import BenchmarkError
from .results import RowResult
from .rows.method import Conditions
from .rows.tables import CARD, NO_CARD, Row
from .workloads.functions import Workload

CHARTED_ROWS = ("files", "drain")
_FILE = click.Path(dir_okay=False, writable=True, path_type=Path)


class _OutOfTime(BaseException):
    """Not an `Exception`, which the code that it interrupts might catch."""


@click.command()
@click.option("--card", is_flag=True, help="Run ResNet-50 and the ready-made models on the first card.")
@click.option("--on-cpu", is_flag=True, help="With --card: rehearse that run on the CPU, in batches of 2.")
@click.option(
    "--only", metavar="ROW", multiple=True, help=f"{', '.join(NO_CARD)}; with --card, {', '.join(CARD)}."
)
@click.option("--quick", is_flag=True, help="Tiny sizes, which show only that everything runs.")
@click.option("--json", "json_file", type=_FILE, help="Write every figure here.")
@click.option("--chart", type=_FILE, help="Draw the files and drain rows into this .svg or .png.")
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
    if unknown := [name for name in only if name not in rows]:
        raise click.UsageError(f"This run has no row {unknown[0]!r}. Its rows are {', '.join(rows)}.")
    if on_cpu and not card:
        raise click.UsageError("--on-cpu goes with --card.")
    if chart and chart.suffix not in (".svg", ".png"):
        raise click.UsageError("--chart takes a name that ends in .svg or .png.")
    if chart and importlib.util.find_spec("matplotlib") is None:
        raise click.UsageError("--chart needs matplotlib. Run: pip install -e '.[bench]'")
    for path in filter(None, (json_file, chart)):
        path.parent.mkdir(parents=True, exist_ok=True)

    deadline = time.monotonic() + 0.98 * 60 * (minutes or (8 if card else 7))
    conditions, caption = _conditions(card, on_cpu, quick, weights)
    isolate(conditions.card or "")
    print(caption, flush=True)
    results: dict[str, RowResult] = {}
    for name in only or rows:
        results[name] = _run(rows[name], conditions, deadline)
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


def _conditions(card: bool, on_cpu: bool, quick: bool, weights: Path | None) -> tuple[Conditions, str]:
    uuid, hardware = None, f"{os.cpu_count()} cores"
    workload, model = Workload("stand-in", 32), "A stand-in model of 5 ms + 0.1 ms an item"
    if card:
        from .workloads.embedding import decoder_name

        workload, model = Workload("resnet", 2), f"ResNet-50, JPEGs decoded by {decoder_name()}"
    if card and not on_cpu:
        try:
            first, *_ = Inventory(Settings(require_gpu=True)).cards()
        except GpuWorkersError as error:
            raise click.ClickException(
                f"--card found no card ({error}) To rehearse, add --on-cpu --quick."
            ) from None
        workload, uuid, hardware = Workload("resnet", 64, "cuda"), first.uuid, f"{first.name}, {hardware}"
    conditions = Conditions(workload=workload, quick=quick, card=uuid, weights=weights)
    runs = (
        "Quick run: the figures mean nothing" if quick else f"Median and range of {conditions.repeats} runs"
    )
    return conditions, f"{model}, batches of {workload.batch}; {hardware}. {runs}."


def _run(row: Row, conditions: Conditions, deadline: float) -> RowResult:
    """A row that fails costs only itself, since time on a card may not come again."""

    def interrupt(*_: object) -> None:
        raise _OutOfTime

    out_of_time = RowResult(error="Out of time. Run this row with --only, or raise --minutes.")
    if (seconds := deadline - time.monotonic()) <= 0:
        return out_of_time
    signal.signal(signal.SIGALRM, interrupt)
    signal.setitimer(signal.ITIMER_REAL, seconds)
    try:
        with open_rig() as rig:
            rig.cleanup.callback(signal.setitimer, signal.ITIMER_REAL, 0)
            return row(rig, conditions)
    except _OutOfTime:
        return out_of_time
    except BenchmarkError as error:
        return RowResult(error=str(error))
    except Exception:
        return RowResult(error=traceback.format_exc())


if __name__ == "__main__":
    main()
