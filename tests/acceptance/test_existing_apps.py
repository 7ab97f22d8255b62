"""What an app did under the prefork pool, it does with a GPU task, and with no ordinary worker."""

import os
import pwd
import signal
import subprocess
import sys

import numpy as np
import psutil
import pytest
from celery import chord, group

from gpuworkers import ConfigError
from gpuworkers.settings.home import state_folder
from tests.support.site import BIN
from tests.support.waiting import until

APP = """
import argparse, socket, sys
from celery import group, signals
from celery.exceptions import Reject
from click import Option
from pydantic import BaseModel

app.user_options["worker"].add(Option(["--region"]))
app.user_options["preload"].add(Option(["--template"]))
app.conf.update(task_create_missing_queues=False, accept_content=["json", "pickle"])
SET_UP = {"argv at import": sys.argv[1:]}

@signals.user_preload_options.connect
def preload(options, **_):
    SET_UP["template"] = options["template"]

@signals.celeryd_init.connect(sender="first@shop")
def configure(conf, options, **_):
    conf.shop_region = options["region"]
    SET_UP["queues"] = options["queues"]

@signals.worker_init.connect
def serve_metrics(sender, model_process=False, **_):
    SET_UP["worker"] = [sender.hostname, sender.app.main, sender.time_limit]
    if sender.hostname == "first@shop":
        if not model_process:
            note("once")
        SET_UP["server"] = socket.create_server(("127.0.0.1", port() if model_process else 0))
        (HERE / "port").write_text(str(SET_UP["server"].getsockname()[1]))

def port():
    return int((HERE / "port").read_text())

@signals.celeryd_after_setup.connect
def after_setup(sender, instance, **_):
    SET_UP["after"] = [sender, instance.hostname]

@signals.worker_process_init.connect
def in_child(**_):
    SET_UP["order"] = list(SET_UP)

@gpu.model(memory="1GiB", framework="other")
def net(slot):
    parser = argparse.ArgumentParser()
    parser.add_argument("--factor", default=3)
    return parser.parse_args().factor

@gpu.task(model=net)
def set_up(model):
    return SET_UP | {
        "factor": model,
        "argv": sys.argv[1:],
        "region": app.conf.shop_region,
        "included": "extra" in sys.modules,
        "overridden": app.conf.worker_timer_precision,
    }

@gpu.task(model=net, batch=4)
def scale(model, values):
    return [ValueError("nothing", 7) if value is None else value * model for value in values]

@gpu.task(model=net)
def add(model, left, right):
    return left + right

@gpu.task(model=net, bind=True)
def fan_out(self, model, values):
    return self.replace(group(scale.s(value) for value in values))

@gpu.task(model=net, bind=True)
def come_again(self, model):
    if not self.request.delivery_info["redelivered"]:
        raise Reject("later", requeue=True)
    return "redelivered"

@gpu.task(model=net)
def on_error(model, request, exc, traceback, label=None):
    facts = [request.task, type(exc).__name__, list(exc.args), label, model]
    note("errback", id=request.id, args=repr(request.args), facts=facts, traceback=traceback)

@gpu.task(model=net, batch=4)
def on_errors(model, requests, errors, tracebacks):
    for request, error in zip(requests, errors):
        note("errback", id=request.id, facts=[type(error).__name__])
    return [None] * len(requests)

@gpu.task(model=net)
def on_error_by_id(model, task_id):
    note("errback", id=task_id)

@app.task(serializer="pickle")
def parse(text):
    return int(text)

class Query(BaseModel):
    size: int

@gpu.task(model=net, batch=4, max_wait=0.2, pydantic=True)
def resize(model, queries: "list[Query]") -> "list[Query]":
    return [Query(size=query.size * model) for query in queries]

@gpu.model(memory="1GiB", framework="other")
def leaky(slot):
    return []

@gpu.task(model=leaky)
def leak(model, mebibytes):
    model.append(b"x" * (mebibytes << 20))
    return os.getpid()
"""


@pytest.fixture(scope="module")
def shop(shared_site):
    shared_site.redis()
    shared_site.env["C_FORCE_ROOT"] = "1"  # Celery accepts pickle as root only with this.
    return shared_site.app(APP)


@pytest.fixture(scope="module")
def worker(shared_site, shop):
    (shared_site.folder / "extra.py").touch()
    flags = ["-n", "first@shop", "--region=eu", "--template=blue", "-Q", "urgent", "-I", "extra"]
    flags += ["--time-limit=600", "--prefetch-multiplier=16", "--max-memory-per-child=1000"]
    return shared_site.worker("net", *flags, "--", "worker.timer_precision=0.5")


def errback_of(site, result):
    (found,) = until(lambda: [each for each in site.notes("errback") if each["id"] == result.id])
    return found


def test_the_model_process_has_what_the_workers_start_set_up(shop, worker):
    seen = shop.set_up.delay().get(60)
    assert seen["order"] == ["argv at import", "template", "queues", "worker", "after"]
    assert (seen["template"], seen["region"], seen["queues"]) == ("blue", "eu", ["urgent"])
    assert seen["worker"] == ["first@shop", "shop", 600]
    assert seen["after"] == ["first@shop", "first@shop"]
    assert seen["included"]
    assert seen["overridden"] == 0.5


def test_a_handler_can_run_a_step_once_and_one_that_meets_its_own_port_is_told_how(shared_site, worker):
    assert [each["pid"] for each in shared_site.notes("once")] == [worker.pid]
    assert "The worker_init handler serve_metrics ran again in the model process" in worker.output
    assert "Address already in use" not in worker.output


def test_the_app_is_imported_with_the_workers_argv_and_the_hook_has_a_clean_one(shop, worker):
    seen = shop.set_up.delay().get(60)
    assert "worker" in seen["argv at import"]
    assert (seen["factor"], seen["argv"]) == (3, [])


def test_a_worker_warns_of_a_flag_that_does_not_apply(worker):
    assert worker.output.count("A GPU worker differs in") == 1
    assert "A GPU worker differs in --prefetch-multiplier." in worker.output


def test_a_rejected_call_comes_back_marked_as_redelivered(shop, worker):
    assert shop.come_again.delay().get(60) == "redelivered"


@pytest.mark.parametrize("options", [{"serializer": "pickle"}, {"compression": "gzip"}, {"queue": "gpu.net"}])
def test_options_that_shape_the_message_work(shop, worker, options):
    assert shop.add.apply_async((1, 2), **options).get(60) == 3


def test_an_errback_gets_the_request_the_exception_and_the_traceback(shared_site, shop, worker):
    failed = shop.add.apply_async((np.arange(2), np.arange(3)), link_error=shop.on_error.s(label="mine"))
    seen = errback_of(shared_site, failed)
    assert [seen["facts"][n] for n in (0, 1, 3, 4)] == [shop.add.name, "ValueError", "mine", 3]
    assert seen["args"] == "[array([0, 1]), array([0, 1, 2])]"
    assert "return left + right" in seen["traceback"]

    failed = shop.scale.apply_async((None,), link_error=shop.on_error.s())
    assert errback_of(shared_site, failed)["facts"][1:3] == ["ValueError", ["nothing", 7]]


def test_an_errback_may_be_a_batch_function(shared_site, shop, worker):
    failed = shop.scale.apply_async((None,), link_error=shop.on_errors.s())
    assert errback_of(shared_site, failed)["facts"] == ["ValueError"]


def test_an_errback_with_one_parameter_gets_the_id(shared_site, shop, worker):
    errback_of(shared_site, shop.scale.apply_async((None,), link_error=shop.on_error_by_id.s()))


def test_an_errback_hears_of_a_failed_chord(shared_site, shop, worker):
    body = shop.add.s([]).on_error(shop.on_error.s())
    failed = chord([shop.scale.s(1), shop.scale.s(None)], body).delay()
    assert errback_of(shared_site, failed)["facts"][1] in ("ChordError", "ValueError")


def test_an_invalid_item_of_a_batch_fails_alone(shop, worker):
    first, wrong, last = (shop.resize.delay(each) for each in ({"size": "1"}, {}, shop.Query(size=2)))
    assert [first.get(60), last.get(60)] == [{"size": 3}, {"size": 6}]
    with pytest.raises(Exception, match=r"(?s)size.*Field required"):
        wrong.get(60)


def test_map_starmap_and_chunks_give_celerys_values(shop, worker):
    pairs = [(n, 10) for n in range(5)]
    assert shop.scale.map(range(3)).delay().get(60) == [0, 3, 6]
    assert shop.scale.map([1]).delay().get(60) == [3]
    assert shop.scale.map([]).delay().get(60) == []
    assert shop.add.starmap(pairs).delay().get(60) == [10, 11, 12, 13, 14]
    assert shop.add.chunks(iter(pairs), 2).delay().get(60) == [[10, 11], [12, 13], [14]]
    assert shop.add.chunks(pairs, 3).group().delay().get(60) == [[10, 11, 12], [13, 14]]
    (array,) = shop.scale.map([np.ones(9000)]).delay().get(60)
    assert array.sum() == 27000
    with pytest.raises(Exception, match="nothing"):
        shop.scale.map([1, None]).delay().get(60)


def test_a_map_is_one_step_of_a_larger_canvas(shop, worker):
    maps = [shop.scale.map([1, 2]), shop.scale.map([3])]
    assert group(each.clone() for each in maps).delay().get(60) == [[3, 6], [9]]
    assert chord(maps, shop.add.s(["end"])).delay().get(60) == [[3, 6], [9], "end"]
    assert (shop.add.s(1, 1) | shop.scale.map([1, 2]) | shop.add.s([7])).delay().get(60) == [3, 6, 7]


def test_a_task_replaces_itself_with_a_group(shop, worker):
    assert shop.fan_out.delay([1, 2]).get(60) == [3, 6]
    assert shop.fan_out.delay([]).get(60) == []
    assert (shop.fan_out.s([1, 2]) | shop.add.s([7])).delay().get(60) == [3, 6, 7]
    parts = [shop.fan_out.s([1, 2]), shop.fan_out.s([3])]
    assert chord(parts, shop.add.s([])).delay().get(60) == [[3, 6], [9]]


def test_a_gpu_errback_hears_of_an_ordinary_tasks_failure(shared_site, shop, worker):
    ordinary = shared_site.start_worker(None, "--pool=solo")
    failed = shop.parse.apply_async((object,), link_error=shop.on_error.s())
    assert errback_of(shared_site, failed)["facts"][:2] == [shop.parse.name, "TypeError"]
    ordinary.stop()


def test_a_memory_limit_that_the_loaded_model_is_already_above_is_passed_over(shop, shared_site, worker):
    assert shop.add.delay(1, 2).get(60) == 3
    assert worker.output.count("That limit is passed over") == 1
    assert shared_site.record(worker)["restarts"] == 0


def test_the_model_process_is_replaced_past_its_memory_or_its_count_of_tasks(shared_site, shop):
    worker = shared_site.worker("leaky", f"--max-memory-per-child={300 * 1024}", "--max-tasks-per-child=3")
    pids = [shop.leak.delay(mebibytes).get(120) for mebibytes in (0, 300)]
    until(lambda: not psutil.pid_exists(pids[0]))
    pids += [shop.leak.delay(0).get(120) for _ in range(4)]
    assert [pids.index(pid) for pid in pids] == [0, 0, 2, 2, 2, 5]
    assert worker.output.count("above the 300 MiB of max-memory-per-child") == 1
    assert worker.stop() == 0


@pytest.mark.parametrize("chosen", [None, "~/state"])
def test_a_user_with_no_home_is_told_what_to_set(monkeypatch, tmp_path, chosen):
    def unknown(uid):
        raise KeyError(uid)

    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(pwd, "getpwuid", unknown)
    for name in ("HOME", "XDG_STATE_HOME", "GPUWORKERS_HOME"):
        monkeypatch.delenv(name, raising=False)
    if chosen:
        monkeypatch.setenv("GPUWORKERS_HOME", chosen)
    with pytest.raises(ConfigError, match=f"User {os.getuid()} has no home folder.*Set GPUWORKERS_HOME"):
        state_folder("heartbeats")
    assert list(tmp_path.iterdir()) == []


def test_up_as_pid_1_leaves_no_zombie_and_stops_on_sigterm(site):
    as_pid_1 = ["unshare", "--map-root-user", "--pid", "--fork", "--mount-proc", "--kill-child"]
    if subprocess.run([*as_pid_1, "true"], capture_output=True).returncode:
        pytest.skip("This host gives its users no PID namespace.")
    site.redis()
    shop = site.app("""
        import subprocess

        @gpu.model(memory="1GiB", framework="other")
        def net(slot):
            return None

        @gpu.task(model=net)
        def leave_an_orphan(model):
            return subprocess.run("(while [ ! -e go ]; do sleep 0.05; done) &", shell=True).returncode
    """)
    container = site.spawn(*as_pid_1, sys.executable, BIN / "gpuworkers", "-A", site.name, "up")
    assert shop.leave_an_orphan.delay().get(120) == 0
    (pid_1,) = psutil.Process(container.pid).children()
    (orphan,) = (each for each in pid_1.children() if each.name() == "sh")
    site.release("go")
    until(lambda: not orphan.is_running())  # A zombie still counts as running.
    pid_1.send_signal(signal.SIGTERM)
    assert container.wait() == 0
    assert "Finishing the running batches" in container.output
