"""The worker's end of a model process."""

import contextlib
import os
import selectors
import signal
import socket
import subprocess
import sys
import threading
from collections import deque
from collections.abc import Sequence

from ..frameworks.pinning import changed, model_environment
from ..model.protocol import TOKEN, Boot, Drop, Order, frame, unframe
from ..processes.tether import Tether
from ..scheduling.accounting import Card
from .host import Exited, Listener
from .loop import Loop

LAST_LINES = 20
LONGEST_LINE = 400


class ModelProcess:
    def __init__(self, loop: Loop, boot: Boot, cards: Sequence[Card], listener: Listener) -> None:
        self._loop = loop
        self._listener = listener
        self._link, theirs = socket.socketpair()
        self._token_in, self._token_out = socket.socketpair()
        self._token_out.settimeout(None)  # The user's module may have set a default.
        self._received = bytearray()
        self._unsent = bytearray()
        self._output: deque[bytes] = deque(maxlen=LAST_LINES)
        self._tether = Tether()
        with theirs:
            descriptors = (theirs.fileno(), self._token_out.fileno())
            self._process = self._tether.spawn(
                [sys.executable, "-P", "-u", "-m", "gpuworkers.model.main", *map(str, descriptors)],
                changed(os.environ, model_environment(boot.slot, cards)),
                pass_fds=descriptors,
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
            )
        self.pid = self._process.pid
        self._link.setblocking(False)
        self._watching = selectors.EVENT_READ
        loop.selector.register(self._link, self._watching, self._on_ready)
        self._relay = threading.Thread(target=self._relay_output, name="gpuworkers-output", daemon=True)
        self._relay.start()
        threading.Thread(target=self._await_exit, name="gpuworkers-exit", daemon=True).start()
        self._send(boot)

    def submit(self, order: Order) -> None:
        self._send(order)
        self._token_in.send(TOKEN.pack(order.number))

    def recall(self) -> bool:
        try:
            return bool(self._token_out.recv(TOKEN.size, socket.MSG_DONTWAIT))
        except BlockingIOError:
            return False

    def drop(self, tags: list[str]) -> None:
        self._send(Drop(tags))

    def signal(self, number: int) -> None:
        self._process.send_signal(number)

    def stop(self) -> None:
        self._token_in.shutdown(socket.SHUT_WR)

    def kill(self) -> None:
        self._process.kill()

    def _send(self, message: object) -> None:
        """Never blocks, since a task that keeps the GIL also keeps the process from reading."""
        self._unsent += frame(message)
        self._write()

    def _write(self) -> None:
        try:
            del self._unsent[: self._link.send(self._unsent)]
        except BlockingIOError:
            pass
        except OSError:
            self._unsent.clear()
        if self._watching:
            self._watch(selectors.EVENT_READ | (selectors.EVENT_WRITE if self._unsent else 0))

    def _watch(self, events: int) -> None:
        if events != self._watching:
            if events:
                self._loop.selector.modify(self._link, events, self._on_ready)
            else:
                self._loop.selector.unregister(self._link)
            self._watching = events

    def _on_ready(self) -> bool:
        """Returns whether there may be more to read."""
        if self._unsent:
            self._write()
        try:
            data = self._link.recv(1 << 18)
        except BlockingIOError:
            return False
        except OSError:
            data = b""
        if not data:
            self._watch(0)
        self._received += data
        for report in unframe(self._received):
            self._listener(report)
        return bool(data)

    def _relay_output(self) -> None:
        assert self._process.stdout is not None
        with self._process.stdout as pipe:
            while line := pipe.readline(1 << 16):
                self._output.append(line[:LONGEST_LINE].rstrip())
                with contextlib.suppress(OSError):
                    os.write(2, line)

    def _await_exit(self) -> None:
        """The link cannot tell of an exit, since a forked grandchild may keep it open."""
        self._process.wait()
        self._tether.cut()
        self._relay.join(1)
        self._loop.post(self._on_exit)

    def _on_exit(self) -> None:
        while self._on_ready():
            pass
        self._watch(0)
        status = self._process.returncode
        # Python's fault handler ends with a long list of modules, which would crowd out the cause.
        lines = [line for line in list(self._output) if line and not line.startswith(b"Extension modules:")]
        output = b"\n".join(lines).decode(errors="replace")
        self._listener(Exited(describe_exit(status), output, killed=status == -signal.SIGKILL))
        for each in (self._link, self._token_in, self._token_out):
            each.close()


def describe_exit(status: int) -> str:
    if status >= 0:
        return f"exited with status {status}"
    with contextlib.suppress(ValueError):
        return f"was killed by {signal.Signals(-status).name}"
    return f"was killed by signal {-status}"
