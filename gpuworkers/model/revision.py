"""The settings that a model process is started with, which a reload replaces as a whole."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property

from ..settings.schema import ModelSettings, Settings


@dataclass(frozen=True, eq=False)
class Revision:
    """One reading of the config file and the decorators."""

    model: ModelSettings
    batch_sizes: Mapping[str, int]
    """The largest batch of each task."""
    config: Settings

    @cached_property
    def largest_batch(self) -> int:
        return max(self.batch_sizes.values(), default=1)

    @property
    def configured_options(self) -> Mapping[str, object]:
        """Those that the config file sets. Unlike the code and its decorators, they can be gone back to."""
        options: Mapping[str, object] = self.config.models.get(self.model.name, {}).get("options", {})
        return options
