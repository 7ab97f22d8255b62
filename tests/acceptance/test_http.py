"""`gpuworkers serve` with a real Redis, a real worker and real clients. tests/http/ has the decisions."""

import json
import re
import signal
import socket
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import psutil
import pytest
from playwright.sync_api import expect
from tritonclient.http import InferenceServerClient, InferenceServerException, InferInput

from tests.conftest import SAMPLES
from tests.models.reference import assert_matches
from tests.support.flower import chromium
from tests.support.serving import events_of, port_of
from tests.support.waiting import PATIENCE_SECONDS, until
from tests.support.web import client

TOKEN = "0123456789abcdef"
AUTHORIZED = {"Authorization": f"Bearer {TOKEN}"}
LATER = {"Prefer": "respond-async"}
EVENTS = {"Accept": "text/event-stream"}

APP = '''
from typing import Annotated, Literal
import numpy as np
from msgspec import Meta
from numpy.typing import NDArray

@gpu.model(memory="1GiB", framework="other")
def ranker(slot):
    return None

@gpu.model(memory="1GiB", framework="other", max_waiting=1, replicas=0)
def absent(slot):
    return None

@gpu.model(memory="1GiB", framework="other", replicas=0)
def empty(slot):
    return None

@gpu.task(model=empty, name="stranded")
def stranded(model):
    return None

@gpu.task(model=ranker, name="echo")
def echo(model, value):
    """Gives back <b>what</b> it is given."""
    return value

@gpu.task(model=ranker, name="size", batch=8, cost=len, max_cost=2**20)
def size(model, data: list[bytes]) -> list[int]:
    return [len(each) for each in data]

@gpu.task(model=ranker, name="double", batch=8)
def double(model, x: list[NDArray[np.float32]]):
    return [ValueError("Negative.") if each.min() < 0 else 2 * each for each in x]

@gpu.task(model=ranker, name="held")
def held(model, until: str):
    note("held", until=until)
    wait_for(until)
    return until

@gpu.task(model=ranker, name="spell")
def spell(model, word: str, until: str = "."):
    try:
        yield word[0]
        while not (HERE / until).exists():
            time.sleep(0.05)
            if word == "forever":
                yield "."
        if word == "oops":
            raise ValueError("No such word.")
        yield from word[1:]
    finally:
        note("spelt", word=word)

@gpu.task(model=ranker, name="cached")
def cached(model):
    import redis
    raise redis.ConnectionError("The cache at inside:6379 is away.")

@gpu.task(model=ranker, name="cached_parts")
def cached_parts(model):
    yield "a"
    cached()

@gpu.task(model=ranker, name="quote")
def quote(
    model,
    amount: Annotated[int, Meta(ge=5, le=200)],
    currency: Literal["EUR", "USD"] = "EUR",
    remark: str | None = None,
    tags: list[str] = (),
    scan: bytes = b"",
):
    return repr([amount, currency, remark, list(tags), scan])

@gpu.task(model=absent, name="unserved")
def unserved(model):
    return None

@app.task(name="payroll")
def payroll():
    return None
'''


@pytest.fixture(scope="module")
def pool(shared_site):
    site = shared_site
    site.redis()
    shop = site.app(APP)
    (site.folder / "token").write_text(TOKEN + "\n")
    server = site.start("serve", "--port=0", "--token-file=token", "--max-streams=2")
    worker = site.worker("ranker")
    port = port_of(server)
    with client(port, headers=AUTHORIZED) as http:
        yield SimpleNamespace(site=site, shop=shop, server=server, worker=worker, port=port, http=http)


def submit(http, task, **given):
    answer = http.post(f"/tasks/{task}", json=given, headers=LATER)
    assert answer.status_code == 202, answer.text
    assert answer.headers["Location"] == f"/results/{answer.json()['id']}"
    return answer.headers["Location"]


def ending(http, location):
    def ended():
        found = http.get(location).raise_for_status().json()
        return found["state"] in ("SUCCESS", "FAILURE", "REVOKED") and found

    return until(ended)


def waiting(site, model):
    return next(each["waiting"] for each in site.status()["models"] if each["name"] == model)


def test_callers_at_once_each_get_their_own_answer(pool):
    def size(length):
        return pool.http.post("/tasks/size", files={"data": bytes(length)}).json()["result"]

    lengths = range(0, 100_000, 2000)
    with ThreadPoolExecutor(16) as threads:
        assert list(threads.map(size, lengths)) == list(lengths)


@pytest.mark.parametrize("connection", ["keep-alive", "close"])
def test_the_answers_to_pipelined_requests_come_whole_and_in_order_with_or_without_a_body(pool, connection):
    def asking(line, *headers, body=""):
        return "\r\n".join(
            [f"{line} HTTP/1.1", "Host: a", f"Authorization: Bearer {TOKEN}", *headers, "", body]
        )

    call = asking("POST /tasks/size", "Content-Length: 3", body="abc")
    with socket.create_connection(("127.0.0.1", pool.port), PATIENCE_SECONDS) as caller:
        caller.sendall((asking("HEAD /v2") + call + asking("HEAD /v2", f"Connection: {connection}")).encode())
        received = b""
        while received.count(b"\r\n\r\n") < 3:
            received += caller.recv(4096) or pytest.fail(f"closed after {received}")
    first, second, third, rest = received.split(b"\r\n\r\n")
    assert first.startswith(b"HTTP/1.1 200") and second.startswith(b"HTTP/1.1 200")
    assert third.startswith(b'{"result":3}HTTP/1.1 200') and not rest


def test_a_callers_json_is_still_data_after_a_worker_and_the_result_backend(pool):
    value = [{"__gpuworkers__": 1, "type": "path", "path": "a"}, {"__type__": "bytes", "__value__": "a"}]
    assert pool.http.post("/tasks/echo", json={"value": value}).json() == {"result": value}
    assert ending(pool.http, submit(pool.http, "echo", value=value))["result"] == value


@pytest.mark.parametrize("headers", [{}, LATER])
def test_an_item_above_max_cost_is_refused_with_both_numbers(pool, headers):
    answer = pool.http.post("/tasks/size", files={"data": bytes(2**21)}, headers=headers)
    assert (answer.status_code, answer.json()["argument"]) == (413, "data")
    assert f"{2**21:g}" in answer.json()["error"] and f"{2**20:g}" in answer.json()["error"]


def test_a_failure_is_told_without_a_traceback_at_once_and_later(pool):
    told = {"error": "Negative.", "type": "ValueError"}
    answer = pool.http.post("/tasks/double", json={"x": [-1]})
    assert (answer.status_code, answer.json()) == (500, told)
    location = submit(pool.http, "double", x=[-1])
    assert ending(pool.http, location) == {"id": location.split("/")[-1], "state": "FAILURE", **told}


def test_a_tasks_own_redis_error_is_its_failure_and_no_outage_of_the_broker(pool):
    for task in ("cached", "cached_parts"):
        answer = pool.http.post(f"/tasks/{task}")
        assert (answer.status_code, answer.json()["type"]) == (500, "ConnectionError")
        assert "inside" not in answer.text
        assert ending(pool.http, submit(pool.http, task)).items() >= answer.json().items()
        *_, last = events_of(pool.http.post(f"/tasks/{task}", headers=EVENTS))
        assert last.data == answer.json() | {"status": 500}
    assert pool.http.post("/tasks/spell", json={"word": "hi"}).json() == {"result": ["h", "i"]}
    assert pool.http.get("/v2/models/cached").json()["versions"] == ["1"]


def test_a_waiting_call_can_be_revoked_and_no_other_task_can_be_seen(pool):
    http = pool.http
    own = pool.shop.held.delay("revoked")
    until(lambda: pool.site.notes("held"))
    location = submit(http, "held", until="never")
    assert http.get(location).json()["state"] == "PENDING"
    assert http.delete(location).status_code == 202
    for other in (f"/results/{own.id}", location[:-8] + "0" * 8):
        answers = (http.get(other), http.get(f"{other}/stream"), http.delete(other))
        assert [answer.status_code for answer in answers] == [404] * 3
    assert http.post("/tasks/payroll").status_code == 404
    assert ending(http, location)["state"] == "REVOKED"
    pool.site.release("revoked")
    assert own.get(PATIENCE_SECONDS) == "revoked"
    assert http.get(f"/results/{own.id}").status_code == 404


def test_with_no_worker_a_deadline_ends_a_call_a_full_queue_refuses_and_hanging_up_withdraws(pool):
    http, site = pool.http, pool.site
    late = http.post("/tasks/unserved", headers={"Deadline": "200ms"})
    assert (late.status_code, late.json()["type"]) == (504, "DeadlineError")
    until(lambda: waiting(site, "absent") == 0)

    with socket.create_connection(("127.0.0.1", pool.port)) as caller:
        caller.sendall(
            f"POST /tasks/unserved HTTP/1.1\r\nHost: a\r\nAuthorization: Bearer {TOKEN}\r\n\r\n".encode()
        )
        until(lambda: waiting(site, "absent") == 1)
        for headers in ({}, LATER):
            refused = http.post("/tasks/unserved", headers=headers)
            assert (refused.status_code, int(refused.headers["Retry-After"]) > 0) == (429, True)
    until(lambda: waiting(site, "absent") == 0)

    location = http.post("/tasks/unserved", headers=LATER | {"Deadline": "200ms"}).headers["Location"]
    until(lambda: http.get(location).status_code == 504)
    assert next(events_of(http.get(f"{location}/stream"))).data["status"] == 504


def test_tritons_client_gets_binary_tensors_metadata_and_errors(pool):
    x = np.arange(20 * 3000, dtype=np.float32).reshape(20, 3000)

    def double(array, **options):
        inputs = [InferInput("x", list(array.shape), "FP32").set_data_from_numpy(array)]
        headers = dict(AUTHORIZED)  # The client adds to it.
        return triton.infer("double", inputs, headers=headers, **options).as_numpy("output")

    with InferenceServerClient(f"127.0.0.1:{pool.port}") as triton:
        assert triton.is_server_live() and not triton.is_server_ready()
        assert triton.is_model_ready("double", headers=AUTHORIZED)
        assert not triton.is_model_ready("unserved", headers=AUTHORIZED)
        assert "binary_tensor_data" in triton.get_server_metadata(AUTHORIZED)["extensions"]
        assert triton.get_model_metadata("double", "1", AUTHORIZED)["inputs"][0]["datatype"] == "FP32"
        np.testing.assert_array_equal(double(x), 2 * x, strict=True)
        np.testing.assert_array_equal(double(x, request_compression_algorithm="deflate"), 2 * x, strict=True)
        with pytest.raises(InferenceServerException, match=r"\[500\] Negative"):
            double(1 - x)
        with pytest.raises(InferenceServerException, match=r"\[401\]"):
            triton.get_server_metadata()


def test_parts_arrive_as_they_are_made_and_a_reader_resumes_where_it_left(pool):
    http = pool.http
    stream = submit(http, "spell", word="abc", until="resumed") + "/stream"
    with http.stream("GET", stream) as answer:
        first = next(events_of(answer))
    assert (first.kind, first.data) == ("message", "a")
    pool.site.release("resumed")

    *rest, last = events_of(http.get(stream, headers={"Last-Event-ID": first.id}))
    assert ([each.data for each in rest], last.kind) == (["b", "c"], "end")
    assert http.get(stream, headers={"Last-Event-ID": last.id}).status_code == 204
    assert http.get(stream, headers={"Last-Event-ID": "1"}).status_code == 400
    assert [each.data for each in events_of(http.get(stream))] == ["a", "b", "c", {}]
    assert http.post("/tasks/spell", json={"word": "abc"}).json() == {"result": ["a", "b", "c"]}


def test_a_stream_ends_with_its_tasks_failure_and_a_plain_task_streams_its_result(pool):
    part, last = events_of(pool.http.post("/tasks/spell", json={"word": "oops"}, headers=EVENTS))
    assert (part.data, last.kind) == ("o", "failed")
    assert last.data == {"error": "No such word.", "type": "ValueError", "status": 500}
    (only,) = events_of(pool.http.post("/tasks/echo", json={"value": "a\n\nb"}, headers=EVENTS))
    assert (only.kind, only.data) == ("end", {"result": "a\n\nb"})


def test_streams_are_limited_and_hanging_up_on_a_streamed_call_stops_its_generator(pool):
    http, given = pool.http, {"word": "forever", "until": "never"}
    with http.stream("POST", "/tasks/spell", json=given, headers=EVENTS) as answer:
        events, location = events_of(answer), answer.headers["Location"]
        assert next(events).data == "f"
        with http.stream("GET", f"{location}/stream") as second:
            assert second.status_code == 200
            assert http.get(f"{location}/stream").status_code == 429
            assert http.post("/tasks/spell", json={"word": "refused"}, headers=EVENTS).status_code == 429
    assert ending(http, location)["state"] == "REVOKED"
    until(lambda: http.get(f"{location}/stream").status_code == 200)
    assert http.post("/tasks/echo", json={"value": 1}).is_success
    assert "refused" not in [each["word"] for each in pool.site.notes("spelt")]


def test_a_reader_is_told_of_a_rerun_and_never_gets_two_runs_spliced(pool):
    http = pool.http
    stream = submit(http, "spell", word="xyz", until="rerun") + "/stream"
    with http.stream("GET", stream) as answer:
        events = events_of(answer)
        first = next(events)
        psutil.Process(pool.site.record(pool.worker)["model_pid"]).kill()
        live = list(events)
    pool.site.release("rerun")
    resumed = list(events_of(http.get(stream, headers={"Last-Event-ID": first.id})))
    for (only,) in (live, resumed):
        assert (only.kind, only.data["type"]) == ("failed", "StreamRestartedError")
    assert [each.data for each in events_of(http.get(stream))] == ["x", "y", "z", {}]


def test_endless_bodies_and_headers_are_refused_and_the_servers_memory_stays_flat(pool):
    def peak():
        return (
            int(re.search(r"VmHWM:\s+(\d+)", Path(f"/proc/{pool.server.pid}/status").read_text())[1]) * 1024
        )

    before, start = (
        peak(),
        f"POST /tasks/size HTTP/1.1\r\nHost: a\r\nAuthorization: Bearer {TOKEN}\r\n".encode(),
    )
    with socket.create_connection(("127.0.0.1", pool.port), PATIENCE_SECONDS) as caller:
        caller.sendall(start + b"Content-Length: 1000000000000\r\n\r\n")
        assert caller.recv(12) == b"HTTP/1.1 413"
    assert pool.http.post("/tasks/size", content=(bytes(2**20) for _ in range(256))).status_code == 413
    with socket.create_connection(("127.0.0.1", pool.port), PATIENCE_SECONDS) as caller:
        caller.sendall(start + b"Cookie: ")
        with pytest.raises(ConnectionError):
            for _ in range(256):
                caller.sendall(b"a" * 2**20)
    assert peak() - before < 64 * 2**20
    assert pool.http.post("/tasks/size", content=b"abc").json() == {"result": 3}


@pytest.mark.slow
class TestThePage:
    @pytest.fixture(scope="class")
    @staticmethod
    def page(pool):
        base, requested, errors = f"http://127.0.0.1:{pool.port}/", [], []
        with chromium() as browser, browser.new_context(viewport={"width": 380, "height": 700}) as context:
            context.set_default_timeout(PATIENCE_SECONDS * 1000)
            page = context.new_page()
            page.on("request", lambda request: requested.append(request.url))
            page.on("pageerror", errors.append)
            page.goto(base)
            page.get_by_label("This server needs its token").fill(TOKEN)
            page.get_by_role("button", name="Show the tasks").click()
            yield page
            assert page.evaluate("document.documentElement.scrollWidth") <= 380
        assert ([url for url in requested if not url.removeprefix("blob:").startswith(base)], errors) == (
            [],
            [],
        )

    @staticmethod
    def send(page, task, **typed):
        section = page.locator(f'[id="post/tasks/{task}"]')
        for name, text in typed.items():
            section.locator(f"textarea[name={name}]").fill(text)
        section.get_by_role("button", name="Send").click()
        return section

    @staticmethod
    def result(section):
        expect(section.get_by_role("status")).to_have_text("200 OK")
        return json.loads(section.locator("pre").text_content())["result"]

    def test_it_is_a_manual_whose_document_can_be_had_with_a_token(self, page):
        for shown in (
            "Gives back <b>what</b> it is given.",
            "array of float32",
            "integer (≥ 5, ≤ 200)",
            "Deadline",
        ):
            expect(page.locator("body")).to_contain_text(shown)
        with page.expect_download() as download:
            page.get_by_role("link", name="openapi.json").click()
        assert "/tasks/echo" in json.loads(download.value.path().read_text())["paths"]
        expect(self.send(page, "echo").locator("pre")).to_contain_text("'value': it is missing")

    def test_what_it_shows_can_be_typed_and_what_is_ambiguous_is_refused(self, page):
        for typed, value in (
            ("[1, 2]", [1, 2]),
            ('"[1, 2]"', "[1, 2]"),
            ("a: b", "a: b"),
            (str(2**60 + 1), 2**60 + 1),
        ):
            assert self.result(self.send(page, "echo", value=typed)) == value
        quote = self.send(page, "quote", amount="7", currency='"USD"', remark="null", tags='["a", "b"]')
        assert self.result(quote) == "[7, 'USD', None, ['a', 'b'], b'']"
        quote = self.send(page, "quote", currency="USD", remark="12", tags="a")
        assert self.result(quote) == "[7, 'USD', '12', ['a'], b'']"
        for typed in ({"tags": "['a', 'b']"}, {"tags": "", "remark": "None"}):
            expect(self.send(page, "quote", **typed).get_by_role("status")).to_contain_text(
                "Nothing was sent"
            )

    def test_its_curl_lines_run_and_do_what_its_forms_do(self, pool, page):
        def run(section):
            line = section.locator(".curl").text_content()
            return json.loads(pool.site.run("sh", "-c", line, env={"TOKEN": TOKEN, "no_proxy": "*"}).stdout)[
                "result"
            ]

        assert run(page.locator('[id="post/tasks/double"]')) == [2]
        remark = """it's "$HOME"; @a\\ é"""
        quote = self.send(page, "quote", amount="7", currency="", remark=remark, tags='["a;b", "c"]')
        assert run(quote) == self.result(quote) == repr([7, "EUR", remark, ["a;b", "c"], b""])
        (scan := pool.site.folder / "a b;c.png").write_bytes(b"\xff")
        quote.get_by_label("scan").set_input_files(scan)
        assert (
            run(quote)
            == self.result(self.send(page, "quote"))
            == repr([7, "EUR", remark, ["a;b", "c"], b"\xff"])
        )

    def test_it_says_why_a_call_waits_and_how_a_stream_ended_and_can_stop_either(self, pool, page):
        spell = self.send(page, "spell", word="hi")
        expect(spell.get_by_role("status")).to_have_text("Finished after 2 parts.")
        expect(spell.locator("pre")).to_contain_text('data: "i"')
        self.send(page, "spell", word="oops")
        expect(spell.get_by_role("status")).to_have_text("Failed after 1 part: No such word.")
        spelt = len(pool.site.notes("spelt"))
        for task, typed, shown in (
            ("spell", {"word": "forever", "until": "never"}, "Streaming"),
            ("stranded", {}, "No worker serves"),
        ):
            section = self.send(page, task, **typed)
            expect(section.get_by_role("status")).to_contain_text(shown)
            section.get_by_role("button", name="Stop").click()
            expect(section.get_by_role("status")).to_have_text("Stopped.")
        until(lambda: len(pool.site.notes("spelt")) > spelt and waiting(pool.site, "empty") == 0)


def test_without_redis_callers_get_503_and_no_address(pool):
    pool.site.server.kill()
    for headers in ({}, LATER):
        answer = pool.http.post("/tasks/echo", json={"value": 1}, headers=headers)
        assert (answer.status_code, "127.0.0.1" in answer.text) == (503, False)
    assert pool.http.get("/v2/health/ready").status_code == 503
    assert pool.server.stop() == 0
    assert "Traceback" not in pool.server.output


def test_serve_says_in_one_line_why_it_will_not_start(site):
    site.write_app(APP)
    exposed = site.cli("serve", "--host=0.0.0.0", "--port=0")
    script = "import sys; sys.modules['starlette'] = None; from gpuworkers.cli.main import main; main()"
    lacking = site.run(sys.executable, "-c", script, "serve")
    for done, remedy in ((exposed, "GPUWORKERS_HTTP_TOKEN"), (lacking, "gpuworkers[http]")):
        (line,) = done.stderr.splitlines()
        assert (done.returncode, remedy in line) == (2, True), line


def test_up_runs_the_server_and_answers_its_open_calls_before_it_stops(site):
    site.redis()
    site.write_app(APP)
    up = site.up("--serve", "--serve-port=0")
    with client(port := port_of(up)) as http, ThreadPoolExecutor() as threads:
        call = threads.submit(http.post, "/tasks/held", json={"until": "stopping"})
        until(lambda: site.notes("held"))
        up.signal(signal.SIGTERM)

        def is_closed():
            with socket.socket() as probe:
                return probe.connect_ex(("127.0.0.1", port))

        until(is_closed)
        site.release("stopping")
        assert call.result().json() == {"result": "stopping"}
    assert up.wait() == 0


def test_curl_with_a_photo_gets_the_detectors_boxes_from_a_server_with_no_ml_package(site, ready_made):
    server = site.start("serve", "--port=0", env=ready_made.env)
    url = f"http://127.0.0.1:{port_of(server)}/tasks/detect"

    def curl(field, *more):
        done = site.run(
            "curl", "-sS", "--noproxy", "*", "-w", "%{stderr}%{http_code}", "-F", field, *more, url
        )
        return int(done.stderr), json.loads(done.stdout)

    status, answer = curl(f"image=@{SAMPLES / 'coffee.png'}")
    assert status == 200, answer
    assert_matches("coffee.png", answer["result"])
    assert [curl(field)[0] for field in (f"image=@{__file__}", f"image={SAMPLES / 'coffee.png'}")] == [
        422,
        422,
    ]
    status, answer = curl(f"image=@{SAMPLES / 'coffee.png'}", "-F", "labels=Cup, spoon")
    assert {each["label"] for each in answer["result"]["detections"]} == {"cup", "spoon"}
    status, answer = curl(f"image=@{SAMPLES / 'coffee.png'}", "-F", "labels=mug")
    assert (status, "teddy bear" in answer["error"]) == (422, True)
    loaded = {part for each in psutil.Process(server.pid).memory_maps() for part in Path(each.path).parts}
    assert "httptools" in loaded
    assert not loaded & {"tensorflow", "torch", "jaxlib", "PIL"}
