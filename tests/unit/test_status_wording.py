"""Why work waits, and how `status` reads in a narrow terminal."""

import pytest
from rich.console import Console

from gpuworkers.broker.keys import side_queue
from gpuworkers.broker.records import Holder
from gpuworkers.broker.registry import Backlog, Note, RefusedSlot
from gpuworkers.monitor.columns import Columns
from gpuworkers.monitor.reasons import Situation, why_waiting
from gpuworkers.scheduling.accounting import Account, Card, Claim
from gpuworkers.worker.delivery import throttled
from tests.support.cards import GiB

SLOT = RefusedSlot(memory=4 * GiB, overhead=GiB, cards=("GPU-0", "GPU-1"))
LIMITED, NEWER = side_queue("gpu.net", throttled("shop.send mail")), side_queue("gpu.net", "code:12ab")


def account(held_by=None, index=0):
    claims = (Claim(holder="h", name=held_by, size=6 * GiB),) if held_by else ()
    return Account(Card(uuid=f"GPU-{index}", index=index, name="Card", total=8 * GiB), claims)


def with_no_worker(text, refused, *cards):
    note = Note(text, 14 * 60, refused)
    return why_waiting(Situation("net", [], Backlog({"gpu.net": 1}, 0, 0), note, cards))


@pytest.mark.parametrize(
    ("state", "queues", "reason"),
    [
        ("busy", {"gpu.net": 9}, "Its workers are busy."),
        ("ready", {LIMITED: 9}, "The rate limit of shop.send mail holds back 9."),
        ("busy", {LIMITED: 9}, "The rate limit of shop.send mail holds back 9."),
        (
            "busy",
            {LIMITED: 9, "gpu.net": 1},
            "The rate limit of shop.send mail holds back 9. Its workers are busy.",
        ),
        ("ready", {NEWER: 2}, "Only some workers have the code for 2 of them."),
        ("ready", {}, None),
    ],
)
def test_a_backlog_is_put_down_to_what_holds_it_back(state, queues, reason):
    place = {"kind": "worker", "name": "w", "host": "lab", "pid": 1, "queue": "gpu.net@0"}
    workers = [Holder(**place, state=state, side_queues=(LIMITED, NEWER))] * 2
    assert why_waiting(Situation("net", workers, Backlog(queues, 0, 0), None, [])) == reason


def test_the_sums_of_an_old_refusal_are_done_again_for_the_same_cards():
    full, elsewhere = account("new job"), account(index=2)
    still_full = with_no_worker("Old sums.", SLOT, full, account("new job", index=1), elsewhere)
    assert "14 minutes ago. Now net needs 5 GiB" in still_full
    assert "new job 6 GiB" in still_full and "Old sums" not in still_full
    assert "There is room now" in with_no_worker("Old sums.", SLOT, full, account(index=1))


@pytest.mark.parametrize("seen", [[], [account("new job")], [account(index=2)]])
def test_a_refusal_on_cards_that_cannot_all_be_seen_is_given_with_its_age(seen):
    assert with_no_worker("Old sums.", SLOT, *seen) == "No worker for this model. 14 minutes ago: Old sums."


def test_any_other_cause_is_given_with_its_age():
    note = "Its last worker, on lab, stopped: weights.bin is missing"
    assert with_no_worker(note, None, account()).endswith(f"14 minutes ago: {note}")


def shown(view, width):
    console = Console(width=width)
    with console.capture() as captured:
        console.print(view)
    return captured.get()


@pytest.mark.parametrize("width", [60, 80, 200])
def test_columns_that_do_not_fit_go_on_below_and_every_cell_stays_whole(width):
    name = "transcriber-1a2b@gpu-host-17.example"
    cells = [f"the-value-{number}" for number in range(9)]
    text = shown(Columns(["Worker", *(f"Column {n}" for n in range(9))], [[name, *cells]]), width)
    assert all(text.count(cell) == 1 for cell in cells)
    assert all(line.startswith(name) for line in text.splitlines() if "the-value" in line)
    assert (text.count(name) == 1) == (width == 200)


def test_only_the_sentences_wrap_and_no_cell_reaches_the_terminal_as_markup_or_an_escape():
    row = ["[red]shop.tasks.transcribe_long_audio", "\x1b[2J " + "word " * 30]
    text = shown(Columns(["Task", "Reason"], [row], prose=True), 80)
    assert row[0] in text and r"\x1b[2J" in text and text.count("word") == 30
