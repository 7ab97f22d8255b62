"""Tables for a terminal of any width. Cells are users' text, so they pass through no markup or escape."""

from collections.abc import Iterable, Iterator, Sequence

from rich.console import Console, ConsoleOptions, RenderResult
from rich.table import Table
from rich.text import Text

from ..calls.error_text import escaped

GAP = 2
NARROWEST_PROSE = 24


class Columns:
    """Columns that do not fit go on below, beside the first one again, so that no name is broken.

    With `prose`, the last column holds sentences, and may wrap.
    """

    def __init__(
        self, headings: Sequence[str], rows: Iterable[Sequence[object]], prose: bool = False
    ) -> None:
        cells = [[Text("-" if cell is None else escaped(str(cell))) for cell in row] for row in rows]
        self._headings, self._rows, self._prose = headings, cells, prose
        self._widths = [
            max([len(heading), *(row[index].cell_len for row in cells)])
            for index, heading in enumerate(headings)
        ]
        if prose:
            self._widths[-1] = min(self._widths[-1], NARROWEST_PROSE)

    def __rich_console__(self, console: Console, options: ConsoleOptions) -> RenderResult:
        for number, group in enumerate(self._groups(options.max_width)):
            fits = self._width(group) <= options.max_width
            table = Table(box=None, pad_edge=False, header_style="bold")
            for index in group:
                is_prose = self._prose and index == len(self._headings) - 1
                table.add_column(self._headings[index], overflow="fold", no_wrap=fits and not is_prose)
            for row in self._rows:
                table.add_row(*(row[index] for index in group))
            yield from (Text(), table) if number else (table,)

    def _groups(self, width: int) -> Iterator[list[int]]:
        group = [0]
        for index in range(1, len(self._headings)):
            if len(group) > 1 and self._width([*group, index]) > width:
                yield group
                group = [0]
            group.append(index)
        yield group

    def _width(self, group: Sequence[int]) -> int:
        return sum(self._widths[index] + GAP for index in group) - GAP
