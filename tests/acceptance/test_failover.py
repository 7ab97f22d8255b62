"""Redis behind real Sentinels fails over, and no accepted task is lost."""

import itertools
import json
import signal
import threading
import uuid
from multiprocessing.pool import ThreadPool

import pytest
import redis

from benchmarks.harness.process import Process
from benchmarks.harness.redis_server import connect
from benchmarks.harness.sentinel import SentinelGroup
from gpuworkers import BrokerError
from gpuworkers.bridge.results.writer import chord_state
from gpuworkers.broker.failover import is_not_the_master
from gpuworkers.monitor.broker_checks import check_broker
from gpuworkers.scheduling.blame import ChordState
from tests.support.waiting import until

pytestmark = pytest.mark.slow

APP = """
options = json.loads(os.environ["SHOP_OPTIONS"])
app.conf.update(broker_transport_options=options, result_backend_transport_options=options)

@gpu.model(memory="1GiB", framework="other")
def net(slot):
    note("load")

@gpu.task(model=net, batch=4)
def size(model, values):
    return [len(value) for value in values]

@gpu.task(model=net)
def hold(model):
    note("holding")
    wait_for("go")
    return "stored"
"""


@pytest.fixture
def start(site):
    """Starts a group of the test's own, since one takes 20 s to settle after a failover."""
    processes = []

    def spawn(name, command):
        processes.append(Process(command, site.env, site.folder / f"{name}.log"))
        return processes[-1]

    def start(**shape):
        group = SentinelGroup(spawn, site.folder, **shape)
        group.master.set("gpuworkers:1:pulse", 0)
        site.env |= dict.fromkeys(("SHOP_BROKER", "SHOP_BACKEND"), group.url)
        site.env["SHOP_OPTIONS"] = json.dumps(group.transport_options)
        return group, site.app(APP)

    yield start
    site.close()
    for process in processes:
        process.end()


def stored(group, result):
    text = group.master.get(f"celery-task-meta-{result.id}")
    return text and json.loads(text)["result"]


def test_a_result_that_is_being_written_follows_a_master_that_hangs_and_dies(site, start):
    group, shop = start()
    worker = site.worker("net")
    shop.size.delay("so that the model process has a connection to the first master").get(60)
    held = shop.hold.delay()
    until(lambda: site.notes("holding"))
    threading.Timer(0.3, site.release, ["go"]).start()
    group.kill_master(hang_seconds=1.5)
    assert until(lambda: stored(group, held)) == "stored"
    assert shop.size.delay("abc").get(60) == 3
    assert len(site.notes("load")) == 1
    worker.signal(signal.SIGTERM)
    assert worker.wait() == 0


def test_no_accepted_task_is_lost_when_an_operator_fails_over_under_load(site, start):
    group, shop = start()
    site.worker("net")
    accepted, stop = [], threading.Event()

    def send():
        for length in itertools.cycle([1, 20_000, 2, 3]):
            if stop.wait(0.005):
                return
            try:
                accepted.append((shop.size.delay(bytes(length)), length))
            except BrokerError:
                continue

    def bulk():
        lengths = itertools.takewhile(lambda _: not stop.wait(0.005), itertools.count())
        return list(shop.size.imap("x" * length for length in lengths))

    with ThreadPool(2) as threads:  # Daemons, so that an imap which never ends cannot hold up the run.
        sending, mapping = threads.apply_async(send), threads.apply_async(bulk)
        try:
            until(lambda: len(accepted) > 50)
            group.fail_over()
            enough = len(accepted) + 50
            until(lambda: len(accepted) > enough)
        finally:
            stop.set()
        sending.get(60)
        assert mapping.get(60) == list(range(len(mapping.get())))

    def missing():
        return [result.id for result, length in accepted if stored(group, result) != length]

    until(lambda: not missing(), every=0.5)


def test_a_claim_on_a_chord_is_seen_by_a_worker_that_last_asked_the_former_master(start):
    """That one answers reads for ten more seconds. Going by it, the chord's last part would be let go."""
    group, shop = start()
    backend = shop.app.backend
    assert chord_state(backend, "g") is ChordState.SETTLED
    group.fail_over()
    group.master.mset({backend.get_key_for_group("g", end): 1 for end in (".s", ".c")})
    assert chord_state(backend, "g") is ChordState.CLAIMED


def test_every_client_waits_for_the_replicas_after_each_write(site, start):
    """A failover alone may miss a client that does not wait, since the window lasts one second."""
    group, shop = start(sentinels=1)
    replica = group.master.info("replication")["slave0"]
    with pytest.raises(redis.ResponseError, check=is_not_the_master):  # As after a script that only reads.
        connect(f"redis://127.0.0.1:{replica['port']}").wait(1, 1)
    writes = {
        "sender": lambda: shop.size.delay("abc"),
        "broker": lambda: site.runtime.connect().redis.pipeline().set("key", 1).get("key").execute(),
        "backend": lambda: shop.app.backend.mark_as_done(uuid.uuid4().hex, 1),
    }
    for name, write in writes.items():
        group.master.config_resetstat()
        for _ in range(50):
            write()
        assert group.master.info("commandstats")["cmdstat_wait"]["calls"] >= 50, name


def test_doctor_asks_for_the_settings_that_make_a_failover_safe(site, start):
    group, _ = start(sentinels=1, settings={})

    def finding():
        return next(each for each in check_broker(site.runtime) if each.check == "failover")

    assert (finding().result, "min-replicas-to-write 1" in finding().message) == ("warning", True)
    group.master.config_set("min-replicas-to-write", 1)
    assert finding().result == "ok"
    replica = group.master.info("replication")["slave0"]
    connect(f"redis://127.0.0.1:{replica['port']}").replicaof("no", "one")
    until(lambda: "two replicas" in finding().message)
