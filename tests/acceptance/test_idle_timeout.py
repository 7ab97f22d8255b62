"""A Redis with a `timeout` closes idle connections, which is no outage."""

import re
import socket

import pytest

from gpuworkers.broker.doorbell import Doorbell
from tests.support.site import BIN
from tests.support.waiting import PATIENCE_SECONDS, until

APP = """
@gpu.model(memory="1GiB", framework="other")
def net(slot):
    pass

@gpu.task(model=net)
def hold(model, name):
    note("holding")
    wait_for(name)
    return name
"""


def test_a_doorbell_whose_connection_was_closed_after_a_ring_rings_again(site):
    client = site.redis().client
    site.app(APP)
    doorbell = Doorbell(site.runtime.connect(), "holder")
    client.lpush("list", 1)
    doorbell.wait(["list"], PATIENCE_SECONDS)
    assert doorbell.has_rung
    client.client_kill_filter(_type="normal", skipme=True)
    doorbell.wait(["list"], PATIENCE_SECONDS)
    assert doorbell.has_rung
    doorbell.reset()


@pytest.mark.slow
def test_a_worker_says_nothing_of_it_whether_idle_or_busy(site):
    server, shop = site.redis(), site.app(APP)
    worker = site.spawn(BIN / "celery", "-A", site.name, "worker", "--model", "net", "--task-events")
    site.await_state(worker, "ready")

    def outlast_the_timeout():
        """Until Redis has closed a connection that fell idle after all of the worker's had."""
        with socket.create_connection(("127.0.0.1", server.port), PATIENCE_SECONDS) as unused:
            assert unused.recv(1) == b""

    server.client.config_set("timeout", 3)
    outlast_the_timeout()
    result = shop.hold.delay("go")
    until(lambda: site.notes("holding"))
    outlast_the_timeout()
    site.release("go")

    assert result.get(PATIENCE_SECONDS) == shop.hold.infer("go") == "go"
    assert shop.app.control.ping(timeout=PATIENCE_SECONDS, limit=1)
    assert not re.search("broker lost|is away|ConnectionError", worker.output)
