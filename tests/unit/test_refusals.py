"""A refusal names what holds the memory, and only the remedies that would help."""

import re

import pytest
from hypothesis import given
from hypothesis import strategies as st

from gpuworkers.scheduling.accounting import Account, Card, Claim, no_room
from gpuworkers.settings.units import GiB, MiB


def card(gib, *, others=0, jobs=(), **models):
    claims = [Claim(holder=name, name=name, size=size * GiB, held=0) for name, size in models.items()]
    claims += [Claim(holder=name, name=name, size=size * GiB, held=0, job=True) for name, size in jobs]
    return Account(Card(uuid="GPU-a", index=0, name="", total=gib * GiB, used=others * GiB), tuple(claims))


@pytest.mark.parametrize(
    ("accounts", "count", "advice"),
    [
        ([card(4), card(3)], 1, "Lower `memory` to 3072MiB, or use a larger card."),
        ([card(1)], 1, "Use a larger card."),
        ([card(24), card(4)], 2, "Lower `memory` to 3072MiB, or use larger cards."),
        ([card(24)], 2, "Ask for 1, or grant this process more cards."),
        ([card(8, others=7)], 1, "Stop the other programs, which `nvidia-smi` lists, or add a card."),
        ([card(8, net=6, others=1)], 1, "Run fewer replicas of net, or add a card."),
        ([card(8, jobs=[("train.py", 7)])], 1, "Wait for train.py to end, or add a card."),
        (
            [card(8, ocr=5), card(2, others=1)],
            1,
            "Lower `memory` to 2048MiB, or stop ocr or give it an `idle_timeout`, or add a card.",
        ),
        (
            [card(8, others=4, jobs=[("train.py", 4)])],
            1,
            "Wait for train.py to end and stop the other programs, which `nvidia-smi` lists, or add a card.",
        ),
    ],
)
def test_the_remedy_fits_what_holds_the_memory(accounts, count, advice):
    refusal = no_room("net", 5 * GiB, GiB, accounts, count)
    assert refusal.endswith(f"{accounts[-1].sums()}. {advice}")


@given(
    st.lists(st.tuples(st.integers(8, 40), st.integers(0, 6)), min_size=1, max_size=4), st.integers(0, GiB)
)
def test_the_memory_that_a_refusal_offers_is_the_most_that_would_be_admitted(cards, overhead):
    accounts = [card(40, others=40 - left, ocr=taken) for left, taken in cards]
    offer = re.search(r"`memory` to (\d+)MiB", no_room("net", 40 * GiB - overhead, overhead, accounts))
    assert 0 <= max(each.free for each in accounts) - overhead - int(offer[1]) * MiB < MiB
