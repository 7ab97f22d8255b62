"""Results as text and as JSON."""

import json
import os
import platform
import statistics
from collections.abc import Mapping, Sequence
from dataclasses import asdict
from importlib import metadata
from pathlib import Path
from typing import Any

from rich.console import Console
from rich.table import Table

from .results import RowResult

_PACKAGES = ("gpuworkers", "celery", "mosec", "litserve", "torch", "torchvision")
_COLOURS = {"met": "green", "missed": "red", "skipped": "yellow"}


def figure(value: float) -> str:
    return f"{value:,.0f}" if abs(value) >= 100 else f"{value:.3g}"


def spread(values: Sequence[float]) -> str:
    """The median, then the lowest and the highest."""
    if len(values) < 2:
        return "".join(map(figure, values))
    return f"{figure(statistics.median(values))} ({figure(min(values))} to {figure(max(values))})"


def show(title: str, result: RowResult) -> None:
    console = Console(highlight=False, width=120)
    console.print(f"\n{title}", style="bold", markup=False)
    table = Table.grid(padding=(0, 3))
    for name, values in result.series.items():
        table.add_row(f"  {name}", spread(values), result.unit)
    for check in result.checks:
        verdict = f"{check.verdict}: {check.relation} {check.target:g}" if check.relation else ""
        table.add_row(f"  {check.label}", spread(check.values), verdict, style=_COLOURS.get(check.verdict))
    if table.row_count:
        console.print(table)
    for note in result.notes:
        console.print(f"  {note}", style="dim", markup=False)
    if result.error:
        console.print(f"  Failed: {result.error}", style="red", markup=False)


def write_json(path: Path, results: Mapping[str, RowResult], **conditions: Any) -> None:
    installed = {each.name.lower(): each.version for each in metadata.distributions()}
    document = {
        **conditions,
        "machine": {
            "platform": platform.platform(),
            "cores": os.cpu_count(),
            "python": platform.python_version(),
        },
        "versions": {name: installed.get(name) for name in _PACKAGES},
        "rows": {
            name: asdict(result) | {"checks": [asdict(c) | {"verdict": c.verdict} for c in result.checks]}
            for name, result in results.items()
        },
    }
    path.write_text(json.dumps(document, indent=2) + "\n")
