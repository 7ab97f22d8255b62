"""What every subcommand shares: the app that `-A` names, how to print JSON, and how to be stopped."""

import json
import signal
from contextlib import AbstractContextManager, suppress
from functools import cached_property
from typing import TYPE_CHECKING, Any

import click

from ..devices.hiding import missed_a_card
from ..errors import ConfigError

if TYPE_CHECKING:
    from ..runtime import Runtime

READY_MADE_APP = "gpuworkers"

json_option = click.option("--json", "as_json", is_flag=True, help="Print JSON.")


class Invocation:
    def __init__(self, app: str, *, uses_models: bool, starts_workers: bool = False) -> None:
        self.app = app
        self._uses_models, self._starts_workers = uses_models, starts_workers

    @cached_property
    def runtime(self) -> "Runtime":
        from celery.app.utils import find_app

        from ..runtime import RUNTIMES, runtime_of

        try:
            app = find_app(self.app)
            came_with_app = set(RUNTIMES)
            app.loader.import_default_modules()
        except (ImportError, AttributeError) as error:
            raise ConfigError(
                f"Cannot load the app {self.app!r}: {error}. Run this where `celery -A {self.app}` works."
            ) from None
        except Exception as error:
            if refusal := missed_a_card(error):
                raise refusal from None
            raise
        runtime = runtime_of(app)
        if self._starts_workers and runtime not in came_with_app:
            raise ConfigError(
                "The GpuPool is made in a task module, which Celery imports too late for a worker to have "
                "--model. Move `gpu = GpuPool(app)` into the module that makes the app."
            )
        runtime.uses_models = self._uses_models
        return runtime


def print_json(value: Any) -> None:
    click.echo(json.dumps(value, indent=2))


def until_stopped() -> AbstractContextManager[None]:
    """A block that Ctrl-C or SIGTERM ends quietly. uvicorn catches both, and raises them again at its end."""
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    return suppress(KeyboardInterrupt)
