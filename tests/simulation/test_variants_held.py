"""What a worker fetches, given the variants that its process holds."""

from tests.simulation.world import World


def test_a_backlog_loads_each_variant_once_and_a_new_process_holds_none():
    world = World.serving(4, variant_room=2)
    world.seconds_a_batch = 0.03
    for variant in "abcde" * 10:
        world.send("plain", variant=variant)
    world.run_until(world.has_ended)
    after = world.snapshot()
    assert (after.figures.variant_loads, after.figures.variant_evictions, len(after.variants)) == (5, 3, 2)

    world.kill_process()
    world.send("plain", variant="a")
    world.run_until(world.has_ended)
    assert (world.snapshot().variants, world.snapshot().figures.variant_loads) == (("a",), 6)


def test_while_async_calls_use_all_its_room_a_call_of_another_variant_is_left_for_other_workers():
    world = World.serving(4, variant_room=1)
    world.seconds_a_batch = 5
    first, other = (world.send("plain", task="async", variant=variant) for variant in "ab")
    world.run_for(1)
    assert world.runs == {first: 1} and [message.id for message in world.broker.queue] == [other]
    world.run_until(world.has_ended)


def test_a_busy_worker_looks_ahead_for_other_variants_though_its_last_fetch_was_short():
    world = World.serving(4, variant_room=2)
    world.send("plain", variant="a")
    world.fetch(more_queued=False)
    world.step_process()
    assert world.record.exchange.appetite.is_finishing


def test_a_worker_is_not_on_its_last_batch_while_an_async_call_runs():
    world = World.serving(4, variant_room=2)
    world.seconds_a_batch = 5
    world.send("plain", task="async")
    world.run_for(0.01)
    world.start("single")
    assert not world.record.exchange.appetite.is_finishing


def test_no_variant_is_loaded_ahead_of_a_batch_that_is_staged_or_filling():
    world = World.serving(4, variant_room=2)
    world.send("plain")
    world.run_until(world.has_ended)
    world.fetch("plain", more_queued=True)
    assert not world.process.staged and not world.record.exchange.appetite.may_load
    world.fetch("plain", "plain", "plain")
    assert world.process.staged and not world.record.exchange.appetite.may_load


def test_a_variant_is_idle_from_its_last_use_and_not_from_its_load():
    world = World.serving(4, variant_room=1)
    for _ in range(2):
        world.run_for(2)
        world.send("plain", variant="a")
        world.run_until(world.has_ended)
    assert world.record.exchange.appetite.victim_idle < 1
