import tempfile
from pathlib import Path

import pytest

from tests.media.library import Library
from tests.media.pools import StandInPool


@pytest.fixture(scope="module")
def pool(shared_site):
    """Two detectors and an indexer, all stand-ins, confined to the site's `media` folder."""
    return StandInPool(shared_site, ("detector", "detector", "indexer"))


@pytest.fixture
def media(pool):
    """An empty folder that the pool's workers may read."""
    return Path(tempfile.mkdtemp(dir=pool.site.folder / "media"))


@pytest.fixture
def library(tmp_path, monkeypatch):
    return Library(tmp_path, monkeypatch)
