"""The threads of a model process, and its end of the link to the worker."""

import os
import select
import socket
import threading
import time
import traceback
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from queue import SimpleQueue
from typing import Any

from ..broker.outage import RETRY_SECONDS, current_outage
from ..calls.event_loop import model_loop
from ..scheduling.batching import head_start
from .protocol import TOKEN, TOKEN_BYTES, Drop, FrameReader, Outage, Reclaimed, frame, unframe
from .runner import Runner
from .work import Work


class Link:
    def __init__(self, descriptor: int) -> None:
        self._socket = socket.socket(fileno=descriptor)
        self._socket.set_inheritable(False)
        self._socket.settimeout(None)
        self._sending = threading.Lock()

    def messages(self) -> Iterator[Any]:
        frames, poller = FrameReader(self._socket.recv_into), select.poll()
        poller.register(self._socket, select.POLLIN)
        # A thread that waits in `recv` would be woken, for nothing, each time that the worker reads a report.
        while poller.poll() and (messages := frames.read()) is not None:
            yield from messages

    def report(self, *reports: object) -> None:
        data = frame(*reports)
        with self._sending:
            self._socket.sendall(data)


def _watch(link: Link, runner: Runner) -> None:
    """Tell the worker what the other threads are waiting for or using up, since they cannot."""
    outage = storing = None
    while True:
        time.sleep(RETRY_SECONDS)
        if (error := current_outage()) is None:
            runner.descriptors.check()
        else:
            runner.descriptors.exit_if_spent()
        if error != outage:
            link.report(Outage(outage := error))
        if storing is not None and storing is runner.unreported:
            link.report(storing)
        storing = runner.unreported


def _essential(target: Callable[[], None], name: str) -> threading.Thread:
    """A thread that the process cannot serve without. Its failure is a crash, and not a hang."""

    def run() -> None:
        try:
            target()
        except BaseException:
            traceback.print_exc()
            os._exit(1)

    thread = threading.Thread(target=run, name=f"gpuworkers-{name}", daemon=True)
    thread.start()
    return thread


def _while_the_loop_runs(runner: Runner, descriptor: int) -> Callable[[int], bytes]:
    """Reads a token, and runs the event loop until there is one.

    A plain task then runs with the loop stopped, so it may use `asyncio.run`.
    """
    loop, tokens = model_loop.get(), socket.socket(fileno=descriptor)
    tokens.settimeout(None)  # The user's module may have set a default, and the worker shares this socket.

    def read(size: int) -> bytes:
        loop.add_reader(tokens, loop.stop)
        try:
            while True:
                loop.run_forever()
                with suppress(BlockingIOError):  # The worker has taken it back.
                    return b"" if runner.broken else tokens.recv(size, socket.MSG_DONTWAIT)
        finally:
            loop.remove_reader(tokens)

    return read


def serve(runner: Runner, link: Link, messages: Iterator[Any], tokens: int) -> None:
    read: SimpleQueue[Work] = SimpleQueue()
    ran: SimpleQueue[Work | None] = SimpleQueue()
    quiet_until = 0.0

    def give_way() -> None:
        if (seconds := quiet_until - time.monotonic()) > 0:
            time.sleep(seconds)

    def reader() -> None:
        for message in messages:
            if isinstance(message, Drop):
                runner.drop(message)
            elif isinstance(message, Reclaimed):
                runner.reclaimed(message)
            else:
                give_way()
                read.put(runner.read(message))

    def writer() -> None:
        while (work := ran.get()) is not None:
            give_way()
            runner.finish(work)
            del work

    _essential(lambda: _watch(link, runner), "watch")
    _essential(reader, "read")
    storing = _essential(writer, "store")
    next_token = _while_the_loop_runs(runner, tokens) if model_loop.exists else partial(os.read, tokens)
    while not runner.broken and (token := next_token(TOKEN_BYTES)):
        number, was_idle = TOKEN.unpack_from(token)
        if len(token) > TOKEN.size:
            while not read.empty():
                runner.discard(read.get())
            work = runner.read(*unframe(bytearray(token[TOKEN.size :])))
        else:
            while (work := read.get()).order.number != number:
                runner.discard(work)
        if work.spec.is_async:
            for call in runner.join(work, ran.put):
                call.add_done_callback(lambda call: runner.broken and call.get_loop().stop())
        elif runner.run(work, is_idle=was_idle):
            if not read.empty():
                quiet_until = time.monotonic() + head_start(work.seconds)
            ran.put(work)
            runner.catch_up()
        del work
    ran.put(None)
    storing.join()
    if not runner.broken:
        model_loop.close()
