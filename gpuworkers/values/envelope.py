"""Bytes, paths and NumPy values as plain JSON, without pickle.

An envelope is `{"__gpuworkers__": 1, "type": ..., ...}`. Its bytes are either inline, as base64 under
`data`, or a `span` of a stored `payload`. All the large values of one message share one payload.
"""

import base64
import os
import sys
import uuid
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path, PurePath
from typing import Any

from kombu.utils import json

from ..errors import PayloadError
from ..settings.units import KiB, MiB, format_size

MARK = "__gpuworkers__"
FORMAT_VERSION = 1
INLINE_BYTES = 16 * KiB
"""How much binary data one message carries itself."""
INLINE_JSON_BYTES = 256 * KiB
"""Roughly how large a text, list or dict may be before it goes by reference too."""
INLINE_ONLY_LIMIT_BYTES = 16 * MiB
"""For values that cannot go by reference: those of signatures that a message carries for later."""

Buffer = bytes | bytearray | memoryview
_BYTES_A_MEMBER = 8
_PLAIN = frozenset({int, float, bool, type(None)})


def _rebuild(value: Any, convert: Callable[[Any], Any]) -> Any:
    """A list, tuple or dict with `convert` applied to its members; the same object if none changed."""
    if isinstance(value, dict):
        members = {key: convert(member) for key, member in value.items()}
        return value if all(members[key] is member for key, member in value.items()) else members
    if _PLAIN.issuperset(map(type, value)):
        return value
    items = [convert(item) for item in value]
    return value if all(new is old for new, old in zip(items, value, strict=True)) else items


class Packer:
    """Packs the values of one message, and collects the bytes that go by reference."""

    def __init__(self, where: str | None, *, native: bool = False) -> None:
        """`where` names the payload store; None keeps everything inline.

        With `native`, whatever Celery's own serializer can carry is left to it.
        """
        self._where = where
        self._native = native
        self._inline = 0
        self._stored = 0
        self._json = 0
        self.payload: str | None = None
        self.parts: list[Buffer] = []

    @property
    def size(self) -> int:
        """Roughly how many bytes have been packed."""
        return self._inline + self._stored + self._json

    def pack_call(self, args: Iterable[Any], kwargs: Mapping[str, Any]) -> tuple[Any, Any]:
        """Pack each argument, and leave the list and the dict that hold them as they are."""
        return _rebuild(args, self.pack), _rebuild(kwargs, self.pack)

    def pack(self, value: Any) -> Any:
        kind = type(value)
        if kind in _PLAIN:
            return value
        if kind is str:
            self._json += len(value)
            return value if len(value) <= INLINE_JSON_BYTES else self._bulky(value, len(value))
        if isinstance(value, list | tuple | dict):
            before = self._json
            self._json += _BYTES_A_MEMBER * len(value)
            packed = _rebuild(value, self.pack)
            size = self._json - before
            return packed if size <= INLINE_JSON_BYTES else self._bulky(packed, size)
        if isinstance(value, PurePath):
            return {MARK: FORMAT_VERSION, "type": "path", "path": os.fspath(value)}
        numpy = sys.modules.get("numpy")
        if numpy is not None and isinstance(value, numpy.ndarray | numpy.generic):
            return self._array(numpy, value)
        if isinstance(value, Buffer):
            if not self._native:
                return self._envelope("bytes", bytes(value))
            self._inline += len(value)
        return value

    def _bulky(self, value: Any, size: int) -> Any:
        if self._native or self._where is None:
            return value
        self._json -= size
        return self._envelope("json", json.dumps(value).encode())

    def _array(self, numpy: Any, value: Any) -> Any:
        if self._native and isinstance(value, float | str | bytes):
            return value
        array = numpy.asarray(value)
        if array.dtype.hasobject or (array.dtype.kind == "V" and array.dtype.names is None):
            raise PayloadError(
                f"An array of dtype {array.dtype} cannot travel without pickle. "
                "Convert it with .astype() or .tolist()."
            )
        return self._envelope(
            "array" if isinstance(value, numpy.ndarray) else "scalar",
            array.tobytes(),
            dtype=array.dtype.descr if array.dtype.names else array.dtype.str,
            shape=list(array.shape),
        )

    def _envelope(self, kind: str, data: bytes, **fields: Any) -> dict[str, Any]:
        envelope = {MARK: FORMAT_VERSION, "type": kind, **fields}
        if self._where is None or self._inline + len(data) <= INLINE_BYTES:
            self._inline += len(data)
            envelope["data"] = base64.b64encode(data).decode()
            return envelope
        self.payload = self.payload or uuid.uuid4().hex
        envelope |= {"payload": self.payload, "where": self._where, "span": [self._stored, len(data)]}
        self.parts.append(data)
        self._stored += len(data)
        return envelope


class Unpacker:
    """Turns envelopes back into values, reading each payload once."""

    def __init__(self, read: Callable[[str, str], bytes]) -> None:
        self._read = read
        self.payloads: dict[tuple[str, str], bytes] = {}

    def unpack(self, value: Any) -> Any:
        if isinstance(value, dict) and MARK in value:
            try:
                return self._open(value)
            except (KeyError, TypeError, ValueError) as error:
                raise PayloadError(f"A damaged envelope ({error!r}). The key {MARK!r} is reserved.") from None
        return _rebuild(value, self.unpack) if isinstance(value, list | tuple | dict) else value

    def _open(self, envelope: Mapping[str, Any]) -> Any:
        if envelope[MARK] != FORMAT_VERSION:
            raise PayloadError(f"A value is in envelope format {envelope[MARK]!r}. Upgrade gpuworkers here.")
        kind = envelope["type"]
        if kind == "path":
            return Path(envelope["path"])
        if kind == "bytes":
            return bytes(self._bytes(envelope))
        if kind == "json":
            return self.unpack(json.loads(self._bytes(envelope)))
        try:
            import numpy
        except ImportError:
            return envelope
        layout = envelope["dtype"]
        dtype = (
            numpy.dtype(layout)
            if isinstance(layout, str)
            else numpy.lib.format.descr_to_dtype(_fields(layout))
        )
        if dtype.hasobject:
            raise ValueError("object dtype")
        array = numpy.ndarray(envelope["shape"], dtype, bytearray(self._bytes(envelope)))
        return {"array": array, "scalar": array[()]}[kind]

    def _bytes(self, envelope: Mapping[str, Any]) -> Buffer:
        if "data" in envelope:
            return base64.b64decode(envelope["data"])
        key = (envelope["payload"], envelope["where"])
        if key not in self.payloads:
            self.payloads[key] = self._read(*key)
        start, length = envelope["span"]
        return memoryview(self.payloads[key])[start : start + length]


def _fields(layout: list[Any]) -> list[Any]:
    """A structured dtype's description, with the tuples that JSON turned into lists."""
    return [
        (
            name if isinstance(name, str) else tuple(name),
            kind if isinstance(kind, str) else _fields(kind),
            *map(tuple, shape),
        )
        for name, kind, *shape in layout
    ]


def pack_inline(signatures: Any) -> Any:
    """Pack signatures that are sent only later, if ever, and so have no message to own a payload."""
    packer = Packer(None, native=True)
    packed = packer.pack(signatures)
    if packed is not signatures and packer.size > INLINE_ONLY_LIMIT_BYTES:
        raise PayloadError(
            f"The later steps of this chain or chord hold {format_size(packer.size)} of arguments, and the "
            f"limit is {format_size(INLINE_ONLY_LIMIT_BYTES)}. Give them to the first step, or pass a path."
        )
    return packed


def brief(value: Any, limit: int = 1024, depth: int = 3) -> str:
    """A short repr for logs and events, which never formats an array or a large buffer."""
    if type(value) in _PLAIN:
        return repr(value)
    if isinstance(value, str):
        return repr(value[:limit])[:limit]
    if isinstance(value, Buffer) and len(value) > 32:
        return f"<{len(value)} bytes>"
    if getattr(value, "ndim", 0) and hasattr(value, "dtype"):
        return f"<{value.dtype} array {tuple(value.shape)}>"
    if not isinstance(value, list | tuple | dict):
        return repr(value)[:limit]
    opening, closing = "{}" if isinstance(value, dict) else "[]" if isinstance(value, list) else "()"
    shown: list[str] = []
    for member in value:
        if limit <= 0 or not depth:
            shown.append("...")
            break
        text = brief(member, limit, depth - 1)
        shown.append(f"{text}: {brief(value[member], limit, depth - 1)}" if isinstance(value, dict) else text)
        limit -= len(shown[-1]) + 2
    comma = "," if isinstance(value, tuple) and len(value) == 1 else ""
    return f"{opening}{', '.join(shown)}{comma}{closing}"
