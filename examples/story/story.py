"""A small language model that continues a text, and streams it as it writes."""

from collections.abc import Iterator
from typing import Annotated

from celery import Celery
from msgspec import Meta

from gpuworkers import GpuPool, Slot

app = Celery("story")
gpu = GpuPool(app)


@gpu.model(memory="1GiB", framework="torch", max_waiting=32)
def writer(slot: Slot):
    from gpt2 import Gpt2  # Here, so that the HTTP server loads no PyTorch.

    return Gpt2("distilbert/distilgpt2", slot.device)


@gpu.task(model=writer, deadline="2m")
def write(
    model,
    prompt: Annotated[str, Meta(min_length=1, max_length=2000)],
    *,
    tokens: Annotated[int, Meta(ge=1, le=200)] = 40,
    temperature: Annotated[float, Meta(ge=0, le=2)] = 0.7,
) -> Iterator[str]:
    """Continue the prompt. At a temperature of 0, the likeliest token is always chosen."""
    yield from model.generate(prompt, tokens, temperature)
