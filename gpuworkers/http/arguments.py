"""A request's arguments, from its JSON, its form or its bare body, and from its query string."""

from typing import Any

from .errors import HttpError, wrong_argument
from .forms import Fields, JsonText, parse_multipart, parse_query
from .json_values import json_or_text, json_weight, loads
from .request import Request, parsed
from .schema import Takes
from .served import CallArgs, ServedTask

_URLENCODED = b"application/x-www-form-urlencoded"


async def read_call(request: Request, served: ServedTask) -> CallArgs:
    body = await request.body()
    content_type = request.headers.get(b"content-type", b"")
    media = content_type.partition(b";")[0].strip().lower()
    fields = parse_query(query) if (query := request.scope["query_string"]) else []
    document = b""
    # `curl -d '{...}'` calls its JSON a form.
    if media.endswith((b"/json", b"+json")) or (media in (_URLENCODED, b"") and body.startswith(b"{")):
        document = body
    elif media == b"multipart/form-data":
        fields += await parsed(len(body), parse_multipart, body, content_type)
    elif media == _URLENCODED:
        fields += await parsed(len(body), parse_query, body)
    elif body:  # It is not parsed, so it needs no thread however large it is.
        if not served.parameters:
            raise HttpError(422, f"{served.name} takes no arguments, so send no body.")
        if fields:
            request.share.take(weight_of(fields))
        fields.append((next(iter(served.parameters)), body))
        return served.bind(_with_fields({}, fields, served), request.tenant, has_body=True)
    request.share.take(await parsed(len(body), weight_of, fields, document))
    return await parsed(len(body), _bind, served, document, fields, request.tenant)


def weight_of(fields: Fields, document: bytes = b"") -> int:
    """A field's text may be JSON too."""
    weight = json_weight(document)
    for _, text in fields:
        weight += json_weight(text.encode()) if isinstance(text, str) else 0
    return weight


def _bind(served: ServedTask, document: bytes, fields: Fields, tenant: str | None) -> CallArgs:
    given = loads(document) if document else {}
    if not isinstance(given, dict):
        example = ", ".join(f'"{name}": ...' for name in served.required)
        raise HttpError(422, f"Send the arguments by name, in an object: {{{example}}}.")
    return served.bind(_with_fields(given, fields, served) if fields else given, tenant)


def by_name(fields: Fields) -> dict[str, list[str | bytes]]:
    grouped: dict[str, list[str | bytes]] = {}
    for name, value in fields:
        grouped.setdefault(name, []).append(value)
    return grouped


def _with_fields(given: dict[str, Any], fields: Fields, served: ServedTask) -> dict[str, Any]:
    for name, values in by_name(fields).items():
        if name in given:
            raise wrong_argument(name, "it is given more than once.")
        given[name] = argument_of(served, name, values)
    return given


def argument_of(served: ServedTask, name: str, values: list[str | bytes]) -> Any:
    """What the fields of that name stand for. A list is one field of JSON, or a field for each member."""
    takes = served.schema(name).takes
    if len(values) > 1:
        if not (takes.item or takes.anything):
            raise wrong_argument(name, "it is given more than once.")
        return [_from_field(name, value, takes.item or takes) for value in values]
    (value,) = values
    if isinstance(value, str) and "array" in takes.types:
        whole = json_or_text(value)
        if type(whole) is list or (whole is None and "null" in takes.types and not takes.text):
            return whole
        if not takes.text and value.lstrip().startswith("[") and value.rstrip().endswith("]"):
            raise wrong_argument(
                name, 'it looks like a list, but is not JSON. Write it as ["a", "b"], with double quotes.'
            )
    # With no annotation, the default says whether "3" is text.
    parameter = served.parameters.get(name)
    is_untyped = takes.anything and not takes.types
    if is_untyped and parameter and isinstance(parameter.default, int | float | list | dict):
        return json_or_text(value)
    if takes.item and not takes.text:
        return [_from_field(name, value, takes.item)]
    return _from_field(name, value, takes)


def _from_field(name: str, value: str | bytes, takes: Takes) -> Any:
    if type(value) is not JsonText:
        return value if takes.text else json_or_text(value)
    try:
        return loads(value.encode())
    except HttpError:
        raise wrong_argument(name, "its Content-Type says JSON, but it is not.") from None
