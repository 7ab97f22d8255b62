"""Translates a task's annotations into the types that Pydantic checks a caller's values against.

The annotation alone decides what a value becomes. The outcome must fit in a message, so a tuple or a set
stays a list, an enum its value, and a model a dict.
"""

import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from datetime import date, datetime
from decimal import Decimal
from enum import Enum
from functools import partial
from os import PathLike
from types import GenericAlias, NoneType, UnionType
from typing import Annotated, Any, Literal, NotRequired, Required, Union, cast, get_args, get_origin
from uuid import UUID

import msgspec
import numpy as np
import pydantic
from numpy.typing import NDArray
from pydantic import AfterValidator, Field, StrictBool, StrictFloat, StrictInt, WithJsonSchema
from typing_extensions import TypedDict  # Before Python 3.12, Pydantic refuses the one in `typing`.

from .errors import Mismatch
from .hints import is_subclass, resolve
from .json_values import as_float
from .paths import (
    Every,
    Pattern,
    Roots,
    as_path,
    check_members,
    check_untyped,
    looks_like_location,
    with_paths,
    within,
)
from .schema import DTYPE, UNION_MEMBER, Schema, Takes
from .tensors import as_array

_as_text = pydantic.TypeAdapter(str).validate_python
"""It decodes a file."""
_SCALARS = {NoneType: NoneType, str: str, bool: StrictBool, int: StrictInt, float: StrictFloat}
_FLOAT_MEMBER = Schema(Annotated[StrictFloat, pydantic.BeforeValidator(as_float)])
_SHORTEST_JPEG = 128
"""In base64, where it starts with a slash."""
_DATA_URL = re.compile(r"data:[^,]{0,256};base64,")
# Or a million wrong members would make a million errors. Before 2.14, Pydantic's `FailFast` takes no dict.
_FAIL_FAST = pydantic.GetPydanticSchema(lambda kind, build: cast(Any, build(kind)) | {"fail_fast": True})
_BOUNDABLE = (int, float, str, bytes, list, dict)
_META_FIELDS = ("gt", "ge", "lt", "le", "multiple_of", "min_length", "max_length", "description", "examples")


def schema_of(
    hint: Any, owner: Any, roots: Roots, enclosing: tuple[Any, ...] = (), *, is_prose: bool = False
) -> Schema:
    """`hint` is an annotation of the function or class `owner`.

    With `is_prose`, text that has no annotation is known to name no file.
    """
    hint = Any if (hint := resolve(hint, owner)) in enclosing else hint

    def inner(member: Any, of: Any = owner) -> Schema:
        return schema_of(member, of, roots, (*enclosing, hint), is_prose=is_prose)

    def member_of(kind: Any) -> Schema:
        return _FLOAT_MEMBER if (schema := inner(kind)).type is StrictFloat else schema

    origin, arguments = get_origin(hint) or hint, get_args(hint)
    if origin is Annotated and (get_origin(arguments[0]) or arguments[0]) in _BOUNDABLE:
        return _bounded(inner(arguments[0]), [each for each in arguments if isinstance(each, msgspec.Meta)])
    if origin in (Annotated, Required, NotRequired):
        return inner(arguments[0])
    if origin in (Union, UnionType):
        members = [each for each in arguments if not is_subclass(each, BaseException)]
        return _union([*map(inner, members or [Any])], roots)
    if origin is NDArray or is_subclass(origin, np.ndarray):
        return _array(arguments)
    for alias in ("__supertype__", "__value__"):  # A NewType, or a `type` statement.
        if hasattr(origin, alias):
            return inner(getattr(origin, alias))
    if isinstance(origin, type) and origin in _SCALARS:
        return Schema(_SCALARS[origin])
    if origin in (UUID, Decimal, datetime, date):
        document = msgspec.json.schema(origin) | ({"format": "date-time"} if origin is datetime else {})
        return _plain(partial(_from_text, origin), document)
    if origin is Literal or is_subclass(origin, Enum):
        choices = tuple(getattr(each, "value", each) for each in arguments or origin)
        if choices and all(each is None or type(each) in (int, str) for each in choices):
            return Schema(Annotated[Literal[choices], pydantic.BeforeValidator(_as_choice)])
    if origin in (bytes, bytearray, memoryview):
        return _plain(_as_bytes, {"type": "string", "contentEncoding": "base64"})
    if is_subclass(origin, PathLike):
        return _plain(lambda it: as_path(_as_text(it), roots), {"type": "string", "format": "path"}, ())
    if hasattr(origin, "__required_keys__"):  # A TypedDict.
        hints = {name: resolve(each, origin) for name, each in origin.__annotations__.items()}
        required = [name for name in hints if name in origin.__required_keys__]
        required = [name for name in required if get_origin(hints[name]) is not NotRequired]
        return _object({name: inner(each, origin) for name, each in hints.items()}, required, roots)
    if is_subclass(origin, pydantic.BaseModel):
        return _model(origin, partial(inner, of=origin), roots)
    if is_subclass(origin, Mapping):
        key, value, *_ = (*arguments, Any, Any)
        return _mapping(inner(key), member_of(value), roots)
    if origin is tuple and arguments and arguments[-1] is not ...:
        items = [*map(member_of, arguments)]
        fixed = GenericAlias(tuple, tuple(item.type for item in items))
        return Schema(Annotated[fixed, AfterValidator(list)], _paths_under(enumerate(items)))
    if origin in (list, tuple, set, frozenset, Sequence, Iterable):
        item = member_of(arguments[0] if arguments else Any)
        kind: Any = Annotated[GenericAlias(list, item.type), pydantic.Strict(), _FAIL_FAST]
        return Schema(kind, _paths_under([(Every.ITEM, item)]))
    return _plain(lambda it: check_untyped(it, None if is_prose else roots), {})


def _plain(convert: Callable[[Any], Any], document: dict[str, Any], *paths: Pattern) -> Schema:
    return Schema(Annotated[Any, pydantic.PlainValidator(convert), WithJsonSchema(document)], paths)


def _paths_under(members: Iterable[tuple[Every | int | str, Schema]]) -> tuple[Pattern, ...]:
    return tuple((step, *pattern) for step, member in members for pattern in member.paths)


def _guarded(kind: Any, paths: tuple[Pattern, ...], roots: Roots) -> Any:
    return Annotated[kind, AfterValidator(lambda it: with_paths(it, paths, roots))] if paths else kind


def _as_choice(value: Any) -> Any:
    """To Pydantic's `Literal`, as to Python, `true` and `1.0` equal 1. In a list they equal no choice."""
    return _as_text(value) if type(value) is bytes else [value] if type(value) in (bool, float) else value


def _from_text(kind: type, value: Any) -> Any:
    """Pydantic's strict mode takes no text for these, and its lax mode takes "1" for a time in 1970."""
    try:
        return msgspec.convert(_as_text(value), kind)
    except msgspec.ValidationError as error:
        raise Mismatch(f"{error}.") from None


def _is_data_url(value: Any) -> bool:
    return type(value) is str and _DATA_URL.match(value) is not None


def _is_base64(text: str, roots: Roots) -> bool:
    """For a parameter that takes paths too. A short text such as `/srv/a/b` is both, and means the path."""
    is_path = text.startswith("/") and len(text) < _SHORTEST_JPEG and not text.endswith("=")
    if is_path or not text or within(text, roots):
        return False
    with suppress(Mismatch):
        return bool(_as_bytes(text))
    return False


def _as_bytes(value: Any) -> Any:
    if type(value) is bytes:
        return value
    try:
        return msgspec.convert(value.partition(",")[2] if _is_data_url(value) else value, bytes)
    except msgspec.ValidationError:
        raise Mismatch("Input should be a file or base64.") from None


def _array(arguments: tuple[Any, ...]) -> Schema:
    """From those of `NDArray[np.uint8]`, or of `np.ndarray[Any, np.dtype[np.uint8]]`."""
    scalar = (get_args(arguments[-1]) or arguments[-1:])[0] if arguments else None
    dtype = np.dtype(scalar) if scalar in np.sctypeDict.values() else None
    name = "numbers" if dtype is None else dtype.name
    document = {"type": "array", "description": f"Nested lists, as an array of {name}", DTYPE: name}
    return _plain(lambda it: as_array(it, dtype), document)


def _bounded(schema: Schema, constraints: Sequence[msgspec.Meta]) -> Schema:
    kind = schema.type
    for meta in constraints:
        options = {name: getattr(meta, name) for name in _META_FIELDS if getattr(meta, name) is not None}
        pattern = re.compile(meta.pattern) if meta.pattern else None  # So that Python's syntax holds.
        kind = Annotated[kind, Field(**options, pattern=pattern, json_schema_extra=meta.extra_json_schema)]
    if schema.takes.file:  # A bound on bytes is not one on their base64.
        kind = Annotated[kind, WithJsonSchema(schema.document)]
    return Schema(kind, schema.paths)


def _union(members: Sequence[Schema], roots: Roots) -> Schema:
    """The first member that fits. A file prefers `bytes`, and so does a `data:` URL. Other text is a path
    wherever any member has one, since the task cannot tell which was meant. It is base64 only if no
    member takes it as text, or if it can be no path."""
    if len(members) == 1:
        return members[0]
    paths = tuple(dict.fromkeys(pattern for each in members for pattern in each.paths))
    if len(others := [each for each in members if each.type is not NoneType]) < len(members):
        return Schema(Union[_union(others, roots).type, None] if others else NoneType, paths)  # noqa: UP007

    def first_of(chosen: Sequence[Schema]) -> Any:
        tagged = [
            Annotated[_guarded(each.type, paths, roots), pydantic.Tag(f"{UNION_MEMBER}{number}")]
            for number, each in enumerate(chosen)
        ]
        return Annotated[Union[*tagged], Field(union_mode="left_to_right")] if tagged[1:] else tagged[0]

    def among(is_chosen: Callable[[Takes], bool]) -> Callable[[Any], Any] | None:
        chosen = [each for each in members if is_chosen(each.takes)]
        return Schema(first_of(chosen)).convert if chosen else None

    file, tensor = among(lambda takes: takes.file), among(lambda takes: takes.tensor)
    path = among(lambda takes: takes.path)
    text = path or among(lambda takes: takes.text and not takes.file)
    preferred = {bytes: file or text, str: text, np.ndarray: tensor}

    def choose(value: Any, first_that_fits: Callable[[Any], Any]) -> Any:
        is_file = file and (_is_data_url(value) or (path and type(value) is str and _is_base64(value, roots)))
        convert = file if is_file else preferred.get(type(value))
        return (convert or first_that_fits)(value)

    paths_first = first_of(sorted(members, key=lambda each: not each.paths))
    return Schema(Annotated[paths_first, pydantic.WrapValidator(choose)], paths)


def _mapping(key: Schema, value: Schema, roots: Roots) -> Schema:
    """Keys stay text, as JSON has them. One that looks like a path or a URL must fit its annotation."""

    def check_key(text: str) -> str:
        if looks_like_location(text):
            key.convert(text)
        return text

    keys = str if key.type is str else Annotated[str, AfterValidator(check_key)]
    as_keys: tuple[Pattern, ...] = ((Every.KEY,),) if () in key.paths else ()
    kind: Any = Annotated[GenericAlias(dict, (keys, value.type)), _FAIL_FAST]
    return Schema(_guarded(kind, as_keys, roots), as_keys + _paths_under([(Every.VALUE, value)]))


def _object(fields: Mapping[str, Schema], required: Sequence[str], roots: Roots) -> Schema:
    """A key that is not one of `fields` has no annotation, and nor has its value."""

    def check_others(value: dict[str, Any]) -> dict[str, Any]:
        check_members([item for item in value.items() if item[0] not in fields], roots)
        return value

    kinds = {key: each.type if key in required else NotRequired[each.type] for key, each in fields.items()}
    typed = pydantic.with_config(extra="allow")(TypedDict("Object", kinds))  # type: ignore[operator]
    kind: Any = Annotated[typed, AfterValidator(check_others), _described(fields, required)]
    return Schema(kind, _paths_under(fields.items()))


def _described(fields: Mapping[str, Schema], required: Sequence[str]) -> WithJsonSchema:
    """In place, where Pydantic would refer to a definition, so that each document is whole in itself."""
    properties = {key: each.document for key, each in fields.items()}
    return WithJsonSchema({"type": "object", "properties": properties, "required": [*required]})


def _model(model: type[pydantic.BaseModel], translate: Callable[[Any], Schema], roots: Roots) -> Schema:
    """A field is checked under each of its names, since the model's settings say which of them it reads.

    The model's own rules come last, so that its validators never see a path from outside the roots.
    """

    def check_rules(value: Any) -> Any:
        model.model_validate(value)
        return value

    schemas = {name: translate(field.annotation) for name, field in model.model_fields.items()}
    if issubclass(model, pydantic.RootModel):
        root = schemas["root"]
        return Schema(Annotated[root.type, AfterValidator(check_rules)], root.paths)
    fields, shown, required = dict(schemas), {}, []
    patterns: list[Pattern] = []
    for name, field in model.model_fields.items():
        schema, alias = schemas[name], field.validation_alias or field.alias or name
        routes = [getattr(each, "path", [each]) for each in getattr(alias, "choices", [alias])]
        keys = [route[0] for route in routes if len(route) == 1]
        fields = {field.alias or name: schema} | fields | dict.fromkeys(keys, schema)
        if keys:
            shown[keys[0]] = schema
            required += keys[:1] if field.is_required() else []
        patterns += [(*at, *each) for at in (*routes, [name], [field.alias or name]) for each in schema.paths]
    paths = tuple(dict.fromkeys(patterns))
    kind = _guarded(_object(fields, (), roots).type, paths, roots)
    return Schema(Annotated[kind, AfterValidator(check_rules), _described(shown, required)], paths)
