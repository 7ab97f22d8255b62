"""Where slots go around a drained card or during a reload, and how a card is named."""

import socket

import pytest

from gpuworkers.broker.drains import _read, drained_cards
from gpuworkers.errors import ConfigError
from gpuworkers.fleet.drain import _choose
from gpuworkers.fleet.plan import make_plan
from gpuworkers.scheduling.accounting import Account, Card, Claim
from gpuworkers.scheduling.admission import Resident, Ticket, admit, evict
from gpuworkers.scheduling.draining import WorkerCards, stranded
from gpuworkers.scheduling.reloading import in_place, spare_cards
from gpuworkers.settings.schema import model_settings

GiB = 2**30
BOTH = frozenset("AB")
STORED = (
    b'{"version": 1, "cards": {"A": {"host": "lab", "since": 1.5, "card": {"uuid": "A", "index": 0, '
    b'"name": "Card", "total": 8, "used": 0, "utilisation": null, "pin": null}}}}'
)


def card(uuid, index=None):
    return Card(uuid=uuid, index="ABC".index(uuid) if index is None else index, name="Card", total=10 * GiB)


def account(uuid, *slots, drained=False):
    claims = [
        Claim(holder=f"{name}{n}", name=name, size=gib * GiB, held=0) for n, (name, gib) in enumerate(slots)
    ]
    return Account(card(uuid), tuple(claims), drained=drained)


def worker(model, gib, on, allowed=BOTH, **more):
    return WorkerCards(
        model=model, size=gib * GiB, cards=frozenset(on or ""), allowed=frozenset(allowed), **more
    )


def test_nothing_is_admitted_to_a_drained_card_nor_parked_to_make_room_on_it():
    ticket = Ticket(holder="new", name="new", size=4 * GiB, cards=("A", "B"), since=0, prefer="A")
    residents = {"idle0": Resident(loaded_for=60, load_seconds=1, idle_for=60, spare=1)}

    assert admit(ticket, [account("A", drained=True), account("B")], [], {}) == [account("B")]
    assert evict(ticket, [account("A", ("idle", 8))], [], residents) == ["idle0"]
    assert evict(ticket, [account("A", ("idle", 8), drained=True)], [], residents) == []


@pytest.mark.parametrize(
    ("replicas", "drained", "cards", "is_short"),
    [
        (2, "A", ["B", "B"], False),
        (3, "A", ["B", "B"], True),
        ("per-gpu", "A", ["B"], False),
        ("per-gpu", "AB", [], True),
    ],
)
def test_a_plan_leaves_drained_cards_empty(replicas, drained, cards, is_short):
    model = model_settings(
        "net", {"framework": "other", "memory": 4 * GiB, "overhead": 0}, {"replicas": replicas}
    )
    accounts = [account(uuid, drained=uuid in drained) for uuid in "AB"]

    plan = make_plan([model], accounts, {"net": ["A", "B"]}, {})

    assert [each.cards for each in plan.placements] == [(card,) for card in cards]
    assert [(each.drained, "--undo" in each.reason) for each in plan.shortfalls] == [(True, True)] * is_short


@pytest.mark.parametrize(
    ("workers", "other", "models"),
    [
        ([worker("a", 4, "A")], account("B"), []),
        ([worker("a", 4, "A", allowed="A")], account("B"), ["a"]),
        ([worker("a", 4, "A")], account("B", drained=True), ["a"]),
        ([worker("a", 6, "A"), worker("a", 6, "B")], account("B", ("a", 6)), []),
        ([worker("a", 4, "A"), worker("b", 8, "B")], account("B", ("b", 8)), ["a"]),
        ([worker("a", 4, "A"), worker("b", 8, "B", parkable=True)], account("B", ("b", 8)), []),
        ([worker("a", 4, "A"), worker("b", 5, "A")], account("B", ("job", 4)), ["a"]),
        ([worker("a", 4, None, allowed="A", parkable=True)], account("B"), ["a"]),
        ([worker("a", 6, "AB", count=2)], account("B", ("a", 6)), ["a"]),
        ([worker("a", 4, "A", allowed="A"), worker("a", 4, None, allowed="")], account("B"), []),
    ],
)
def test_a_model_is_stranded_only_with_no_replica_and_no_room_elsewhere(workers, other, models):
    assert stranded(workers, [account("A"), other], frozenset("A")) == models


def test_a_replica_on_two_cards_may_stay_on_one_of_them_but_not_span_two_hosts():
    accounts = [account("A", ("a", 8)), account("B", ("a", 8)), account("C")]
    here, elsewhere = (worker("a", 8, "AB", allowed, count=2) for allowed in ("ABC", "AB"))

    assert stranded([here], accounts, frozenset("A")) == []
    assert stranded([elsewhere, worker("a", 8, None, "C", count=2)], accounts, frozenset("A")) == ["a"]


def test_a_reload_keeps_replicas_spread_out_and_a_drain_does_not_have_to():
    accounts = [account("A", ("net", 4)), account("B", ("net", 4))]

    assert spare_cards(accounts, "net", ["A"], moving=False) == ["A"]
    assert spare_cards([accounts[0], account("B")], "net", ["A"], moving=False) == ["A", "B"]
    assert spare_cards([account("A", drained=True), accounts[1]], "net", ["A"], moving=True) == ["B"]


def test_a_new_version_must_fit_for_all_of_a_cards_replicas():
    assert in_place(account("A", ("net", 2), ("net", 2), ("other", 1)), "net", 6 * GiB).free == 3 * GiB


def test_an_index_means_this_hosts_card_and_otherwise_must_name_only_one():
    here, slices = socket.gethostname(), [card("MIG-1", 1), card("MIG-2", 1)]
    known = [
        (here, card("GPU-a", 0)),
        ("x", card("GPU-b", 0)),
        ("x", card("GPU-c", 2)),
        ("y", card("GPU-d", 2)),
    ]
    known += [("y", each) for each in slices]

    assert _choose("0", None, known) == (here, [card("GPU-a", 0)])
    assert _choose("0", "x", known) == _choose("GPU-b", None, known) == ("x", [card("GPU-b", 0)])
    assert (_choose("1", None, known), _choose("MIG-2", None, known)) == (("y", slices), ("y", slices[1:]))
    for name, host, words in [
        ("2", None, "Give --host"),
        ("GPU", None, "could be"),
        ("0", "z", "Choose from"),
    ]:
        with pytest.raises(ConfigError, match=words):
            _choose(name, host, known)


def test_stored_drains_open_and_those_of_a_newer_release_are_obeyed_but_not_rewritten():
    newer = STORED.replace(b'"version": 1', b'"version": 2')

    assert (_read(STORED)["A"].host, drained_cards(newer)) == ("lab", {"A"})
    with pytest.raises(ConfigError, match="Upgrade"):
        _read(newer)
