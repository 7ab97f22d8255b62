"""A task as `@gpu.task` declares it: how a call becomes a row, and how rows reach the function."""

import asyncio
import hashlib
import inspect
import math
import pickle
from collections.abc import Callable, Generator, Iterator, Mapping, Sequence, Set
from contextlib import aclosing, closing
from dataclasses import dataclass
from functools import cached_property
from inspect import Parameter
from itertools import islice
from numbers import Real
from typing import Any

from ..calls.capture import capture, duplicate, is_immutable
from ..calls.event_loop import model_loop
from ..calls.user_functions import is_async_generator
from ..errors import ConfigError, PayloadError
from ..variants.declaration import Variants

_PLAIN = (str, int, float, bool, type(None))
POSITIONAL = (Parameter.POSITIONAL_ONLY, Parameter.POSITIONAL_OR_KEYWORD)


Steps = Iterator[dict[int, Any]]
"""For each yield of a generator, the parts by their row's place. In a batch, None is no part."""


class WholeBatchError(ValueError):
    """A batch function returned one entry, which is as long as its batch."""


def is_batch_of(length: int, value: Any) -> bool:
    return (isinstance(value, list | tuple) or bool(getattr(value, "ndim", 0))) and len(value) == length


def _has_entries_in_order(values: Any) -> bool:
    """A set has no order, and a table iterates over its columns."""
    is_unordered = isinstance(values, str | bytes | Mapping | Set) or hasattr(values, "columns")
    return hasattr(values, "__len__") and not is_unordered


def _shown(default: object) -> tuple[type, str]:
    return type(default), repr(default) if type(default) in _PLAIN else ""


def _collect_parts(steps: Steps, rows: int) -> list[Any]:
    """For each row, the list of its parts, or the first exception among them."""
    columns: list[list[Any]] = [[] for _ in range(rows)]
    for step in steps:
        for place, part in step.items():
            columns[place].append(capture(part))
    return [next((part for part in parts if isinstance(part, Exception)), parts) for parts in columns]


async def _together(calls: Sequence[Any]) -> list[Any]:
    awaitables = [_all_parts(call) if inspect.isasyncgen(call) else call for call in calls]
    return list(await asyncio.gather(*awaitables))


async def _all_parts(generator: Any) -> list[Any]:
    """An error that it raises is the last of them."""
    parts = []
    try:
        async with aclosing(generator):
            async for part in generator:
                parts.append(capture(part))
    except Exception as error:
        parts.append(error)
    return parts


@dataclass(frozen=True, kw_only=True)
class TaskSpec:
    """A task function, and how calls map on to it."""

    name: str
    model: str
    function: Callable[..., Any]
    bind: bool = False
    batch: int | None = None
    batch_sizes: tuple[int, ...] = ()
    """The only lengths that the function is given, in rising order. With none, it is given any."""
    max_wait: float = 0.0
    concurrency: int | None = None
    """How many calls of an async function a worker runs at once. A plain function has none."""
    prepare: Callable[..., Any] | None = None
    prepare_threads: int | None = None
    """0 stands for the worker's share of the CPUs."""
    example: Callable[[], Any] | None = None
    cost: Callable[..., float] | None = None
    max_cost: float | None = None
    fair_by: str | None = None
    deadline: float | None = None
    variant_by: str | None = None
    variants: Variants | None = None
    openai: str | None = None
    """Which of OpenAI's routes serves it."""

    @cached_property
    def is_async(self) -> bool:
        return self.concurrency is not None

    @cached_property
    def is_measured(self) -> bool:
        """Whether a sender looks at a call's arguments, for its cost, its tenant or its variant."""
        return bool(self.cost or self.fair_by or self.variant_by)

    @cached_property
    def signature(self) -> inspect.Signature:
        """The function's signature as a caller sees it: without `self` and the model."""
        whole = inspect.signature(self.function)
        return whole.replace(parameters=list(whole.parameters.values())[1 + self.bind :])

    @cached_property
    def positional(self) -> tuple[str, ...]:
        return tuple(name for name, each in self.signature.parameters.items() if each.kind in POSITIONAL)

    @cached_property
    def streams(self) -> bool:
        """Whether the function is a generator, whose parts callers can read as they are made."""
        if self.is_async:
            return is_async_generator(self.function)
        return inspect.isgeneratorfunction(inspect.unwrap(self.function))

    @cached_property
    def keyword_only(self) -> dict[str, Parameter]:
        return {name: p for name, p in self.signature.parameters.items() if p.kind is Parameter.KEYWORD_ONLY}

    @cached_property
    def _keyword_column(self) -> str | None:
        """A keyword-only `fair_by` is a list like the positional parameters, so that tenants share a batch.

        Its value is the last of each row.
        """
        return self.fair_by if self.batch is not None and self.fair_by in self.keyword_only else None

    @cached_property
    def _keyword_defaults(self) -> dict[str, Any]:
        given = {name: p.default for name, p in self.keyword_only.items() if p.default is not Parameter.empty}
        return self.keywords(given)

    @cached_property
    def _cost_arity(self) -> int:
        assert self.cost is not None
        try:
            parameters = inspect.signature(self.cost).parameters.values()
        except ValueError:  # Some built-ins have no signature.
            return 1
        return max(1, sum(p.kind in POSITIONAL and p.default is Parameter.empty for p in parameters))

    @cached_property
    def _default_ids(self) -> frozenset[int]:
        return frozenset(id(each.default) for each in self.signature.parameters.values())

    @cached_property
    def prepare_keywords(self) -> frozenset[str]:
        if self.prepare is None:
            return frozenset()
        try:
            parameters = inspect.signature(self.prepare).parameters
        except ValueError:  # Some built-ins have no signature.
            return frozenset()
        return frozenset(name for name, each in parameters.items() if each.kind is Parameter.KEYWORD_ONLY)

    @cached_property
    def prepares_on_models_thread(self) -> bool:
        """Few models are safe on two threads, and a tokenizer that is not gives wrong answers in silence."""
        return self.prepare_threads is None and "model" in self.prepare_keywords

    def keywords(self, kwargs: Mapping[str, Any]) -> dict[str, Any]:
        """Those of a call's keyword arguments that are not part of its row."""
        return {k: v for k, v in kwargs.items() if k not in self.positional and k != self._keyword_column}

    def shared(self, kwargs: Mapping[str, Any]) -> dict[str, Any]:
        """The keyword arguments that calls must agree on to share a batch."""
        return self._keyword_defaults | (self.keywords(kwargs) if kwargs else {})

    def batch_key(self, keywords: Mapping[str, Any]) -> str:
        """Equal for calls whose shared keywords are. Give them as they travel, and not opened.

        One that is left out counts as its default. Unlike under `==`, 1, 1.0 and True are three values.
        """
        if self.batch is None or not keywords:
            return ""
        defaults, digest = self._keyword_defaults, None
        for name in sorted(keywords):
            value = keywords[name]
            is_plain = type(value) in _PLAIN
            if not is_plain or name not in defaults or (type(value), repr(value)) != _shown(defaults[name]):
                digest = digest or hashlib.blake2b(digest_size=16)
                digest.update(pickle.dumps((name, repr(value) if is_plain else [value])))
        return digest.hexdigest() if digest else ""

    def copy_of(self, row: tuple[Any, ...]) -> tuple[Any, ...]:
        """A row that the function may change in place. A parameter's default stays the very same object."""
        if is_immutable(row):
            return row
        return tuple([value if id(value) in self._default_ids else duplicate(value) for value in row])

    def row(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> tuple[Any, ...]:
        """One call's value for each positional parameter, however it was passed. May raise TypeError."""
        if not kwargs and len(args) == len(self.positional) and self._keyword_column is None:
            return tuple(args)
        bound = self.signature.bind(*args, **kwargs)
        bound.apply_defaults()
        return (*bound.args, bound.arguments[self._keyword_column]) if self._keyword_column else bound.args

    def cost_of(self, row: tuple[Any, ...]) -> float:
        """`cost` of as many of a row's first values as it takes. Raises PayloadError above `max_cost`."""
        assert self.cost is not None
        cost = self.cost(*row[: self._cost_arity])
        if not isinstance(cost, Real) or not 0 <= float(cost) < math.inf:
            raise TypeError(f"cost= of {self.name} must return a number from 0 up, not {cost!r:.80}.")
        if not self.within_budget(1, float(cost)):
            padding = f" in a batch of {self.padded_length(1)}" * (self.padded_length(1) > 1)
            raise PayloadError(
                f"This call of {self.name} costs {cost * self.padded_length(1):g}{padding}, above its "
                f"max_cost of {self.max_cost:g}. Send a smaller input, or raise max_cost."
            )
        return float(cost)

    def within_budget(self, items: int, largest_cost: float) -> bool:
        return self.max_cost is None or self.padded_length(items) * largest_cost <= self.max_cost

    def variant_of(self, row: tuple[Any, ...], keywords: Mapping[str, Any]) -> str:
        """The name of a call's variant, or "" without `variant_by`. Raises VariantError."""
        if self.variant_by is None or self.variants is None:
            return ""
        return self.variants.checked_name(self.argument(self.variant_by, row, keywords))

    def argument(self, name: str, row: tuple[Any, ...], keywords: Mapping[str, Any]) -> Any:
        """One call's value of a parameter. May raise TypeError."""
        if name in self.positional:
            return row[self.positional.index(name)]
        if name == self._keyword_column:
            return row[-1]
        if (value := keywords.get(name, self.keyword_only[name].default)) is Parameter.empty:
            raise TypeError(f"{self.name} is missing a required argument: {name!r}")
        return value

    def prepared(self, model: object, row: tuple[Any, ...], shared: Mapping[str, Any]) -> tuple[Any, ...]:
        """`row` after the `prepare` step."""
        if self.prepare is None:
            return row
        offered = {**shared, "model": model}
        last: tuple[Any, ...] = ()
        if self._keyword_column is not None:
            offered[self._keyword_column], row, last = row[-1], row[:-1], (row[-1],)
        value = self.prepare(*row, **{name: offered[name] for name in self.prepare_keywords & offered.keys()})
        if len(row) == 1:
            return (value, *last)
        if not isinstance(value, tuple | list) or len(value) != len(row):
            raise TypeError(f"prepare= of {self.name} must return a tuple of {len(row)} arguments.")
        return (*value, *last)

    def within_sizes(self, batch: int) -> int:
        """`batch`, or the longest of `batch_sizes` if that is shorter."""
        return min(batch, self.batch_sizes[-1]) if self.batch_sizes else batch

    def padded_length(self, items: int) -> int:
        for size in self.batch_sizes:
            if size >= items:
                return size
        return items

    def smaller_batch(self, items: int) -> int:
        """How many items to try at once after `items` have run out of memory."""
        if not self.batch_sizes:
            return (items + 1) // 2
        return max((size for size in self.batch_sizes if size < items), default=1)

    def example_row(self) -> tuple[Any, ...]:
        assert self.example is not None
        value = self.example()
        return self.row(value if isinstance(value, tuple) else (value,), {})

    def call(
        self,
        task: object,
        model: object,
        rows: Sequence[tuple[Any, ...]],
        shared: Mapping[str, Any],
        collect: Callable[[Steps, int], Sequence[Any]] = _collect_parts,
    ) -> Sequence[Any]:
        """One call of the function, giving a value for each row. Without `batch` there is one row.

        For a generator, `collect` makes those values from its steps. An async function is called for each
        row, and those calls run side by side to their ends.
        """
        if self.is_async:
            calls = [self.begin(task, model, row, shared) for row in rows]
            values = model_loop.run_to_end(_together(calls))
            if not inspect.isasyncgen(calls[0]):
                return values
            return [collect(({0: part} for part in parts), 1)[0] for parts in values]
        returned = self._invoke(task, model, rows, shared)
        if self.streams and isinstance(returned, Generator):  # Its decorator may have made a list of it.
            with closing(returned):
                return collect((self._parts_of(step, len(rows)) for step in returned), len(rows))
        return [returned] if self.batch is None else self._for_each_item(returned, len(rows))

    def begin(self, task: object, model: object, row: tuple[Any, ...], shared: Mapping[str, Any]) -> Any:
        """The coroutine or the async generator for one call of an async function."""
        returned = self._invoke(task, model, [row], shared)
        if not (inspect.isawaitable(returned) or inspect.isasyncgen(returned)):
            raise ConfigError(
                f"{self.name} returned {returned!r:.80}, so it is not async. Remove concurrency=."
            )
        return returned

    def _parts_of(self, step: Any, items: int) -> dict[int, Any]:
        if self.batch is None:
            return {0: step}
        if isinstance(step, tuple):  # It could as well hold one entry an output.
            raise TypeError(f"{self.name} must yield a list, one entry an item, and not a tuple.")
        return {
            place: part for place, part in enumerate(self._for_each_item(step, items)) if part is not None
        }

    def _invoke(
        self, task: object, model: object, rows: Sequence[tuple[Any, ...]], shared: Mapping[str, Any]
    ) -> Any:
        if self.batch is None:
            (row,) = rows
            return self.function(*((task, model) if self.bind else (model,)), *row, **shared)
        if self.batch_sizes:  # Each pad is a copy, since the function may change its inputs in place.
            rows = [
                *rows,
                *(self.copy_of(rows[-1]) for _ in range(self.padded_length(len(rows)) - len(rows))),
            ]
        columns = list(map(list, zip(*rows, strict=True)))
        if self._keyword_column is not None:
            shared = {**shared, self._keyword_column: columns.pop()}
        return self.function(model, *columns, **shared)

    def _for_each_item(self, values: Sequence[Any], items: int) -> Sequence[Any]:
        """What a batch returned or yielded, checked and without its padding."""
        length, verb = self.padded_length(items), "yield" if self.streams else "return"
        if type(values) is not list and not _has_entries_in_order(values):
            raise TypeError(
                f"{self.name} must {verb} a list, one entry an item, not {type(values).__name__}."
            )
        if len(values) != length:
            if len(values) == 1 and is_batch_of(length, next(iter(values))):
                raise WholeBatchError(
                    f"{self.name} {verb}ed its whole batch as one entry. It must {verb} one entry an item: "
                    f"`{verb} outputs`, and not `{verb} [outputs]`."
                )
            raise ValueError(
                f"{self.name} {verb}ed {len(values)} results for {length} items. It must {verb} one entry "
                "an item, and not one an output: for (boxes, scores), return list(zip(boxes, scores))."
            )
        if self.batch_sizes and self._looks_like_outputs(values):
            raise TypeError(
                f"{self.name} returned a {type(values).__name__} that may hold one entry an output, and not "
                "one an item. Return an array or nested lists; for two outputs, list(zip(boxes, scores))."
            )
        # Trimmed on the host, since slicing a tensor would compile once for each length.
        return values if length == items else list(islice(capture(values), items))

    def _looks_like_outputs(self, values: Sequence[Any]) -> bool:
        """Without padding, a shorter batch tells the two shapes apart. With it, there may be none shorter."""
        if isinstance(values, tuple):
            return True
        is_shortest = isinstance(values, list) and len(values) == self.batch_sizes[0] > 1
        return is_shortest and all(getattr(each, "ndim", 0) and len(each) == len(values) for each in values)
