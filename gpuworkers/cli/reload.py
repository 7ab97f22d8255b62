"""`gpuworkers reload`"""

import signal
import sys

import click

from ..fleet.reload import carry_out
from ..fleet.rollout import Reload
from .invocation import Invocation


@click.command("reload")
@click.argument("model")
@click.pass_obj
def command(invocation: Invocation, model: str) -> None:
    """Read the config and the code again, and replace the model's replicas one at a time."""
    runtime = invocation.runtime
    runtime.all_models()
    runtime.model(model)
    reload = Reload(model, click.echo)
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        with runtime.connected() as broker:
            carry_out(reload, broker, click.echo)
    except KeyboardInterrupt:
        partly = "Some workers may still serve the old version. Run it again to finish."
        click.echo(
            f"\nInterrupted. {partly if reload.has_begun_to_switch else 'Nothing has changed.'}", err=True
        )
        sys.exit(130)
    if reload.has_loaded:
        click.echo(f"{model} is reloaded.")
    else:
        click.echo(
            f"Warning: the new version of {model} is untested, since its workers are parked and had no room "
            "to load it. They load it when they wake. If that fails, `status` shows why, and calls wait.",
            err=True,
        )
