"""Builds the stand-in CUDA driver, on which the real TensorFlow wheel finds the stand-in cards.

Its device set-up, memory limit, allocator and errors are then real. Kernels do nothing, so no computed value
and no time means anything.
"""

import fcntl
import hashlib
import importlib.metadata
import importlib.util
import subprocess
import tempfile
from functools import cache
from pathlib import Path

from .cards import STANDINS

SOURCES = STANDINS / "cuda_driver"
BUILDS = Path(__file__).parents[2] / "build" / "cuda-driver"


@cache
def driver_folder():
    """The libraries, built once for each state of the sources and each release of TensorFlow."""
    digest = hashlib.sha256(b"".join(path.read_bytes() for path in sorted(SOURCES.iterdir())))
    folder = BUILDS / f"{importlib.metadata.version('tensorflow')}-{digest.hexdigest()[:12]}"
    BUILDS.mkdir(parents=True, exist_ok=True)
    with (BUILDS / "lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not folder.exists():
            draft = tempfile.mkdtemp(dir=BUILDS)
            tensorflow = Path(importlib.util.find_spec("tensorflow").origin).parent
            subprocess.run([SOURCES / "build", tensorflow, draft], check=True)
            Path(draft).rename(folder)
    return folder


def cuda_cards(site, *cards, **driver):
    """As `site.cards`, and CUDA finds them too."""
    site.env["LD_LIBRARY_PATH"] = str(driver_folder())
    return site.cards(*cards, **driver)
