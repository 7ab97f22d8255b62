"""The release is installed apart from this checkout, and its own tests pass against this checkout."""

import shutil
import subprocess
import sys
from xml.etree import ElementTree

import pytest

from benchmarks.harness.versions import RELEASE_COMMIT, REPOSITORY, export_release
from benchmarks.harness.waiting import BenchmarkError


def test_the_releases_interpreter_sees_the_releases_code_and_none_of_this_checkouts(versions, tmp_path):
    release = versions["release"]
    script = """if True:
        import importlib.util, gpuworkers.tasks, gpuworkers.worker.engine as engine
        newer = importlib.util.find_spec("gpuworkers.model")
        print(engine.__file__, gpuworkers.tasks.__file__, newer, sep="\\n")
    """
    found = subprocess.check_output([release.python, "-c", script], cwd=tmp_path, text=True).splitlines()
    engine = release.package / "worker" / "engine.py"

    assert found == [str(engine), str(release.package / "tasks" / "__init__.py"), "None"]
    assert engine.read_bytes() == subprocess.check_output(
        ["git", "show", f"{RELEASE_COMMIT}:gpuworkers/worker/engine.py"], cwd=REPOSITORY
    )


def test_a_clone_without_the_release_is_told_how_to_get_it(tmp_path):
    subprocess.run(["git", "init", "--quiet", tmp_path], check=True)

    with pytest.raises(BenchmarkError, match="git fetch --unshallow"):
        export_release(tmp_path / "release", repository=tmp_path)


@pytest.mark.slow
@pytest.mark.timeout(900)
@pytest.mark.parametrize("subject", ["calls", "imap", "commands", "stored_formats"])
def test_the_releases_own_acceptance_tests_pass_against_this_checkout(subject, tmp_path):
    tree, report = tmp_path / "release", tmp_path / "report.xml"
    export_release(tree)
    for name in ("gpuworkers", "tasks", "tests/support"):
        shutil.rmtree(tree / name)
    # The helpers that start processes use private modules, which a later version is free to move.
    (tree / "tests" / "support").symlink_to(REPOSITORY / "tests" / "support")
    flags = ["-q", f"--junitxml={report}", f"--basetemp={tmp_path / 't'}"]

    done = subprocess.run(
        [sys.executable, "-m", "pytest", *flags, f"tests/acceptance/test_{subject}.py"],
        cwd=tree,
        capture_output=True,
        text=True,
    )

    assert done.returncode == 0, done.stdout + done.stderr
    counts = ElementTree.parse(report).find("testsuite").attrib
    assert int(counts["tests"]) > 0
    assert counts["skipped"] == "0"
