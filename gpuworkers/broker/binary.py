"""Finds a Redis server to run, or installs conda-forge's."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

from ..errors import BrokerError
from ..settings.home import state_folder

_SERVERS = ("redis-server", "valkey-server")
_INSTALLERS = ("micromamba", "mamba", "conda")
_FROM_CONDA_FORGE = ("--override-channels", "-c", "conda-forge", "redis-server")
_BY_HAND = {
    "brew": "brew install redis",
    "dnf": "sudo dnf install valkey",
    "pacman": "sudo pacman -S valkey",
    "apk": "sudo apk add valkey",
}


def find_or_install() -> str:
    prefix = state_folder("tools") / "redis"
    path = os.pathsep.join(
        [os.environ.get("PATH", ""), str(Path(sys.executable).parent), str(prefix / "bin")]
    )
    for name in _SERVERS:
        if found := shutil.which(name, path=path):
            return found
    failure = ""
    if installer := next(filter(None, map(shutil.which, _INSTALLERS)), None):
        print(f"Installing Redis from conda-forge into {prefix} ...", file=sys.stderr)
        shutil.rmtree(prefix, ignore_errors=True)  # Whatever an interrupted install left.
        command = [installer, "create", "-y", "-q", "-p", str(prefix), *_FROM_CONDA_FORGE]
        done = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, text=True)
        if done.returncode == 0:
            return str(prefix / "bin" / "redis-server")
        failure = f" {Path(installer).name} could not install it: {done.stderr.strip()[-300:]}"
    line = next(
        (line for tool, line in _BY_HAND.items() if shutil.which(tool)), "sudo apt-get install redis-server"
    )
    raise BrokerError(
        f"No broker is configured, and there is no redis-server to start.{failure} "
        f"Set CELERY_BROKER_URL, or install one with:\n\n    {line}"
    )
