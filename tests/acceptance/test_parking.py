"""Models give their memory back when idle, and take turns on a card that cannot hold them all."""

import itertools

import pytest

from gpuworkers.broker.ledger import Ledger
from gpuworkers.broker.registry import Registry
from tests.support.cards import GiB
from tests.support.waiting import PATIENCE_SECONDS, is_running, until

APP = """
def declare(name):
    @gpu.model(name=name, memory="3GiB", overhead="1GiB", framework="torch")
    def hook(slot):
        import pynvml, torch
        weights = torch.empty(2 * 2**30)
        note("load", model=name, gpu=slot.gpu, used=pynvml.nvmlDeviceGetMemoryInfo(slot.gpu).used)
        return weights

    @gpu.task(model=hook, name=name)
    def task(model, seconds=0, gate=None):
        note("start", model=name)
        time.sleep(seconds)
        if gate:
            wait_for(gate)
        return os.getpid()

    return task

tasks = {name: declare(name) for name in NAMES}
"""
ON_DEMAND = "replicas = {min = 0, max = 1}\nidle_timeout = '1h'"


def open_shop(site, cards, **models):
    site.redis()
    made = site.cards(*cards, torch=True)
    site.configure("\n".join(f"[models.{name}]\n{table}" for name, table in models.items()))
    return made, site.app(f"NAMES = {list(models)}\n{APP}").tasks


def finish(result):
    return result.get(timeout=2 * PATIENCE_SECONDS)


def loads(site):
    return [note["model"] for note in site.notes("load")]


def holders(site, model=None):
    registry = Registry(site.runtime.connect())
    return registry.workers(model) if model else registry.holders()


def why_waiting(site, name):
    return next(model["why_waiting"] for model in site.status()["models"] if model["name"] == name) or ""


def test_an_idle_model_holds_nothing_and_wakes_on_whichever_card_has_room(site):
    cards, tasks = open_shop(site, [8, 8], a="idle_timeout = 0.5")
    worker = site.start_worker("a")
    first = finish(tasks["a"].delay())

    record = site.await_state(worker, "parked")

    assert (record["model_pid"], record["gpu"]) == (None, None)
    assert not is_running(first)
    assert (cards.slots(site.runtime), cards.held()) == ([(), ()], [0, 0])

    was_on = cards.uuids.index(site.notes("load")[-1]["gpu"])
    cards.change(was_on, foreign=6 * GiB)

    assert finish(tasks["a"].delay()) != first
    assert site.notes("load")[-1]["gpu"] == cards.uuids[1 - was_on]


@pytest.mark.slow
def test_a_countdown_wakes_a_parked_model_when_it_ends(site):
    _, tasks = open_shop(site, [8], a="idle_timeout = 0.2")
    site.await_state(site.start_worker("a"), "parked")

    result = tasks["a"].apply_async(countdown=5)
    until(lambda: len(loads(site)) >= 2)  # Only a loaded worker sets a message aside until its time.

    assert finish(result) == site.notes("load")[-1]["pid"]
    assert len(loads(site)) <= 3


@pytest.mark.slow
def test_the_least_recently_used_model_gives_way_and_no_other(site):
    _, tasks = open_shop(site, [9], a=ON_DEMAND, b=ON_DEMAND, c=ON_DEMAND)
    site.start("up")
    oldest = finish(tasks["a"].delay())
    unused = finish(tasks["b"].delay())

    def both_may_leave():
        records = [each for each in holders(site) if each.accepting]
        return [each.loaded_for > max(1, each.load_seconds) for each in records] == [True, True]

    until(both_may_leave)
    finish(tasks["a"].delay())
    until(lambda: sorted(holders(site, "a") + holders(site, "b"), key=lambda h: h.idle_for)[0].model == "a")

    finish(tasks["c"].delay())

    assert (is_running(oldest), is_running(unused)) == (True, False)
    assert loads(site) == ["a", "b", "c"]


@pytest.mark.slow
def test_models_with_endless_work_take_turns_and_stay_for_a_while(site):
    _, tasks = open_shop(site, [5], a=ON_DEMAND, b=ON_DEMAND)
    for _ in range(600):
        for task in tasks.values():
            task.delay(0.3)
    site.start("up")

    until(lambda: len(loads(site)) >= 3, 3 * PATIENCE_SECONDS)

    turns = site.notes("load")[:3]
    assert turns[0]["model"] == turns[2]["model"] != turns[1]["model"]
    assert all(later["time"] - earlier["time"] >= 3 for earlier, later in itertools.pairwise(turns))
    assert {note["pid"] for note in site.notes("start")} >= {turn["pid"] for turn in turns[:2]}
    assert all(turn["used"] < 3 * GiB for turn in turns), "two models were on the card at once"


def test_a_running_task_finishes_before_its_model_gives_way(site):
    _, tasks = open_shop(site, [5], a=ON_DEMAND, b=ON_DEMAND)
    running = tasks["a"].delay(gate="go")
    worker = site.worker("a")
    site.start_worker("b")
    waiting = tasks["b"].delay()

    site.await_state(worker, "draining")
    assert loads(site) == ["a"]
    site.release("go")

    assert finish(running) == site.notes("load")[0]["pid"]
    finish(waiting)
    assert [note["model"] for note in site.notes("start")] == ["a", "b"]


@pytest.mark.slow
def test_a_minimum_is_never_given_up_and_the_wait_is_explained(site):
    _, tasks = open_shop(site, [5], a="replicas = {min = 1, max = 2}\nidle_timeout = 0.2", b=ON_DEMAND)
    up = site.start("up")
    kept = finish(tasks["a"].delay())
    waiting = tasks["b"].delay()

    until(lambda: "b needs 4 GiB" in why_waiting(site, "b"))
    until(lambda: any(each.loaded_for > 3 + 2 * each.load_seconds for each in holders(site, "a")))

    assert "b cannot load on this host while the other models keep their `replicas.min`" in up.output
    assert finish(tasks["a"].delay()) == kept
    assert not waiting.ready()


@pytest.mark.slow
def test_of_two_hosts_the_one_with_free_room_loads_and_the_other_displaces_nobody(site):
    cards, tasks = open_shop(site, [5, 5], a=ON_DEMAND, b=ON_DEMAND)
    full, free = ({"CUDA_VISIBLE_DEVICES": uuid} for uuid in cards.uuids)
    resident = site.start_worker("a", env=full)
    for standby in [site.start_worker("b", "--standby", env=host) for host in (full, free)]:
        site.await_state(standby, "parked")
    until(lambda: any(each.loaded_for > max(1, each.load_seconds) for each in holders(site, "a")))

    finish(tasks["b"].delay())

    assert site.notes("load")[-1]["gpu"] == cards.uuids[1]
    assert site.record(resident)["state"] == "ready"


def test_only_as_many_hosts_make_room_as_a_model_lacks_replicas(site, monkeypatch):
    monkeypatch.setattr("gpuworkers.broker.ledger.DISPLACING_SECONDS", PATIENCE_SECONDS)
    open_shop(site, [5], a=ON_DEMAND)
    ledger = Ledger(site.runtime.connect())

    assert [ledger.may_displace("a", missing=2) for _ in range(4)] == [True, True, False, False]
    assert ledger.may_displace("b", missing=1)


@pytest.mark.parametrize("starter", ["up", "worker"])
def test_a_model_that_can_never_fit_is_reported_at_once_and_to_its_senders(site, caplog, starter):
    _, tasks = open_shop(site, [3], a=ON_DEMAND)

    process = site.start("up") if starter == "up" else site.start_worker("a")

    assert process.wait() == 1
    assert "can never fit here" in process.output
    tasks["a"].delay()
    assert "can never fit here" in caplog.text
    assert "can never fit here" in why_waiting(site, "a")
