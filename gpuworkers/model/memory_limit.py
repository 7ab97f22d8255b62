"""`--max-memory-per-child`, which counts the host's memory and not the card's."""

import logging
from collections.abc import Callable

from ..settings.units import format_size
from .protocol import Finished, Outgrown

logger = logging.getLogger(__name__)


def watching_memory(report: Callable[..., None], kibibytes: int | None) -> Callable[..., None]:
    """`report`, with `Outgrown` ahead of the end of each batch that leaves the process above the limit."""
    if not kibibytes:
        return report
    import psutil

    process, limit = psutil.Process(), kibibytes * 1024
    if (loaded := process.memory_info().rss) > limit:
        logger.warning(
            "The model holds %s as soon as it has loaded, above the %s of max-memory-per-child. That limit "
            "is passed over, since it would reload the model for each call. Give this worker a higher "
            "--max-memory-per-child.",
            *(format_size(loaded), format_size(limit)),
        )
        return report

    def watched(*reports: object) -> None:
        ends_a_batch = any(isinstance(each, Finished) for each in reports)
        if ends_a_batch and (held := process.memory_info().rss) > limit:
            logger.warning(
                "The model process holds %s, above the %s of max-memory-per-child, and is being replaced.",
                *(format_size(held), format_size(limit)),
            )
            reports = (Outgrown(), *reports)
        report(*reports)

    return watched
