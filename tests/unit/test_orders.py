"""Which way an order takes to the model process: in its token, or by the thread that reads ahead."""

from unittest.mock import Mock

import pytest

from gpuworkers.calls.call import Call
from gpuworkers.model.protocol import TOKEN, TOKEN_BYTES, unframe
from gpuworkers.worker.delivery import Delivery
from gpuworkers.worker.engine import _order
from gpuworkers.worker.process import ModelProcess


def delivery(tag="tag", *, row=b"row", payload=None, **fields):
    return Delivery(tag=tag, name="task", call=Call(task="task", rows=[row], payload=payload), **fields)


@pytest.mark.parametrize(
    ("deliveries", "is_running", "is_in_the_token"),
    [
        ([delivery()], True, True),
        ([delivery("a"), delivery("b")], True, False),
        ([delivery(items=2)], True, False),
        ([delivery(prepares=True)], True, False),
        ([delivery(payload=("id", "redis"))], True, False),
        ([delivery("a", prepares=True), delivery("b", prepares=True)], False, True),
        ([delivery(row=bytes(TOKEN_BYTES))], False, False),
    ],
    ids=["one call", "a batch", "two items", "prepare", "a payload", "an idle process", "a large call"],
)
def test_an_order_is_read_ahead_only_if_that_gains_something(deliveries, is_running, is_in_the_token):
    process = Mock(_is_running=is_running)
    ModelProcess.submit(process, _order(7, deliveries))

    (token,) = process._token_in.send.call_args.args
    assert TOKEN.unpack_from(token) == (7, not is_running)
    assert process._send.called != is_in_the_token == (len(token) > TOKEN.size)
    framed = token[TOKEN.size :] or process._send.call_args.args[0]
    (order,) = unframe(bytearray(framed))
    assert [*order.calls] == [each.tag for each in deliveries]
