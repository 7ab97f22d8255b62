"""`gpuworkers doctor`, with a real Redis and a stand-in for the card."""

import json
import time

import pytest

from gpuworkers.monitor.broker_checks import check_broker
from tests.support.waiting import free_port

SAFE_REDIS = ("--appendonly", "yes")


def app(framework="other", memory="1GiB"):
    return f"""
    @gpu.model(memory={memory!r}, framework={framework!r})
    def ranker(slot):
        note("hook")
    """


def examine(site):
    done = site.cli("doctor", "--json")
    report = json.loads(done.stdout)
    assert done.returncode == (0 if report["ok"] else 1)
    assert report["ok"] == all(each["result"] != "failed" for each in report["checks"])
    return {each["check"]: f"{each['result']}: {each['message']}" for each in report["checks"]}


def replace_torch(site, source):
    folder = site.folder / "packages"
    folder.mkdir()
    (folder / "torch.py").write_text(source)
    site.env["PYTHONPATH"] = f"{folder}:{site.env['PYTHONPATH']}"


def test_a_sound_host_passes_every_check_without_running_a_hook(site):
    site.cards(8, {"gib": 24, "name": "Larger"}, torch=True)
    site.write_app(app("torch"))
    found = examine(site)
    assert all(finding.startswith("ok") for finding in found.values()), found
    assert {"driver", "devices", "broker", "persistence", "eviction", "payloads"} <= found.keys()
    assert found["model ranker"] == "ok: torch computes on GPU 0, GPU 1."
    assert not site.notes("hook")


def test_on_the_cpu_the_framework_is_imported_and_the_lack_of_a_card_is_a_warning(site):
    site.redis(*SAFE_REDIS)
    site.write_app(app("onnxruntime"))
    done = site.cli("doctor")
    assert done.returncode == 0
    assert "warning  devices: Models run on the CPU: CUDA_VISIBLE_DEVICES grants no device" in done.stdout
    assert "ok       model ranker: onnxruntime 1." in done.stdout


def test_a_cpu_build_on_a_host_with_a_card_fails_with_what_to_install(site):
    site.redis(*SAFE_REDIS)
    site.cards(8)
    site.write_app(app("onnxruntime"))
    finding = examine(site)["model ranker"]
    assert finding.startswith("failed: On GPU 0: ONNX Runtime cannot use the card")
    assert "onnxruntime-gpu" in finding


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        ("import os; print('bad opcode', flush=True); os.kill(os.getpid(), 9)", ["crashed", "bad opcode"]),
        ("raise ImportError('libcudnn.so.9 is missing')", ["libcudnn.so.9", "Install it"]),
    ],
    ids=["crash", "missing"],
)
def test_a_framework_that_cannot_start_fails_alone(site, source, expected):
    site.redis(*SAFE_REDIS)
    site.cards(8)
    replace_torch(site, source)
    site.write_app(app("torch"))
    found = examine(site)
    assert found["model ranker"].startswith("failed")
    assert all(text in found["model ranker"] for text in expected)
    assert found["broker"].startswith("ok")


def test_every_fault_is_reported_in_one_run_and_the_password_is_not(site):
    site.cards(8, init_error=18)
    site.env["SHOP_BROKER"] = f"redis://:hunter2@127.0.0.1:{free_port()}/0"
    site.configure("[pool]\npayload_dir = 'unmounted'")
    site.write_app(app("torch"))
    found = examine(site)
    assert found["devices"].startswith("failed") and "reboot" in found["devices"]
    assert found["model ranker"].startswith("skipped")
    assert found["broker"].startswith("failed") and "CELERY_BROKER_URL" in found["broker"]
    assert found["payloads"].startswith("failed") and "Mount" in found["payloads"]
    assert "hunter2" not in json.dumps(found)


def test_a_model_too_large_and_a_redis_that_forgets_and_evicts_each_get_a_remedy(site):
    site.redis("--maxmemory", "100mb", "--maxmemory-policy", "allkeys-lru")
    del site.env["SHOP_BACKEND"]
    site.cards(8)
    site.write_app(app(memory="9GiB"))
    found = examine(site)
    assert found["model ranker"].startswith("failed") and "Lower `memory`" in found["model ranker"]
    assert found["persistence"].startswith("warning") and "appendonly yes" in found["persistence"]
    assert found["eviction"].startswith("failed") and "noeviction" in found["eviction"]
    assert found["results"].startswith("warning") and "CELERY_RESULT_BACKEND" in found["results"]


def test_require_gpu_fails_with_no_card_and_a_redis_that_hides_info_is_a_warning(site):
    site.redis("--rename-command", "INFO", "")
    site.configure("[pool]\nrequire_gpu = true")
    site.write_app(app())
    found = examine(site)
    assert found["devices"].startswith("failed") and "require_gpu" in found["devices"]
    assert found["broker"].startswith("warning") and "INFO" in found["broker"]


@pytest.mark.parametrize(("seconds", "words"), [(300, "300 s ahead of"), (-300, "300 s behind")])
def test_a_clock_that_differs_from_that_of_redis_is_a_warning(site, monkeypatch, seconds, words):
    site.redis()
    site.app(app())
    true_time = time.time
    monkeypatch.setattr(time, "time", lambda: true_time() + seconds)
    (finding,) = (each for each in check_broker(site.runtime) if each.check == "clock")
    assert finding.result == "warning"
    assert words in finding.message
