import os
import signal
from pathlib import Path

import pytest
from celery import Celery
from hypothesis import settings

from gpuworkers.bridge.connection import open_broker
from tests.support.redis_server import RedisServer
from tests.support.site import Site

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")
# A thread that spins takes its core from another test.
os.environ.update(OMP_WAIT_POLICY="passive", OPENBLAS_NUM_THREADS="1")
# Huge pages spare the networks a page fault for every 4 KiB of every large tensor.
os.environ.setdefault("GLIBC_TUNABLES", "glibc.malloc.hugetlb=1")
# A shell starts a background job with Ctrl-C ignored, and the processes under test would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)

SAMPLES = Path(__file__).parents[1] / "tasks" / "samples"
_LONG_FILES = ("test_real_models", "test_benchmarks", "test_card_check")
NETWORK_TIMEOUT_SECONDS = 900
"""The first test of a group downloads and compiles its networks, on cores that it shares."""


def _network_group(item):
    """Tests that use the same loaded networks must share a process, or each process would load them."""
    if "ready_made" in item.fixturenames:
        return "pool"
    if "hosts" not in item.fixturenames:
        return None
    on_tensorflow = "on_tensorflow" in item.fixturenames or "[tensorflow" in item.name
    return "tensorflow" if on_tensorflow else "jax and torch"


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """The groups that take longest start first. Of the other tests, a file's share a process."""
    items.sort(key=lambda item: item.path.stem not in _LONG_FILES)
    items.sort(key=lambda item: _network_group(item) or "", reverse=True)
    for item in items:
        if group := _network_group(item):
            item.add_marker(pytest.mark.timeout(NETWORK_TIMEOUT_SECONDS))
            item.add_marker(pytest.mark.slow)  # All of them, or CI would load each network twice.
        item.add_marker(pytest.mark.xdist_group(group or item.path.stem))


def pytest_runtest_teardown(item, nextitem):
    """Stop the shared pool after its last test. Idling to the end of the run, it would slow the rest."""
    if "ready_made" in item.funcargs and nextitem and "ready_made" not in nextitem.fixturenames:
        item.funcargs["ready_made"].close()


@pytest.fixture
def site(tmp_path):
    made = Site(tmp_path)
    yield made
    made.close()


@pytest.fixture(scope="module")
def shared_site(tmp_path_factory):
    """For a module whose tests share their workers."""
    made = Site(tmp_path_factory.mktemp("site"))
    yield made
    made.close()


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    """A real Redis for one module."""
    made = RedisServer(tmp_path_factory.mktemp("redis"))
    yield made
    made.kill()


@pytest.fixture(scope="module")
def shared_broker(tmp_path_factory):
    server = RedisServer(tmp_path_factory.mktemp("redis"))
    yield open_broker(Celery(broker=server.url, set_as_current=False))
    server.kill()


@pytest.fixture
def broker(shared_broker):
    """A real Redis with nothing in it, for tests that play senders and workers themselves."""
    shared_broker.redis.flushall()
    return shared_broker


@pytest.fixture(scope="session")
def ready_made(tmp_path_factory):
    """A running pool of the real models: the detector as it comes, and the indexer on JAX and confined."""
    made = Site(tmp_path_factory.mktemp("ready-made"))
    made.configure(f"""
        [models.indexer]
        framework = "jax"
        options = {{media_roots = ["{SAMPLES}", "{tmp_path_factory.getbasetemp()}"]}}
    """)
    made.env |= dict.fromkeys(["CELERY_BROKER_URL", "CELERY_RESULT_BACKEND"], made.redis().url)
    try:
        made.up(timeout=NETWORK_TIMEOUT_SECONDS)
        yield made
    finally:
        made.close()
