import json
import os
import time
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

from gpuworkers import PayloadError
from gpuworkers.broker.payloads import GRACE_SECONDS, Payloads
from gpuworkers.values.envelope import Packer, Unpacker, brief, pack_inline


def through_json(value):
    packer = Packer("somewhere")
    text = json.dumps(packer.pack(value))
    return text, Unpacker(lambda *_: b"".join(packer.parts)).unpack(json.loads(text))


leaves = st.none() | st.booleans() | st.integers() | st.text() | st.binary() | st.just(bytes(range(256)) * 80)
values = st.recursive(
    leaves, lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(), inner, max_size=3)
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
        {"__gpuworkers__": 1},
        {"__gpuworkers__": 1, "type": "array", "dtype": "O", "shape": [1], "data": "AAAAAAAAAAA="},
        {"__gpuworkers__": 1, "type": "bytes", "payload": "../secret", "where": "/", "span": [0, 9]},
    ],
)
def test_an_envelope_that_cannot_be_trusted_is_refused(envelope):
    with pytest.raises(PayloadError):
        Payloads(None, broker=None).unpack(envelope)


def test_what_needs_pickle_or_is_too_large_for_a_later_step_is_refused():
    with pytest.raises(PayloadError, match="without pickle"):
        Packer(None).pack(np.array([{}]))
    with pytest.raises(PayloadError, match="16 MiB"):
        pack_inline([{"args": [np.zeros(17 * 2**20, "uint8")]}])


def test_an_ordinary_tasks_arguments_are_left_alone():
    args = ([1, b"bytes", {"a": (np.float64(2),)}], "text")
    assert Packer("somewhere", native=True).pack(args) is args


def test_a_file_lasts_its_time_and_a_grace_period_after_release(tmp_path, monkeypatch):
    payloads, now = Payloads(tmp_path, broker=None), time.time()

    def stored(seconds):
        packer = payloads.packer()
        packer.pack(os.urandom(50_000))
        return payloads.store(packer, seconds)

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
