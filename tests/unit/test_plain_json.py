"""JSON is written and read as by kombu, whichever coder does the work."""

import json
import math
from datetime import UTC, datetime

import pytest
from celery import Celery
from hypothesis import example, given
from hypothesis import strategies as st
from kombu import serialization
from kombu.exceptions import ContentDisallowed, DecodeError, EncodeError
from kombu.utils import json as kombus

from gpuworkers import GpuPool
from gpuworkers.bridge.upstream.codecs import CeleryMessage, dumps
from gpuworkers.calls.plain_json import read_plain

JSON = "application/json"
TEXTS = st.text(st.characters(exclude_categories=()))
VALUES = st.recursive(
    st.none()
    | st.booleans()
    | st.integers(-(10**40), 10**40)
    | st.floats()
    | TEXTS
    | st.uuids()
    | st.binary(),
    lambda inner: st.lists(inner) | st.dictionaries(TEXTS, inner),
    max_leaves=8,
)


def payload_of(body, accept=(JSON,)):
    return CeleryMessage(body, content_type=JSON, content_encoding="utf-8", accept=accept).payload


@given(VALUES)
@example([2**64, 19627934238380264775, -(2**63) - 1, 5e-324, 1.7976931348623157e308, -0.0, 1e22])
@example([math.nan, -math.inf])
@example({"at": datetime(2030, 1, 2, tzinfo=UTC)})
@example("\ud800")
def test_any_value_is_written_and_read_as_by_kombu(value):
    assert dumps(value, "json") == serialization.dumps(value, "json")
    text = kombus.dumps(value)
    assert repr(payload_of(text)) == repr(payload_of(text.encode())) == repr(kombus.loads(text))


@pytest.mark.parametrize("text", ["[1e999]", '{"a": 1, "a": 2}', "[-0, 1E2, 0.1e-400]", ' ["\\u00e9", "é"] '])
def test_what_other_writers_may_send_is_read_as_by_kombu(text):
    assert repr(payload_of(text.encode())) == repr(kombus.loads(text))


def test_what_celery_writes_for_plain_values_is_not_left_to_kombu():
    body = [[1, "é", 2.5], {"size": None}, {"chord": None}]
    assert read_plain(kombus.dumps(body)) == body


@pytest.mark.parametrize(
    "body", [b"[1,]", b'["\xff"]', b"[" * 100_000, [1]], ids=["comma", "byte", "depth", "list"]
)
def test_an_error_is_kombus(body):
    with pytest.raises(DecodeError):
        payload_of(body)


def test_so_is_that_of_a_value_with_no_form_in_json():
    with pytest.raises(EncodeError, match="set is not JSON serializable"):
        dumps({1}, "json")


def test_json_is_refused_where_the_app_does_not_accept_it():
    with pytest.raises(ContentDisallowed):
        payload_of(b"[1]", accept={"application/x-msgpack"})


@pytest.fixture
def own_codec():
    serialization.register(
        "json", lambda value: json.dumps(["own", value]), lambda text: ["own", json.loads(text)], JSON
    )
    yield
    serialization.register_json()


def test_a_codec_that_the_app_has_registered_is_used_for_messages_and_results(own_codec):
    app = Celery(broker="redis://127.0.0.1:1", backend="redis://127.0.0.1:1", set_as_current=False)
    GpuPool(app)
    assert payload_of(b"[1]") == app.backend.decode(b"[1]") == ["own", [1]]
    assert dumps(1, "json")[2] == app.backend.encode(1) == '["own", 1]'
