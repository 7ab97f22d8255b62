import hashlib

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from gpuworkers.tasks.detector import spec as detector
from gpuworkers.tasks.images import MAX_SIDE_PIXELS
from gpuworkers.tasks.indexer import spec as indexer
from gpuworkers.tasks.sources import MediaError
from gpuworkers.tasks.vision.reader import Reader
from tests.models.reference import PATHS, PHOTOS, encoded, photo

geometries = st.sampled_from([detector.GEOMETRY, indexer.GEOMETRY])
sides = st.integers(1, MAX_SIDE_PIXELS)


@pytest.mark.parametrize("name", PHOTOS)
def test_the_samples_are_the_reference_photos_and_are_scaled_as_they_were(name):
    assert hashlib.sha256(PATHS[name].read_bytes()).hexdigest() == PHOTOS[name]["sha256"]
    assert list(Reader(detector.GEOMETRY).read(PATHS[name]).content.shape[:2]) == PHOTOS[name]["input_hw"]


@given(geometries, sides, sides)
def test_an_image_of_any_shape_fits_a_bucket(geometry, width, height):
    framing = geometry.frame(width, height)
    left, top, right, bottom = framing.window
    assert 0 <= left < right <= 1 and 0 <= top < bottom <= 1
    assert min(framing.size) >= 1
    assert geometry.bucket(framing.size) in geometry.buckets


@given(geometries, st.integers(0, 200), st.booleans())
def test_batches_hold_every_item_once_and_are_more_than_half_full(geometry, count, padded):
    batches = list(geometry.batches(range(count), padded=padded))
    assert [item for items, _ in batches for item in items] == list(range(count))
    for items, rows in batches:
        assert rows / 2 < len(items) <= rows <= geometry.batch_sizes[-1]
        assert rows in geometry.batch_sizes if padded else rows == len(items)


@pytest.mark.parametrize("shape", [(1, MAX_SIDE_PIXELS), (MAX_SIDE_PIXELS, 1)])
def test_a_thread_of_an_image_is_cropped_without_first_being_enlarged(shape):
    prepared = Reader(indexer.GEOMETRY, gpu_resize=True).read(np.full(shape, 7, np.uint8))
    assert prepared.content.shape == (224, 224, 3)
    assert (prepared.content == 7).all()


def test_a_cut_off_jpeg_is_not_left_for_the_gpu_to_pass_over(caplog):
    reader = Reader(indexer.GEOMETRY, gpu_resize=True, gpu_decodes=lambda size: True)
    jpeg = encoded(photo("coffee.png"))
    assert reader.read(jpeg).content == jpeg
    assert isinstance(reader.read(jpeg[:-2000]).content, np.ndarray)
    assert "% of the picture is missing" in caplog.text
    with pytest.raises(MediaError, match="cut off"):
        reader.read(jpeg[: len(jpeg) // 2])
