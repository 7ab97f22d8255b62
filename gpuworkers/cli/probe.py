"""`gpuworkers probe`. It has to answer at once, so it imports neither Celery nor the app."""

import sys
import time

import click

from ..calls.error_text import escaped_lines
from ..errors import ConfigError
from ..monitor.health import QUESTIONS, StuckLimits, diagnose, overall, passes
from ..processes.heartbeat import read_heartbeats
from ..settings.home import home
from ..settings.units import parse_duration
from .invocation import json_option, print_json


def _duration(_context: click.Context, _option: click.Parameter, value: str | None) -> float | None:
    try:
        return None if value is None else parse_duration(value)
    except ConfigError as error:
        raise click.BadParameter(str(error)) from None


@click.command("probe")
@click.argument("question", type=click.Choice(QUESTIONS))
@click.option(
    "--stuck-after",
    metavar="DURATION",
    default="60s",
    show_default=True,
    callback=_duration,
    help="A process that is silent for this long is stuck.",
)
@click.option(
    "--longest-call",
    metavar="DURATION",
    callback=_duration,
    help="A worker that spends longer in one call is stuck. By default it is only busy.",
)
@json_option
def command(question: str, stuck_after: float, longest_call: float | None, as_json: bool) -> None:
    """Say whether this host's workers have started, take work, or are alive. Exits 1 if not."""
    limits = StuckLimits(stuck_after, longest_call)
    diagnoses = [diagnose(beat, time.monotonic(), limits) for beat in read_heartbeats()]
    ok, condition = passes(question, diagnoses), overall(diagnoses)
    if as_json:
        processes = [
            {"name": each.beat.name, "pid": each.beat.pid, "condition": each.condition, "detail": each.detail}
            for each in diagnoses
        ]
        print_json({"probe": question, "ok": ok, "condition": condition, "processes": processes})
    else:
        click.echo(f"{question}: {'yes' if ok else 'no'} ({condition})")
        for each in diagnoses:
            click.echo(
                escaped_lines(f"{each.beat.name} (pid {each.beat.pid}): {each.condition}. {each.detail}")
            )
        if not diagnoses:
            click.echo(f"No worker runs here from {home()}. Probe as its user, with its GPUWORKERS_HOME.")
    sys.exit(0 if ok else 1)
