"""Turns the fields of a request into calls. A field that would change the answer is never ignored."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from ...errors import VariantError, suggest
from ..errors import HttpError
from ..json_values import dumps
from ..limits import BYTES_A_CALL, EMBEDDING_INPUTS
from ..served import CallArgs, Catalog, ServedTask
from .parameters import INPUT_FIELDS, input_parameter

PATHS = {
    "chat": "/v1/chat/completions",
    "embeddings": "/v1/embeddings",
    "transcriptions": "/v1/audio/transcriptions",
}
TOKEN_LIMITS = ("max_tokens", "max_completion_tokens")
"""The older and the newer name of one field."""

_COUNTS = (*TOKEN_LIMITS, "n", "dimensions")
_BOOKKEEPING = (
    *("user", "metadata", "store", "safety_identifier", "service_tier", "prediction"),
    *("prompt_cache_key", "prompt_cache_options", "prompt_cache_retention"),
)
"""These are for OpenAI's records, billing and caches, and have no bearing on the answer."""
_NEUTRAL: dict[str, dict[str, tuple[Any, ...]]] = {
    "chat": {
        **dict.fromkeys(("n", "temperature", "top_p"), (1,)),
        **dict.fromkeys(("frequency_penalty", "presence_penalty", "top_logprobs"), (0,)),
        **dict.fromkeys(("stop", "tools", "functions"), ([],)),
        **dict.fromkeys(("tool_choice", "function_call"), ("auto",)),
        "logprobs": (False,),
        "logit_bias": ({},),
        "modalities": (["text"],),
        "parallel_tool_calls": (True,),
        "response_format": ({"type": "text"},),
    },
    "embeddings": {},
    "transcriptions": {
        "temperature": (0,),
        "prompt": ("",),
        "chunking_strategy": ("auto",),
        "timestamp_granularities": (["segment"],),
    },
}
"""By route, the values that mean the same as leaving the field out."""
_UNANSWERABLE = {"chat": ("logprobs", "top_logprobs", "modalities", "audio", "functions", "function_call")}
"""By route, the fields that ask for something that its answer has no place for, whatever the task takes."""
_MOOT_WITHOUT_TOOLS = {"tool_choice": "none", "function_call": "none", "parallel_tool_calls": False}


def refusal(field: str, message: str, code: str | None = None) -> HttpError:
    return HttpError(400, message, argument=field, kind=code)


@dataclass(frozen=True)
class OpenAiModel:
    """What a request's `model` names: a task, and perhaps one of its variants."""

    name: str
    served: ServedTask
    route: str
    variant: str | None


def models_of(catalog: Catalog, route: str | None = None, *, for_tenant: bool) -> list[str]:
    """Variants are among them if `names=` is a list, unless they would tell a tenant of the others."""
    found = []
    for served in catalog:
        if (spec := served.spec) and spec.openai and route in (None, spec.openai):
            names = spec.variants.names if spec.variant_by and spec.variants else None
            is_hidden = for_tenant and served.is_by_tenant
            listed = sorted(names) if isinstance(names, frozenset) and not is_hidden else []
            found += [] if listed and spec.variant_by in served.required else [served.name]
            found += [f"{served.name}:{name}" for name in listed]
    return found


def find_model(catalog: Catalog, name: Any, route: str | None, tenant: str | None) -> OpenAiModel:
    def choices(near: str) -> str:
        return suggest(near, models_of(catalog, for_tenant=tenant is not None))

    if type(name) is not str:
        raise refusal("model", f"Name a `model`. {choices('')}")
    task, has_variant, variant = (name, "", "") if catalog.get(name) else name.partition(":")
    served = catalog.get(task)
    if served is None or served.spec is None or served.spec.openai is None:
        raise _no_model(name, "Give its task `openai=`." if served else choices(name[:99]))
    if tenant is not None and served.is_by_tenant:
        if has_variant and variant != tenant:
            raise _no_model(name, f"A tenant has only its own variant. Name {served.name}.")
        served.require_own_variant(tenant)
    elif has_variant:
        if served.spec.variant_by is None or served.spec.variants is None:
            raise _no_model(name, f"{served.name} has no variants.")
        try:
            served.spec.variants.checked_name(variant)
        except VariantError as error:
            raise _no_model(name, str(error)) from None
    if route not in (None, served.spec.openai):
        raise refusal("model", f"{served.name} is for {served.spec.openai}, and not for {route}.")
    return OpenAiModel(name, served, served.spec.openai, variant if has_variant else None)


def _no_model(name: str, remedy: str) -> HttpError:
    message = f"There is no model {name!r:.200}. {remedy}"
    return HttpError(404, message, argument="model", kind="model_not_found")


def option(model: OpenAiModel, fields: dict[str, Any], name: str, choices: tuple[Any, ...]) -> Any:
    """A field about the answer's form, which the server sees to. The first choice is its default.

    It is taken out of `fields`, unless the task has a parameter for it.
    """
    value = (fields.get if name in model.served.parameters else fields.pop)(name, choices[0])
    if value not in choices:
        raise refusal(name, f"`{name}` must be one of {dumps(choices).decode()}.")
    return value


def input_of(model: OpenAiModel, fields: dict[str, Any]) -> Any:
    field = INPUT_FIELDS[model.route]
    if field not in fields:
        raise refusal(field, f"The request has no `{field}`.", "missing_required_parameter")
    return fields.pop(field)


def texts_of(given: Any) -> list[str]:
    """The `input` of a request for embeddings."""
    texts = [given] if type(given) is str else given
    if type(texts) is list and texts and type(texts[0]) in (int, list):
        raise refusal(
            "input",
            "`input` has tokens, which mean nothing to a model with another tokenizer. Send text. "
            "With LangChain, set check_embedding_ctx_length=False.",
        )
    if type(texts) is not list or not texts or not all(type(each) is str for each in texts):
        raise refusal("input", "`input` must be a text, or a list of one or more texts.")
    if len(texts) > EMBEDDING_INPUTS:
        message = f"A request may have {EMBEDDING_INPUTS:,} inputs, and this has {len(texts):,}. Split it."
        raise refusal("input", message)
    return texts


def weight(inputs: int, fields: dict[str, Any]) -> int:
    """The bytes that a request's further calls take. Each has a copy of the other fields."""
    return (inputs - 1) * (BYTES_A_CALL + len(dumps(fields)))


def calls_of(
    model: OpenAiModel, inputs: Iterable[Any], fields: dict[str, Any], tenant: str | None
) -> list[CallArgs]:
    """A call for each input. `fields` has what is left once those that the server reads are taken out."""
    served, spec = model.served, model.served.spec
    assert spec is not None
    first = input_parameter(spec)
    sources = {first: INPUT_FIELDS[model.route]}
    """By parameter, the field that sets it."""
    shared = {}
    if model.variant is not None:
        assert spec.variant_by is not None
        shared[spec.variant_by] = served.as_given(spec.variant_by, model.variant)
        sources[spec.variant_by] = "model"
    has_tools = bool(fields.get("tools") or fields.get("functions"))
    for field, value in fields.items():
        if (name := _parameter_of(model, field, value, has_tools=has_tools)) is None:
            continue
        if field in _COUNTS and type(value) in (int, float) and value < 1:
            raise refusal(field, f"`{field}` must be 1 or more. Leave it out to get the model's default.")
        if name in sources and shared.get(name) != value:
            raise refusal(field, f"`{field}` and `{sources[name]}` set the same thing. Give only one.")
        shared[name], sources[name] = value, field
    is_the_tenant = tenant is not None and served.is_by_tenant
    if spec.variant_by in served.required and spec.variant_by not in shared and not is_the_tenant:
        raise refusal(
            "model", f"{served.name} has no default variant. Name one, as in {served.name}:VARIANT."
        )
    try:
        return [served.bind(shared | {first: each}, tenant) for each in inputs]
    except HttpError as error:
        if (argument := error.body.get("argument")) in sources:
            error.body["argument"] = sources[argument]
        raise


def _parameter_of(model: OpenAiModel, field: str, value: Any, *, has_tools: bool) -> str | None:
    """None for a field that asks for nothing."""
    is_answerable = field not in _UNANSWERABLE.get(model.route, ())
    for name in (field, *TOKEN_LIMITS) if field in TOKEN_LIMITS else (field,):
        if is_answerable and name in model.served.parameters:
            return name
    if field in _BOOKKEEPING or (not has_tools and (field, value) in _MOOT_WITHOUT_TOOLS.items()):
        return None
    if is_answerable and model.served.other_keywords is not None:
        return field
    if value in _NEUTRAL[model.route].get(field, ()):
        return None
    message = (
        f"{model.served.name} does not take `{field:.200}`, so it cannot do as that asks. "
        "Leave it out, or give the task a parameter of that name."
        if is_answerable
        else f"This server answers with only text and `tool_calls`, so it cannot do as `{field}` asks. "
        "Leave it out."
    )
    raise refusal(field, message, "unsupported_parameter")
