"""Where private state lives."""

import os
from contextlib import suppress
from pathlib import Path

from ..errors import ConfigError


def home() -> Path:
    with suppress(RuntimeError):  # Raised for a "~" that stands for nothing.
        if chosen := os.environ.get("GPUWORKERS_HOME"):
            return Path(chosen).expanduser().absolute()
        from platformdirs import user_state_path

        return user_state_path("gpuworkers").expanduser()
    raise ConfigError(
        f"User {os.getuid()} has no home folder to keep state in. "
        "Set GPUWORKERS_HOME to the full path of a folder that it can write to."
    )


def state_folder(name: str) -> Path:
    """A folder of the state folder that only this user can enter, made if need be."""
    folder = home() / name
    try:
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    except OSError as error:
        raise ConfigError(
            f"Cannot make {folder}: {error.strerror}. Set GPUWORKERS_HOME to a folder that you can write to."
        ) from None
    return folder
