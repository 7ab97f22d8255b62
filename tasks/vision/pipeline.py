"""Takes images of mixed sizes through a network in batches."""

from __future__ import annotations

import itertools
from collections import defaultdict, deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
from keras import ops
from numpy.typing import NDArray

from ..images import Size, Source
from .backends import Tensor
from .geometry import Framing, Geometry
from .gpu_jpeg import GpuJpegDecoder
from .layers import Block
from .reader import Prepared, Reader
from .resize import Resize, placement
from .runtime import Runtime


class _Shared(Prepared):
    """Nothing changes it, so it is its own copy. That is how the padding of a task's batch is recognised."""

    def __deepcopy__(self, memo: object) -> _Shared:
        return self


@dataclass(frozen=True)
class _Running:
    output: Tensor
    inputs: Sequence[Tensor]
    """Held so that borrowed memory outlives the work that reads it."""

    def wait(self) -> NDArray[np.float32]:
        return np.asarray(ops.convert_to_numpy(self.output))[: len(self.inputs)]


class Pipeline:
    """`network` takes padded uint8 images and each one's width and height, and returns one float32 tensor."""

    def __init__(self, network: Block, geometry: Geometry, runtime: Runtime) -> None:
        self._geometry = geometry
        self._backend = runtime.backend
        self._network = self._backend.compile(network)
        self._jpeg = None
        if runtime.gpu_shortcuts and runtime.options.gpu_jpeg:
            self._jpeg = GpuJpegDecoder(self._backend, threads=runtime.threads)
        self._reader = Reader(
            geometry,
            runtime.options.media_roots,
            reduced_decode=not runtime.options.exact,
            gpu_resize=runtime.gpu_shortcuts,
            gpu_decodes=self._jpeg.accepts if self._jpeg else None,
        )
        self._resizers = {
            bucket: self._backend.compile(Resize(bucket, geometry.resample))
            for bucket in geometry.buckets
            if runtime.gpu_shortcuts
        }

    def prepare(self, source: Source) -> Prepared:
        return _Shared(**vars(self._reader.read(source)))

    def run(self, items: Sequence[Prepared]) -> list[NDArray[np.float32]]:
        """The network's output for each item, in order.

        An item that is repeated as padding runs once. Images of several shapes make several batches, so
        each of those is padded here, and only where a new length would cost a compilation.
        """
        distinct = {id(item): item for item in items}
        outputs = dict(zip(distinct, self._run_each(list(distinct.values())), strict=True))
        return [outputs[id(item)] for item in items]

    def _run_each(self, items: Sequence[Prepared]) -> list[NDArray[np.float32]]:
        outputs: dict[int, NDArray[np.float32]] = {}
        running: deque[tuple[Sequence[int], _Running]] = deque()

        def collect(leave: int) -> None:
            while len(running) > leave:
                indices, batch = running.popleft()
                outputs.update(zip(indices, batch.wait(), strict=True))

        for bucket, indices, rows in self._batches(items):
            running.append((indices, self._start([items[index] for index in indices], bucket, rows)))
            collect(leave=1)  # The GPU works on one batch while the next is put together.
        collect(leave=0)
        return [outputs[index] for index in range(len(items))]

    def warm_up(self) -> None:
        """Compile every shape now, so that no task waits for a compiler."""
        for bucket, rows in itertools.product(self._geometry.buckets, self._geometry.batch_sizes):
            sizes = [(side, side) for side in self._geometry.canvases] if self._resizers else [bucket]
            for width, height in sizes:
                blank = Prepared((width, height), np.zeros((height, width, 3), np.uint8), Framing(bucket))
                self._start([blank], bucket, rows).wait()

    def _batches(self, items: Sequence[Prepared]) -> Iterator[tuple[Size, Sequence[int], int]]:
        by_bucket = defaultdict(list)
        # Sorted, so that like sizes share a batch and little of it is padding.
        for index in sorted(range(len(items)), key=lambda index: items[index].content_size):
            by_bucket[self._geometry.bucket(items[index].framing.size)].append(index)
        for bucket, group in by_bucket.items():
            for indices, rows in self._geometry.batches(group, padded=self._backend.fixed_shapes):
                yield bucket, indices, rows

    def _start(self, items: Sequence[Prepared], bucket: Size, rows: int) -> _Running:
        images = self._decoded(items)
        filled = [*items, *[items[-1]] * (rows - len(items))]
        sizes = np.array([item.framing.size for item in filled], np.int32)
        if self._resizers:
            side = self._geometry.canvas(max(max(item.content_size) for item in items))
            placements = np.array(
                [placement(item.framing, *item.content_size) for item in filled], np.float32
            )
            pixels = self._resizers[bucket](_stack(images, rows, (side, side)), placements)
        else:
            pixels = _stack(
                images, rows, bucket if self._backend.fixed_shapes else sizes.max(axis=0).tolist()
            )
        return _Running(self._network(pixels, sizes), images)

    def _decoded(self, items: Sequence[Prepared]) -> list[Tensor]:
        images: list[Tensor] = [item.content for item in items]
        jpegs = {index: image for index, image in enumerate(images) if isinstance(image, bytes)}
        if self._jpeg is not None:
            for index, tensor in zip(jpegs, self._jpeg.decode(list(jpegs.values())), strict=True):
                images[index] = items[index].decode_on_cpu() if tensor is None else tensor
        return images


def _stack(images: Sequence[Tensor], rows: int, size: Size) -> Tensor:
    """One batch, with each image in the top left corner of its row."""
    width, height = size
    if all(isinstance(image, np.ndarray) for image in images):
        batch = np.zeros((rows, height, width, 3), np.uint8)
        for row, image in zip(batch, images, strict=False):
            row[: image.shape[0], : image.shape[1]] = image
        return batch

    def padded(pixels: Tensor) -> Tensor:
        *batch_axis, old_height, old_width, _ = pixels.shape
        margins = [(0, 0)] * len(batch_axis) + [(0, height - old_height), (0, width - old_width), (0, 0)]
        return (np.pad if isinstance(pixels, np.ndarray) else ops.pad)(pixels, margins)

    def stacked(each: Sequence[Tensor]) -> Tensor:
        tensors = [ops.convert_to_tensor(image) for image in each]
        return ops.stack(tensors + tensors[-1:] * (rows - len(tensors)))

    if len({tuple(image.shape) for image in images}) == 1:  # Padding costs by the call, not by the pixel.
        return padded(stacked(images))
    return stacked([padded(image) for image in images])
