"""`gpuworkers serve`"""

import os
import signal
from contextlib import suppress
from importlib.util import find_spec
from typing import TextIO

import click

from ..errors import ConfigError
from .invocation import READY_MADE_APP, Invocation

_READY_MADE_TASKS = ("gpuworkers.tasks.detect", "gpuworkers.tasks.embed")
"""Its other tasks are steps of `gpuworkers detect` and `gpuworkers index`."""


@click.command("serve")
@click.option("--host", default="127.0.0.1", show_default=True, help="Any but loopback needs a token.")
@click.option("--port", type=click.IntRange(0, 65535), default=8000, show_default=True)
@click.option("--task", "tasks", metavar="NAME", multiple=True, help="Serve only this task. May be repeated.")
@click.option(
    "--token-file",
    type=click.File(errors="replace"),
    help="Holds the token that callers must send. Or set GPUWORKERS_HTTP_TOKEN.",
)
@click.option("--max-body", metavar="SIZE", help="The largest request.  [default: 32MiB]")
@click.option("--max-streams", type=click.IntRange(1), default=1024, show_default=True, help="Open at once.")
@click.pass_obj
def command(
    invocation: Invocation,
    host: str,
    port: int,
    tasks: tuple[str, ...],
    token_file: TextIO | None,
    max_body: str | None,
    max_streams: int,
) -> None:
    """Serve the GPU tasks over HTTP until Ctrl-C. `up` starts the workers."""
    if not all(map(find_spec, ("uvicorn", "httptools"))):
        raise ConfigError("Serving over HTTP needs the `http` extra: pip install 'gpuworkers[http]'")
    from ..http.app import build_app
    from ..http.guard import TOKEN_VARIABLE
    from ..http.server import listen, run

    token = token_file.read().strip() if token_file else os.environ.get(TOKEN_VARIABLE)
    runtime = invocation.runtime
    app = build_app(
        runtime.app,
        tasks=tasks or (_READY_MADE_TASKS if invocation.app == READY_MADE_APP else None),
        token=token,
        guarded=True,
        max_body=max_body,
        max_streams=max_streams,
    )
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # uvicorn raises it again once it has stopped.
    with listen(host, port, has_token=token is not None) as listener, suppress(KeyboardInterrupt):
        runtime.connect()
        address, port = listener.getsockname()[:2]
        url = f"http://[{address}]:{port}" if ":" in address else f"http://{address}:{port}"
        click.echo(f"Serving at {url}, and {url}/docs lists the tasks.", err=True)
        run(app, listener)
