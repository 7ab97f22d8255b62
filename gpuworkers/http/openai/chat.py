"""The answer to a chat, whole or in chunks, from what its task yields or returns."""

import secrets
import time
from dataclasses import dataclass, field
from typing import Any

import msgspec

from ..errors import HttpError
from ..json_values import dumps
from ..served import CallArgs
from .requests import TOKEN_LIMITS, OpenAiModel


class _Usage(msgspec.Struct):
    """Only the task has a tokenizer, so an answer has no `usage` unless the task gives it."""

    prompt_tokens: int = 0
    completion_tokens: int = 0

    def as_json(self) -> dict[str, int]:
        return msgspec.structs.asdict(self) | {"total_tokens": self.prompt_tokens + self.completion_tokens}


class _Piece(msgspec.Struct, forbid_unknown_fields=True):
    """What a task may give in place of text."""

    content: str | None = None
    tool_calls: list[dict[str, Any]] = []
    finish_reason: str | None = None
    usage: _Usage | None = None
    index: int = 0
    """Of its choice, for a task that takes `n`."""


@dataclass
class _Choice:
    texts: list[str] = field(default_factory=list)
    tool_calls: list[dict[str, Any]] = field(default_factory=list)
    finish_reason: str | None = None
    parts: int = 0


class Completion:
    def __init__(self, model: OpenAiModel, call: CallArgs, *, streams: bool) -> None:
        self._served, self._streams = model.served, streams
        self._head = {
            "id": f"chatcmpl-{secrets.token_hex(12)}",
            "object": "chat.completion.chunk" if streams else "chat.completion",
            "created": int(time.time()),
            "model": model.name,
        }
        self._choices: dict[int, _Choice] = {}
        self._usage: _Usage | None = None
        given = {name: each.default for name, each in model.served.parameters.items()} | call.kwargs
        limits = [given[name] for name in TOKEN_LIMITS if type(given.get(name)) is int and given[name] > 0]
        self._most_parts = min(limits) if limits and model.served.streams else None

    def add(self, value: Any) -> list[dict[str, Any]]:
        """Returns the chunks for it. A task that is no generator may return a list, of a value a choice."""
        values = value if type(value) is list and not self._served.streams else [value]
        chunks = (self._add(self._piece(each, index)) for index, each in enumerate(values))
        return [chunk for chunk in chunks if chunk]

    def last_chunks(self, *, with_usage: bool) -> list[dict[str, Any]]:
        chunks = [] if self._choices else [self._chunk(0, {"role": "assistant", "content": ""})]
        chunks += [self._chunk(index, {}, self._finish_reason(each)) for index, each in self._in_order()]
        if with_usage and self._usage:
            chunks.append(self._head | {"choices": [], "usage": self._usage.as_json()})
        return chunks

    def whole(self) -> dict[str, Any]:
        choices = []
        for index, choice in self._in_order():
            message: dict[str, Any] = {"role": "assistant", "content": "".join(choice.texts), "refusal": None}
            if choice.tool_calls:
                message |= {"content": message["content"] or None, "tool_calls": choice.tool_calls}
            reason = self._finish_reason(choice)
            choices.append({"index": index, "message": message, "logprobs": None, "finish_reason": reason})
        return self._head | {"choices": choices} | ({"usage": self._usage.as_json()} if self._usage else {})

    def _piece(self, value: Any, index: int) -> _Piece:
        if type(value) is str:
            return _Piece(value, index=index)
        try:  # Through JSON, since a count may be a NumPy number.
            given = {"index": index} | value if type(value) is dict else value
            return msgspec.json.decode(dumps(given), type=_Piece)
        except msgspec.ValidationError as error:
            raise HttpError(
                500,
                f"{self._served.name} must yield or return text, or a dict with some of "
                f"{', '.join(_Piece.__struct_fields__)}: {error}.",
            ) from None

    def _add(self, piece: _Piece) -> dict[str, Any] | None:
        delta: dict[str, Any] = {} if piece.index in self._choices else {"role": "assistant", "content": ""}
        choice = self._choices.setdefault(piece.index, _Choice())
        choice.parts += piece.content is not None
        choice.finish_reason = piece.finish_reason or choice.finish_reason
        self._usage = piece.usage or self._usage
        if piece.content:
            delta["content"] = piece.content
            choice.texts += [] if self._streams else [piece.content]
        if piece.tool_calls:
            numbered = enumerate(piece.tool_calls, len(choice.tool_calls))
            delta["tool_calls"] = [{"index": index} | each for index, each in numbered]
            choice.tool_calls += piece.tool_calls
        return self._chunk(piece.index, delta) if delta and self._streams else None

    def _in_order(self) -> list[tuple[int, _Choice]]:
        return sorted(self._choices.items()) or [(0, _Choice())]

    def _finish_reason(self, choice: _Choice) -> str:
        """A part has at least one token, so as many parts as the limit have reached it."""
        is_cut_off = self._most_parts is not None and choice.parts >= self._most_parts
        return choice.finish_reason or (
            "tool_calls" if choice.tool_calls else "length" if is_cut_off else "stop"
        )

    def _chunk(self, index: int, delta: dict[str, Any], finish_reason: str | None = None) -> dict[str, Any]:
        return self._head | {"choices": [{"index": index, "delta": delta, "finish_reason": finish_reason}]}
