import asyncio
import threading
from concurrent.futures import ThreadPoolExecutor

from gpuworkers.http.reminders import Reminders


def test_only_those_that_are_still_there_are_reminded_and_once_on_any_loop_in_turn():
    reminders, reminded = Reminders(), []

    def add(name, then=lambda: None):
        reminders.add(name, lambda: (reminded.append(name), then()), asyncio.get_running_loop())

    async def leave_a_timer_behind():
        add("quick")
        reminders.remove("quick")

    async def wait_for(name):
        add(name, (done := asyncio.Event()).set)
        await done.wait()

    async def scenario():
        add("removed")
        reminders.remove("removed")
        await wait_for("slow")
        await wait_for("after a quiet spell")

    asyncio.run(leave_a_timer_behind())
    asyncio.run(scenario())
    assert reminded == ["slow", "after a quiet spell"]


def test_loops_that_run_at_once_are_each_reminded_on_their_own_thread():
    reminders, both_wait = Reminders(), threading.Barrier(2)

    async def is_reminded_here():
        loop = asyncio.get_running_loop()
        reminded_on = loop.create_future()
        reminders.add(
            loop, lambda: loop.call_soon_threadsafe(reminded_on.set_result, threading.get_ident()), loop
        )
        both_wait.wait()
        return await reminded_on == threading.get_ident()

    with ThreadPoolExecutor(2) as threads:
        assert list(threads.map(asyncio.run, [is_reminded_here(), is_reminded_here()])) == [True, True]
