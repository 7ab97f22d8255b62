"""The card's function: from a JPEG to 2,048 half-precision numbers, by a ResNet-50 with random weights."""

# mypy: disable-error-code="import-not-found, import-untyped"

import io
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from PIL import Image

from .items import Answer, Item, content
from .resnet import resnet50

_SIDE_PIXELS = 224


class Embedder:
    def __init__(self, device: str, batch: int) -> None:
        torch.set_num_threads(1)  # Alike under every system, whichever of them would limit threads.
        torch.manual_seed(0)
        self._device = device
        self._dtype = torch.float16 if device == "cuda" else torch.float32
        self._decode_jpeg = _torchvision_decoder()
        self._network = resnet50().eval().to(device, self._dtype, memory_format=torch.channels_last)
        # cuDNN plans each new batch size, which must not fall in a timed run.
        blank = torch.zeros(batch, 3, _SIDE_PIXELS, _SIDE_PIXELS, dtype=torch.uint8, device=device)
        for size in range(1, batch + 1):
            self._embed(blank[:size])
        Image.new("RGB", (640, 480)).save(jpeg := io.BytesIO(), "JPEG")
        self([jpeg.getvalue()] * batch)  # Nor must the decoder's start, or a run is sized by it.

    def __call__(self, items: Sequence[Item]) -> list[Answer]:
        jpegs = [content(item) for item in items if not isinstance(item, int)]
        return [row.tobytes() for row in self._embed(self._decode(jpegs)).numpy()]

    def _decode(self, jpegs: Sequence[bytes]) -> torch.Tensor:
        if self._decode_jpeg is None:
            pixels = np.stack([np.asarray(Image.open(io.BytesIO(jpeg))) for jpeg in jpegs])
            return torch.from_numpy(pixels).to(self._device).permute(0, 3, 1, 2)
        encoded = [torch.frombuffer(bytearray(jpeg), dtype=torch.uint8) for jpeg in jpegs]
        return torch.stack(self._decode_jpeg(encoded, device=self._device))

    def _embed(self, images: torch.Tensor) -> torch.Tensor:
        with torch.inference_mode():
            small = torch.nn.functional.interpolate(images.to(self._dtype), _SIDE_PIXELS, mode="bilinear")
            scaled = (small / 127.5 - 1).contiguous(memory_format=torch.channels_last)
            return self._network(scaled).half().cpu()


def _torchvision_decoder() -> Callable[..., Any] | None:
    try:
        from torchvision.io import decode_jpeg
    except (ImportError, RuntimeError):  # The second is from a build that does not match PyTorch's.
        return None
    decoder: Callable[..., Any] = decode_jpeg
    return decoder


def decoder_name() -> str:
    return "Pillow, on the CPU" if _torchvision_decoder() is None else "torchvision, on the model's device"
