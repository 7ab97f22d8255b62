"""Fails when Celery or kombu changes something private that gpuworkers overrides or leans on.

When it does, read the new source against our use of it, and then update the fingerprint.
"""

import ast
import hashlib
import inspect
import textwrap

import pytest
from celery.utils.imports import symbol_by_name

FINGERPRINTS = {
    "celery.app.base:Celery._connection": "7eca3d289922",
    "celery.app.base:Celery._get_backend": "bccc5232a84d",
    "celery.app.base:Celery.send_task": "251f11947d89",
    "celery.app.task:Task.signature_from_request": "7cfab090fce4",
    "celery.app.trace:build_tracer": "68300152821e",
    "celery.backends.asynchronous:AsyncBackendMixin._wait_for_pending": "28f63d109833",
    "celery.backends.base:Backend._get_result_meta": "25bfda950069",
    "celery.backends.base:BaseKeyValueStoreBackend._store_result": "e671fce7770b",
    "celery.backends.redis:RedisBackend._set": "34fa5fad31e9",
    "celery.backends.redis:RedisBackend._set_with_state": "f7f37601bdf5",
    "celery.backends.redis:RedisBackend._unpack_chord_result": "26064f72b795",
    "celery.backends.redis:RedisBackend.on_chord_part_return": "f68f443155de",
    "celery.backends.redis:RedisBackend.on_task_call": "ca57bce37aa5",
    "celery.result:AsyncResult._maybe_reraise_parent_error": "797551940c4f",
    "celery.worker.consumer.consumer:Consumer.cancel_active_requests": "886757890667",
    "celery.worker.consumer.consumer:Consumer.ensure_connected": "1cb6659b81e9",
    "celery.worker.consumer.consumer:Consumer.on_close": "cf13f5d7e49c",
    "celery.worker.control:_revoke": "7a79ec6ca2e8",
    "celery.worker.request:Request.__init__": "aec5c174a04f",
    "celery.worker.request:Request.on_failure": "c7edae24c1e3",
    "celery.worker.request:Request.terminate": "6ed442ba30f6",
    "celery.worker.worker:WorkController.setup_queues": "9f23a4f748ac",
    "celery.concurrency.base:BasePool._get_info": "546b3232e209",
    "kombu.transport.redis:Channel._put": "e4ed4fad3b36",
    "kombu.transport.redis:Channel._q_for_pri": "536729269c5b",
    "kombu.transport.virtual.base:Channel._inplace_augment_message": "15fdac90a7f6",
    "celery.backends.base:Backend._call_task_errbacks": "18896a6fbb98",
    "celery.result:AsyncResult._maybe_set_cache": "8195cc4c98ce",
    "celery.worker.request:Request._announce_revoked": "72be2d9fa6a4",
    "kombu.message:Message._decode": "78543440070b",
    "kombu.serialization:SerializerRegistry.loads": "3a39def944d2",
    "kombu.transport.redis:Channel._connparams": "a022ec2c2592",
    "kombu.connection:ConnectionPool.new": "86a161969bc7",
}


def fingerprint(name):
    """Of the code alone: comments, docstrings and layout may change freely."""
    module, _, path = name.partition(":")
    target = symbol_by_name(f"{module}:{path.split('.')[0]}")
    for attribute in path.split(".")[1:]:
        target = getattr(target, attribute)
    tree = ast.parse(textwrap.dedent(inspect.getsource(target)))
    words = [
        str(
            getattr(node, "id", None)
            or getattr(node, "attr", None)
            or getattr(node, "arg", None)
            or type(node).__name__
        )
        for node in ast.walk(tree)
        if not isinstance(node, ast.Expr | ast.Constant)
    ]
    return hashlib.sha256(" ".join(words).encode()).hexdigest()[:12]


@pytest.mark.parametrize("name", FINGERPRINTS)
def test_upstream_is_as_it_was_when_we_read_it(name):
    assert fingerprint(name) == FINGERPRINTS[name]
