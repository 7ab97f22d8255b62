"""The lean pipeline against a real Redis."""

import os
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest
import redis

from gpuworkers.broker.pipeline import Connections, Pipeline
from gpuworkers.broker.wire import Wire
from tests.support.waiting import until

WHO = [("CLIENT", "ID")]


@pytest.fixture
def connections(server):
    server.client.flushall()
    pool = redis.ConnectionPool.from_url(server.url, max_connections=16)
    yield Connections(pool, keeps=True)
    pool.disconnect()


@pytest.mark.parametrize("atomic", [False, True])
def test_each_command_has_its_reply(connections, atomic):
    pipeline = Pipeline(connections, atomic=atomic)
    assert pipeline.execute() == []
    assert pipeline.rpush("list", "a", "b").lpop("list").get("nothing").execute() == [2, b"a", None]


@pytest.mark.parametrize("atomic", [False, True])
def test_an_error_is_raised_and_leaves_no_reply_for_the_next_caller(connections, atomic):
    with pytest.raises(redis.ResponseError, match="WRONGTYPE"):
        Pipeline(connections, atomic=atomic).set("text", 1).lpop("text").echo("stale").execute()
    assert connections.round_trip([("ECHO", "fresh")]) == [b"fresh"]


def test_a_refused_transaction_gives_its_cause_and_writes_nothing(connections, server):
    with pytest.raises(redis.ResponseError, match="wrong number of arguments"):
        Pipeline(connections, atomic=True).set("key", 1).execute_command("GET").execute()
    assert not server.client.exists("key")


def test_a_wait_that_times_out_leaves_no_reply_and_uses_up_no_connection(server):
    pool = redis.ConnectionPool.from_url(server.url, max_connections=1, socket_timeout=1)
    connections = Connections(pool, keeps=True)
    with pytest.raises(redis.TimeoutError):
        connections.round_trip([("BLPOP", "empty", 0), ("ECHO", "stale")])
    server.client.rpush("empty", "late")
    assert connections.round_trip([("ECHO", "fresh")]) == [b"fresh"]
    pool.disconnect()


def test_a_connection_is_kept_until_the_server_closes_it(connections, server):
    for _ in range(20):  # More than the pool holds.
        [first] = connections.round_trip(WHO)
        assert connections.round_trip(WHO) == [first]
        server.client.client_kill_filter(_id=first)
        assert connections.round_trip(WHO) != [first]


def test_a_forked_child_leaves_its_parents_connection_alone(connections):
    parents = connections.round_trip(WHO)
    if not (pid := os.fork()):
        try:
            os._exit(connections.round_trip(WHO) == parents)
        finally:
            os._exit(2)
    assert os.waitpid(pid, 0)[1] == 0
    assert connections.round_trip(WHO) == parents


def test_threads_get_their_own_replies(connections):
    words = [str(number).encode() for number in range(400)]
    with ThreadPoolExecutor(8) as threads:
        assert list(threads.map(lambda word: connections.round_trip([("ECHO", word)])[0], words)) == words


@pytest.mark.parametrize(("limit", "left"), [(1, 1), (32, 28)])
def test_after_a_burst_the_pools_other_users_have_connections(server, limit, left):
    pool = redis.ConnectionPool.from_url(server.url, max_connections=limit)
    connections = Connections(pool, keeps=True)
    with ThreadPoolExecutor(limit) as threads:
        waits = [threads.submit(connections.round_trip, [("BLPOP", "gate", 0)]) for _ in range(limit)]
        until(lambda: server.client.info("clients")["blocked_clients"] == limit)
        server.client.rpush("gate", *range(limit))
    assert all(wait.result() for wait in waits)
    assert len({pool.get_connection() for _ in range(left)}) == left
    pool.disconnect()


def test_a_script_runs_once_whether_or_not_redis_knows_it(connections, server):
    script = "return redis.call('INCRBY', KEYS[1], ARGV[1])"
    assert [connections.run(script, ["sum"], [5]) for _ in range(2)] == [5, 10]
    server.client.script_flush()
    assert connections.run(script, ["sum"], [5]) == 15


def test_a_timeout_as_a_connection_is_checked_leaks_none(connections):
    for _ in range(20):  # More than the pool holds.
        connections.round_trip(WHO)
        with (
            mock.patch.object(Wire, "write", side_effect=KeyboardInterrupt),
            pytest.raises(KeyboardInterrupt),
        ):
            connections.round_trip(WHO)
