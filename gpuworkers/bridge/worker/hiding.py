"""Hides the cards from a GPU worker that was started by hand, whose app Celery imports before it exists."""

import sys
import traceback

import click

from ...devices.hiding import cards_are_hidden, hide_cards, missed_a_card
from ...errors import ConfigError
from ...frameworks import cuda


def hide_cards_if_starting_a_gpu_worker() -> None:
    """Called as the app imports `GpuPool`. Any other process that does so keeps its cards."""
    context = click.get_current_context(silent=True)
    root = context and context.find_root()
    has_model = any(word.partition("=")[0] == "--model" for word in sys.argv)
    if root and root.command.name == "celery" and root.invoked_subcommand == "worker" and has_model:
        root.call_on_close(_explain_a_failed_import)
        hide_cards_from_this_worker()


def hide_cards_from_this_worker() -> None:
    if not cards_are_hidden() and cuda.cards_found():
        raise ConfigError(
            f"CUDA is already initialised, by code that the app ran before {_app_statement()}. Only a model "
            "process may reach a card. Move that code into the model's startup hook, or make "
            "`from gpuworkers import GpuPool` the app's first import, or use `gpuworkers up`."
        )
    hide_cards()


def _app_statement() -> str:
    """The innermost top-level statement on the stack that is not gpuworkers' own."""
    for frame, line in traceback.walk_stack(None):
        module = frame.f_globals.get("__name__", "")
        if frame.f_code.co_name == "<module>" and module.partition(".")[0] != "gpuworkers":
            return f"line {line} of {frame.f_code.co_filename}"
    return "the worker started"


def _explain_a_failed_import() -> None:
    """Runs as Celery's command ends. Its own report would be a traceback that says the host has no GPU."""
    error = sys.exception()
    if isinstance(error, click.UsageError):
        error = error.__context__
    if error is not None and (refusal := error if isinstance(error, ConfigError) else missed_a_card(error)):
        print(f"Error: {refusal}", file=sys.__stderr__, flush=True)
        sys.exit(refusal.exit_code)
