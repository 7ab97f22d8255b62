"""Calls a function just before a module is imported, and another just after."""

from __future__ import annotations

import sys
from collections.abc import Callable, Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any


class _Watch:
    """A finder that lets the others find the module, and then steps into its loading."""

    def __init__(
        self, name: str, before: Callable[[ModuleSpec], None], after: Callable[[ModuleType], None]
    ) -> None:
        self.name, self.before, self.after = name, before, after

    def find_spec(self, name: str, path: Sequence[str] | None, target: Any = None) -> ModuleSpec | None:
        if name != self.name:
            return None
        for finder in sys.meta_path[sys.meta_path.index(self) + 1 :]:
            spec = finder.find_spec(name, path, target) if hasattr(finder, "find_spec") else None
            if spec is not None:
                if spec.origin is not None:  # A mere folder of that name has none.
                    spec.loader = _Loader(spec, self)  # type: ignore[assignment]
                return spec
        return None


class _Loader:
    def __init__(self, spec: ModuleSpec, watch: _Watch) -> None:
        self._loader: Any = spec.loader
        self._spec, self._watch = spec, watch

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def exec_module(self, module: ModuleType) -> None:
        self._spec.loader = module.__loader__ = self._loader
        self._watch.before(self._spec)
        self._loader.exec_module(module)
        self._watch.after(module)


def watch(name: str, before: Callable[[ModuleSpec], None], after: Callable[[ModuleType], None]) -> None:
    """For a module that is already imported, both are called now."""
    module = sys.modules.get(name)
    if module is None or module.__spec__ is None:
        sys.meta_path.insert(0, _Watch(name, before, after))
    else:
        before(module.__spec__)
        after(module)


def forget() -> None:
    sys.meta_path[:] = [finder for finder in sys.meta_path if not isinstance(finder, _Watch)]
