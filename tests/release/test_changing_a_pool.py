"""A worker of the last release knows nothing of `reload` and `drain`, and both commands say so."""

from tests.release.installed import APP, Installed


def test_reload_and_drain_name_the_older_worker_and_leave_it_serving(site, versions):
    site.cards(5)
    site.redis()
    site.app(APP)
    name = site.record(Installed(site, versions["release"]).worker())["name"]

    reload, drain = site.cli("reload", "net"), site.cli("drain", "0")

    assert reload.returncode == 1 and f"{name} cannot reload" in reload.stderr
    assert drain.returncode == 1 and f"is drained, but still holds {name}" in drain.stderr
    site.release("afterwards")
    assert site.module.hold.delay("afterwards").get(60) == str(versions["release"].package)
