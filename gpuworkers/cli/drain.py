"""`gpuworkers drain`"""

import sys

import click

from ..fleet.drain import Drainer
from .invocation import Invocation


@click.command("drain")
@click.argument("gpu", metavar="INDEX|UUID")
@click.option("--host", help="The card's host, as `status` names it.")
@click.option("--undo", is_flag=True, help="Put the card back in service.")
@click.pass_obj
def command(invocation: Invocation, gpu: str, host: str | None, undo: bool) -> None:
    """Take a card out of service, and wait until nothing runs on it."""
    with invocation.runtime.connected():
        drainer = Drainer(invocation.runtime, gpu, host)
        if not undo:
            _drain(drainer)
        elif drainer.drained:
            drainer.undo()
            click.echo(f"{drainer.label} is back in service.")
        else:
            click.echo(f"{drainer.label} was not drained.")


def _drain(drainer: Drainer) -> None:
    if models := drainer.stranded_models():
        click.echo(
            f"Warning: without {drainer.label}, there is nowhere to run {', '.join(models)}. "
            "Calls will wait until there is room, and none is lost.",
            err=True,
        )
        if sys.stdin.isatty() and not drainer.drained:
            click.confirm("Drain it all the same?", abort=True, err=True)
    try:
        drainer.drain(click.echo)
    except KeyboardInterrupt:
        click.echo("\nThe card goes on draining. To stop that, add --undo.", err=True)
        sys.exit(130)
    click.echo(f"{drainer.label} is drained. To put it back in service, add --undo.")
