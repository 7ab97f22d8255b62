"""Puts a recommendation into the config file, and changes nothing else in it."""

import codecs
import re
import tomllib
from collections.abc import Mapping
from pathlib import Path

import tomlkit

from ..errors import ConfigError
from ..settings.units import GiB, MiB
from .findings import Recommendation

_MARKS = {
    codecs.BOM_UTF8: "utf-8",
    codecs.BOM_UTF16_LE: "utf-16-le",
    codecs.BOM_UTF16_BE: "utf-16-be",
    b"": "utf-8",
}


def config_values(recommended: Recommendation) -> dict[str, str | int]:
    sizes = {"memory": recommended.memory_bytes, "overhead": recommended.overhead_bytes}
    values: dict[str, str | int] = {key: _size(size) for key, size in sizes.items() if size}
    return values | ({"batch": recommended.batch} if recommended.batch else {})


def write_values(path: Path, model: str, values: Mapping[str, str | int]) -> None:
    """In place, so that links, owner, mode and a container's bind mount all survive."""
    try:
        with path.open("r+b") as file:
            data = _edited(file.read(), model, values)
            file.seek(0)
            file.write(data)
            file.truncate()
    except OSError as error:
        raise ConfigError(
            f"Cannot write to {path}: {error.strerror}. Copy the values into it by hand."
        ) from None
    except ValueError:
        raise ConfigError(f"Cannot edit {path} as it is laid out. Copy the values into it by hand.") from None


def _edited(data: bytes, model: str, values: Mapping[str, str | int]) -> bytes:
    mark = next(mark for mark in _MARKS if data.startswith(mark))
    text = data.removeprefix(mark).decode(_MARKS[mark])
    # A file with mixed endings is edited as it stands, and only its new lines end in "\n".
    endings = set(re.findall("\r\n?|\n", text))
    newline = endings.pop() if len(endings) == 1 else "\n"
    text = text.replace(newline, "\n")

    document = tomlkit.parse(text)
    try:
        table = document["models"][model]
    except KeyError:
        edited = _appended(text, document, model, values)
    else:
        table.update(values)
        edited = tomlkit.dumps(document)

    expected = tomllib.loads(text)
    expected.setdefault("models", {}).setdefault(model, {}).update(values)
    if tomllib.loads(edited) != expected:
        raise ValueError("the edit changed something else")
    return mark + edited.replace("\n", newline).encode(_MARKS[mark])


def _appended(text: str, document: tomlkit.TOMLDocument, model: str, values: Mapping[str, str | int]) -> str:
    """A new table goes at the very end, where it parts no comment from the lines that it is about."""
    if isinstance(models := document.get("models"), tomlkit.items.InlineTable):
        models[model] = dict(values)
        return tomlkit.dumps(document)
    gap = "" if not text else "\n" if text.endswith("\n") else "\n\n"
    return text + gap + as_toml(model, values)


def as_toml(model: str, values: Mapping[str, str | int]) -> str:
    return tomlkit.dumps({"models": {model: values}})


def _size(size: int) -> str:
    return f"{size / GiB:g}GiB" if size >= GiB and size % (GiB // 4) == 0 else f"{-(-size // MiB)}MiB"
