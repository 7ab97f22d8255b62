"""The wheel, installed with no extras into an environment of its own."""

import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

from tests.support.site import BIN

ROOT = Path(__file__).parents[2]


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    folder = tmp_path_factory.mktemp("build")
    for name in ("gpuworkers", "tasks", "config", "benchmarks"):
        shutil.copytree(ROOT / name, folder / name, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md"):
        shutil.copy(ROOT / name, folder)
    subprocess.run(
        [BIN / "uv", "build", "--wheel", "--quiet", "--python", sys.executable], cwd=folder, check=True
    )
    return next((folder / "dist").glob("*.whl"))


def test_the_wheel_adds_one_top_level_package_and_has_every_file(wheel):
    names = set(zipfile.ZipFile(wheel).namelist())
    assert {name.split("/")[0] for name in names if ".dist-info" not in name} == {"gpuworkers"}
    for folder, prefix in (("gpuworkers", ""), ("tasks", "gpuworkers/")):
        files = [path for path in (ROOT / folder).rglob("*") if path.is_file() and path.suffix != ".pyc"]
        assert {prefix + str(path.relative_to(ROOT)) for path in files} <= names


@pytest.mark.slow
def test_the_base_install_enqueues_and_reads_results_with_no_ml_package(site, wheel):
    python = site.folder / "web" / "bin" / "python"
    subprocess.run(
        [BIN / "uv", "venv", "--quiet", "--python", sys.executable, site.folder / "web"], check=True
    )
    subprocess.run([BIN / "uv", "pip", "install", "--quiet", "--python", python, wheel], check=True)
    site.redis()
    site.app("""
        @gpu.model(memory="1GiB", framework="other")
        def net(slot):
            import numpy
            return numpy

        @gpu.task(model=net, batch=4)
        def mean(numpy, images):
            return [float(numpy.frombuffer(image, "uint8").mean()) for image in images]
    """)
    site.worker("net")
    script = f"""
import importlib.util, gpuworkers.tasks, {site.name} as shop
assert not any(map(importlib.util.find_spec, ["numpy", "PIL", "keras", "torch", "tensorflow"]))
print(shop.mean.delay(bytes([2, 4]) * 50_000).get(30))
"""
    done = site.run(python, "-c", script)
    assert done.stdout.strip() == "3.0", done.stderr
    assert site.run(python.with_name("gpuworkers"), "--help").returncode == 0


@pytest.mark.slow
def test_it_installs_from_a_git_url_beside_celery_5_6_and_runs_a_group(site):
    """What is installed is the last commit, and not the working tree."""
    python = site.folder / "old" / "bin" / "python"
    subprocess.run([BIN / "uv", "venv", "--quiet", "--python", sys.executable, python.parents[1]], check=True)
    commit = subprocess.check_output(["git", "rev-parse", "HEAD"], cwd=ROOT, text=True).strip()
    packages = ["celery[redis]==5.6.3", f"gpuworkers @ git+{ROOT.as_uri()}@{commit}"]
    subprocess.run([BIN / "uv", "pip", "install", "--quiet", "--python", python, *packages], check=True)
    site.redis()
    site.write_app("""
        @gpu.model(memory="1GiB", framework="other")
        def net(slot):
            return 2

        @gpu.task(model=net, batch=4)
        def double(model, numbers):
            return [model * number for number in numbers]
    """)
    site.spawn(python.with_name("celery"), "-A", site.name, "worker", "--model", "net")
    script = f"""
import celery, {site.name} as shop
print(celery.__version__, celery.group(shop.double.s(n) for n in range(4))().get(120))
"""
    done = site.run(python, "-c", script)
    assert done.stdout == "5.6.3 [0, 2, 4, 6]\n", done.stderr
