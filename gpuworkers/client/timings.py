"""Where one call's time went."""

from dataclasses import dataclass


@dataclass(frozen=True, slots=True)
class Timings:
    waited: float
    """Seconds from its sending, or from the end of its countdown, until it started or was given up."""
    ran: float
    """Seconds that its batch spent in the function."""
    batch_size: int
    """How many calls shared that batch. It is 0 if the call never started."""
    worker: str
    gpu: str | None
    """The card's UUID."""
    version: str | None
    """The `version` of the model that answered."""
