"""The Procfile under honcho, with the real models on the back end that starts soonest."""

import contextlib
import shutil
import signal
from pathlib import Path

import psutil
import pytest

from tests.support.site import BIN, processes_of
from tests.support.waiting import PATIENCE_SECONDS, free_port, is_running, until
from tests.support.web import Scrape, await_server, client

ROOT = Path(__file__).parents[2]


def listening(processes):
    addresses = set()
    for process in processes:
        with contextlib.suppress(psutil.NoSuchProcess):
            addresses |= {
                each.laddr for each in process.net_connections() if each.status == psutil.CONN_LISTEN
            }
    return addresses


@pytest.mark.slow
def test_honcho_starts_both_models_and_flower_on_loopback_and_ctrl_c_leaves_nothing(site):
    shutil.copy(ROOT / "Procfile", site.folder)
    port = free_port()
    honcho = site.spawn(BIN / "honcho", "start", env={"FLOWER_PORT": str(port), "KERAS_BACKEND": "jax"})

    def both_are_ready():
        assert honcho.popen.poll() is None, honcho.output
        value = Scrape(http).value
        return all(value("gpuworkers_model_workers", model=m, state="ready") for m in ("detector", "indexer"))

    try:
        with client(port) as http:
            await_server(honcho, http, "/healthcheck")
            assert http.get("/gpus").status_code == 401
            password = (site.folder / "home/flower/password").read_text().strip()
            assert http.get("/gpus", auth=("admin", password)).is_success
            until(both_are_ready, 4 * PATIENCE_SECONDS, every=0.5)
        started = processes_of(site) + psutil.Process(honcho.pid).children(recursive=True)
        assert any(process.name().endswith("-server") for process in started)
        assert listening(started) == {("127.0.0.1", port)}
    finally:
        honcho.signal(signal.SIGINT)  # Its children have sessions of their own, so only it can end them.
        honcho.wait()
    until(lambda: not processes_of(site) and not any(is_running(process.pid) for process in started))
    assert "Traceback" not in honcho.output
