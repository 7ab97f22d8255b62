"""What `result.timings` is made from."""

from typing import Any, NamedTuple

from celery.app.task import Context

from ..messages import TIMINGS_FIELD
from ..results.stored_timings import FIELDS

# Celery takes each field of a request that `Context` does not know for a header, which a retry sends on.
setattr(Context, TIMINGS_FIELD, None)


class ServedBy(NamedTuple):
    worker: str
    gpu: str | None
    version: str | None

    def timings(self, waited: float, ran: float = 0.0, batch_size: int = 0) -> dict[str, Any]:
        return dict(zip(FIELDS, (waited, ran, batch_size, *self), strict=True))
