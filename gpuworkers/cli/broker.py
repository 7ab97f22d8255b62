"""`gpuworkers broker`"""

import signal

import click

from .invocation import Invocation, until_stopped


@click.command("broker")
@click.pass_obj
def command(invocation: Invocation) -> None:
    """Keep the private Redis running until Ctrl-C, and print its URL."""
    runtime = invocation.runtime
    with until_stopped():
        click.echo(runtime.connect().address)
        if not runtime.private_broker:  # Exiting would make a Procfile runner stop everything else.
            click.echo("That broker is configured, so no private Redis is started.", err=True)
        elif runtime.namespace:
            click.echo(f"A caller without this app needs global_keyprefix={runtime.namespace!r}.", err=True)
        while True:
            signal.pause()
