"""`gpuworkers detect`: find objects in photos, videos and live streams."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from . import _media

if TYPE_CHECKING:
    from gpuworkers.tasks import Failure, Frame, Gap


@click.command("detect")
@click.argument("sources", nargs=-1, required=True, metavar="PATH|rtsp://URL...")
@_media.fps_option
@_media.threshold_option
@click.option(
    "--labels",
    multiple=True,
    callback=_media.split_labels,
    metavar="NAME,...",
    help="Report only these, such as person,car.",
)
@click.option(
    "--draw",
    type=click.Path(file_okay=False, path_type=Path),
    help="Save pictures with boxes in this folder.",
)
@click.option(
    "--duration", type=_media.Number(0, min_open=True), help="Leave streams after this many seconds."
)
@click.option(
    "--camera-cert",
    type=click.Path(exists=True, dir_okay=False, path_type=Path),
    help="For rtsps://, trust the certificates in this PEM file, and not the system's.",
)
@click.option(
    "--camera-name", metavar="NAME", help="For rtsps://, the name on the certificate, if not the URL's host."
)
@_media.json_option
@_media.pool_option
def command(
    sources: tuple[str, ...],
    fps: float,
    threshold: float,
    labels: list[str] | None,
    draw: Path | None,
    as_json: bool,
    pool: str | None,
    **for_streams: Any,
) -> None:
    """Find objects in photos, videos, folders and live streams.

    Files come first, in the order given. Streams are then watched together until Ctrl-C.
    """
    with _media.media_packages():
        from gpuworkers.tasks import Failure, detect_streams
        from gpuworkers.tasks.media.detection import detect_inputs
        from gpuworkers.tasks.media.drawing import DrawingFolder
        from gpuworkers.tasks.media.inputs import survey
        from gpuworkers.tasks.media.results import describe_passed_over
        from gpuworkers.tasks.media.streams import is_stream

    urls = [source for source in sources if is_stream(source)]
    passed_over: Counter[str] = Counter()
    inputs = survey([source for source in sources if not is_stream(source)], passed_over)
    if passed_over:
        _media.say(describe_passed_over(passed_over), error=True)
    if not inputs and not urls:
        raise click.ClickException("There are no photos or videos there.")
    folder = None if draw is None else DrawingFolder(draw)
    failures = 0

    def report(results: Iterable[Frame | Failure | Gap]) -> None:
        nonlocal failures
        for result in results:
            failures += isinstance(result, Failure)
            _media.emit(result, as_json)

    has_work = urls or not all(isinstance(each, Failure) for each in inputs)
    with _media.workers(["detector"] if has_work else [], pool):
        with _media.progress_bar("Detecting") as on_progress:
            report(detect_inputs(inputs, fps, threshold, labels, folder, on_progress, _media.warn))
        if urls:
            with suppress(KeyboardInterrupt):  # The ordinary way to stop watching.
                report(
                    detect_streams(
                        urls, fps=fps, threshold=threshold, labels=labels, draw=draw, **for_streams
                    )
                )
    if failures:
        raise click.ClickException(f"{failures} failed.")
