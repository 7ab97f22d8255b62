"""`gpuworkers browse`: search an index in a browser."""

from __future__ import annotations

from pathlib import Path
from typing import TextIO

import click

from ..settings.home import state_folder
from . import _media
from .invocation import until_stopped

_GRACE_SECONDS = 1
"""A paused clip keeps its request open, so to wait for the last one would be to wait in vain."""


@click.command("browse")
@_media.index_option
@click.option("--host", default="127.0.0.1", show_default=True, help="Any but loopback needs a token.")
@click.option("--port", type=click.IntRange(0, 65535), default=8080, show_default=True)
@click.option(
    "--token-file",
    type=click.File(errors="replace"),
    envvar="GPUWORKERS_HTTP_TOKEN_FILE",
    help="Holds the password that the browser asks for. Or set GPUWORKERS_HTTP_TOKEN.",
)
@_media.pool_option
def command(index_path: Path, host: str, port: int, token_file: TextIO | None, pool: str | None) -> None:
    """Serve a page that searches an index by words, pictures and labels, until Ctrl-C."""
    with _media.media_packages():
        from gpuworkers.tasks import Index
        from gpuworkers.tasks.browse.app import browse_app

        from ..http.guard import TokenGuard, guard_of
        from ..http.server import listen, run, url_of
        from ._browser_guard import BrowserGuard

    guard = guard_of(token_file.read() if token_file else None)
    with (
        Index(index_path, create=False) as index,
        browse_app(index_path, index, state_folder("browse")) as app,
        listen(host, port, has_token=isinstance(guard, TokenGuard)) as listener,
    ):
        models = ["indexer", "siglip"] if index.has_text else ["indexer"]
        with until_stopped(), _media.workers(models, pool):
            if index.has_text:  # The user's first search would otherwise wait for both of these.
                index.search(text="a photo", top=1)  # It loads the model and the sketches.
                index.search(text="a photo", top=1)  # A second search lays the sketches out.
            _media.say(f"Serving at {url_of(listener)}, until Ctrl-C. Open it in a browser.", error=True)
            run(BrowserGuard(app, guard), listener, grace=_GRACE_SECONDS)
