"""`gpuworkers profile`"""

import os
from collections.abc import Sequence
from dataclasses import asdict
from functools import partial
from pathlib import Path

import click
from rich.console import Console

from ..declarations import TaskSpec
from ..errors import ConfigError, suggest
from ..monitor.columns import Columns
from ..profiling.findings import Profile, Proof
from ..profiling.profiler import ProfileRequest, profile
from ..profiling.writing import as_toml, config_values, write_values
from ..settings.schema import MODEL_KEYS, check_table
from ..settings.units import format_size
from .invocation import Invocation, json_option, print_json

FORMAT_VERSION = 1


@click.command("profile")
@click.argument("model")
@click.argument("files", metavar="[FILE]...", nargs=-1, type=click.Path(exists=True, dir_okay=False))
@click.option("--task", metavar="NAME", help="The task that takes the files, if that is not clear.")
@click.option("--max-batch", type=click.IntRange(1), default=256, show_default=True)
@click.option(
    "--seconds", type=click.FloatRange(0, 3600), default=1, show_default=True, help="For each batch size."
)
@click.option(
    "--memory", metavar="SIZE", help="The cap to survey under. By default up to 4 times the model's."
)
@click.option("--gpu", "gpus", metavar="INDEX|UUID", multiple=True, help="Choose only among these.")
@click.option("--no-wait", is_flag=True, help="Fail if there is no room now.")
@click.option("--write", is_flag=True, help="Put the recommendation into the config file.")
@json_option
@click.pass_obj
def command(
    invocation: Invocation,
    model: str,
    files: tuple[str, ...],
    task: str | None,
    max_batch: int,
    seconds: float,
    memory: str | None,
    gpus: tuple[str, ...],
    no_wait: bool,
    write: bool,
    as_json: bool,
) -> None:
    """Measure a model on its tasks' examples, or on files, and recommend its `memory` and `batch`."""
    runtime = invocation.runtime
    request = ProfileRequest(
        model=runtime.model(model),
        inputs=_inputs(model, runtime.tasks_of(model), files, task),
        max_batch=max_batch,
        seconds=seconds,
        memory=None if memory is None else check_table({"memory": memory}, MODEL_KEYS, "")["memory"],
        gpus=gpus,
        wait=not no_wait,
    )
    config = _writable(runtime.settings.path) if write else None
    found = profile(runtime, request, partial(click.echo, err=True))
    if as_json:
        print_json({"version": FORMAT_VERSION, **asdict(found)})
    else:
        _show(found)
    if config is not None and (values := config_values(found.recommended)):
        write_values(config, model, values)
        click.echo(f"Wrote {' and '.join(values)} to {config}. Workers read it when they start.", err=True)


def _inputs(
    model: str, specs: Sequence[TaskSpec], files: Sequence[str], task: str | None
) -> dict[str, tuple[Path, ...]]:
    if not specs:
        raise ConfigError(f"Model {model!r} has no tasks to run. Declare one with @gpu.task.")
    inputs: dict[str, tuple[Path, ...]] = {spec.name: () for spec in specs if spec.example}
    if files:
        inputs[_taker(specs, task).name] = tuple(Path(file).absolute() for file in files)
    elif task is not None:
        raise ConfigError("--task names the task that takes the files, but no files were given.")
    if not inputs:
        raise ConfigError(f"There is no input to run {model} on. Give its tasks an example=, or name files.")
    return inputs


def _taker(specs: Sequence[TaskSpec], task: str | None) -> TaskSpec:
    """`task` is a full name, or its last part. Without it, having an example marks the main task."""
    named = [spec for spec in specs if task in (None, spec.name, spec.name.rpartition(".")[2])]
    if task is None:
        named = [spec for spec in named if spec.example] or named
    if len(named) != 1:
        hint = suggest(task or "", [spec.name for spec in specs])
        raise ConfigError(f"Say with --task which one task takes the files. {hint}")
    try:
        named[0].signature.bind(Path())
    except TypeError as error:
        raise ConfigError(f"{named[0].name} cannot take just a file: {error}. Give it an example=.") from None
    return named[0]


def _writable(config: Path | None) -> Path:
    if config is None:
        raise ConfigError("--write needs a config file. Name one, which may be empty, with --config FILE.")
    if not os.access(config, os.W_OK):
        raise ConfigError(f"Cannot write to {config}. Drop --write, or use a copy of it.")
    return config


def _show(found: Profile) -> None:
    click.echo(f"{found.model} on {found.device} loads in {found.load_seconds:.1f} s.\n")
    rows = [
        (
            point.task,
            point.batch,
            f"{point.rate:,.1f}",
            _milliseconds(point.latency_seconds),
            point.prepare_seconds and _milliseconds(point.prepare_seconds),
            point.peak_bytes and format_size(point.peak_bytes),
        )
        for point in found.points
    ]
    Console().print(Columns(("Task", "Batch", "Items/s", "Latency", "Prepare an item", "Peak in cap"), rows))
    click.echo("\n".join(["", *(_proof_lines(found.proof) if found.proof else ()), *found.notes, ""]))
    values = config_values(found.recommended)
    click.echo(as_toml(found.model, values).rstrip() if values else "There is nothing to recommend.")


def _proof_lines(proof: Proof) -> list[str]:
    lines = []
    if proof.smallest_cap_bytes is not None:
        lines.append(f"The smallest cap that worked is {format_size(proof.smallest_cap_bytes)}.")
    lines += [f"As recommended, {point.task} ran {point.rate:,.1f} items a second." for point in proof.points]
    if proof.on_card_bytes is not None:
        outside = proof.outside_cap_bytes
        part = "" if outside is None else f", {format_size(outside)} of it outside the cap"
        lines.append(f"It held {format_size(proof.on_card_bytes)} on the card{part}.")
    return lines


def _milliseconds(seconds: float) -> str:
    return f"{seconds * 1000:,.1f} ms"
