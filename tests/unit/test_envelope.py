import os
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays
from kombu.utils import json

from gpuworkers import BrokerError, PayloadError
from gpuworkers.broker.payloads import GRACE_SECONDS, Payloads
from gpuworkers.calls.envelope import Packer, Unpacker, brief, pack_inline


def no_broker():
    raise BrokerError("Redis is away.")


def through_json(value):
    packer = Packer("somewhere")
    text = json.dumps(packer.pack(value))
    return text, Unpacker(lambda *_: b"".join(packer.parts)).unpack(json.loads(text))


leaves = st.none() | st.booleans() | st.integers() | st.text() | st.binary() | st.just(bytes(range(256)) * 80)
keys = st.text() | st.sampled_from(["__gpuworkers__", "__type__", "__value__"])
values = st.recursive(
    leaves, lambda inner: st.lists(inner, max_size=3) | st.dictionaries(keys, inner, max_size=3)
)
dtypes = arrays.scalar_dtypes() | arrays.unicode_string_dtypes() | arrays.array_dtypes(allow_subarrays=True)


@given(values)
def test_plain_values_and_bytes_arrive_as_they_left(value):
    assert through_json(value)[1] == value


@given(arrays.arrays(dtypes, arrays.array_shapes(min_dims=0, min_side=0, max_side=3)))
def test_arrays_arrive_as_they_left_and_can_be_written_to(array):
    back = through_json(array.T)[1]
    assert (back.dtype, back.shape, back.tobytes()) == (array.dtype, array.T.shape, array.T.tobytes())
    assert back.flags.writeable


@pytest.mark.parametrize(
    "value", ["x" * 10**6, [0.5] * 10**5, [b"x" * 4000] * 100], ids=["text", "list", "many"]
)
def test_large_values_stay_out_of_the_message(value):
    text, back = through_json(value)
    assert back == value
    assert len(text) < 40_000


def test_version_1_envelopes_stay_readable():
    stored = [
        {"__gpuworkers__": 1, "type": "bytes", "data": "/wA="},
        {"__gpuworkers__": 1, "type": "path", "path": "/a/b.jpg"},
        {"__gpuworkers__": 1, "type": "scalar", "dtype": "<i2", "shape": [], "data": "BwA="},
        {
            "__gpuworkers__": 1,
            "type": "array",
            "dtype": "|u1",
            "shape": [2],
            "payload": "p",
            "where": "w",
            "span": [1, 2],
        },
    ]
    data, path, scalar, array = Unpacker(lambda *_: b"abc").unpack(stored)
    assert (data, path, scalar, array.tolist()) == (b"\xff\0", Path("/a/b.jpg"), np.int16(7), [98, 99])


@pytest.mark.parametrize(
    "envelope",
    [
        {"__gpuworkers__": 2},
        {"__gpuworkers__": 3, "type": "path", "path": "/a"},
        {"__gpuworkers__": 1},
        {"__gpuworkers__": 1, "type": "array", "dtype": "O", "shape": [1], "data": "AAAAAAAAAAA="},
        {"__gpuworkers__": 1, "type": "bytes", "payload": "../secret", "where": "/", "span": [0, 9]},
    ],
)
def test_an_envelope_that_cannot_be_trusted_is_refused(envelope):
    with pytest.raises(PayloadError):
        Payloads(None, no_broker).unpack(envelope)


def test_what_needs_pickle_or_is_too_large_for_a_later_step_is_refused():
    with pytest.raises(PayloadError, match="without pickle"):
        Packer(None).pack(np.array([{}]))
    with pytest.raises(PayloadError, match="16 MiB"):
        pack_inline([{"args": [np.zeros(17 * 2**20, "uint8")]}])


def test_an_ordinary_tasks_arguments_are_left_alone():
    args = ([1, b"bytes", {"a": (np.float64(2),)}], "text")
    assert Packer("somewhere", native=True).pack(args) is args


def test_a_file_lasts_its_time_and_a_grace_period_after_release(tmp_path, monkeypatch):
    payloads, now = Payloads(tmp_path, no_broker), time.time()
    monkeypatch.setattr(time, "time", lambda: now)

    def stored(seconds):
        packer = payloads.packer()
        packer.pack(os.urandom(50_000))
        packer.payload.seconds = seconds
        payloads.store(packer.payload)
        return packer.payload.reference

    def left_after(seconds):
        monkeypatch.setattr(time, "time", lambda: now + seconds)
        payloads.sweep()
        return {path.stem for path in tmp_path.glob("*.payload")}

    waiting, released = stored(3600), stored(3600)
    payloads.keep([released], GRACE_SECONDS)
    assert left_after(GRACE_SECONDS - 5) == {waiting[0], released[0]}
    assert left_after(GRACE_SECONDS + 5) == {waiting[0]}
    assert not left_after(3610)


def test_a_brief_repr_names_large_values():
    assert (
        brief((np.zeros((2, 3), "float32"), bytes(99), {"a": [1]}))
        == "(<float32 array (2, 3)>, <99 bytes>, {'a': [1]})"
    )
    assert len(brief(list(range(10**5)))) < 1100


class Metres(np.ndarray):
    pass


def with_a_unit():
    array = np.ones(2).view(Metres)
    array.unit = "m"
    return array


@pytest.mark.parametrize(
    "value",
    [
        np.ma.array([[1, 2], [3, 4]], mask=[[0, 1], [0, 0]], fill_value=9, hard_mask=True).T,
        np.ma.array([1.5, 2.5]),
        np.ma.array([1, 2], "uint8", mask=[0, 1]),
        np.ma.array([(1, 2.0)], [("a", "i4"), ("b", "f8")], mask=[(0, 1)]),
        np.ma.masked,
        np.ones((2, 2)).view(np.matrix),
        {"__gpuworkers__": 1, "type": "path", "path": "/a"},
        {"__type__": "decimal", "__value__": "1"},
    ],
    ids=lambda value: type(value).__name__,
)
def test_what_version_1_would_misread_arrives_whole_under_version_2(value):
    text, back = through_json(value)
    assert (type(back), repr(back)) == (type(value), repr(value))
    assert getattr(back, "hardmask", None) == getattr(value, "hardmask", None)
    assert json.loads(text)["__gpuworkers__"] == 2


def test_what_version_1_can_carry_is_still_written_as_version_1(tmp_path):
    mapped = np.memmap(tmp_path / "file", "uint8", "w+", shape=2)
    for value in (b"x", Path("/a"), np.int8(1), np.ones(2), mapped, np.ones(2).view(Metres), "x" * 10**6):
        assert json.loads(through_json(value)[0])["__gpuworkers__"] == 1
    plain = {"__type__": 1, "__value__": 2, "more": 3}
    assert Packer(None).pack(plain) is plain


@pytest.mark.parametrize(
    ("value", "words"),
    [
        (with_a_unit(), "Metres.*numpy.asarray"),
        ({1: "a", "1": "b"}, "same key"),
        ({np.int64(1): "a", "1": "b"}, "same key"),
    ],
    ids=["an array with a unit", "keys that collide", "NumPy keys that collide"],
)
def test_what_would_lose_its_meaning_is_refused(value, words):
    with pytest.raises(PayloadError, match=words):
        Packer(None).pack(value)


def test_a_payload_that_was_cut_short_is_an_error_and_not_a_shorter_value():
    packer = Packer("somewhere")
    packed = packer.pack(bytes(50_000))
    with pytest.raises(PayloadError, match="cut short"):
        Unpacker(lambda *_: packer.parts[0][:-1]).unpack(packed)


TENSORS = {
    "torch": "t = torch.tensor(ROWS, requires_grad=True); both = [t, t.bfloat16()]",
    "jax": "t = jax.numpy.array(ROWS); both = [t, t.astype('bfloat16')]",
    "tensorflow": "t = tensorflow.Variable(ROWS); both = [t, tensorflow.cast(t, 'bfloat16')]",
}


@pytest.mark.slow
@pytest.mark.parametrize("framework", TENSORS)
def test_a_frameworks_tensor_becomes_an_array(framework):
    script = f"""if True:
        import sys
        from gpuworkers.calls.envelope import Packer, Unpacker
        assert "{framework}" not in sys.modules
        import {framework}
        ROWS = [[1.5, 2.0]]
        {TENSORS[framework]}
        for back in Unpacker(None).unpack(Packer(None).pack(both)):
            print(type(back).__name__, back.dtype, back.tolist())
    """
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert done.stdout.splitlines() == ["ndarray float32 [[1.5, 2.0]]"] * 2, done.stderr


def test_only_the_configured_folder_is_read_touched_or_emptied(tmp_path):
    name, elsewhere, own = "ab" * 16, tmp_path / "elsewhere", tmp_path / "own"
    elsewhere.mkdir()
    own.mkdir()
    file = elsewhere / f"{name}.payload"
    file.write_bytes(b"secret")
    written = file.stat().st_mtime_ns
    envelope = {
        "__gpuworkers__": 1,
        "type": "bytes",
        "payload": name,
        "where": str(elsewhere),
        "span": [0, 6],
    }
    for payloads in (Payloads(None, no_broker), Payloads(own, no_broker)):
        with pytest.raises(PayloadError, match="payload_dir"):
            payloads.unpack(envelope)
        for seconds in (3600, 0):
            payloads.keep([[name, str(elsewhere)]], seconds)
        assert file.stat().st_mtime_ns == written


@pytest.mark.parametrize("reference", [7, "text", [], [1, 2], ["a", "b", "c"], {"a": 1}, ["../a", "redis"]])
def test_a_header_that_names_no_payload_releases_nothing(tmp_path, reference):
    kept = tmp_path / f"{'ab' * 16}.payload"
    kept.touch()
    Payloads(tmp_path, no_broker).keep([reference], 0)
    assert kept.exists()
