"""The process that runs the private Redis, restarts it if it dies, and stops it after its last user."""

import fcntl
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path

from ..processes.tether import Tether, untethered_environment
from .private import PrivateRedis


def _launch(private: PrivateRedis, binary: str, tether: Tether) -> "subprocess.Popen[bytes]":
    options = {
        "port": "0",
        "unixsocket": str(private.socket),
        "unixsocketperm": "600",
        "appendonly": "yes",
        "appendfsync": "everysec",
        "save": "",
        "maxmemory-policy": "noeviction",
    }
    command = [binary, *(word for name, value in options.items() for word in (f"--{name}", value))]
    return tether.spawn(command, untethered_environment(), cwd=private.folder)


def keep(private: PrivateRedis, binary: str) -> int:
    finished = threading.Event()
    signal.signal(signal.SIGTERM, lambda *_: finished.set())
    with private.lock_file("users") as users, private.lock_file("keeper") as keeper:
        fcntl.flock(keeper, fcntl.LOCK_EX)

        def outlast_users() -> None:
            fcntl.flock(users, fcntl.LOCK_EX)
            finished.set()

        threading.Thread(target=outlast_users, daemon=True).start()
        tether = Tether()
        server = _launch(private, binary, tether)
        has_served = False
        while not finished.wait(0.2 if has_served else 0.01):
            has_served = has_served or private.answers()
            if server.poll() is not None:
                if not has_served:
                    break
                time.sleep(0.5)
                server = _launch(private, binary, tether)
        server.terminate()
        server.wait()
        tether.cut()
    return 0 if finished.is_set() else 1


if __name__ == "__main__":
    sys.exit(keep(PrivateRedis(Path(sys.argv[1])), sys.argv[2]))
