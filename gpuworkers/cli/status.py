"""`gpuworkers status`"""

import json
import signal
import time
from contextlib import suppress

import click
from rich.console import Console, RenderableType
from rich.live import Live
from rich.text import Text

from ..errors import BrokerError
from ..monitor.exporter import parse_address, serve_metrics
from ..monitor.status import Observer
from ..monitor.terminal import status_view
from .invocation import Invocation, json_option, print_json, until_stopped

REFRESH_SECONDS = 1.0


@click.command("status")
@click.option(
    "--watch", is_flag=True, help="Refresh every second, until Ctrl-C. With --json, one line each time."
)
@click.option(
    "--metrics", metavar="[HOST:]PORT", help="Serve Prometheus metrics until Ctrl-C, on loopback by default."
)
@json_option
@click.pass_obj
def command(invocation: Invocation, watch: bool, metrics: str | None, as_json: bool) -> None:
    """Show the cards, workers and queues, and why any work is waiting."""
    if metrics is not None:
        if watch or as_json:
            raise click.UsageError("--metrics only serves. Run --watch or --json as a second command.")
        _export(invocation, metrics)
        return
    observer = Observer(invocation.runtime)
    status = observer.read()
    if not watch:
        print_json(status) if as_json else Console().print(status_view(status))
        return
    with suppress(KeyboardInterrupt):
        while as_json:
            click.echo(json.dumps(observer.read()))
            time.sleep(REFRESH_SECONDS)
        _watch(observer)


def _export(invocation: Invocation, address: str) -> None:
    host, port = parse_address(address)
    with until_stopped():
        click.echo(serve_metrics(Observer(invocation.runtime), host, port))
        while True:
            signal.pause()


def _watch(observer: Observer) -> None:
    console = Console()
    with Live(console=console, auto_refresh=False) as live:
        while True:
            view: RenderableType
            try:
                view = status_view(observer.read())
            except BrokerError as error:
                view = Text(str(error), "red")
            if console.is_terminal:
                live.update(view, refresh=True)
            else:
                console.print(view, end="\n\n")
            time.sleep(REFRESH_SECONDS)
