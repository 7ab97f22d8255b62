"""What the GPUs page, `status` and the log tell an operator, and the list of dead letters."""

import itertools
import json
import os
import re
import signal
from types import SimpleNamespace

import pytest
from playwright.sync_api import expect

from gpuworkers.bridge.dead import DeadLetter
from gpuworkers.broker.records import Holder, dump
from gpuworkers.broker.registry import Registry
from gpuworkers.broker.totals import ERROR_SECONDS, MOST_ERROR_KINDS, ErrorCount, Tally, Totals
from gpuworkers.calls.error_text import LONGEST_LINE
from gpuworkers.monitor.flower.dead_letters import MOST_LISTED
from gpuworkers.scheduling.figures import Figures
from gpuworkers.scheduling.traffic import RATE_SECONDS, STEP_SECONDS
from tests.support.flower import PASSWORD, USER, chromium, logged_in, start_flower
from tests.support.waiting import PATIENCE_SECONDS, until
from tests.support.web import await_server, client

pytestmark = pytest.mark.slow

WORKER = "ranker-1a2b@a-host-with-a-long-name.example"
HOSTILE = '<img src=x onerror="window.ran=1"> [red] \x1b[2J `rm` '

APP = """
from functools import partial

app.control.broadcast = partial(app.control.broadcast, timeout=60)  # Else Flower's buttons wait only 1 s.

@gpu.model(memory="1GiB", framework="other", version="2026-03-17")
def ranker(slot): ...

@gpu.model(memory="1GiB", framework="other")
def unserved(slot): ...

@gpu.model(memory="1GiB", framework="other")
def lone(slot): ...

@gpu.task(model=ranker, batch=8, name="score")
def score(model, numbers):
    return [ValueError(f"row {n} has no text") if n < 0 else n for n in numbers]

@gpu.task(model=ranker, name="complain")
def complain(model, text):
    raise LookupError(text)

@gpu.task(model=ranker, name="limited")
def limited(model): ...

@gpu.task(model=ranker, name="rare", rate_limit="1/h")
def rare(model): ...

@gpu.task(model=ranker, name="fragile")
def fragile(model):
    return "mended" if (HERE / "mended").exists() else os._exit(7)

@gpu.task(model=unserved, name="stray", fair_by="tenant")
def stray(model, tenant=None): ...

@gpu.task(model=lone, name="hold")
def hold(model):
    wait_for("let go")
    return "finished"
"""


@pytest.fixture(scope="module")
def pool(shared_site):
    site = shared_site
    site.redis()
    shop = site.app(APP)
    flower, port = start_flower(site, "--inspect-timeout=10000", "--url-prefix=ops")
    worker = site.worker("ranker", "-n", WORKER, "-E")
    with client(port, auth=(USER, PASSWORD)) as http:
        await_server(flower, http, "/ops/healthcheck")
        until(
            lambda: shop.limited.delay() and http.get("/ops/api/tasks").json(), every=0.5
        )  # It hears events.
        yield SimpleNamespace(site=site, shop=shop, http=http, port=port, worker=worker)


@pytest.fixture(scope="module")
def browser():
    with chromium() as launched:
        yield launched


@pytest.fixture
def page(pool, browser):
    options = {"base_url": f"http://127.0.0.1:{pool.port}", "reduced_motion": "reduce"}
    with logged_in(browser, USER, PASSWORD, **options) as opened:
        yield opened


@pytest.fixture
def bury(pool):
    """Adds a dead letter. All are gone after the test."""
    broker = pool.site.runtime.connect()

    def add(letter_id, reason="It crashed."):
        place = {"model": "unserved", "worker": "w", "home": "nowhere", "message": "m"}
        letter = DeadLetter(id=letter_id, task="stray", reason=reason, **place)
        broker.redis.hset(broker.keys("dead"), letter_id, dump(letter))

    yield add
    broker.redis.delete(broker.keys("dead"))


def ranker(pool):
    return pool.site.status()["models"][0]


def errors_of(pool, task):
    return {each["text"]: each["count"] for each in ranker(pool)["errors"] if each["task"] == task}


def age_the_traffic(pool, model):
    """As if the calls so far had been made too long ago to count in the rate."""
    broker = pool.site.runtime.connect()
    for key in sorted(broker.redis.keys(broker.keys("traffic", f"{model}:*"))):
        start, _, step = key.decode().rpartition(":")
        broker.redis.rename(key, f"{start}:{int(step) - RATE_SECONDS // STEP_SECONDS - 1}")


def press(page, button):
    """Returns the message that Flower shows."""
    button.click()
    toast = page.locator(".toast.show:not(.showing)")
    return toast.evaluate("(toast) => { toast.remove(); return toast.textContent; }")


def out_of_sight(page):
    return page.evaluate("""() => [...document.querySelectorAll(".gpus-page *")]
        .filter((each) => each.getBoundingClientRect().right > innerWidth).map((each) => each.outerHTML)""")


def test_the_gpus_page_alone_gives_the_rate_latency_and_errors_of_live_calls(pool, page):
    requests = []
    page.on("request", lambda request: requests.append(request.url))
    list(pool.shop.score.imap(range(-27, 172), return_exceptions=True))
    with pytest.raises(ValueError):
        pool.shop.score.infer(-28)
    until(lambda: sum(errors_of(pool, "score").values()) == 28)
    age_the_traffic(pool, "ranker")
    page.goto("/ops/gpus")

    model = page.locator(".gpus-model", has_text="ranker")
    expect(model.locator(".gpus-errors li", has_text="has no text")).to_contain_text(
        re.compile(r"28.\s+ValueError: row -")
    )
    for label in ("Median", "p99"):
        expect(model.locator(f"[data-label={label}]")).to_have_text(re.compile(r"\d m?s"))
    expect(model.locator("[data-label=Capacity]")).to_have_text(re.compile(r"\d"))
    for line in ("items_per_second", "failures_per_second", "latency_p50", "latency_p99"):
        until(lambda line=line: model.locator(f"path.{line}").evaluate("(path) => path.getBBox().width"))
    expect(model.locator("[data-label=Rate]")).to_have_text("0.0")
    until(
        lambda: pool.shop.score.infer(1) and model.locator("[data-label=Rate]").inner_text() != "0.0",
        every=0.2,
    )
    assert all(url.startswith((f"http://127.0.0.1:{pool.port}/", "data:")) for url in requests)

    assert pool.worker.output.count("A call of score failed with ValueError: row") == 1
    assert re.search(r"28 +ValueError: row -\d+ has no text +\(score, ", pool.site.cli("status").stdout)


def test_every_way_of_failing_is_among_the_recent_errors_under_one_name(pool):
    def answered():
        text = pool.http.get("/ops/metrics").text
        return float(re.search(r'model_latency_seconds_count{model="ranker"} (.*)', text)[1])

    before = answered()
    pool.shop.complain.delay("no such shop").get(PATIENCE_SECONDS, propagate=False)
    with pytest.raises(LookupError):
        pool.shop.complain.infer("no such shop")
    pool.shop.limited.apply_async(countdown=0.2, deadline=0.001)
    until(lambda: errors_of(pool, "complain").get("LookupError: no such shop") == 2)
    assert [text[:13] for text in until(lambda: errors_of(pool, "limited"))] == ["DeadlineError"]
    until(lambda: answered() >= before + 3)


def test_an_errors_text_stays_text_and_is_cut_on_a_phone_in_a_terminal_and_in_the_log(pool, page):
    with pytest.raises(LookupError):
        pool.shop.complain.infer(HOSTILE + "x" * 100_000)
    until(lambda: any("onerror" in text for text in errors_of(pool, "complain")))
    page.set_viewport_size({"width": 360, "height": 740})
    page.goto("/ops/gpus")
    written_out = HOSTILE.replace("\x1b", r"\x1b")
    shown = page.locator(".gpus-errors samp", has_text=written_out).inner_text()
    assert len(shown) == LONGEST_LINE
    assert (page.locator("#gpus-pool img").count(), page.evaluate("window.ran")) == (0, None)
    assert out_of_sight(page) == []

    narrow = pool.site.cli("status", env={"COLUMNS": "80"}).stdout
    for text in (narrow, pool.worker.output):
        assert r"[red] \x1b[2J" in text and "\x1b[2J" not in text and "x" * LONGEST_LINE not in text
    assert max(map(len, narrow.splitlines())) <= 80
    assert WORKER in narrow and "2026-03-17" in narrow
    with client(pool.port) as stranger:
        assert "onerror" not in stranger.get("/ops/metrics").raise_for_status().text
        assert [stranger.get(f"/ops/{path}").status_code for path in ("gpus", "gpus/pool")] == [401, 401]


def test_an_alert_keeps_the_lines_of_a_stack_whatever_they_hold(pool, page, request):
    """A job stands in for a stalled worker, since Flower would wait for a made-up worker to answer."""
    stack = f'  File "/{"deep/" * 30}caf\udce9.py", line 1 in load\n  File "`app`.py", line 2 in <module>'
    job = Holder(id="j", kind="job", name="train", host="lab", pid=1, waiting_for=f"See `here`:\n{stack}")
    registry = Registry(pool.site.runtime.connect())
    registry.renew(job, 600, 600, 0)
    request.addfinalizer(lambda: registry.resign(job.id))
    page.set_viewport_size({"width": 360, "height": 740})
    page.goto("/ops/gpus")
    shown = page.locator(".gpus-alert", has_text="train").inner_text()
    assert shown == "train (pid 1) waits: See here:\n" + stack.replace("\udce9", r"\udce9")
    assert out_of_sight(page) == []


def test_a_flood_of_errors_takes_bounded_room_in_redis_and_hides_neither_a_common_nor_a_new_one(pool):
    broker, words = pool.site.runtime.connect(), map("".join, itertools.permutations("abcdef"))
    unsent = [ErrorCount("common", "t", "common", 5)]
    tally = Tally(broker, "flooded", "holder", lambda: unsent)
    for _ in range(6):
        tally.update(Figures())
        unsent = [ErrorCount(word, "t", word, 1) for word in itertools.islice(words, 100)]
    unsent = [ErrorCount("new", "t", "new", 1)]
    tally.update(Figures())
    kept = {each.kind: each.calls for each in Totals(broker).errors("flooded", broker.now())}
    assert (len(kept), sum(kept.values())) == (MOST_ERROR_KINDS + 1, 506)
    assert (kept["common"], kept["new"]) == (5, 1)
    assert Totals(broker).errors("flooded", broker.now() + ERROR_SECONDS) == []
    expiring = [
        *broker.redis.keys(broker.keys("errors", "*")),
        *broker.redis.keys(broker.keys("traffic", "*")),
    ]
    assert all(broker.redis.ttl(key) != -1 for key in expiring)


def test_a_backlog_under_a_rate_limit_is_put_down_to_the_limit_and_a_revoke_in_it_shows(pool):
    results = [pool.shop.rare.delay() for _ in range(4)]
    until(lambda: ranker(pool)["why_waiting"] == "The rate limit of rare holds back 3.")

    def listed(state):
        return pool.http.get("/ops/api/tasks", params={"taskname": "rare", "state": state}).json()

    known = until(lambda: [each for each in results[1:] if each.id in listed("RECEIVED")], every=0.2)[-1]
    known.revoke()
    until(lambda: known.id in listed("REVOKED"), every=0.2)
    assert known.id not in listed("RECEIVED")
    assert ">REVOKED</span>" in pool.http.get(f"/ops/task/{known.id}").text


def test_the_limits_tab_takes_fractions_shows_what_is_in_force_and_says_what_it_removed(pool, page):
    def set_limit(kind, button, value):
        page.get_by_label(f"{kind} for limited").fill(value)
        return press(page, page.locator(f"#task-{button}-limited"))

    until(lambda: pool.http.get(f"/ops/worker/{WORKER}").is_success)
    page.goto(f"/ops/worker/{WORKER}")
    page.get_by_role("tab", name="Limits").click()
    in_force = page.locator("#gpus-limits [data-task=limited] td")
    assert "now has a rate limit of 0.5 a second" in set_limit("Rate limit", "rate-limit", "0.5")
    expect(in_force).to_have_text(["limited", "0.5 a second", "None", "None"])
    assert "a soft time limit of 0.9 s" in set_limit("Timeout", "timeout-soft", "0.9")
    expect(in_force).to_have_text(["limited", "0.5 a second", "0.9 s", "None"])
    assert "removed" not in set_limit("Timeout", "timeout-hard", "30")
    expect(in_force).to_have_text(["limited", "0.5 a second", "0.9 s", "30 s"])
    assert "The rate limit of 0.5 a second was removed" in set_limit("Rate limit", "rate-limit", "0")
    expect(in_force).to_have_text(["limited", "None", "0.9 s", "30 s"])
    assert "The soft time limit of 0.9 s was removed" in set_limit("Timeout", "timeout-soft", "0")
    expect(in_force).to_have_text(["limited", "None", "None", "30 s"])


@pytest.mark.parametrize(
    ("task", "options"),
    [
        ("limited", {"countdown": 3600}),
        ("stray", {"countdown": 3600}),
        ("stray", {"priority": 9}),
        ("stray", {"kwargs": {"tenant": "acme"}}),
    ],
)
def test_a_waiting_task_has_a_page_with_or_without_a_worker_that_says_when_it_is_revoked(pool, task, options):
    def says(state):
        return f">{state}</span>" in pool.http.get(f"/ops/task/{result.id}").text

    result = getattr(pool.shop, task).apply_async(**options)
    until(lambda: says("RECEIVED"))
    pool.http.post(f"/ops/api/task/revoke/{result.id}").raise_for_status()
    until(lambda: says("REVOKED"))


def test_terminate_under_solo_and_each_button_of_a_dead_worker_are_refused_in_words(pool, page):
    def finish_inspecting():
        """Else Flower would wait out its timeout for a worker that is about to stop answering."""
        pool.http.get("/ops/api/workers", params={"refresh": 1, "workername": "solo@lab"}).raise_for_status()

    worker = pool.site.worker("lone", "-n", "solo@lab", "--pool=solo", "-E")
    until(lambda: pool.http.get("/ops/worker/solo@lab").is_success)
    finish_inspecting()
    result = pool.shop.hold.delay()
    until(lambda: ">STARTED</span>" in pool.http.get(f"/ops/task/{result.id}").text, every=0.2)
    page.goto(f"/ops/task/{result.id}")
    assert "nothing can end a call" in press(page, page.get_by_role("button", name="Terminate"))
    pool.site.release("let go")
    assert result.get(PATIENCE_SECONDS) == "finished"

    until(lambda: "Actions" in pool.http.get("/ops/worker/solo@lab").text)
    page.goto("/ops/worker/solo@lab")
    finish_inspecting()
    os.killpg(worker.pid, signal.SIGKILL)
    until(lambda: not pool.site.record(worker), 2 * PATIENCE_SECONDS)
    page.get_by_role("button", name="Actions").click()
    assert "solo@lab is gone" in press(page, page.get_by_role("button", name="Shut Down"))
    for path in ("worker/pool/restart/solo@lab", "task/rate-limit/hold"):
        answer = pool.http.post(f"/ops/api/{path}", data={"workername": "solo@lab", "ratelimit": 1})
        assert (answer.status_code, "is gone" in answer.text) == (404, True)

    ordinary = pool.site.start_worker(None, "-n", "solo@lab", "--pool=solo")  # It takes the name.
    until(lambda: "Actions" in pool.http.get("/ops/worker/solo@lab").text, every=0.2)
    pool.http.post("/ops/api/worker/shutdown/solo@lab").raise_for_status()
    assert ordinary.wait() == 0


def test_the_gpus_page_leads_to_a_dead_letter_and_retry_runs_it_under_its_own_id(pool, page):
    result = pool.shop.fragile.delay()
    until(lambda: pool.site.status()["dead_letters"], 3 * PATIENCE_SECONDS, every=0.2)
    page.goto("/ops/gpus")
    page.get_by_role("link", name="List, retry or purge them").click()
    expect(page.locator("#gpus-dead article")).to_contain_text("exited with status 7")
    page.get_by_role("link", name="fragile").click()
    expect(page.locator("#task-page")).to_contain_text(result.id)
    page.go_back()
    pool.site.release("mended")
    page.get_by_role("button", name="Retry").click()
    expect(page.locator(".gpus-page")).to_contain_text("Sent again: 1.")
    assert pool.shop.app.AsyncResult(result.id).get(PATIENCE_SECONDS) == "mended"


def test_purge_asks_first_and_takes_only_what_was_on_show_whatever_its_text(pool, page, bury):
    bury(f" {HOSTILE}%41/?#\n", HOSTILE + "y" * 1000)
    bury("second"), bury("third")
    assert "\x1b" not in pool.site.cli("dead", "list").stdout + pool.site.cli("dead", "show", " <").stdout
    page.set_viewport_size({"width": 360, "height": 740})
    page.goto("/ops/gpus/dead")
    assert (page.locator("#gpus-dead img").count(), page.evaluate("window.ran")) == (0, None)
    assert out_of_sight(page) == []
    bury("later")

    page.once("dialog", lambda dialog: dialog.dismiss())
    page.get_by_role("button", name="Purge these 3").click()
    page.on("dialog", lambda dialog: dialog.accept())
    page.get_by_role("button", name="Purge these 3").click()
    expect(page.locator(".gpus-page")).to_contain_text("Purged: 3.")
    assert [each["id"] for each in json.loads(pool.site.cli("dead", "list", "--json").stdout)] == ["later"]


def test_of_many_dead_letters_the_list_shows_a_stated_number(pool, bury):
    for number in range(MOST_LISTED + 20):
        bury(str(number))
    text = pool.http.get("/ops/gpus/dead").text
    assert (text.count("<article"), "These are 100 of 120" in text) == (MOST_LISTED, True)


def purge(http, path="/ops/gpus/dead", headers=None, **fields):
    """As the page's own form would."""
    http.get(path)
    form = {"action": "purge", "id": "kept", "_xsrf": http.cookies.get("_xsrf", "")} | fields
    return http.post(path, data=form, headers=headers)


def test_purge_needs_the_credentials_the_pages_token_and_the_pages_origin(pool, bury):
    bury("kept")
    with client(pool.port, cookies=pool.http.cookies) as stranger:
        assert purge(stranger).status_code == 401
    assert purge(pool.http, _xsrf="").status_code == 403
    assert purge(pool.http, headers={"Sec-Fetch-Site": "same-site"}).status_code == 403
    assert purge(pool.http, headers={"Origin": "http://elsewhere.example"}).status_code == 403
    assert purge(pool.http, action="burn").status_code == 400
    assert pool.http.get("/ops/gpus/dead?action=purge&id=kept").is_success
    assert pool.site.status()["dead_letters"] == 1
    assert [purge(pool.http).headers["Location"][-7:] for _ in range(2)] == ["purge=1", "purge=0"]


@pytest.mark.parametrize(
    ("flag", "remedy"), [("--make-password=false", "--make-password"), ("--read-only", "--read-only")]
)
def test_a_flower_with_no_credentials_or_that_is_read_only_lists_and_changes_nothing(
    pool, bury, flag, remedy
):
    bury("kept")
    flower, port = start_flower(pool.site, credentials=flag)
    with client(port, auth=(USER, PASSWORD)) as http:
        await_server(flower, http, "/healthcheck")
        text = http.get("/gpus/dead").text
        assert "It crashed." in text and remedy in text and "<form" not in text
        assert purge(http, "/gpus/dead").status_code == 403
    flower.popen.kill()
    assert pool.site.status()["dead_letters"] == 1


def test_while_redis_is_away_each_page_says_so(pool, request):
    until(lambda: pool.http.get(f"/ops/worker/{WORKER}").is_success)
    pool.site.server.kill()
    request.addfinalizer(lambda: (pool.site.server.start(), pool.site.await_state(pool.worker, "ready")))
    for path in (
        f"worker/{WORKER}",
        "worker/unknown",
        "task/unknown",
        "broker",
        "api/queues/length",
        "gpus/dead",
    ):
        answer = pool.http.get(f"/ops/{path}")
        assert (answer.status_code, "Cannot use Redis" in answer.text) == (503, True), path
