"""`gpuworkers doctor`"""

import sys
import textwrap
from dataclasses import asdict

import click

from ..monitor.doctor import examine
from ..monitor.finding import Finding
from .invocation import Invocation, json_option, print_json

_COLOURS = {"ok": "green", "warning": "yellow", "failed": "red", "skipped": None}
_WIDTH = max(map(len, _COLOURS)) + 2


@click.command("doctor")
@json_option
@click.pass_obj
def command(invocation: Invocation, as_json: bool) -> None:
    """Check the driver, the cards, each model's framework, the broker and the folders. Exits 1 on a fault."""
    findings = []
    for finding in examine(invocation.runtime):
        findings.append(finding)
        if not as_json:
            _show(finding)
    ok = all(finding.result != "failed" for finding in findings)
    if as_json:
        print_json({"ok": ok, "checks": [asdict(finding) for finding in findings]})
    sys.exit(0 if ok else 1)


def _show(finding: Finding) -> None:
    result = click.style(finding.result.ljust(_WIDTH), fg=_COLOURS[finding.result])
    message = textwrap.indent(finding.message, " " * _WIDTH).lstrip()
    click.echo(f"{result}{click.style(finding.check, bold=True)}: {message}")
