import json
import subprocess
import sys
from collections import Counter
from pathlib import Path

from benchmarks.chaos.schedule import FaultKind, draw_schedule
from benchmarks.chaos.tally import take_tally
from benchmarks.chaos.workflows import Workflow

REPOSITORY = Path(__file__).parents[2]
WORKFLOWS = [
    Workflow("single", ("s",)),
    Workflow("chain", ("a", "b", "c")),
    Workflow("chord", ("h1", "h2", "body")),
]


def all_stored():
    return {
        key: {"status": "SUCCESS", "result": answer}
        for workflow in WORKFLOWS
        for key, answer in workflow.answers().items()
    }


def test_gpuworkers_loses_nothing_to_one_fault_of_each_kind(tmp_path):
    counts = tmp_path / "chaos.json"
    sizes = ["--tasks", "900", "--faults", str(len(FaultKind))]
    command = [sys.executable, "-m", "benchmarks.chaos", "--system", "gpuworkers", *sizes, "--json", counts]
    done = subprocess.run(command, cwd=REPOSITORY, capture_output=True, text=True)

    assert done.returncode == 0, done.stdout + done.stderr
    outcome = json.loads(counts.read_text())["systems"]["gpuworkers"]
    assert outcome["faults_struck"] == len(FaultKind)
    assert {name: keys for name, keys in outcome["tally"].items() if keys and name != "repeats"} == {}


def test_a_seed_decides_the_workflows_and_the_faults():
    assert draw_schedule(7, 500, 10) == draw_schedule(7, 500, 10)
    assert draw_schedule(7, 500, 10) != draw_schedule(8, 500, 10)


def test_a_schedule_has_every_shape_and_every_fault_in_the_numbers_asked_for():
    schedule = draw_schedule(1, 20_000, 100)

    assert (
        len({answer for workflow in schedule.workflows for answer in workflow.answers().values()}) == 20_000
    )
    assert {workflow.shape for workflow in schedule.workflows} == {"single", "chain", "chord"}
    assert Counter(fault.kind for fault in schedule.faults) == dict.fromkeys(FaultKind, 20)


def test_repeats_are_counted_but_are_no_damage():
    tally = take_tally(WORKFLOWS, all_stored(), Counter(s=3, a=1))

    assert tally.intact
    assert tally.repeats == 2


def test_the_tally_finds_a_broken_chain_and_a_chord_with_no_body():
    stored = {key: record for key, record in all_stored().items() if key not in ("b", "c", "body")}
    tally = take_tally(WORKFLOWS, stored, Counter())

    assert not tally.intact
    assert (tally.lost, tally.unfinished_chains, tally.unfinished_chords) == (
        ["b", "c", "body"],
        ["c"],
        ["body"],
    )


def test_the_tally_finds_a_task_with_the_result_of_another():
    tally = take_tally(WORKFLOWS, all_stored() | {"s": all_stored()["a"]}, Counter())

    assert not tally.intact
    assert tally.wrong_results == ["s"]


def test_the_tally_finds_a_failed_task():
    tally = take_tally(WORKFLOWS, all_stored() | {"s": {"status": "FAILURE", "result": {}}}, Counter())

    assert not tally.intact
    assert tally.failed == ["s"]
