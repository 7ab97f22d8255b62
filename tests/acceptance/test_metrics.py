"""`gpuworkers status --metrics`, and the alert rules and the manual that name its metrics."""

import os
import re
import shutil
import signal
import subprocess
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest

from tests.support.cards import GiB, MiB, overgrown_job
from tests.support.waiting import PATIENCE_SECONDS, until
from tests.support.web import Scrape, client

ROOT = Path(__file__).parents[2]
ODD_MODEL = 'say "hi" \\ é'

APP = f"""
@gpu.model(memory="2GiB", overhead="1GiB", framework="torch")
def ranker(slot):
    import torch
    return torch.empty(2**30)

@gpu.model(memory="1GiB", framework="other", name={ODD_MODEL!r})
def unserved(slot): ...

@gpu.task(model=ranker, batch=8)
def invert(model, numbers):
    return [1 / number if number else ValueError("zero") for number in numbers]

@gpu.task(model=unserved)
def stray(model): ...
"""


def start_exporter(site):
    exporter = site.start("status", "--metrics", "0")
    port = until(lambda: re.search(r"http://127\.0\.0\.1:(\d+)/metrics", exporter.output))[1]
    return exporter, int(port)


@pytest.fixture(scope="module")
def pool(shared_site):
    site = shared_site
    site.redis()
    site.cards({"gib": 8, "foreign": GiB, "utilisation": 40}, torch=True)
    shop = site.app(APP)
    results = [shop.invert.delay(number) for number in range(8)]
    shop.stray.delay()
    exporter, port = start_exporter(site)
    worker = site.worker("ranker")
    for result in results:
        result.get(PATIENCE_SECONDS, propagate=False)
    with client(port) as http:
        until(lambda: Scrape(http).value("gpuworkers_worker_failures_total") == 1)
        yield SimpleNamespace(site=site, http=http, port=port, exporter=exporter, worker=worker)


def test_cards_and_slots_are_measured(pool):
    held = until(lambda: Scrape(pool.http).value("gpuworkers_slot_held_bytes", slot="ranker"))
    assert held == pytest.approx(GiB + 300 * MiB)  # The tensor, and the stand-in's CUDA context.
    value = Scrape(pool.http).value
    assert value("gpuworkers_gpu_total_bytes", gpu="0") == 8 * GiB
    assert value("gpuworkers_gpu_reserved_bytes") == value("gpuworkers_slot_reserved_bytes") == 3 * GiB
    assert value("gpuworkers_gpu_other_bytes") == GiB
    assert value("gpuworkers_gpu_free_bytes") == 4 * GiB - 256 * MiB
    assert value("gpuworkers_gpu_utilisation_ratio") == 0.4


def test_batches_waits_and_latency_are_measured(pool):
    value = Scrape(pool.http).value
    assert value("gpuworkers_worker_batch_size_sum") == value("gpuworkers_worker_wait_seconds_count") == 8
    assert value("gpuworkers_worker_batch_size_count") == value("gpuworkers_worker_batch_seconds_count") == 1
    assert value("gpuworkers_worker_wait_seconds_sum") > value("gpuworkers_worker_batch_seconds_sum") > 0
    assert value("gpuworkers_dead_letters") == 0


def test_a_model_with_no_worker_shows_its_backlog_under_its_exact_name(pool):
    value = Scrape(pool.http).value
    assert value("gpuworkers_model_waiting", model=ODD_MODEL) == 1
    assert value("gpuworkers_model_workers", model=ODD_MODEL, state="ready") == 0
    assert value("gpuworkers_queue_waiting", model=ODD_MODEL) == 1


def test_what_a_job_holds_beyond_its_booking_is_measured(pool):
    with overgrown_job(pool.site) as name:
        assert until(lambda: Scrape(pool.http).value("gpuworkers_slot_excess_bytes", slot=name)) == 512 * MiB
        assert Scrape(pool.http).value("gpuworkers_slot_excess_bytes", slot="ranker") == 0


def test_a_killed_model_process_counts_as_a_restart(pool):
    os.kill(pool.site.record(pool.worker)["model_pid"], signal.SIGKILL)
    until(lambda: Scrape(pool.http).value("gpuworkers_worker_loads_total") == 2)
    assert Scrape(pool.http).value("gpuworkers_worker_restarts_total") == 1


def test_the_manual_lists_every_metric_and_the_alerts_use_no_other(pool):
    scrape = Scrape(pool.http)
    families = {each.name + "_total" * (each.type == "counter") for each in scrape.families}
    listed = re.findall(r"^\| `(gpuworkers_\w+)`", (ROOT / "docs/monitoring.md").read_text(), re.MULTILINE)
    assert set(listed) == families
    used = set(re.findall(r"gpuworkers_\w+", (ROOT / "config/prometheus/alerts.yml").read_text()))
    assert used and used <= {sample.name for sample in scrape.samples}


@pytest.mark.skipif(not shutil.which("promtool"), reason="promtool is not on PATH")
def test_promtool_finds_no_fault_with_the_metrics(pool):
    subprocess.run(["promtool", "check", "metrics"], input=pool.http.get("/metrics").content, check=True)


def test_it_listens_on_loopback_only_and_a_taken_port_is_explained(pool):
    connections = psutil.Process(pool.exporter.pid).net_connections()
    assert [each.laddr.ip for each in connections if each.status == psutil.CONN_LISTEN] == ["127.0.0.1"]
    done = pool.site.cli("status", "--metrics", pool.port)
    assert done.returncode == 1
    assert "Give --metrics another address" in done.stderr


@pytest.mark.parametrize("flags", [["localhost"], ["70000"], ["0", "--json"]])
def test_wrong_usage_is_refused(pool, flags):
    done = pool.site.cli("status", "--metrics", *flags)
    assert done.returncode == 2
    assert "--metrics" in done.stderr


def test_without_redis_it_starts_reports_only_that_and_recovers(site):
    site.redis().kill()
    site.write_app(APP)
    exporter, port = start_exporter(site)
    with client(port) as http:
        assert [(each.name, each.value) for each in Scrape(http).samples] == [("gpuworkers_broker_up", 0)]
        site.server.start()
        assert Scrape(http).value("gpuworkers_broker_up") == 1
    assert exporter.stop() == 0
