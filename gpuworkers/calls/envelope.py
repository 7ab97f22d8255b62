"""Bytes, paths and NumPy values as plain JSON, without pickle.

An envelope is `{"__gpuworkers__": VERSION, "type": ..., ...}`. Its bytes are either inline, as base64 under
`data`, or a `span` of a stored `payload`. All the large values of one message share one payload.

Each type is written with the version that introduced it, and a reader refuses a later version by name.
A user's dict that a reader would take for an envelope travels in one, as a list of pairs.
"""

import base64
import os
from collections.abc import Callable, Iterable, Mapping
from operator import is_
from pathlib import Path, PurePath
from typing import Any

from kombu.exceptions import EncodeError
from kombu.utils import json

from ..errors import PayloadError
from ..settings.units import KiB, MiB, format_size
from . import arrays
from .payload import Buffer, Payload
from .plain_json import read_plain

MARK = "__gpuworkers__"
FORMAT_VERSION = 2
VERSIONS = {"bytes": 1, "path": 1, "array": 1, "scalar": 1, "json": 1, "dict": 2, "masked": 2, "matrix": 2}
INLINE_BYTES = 16 * KiB
"""How much binary data one message carries itself."""
INLINE_JSON_BYTES = 256 * KiB
"""Roughly how large a text, list or dict may be before it goes by reference too."""
INLINE_ONLY_LIMIT_BYTES = 16 * MiB
"""For values that cannot go by reference: those of signatures that a message carries for later."""

_BYTES_A_MEMBER = 8
_PLAIN = frozenset({int, float, bool, type(None)})
_SEQUENCES = (list, tuple)
_CONTAINERS = (list, tuple, dict)
_TEXT = frozenset({str})
_KOMBU_KEYS = frozenset({"__type__", "__value__"})


class Packed(dict[str, Any]):
    """An envelope that was received and not opened. Packing hands it on, where it would escape a dict."""


def _envelope(kind: str, **fields: Any) -> dict[str, Any]:
    return {MARK: VERSIONS[kind], "type": kind, **fields}


def _looks_encoded(value: Mapping[Any, Any]) -> bool:
    """Whether a reader would take it for an envelope: ours, or one of kombu's JSON serializer."""
    return MARK in value or value.keys() == _KOMBU_KEYS


def _rebuild(value: Any, convert: Callable[[Any], Any]) -> Any:
    """A list, tuple or dict with `convert` applied to its members; the same object if none changed."""
    if isinstance(value, dict):
        members = list(map(convert, value.values()))
        return value if all(map(is_, members, value.values())) else dict(zip(value, members, strict=True))
    if not isinstance(value, _SEQUENCES) or _PLAIN.issuperset(map(type, value)):
        return value
    items = list(map(convert, value))
    return value if all(map(is_, items, value)) else items


def _require_plain_keywords(kwargs: Mapping[str, Any]) -> None:
    """Celery merges and inspects keyword arguments, so their dict cannot be put in an envelope."""
    if _looks_encoded(kwargs):
        raise PayloadError(
            f"A call cannot have the keyword {MARK}, or just __type__ and __value__. "
            "Pass them in a dict, as one argument."
        )


def mark_packed(value: Any) -> Any:
    """`value` as it came off the wire, made safe to pack again."""
    if isinstance(value, dict) and MARK in value:
        return Packed(value)
    return _rebuild(value, mark_packed)


def open_marked(value: Any, unpack: Callable[[Any], Any]) -> Any:
    """Open only what is known to be packed, in a value that may also hold a user's own dicts."""
    if isinstance(value, Packed):
        return unpack(value)
    return _rebuild(value, lambda member: open_marked(member, unpack))


def escape(value: Any) -> Any:
    """Packing for pickle, which carries all else itself: only keep a user's dicts from being opened."""
    if isinstance(value, Packed):
        return dict(value)
    escaped = _rebuild(value, escape)
    if isinstance(value, dict) and MARK in value:
        return _envelope("dict", items=list(escaped.items()))
    return escaped


def exception_argument(value: Any) -> Any:
    """Readers open no envelopes in an exception, so an argument that kombu would misread goes as its repr."""

    def is_misread(each: Any) -> bool:
        if isinstance(each, dict):
            return each.keys() == _KOMBU_KEYS or any(map(is_misread, each.values()))
        return isinstance(each, list | tuple) and any(map(is_misread, each))

    return brief(value) if is_misread(value) else value


def is_reference(value: Any) -> bool:
    """Whether it has the form of an envelope whose bytes are in a payload."""
    return isinstance(value, dict) and value.keys() >= {MARK, "type", "payload", "where", "span"}


def may_refer(encoded: bytes) -> bool:
    """False if unpacking what a serializer wrote will read no payload."""
    return b"span" in encoded and MARK.encode() in encoded


class Packer:
    """Packs the values of one message, and collects the bytes that go by reference. One thread uses it."""

    def __init__(self, where: str | None, *, native: bool = False) -> None:
        """`where` names the payload store; None keeps everything inline.

        With `native`, whatever Celery's own serializer can carry is left to it.
        """
        self._where = where
        self._native = native
        self._inline = 0
        self._stored = 0
        self._json = 0
        self.payload: Payload | None = None
        self.parts: list[Buffer] = []

    @property
    def size(self) -> int:
        """Roughly how many bytes have been packed."""
        return self._inline + self._stored + self._json

    def pack_call(self, args: Iterable[Any], kwargs: Mapping[str, Any]) -> tuple[Any, Any]:
        """Pack each argument, and leave the list and the dict that hold them as they are."""
        _require_plain_keywords(kwargs)
        return _rebuild(args, self.pack), _rebuild(kwargs, self.pack)

    def pack(self, value: Any) -> Any:
        kind = type(value)
        if kind in _PLAIN:
            return value
        if kind is str:
            self._json += len(value)
            return value if len(value) <= INLINE_JSON_BYTES else self._bulky(value, len(value))
        if kind is bytes and not self._native:
            return self._binary("bytes", value)
        if kind is Packed:
            return dict(value)
        if isinstance(value, _CONTAINERS):
            before = self._json
            self._json += _BYTES_A_MEMBER * len(value)
            packed = self._dict(value) if isinstance(value, dict) else _rebuild(value, self.pack)
            size = self._json - before
            return packed if size <= INLINE_JSON_BYTES else self._bulky(packed, size)
        if isinstance(value, PurePath):
            return _envelope("path", path=os.fspath(value))
        if arrays.is_numpy(value):
            return self._array(value)
        if isinstance(value, Buffer):
            if not self._native:
                return self._binary("bytes", bytes(value))
            self._inline += len(value)
        elif arrays.is_tensor(value):
            return self.pack(arrays.tensor_to_array(value))
        return value

    def _dict(self, value: dict[Any, Any]) -> Any:
        if hasattr(value, "subtask_type"):  # It is one of Celery's signatures.
            _require_plain_keywords(value["kwargs"])
        if not _TEXT.issuperset(map(type, value)):
            value = self._with_plain_keys(value)
        packed = _rebuild(value, self.pack)
        return _envelope("dict", items=list(packed.items())) if _looks_encoded(value) else packed

    def _with_plain_keys(self, value: dict[Any, Any]) -> dict[Any, Any]:
        if any(map(arrays.is_numpy, value)):
            value = {key.item() if arrays.is_numpy(key) else key: member for key, member in value.items()}
        if not self._native and any(isinstance(key, str) for key in value):
            for key in value:
                if type(key) in _PLAIN and (text := json.dumps(key)) in value:
                    raise PayloadError(f"A dict has {key!r} and {text!r}, the same key in JSON. Rename one.")
        return value

    def _bulky(self, value: Any, size: int) -> Any:
        if self._native or self._where is None:
            return value
        self._json -= size
        return self._binary("json", json.dumps(value).encode())

    def _array(self, value: Any) -> Any:
        if self._native and isinstance(value, float | str | bytes):
            return value
        if arrays.is_masked(value):
            return _envelope("masked", parts=self.pack(arrays.masked_parts(value)))
        if (strings := arrays.strings_in(value)) is not None:
            return self.pack(strings)
        import numpy

        kind, array = arrays.kind_of(value), numpy.asarray(value)
        dtype = arrays.describe_dtype(array.dtype)
        return self._binary(kind, array.tobytes(), dtype=dtype, shape=list(array.shape))

    def _binary(self, kind: str, data: bytes, **fields: Any) -> dict[str, Any]:
        if self._where is None or self._inline + len(data) <= INLINE_BYTES:
            self._inline += len(data)
            return _envelope(kind, **fields, data=base64.b64encode(data).decode())
        self.payload = self.payload or Payload(self._where, self.parts)
        return self._spanning(kind, data, fields | {"payload": self.payload.id, "where": self._where})

    def _spanning(self, kind: str, data: bytes, fields: Mapping[str, Any]) -> dict[str, Any]:
        start, self._stored = self._stored, self._stored + len(data)
        self.parts.append(data)
        return _envelope(kind, **fields, span=[start, len(data)])


class Unpacker:
    """Turns envelopes back into values, reading each payload once. Never give it a value that it returned."""

    def __init__(self, read: Callable[[str, str], bytes] | None) -> None:
        """With no `read`, it opens only what is inline."""
        self._read = read
        self.payloads: dict[tuple[str, str], bytes] = {}

    def unpack(self, value: Any) -> Any:
        if isinstance(value, dict) and MARK in value:
            try:
                return self._open(value)
            except (LookupError, TypeError, ValueError) as error:
                raise PayloadError(
                    f"A damaged envelope ({error!r}). If {MARK!r} is a key of your own data, "
                    "send it from an app that has an up-to-date GpuPool."
                ) from None
        return _rebuild(value, self.unpack)

    def _open(self, envelope: Mapping[str, Any]) -> Any:
        if envelope[MARK] > FORMAT_VERSION:
            raise PayloadError(f"A value is in envelope format {envelope[MARK]!r}. Upgrade gpuworkers here.")
        kind = envelope["type"]
        if envelope[MARK] != VERSIONS[kind]:
            raise ValueError(f"no {kind} in format {envelope[MARK]}")
        if kind == "path":
            return Path(envelope["path"])
        if kind == "bytes":
            return bytes(self._bytes(envelope))
        if kind == "json":
            return self.unpack(read_json(bytes(self._bytes(envelope))))
        if kind == "dict":
            return {key: self.unpack(member) for key, member in envelope["items"]}
        try:
            import numpy
        except ImportError:
            return Packed(envelope)
        if kind == "masked":
            return arrays.masked_from(self.unpack(envelope["parts"]))
        dtype = arrays.parse_dtype(envelope["dtype"])
        array = numpy.ndarray(envelope["shape"], dtype, bytearray(self._bytes(envelope)))
        if kind == "matrix":
            return array.view(numpy.matrix)
        return array[()] if kind == "scalar" else array

    def _bytes(self, envelope: Mapping[str, Any]) -> Buffer:
        if "data" in envelope:
            return base64.b64decode(envelope["data"])
        key = (envelope["payload"], envelope["where"])
        if self._read is None:
            raise ValueError("it refers to a payload")
        if key not in self.payloads:
            self.payloads[key] = self._read(*key)
        start, length = envelope["span"]
        data = memoryview(self.payloads[key])[start : start + length]
        if len(data) != length:
            raise PayloadError(f"Payload {key[0]} was cut short. Send the task again.")
        return data


def to_json(value: Any) -> bytes:
    """With all its envelopes inline."""
    packed = Packer(None).pack(value)
    try:
        return str(json.dumps(packed)).encode()
    except (TypeError, ValueError) as error:
        raise EncodeError(error) from None  # As for an argument or a result.


def from_json(text: bytes) -> Any:
    return Unpacker(None).unpack(read_json(text))


def read_json(text: bytes) -> Any:
    """As kombu reads it. Envelopes are left closed."""
    return read_plain(text) or json.loads(text)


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
    if type(value) in _PLAIN or (type(value) in _CONTAINERS and not value):
        return repr(value)
    if isinstance(value, str):
        return repr(value[:limit])[:limit]
    if isinstance(value, Buffer) and len(value) > 32:
        return f"<{len(value)} bytes>"
    if getattr(value, "ndim", 0) and hasattr(value, "dtype"):
        return f"<{value.dtype} array {tuple(value.shape)}>"
    if not isinstance(value, _CONTAINERS):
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
