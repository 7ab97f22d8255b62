"""The rows of the live benchmark, and how one is measured and tabulated."""

import pickle
import random
from collections.abc import Sequence
from dataclasses import dataclass, fields
from functools import partial
from pathlib import Path

from .. import report
from ..harness.rig import Rig
from ..results import RowResult, Series, paired_ratios
from ..rows.method import Conditions, interleave
from ..systems.bare import BareLoop
from ..workloads.functions import HOLD_GIL, SLEEP, echo
from ..workloads.items import Answer, content
from ..workloads.photos import FILE_BYTES, write_photos
from .callers import Measurement
from .ways import LABELS, PEERS, Way

CALLERS = 128
ITEMS = 4 * CALLERS
"""More than are ever in flight, so that an answer that reaches the wrong caller shows."""


@dataclass(frozen=True)
class LiveRow:
    title: str
    item_bytes: int
    callers: int
    first_byte: bytes = SLEEP

    @property
    def is_lone(self) -> bool:
        return self.callers == 1


NO_CARD = {
    "small": LiveRow("64 B, many callers", 64, CALLERS),
    "large": LiveRow("58 KB, many callers", FILE_BYTES, CALLERS),
    "small-lone": LiveRow("64 B, one caller", 64, 1),
    "large-lone": LiveRow("58 KB, one caller", FILE_BYTES, 1),
    "gil": LiveRow("58 KB, many callers, and a model that holds the GIL", FILE_BYTES, CALLERS, HOLD_GIL),
}
CARD = {name: NO_CARD[name] for name in ("large", "large-lone")}


def measure_row(
    rig: Rig, conditions: Conditions, row: LiveRow, ways: Sequence[Way], seconds: float
) -> RowResult:
    """The figures are named `WAY FIELD`, by the fields of `Measurement`."""
    samples = _write_samples(rig, conditions, row)
    seconds /= 3 if row.is_lone else 1

    def merit(way: Way) -> float:
        found = way.measure(samples, row.callers, seconds / 2)
        return -found.median_ms if row.is_lone else found.rate

    # Trying each setting is also the warm-up.
    best = {way.name: way for way in sorted(ways, key=merit)}
    chosen = [best[name] for name in LABELS if name in best]
    rounds = interleave(
        {way.name: partial(way.measure, samples, row.callers, seconds) for way in chosen}, conditions.repeats
    )
    figures: Series = {}
    for way in chosen:
        figures[f"{way.name} callers"] = [way.count(row.callers)]
        for field in fields(Measurement):
            figures[f"{way.name} {field.name}"] = [getattr(each, field.name) for each in rounds[way.name]]
    notes = [f"{LABELS[way.name]} ran with {way.setting}." for way in chosen if way.setting]
    return RowResult(figures=figures, table=_tabulate(row, figures), notes=notes)


def _tabulate(row: LiveRow, figures: Series) -> str:
    """The ratios are of rates, or for a lone caller of medians."""
    names = [name for name in LABELS if f"{name} rate" in figures]
    peers = [name for name in names if name in PEERS]
    compared, word = ("median_ms", "Median") if row.is_lone else ("rate", "Rate")
    columns = {
        "callers": "Callers",
        "rate": "Calls a second",
        "median_ms": "Median, ms",
        "p99_ms": "p99, ms",
        "cpu_microseconds": "CPU a call, µs",
    }

    def cells(name: str) -> list[str]:
        own = figures[f"{name} {compared}"]
        against = (paired_ratios(own, figures[f"{peer} {compared}"]) for peer in peers)
        return [
            LABELS[name],
            *(report.spread(figures[f"{name} {field}"]) for field in columns),
            *("" if name in PEERS else report.spread(ratios) for ratios in against),
        ]

    header = ["Way", *columns.values(), *(f"{word} over {PEERS[peer]}'s" for peer in peers)]
    return report.table(header, map(cells, names))


def _write_samples(rig: Rig, conditions: Conditions, row: LiveRow) -> Path:
    expected: list[Answer]
    if conditions.workload.name == "resnet":
        items = list(map(content, write_photos(rig.folder)))
        expected = BareLoop(rig, conditions.workload).answers(items)
    else:
        chance = random.Random(0)
        items = [row.first_byte + chance.randbytes(row.item_bytes - 1) for _ in range(ITEMS)]
        expected = echo(items)
    path = rig.folder / "samples.pickle"
    path.write_bytes(pickle.dumps((conditions.workload, items, expected)))
    return path
