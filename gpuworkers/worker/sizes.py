"""How many items the state machine puts in a batch, asks for in a fetch, and holds in all."""

from ..scheduling import batching
from ..scheduling.figures import Figures
from .lifecycle import Lifecycle
from .table import Table
from .transitions import capacity


class Sizes:
    def __init__(self, model: Lifecycle, table: Table, figures: Figures, *, solo: bool) -> None:
        self._model, self._table, self._figures, self._solo = model, table, figures, solo

    def largest_batch(self) -> int:
        if (process := self._model.replica.process) is not None:
            return max(process.batch_sizes.values(), default=1)
        return 1 if self._solo else self._model.replica.revision.largest_batch

    def capacity(self) -> int:
        return capacity(1 if self._solo else self._model.replica.current.largest_batch)

    def expected_batch(self) -> int:
        """The largest batch of the tasks last fetched. More slow unbatched calls would be handed back."""
        sizes = process.batch_sizes if (process := self._model.replica.process) else {}
        names = self._table.names_fetched & sizes.keys()
        return max(map(sizes.__getitem__, names)) if names else self.largest_batch()

    def fetch_size(self) -> int:
        size = 1 if self._solo else batching.fetch_size(self.expected_batch(), self._figures.recent_latency)
        return size if (largest := self.largest_batch()) == 1 else min(size, largest)
