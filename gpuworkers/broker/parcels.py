"""Sends any number of messages, with their payloads, in one round trip."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from ..errors import OverloadedError, PayloadError
from ..values.envelope import Packer
from .connection import REDIS_ERRORS, Broker
from .outbox import Outbox, Outgoing
from .payloads import Payloads


@dataclass(slots=True, eq=False)
class Parcel:
    """A message, and the payload that must be stored before a worker can see it."""

    model: str
    outgoing: Outgoing
    packer: Packer | None
    seconds: float
    """How long the payload is kept."""
    refusal: Exception | None = None
    """Why it alone was not sent."""


def send_parcels(broker: Broker, payloads: Payloads, parcels: Sequence[Parcel], pipeline: Any = None) -> Any:
    """Returns the replies of `pipeline`, which may hold commands already. An error of Redis's is raised."""
    if pipeline is None:
        # A nearly full Redis may refuse a payload and take its message, unless they are one transaction.
        has_payload = any(parcel.packer and parcel.packer.payload for parcel in parcels)
        pipeline = broker.redis.pipeline(transaction=has_payload)
    staged = []
    for parcel in parcels:
        parcel.refusal = None
        try:
            payload = parcel.packer and payloads.stage(pipeline, parcel.packer, parcel.seconds)
        except PayloadError as error:
            parcel.refusal = error
            continue
        outbox = Outbox(broker, parcel.model)
        outbox.stage(pipeline, parcel.outgoing)
        staged.append((parcel, outbox, payload, len(pipeline) - 1))
    replies = pipeline.execute()
    unwanted = []
    for parcel, outbox, payload, place in staged:
        try:
            outbox.check(parcel.outgoing, replies[place])
        except OverloadedError as error:
            parcel.refusal = error
            unwanted += [payload] if payload else []
    if unwanted:
        with suppress(*REDIS_ERRORS):
            payloads.keep(unwanted, 0)
    return replies
