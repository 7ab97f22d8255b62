"""`gpuworkers serve`"""

import re
from importlib.util import find_spec
from typing import TextIO

import click

from ..errors import ConfigError
from ..settings.schema import check_table
from ..settings.units import parse_duration
from .invocation import READY_MADE_APP, Invocation, until_stopped

_READY_MADE_TASKS = ("gpuworkers.tasks.detect", "gpuworkers.tasks.embed")
"""Its other tasks are steps of `gpuworkers detect` and `gpuworkers index`."""
_CANCEL_SECONDS = 3.0


def _root_path(context: click.Context, option: click.Parameter, given: str) -> str:
    if not re.fullmatch(r"(/[\w.~-]+)*/?", given, re.ASCII):
        raise click.BadParameter("Give a path such as /gpu, of letters, digits and `-._~`.")
    return given.removesuffix("/")


@click.command("serve")
@click.option("--host", default="127.0.0.1", show_default=True, help="Any but loopback needs a token.")
@click.option("--port", type=click.IntRange(0, 65535), default=8000, show_default=True)
@click.option("--task", "tasks", metavar="NAME", multiple=True, help="Serve only this task. May be repeated.")
@click.option(
    "--token-file",
    type=click.File(errors="replace"),
    envvar="GPUWORKERS_HTTP_TOKEN_FILE",
    help="Holds the tokens that callers must send: `TOKEN` or `TOKEN TENANT` on each line. "
    "Or set GPUWORKERS_HTTP_TOKEN.",
)
@click.option("--max-body", metavar="SIZE", help="The largest request.  [default: 32MiB]")
@click.option("--max-streams", type=click.IntRange(1), default=1024, show_default=True, help="Open at once.")
@click.option(
    "--shutdown-grace",
    metavar="DURATION",
    default="10s",
    show_default=True,
    envvar="GPUWORKERS_HTTP_SHUTDOWN_GRACE",
    help="How long open calls and streams may go on after SIGTERM.",
)
@click.option(
    "--root-path",
    metavar="PATH",
    default="",
    envvar="GPUWORKERS_HTTP_ROOT_PATH",
    callback=_root_path,
    help="The prefix that a proxy strips, such as /gpu.",
)
@click.pass_obj
def command(
    invocation: Invocation,
    host: str,
    port: int,
    tasks: tuple[str, ...],
    token_file: TextIO | None,
    max_body: str | None,
    max_streams: int,
    shutdown_grace: str,
    root_path: str,
) -> None:
    """Serve the GPU tasks over HTTP until Ctrl-C. `up` starts the workers."""
    if not all(map(find_spec, ("uvicorn", "httptools"))):
        raise ConfigError("Serving over HTTP needs the `http` extra: pip install 'gpuworkers[http]'")
    from ..http.app import build_app, limits_of, with_shortcut
    from ..http.connections import most_open_calls
    from ..http.guard import TokenGuard, guard_of
    from ..http.server import listen, run, url_of

    grace = check_table({"--shutdown-grace": shutdown_grace}, {"--shutdown-grace": parse_duration}, "")
    guard, limits = guard_of(token_file.read() if token_file else None), limits_of(max_body, max_streams)
    limits.max_open = most_open_calls()
    runtime = invocation.runtime
    chosen = tasks or (_READY_MADE_TASKS if invocation.app == READY_MADE_APP else None)
    app = with_shortcut(build_app(runtime.app, tasks=chosen, guard=guard, limits=limits), root_path)
    with listen(host, port, has_token=isinstance(guard, TokenGuard)) as listener, until_stopped():
        runtime.connect()
        url = url_of(listener)
        click.echo(f"Serving at {url}, and {url}/docs lists the tasks.", err=True)
        if limits.max_open < max_streams:
            click.echo(
                f"The hard limit on open files leaves room for {limits.max_open} calls and streams at once. "
                "For more, raise it with `ulimit -Hn`, or LimitNOFILE under systemd.",
                err=True,
            )
        try:
            run(app, listener, grace=grace["--shutdown-grace"], root_path=root_path)
        finally:  # The calls that were cut off would else run on, for nobody.
            runtime.sender.live().flush(_CANCEL_SECONDS)
            runtime.sender.revoker().flush(_CANCEL_SECONDS)
