"""One seeded run of a `World`: faults strike in any order, and in the end all must come right."""

import random
import signal

from gpuworkers.model.protocol import Outgrown
from gpuworkers.settings.schema import Replicas
from gpuworkers.worker import events
from tests.simulation.messages import ASYNC_TASKS, GUILTY, INNOCENT, PLAIN_ONLY
from tests.simulation.world import World

STEPS = 25
PARKS = {"replicas": Replicas(0, 1, 1), "idle_timeout": 0.5}
SETTINGS = [{}, {"max_tasks": 5}, {"enforce": True}, PARKS]


class Scenario:
    """Each `do_` method is a step. A run draws on only a few of them, so that those meet each other often."""

    def __init__(self, seed, **options):
        self._seed, self._chance = seed, random.Random(seed)
        options |= self._any(*SETTINGS) | {"solo": self._chance.random() < 0.15, "memory": self._any(1, 2)}
        options["under_up"] = self._any(True, False)
        options["variant_room"] = (0, 0, 0, 0, 0, 0, 1, 2)[seed % 8]
        self.world = World(self._any(1, 4, 4), **options)
        self.world.seconds_a_batch = self._any(0, 0, 0.03, 0.4)
        self._tasks = self._any([None], [None], ASYNC_TASKS[:1], [None, *ASYNC_TASKS])

    def run(self):
        steps = [name for name in dir(self) if name.startswith("do_")]
        steps = ["do_send", "do_come_back", *self._chance.sample(steps, self._chance.randint(2, 8))]
        try:
            self.world.run_for(0.1)
            for step in self._chance.choices(steps, k=STEPS):
                getattr(self, step)()
                self._work()
            self._finish()
        except Exception as error:
            lines = (_describe(*step) for step in self.world.trace[-30:])
            error.add_note("\n".join([f"Scenario({self._seed}).run() ended with:", *lines]))
            raise
        return self.world

    def do_send(self):
        kinds = self._any(*INNOCENT), self._any(*INNOCENT)
        for _ in range(self._chance.randint(1, 12)):
            self._send(self._any(*kinds))

    def do_send_a_bad_one(self):
        among, kind = self._any("plain", "timed", "live"), self._any(*GUILTY)
        for each in (among, kind, among):
            self._send(each)

    def do_stall(self):
        self.world.pass_time(self._any(0.01, 0.3, 2.5, 70))

    def do_kill_the_process(self):
        self.world.kill_process()

    def do_load_a_model_that_is_past_its_slot(self):
        self.world.slots.next_hook_outgrows = True
        self.world.tell_of(self.world.replica, self._any(events.Restart(), Outgrown()))

    def do_take_the_weights_away(self):
        world = self.world
        world.corrupt[world.snapshot().settings.version] = self._any("raises", "raises", "crashes", None)
        self._any(world.kill_process, world.slots.drain, lambda: world.tell_of(world.replica, Outgrown()))()

    def do_reload(self):
        self.world.slots.room_for_two = self._any(True, False)
        corrupt = self._any(None, None, None, "config", "raises", "crashes", "hangs")
        self.world.ship(self._any(1, 2, 3, 4), corrupt)
        how = self._any({}, {"switch": True}, {"switch": True, "load": False}, {"revert": True})
        self.world.give_order(**how)

    def do_go_on_with_a_reload(self):
        world = self.world
        if world.order is None:
            self.do_reload()
        else:
            self._any(world.say_switch, world.say_switch, world.withdraw_order, world.kill_spare)()

    def do_lose_the_spare_slot(self):
        if self.world.slots.spare is None:
            self.do_reload()
        else:
            self.world.slots.give_away(self.world.slots.spare)

    def do_drain(self):
        self.world.slots.drain(self._any(True, False))

    def do_revoke(self):
        world, number = self.world, self._any(None, signal.SIGTERM, signal.SIGKILL)
        if messages := [*world.broker.in_flight.values(), *list(world.broker.queue)[:1]]:
            world.kills += number == signal.SIGKILL  # It may land on the next batch.
            world.revoke(self._any(*messages).id, number)

    def do_go_away_or_come_back(self):
        part = self._any(self.world.broker, self.world.backend)
        part.up = not part.up

    def do_fill_the_cards(self):
        self.world.slots.has_room = False

    def do_come_back(self):
        self.world.broker.up = self.world.backend.up = self.world.slots.has_room = True

    def do_lose_a_reply(self):
        self.world.broker.loses_reply = True

    def do_lose_the_lease(self):
        if self._any(True, True, False):
            self.world.lose_lease(room_is_taken=self._any(True, False))
        else:
            self.world.tell(events.LeaseLapsed(reaped=False))

    def do_ask_it_to_go(self):
        shutdowns = events.Shutdown(), events.Shutdown(at_once=True)
        self.world.tell_of(
            self.world.replica, self._any(*shutdowns, events.Restart(), events.SlotWanted(), Outgrown())
        )

    def do_change_the_rate_limit(self):
        self.world.set_limit(not self.world.limit_on)

    def _send(self, kind):
        task = None if kind in PLAIN_ONLY else self._any(*self._tasks)
        self.world.send(kind, task=task, variant=self._any("", *"abc") if self.world.variant_room else "")

    def _any(self, *choices):
        return self._chance.choice(choices)

    def _work(self):
        """Some parts get some turns, so that the next fault finds tasks in every state."""
        chance = self._chance
        turns = chance.sample([*self.world.turns(), self.world.deliver_together], chance.randint(10, 12))
        for turn in chance.choices(turns, k=chance.randint(0, 50)):
            if not turn() and chance.random() < 0.1:
                self.world.pass_time(0.02)

    def _finish(self):
        world = self.world
        self.do_come_back()
        world.withdraw_order()
        world.corrupt.clear()
        world.run_until(lambda: world.has_ended() and world.has_settled())
        for message in world.messages.values():
            # Passing time can strike a time limit, and the blame for each crash has been checked.
            by_time = {"timed": "timed_out", "hurried": "late", "perishable": "expired"}
            allowed = {"SUCCESS", "crashed", by_time.get(message.kind)}
            if message.kind in INNOCENT and message.id not in world.revoked:
                assert world.backend.results[message.id] in allowed, f"{message} has failed"


def _describe(time, event, asked):
    return f"{time:.3f} {event!r:.70} -> {', '.join(type(command).__name__ for command in asked)}"
