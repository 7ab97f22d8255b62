"""A `Call`, its frame, and how live calls that are made together are joined."""

import math

import msgspec
import pytest
from celery import Celery
from hypothesis import given
from hypothesis import strategies as st

from gpuworkers import GpuPool
from gpuworkers.calls.call import MOST_CALLS, Call, from_frame, header_of, is_frame, tenant_digest, to_frame
from gpuworkers.calls.event import Event, Kind, Reply, decode_reply
from gpuworkers.client.binding import CallOptions, bind, measure
from gpuworkers.client.gathering import Gatherer, block_of
from gpuworkers.declarations import TaskSpec
from gpuworkers.runtime import runtime_of

MAILBOX = "0123456789abcdef" * 2
CALL = Call(task="embed", mailbox=MAILBOX, first=MOST_CALLS, count=2, rows=[b"a", b"b"])
HEADER_BYTES = len(to_frame(CALL)) - len(msgspec.msgpack.encode(CALL))

calls = st.lists(st.binary(), min_size=1, max_size=9).flatmap(
    lambda rows: st.builds(
        Call,
        task=st.text(),
        mailbox=st.just(MAILBOX),
        first=st.integers(0, 2**63 - 1),
        count=st.just(len(rows)),
        rows=st.just(rows),
        sent=st.floats(0, 1e10),
        timeout=st.floats(0, math.inf),
        priority=st.integers(0, 9),
        tenant=st.just("") | st.text().map(tenant_digest),
        cost=st.floats(0, 1e9),
        bulk=st.booleans(),
        is_whole_batch=st.booleans(),
        streams=st.booleans(),
        attempts=st.fixed_dictionaries({}, optional={"crashes": st.integers(0, 9)}),
        lost_leases=st.integers(0, 255),
        names=st.lists(st.text(), max_size=3).map(tuple),
        keywords=st.binary(),
    )
)


@given(calls)
def test_a_frame_gives_back_its_call_and_its_header_says_whom_to_answer(call):
    frame = to_frame(call)
    assert is_frame(frame)
    assert from_frame(frame) == call
    assert header_of(frame)[1:] == (call.lost_leases, MAILBOX, call.numbers)


@given(calls, st.data())
def test_a_frame_that_is_cut_short_is_refused_in_words(call, data):
    frame = to_frame(call)
    with pytest.raises(ValueError, match="is damaged"):
        from_frame(frame[: data.draw(st.integers(HEADER_BYTES, len(frame) - 1))])


def test_fields_that_a_later_release_adds_are_skipped():
    frame = to_frame(CALL)
    later = msgspec.msgpack.decode(frame[HEADER_BYTES:]) | {"flavour": {"a": [1]}, "attempts": {"naps": 1}}
    assert from_frame(frame[:HEADER_BYTES] + msgspec.msgpack.encode(later)) == CALL
    reply = [[[7, Kind.VALUE, "a", "", 0, "later"]], 0.5, None, "later"]
    assert decode_reply(msgspec.msgpack.encode(reply)) == Reply([Event(7, Kind.VALUE, "a")], 0.5)


def test_a_frame_of_another_format_names_both_and_can_still_be_answered():
    frame = bytearray(to_frame(CALL))
    frame[2] = 9
    with pytest.raises(ValueError, match="in format 9, and this worker reads format 2"):
        from_frame(bytes(frame))
    assert header_of(bytes(frame)) == (9, 0, MAILBOX, CALL.numbers)


@pytest.mark.parametrize("wrong", [{"rows": [b"a"]}, {"mailbox": ""}])
def test_a_frame_that_lacks_a_row_or_its_mailbox_is_refused(wrong):
    with pytest.raises(ValueError, match="lacks its rows or its mailbox"):
        from_frame(to_frame(msgspec.structs.replace(CALL, **wrong)))


@pytest.mark.parametrize(
    "wrong",
    [{"first": -1}, {"first": 2**64 - 1}, {"arity": 10**7}, {"skip": -1}, {"attempts": {"unstored": -9}}],
)
def test_a_frame_with_a_number_out_of_range_is_refused(wrong):
    body = msgspec.msgpack.encode(CALL)
    frame = to_frame(CALL).replace(body, msgspec.msgpack.encode(msgspec.structs.replace(CALL, **wrong)))
    with pytest.raises(ValueError, match="is damaged"):
        from_frame(frame)


def test_the_parts_of_a_call_keep_each_row_with_its_number():
    rows = [bytes([n]) for n in range(5)]
    inline = Call(task="embed", first=10, count=5, rows=rows)
    assert [(part.numbers, part.rows) for part in inline.halves()[1].halves()] == [
        (range(12, 13), rows[2:3]),
        (range(13, 15), rows[3:]),
    ]
    stored = Call(task="embed", first=10, count=5, payload=("id", "redis"))
    assert [(part.first, part.skip) for part in stored.halves()[1].halves()] == [(12, 2), (13, 3)]


def target_of(**options):
    gpu = GpuPool(Celery(broker="memory://", set_as_current=False))
    model = gpu.model(name="net", memory="1GiB", framework="other")(lambda slot: None)
    task = gpu.task(model=model, name="embed", batch=8, **options)(lambda model, texts, *, scale=1: texts)
    return runtime_of(gpu.app).sender.target(task)


def gather(target, values, most_rows=8):
    """The values of each `Call`. Each must be in the row that its number says."""
    gatherer = Gatherer()
    added = [gatherer.add(target, bind(target, CallOptions(), [value], {}), most_rows) for value in values]
    for value, (pending, number) in zip(values, added, strict=True):
        assert msgspec.msgpack.decode(pending.call.rows[number - pending.call.first]) == [value]
        assert block_of(number) == pending.block
    assert all(pending.unanswered == set(pending.call.numbers) for pending in gatherer.gathered)
    assert len({pending.block for pending in gatherer.gathered}) == len(gatherer.gathered)
    return [[msgspec.msgpack.decode(row)[0] for row in pending.call.rows] for pending in gatherer.gathered]


def test_calls_are_joined_in_order_up_to_the_most_rows():
    assert gather(target_of(), range(7), most_rows=3) == [[0, 1, 2], [3, 4, 5], [6]]


def test_a_row_that_is_too_large_to_share_travels_alone(monkeypatch):
    monkeypatch.setattr("gpuworkers.client.gathering.FULL_BYTES", 100)
    assert gather(target_of(), ["a", "b" * 200, "c", "d"]) == [["a"], ["b" * 200], ["c", "d"]]


def test_tenants_do_not_share_a_call():
    assert gather(target_of(fair_by="texts"), "abab") == [["a", "a"], ["b", "b"]]


@pytest.mark.parametrize("batch", [None, 4])
def test_a_tenant_is_found_however_it_is_passed_and_one_that_is_missing_is_refused(batch):
    def tenant(function, *args, **kwargs):
        spec = TaskSpec(name="embed", model="net", function=function, batch=batch, fair_by="user")
        return measure(spec, args, kwargs)[0]

    assert {
        tenant(lambda model, text, user: 0, "a", "ann"),
        tenant(lambda model, text, user: 0, user="ann", text="a"),
        tenant(lambda model, text, user="ann": 0, "a"),
        tenant(lambda model, text, *, user="bob": 0, "a", user="ann"),
        tenant(lambda model, text, *, user="ann": 0, "a"),
    } == {tenant_digest("ann")}
    with pytest.raises(TypeError, match="'user'"):
        tenant(lambda model, text, *, user: 0, "a")


@given(st.lists(st.integers(1, 100), max_size=40))
def test_like_costs_share_a_call_within_its_budget(costs):
    gathered = gather(target_of(cost=lambda value: value, max_cost=100), costs)
    assert sorted(cost for each in gathered for cost in each) == sorted(costs)
    assert all(len(each) * max(each) <= 100 and max(each) < 2 * min(each) for each in gathered)


@pytest.mark.parametrize(
    ("options", "kwargs", "streams"),
    [
        (CallOptions(deadline=5), {"scale": 1}, False),
        (CallOptions(priority=5), {"scale": 1}, False),
        (CallOptions(), {"scale": 1.0}, False),
        (CallOptions(), {"scale": 1}, True),
    ],
)
def test_calls_on_other_terms_are_not_joined(options, kwargs, streams):
    target, gatherer = target_of(), Gatherer()
    for _ in range(2):
        gatherer.add(target, bind(target, CallOptions(), ["a"], {"scale": 1}), 8)
        gatherer.add(target, bind(target, options, ["b"], kwargs, streams=streams), 8)
    assert [pending.call.count for pending in gatherer.gathered] == [2, 2]
