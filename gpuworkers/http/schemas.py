"""What a parameter takes. Its annotation alone decides what a caller's value becomes, never the value itself.

A schema is given plain JSON values, the `bytes` of a file, or the array of a tensor.
"""

import contextlib
import os
from collections.abc import Callable, Iterable, Mapping, Sequence, Set
from typing import Annotated, Any

import msgspec
import numpy as np
from numpy.typing import NDArray

from .limits import JSON_DEPTH
from .paths import Roots, looks_like_location, within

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
    has_path = False
    """Whether it has a `FilePath` at any depth."""

    def convert(self, value: Any) -> Any:
        """What the task is sent for `value`."""
        if type(value) not in self.takes:
            raise Mismatch(f"expected {self.expected}, not {_NAMES[type(value)]}.")
        return self._convert(value)

    def _convert(self, value: Any) -> Any:
        raise NotImplementedError

    def at(self, place: int | str | None) -> "Sequence[Schema]":
        """Its schemas for an index of an array or a key of an object. None asks for those of the keys."""
        return ()


class Untyped(Schema):
    """Anything. The task may well open a text, so one that looks like a path or a URL is checked as one."""

    takes, expected, takes_text = frozenset(_NAMES), "any value", True

    def __init__(self, roots: Roots) -> None:
        self.document = {}
        self._roots = roots

    def _convert(self, value: Any, depth: int = 0) -> Any:
        kind = type(value)
        if kind is str or (kind is bytes and b"\0" not in value):
            text = os.fsdecode(value)
            if looks_like_location(text) and within(text, self._roots) is None:
                raise Mismatch(
                    "it looks like a URL, or a path outside media_roots, and workers open neither. "
                    "If it is only data, the task must annotate this parameter, as `str` or `bytes`."
                )
        elif kind is list or kind is dict:
            if depth >= JSON_DEPTH:
                raise Mismatch(f"it is nested over {JSON_DEPTH} deep. Flatten it.")
            members = value if kind is list else [*value, *value.values()]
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
            return msgspec.convert(_as_text(value), self.annotation)
        except msgspec.ValidationError as error:
            reason = f"expected {self.expected}" if "enum" in self.document else error
            raise Mismatch(f"{reason}.") from None


def _as_text(value: Any) -> Any:
    try:
        return value.decode() if type(value) is bytes else value
    except UnicodeDecodeError:
        raise Mismatch("expected text, and this is not UTF-8.") from None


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
    takes, expected, takes_text, has_path = frozenset({str, bytes}), "a path", True, True

    def __init__(self, roots: Roots) -> None:
        self.document = {"type": "string", "format": "path"}
        self._roots = roots

    def _convert(self, value: Any) -> Any:
        if (path := within(_as_text(value), self._roots)) is None:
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
                may_round = self.dtype is not None
                is_finite = array.dtype.kind == "f" and np.isfinite(array).all()
                if is_finite and (may_round or keeps_integers(array, given)):
                    return array
                if array.dtype.kind in "biu" and np.array_equal(array, given):
                    return array
        raise Mismatch(f"expected {self.expected}: lists of equal length, with values that fit the type.")


def keeps_integers(array: NDArray[Any], given: NDArray[Any]) -> bool:
    """Whether `array` has each integer of the objects in `given` exactly. NumPy rounds them among floats."""
    if array.dtype.kind != "f":
        return True
    large = np.abs(array.astype(np.float64)) >= 2**53
    pairs = zip(given[large], array[large].tolist(), strict=True)
    return all(int(each) == kept for each, kept in pairs if isinstance(each, int | np.integer))


class List(Schema):
    takes, expected = frozenset({list}), "an array"

    def __init__(self, item: Schema) -> None:
        self.item, self.has_path = item, item.has_path
        self.document = {"type": "array", "items": item.document}

    def _convert(self, value: Any) -> Any:
        return _convert_members((place, self.item, member) for place, member in enumerate(value))

    def at(self, place: int | str | None) -> Sequence[Schema]:
        return [self.item] if isinstance(place, int) else ()


class Tuple(Schema):
    takes = frozenset({list})

    def __init__(self, items: Sequence[Schema]) -> None:
        self._items, count = items, len(items)
        self.has_path = any(item.has_path for item in items)
        self.expected = f"an array of {count}"
        documents = [item.document for item in items]
        self.document = {"type": "array", "prefixItems": documents, "minItems": count, "maxItems": count}

    def _convert(self, value: Any) -> Any:
        if len(value) != len(self._items):
            raise Mismatch(f"expected {self.expected}, not of {len(value)}.")
        return _convert_members(zip(range(len(value)), self._items, value, strict=True))

    def at(self, place: int | str | None) -> Sequence[Schema]:
        return self._items[place : place + 1] if isinstance(place, int) else ()


class Object(Schema):
    """`fields` have schemas of their own, and `other` is that of any other key.

    Keys stay text, and are checked only if `key`, their own schema, has a path.
    """

    takes, expected = frozenset({dict}), "an object"

    def __init__(
        self,
        other: Schema,
        fields: Mapping[str, Schema],
        required: Sequence[str] = (),
        key: Schema | None = None,
    ) -> None:
        self.fields, self._other, self._required = fields, other, required
        self._by_key = fields
        self._key = key if key and key.has_path else None
        self.has_path = bool(self._key) or any(each.has_path for each in (other, *fields.values()))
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
        if self._key:
            _check_keys([self._key], value)
        members = ((key, self._by_key.get(key, self._other), member) for key, member in value.items())
        return dict(zip(value, _convert_members(members), strict=True))

    def at(self, place: int | str | None) -> Sequence[Schema]:
        if place is None:
            return [self._key] if self._key else ()
        return [self._by_key.get(place, self._other)] if isinstance(place, str) else ()


class PydanticModel(Object):
    """The model's own rules are checked too, so that a caller who breaks one hears which.

    A field's schema holds under each of its names, since the model's settings say which of them it reads.
    """

    def __init__(self, model: Any, other: Schema, schema_of: Callable[[Any], Schema]) -> None:
        fields, required, names, aliases = {}, [], [], []
        self._nested_paths = []
        for name, field in model.model_fields.items():
            schema, keys = schema_of(field.annotation), []
            for alias in getattr(field.validation_alias, "choices", [field.validation_alias]):
                steps = getattr(alias, "path", [alias])
                if len(steps) == 1:
                    keys.append(steps[0] or field.alias or name)
                elif schema.has_path:
                    self._nested_paths.append((alias, schema))
            if keys:
                fields[keys[0]] = schema
                required += keys[:1] if field.is_required() else []
            names += [(name, schema), (field.alias or name, schema)]
            aliases += [(key, schema) for key in keys]
        super().__init__(other, fields, required)
        self._model = model
        self._required = ()  # Pydantic knows which names will do.
        # Where two fields share a key, a path wins, and then the field that has it as its alias.
        self._by_key = dict(sorted(names + aliases, key=lambda pair: pair[1].has_path))
        self.has_path = any(each.has_path for each in self._by_key.values())

    def _convert(self, value: Any) -> Any:
        from pydantic import ValidationError

        converted = super()._convert(value)
        for alias, schema in self._nested_paths:
            if type(found := alias.search_dict_for_path(value)) in _NAMES:
                _convert_members([(".".join(map(str, alias.path)), schema, found)])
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
        self.inner, self.has_path = inner, inner.has_path
        self._annotation = Annotated[base, *constraints]
        self.takes, self.expected, self.takes_text = inner.takes, inner.expected, inner.takes_text
        self.document = msgspec.json.schema(self._annotation) | inner.document

    def _convert(self, value: Any) -> Any:
        try:
            return msgspec.convert(self.inner.convert(value), self._annotation)
        except msgspec.ValidationError as error:
            raise Mismatch(f"{error}.") from None

    def at(self, place: int | str | None) -> Sequence[Schema]:
        return self.inner.at(place)


class Union(Schema):
    """The first member that fits. A file prefers `bytes`, and so does a `data:` URL. Other text is a path
    wherever a member has one, at any depth, and is base64 only if no member takes it as text."""

    def __init__(self, members: Sequence[Schema]) -> None:
        self.members = members
        self.takes = frozenset[type]().union(*(member.takes for member in members))
        self.takes_text = any(member.takes_text for member in members)
        self.expected = ", or ".join(dict.fromkeys(member.expected for member in members))
        self.document = {"anyOf": [member.document for member in members]}
        self._binary = [member for member in members if find(member, Bytes)]
        self._paths = [member for member in members if find(member, FilePath)]
        self._others = [member for member in members if member not in self._binary]
        self._others.sort(key=lambda member: not member.has_path)
        self.has_path = any(member.has_path for member in members)

    def _convert(self, value: Any) -> Any:
        kind = type(value)
        is_binary = kind is bytes or (kind is str and is_data_url(value))
        groups = (self._binary if is_binary else [], self._paths, self._others, self._binary)
        *first, last = next(
            filter(None, ([each for each in group if kind in each.takes] for group in groups))
        )
        for member in first:
            with contextlib.suppress(Mismatch):
                return self._convert_as(member, value)
        return self._convert_as(last, value)

    def _convert_as(self, member: Schema, value: Any) -> Any:
        converted = member.convert(value)
        return _with_paths(self.members, converted) if self.has_path else converted

    def at(self, place: int | str | None) -> Sequence[Schema]:
        return [schema for member in self.members for schema in member.at(place)]


def _with_paths(alternatives: Sequence[Schema], value: Any) -> Any:
    """Make a path of each text that any alternative takes for one. The task cannot tell which was meant."""
    alternatives = [each for each in alternatives if each.has_path]
    if type(value) is str:
        path = _find_among(alternatives, FilePath)
        return path.convert(value) if path else value
    if not alternatives or type(value) not in (list, dict):
        return value
    if type(value) is dict:
        _check_keys([key for each in alternatives for key in each.at(None)], value)
    checked = value.copy()
    for place, member in enumerate(value) if type(value) is list else value.items():
        try:
            checked[place] = _with_paths([inner for each in alternatives for inner in each.at(place)], member)
        except Mismatch as mismatch:
            mismatch.place = _step(place) + mismatch.place
            raise
    return checked


def _check_keys(alternatives: Sequence[Schema], value: dict[str, Any]) -> None:
    if path := _find_among(alternatives, FilePath):
        _convert_members((key, path, key) for key in value)


def find(schema: Schema, *kinds: type) -> Any:
    """The schema, or the first alternative within it, that is of one of `kinds`. None if there is none."""
    if isinstance(schema, kinds):
        return schema
    if isinstance(schema, Constrained):
        return find(schema.inner, *kinds)
    return _find_among(schema.members, *kinds) if isinstance(schema, Union) else None


def _find_among(alternatives: Iterable[Schema], *kinds: type) -> Any:
    return next(filter(None, (find(each, *kinds) for each in alternatives)), None)
