"""The stand-in indexer's vectors, apart from the module that puts the stand-ins into the app."""

import numpy as np

from gpuworkers.tasks.images import read_image


def thumbnail(source, roots=()):
    return np.asarray(read_image(source, roots=roots).image.resize((16, 8)), np.float32) + 1


def unit_vector(pixels):
    return pixels.ravel() / np.linalg.norm(pixels)
