"""A model as `@gpu.model` declares it."""

from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from typing import Any, Generic, Protocol, TypeVar

from ..calls.user_functions import check_hook, loaded_by_hook
from ..errors import ConfigError
from ..slot import Slot
from ..variants.block import Block
from ..variants.cache import VariantCache
from ..variants.declaration import Names, Size, Variants

M = TypeVar("M")
Loader = TypeVar("Loader", bound=Callable[..., Any])


class _Pool(Protocol):
    variants: dict[str, Variants]

    def variant_cache(self, model: str) -> VariantCache: ...


@dataclass(frozen=True)
class Model(Generic[M]):
    """What `@gpu.model` returns. Calling it runs the startup hook, and awaits an async one."""

    name: str
    _hook: Callable[[Slot], Any] = field(repr=False)
    _declared: Mapping[str, Any] = field(repr=False, compare=False)
    _pool: _Pool = field(repr=False, compare=False)

    def __post_init__(self) -> None:
        check_hook(self._hook, self.name)

    def __call__(self, slot: Slot) -> M:
        model: M = loaded_by_hook(self._hook(slot), self.name)
        return model

    def variants(
        self, *, memory: Size, each: Size | Callable[[str], Size], names: Names = None
    ) -> Callable[[Loader], Loader]:
        """Declare a function of `(shared, name)` that returns or yields the weights of that name.

        `shared` is what the hook returned, and what follows a yield runs at eviction. Together they may fill
        `memory` of the slot, and one takes `each`. `names` is a list or a predicate, in place of plain words.
        """

        def declare(load: Loader) -> Loader:
            if self.name in self._pool.variants:
                raise ConfigError(f"Model {self.name!r} has variants already. Load all in one function.")
            self._pool.variants[self.name] = Variants.of(self.name, load, memory, each, names)
            return load

        return declare

    def use(self, name: str | int) -> AbstractContextManager[Any]:
        """In one of this model's tasks, a variant for the length of a `with` block."""
        cache = self._pool.variant_cache(self.name)
        return Block(cache, cache.variants.checked_name(name))
