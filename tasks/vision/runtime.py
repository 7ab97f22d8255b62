"""How a ready-made model runs in its slot."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pkgutil import resolve_name
from typing import TYPE_CHECKING, Any

from gpuworkers import GpuWorkersError

from .backends import Backend, start_backend
from .options import Options

if TYPE_CHECKING:
    from gpuworkers import Slot


@dataclass(frozen=True)
class Runtime:
    backend: Backend
    options: Options
    threads: int

    @classmethod
    def start(cls, model: str, slot: Slot) -> Runtime:
        """Read the model's options, and start Keras on the slot's framework."""
        options = Options.parse(model, slot.options)
        backend = start_backend(
            slot.framework, on_gpu=slot.device == "cuda", exact=options.exact, cache_dir=slot.cache_dir
        )
        return cls(backend, options, slot.threads)

    @property
    def gpu_shortcuts(self) -> bool:
        """Whether to compute in half precision, and to resize and decode on the GPU."""
        return self.backend.on_gpu and not self.options.exact

    @property
    def dtype(self) -> str:
        return "float16" if self.gpu_shortcuts else "float32"


def load_model(name: str, model_class: str, slot: Slot) -> Any:
    """The class is given as "module:Name", since it can be imported only once Keras has its backend."""
    with needs_extra(slot.framework):
        runtime = Runtime.start(name, slot)
        model = resolve_name(model_class)(runtime)
    if runtime.backend.on_gpu:
        model.warm_up()
    return model


@contextmanager
def needs_extra(framework: str) -> Iterator[None]:
    """Turn a missing package into the command that installs it."""
    try:
        yield
    except ModuleNotFoundError as error:
        raise GpuWorkersError(
            f"The ready-made models need {error.name!r}. In your clone of gpuworkers, run: "
            f"pip install '.[{framework}]'"
        ) from error
