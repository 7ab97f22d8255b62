"""Only a wait that can never end is a deadlock."""

from dataclasses import replace

from gpuworkers.scheduling.deadlocks import WorkerWaits, find_deadlocks
from gpuworkers.scheduling.progress import StallClock


def serving(name, size=0, cards="", **waits):
    return WorkerWaits(id=name, model=name[0], size=size, cards=cards, waits=waits)


def refused(name, size, *cards):
    return WorkerWaits(id=name, model=name[0], size=size, has_slot=False, refused=cards)


def cycles(*workers):
    return [[each.id for each in found.cycle] for found in find_deadlocks(workers, {"0": 12, "1": 12})]


def test_of_two_that_wait_for_each_other_the_one_that_has_waited_longest_gives_up():
    assert cycles(serving("a", b=2), serving("b", a=1)) == [["b", "a"]]


def test_one_that_only_waits_behind_a_cycle_is_spared():
    assert cycles(serving("c", a=0), serving("a", b=1), serving("b", a=2)) == [["a", "b"]]


def test_async_calls_are_stuck_only_if_no_model_that_they_wait_for_can_free_a_place():
    waiting, others = serving("a", b=1, c=1), (serving("b", a=2), serving("c"))
    assert cycles(waiting, *others) == [["a", "b"]]
    assert cycles(replace(waiting, takes_turns=True), *others) == []
    assert cycles(replace(serving("a", b=1), takes_turns=True), *others) == [["a", "b"]]


def test_a_line_of_waits_is_no_deadlock_and_nor_is_a_cycle_with_a_free_replica():
    assert cycles(serving("a", b=1), serving("b", c=2), serving("c")) == []
    assert cycles(serving("a1", b=1), serving("a2"), serving("b", a=2)) == []
    assert cycles(serving("a", b=1)) == []


def test_a_model_that_cannot_fit_beside_its_caller_is_a_deadlock():
    assert cycles(serving("a", 8, "0", b=1), refused("b", 8, "0")) == [["a"]]


def test_room_that_a_neighbour_will_give_up_is_waited_for_if_it_is_enough():
    caller, neighbour = serving("a", 4, "0", b=1), replace(serving("n", 4, "0"), may_leave=True)
    assert cycles(caller, neighbour, refused("b", 8, "0")) == []
    assert cycles(caller, neighbour, refused("b", 9, "0")) == [["a"]]
    assert cycles(caller, replace(neighbour, may_leave=False), refused("b", 8, "0")) == [["a"]]
    assert cycles(caller, replace(neighbour, cards="1"), refused("b", 9, "0", "1")) == []


def test_a_model_that_needs_two_cards_must_find_room_on_both():
    wide, neighbour = replace(refused("b", 8, "0", "1"), count=2), serving("n", 8, "1")

    assert cycles(serving("a", 8, "0", b=1), replace(neighbour, may_leave=True), wide) == [["a"]]
    assert cycles(serving("a", 4, "0", b=1), replace(neighbour, may_leave=True), wide) == []
    assert cycles(serving("a", 8, "01", b=1), refused("b", 8, "1")) == [["a"]]


def test_a_stall_counts_from_the_last_progress_and_only_while_calls_wait():
    clock = StallClock()
    looks = [
        (0, "a", False),
        (5, "a", False),
        (6, "b", False),
        (8, "b", False),
        (9, "b", True),
        (20, "b", False),
    ]
    assert [clock.stalled_for(now, marks, is_excused=e) for now, marks, e in looks] == [0, 5, 0, 2, 0, 0]
