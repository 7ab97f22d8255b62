"""`gpuworkers dead`"""

import sys
import time
from collections.abc import Sequence
from dataclasses import asdict
from io import TextIOWrapper
from typing import cast

import click
from rich.console import Console

from ..bridge.dead import DeadLetter, DeadLetters
from ..calls.error_text import escaped_lines, one_line
from ..errors import ConfigError
from ..monitor.columns import Columns
from .invocation import Invocation, json_option, print_json

_ids = click.argument("ids", metavar="[ID]...", nargs=-1)
_every = click.option("--all", "every", is_flag=True, help="Every dead letter.")
_pass_letters = click.make_pass_decorator(DeadLetters)


@click.group("dead")
@click.pass_context
def command(context: click.Context) -> None:
    """Manage tasks that kept crashing, and messages that cannot be read."""
    cast(TextIOWrapper, sys.stdout).reconfigure(errors="backslashreplace")  # A letter may hold any text.
    runtime = context.obj.runtime
    context.obj = DeadLetters(context.with_resource(runtime.connected()), runtime.payloads)


@command.command("list")
@json_option
@_pass_letters
def list_letters(letters: DeadLetters, as_json: bool) -> None:
    """List them, oldest first."""
    found = letters.all()
    if as_json:
        print_json([{k: v for k, v in asdict(letter).items() if k != "message"} for letter in found])
    elif found:
        rows = (
            (each.id[:8], _when(each), each.task, one_line(each.reason.partition("\n")[0])) for each in found
        )
        Console().print(Columns(("Id", "When", "Task", "Reason"), rows, prose=True))
    else:
        click.echo("There are no dead letters.", err=True)


@command.command()
@click.argument("letter_id", metavar="ID")
@json_option
@_pass_letters
def show(letters: DeadLetters, letter_id: str, as_json: bool) -> None:
    """Show where and how one died. The start of an id will do."""
    (letter,) = _chosen(letters, [letter_id], every=False)
    if as_json:
        print_json(asdict(letter))
        return
    headers = letter.stored.fields["headers"] if letter.stored else {}
    call = f"{letter.task} {headers.get('argsrepr', '')} {headers.get('kwargsrepr', '')}"
    lines = [
        f"{letter.id}, set aside by {letter.worker} on {_when(letter)}",
        call if letter.task else repr(letter.raw[:2000]),
    ]
    click.echo(escaped_lines("\n".join([*lines, "", *letter.history, letter.reason])))


@command.command()
@_ids
@_every
@_pass_letters
@click.pass_context
def retry(context: click.Context, letters: DeadLetters, ids: tuple[str, ...], every: bool) -> None:
    """Send them again, under the same ids."""
    invocation: Invocation = context.find_root().obj
    for letter in _chosen(letters, ids, every=every):
        letters.retry(letter, invocation.runtime.app.backend)
        click.echo(letter.id)


@command.command()
@_ids
@_every
@_pass_letters
def purge(letters: DeadLetters, ids: tuple[str, ...], every: bool) -> None:
    """Delete them and their payloads."""
    for letter in _chosen(letters, ids, every=every):
        letters.purge(letter)
        click.echo(letter.id)


def _chosen(letters: DeadLetters, ids: Sequence[str], *, every: bool) -> list[DeadLetter]:
    if bool(ids) == every:
        raise ConfigError("Give either the ids of dead letters, or --all.")
    found = letters.all()
    chosen = {}
    for start in ids:
        matches = [each for each in found if each.id == start] or [
            each for each in found if each.id.startswith(start)
        ]
        if len(matches) != 1:
            raise ConfigError(
                f"{len(matches) or 'No'} dead letters have an id that starts {start!r}. See `dead list`."
            )
        chosen[matches[0].id] = matches[0]
    return found if every else list(chosen.values())


def _when(letter: DeadLetter) -> str:
    return time.strftime("%Y-%m-%d %H:%M:%S", time.localtime(letter.time))
