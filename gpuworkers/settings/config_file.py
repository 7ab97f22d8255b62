"""Reads the TOML file into `Settings`."""

import codecs
import tomllib
from pathlib import Path
from typing import Any

from ..errors import ConfigError
from .schema import DEVICE_KEYS, MODEL_KEYS, POOL_KEYS, Settings, as_table, check_table, whole_number

FORMAT_VERSION = 1


def read_text(path: Path) -> str:
    """The file's text with plain newlines, however an editor saved it."""
    try:
        data = path.read_bytes()
    except OSError as error:
        raise ConfigError(
            f"Cannot read the config file {path}: {error.strerror}. Check --config or GPUWORKERS_CONFIG."
        ) from None
    encoding = "utf-16" if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) else "utf-8-sig"
    try:
        return data.decode(encoding).replace("\r\n", "\n").replace("\r", "\n")
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise ConfigError(f"{path}: line {line} is not UTF-8. Save the file as UTF-8.") from None


def load_settings(path: Path | None) -> Settings:
    if path is None:
        return Settings()
    path = path.expanduser().absolute()
    text = read_text(path)
    try:
        return _settings(tomllib.loads(text), path)
    except tomllib.TOMLDecodeError as error:
        hint = 'Sizes and durations take straight quotes, as in memory = "2GiB".'
        raise ConfigError(f"{path} is not valid TOML: {error}. {hint}") from None
    except ConfigError as error:
        raise ConfigError(f"{path}: {error}") from None


def _settings(document: dict[str, Any], path: Path) -> Settings:
    version = document.get("version")
    if isinstance(version, int) and version > FORMAT_VERSION:
        raise ConfigError(f"format version {version} is newer than this release reads. Upgrade gpuworkers.")
    sections = {"version": whole_number(1), "pool": as_table, "models": as_table, "devices": _devices}
    checked = check_table(document, sections, "")
    pool = check_table(checked.get("pool", {}), POOL_KEYS, "[pool]")
    if "payload_dir" in pool:
        pool["payload_dir"] = path.parent / pool["payload_dir"]
    models = {
        name: check_table(table, MODEL_KEYS, f"[models.{name}]")
        for name, table in checked.get("models", {}).items()
    }
    return Settings(**pool, models=models, devices=checked.get("devices", {}), path=path)


def _devices(tables: object) -> dict[int, int]:
    if not isinstance(tables, list):
        raise ConfigError("write each card as a [[devices]] table, with double brackets.")
    declared = {}
    for table in tables:
        device = check_table(table, DEVICE_KEYS, "")
        if device.keys() != DEVICE_KEYS.keys():
            raise ConfigError("each card needs both `index` and `memory`.")
        if device["index"] in declared:
            raise ConfigError(f"index {device['index']} is declared twice.")
        declared[device["index"]] = device["memory"]
    return declared
