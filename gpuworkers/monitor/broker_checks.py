"""What `doctor` checks of the brokers, and of the place where large values wait."""

import shutil
import tempfile
from collections.abc import Iterator
from typing import Any

from celery.backends.base import DisabledBackend
from celery.backends.redis import RedisBackend
from kombu.exceptions import OperationalError

from ..bridge.support import SUPPORTED_BACKENDS, is_supported_backend, require_supported
from ..bridge.upstream.queues import monitors_channels
from ..broker.connection import Broker
from ..broker.needs import needs_of_monitors, needs_of_queues, needs_of_results, require
from ..broker.server import Server, describe_server
from ..errors import GpuWorkersError
from ..runtime import Runtime
from ..settings.units import GiB, format_size
from .finding import Finding

LITTLE_DISK_BYTES = GiB
CLOCK_TOLERANCE_SECONDS = 1.0


def check_broker(runtime: Runtime) -> Iterator[Finding]:
    try:
        with runtime.connected() as broker:
            offset = broker.clock.measure()
            server = describe_server(broker)
        server.require_recent()
    except GpuWorkersError as error:
        yield Finding("broker", "failed", str(error))
        return
    if server.version is None:
        message = "does not answer INFO. Ask its owner for Redis 6.2+, `appendonly yes` and `noeviction`."
        yield Finding("broker", "warning", f"{broker.address} {message}")
    else:
        yield Finding("broker", "ok", f"Redis {server.version} at {broker.address}.")
        yield _persistence(server)
        yield _eviction(server)
        if broker.has_sentinel:
            yield _failover(server)
    yield _clock(offset)
    yield _commands(runtime, broker)
    try:
        if runtime.has_two_brokers:
            require_supported(runtime.app)
            yield from _apps_broker(runtime.app)
            yield from _priorities(runtime)
        yield from _results(runtime.app.backend)
    except GpuWorkersError as error:
        yield Finding("app", "failed", str(error))


def _commands(runtime: Runtime, broker: Broker) -> Finding:
    app = runtime.app
    try:
        monitors = [] if runtime.has_two_brokers else needs_of_monitors(*monitors_channels(app))
        require(broker.redis.connection_pool, broker.address, needs_of_queues(broker) + monitors)
        if isinstance(backend := app.backend, RedisBackend):
            needs = needs_of_results(backend.task_keyprefix.decode())
            require(backend.client.connection_pool, backend.as_uri(), needs)
    except GpuWorkersError as error:
        return Finding("commands", "failed", str(error))
    return Finding("commands", "ok", "Redis allows the scripts, channels and commands that workers use.")


def _apps_broker(app: Any) -> Iterator[Finding]:
    with app.connection_for_write() as connection:
        address = connection.as_uri()
        try:
            connection.ensure_connection(max_retries=0)
        except (OperationalError, *connection.connection_errors, *connection.channel_errors) as error:
            message = f"Cannot use {address}: {str(error).rstrip('.')}. No GPU worker starts without it."
            yield Finding("app's broker", "failed", f"{message} Check that it is running, and its URL.")
            return
        yield Finding("app's broker", "ok", f"{address} carries ordinary tasks, remote control and events.")


def _priorities(runtime: Runtime) -> Iterator[Finding]:
    if runtime.sender.priorities.are_reversed:
        message = "As on RabbitMQ, a GPU task with a higher `priority` runs first. Those above 9 count as 9."
        yield Finding("priorities", "ok", message)


def _results(backend: Any) -> Iterator[Finding]:
    if isinstance(backend, DisabledBackend):
        message = "The app has no result backend, so `get` and `acall` fail. Set CELERY_RESULT_BACKEND."
        yield Finding("results", "warning", message)
    elif not is_supported_backend(backend):
        message = f"{type(backend).__name__} is not tested with GPU workers. Prefer {SUPPORTED_BACKENDS}."
        yield Finding("results", "warning", message)


def _persistence(server: Server) -> Finding:
    if server.append_only:
        return Finding("persistence", "ok", "The append-only file is on.")
    message = "A restart of Redis loses the tasks sent since its last snapshot. Set `appendonly yes`."
    return Finding("persistence", "warning", message)


def _eviction(server: Server) -> Finding:
    if server.eviction_warning is None:
        return Finding("eviction", "ok", "Redis evicts nothing.")
    # The policy has no effect until there is a limit.
    return Finding("eviction", "failed" if server.memory_limit else "warning", server.eviction_warning)


def _failover(server: Server) -> Finding:
    faults = []
    if not server.needs_a_replica:
        faults.append(
            "A master that has been replaced or cut off goes on taking writes, which are then lost. "
            "Set `min-replicas-to-write 1` on the master and on every replica."
        )
    if (server.replicas or 0) < 2:
        faults.append(
            f"The master's replicas number {server.replicas}. Run two replicas, so that after a failover "
            "the new master has one, and can take writes."
        )
    if faults:
        return Finding("failover", "warning", " ".join(faults))
    return Finding("failover", "ok", f"The master has {server.replicas} replicas, and needs one to write.")


def _clock(offset: float) -> Finding:
    if abs(offset) < CLOCK_TOLERANCE_SECONDS:
        return Finding("clock", "ok", "This host's clock agrees with Redis's.")
    message = (
        f"This host's clock is {abs(offset):.0f} s {'behind' if offset > 0 else 'ahead of'} Redis's, which "
        "decides when a task is due or has expired. A date that is worked out here will be off by that "
        "much. Run NTP on both hosts."
    )
    return Finding("clock", "warning", message)


def check_payloads(runtime: Runtime) -> Finding:
    try:
        folder = runtime.payloads.folder
        if folder is None:
            return Finding("payloads", "ok", "No `payload_dir`, so large values pass through Redis.")
        runtime.payloads.check()
        with tempfile.TemporaryFile(dir=folder, buffering=0) as file:
            file.write(b".")
        free = shutil.disk_usage(folder).free
    except GpuWorkersError as error:
        return Finding("payloads", "failed", str(error))
    except OSError as error:
        message = f"Cannot write in {folder}: {error.strerror}. Mend that, or change `payload_dir`."
        return Finding("payloads", "failed", message)
    message = f"{folder} is writable, with {format_size(free)} free."
    if free < LITTLE_DISK_BYTES:
        return Finding("payloads", "warning", f"{message} Make room there, or change `payload_dir`.")
    return Finding("payloads", "ok", message)
