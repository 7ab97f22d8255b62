import pytest

from benchmarks.harness.versions import last_release, this_checkout


@pytest.fixture(scope="session")
def versions():
    return {"release": last_release(), "checkout": this_checkout()}
