"""What a parameter takes. Its annotation alone decides what a caller's value becomes, never the value itself.

A schema is given plain JSON values, the `bytes` of a file, or the array of a tensor.
"""

import contextlib
import os
from collections.abc import Iterable, Mapping, Sequence, Set
from typing import Annotated, Any

import msgspec
import numpy as np

from .limits import JSON_DEPTH
from .paths import LONGEST_PATH, Roots, looks_like_location, within

_NUMBERS = frozenset({bool, int, float})
_SIMPLE = _NUMBERS | {type(None)}
_NAMES: dict[type, str] = {
    str: "text",
    bytes: "a file",
    list: "an array",
    dict: "an object",
    type(None): "null",
}
_NAMES |= {bool: "a boolean", int: "a number", float: "a number", np.ndarray: "a tensor"}


class Mismatch(Exception):
    """A value does not fit. `place` leads to it from the argument, as in `[2].source`."""

    place = ""


class Schema:
    takes: Set[type]
    """The types of value that it may accept."""
    expected: str
    """What it takes, to complete "expected ..."."""
    document: dict[str, Any]
    """Its JSON Schema."""
    takes_text = False
    """Whether the text of a form's field is the value itself, and not the value's JSON."""

    def convert(self, value: Any) -> Any:
        """What the task is sent for `value`."""
        if type(value) not in self.takes:
            raise Mismatch(f"expected {self.expected}, not {_NAMES[type(value)]}.")
        return self._convert(value)

    def _convert(self, value: Any) -> Any:
        raise NotImplementedError


class Untyped(Schema):
    """Anything. The task may well open a text, so one that looks like a path or a URL is checked as one."""

    takes, expected, takes_text = frozenset(_NAMES), "any value", True

    def __init__(self, roots: Roots) -> None:
        self.document = {}
        self._roots = roots

    def _convert(self, value: Any, depth: int = 0) -> Any:
        kind = type(value)
        if kind is str or (kind is bytes and len(value) <= LONGEST_PATH and b"\0" not in value):
            text = os.fsdecode(value)
            if looks_like_location(text) and within(text, self._roots) is None:
                raise Mismatch(
                    "it looks like a URL, or a path outside media_roots, and workers open neither. "
                    "If it is only data, the task must annotate this parameter, as `str` or `bytes`."
                )
        elif kind is list or kind is dict:
            if depth >= JSON_DEPTH:
                raise Mismatch(f"it is nested over {JSON_DEPTH} deep. Flatten it.")
            members = value if kind is list else value.values()
            if not _SIMPLE.issuperset(map(type, members)):
                for member in members:
                    self._convert(member, depth + 1)
        return value


class Scalar(Schema):
    """A number, a boolean, text, null or a `Literal`, or what JSON writes as text, such as a date."""

    def __init__(self, annotation: Any) -> None:
        self.annotation = annotation
        self.document = msgspec.json.schema(annotation)
        choices = self.document.get("enum")
        kind = self.document.get("type", "")
        takes: dict[str, set[type]] = {
            "string": {str},
            "number": {int, float},
            "integer": {int},
            "boolean": {bool},
        }
        self.takes = set(map(type, choices)) if choices else takes.get(kind, {type(None)})
        self.takes_text = str in self.takes
        if self.takes_text:
            self.takes = self.takes | {bytes}
        named = {"string": "text", "integer": "an integer", "null": "null"}.get(kind, f"a {kind}")
        self.expected = "one of " + ", ".join(map(repr, choices)) if choices else named

    def _convert(self, value: Any) -> Any:
        try:
            return msgspec.convert(value.decode() if type(value) is bytes else value, self.annotation)
        except UnicodeDecodeError:
            raise Mismatch("expected text, and this is not UTF-8.") from None
        except msgspec.ValidationError as error:
            reason = f"expected {self.expected}" if "enum" in self.document else error
            raise Mismatch(f"{reason}.") from None


class Bytes(Schema):
    takes, expected, takes_text = frozenset({bytes, str}), "a file or base64", True

    def __init__(self) -> None:
        self.document = {"type": "string", "contentEncoding": "base64"}

    def _convert(self, value: Any) -> Any:
        if type(value) is bytes:
            return value
        try:
            return msgspec.convert(value.partition(",")[2] if is_data_url(value) else value, bytes)
        except msgspec.ValidationError:
            raise Mismatch("expected a file or base64, and this text is not base64.") from None


def is_data_url(text: str) -> bool:
    return text.startswith("data:") and text[:256].partition(",")[0].endswith(";base64")


class FilePath(Schema):
    takes, expected, takes_text = frozenset({str}), "a path", True

    def __init__(self, roots: Roots) -> None:
        self.document = {"type": "string", "format": "path"}
        self._roots = roots

    def _convert(self, value: Any) -> Any:
        if (path := within(value, self._roots)) is None:
            raise Mismatch(
                "workers fetch no URLs, and read only absolute paths within the model's media_roots"
                + ("." if self._roots else ", of which it has none.")
            )
        return path


class Array(Schema):
    takes = frozenset({list, np.ndarray})

    def __init__(self, dtype: np.dtype[Any] | None) -> None:
        self.dtype = dtype
        self.expected = f"an array of {'numbers' if dtype is None else dtype}"
        self.document = {"type": "array", "description": f"Nested lists, as {self.expected}"}

    def _convert(self, value: Any) -> Any:
        if type(value) is np.ndarray:
            if self.dtype is not None and value.dtype != self.dtype:
                raise Mismatch(f"expected {self.expected}, not of {value.dtype}.")
            return value
        # As objects first, since one long text among many values would make NumPy widen them all.
        with contextlib.suppress(ValueError, OverflowError, RuntimeError), np.errstate(all="ignore"):
            given = np.array(value, dtype=object)
            if _NUMBERS.issuperset(map(type, given.flat)):
                array = np.array(value, dtype=self.dtype)
                if array.dtype.kind == "f" and np.isfinite(array).all():
                    return array
                if array.dtype.kind in "biu" and np.array_equal(array, given):
                    return array
        raise Mismatch(f"expected {self.expected}: lists of equal length, with values that fit the type.")


class List(Schema):
    takes, expected = frozenset({list}), "an array"

    def __init__(self, item: Schema) -> None:
        self.item = item
        self.document = {"type": "array", "items": item.document}

    def _convert(self, value: Any) -> Any:
        return _convert_members((place, self.item, member) for place, member in enumerate(value))


class Tuple(Schema):
    takes = frozenset({list})

    def __init__(self, items: Sequence[Schema]) -> None:
        self._items, count = items, len(items)
        self.expected = f"an array of {count}"
        documents = [item.document for item in items]
        self.document = {"type": "array", "prefixItems": documents, "minItems": count, "maxItems": count}

    def _convert(self, value: Any) -> Any:
        if len(value) != len(self._items):
            raise Mismatch(f"expected {self.expected}, not of {len(value)}.")
        return _convert_members(zip(range(len(value)), self._items, value, strict=True))


class Object(Schema):
    """`fields` have schemas of their own, and `other` is that of any other key."""

    takes, expected = frozenset({dict}), "an object"

    def __init__(self, other: Schema, fields: Mapping[str, Schema], required: Sequence[str] = ()) -> None:
        self.fields, self._other, self._required = fields, other, required
        properties = {name: field.document for name, field in fields.items()}
        self.document = {"type": "object"} | (
            {"properties": properties, "required": [*required]}
            if fields
            else {"additionalProperties": other.document}
        )

    def _convert(self, value: Any) -> Any:
        for name in self._required:
            if name not in value:
                raise Mismatch(f"the key {name!r} is missing.")
        members = ((key, self.fields.get(key, self._other), member) for key, member in value.items())
        return dict(zip(value, _convert_members(members), strict=True))


class PydanticModel(Object):
    """The model's own rules are checked too, so that a caller who breaks one hears which."""

    def __init__(
        self, model: Any, other: Schema, fields: Mapping[str, Schema], required: Sequence[str]
    ) -> None:
        super().__init__(other, fields, required)
        self._model = model

    def _convert(self, value: Any) -> Any:
        from pydantic import ValidationError

        converted = super()._convert(value)
        try:
            self._model.model_validate(converted)
        except ValidationError as error:
            first = error.errors()[0]
            mismatch = Mismatch(f"{first['msg']}.")
            mismatch.place = "".join(map(_step, first["loc"]))
            raise mismatch from None
        return converted


def _step(place: int | str) -> str:
    return f"[{place}]" if isinstance(place, int) else f".{place}"


def _convert_members(members: Iterable[tuple[int | str, Schema, Any]]) -> list[Any]:
    converted = []
    for place, schema, member in members:
        try:
            converted.append(schema.convert(member))
        except Mismatch as mismatch:
            mismatch.place = _step(place) + mismatch.place
            raise
    return converted


class Constrained(Schema):
    """`Annotated[..., msgspec.Meta(...)]`. `base` is the type of what `inner` gives."""

    def __init__(self, inner: Schema, base: type, constraints: Sequence[msgspec.Meta]) -> None:
        self.inner = inner
        self._annotation = Annotated[base, *constraints]
        self.takes, self.expected, self.takes_text = inner.takes, inner.expected, inner.takes_text
        self.document = msgspec.json.schema(self._annotation) | inner.document

    def _convert(self, value: Any) -> Any:
        try:
            return msgspec.convert(self.inner.convert(value), self._annotation)
        except msgspec.ValidationError as error:
            raise Mismatch(f"{error}.") from None


class Union(Schema):
    """The first member that fits. A file prefers `bytes`, and so does a `data:` URL. Other text is a path
    if a member is one, and is base64 only if no member takes it as text."""

    def __init__(self, members: Sequence[Schema]) -> None:
        self.members = members
        self.takes = frozenset[type]().union(*(member.takes for member in members))
        self.takes_text = any(member.takes_text for member in members)
        self.expected = ", or ".join(dict.fromkeys(member.expected for member in members))
        self.document = {"anyOf": [member.document for member in members]}
        self._binary = [member for member in members if find(member, Bytes)]
        self._paths = [member for member in members if isinstance(member, FilePath)]
        self._others = [member for member in members if member not in self._binary]

    def _convert(self, value: Any) -> Any:
        kind = type(value)
        is_binary = kind is bytes or (kind is str and is_data_url(value))
        groups = (self._binary if is_binary else [], self._paths, self._others, self._binary)
        *first, last = next(
            filter(None, ([each for each in group if kind in each.takes] for group in groups))
        )
        for member in first:
            with contextlib.suppress(Mismatch):
                return member.convert(value)
        return last.convert(value)


def find(schema: Schema, *kinds: type) -> Any:
    """The schema, or the first alternative within it, that is of one of `kinds`. None if there is none."""
    if isinstance(schema, kinds):
        return schema
    if isinstance(schema, Constrained):
        return find(schema.inner, *kinds)
    members = schema.members if isinstance(schema, Union) else ()
    return next(filter(None, (find(member, *kinds) for member in members)), None)
