"""Each framework is held to its cap on a real card, and gives everything back."""

import sys

import pytest

from gpuworkers import OutOfMemoryError
from tests.gpu.on_card import CAP_BYTES, DRIFT_BYTES
from tests.support.cards import MiB

WITHIN, BEYOND = CAP_BYTES * 3 // 4, CAP_BYTES * 5 // 4

UNMODIFIED_SCRIPTS = {
    "torch": "import torch; torch.ones({}, dtype=torch.uint8, device='cuda')",
    "jax": "import jax.numpy as jnp; jnp.ones({} // 4, jnp.float32).block_until_ready()",
    "tensorflow": "import tensorflow as tf; assert 'GPU' in tf.fill([{} // 4], 1.0).device",
    "cupy": "import cupy; cupy.ones({}, cupy.uint8)",
}


def test_jax_and_torch_side_by_side_each_stop_at_their_cap_while_the_other_goes_on(on_card):
    card = on_card("jax", "torch")
    workers, pids, added = [], {}, {}
    for name in ("jax", "torch"):
        before = card.gained()
        workers.append(card.site.worker(name))
        pids[name] = card.fill(name, WITHIN)
        added[name] = card.gained() - before

    for name, other in (("jax", "torch"), ("torch", "jax")):
        with pytest.raises(OutOfMemoryError):
            card.fill(name, BEYOND)
        assert card.fill(other, WITHIN) == pids[other]
        assert card.fill(name, WITHIN) == pids[name]

    slots = {name: card.site.runtime.model(name).size for name in pids}
    for name, pid in pids.items():
        assert WITHIN <= (card.held_by(pid) or added[name]) <= slots[name]
    assert card.gained() <= sum(slots.values())
    assert [worker.stop() for worker in workers] == [0, 0]
    card.await_empty()


@pytest.mark.parametrize("name", ["torch", "tensorflow", "onnxruntime"])
def test_a_framework_stops_at_its_cap_stays_within_its_slot_and_goes_on(on_card, name):
    card = on_card(name)
    worker = card.site.worker(name)
    pid = card.fill(name, WITHIN)

    with pytest.raises(OutOfMemoryError):
        card.fill(name, BEYOND)

    assert card.fill(name, WITHIN) == pid
    assert WITHIN <= (card.held_by(pid) or card.gained()) <= card.site.runtime.model(name).size
    assert worker.stop() == 0
    card.await_empty()


@pytest.mark.parametrize("name", UNMODIFIED_SCRIPTS)
def test_run_caps_a_script_that_knows_nothing_of_it(on_card, name):
    card = on_card(name)

    def run(size):
        script = UNMODIFIED_SCRIPTS[name].format(size)
        return card.site.cli("run", f"--memory={CAP_BYTES // MiB}MiB", "--", sys.executable, "-c", script)

    within, beyond = run(CAP_BYTES // 2), run(BEYOND)

    assert within.returncode == 0, within.stderr
    assert beyond.returncode == 1
    assert any(
        sign in beyond.stderr for sign in ("OutOfMemoryError", "RESOURCE_EXHAUSTED", "ResourceExhausted")
    )


def test_a_parked_model_leaves_nothing_on_the_card_and_wakes_again(on_card):
    card = on_card("torch", config="[models.torch]\nidle_timeout = 5")
    worker = card.site.start_worker("torch")
    first = card.fill("torch", WITHIN)
    assert card.gained() > WITHIN > DRIFT_BYTES

    card.site.await_state(worker, "parked")

    card.await_empty()
    assert card.fill("torch", WITHIN) != first
