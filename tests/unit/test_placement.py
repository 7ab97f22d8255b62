import itertools
from dataclasses import replace

from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, precondition, rule

from gpuworkers.scheduling.accounting import Account, Card, Claim, other_programs
from gpuworkers.scheduling.admission import Ticket, admit
from gpuworkers.scheduling.placement import ReplicaSpec, arrange, rank


def account(index, total, *claims):
    return Account(Card(uuid=str(index), index=index, name="card", total=total), claims)


def slot(name, size=4, held=0):
    return Claim(holder=name, name=name, size=size, held=held)


def ranked(*arguments):
    return [each.card.index for each in rank(*arguments)]


def anywhere(name, size, count=1):
    return ReplicaSpec(name, size, frozenset("012"), count)


def arranged(*arguments):
    return ["".join(sorted(cards)) for cards in arrange(*arguments)]


def test_replicas_spread_and_among_cards_that_are_alike_the_tightest_fit_wins():
    cards = [account(0, 24, slot("c")), account(1, 12, slot("a")), account(2, 2)]
    assert (ranked(cards, "a", 4), ranked(cards, "b", 4)) == ([0, 1], [1, 0])


def test_an_idle_card_goes_before_a_busy_one_and_a_slot_that_is_loading_counts_as_busy():
    cards = [account(0, 12, slot("a", held=None)), account(1, 12), account(2, 24, slot("b"), slot("c"))]
    cards[1] = replace(cards[1], card=replace(cards[1].card, utilisation=60))
    assert ranked(cards, "d", 4) == [2, 1, 0]


def test_a_model_takes_the_empty_card_unless_a_large_one_would_then_have_no_room():
    cards = [account(0, 12, slot("a")), account(1, 24)]
    assert [ranked(cards, "b", 4, [anywhere("large", size)])[0] for size in (20, 21, 25)] == [1, 0, 1]
    assert ranked(cards, "b", 4, [anywhere("a", 21)])[0] == 1


def test_three_models_use_both_a_small_and_a_large_card_unless_a_large_model_needs_one():
    cards, three = [account(0, 12), account(1, 24)], [anywhere(name, 3) for name in "abc"]
    assert arranged(cards, three) == ["0", "1", "0"]
    assert arranged(cards, [*three, anywhere("large", 22)]) == ["0", "0", "0", "1"]
    assert arranged(cards, three, [anywhere("large", 22), anywhere("hopeless", 25)]) == ["0", "0", "0"]
    assert arranged(cards, three, [anywhere("large", 20)]) == ["1", "0", "0"]


def test_small_models_leave_two_cards_to_one_that_needs_them():
    cards, wide = [account(0, 12, slot("a")), account(1, 12), account(2, 12)], anywhere("wide", 10, 2)

    assert ranked(cards, "b", 4, [wide])[0] == 0
    assert arranged(cards, [anywhere("b", 4)], [wide]) == ["0"]
    assert arranged(cards, [wide, wide, anywhere("b", 4)]) == ["12", "", "0"]


@settings(max_examples=300)
@given(st.lists(st.integers(1, 12), min_size=1, max_size=3), st.data())
def test_an_arrangement_is_found_whenever_there_is_one(totals, data):
    uuids = [str(index) for index in range(len(totals))]
    allowed, count = st.frozensets(st.sampled_from(uuids), min_size=1), st.sampled_from([1, 1, 1, 2])
    replica = st.builds(ReplicaSpec, st.sampled_from("abc"), st.integers(1, 7), allowed, count)
    replicas = data.draw(st.lists(replica, max_size=6))

    def fits(cards):
        return all(
            sum(each.size for each, its in zip(replicas, cards, strict=True) if uuid in its) <= total
            for uuid, total in zip(uuids, totals, strict=True)
        )

    found = arrange(
        [account(index, total) for index, total in enumerate(totals)],
        replicas,
        data.draw(st.lists(replica, max_size=2)),
    )
    assert fits(found)
    for each, cards in zip(replicas, found, strict=True):
        assert not cards or (len(set(cards)) == each.count and each.cards.issuperset(cards))
    every_way = itertools.product(*(itertools.combinations(each.cards, each.count) for each in replicas))
    assert all(found) == any(map(fits, every_way))


def test_the_report_of_a_process_that_has_just_died_hides_no_other_program():
    dead = Claim(holder="h", name="a", size=6, held=5, others_before=4)
    assert Account(Card(uuid="0", index=0, name="card", total=12, used=4), (dead,)).free == 2


class OneCard(RuleBasedStateMachine):
    """Slots come, load, settle and go, while NVML is late and other programs come and go."""

    TOTAL, HEADROOM = 48, 1

    def __init__(self):
        super().__init__()
        self.claims, self.holds, self.shown = {}, {}, {}
        self.foreign = 0
        self.names = map(str, itertools.count())

    @rule(size=st.integers(1, 20))
    def ask(self, size):
        card = Card(
            uuid="0", index=0, name="card", total=self.TOTAL, used=self.foreign + sum(self.shown.values())
        )
        books = Account(card, tuple(self.claims.values()), self.HEADROOM)
        name = next(self.names)
        admitted = admit(Ticket(holder=name, name=name, size=size, cards=("0",), since=0), [books], [], {})
        true_room = self.TOTAL - self.HEADROOM - self.foreign - books.reserved
        if admitted:
            assert size <= true_room
            self.claims[name] = Claim(holder=name, name=name, size=size, others_before=books.others)
            self.holds[name] = self.shown[name] = 0
        elif all((c.held, c.others_before) == (self.shown[h], self.foreign) for h, c in self.claims.items()):
            assert size > true_room

    @precondition(lambda self: self.claims)
    @rule(data=st.data(), step=st.sampled_from(["grow", "show", "report", "exit"]))
    def advance(self, data, step):
        name = data.draw(st.sampled_from(sorted(self.claims)))
        if step == "grow":
            self.holds[name] = data.draw(st.integers(self.holds[name], self.claims[name].size))
        elif step == "show":
            self.shown[name] = self.holds[name]
        elif step == "report":
            self.claims[name] = replace(self.claims[name], held=self.shown[name])
            others = other_programs(self.foreign + sum(self.shown.values()), list(self.claims.values()))
            self.claims[name] = replace(self.claims[name], others_before=others)
        else:
            del self.claims[name], self.holds[name], self.shown[name]

    @rule(size=st.integers(0, 30))
    def other_programs_change(self, size):
        # While a load settles, NVML's one figure cannot tell a newcomer from that load.
        is_settling = any(claim.held is None for claim in self.claims.values())
        self.foreign = min(size, self.foreign) if is_settling else size


test_no_admission_ever_overcommits_a_card = OneCard.TestCase
test_no_admission_ever_overcommits_a_card.settings = settings(max_examples=150, stateful_step_count=40)
