import pytest
from starlette.testclient import TestClient

from gpuworkers.http import create_app
from gpuworkers.testing import inline
from tests.http import shop


@pytest.fixture
def serve(monkeypatch):
    """Makes a client of `create_app`, whose tasks run in this process."""
    monkeypatch.delenv("GPUWORKERS_HTTP_TOKEN", raising=False)
    shop.received.clear()
    with inline(shop.gpu):
        yield lambda url="http://127.0.0.1:8000", **options: TestClient(create_app(shop.gpu, **options), url)


@pytest.fixture
def http(serve):
    return serve()
