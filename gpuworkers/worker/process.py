"""The worker's end of a model process."""

import asyncio
import contextlib
import os
import pickle
import signal
import socket
import subprocess
import sys
from concurrent.futures import Future
from functools import partial
from threading import Event, Lock, Thread
from typing import Protocol

from ..frameworks.pinning import Changes, changed
from ..model.protocol import (
    TOKEN,
    TOKEN_BYTES,
    Boot,
    Dormant,
    Drop,
    FrameReader,
    Offload,
    Order,
    Preload,
    Ran,
    RanOut,
    Reclaimed,
    Report,
    Started,
    frame,
)
from ..processes.output import OutputRelay, describe_exit
from ..processes.stacks import Stacks
from ..processes.tether import Tether
from .events import ProcessExited

END_SECONDS = 5.0

RunnerEvent = Report | RanOut | ProcessExited


class Handler(Protocol):
    def __call__(self, *reports: RunnerEvent) -> None:
        """It is given those that have come together."""


class ModelRunner(Protocol):
    """Where the model lives. The engine calls these methods, one at a time, and none of them blocks."""

    pid: int
    stacks: Stacks

    def attach(self, loop: asyncio.AbstractEventLoop, handle: Handler) -> None:
        """From now on, give its reports to `handle` on the loop's thread. `ProcessExited` is the last."""

    def submit(self, order: Order) -> None:
        """Hand over the next order. At most one may be waiting to start."""

    def recall(self) -> bool:
        """Take that order back. False if it has started."""

    def drop(self, message: Drop) -> None: ...

    def reclaimed(self, message: Reclaimed) -> None: ...

    def signal(self, number: int) -> None: ...

    def stop(self, *, kill: bool) -> None: ...


class ModelProcess:
    """A freshly executed child that runs `module`. Making one blocks, so the engine's thread must not.

    While its model is parked it is set aside, and `Parking` looks after it until it is attached again.
    """

    def __init__(self, module: str, environment: Changes, preload: Preload | None = None) -> None:
        self.boot: Boot | None = None
        """What it is sent when it is attached."""
        self.dormant: Future[str | None] = Future()
        """Done once it has preloaded or offloaded, or with the reason why it has not."""
        self.sleeps_with: tuple[str, ...] = ()
        """The variants that it held when it last offloaded."""
        self._exit: ProcessExited | None = None
        self._gone = Event()
        self._link, theirs = socket.socketpair()
        self._token_in, self._token_out = socket.socketpair(type=socket.SOCK_SEQPACKET)
        self._token_out.settimeout(None)  # The user's module may have set a default.
        self._link.setblocking(False)
        self._frames, self._unsent, self._sending = FrameReader(self._link.recv_into), bytearray(), Lock()
        self._unsent += frame(pickle.dumps(preload)) if preload else b""
        self._is_running, self._attached = False, Event()
        self.stacks, self._tether = Stacks(), Tether()
        with theirs, contextlib.ExitStack() as on_failure:
            on_failure.callback(self._tether.cut)
            descriptors = (theirs.fileno(), self._token_out.fileno(), self.stacks.descriptor)
            self._process = self._tether.spawn(
                [sys.executable, "-P", "-u", "-m", module, *map(str, descriptors)],
                changed(os.environ, environment),
                pass_fds=descriptors,
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
            )
            self._output = OutputRelay(self._process.stdout, partial(os.write, 2))
            Thread(target=self._wait, name="gpuworkers-exit", daemon=True).start()
            on_failure.pop_all()
        self.pid = self._process.pid

    @property
    def has_exited(self) -> bool:
        return self._gone.is_set()

    def attach(self, loop: asyncio.AbstractEventLoop, handle: Handler) -> None:
        self._listen(loop, handle)
        if self._exit is None:
            self._send(frame(pickle.dumps(self.boot)))
        else:  # It has died since it was set aside.
            loop.call_soon(handle, self._exit)

    def set_aside(self, loop: asyncio.AbstractEventLoop) -> None:
        """Until the next `attach`, nobody hears its reports."""
        self._listen(loop, lambda *_: None)

    def offload(self) -> None:
        self.dormant = Future()
        self._loop.call_soon_threadsafe(self._offload)

    def end(self) -> None:
        """Kill one that is set aside, and wait until all its family has gone."""
        self._process.kill()
        self._gone.wait(END_SECONDS)

    def submit(self, order: Order) -> None:
        token, framed = TOKEN.pack(order.number, not self._is_running), frame(order)
        if (self._is_running and not order.is_quick_to_open) or len(token) + len(framed) > TOKEN_BYTES:
            self._send(framed)
        else:
            token += framed
        self._token_in.send(token)

    def recall(self) -> bool:
        try:
            return bool(self._token_out.recv(TOKEN_BYTES, socket.MSG_DONTWAIT))
        except BlockingIOError:
            return False

    def drop(self, message: Drop) -> None:
        self._send(frame(message))

    def reclaimed(self, message: Reclaimed) -> None:
        self._send(frame(message))

    def signal(self, number: int) -> None:
        with contextlib.suppress(OSError):
            self._process.send_signal(number)

    def stop(self, *, kill: bool) -> None:
        if kill:
            self._process.kill()
        else:
            self._token_in.shutdown(socket.SHUT_WR)

    def _listen(self, loop: asyncio.AbstractEventLoop, handle: Handler) -> None:
        self._loop, self._handle = loop, handle
        if not self._attached.is_set():
            loop.add_reader(self._link, self._read)
            self._flush_when_writable()
            self._attached.set()

    def _offload(self) -> None:
        if self._exit is None:
            self._send(frame(Offload()))
        else:
            self._settle(f"Its process {self._exit.how}.")

    def _settle(self, error: str | None) -> None:
        if not self.dormant.done():
            self.dormant.set_result(error)

    def _read(self) -> bool:
        """Returns whether there may be more."""
        try:
            reports = self._frames.read()
        except BlockingIOError:
            return False
        if reports is None:
            self._loop.remove_reader(self._link)
            return False
        heard = []
        for report in reports:
            if isinstance(report, (Started, Ran)):
                self._is_running = isinstance(report, Started)
            elif isinstance(report, Dormant):
                self.sleeps_with = report.variants
                self._settle(report.error)
                continue
            heard.append(report)
        self._handle(*heard)
        return True

    def _send(self, data: bytes) -> None:
        """It buffers, since a task that keeps the GIL also keeps the process from reading."""
        with self._sending:
            was_empty = not self._unsent
            self._unsent += data
            if was_empty and not self._flush():
                self._loop.call_soon_threadsafe(self._flush_when_writable)

    def _flush(self) -> bool:
        """Returns whether nothing is left."""
        try:
            del self._unsent[: self._link.send(self._unsent)]
        except BlockingIOError:
            pass
        except OSError:  # The process has gone, and `_wait` says so.
            self._unsent.clear()
        return not self._unsent

    def _flush_when_writable(self) -> None:
        with self._sending:
            if not self._flush():
                self._loop.add_writer(self._link, self._flush_when_writable)
            elif self._link.fileno() >= 0:
                self._loop.remove_writer(self._link)

    def _wait(self) -> None:
        status = self._process.wait()
        self._tether.cut()
        self._gone.set()
        self._attached.wait()
        event = ProcessExited(describe_exit(status), self._output.finish(), killed=status == -signal.SIGKILL)
        self._loop.call_soon_threadsafe(self._conclude, event)

    def _conclude(self, event: ProcessExited) -> None:
        while self._read():  # What it sent before it ended.
            pass
        self._loop.remove_reader(self._link)
        self._loop.remove_writer(self._link)
        self._exit = event
        self._settle(f"Its process {event.how}.")
        self._handle(event)
        for each in (self._link, self._token_in, self._token_out, self.stacks):
            each.close()
