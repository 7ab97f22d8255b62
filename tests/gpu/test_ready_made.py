"""The ready-made models on a real card, in real workers, within their default slots."""

import importlib.metadata
import json
import os
import shutil

import numpy as np
import pytest
from PIL import Image

from tests.gpu.on_card import require_cuda
from tests.models.reference import PATHS, assert_matches, assert_overlaps, cosine, photo
from tests.models.sender import send
from tests.support.waiting import until

pytestmark = [
    pytest.mark.skipif(not shutil.which("nvidia-smi"), reason="needs an NVIDIA card"),
    pytest.mark.timeout(1800),
]

COMPILE_SECONDS = 900


@pytest.fixture(scope="module", params=["tensorflow", "jax", "torch"])
def framework(request):
    require_cuda(request.param)
    return request.param


def start_both(site, framework, *, exact):
    options = f"options = {{exact = {json.dumps(exact)}}}"
    site.configure(f"[pool]\nrequire_gpu = true\n[models.detector]\n{options}\n[models.indexer]\n{options}\n")
    site.env |= dict.fromkeys(["CELERY_BROKER_URL", "CELERY_RESULT_BACKEND"], site.redis().url)
    site.env |= {
        "KERAS_BACKEND": framework,
        "CUDA_VISIBLE_DEVICES": os.environ.get("CUDA_VISIBLE_DEVICES", "0"),
    }
    workers = [site.start_worker(model) for model in ("detector", "indexer")]

    def ready():
        for worker in workers:
            assert worker.popen.poll() is None, worker.output
        return [each["state"] for each in site.status()["workers"]] == ["ready", "ready"]

    until(ready, COMPILE_SECONDS, every=2)
    return workers


def test_the_exact_option_matches_the_original_models(site, framework):
    start_both(site, framework, exact=True)

    for name, result in zip(PATHS, send(site, "detect", PATHS.values()), strict=True):
        assert_matches(name, result)
    for name, vector in zip(PATHS, send(site, "embed", PATHS.values()), strict=True):
        assert cosine(name, np.array(vector)) >= 0.999


def test_the_fast_paths_stay_close_under_a_load_of_mixed_files(site, framework):
    files = list(PATHS.items())
    coffee = photo("coffee.png")
    for width in (600, 900, 1800, 3600):
        path = site.folder / f"coffee-{width}.jpg"
        coffee.resize((width, width * 2 // 3), Image.Resampling.LANCZOS).save(path, quality=95)
        files.append(("coffee.png", path))
    names, paths = zip(*files * 40, strict=True)
    workers = start_both(site, framework, exact=False)

    for name, result in zip(names, send(site, "detect", paths), strict=True):
        assert_overlaps(name, result)
    for name, vector in zip(names, send(site, "embed", paths), strict=True):
        assert cosine(name, np.array(vector)) >= 0.99

    if any(each.name.startswith("nvidia-nvimgcodec") for each in importlib.metadata.distributions()):
        for worker in workers:
            assert "JPEGs are decoded on the CPU" not in worker.output
    if framework != "torch":
        assert list(site.folder.glob(f"home/**/{'jax' if framework == 'jax' else 'xla-*'}/*")), (
            "nothing was cached"
        )
