"""How many commands a call costs Redis, counting those that its scripts run."""

import itertools

import pytest

from tests.support.waiting import PATIENCE_SECONDS

APP = """
@gpu.model(memory="1GiB", framework="other")
def net(slot):
    pass

@gpu.task(model=net, batch=32)
def echo(model, values):
    return values
"""
CALLS = 60


@pytest.fixture(scope="module")
def pool(shared_site):
    shared_site.redis()
    shared_site.app(APP)
    shared_site.worker("net")
    return shared_site


def commands_of_each(pool, step, times):
    """The names of the commands that Redis ran during each of so many steps, the quietest step first."""
    client = pool.server.client
    step()
    with client.monitor() as monitor:
        for _ in range(times):
            client.echo("step")
            step()
        client.echo("step"), client.echo("end")
        seen = itertools.takewhile("ECHO end".__ne__, (each["command"] for each in monitor.listen()))
        names = " ".join("bell" if ":bell:" in command else command.split()[0] for command in seen)
    return sorted((each.split() for each in names.split("ECHO")[1:-1]), key=len)


@pytest.mark.parametrize(
    "call",
    [lambda echo: echo.infer(1), lambda echo: echo.delay(1).get(PATIENCE_SECONDS)],
    ids=["infer", "delay"],
)
def test_a_lone_call_costs_at_most_24_commands(pool, call):
    """Leases and polls add to the calls that they fall in, so it is one of the quieter calls that counts."""
    commands = commands_of_each(pool, lambda: call(pool.module.echo), CALLS)[CALLS // 4]
    assert "LPUSH" in commands
    assert len(commands) <= 24, commands


def test_a_batch_of_an_imap_costs_at_most_40_commands(pool):
    commands = commands_of_each(pool, lambda: list(pool.module.echo.imap(range(32 * 10))), 5)[0]
    assert commands.count("LPUSH") >= 10 and len(commands) <= 40 * commands.count("LPUSH"), commands
