"""A Redis with an ACL, in cluster mode, or with commands taken away: `doctor` tries what a worker needs."""

import re

import pytest

from gpuworkers.monitor.broker_checks import check_broker
from tests.support.waiting import PATIENCE_SECONDS, free_port, until

APP = """
@gpu.model(memory="1GiB", framework="other")
def net(slot):
    pass

@gpu.task(model=net)
def echo(model, value):
    return value
"""
HASH_TAG = """
app.conf.broker_transport_options = app.conf.result_backend_transport_options = {"global_keyprefix": "{gpu}"}
"""


def verdict(site):
    finding = next(each for each in check_broker(site.runtime) if each.check == "commands")
    return f"{finding.result}: {finding.message}"


def as_user(site, rules, *variables):
    server = site.redis()
    server.client.execute_command(
        "ACL", "SETUSER", "shop", "on", ">hunter2", "~*", "&*", "+@all", *rules.split()
    )
    site.env |= dict.fromkeys(variables, server.url.replace("//", "//shop:hunter2@"))
    site.app(APP)
    return server.client


def cluster(site):
    client = site.redis("--cluster-enabled", "yes", "--cluster-port", str(free_port()), fresh=True).client
    client.execute_command("CLUSTER", "ADDSLOTS", *range(16384))
    until(lambda: client.cluster("INFO")["cluster_state"] == "ok")
    client.set("{gpu}gpuworkers:1:pulse", 0)


@pytest.mark.parametrize(
    ("rules", "user_of", "lacking"),
    [
        ("-@scripting", "SHOP_BROKER", "scripts"),
        ("-@scripting", "SHOP_BACKEND", "scripts"),
        ("resetchannels", "SHOP_BROKER", "remote control"),
        ("-@pubsub", "SHOP_BROKER", "events"),
        ("resetchannels", "SHOP_BACKEND", "channels"),
        ("-@blocking -@stream", "SHOP_BROKER", "blocking reads; streams"),
        ("-blpop", "SHOP_BROKER", "blocking reads"),
        ("-@transaction", "SHOP_BROKER", "transactions"),
        ("resetkeys ~gpuworkers:*", "SHOP_BROKER", "its keys"),
    ],
)
def test_what_an_acl_forbids_is_named_with_rules_that_mend_it(site, rules, user_of, lacking):
    client = as_user(site, rules, user_of)
    found = verdict(site)
    assert found.startswith("failed") and lacking in found and "hunter2" not in found

    client.execute_command("ACL", "SETUSER", "shop", *re.search("Add `(.*)`", found)[1].split())
    assert verdict(site).startswith("ok")


def test_an_acl_that_forbids_only_what_is_dangerous_passes_and_nothing_is_left_behind(site):
    client = as_user(site, "-@dangerous", "SHOP_BROKER", "SHOP_BACKEND")
    before = client.keys()
    assert verdict(site).startswith("ok")
    assert client.keys() == before


@pytest.mark.parametrize("is_the_apps_broker", [True, False])
def test_only_the_apps_broker_needs_psubscribe_which_elasticache_serverless_lacks(site, is_the_apps_broker):
    server = site.redis("--rename-command", "PSUBSCRIBE", "")
    if not is_the_apps_broker:
        site.env |= {"SHOP_BROKER": "memory://", "GPUWORKERS_BROKER_URL": server.url}
    site.app(APP)
    assert re.match("failed: .* PSUBSCRIBE" if is_the_apps_broker else "ok", verdict(site))


@pytest.mark.slow
def test_cluster_mode_fails_with_the_remedy_in_doctor_and_in_a_worker(site):
    cluster(site)
    site.app(APP)
    worker = site.start_worker("net")
    assert re.match("failed: .* cluster mode.*global_keyprefix", verdict(site))
    assert worker.wait() != 0
    assert re.search("Error: .* cluster mode.*global_keyprefix", worker.output)


@pytest.mark.slow
def test_a_cluster_of_one_shard_serves_once_all_keys_have_one_hash_tag(site):
    cluster(site)
    shop = site.app(APP + HASH_TAG)
    assert verdict(site).startswith("ok")
    site.worker("net")
    assert shop.echo.apply_async([bytes(100_000)], priority=1).get(PATIENCE_SECONDS) == bytes(100_000)
    assert shop.echo.infer(2) == 2
