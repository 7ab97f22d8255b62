"""The pool as a terminal shows it. Names are users' text, so they never pass through Rich's markup."""

from collections.abc import Sequence
from itertools import cycle
from typing import Any

from rich.console import Group, RenderableType
from rich.table import Table
from rich.text import Text

from ..calls.error_text import escaped, escaped_lines
from ..settings.units import format_size
from .columns import Columns
from .notes import notices, out_of_service, service, troubles
from .status import Status
from .words import error_source, format_duration, format_rate, variants_held, where, worker_state

BAR_WIDTH = 40
_COLOURS = ("cyan", "green", "magenta", "blue", "yellow")


def card_view(gpu: dict[str, Any]) -> Text:
    parts = [
        (slot["name"], slot["bytes"], "█", colour) for slot, colour in zip(gpu["slots"], cycle(_COLOURS))
    ]
    parts += [
        ("other programs", gpu["other_bytes"], "▒", "red"),
        ("headroom", gpu["headroom_bytes"], "░", "dim"),
    ]
    parts += [("free", gpu["free_bytes"], "·", "dim"), ("out of service", out_of_service(gpu), "·", "yellow")]
    busy = "" if gpu["utilisation"] is None else f", {gpu['utilisation']}% busy"
    where = f"{gpu['host']} " if gpu["host"] else ""
    view = Text()
    view.append(f"{where}GPU {gpu['index']}", "bold")
    view.append(f"  {gpu['name']}, {format_size(gpu['total_bytes'])}{busy}")
    view.append(f", {word}\n" if (word := service(gpu)) else "\n", "yellow")
    so_far = drawn = 0
    for _, size, character, style in parts:
        so_far += size
        width = min(BAR_WIDTH, round(BAR_WIDTH * so_far / gpu["total_bytes"])) - drawn
        view.append(character * width, style)
        drawn += width
    for name, size, character, style in parts:
        if size:
            view.append(f"\n{character} ", style).append(f"{name} {format_size(size)}")
    for slot in gpu["slots"]:
        if slot["excess_bytes"]:
            view.append(
                f"\n{slot['name']} holds {format_size(slot['excess_bytes'])} more than it booked.", "yellow"
            )
    return view.append("\n")


def status_view(status: Status) -> RenderableType:
    views: list[RenderableType] = [card_view(gpu) for gpu in status["gpus"]] or [
        Text("No GPU in this pool.\n")
    ]
    if status["workers"]:
        headings = ("Worker", "Model", "Version", "State", "On", "Cap", "Batch", "Done", "Failed")
        views += [
            Columns(headings, (_worker_row(worker, status["gpus"]) for worker in status["workers"])),
            Text(),
        ]
    if held := [*filter(None, map(variants_held, status["workers"]))]:
        views += [Text("Variants", "bold"), *(Text(escaped(line)) for line in held), Text()]
    counts = ("Model", "Workers", "Waiting", "Wait", "Delayed", "Failed", "Refused", "Too late")
    traffic = ("Model", "Items/s", "Failures/s", "Capacity", "Median", "p99")
    views += [Columns(counts, map(_counts_row, status["models"])), Text()]
    views.append(Columns(traffic, map(_traffic_row, status["models"])))
    views += [_errors(model) for model in status["models"] if model["errors"]]
    notes = [f"{model['name']}: {model['why_waiting']}" for model in status["models"] if model["why_waiting"]]
    notes += [*notices(status), *troubles(status)]
    if status["dead_letters"]:
        notes.append(f"Dead letters: {status['dead_letters']}. See `gpuworkers dead list`.")
    return Group(*views, *(Text(f"\n{escaped_lines(note)}", "yellow") for note in notes))


def _errors(model: dict[str, Any]) -> RenderableType:
    grid = Table.grid(padding=(0, 2))
    grid.add_column(justify="right", style="red", no_wrap=True)
    grid.add_column(overflow="fold")
    for error in model["errors"]:
        source = (f"  ({escaped(error_source(error))})", "dim")
        grid.add_row(Text(f"{error['count']:,}"), Text.assemble(escaped(error["text"]), source))
    return Group(Text(f"\nRecent errors of {escaped(model['name'])}", "bold"), grid)


def _worker_row(worker: dict[str, Any], gpus: Sequence[dict[str, Any]]) -> Sequence[object]:
    parked = worker["state"] == "parked"
    cap: str | None
    if worker["capped"]:
        cap = f"{format_size(worker['memory_limit_bytes'])} ({worker['memory_fraction']:.0%})"
    else:
        cap = None if parked else "not capped"
    batch = f"{worker['recent_batch'] or 0:.1f} of {worker['batch']}"
    place = None if parked else where(worker, gpus)
    named = (worker[key] for key in ("name", "model", "version"))
    return *named, worker_state(worker), place, cap, batch, worker["items"], worker["failures"]


def _counts_row(model: dict[str, Any]) -> Sequence[object]:
    queue = model["waiting"], format_duration(model["oldest_wait"]), model["delayed"]
    totals = (model[key] for key in ("failures", "refusals", "missed_deadlines"))
    return model["name"], model["workers"], *queue, *totals


def _traffic_row(model: dict[str, Any]) -> Sequence[object]:
    rates = (format_rate(model[key]) for key in ("items_per_second", "failures_per_second", "rate"))
    return model["name"], *rates, *(format_duration(model[key]) for key in ("latency_p50", "latency_p99"))
