"""`gpuworkers plan`"""

import socket
from collections.abc import Sequence
from typing import Any

import click
from rich.console import Console
from rich.text import Text

from ..broker.ledger import Ledger
from ..devices.inventory import Inventory
from ..errors import ConfigError, NoRoomError
from ..fleet.plan import Plan, make_plan
from ..monitor.columns import Columns
from ..monitor.status import describe_card
from ..monitor.terminal import card_view
from ..monitor.words import where
from ..runtime import Runtime
from ..scheduling.accounting import Account, Card, memory_fraction
from ..settings.schema import ModelSettings, parse_memory
from ..settings.units import format_size
from .invocation import Invocation, json_option, print_json


@click.command("plan")
@click.option("--cards", metavar="SIZE,...", help="Plan for cards that are not here, such as 8GiB,24GiB.")
@json_option
@click.pass_obj
def command(invocation: Invocation, cards: str | None, as_json: bool) -> None:
    """Show where `up` would put each model. Exits 1 if something does not fit."""
    runtime = invocation.runtime
    plan, why_cpu = (_imagined(runtime, cards), None) if cards is not None else _real(runtime)
    report = _report(runtime, plan, None if cards else socket.gethostname())
    if as_json:
        print_json(report)
    else:
        _show(report, why_cpu)
    if plan.shortfalls:
        raise NoRoomError("\n".join(shortfall.reason for shortfall in plan.shortfalls))


def _imagined(runtime: Runtime, sizes: str) -> Plan:
    try:
        totals = [parse_memory(size) for size in sizes.split(",")]
    except ConfigError as error:
        raise ConfigError(f"--cards: {error}") from None
    cards = [
        Card(uuid=str(index), index=index, name="Planned card", total=total)
        for index, total in enumerate(totals)
    ]
    models = runtime.all_models()
    allowed = {
        each.name: [card.uuid for card in cards if not each.gpus or card.uuid in each.gpus] for each in models
    }
    for model in models:
        if model.cards and not allowed[model.name]:
            raise ConfigError(
                f"{model.name} has gpus = {list(model.gpus)}, and --cards are 0 to {len(cards) - 1}."
            )
    return make_plan(models, [Account(card, (), runtime.settings.headroom) for card in cards], allowed, {})


def _real(runtime: Runtime) -> tuple[Plan, str | None]:
    """As if this app's own workers were not running, so that the answer is the same while they are."""
    models = runtime.all_models()
    inventory, accounts = Inventory(runtime.settings, [model for model in models if model.replicas.max]), []
    for card in inventory.cards():
        with runtime.connected() as broker:
            (now,) = Ledger(broker).accounts([card], runtime.settings.headroom)
        accounts.append(
            now.keeping(each for each in now.claims if each.job or each.name not in runtime.models)
        )
    allowed = {model.name: inventory.allowed(model) for model in models}
    return make_plan(models, accounts, allowed, {}), inventory.why_cpu


def _report(runtime: Runtime, plan: Plan, host: str | None) -> dict[str, Any]:
    cards = {account.card.uuid: account.card for account in plan.accounts}
    short = {shortfall.model.name for shortfall in plan.shortfalls}
    return {
        "gpus": [describe_card(account, host) for account in plan.accounts],
        "workers": [_worker(each.model, [cards[uuid] for uuid in each.cards]) for each in plan.placements],
        "on_demand": [
            model.name
            for model in runtime.all_models()
            if model.replicas.elastic and not plan.count(model.name) and model.name not in short
        ],
        "unplaced": [{"model": each.model.name, "reason": each.reason} for each in plan.shortfalls],
    }


def _worker(model: ModelSettings, cards: Sequence[Card]) -> dict[str, Any]:
    return {
        "model": model.name,
        "gpu": cards[0].uuid if cards else None,
        "gpus": [card.uuid for card in cards],
        "index": cards[0].index if cards else None,
        "memory_limit_bytes": model.memory,
        "overhead_bytes": model.overhead,
        "memory_fraction": memory_fraction(model.memory, cards),
    }


def _show(report: dict[str, Any], why_cpu: str | None) -> None:
    console = Console()
    if why_cpu:
        console.print(Text(f"Everything runs on the CPU: {why_cpu}.\n"))
    for gpu in report["gpus"]:
        console.print(card_view(gpu))
    rows: list[tuple[object, ...]] = [
        (
            worker["model"],
            where(worker, report["gpus"]),
            *(
                format_size(size) if size else None
                for size in (worker["memory_limit_bytes"], worker["overhead_bytes"])
            ),
            worker["memory_fraction"] and f"{worker['memory_fraction']:.3f}",
        )
        for worker in report["workers"]
    ]
    rows += [(name, "on demand", None, None, None) for name in report["on_demand"]]
    console.print(Columns(("Model", "On", "Memory", "Overhead", "Fraction"), rows))
