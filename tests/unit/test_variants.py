"""Variants within one process: their names, their cache, and blocks that use them."""

import asyncio
import enum
import gc
import logging
import runpy
import sys
import weakref
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property
from types import SimpleNamespace
from unittest import mock

import pytest
from celery import Celery

from gpuworkers import (
    ConfigError,
    GpuPool,
    GpuWorkersError,
    LoadError,
    NoRoomError,
    OutOfMemoryError,
    Slot,
    VariantError,
)
from gpuworkers.bridge.model.tracer import CeleryTracer
from gpuworkers.calls.event_loop import model_loop
from gpuworkers.client.binding import CallOptions, bind
from gpuworkers.frameworks import ADAPTERS
from gpuworkers.model.loading import load_model
from gpuworkers.model.protocol import Order
from gpuworkers.model.runner import Runner
from gpuworkers.runtime import runtime_of
from gpuworkers.testing import inline
from gpuworkers.variants.cache import FIRST_RETRY_SECONDS, MOST_FAILURES
from tests.support.cards import STANDINS


class Weights:
    def __init__(self, name):
        self.name, self.cycle = name, self


class Shop:
    """A model with room for three variants, on a card that has room for `capacity`."""

    def __init__(self, **options):
        self.gpu = GpuPool(Celery(broker="redis://127.0.0.1:1", set_as_current=False))
        self.net = self.gpu.model(name="net", memory="4GiB", framework="other")(lambda slot: "shared")
        self.alive, self.log, self.capacity = weakref.WeakSet(), [], 99
        self.runtime = runtime_of(self.gpu.app)

        @self.net.variants(**{"memory": "3GiB", "each": "1GiB"} | options)
        def weights(shared, name):
            assert shared == "shared"
            self.log.append(f"+{name}")
            if name.startswith("broken"):
                raise OSError(f"{name}.pt is missing")
            if len(self.alive) >= self.capacity:
                raise MemoryError
            self.alive.add(made := Weights(name))
            yield made
            self.log.append(f"-{name}")

        self.name_of = self.task(lambda model, size: model.name, variant_by="size")

    def task(self, function, **options):
        return self.gpu.task(model=self.net, name=f"task{len(self.runtime.tasks)}", **options)(function)

    def use(self, *names):
        assert [self.name_of.infer(name) for name in names] == list(names)

    @cached_property
    def runner(self):
        slot = Slot(name="net", gpu=None, memory_limit=1, memory_fraction=None, threads=1)
        return Runner(self.runtime, slot, CeleryTracer(self.runtime, slot, "host"), lambda *reports: None)

    def order(self, task, *calls):
        target = self.runtime.sender.target(task)
        bound = {f"{task.name} {n}": bind(target, CallOptions(), args, {}) for n, args in enumerate(calls)}
        for call in bound.values():
            call.mailbox = "mailbox"
        return self.runner.read(Order(1, task.name, bound, 0.0, None, False))

    def run(self, task, *calls):
        """As one order of a model process."""
        self.runner.run(work := self.order(task, *calls))
        return outcomes(work)

    def join(self, task, *calls):
        """Put async calls on the loop. Awaiting the result gives their outcomes."""
        running = self.runner.join(work := self.order(task, *calls), lambda work: None)

        async def ended():
            await asyncio.gather(*running)
            return outcomes(work)

        return ended()


def outcomes(work):
    return [item.error or item.value for (item,) in work.items.values()]


@pytest.fixture(autouse=True, scope="module")
def quick_collections():
    """As in a model process, an eviction's collection does not walk all that was imported."""
    gc.freeze()
    yield
    gc.unfreeze()


@pytest.fixture
def shop():
    made = Shop()
    with inline(made.gpu):
        yield made


@pytest.fixture
def process(monkeypatch):
    """A shop as a model process has it, with no Redis. The loop runs only when this thread runs it."""
    monkeypatch.setattr("gpuworkers.model.loop_watch.LoopWatch._run", lambda self: None)
    monkeypatch.setattr("gpuworkers.model.answers.Answers.send", lambda self, work, tags: {})
    made = Shop()
    made.runtime.loaded["net"] = "shared"
    yield made
    model_loop.close()


def test_the_least_recently_used_is_evicted_and_freed_before_the_next_loads(shop):
    shop.capacity = 3
    shop.use("a", "b", "c", "a", "d", "a", "b")
    assert shop.log == ["+a", "+b", "+c", "-b", "+d", "-c", "+b"]


def test_eviction_goes_by_bytes_and_what_can_never_fit_is_refused_with_the_figures():
    shop = Shop(each=lambda name: f"{len(name)}GiB")
    with inline(shop.gpu):
        shop.use("a", "b", "c", "xx")
        with pytest.raises(NoRoomError, match=r"'huge' .* needs 4(\.0)? GiB, and its variants may fill 3"):
            shop.use("huge")
        assert shop.log == ["+a", "+b", "+c", "-a", "-b", "+xx"]
    assert not shop.alive


def test_blocks_follow_one_another_in_a_slot_that_holds_only_one():
    shop = Shop(each="3GiB")
    shop.capacity = 1

    @shop.task
    def minutes(shared, audio):
        with shop.net.use("whisper") as whisper:
            text = f"{whisper.name} of {audio}"
        with shop.net.use("diarizer") as diarizer:
            return f"{text}, by {diarizer.name}"

    with inline(shop.gpu):
        assert minutes.infer("a.wav") == minutes.infer("a.wav") == "whisper of a.wav, by diarizer"


def test_a_variant_that_is_used_after_its_block_says_so_and_an_outer_name_is_kept(shop):
    def late(model, size):
        with shop.net.use(size) as same:
            pass
        assert model.name == size
        return same.name

    with pytest.raises(VariantError, match="'a' is used after its block"):
        shop.task(late, variant_by="size").infer("a")


def test_a_block_leaves_alone_what_locals_has_returned(shop):
    def logged(shared, audio):
        given = locals()
        with shop.net.use("a"):
            return given["audio"]

    assert shop.task(logged).infer("a.wav") == "a.wav"


def test_a_variant_cannot_be_loaded_from_another_and_one_with_no_size_says_so():
    shop = Shop(each={"base": "1GiB"}.get)
    other = shop.gpu.model(name="other", memory="2GiB", framework="other")(lambda slot: None)

    @other.variants(memory="2GiB", each="1GiB")
    def adapter(shared, name):
        with other.use("base") as base:
            yield base

    with inline(shop.gpu):
        with pytest.raises(LoadError, match=r"'legal' .* cannot use 'base'.* in the model's hook"):
            shop.gpu.task(model=other, variant_by="name")(lambda model, name: 0).infer("legal")
        with pytest.raises(LoadError, match="each= gives no size for variant 'legal'"):
            shop.use("legal")
        shop.use("base")


def test_blocks_that_together_need_too_much_are_refused_with_the_figures():
    shop = Shop(each="2GiB")

    @shop.task
    def both(shared):
        with shop.net.use("a"), shop.net.use("b"):
            pass

    with inline(shop.gpu):
        with pytest.raises(
            NoRoomError, match=r"'b' .* needs 2.* 'a' is in use with 2.* may fill 3.* one after"
        ):
            both.infer()
        shop.use("b")


def test_a_failed_load_fails_its_own_calls_and_is_tried_again_only_after_a_pause(shop, monkeypatch):
    now = [0.0]
    monkeypatch.setattr("gpuworkers.variants.cache.time.monotonic", lambda: now[0])
    for now[0] in (0, 1, FIRST_RETRY_SECONDS + 1, 2 * FIRST_RETRY_SECONDS + 2):
        with pytest.raises(LoadError, match=r"'broken' .* OSError: broken.pt is missing"):
            shop.use("broken")
        shop.use("a")
    assert shop.log == ["+broken", "+a", "+broken"]


def test_any_number_of_names_cost_bounded_memory(shop, monkeypatch, caplog):
    monkeypatch.setattr("gc.collect", lambda: 0)
    shop.capacity = 10**6
    caplog.set_level(logging.CRITICAL)
    cache = shop.runtime.variant_cache("net")
    for number in range(MOST_FAILURES + 50):
        with pytest.raises(LoadError), cache.holding(f"broken{number}"):
            pass
        with cache.holding(f"fine{number}"):
            pass
    assert (len(cache._failures), len(cache._entries)) == (MOST_FAILURES, 3)


def test_a_load_that_runs_out_of_memory_evicts_another_and_the_cache_stays_smaller(shop):
    shop.capacity = 2
    shop.use("a", "b", "c", "d")
    assert shop.log == ["+a", "+b", "+c", "-a", "+c", "-b", "+d"]


def test_running_out_of_memory_evicts_idle_variants_before_it_halves_a_batch(shop):
    sizes = []

    def hungry(model, numbers, sizes_named):
        sizes.append(len(numbers))
        if len(shop.alive) + len(numbers) > 3 or 0 in numbers:
            raise MemoryError
        return [model.name] * len(numbers)

    task = shop.task(hungry, batch=4, variant_by="sizes_named")
    shop.use("a", "b", "c")
    assert shop.run(task, *[(n, "c") for n in (1, 2, 3, 4)]) == ["c"] * 4
    assert (shop.log[3:], sizes) == (["-a", "-b"], [4, 4, 4, 2, 2])


def test_one_item_that_fits_nowhere_does_not_shrink_the_cache(shop):
    def greedy(model, size):
        raise MemoryError

    shop.use("a", "b", "c")
    assert isinstance(shop.run(shop.task(greedy, variant_by="size"), ["c"])[0], OutOfMemoryError)
    shop.use("a", "b", "c")
    assert shop.log[3:] == ["-a", "-b", "+a", "+b"]


def test_one_async_call_that_fits_nowhere_does_not_shrink_the_cache_either(process):
    async def greedy(model, size):
        if size == "c":
            raise MemoryError

    task = process.task(greedy, concurrency=2, variant_by="size")
    for _ in range(2):
        *_, last = [model_loop.run_to_end(process.join(task, [name])) for name in "abc"]
        assert isinstance(*last, OutOfMemoryError)
    assert process.log[3:] == ["-a", "-b", "+a", "+b", "-a", "-b"]


@pytest.mark.parametrize("prepare", [None, lambda size, *, model: model.name])
def test_a_batch_waits_for_the_room_that_async_calls_use_and_that_more_of_them_wait_for(
    process, prepare, monkeypatch
):
    async def slowly(model, size):
        for _ in range(50):
            await asyncio.sleep(0)
        return model.name

    monkeypatch.setattr("gpuworkers.variants.cache.ROOM_POLL_SECONDS", 0)  # So that all see room at once.
    streams = process.task(slowly, concurrency=16, variant_by="size")
    plain = process.task(lambda model, size: model.name, variant_by="size", prepare=prepare)
    names = list("abcdefghi")
    ended = process.join(streams, *zip(names))
    process.runner.catch_up()

    assert len(process.alive) == 3
    assert process.run(plain, ["z"]) == ["z"]
    assert model_loop.run_to_end(ended) == names


def test_inline_calls_that_are_awaited_together_wait_for_room_but_not_one_within_another(shop):
    async def slowly(model, size):
        await asyncio.sleep(0.02)
        return model.name

    async def together():
        return await asyncio.gather(*map(task.ainfer, "abcde"))

    task = shop.task(slowly, concurrency=8, variant_by="size")
    assert asyncio.run(together()) == list("abcde")
    nested = shop.task(lambda model, size: nested.infer(size + 1), variant_by="size")
    with pytest.raises(NoRoomError):
        nested.infer(1)


def test_inline_calls_wait_for_one_another_but_never_for_a_block_outside_any_task(shop):
    async def slowly(model, size):
        with shop.net.use("a"):
            await asyncio.sleep(0.02)
        return model.name

    async def together():
        return await asyncio.gather(*map(task.ainfer, "cde"))

    task = shop.task(slowly, concurrency=8, variant_by="size")
    with shop.net.use("a"), shop.net.use("b"):
        assert asyncio.run(together()) == list("cde")
        with shop.net.use("c"), ThreadPoolExecutor(1) as thread:
            for call in (shop.use, lambda name: thread.submit(shop.use, name).result()):
                with pytest.raises(NoRoomError, match=r"'c' is in use with 1.* outside any task"):
                    call("d")
    shop.use("d")


def test_a_block_does_not_wait_for_the_room_of_async_calls_and_names_what_does(process):
    async def until_released(model, size):
        await released.wait()

    @process.task
    def in_a_block(shared):
        with process.net.use("z"):
            pass

    released = asyncio.Event()
    ended = process.join(process.task(until_released, concurrency=3, variant_by="size"), *"abc")
    process.runner.catch_up()
    (error,) = process.run(in_a_block, [])
    released.set()
    model_loop.run_to_end(ended)
    with pytest.raises(NoRoomError, match=r"'a' is in use .* async calls hold them, .* variant_by="):
        raise error


@pytest.mark.parametrize("prepare", [None, lambda size, *, model: 1 / 0])
def test_the_error_of_a_call_does_not_keep_its_variant_on_the_card(process, prepare):
    task = process.task(lambda model, size: 1 / 0, variant_by="size", prepare=prepare)
    errors = [process.run(task, [name])[0] for name in "abcd"]
    assert {type(error) for error in errors} == {ZeroDivisionError}
    assert {each.name for each in process.alive} == {"b", "c", "d"}


def test_each_variant_is_checked_for_its_card_and_its_cap_and_the_hook_needs_no_session(monkeypatch):
    onnxruntime = SimpleNamespace(**runpy.run_path(STANDINS / "cuda_onnxruntime" / "onnxruntime.py"))
    onnxruntime.preload_dlls()
    monkeypatch.setitem(sys.modules, "onnxruntime", onnxruntime)
    monkeypatch.setattr("gpuworkers.model.loading.adapter_for", lambda slot: ADAPTERS["onnxruntime"])
    for name in ("require_pin", "require_threads", "os.register_at_fork"):
        monkeypatch.setattr(f"gpuworkers.model.loading.{name}", lambda **_: None)
    for name in ("gc", "faulthandler"):
        monkeypatch.setattr(f"gpuworkers.model.variants.{name}", mock.Mock())
    gpu, cleaned = Shop().gpu, []
    ort = gpu.model(name="ort", memory="4GiB", framework="onnxruntime")(lambda slot: None)
    providers = {
        "capped": (onnxruntime.CUDA, {"gpu_mem_limit": 1}),
        "uncapped": (onnxruntime.CUDA, {}),
        "slow": (onnxruntime.CPU, {}),
    }

    @ort.variants(memory="3GiB", each="1GiB")
    def session(shared, name):
        yield onnxruntime.InferenceSession(name, [providers[name]])
        cleaned.append(name)

    load_model(
        runtime_of(gpu.app), Slot(name="ort", gpu=None, memory_limit=1, memory_fraction=None, threads=1)
    )
    for name, cause in (("uncapped", "has no memory cap"), ("slow", "would run on the CPU")):
        with pytest.raises(LoadError, match=cause), ort.use(name):
            pass
    with ort.use("capped") as capped:
        assert capped.run() == onnxruntime.CUDA
    assert cleaned == ["uncapped", "slow"]


def test_an_order_of_several_variants_gives_each_call_its_own_and_prepare_too(shop):
    def prepare(text, size, *, model):
        return f"{text} {model.name}", size

    task = shop.task(
        lambda model, texts, sizes: [f"{text} {model.name}" for text in texts],
        batch=8,
        variant_by="sizes",
        prepare=prepare,
    )
    first, broken, second, third = shop.run(task, ("1", "a"), ("2", "broken"), ("3", "b"), ("4", "a"))
    assert (first, second, third) == ("1 a a", "3 b b", "4 a a")
    assert isinstance(broken, LoadError)


def test_an_evicted_variant_that_something_still_holds_is_named(shop, caplog):
    kept = []
    shop.task(lambda model, size: kept.append(model), variant_by="size").infer("leaky")
    shop.use("a", "b", "c")
    assert "'leaky' of net was evicted, but something still refers to it" in caplog.text


@pytest.mark.parametrize(
    "name",
    [
        "",
        "..",
        "../x",
        "a/b",
        "/etc",
        "a\\b",
        "~",
        ".hidden",
        "a..b",
        "-x",
        "hf://x",
        "a\n",
        "é",
        "x" * 65,
        None,
        True,
        1.5,
        b"a",
    ],
)
def test_by_default_a_name_is_a_plain_word(shop, name):
    with pytest.raises(VariantError, match="is not a variant of model 'net'"):
        shop.name_of.infer(name)
    assert shop.log == []


def test_plain_words_numbers_and_members_of_an_enum_are_names(shop):
    shop.use("large-v3", "tiny.en", "A_1")
    assert shop.name_of.infer(7) == "7"
    assert shop.runtime.variants["net"].checked_name(enum.Enum("Size", {"BIG": "big"}, type=str).BIG) == "big"


@pytest.mark.parametrize(
    ("names", "remedy"),
    [(["org/tiny"], "Did you mean 'org/tiny'"), (lambda name: name == "org/tiny", "does not allow")],
)
def test_names_says_otherwise(names, remedy):
    shop = Shop(names=names)
    with inline(shop.gpu):
        shop.use("org/tiny")
        with pytest.raises(VariantError, match=remedy):
            shop.use("org/tin")


def test_what_cannot_work_is_refused_where_it_is_declared():
    shop = Shop()
    other = shop.gpu.model(name="other", memory="1GiB", framework="other")(lambda slot: None)
    for message, declare in {
        "none would fit": lambda: Shop(each="4GiB"),
        "a list such as": lambda: Shop(names="tiny"),
        "Lower the first": lambda: Shop(memory="5GiB").runtime.model("net"),
        "has variants already": lambda: shop.net.variants(memory="1GiB", each="1GiB")(lambda shared, name: 0),
        "and a name": lambda: other.variants(memory="1GiB", each="1GiB")(lambda name: 0),
        "Did you mean 'size'": lambda: shop.task(lambda model, size: 0, variant_by="sise"),
        "needs @other.variants": lambda: shop.gpu.task(model=other, variant_by="x")(lambda model, x: 0),
        "Give size a default": lambda: shop.task(lambda model, *, size: 0, variant_by="size", example=tuple),
        "Remove prepare_threads": lambda: shop.task(
            lambda model, size: 0, variant_by="size", prepare=lambda size, *, model: size, prepare_threads=2
        ),
        "has no variants": lambda: other.use("a"),
    }.items():
        with pytest.raises(ConfigError, match=message):
            declare()
    with pytest.raises(GpuWorkersError, match="one of its own tasks"):
        shop.net.use("a")
