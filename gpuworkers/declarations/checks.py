"""What is wrong with a task's declaration, and how to mend it."""

import inspect
from inspect import Parameter

from ..calls.user_functions import behind_decorators, is_async
from ..errors import ConfigError, suggest
from .task import POSITIONAL, TaskSpec

MOST_CONCURRENCY = 1024


def check_task(spec: TaskSpec) -> None:
    """Refuse, where it is declared, a function that no call could satisfy."""
    leading = list(inspect.signature(spec.function).parameters.values())[: 1 + spec.bind]
    if len(leading) <= spec.bind or any(parameter.kind not in POSITIONAL for parameter in leading):
        expected = "(self, model, ...)" if spec.bind else "(model, ...)"
        raise ConfigError(f"{spec.name} must take the loaded model first: {expected}.")
    for option, value in (("prepare", spec.prepare), ("example", spec.example), ("cost", spec.cost)):
        if value is not None and not callable(value):
            raise ConfigError(f"{spec.name}: {option}= takes a function, not {value!r}.")
    if spec.prepare_threads is not None and spec.prepare is None:
        raise ConfigError(f"{spec.name}: prepare_threads= needs prepare=.")
    if spec.max_cost is not None and spec.cost is None:
        raise ConfigError(f"{spec.name}: max_cost= needs cost=, a function such as len.")
    if spec.cost is not None and not spec.positional:
        raise ConfigError(f"{spec.name}: cost= is given the first argument, and this task has none.")
    named = [*spec.positional, *spec.keyword_only]
    for option, chosen in (("fair_by", spec.fair_by), ("variant_by", spec.variant_by)):
        if chosen is not None and chosen not in named:
            hint = suggest(str(chosen), named)
            raise ConfigError(f"{spec.name}: {option}={chosen!r} is not one of its parameters. {hint}")
    if spec.variant_by is not None:
        _check_variant_by(spec, spec.variant_by)
    if spec.concurrency is not None:
        _check_async(spec, spec.concurrency)
    if spec.batch is not None:
        _check_batch(spec, spec.batch)
    elif spec.max_wait:
        raise ConfigError(f"{spec.name}: max_wait= waits for a fuller batch, so it needs batch=.")


def _check_batch(spec: TaskSpec, batch: int) -> None:
    if batch > spec.within_sizes(batch):
        raise ConfigError(
            f"{spec.name}: batch={batch} is longer than all of batch_sizes={spec.batch_sizes}. "
            "Add it to them, or leave batch= out."
        )
    if spec.bind:
        raise ConfigError(
            f"{spec.name}: bind=True cannot go with batch=, since a batch has no single request. "
            "To retry an item, return its exception and set autoretry_for=."
        )
    kinds = {parameter.kind for parameter in spec.signature.parameters.values()}
    if not spec.positional or Parameter.VAR_POSITIONAL in kinds:
        raise ConfigError(f"{spec.name}: a batch function names each list it takes: (model, items, ...).")


def _check_async(spec: TaskSpec, concurrency: int) -> None:
    if not is_async(behind_decorators(spec.function)):
        raise ConfigError(
            f"{spec.name}: concurrency= is for an `async def`, whose calls take turns at each await. For "
            "a plain function, use batch=, or give its model more `replicas`."
        )
    if spec.batch is not None:
        raise ConfigError(
            f"{spec.name} is async, so it takes one call and cannot have batch=. Give it concurrency=, "
            "and await a function that is declared with @gpu.batched."
        )
    if concurrency > MOST_CONCURRENCY:
        raise ConfigError(
            f"{spec.name}: concurrency= may be {MOST_CONCURRENCY} at most, for each worker. For more, "
            "give its model more `replicas`."
        )


def _check_variant_by(spec: TaskSpec, parameter: str) -> None:
    if spec.variants is None:
        raise ConfigError(f"{spec.name}: variant_by= needs @{spec.model}.variants, declared before it.")
    if spec.is_async and "model" in spec.prepare_keywords:
        raise ConfigError(
            f"{spec.name} is async, so its prepare= runs before there is room for its variant, and "
            "cannot take `model`. Do that step in the function."
        )
    if spec.prepare_threads is not None and "model" in spec.prepare_keywords:
        raise ConfigError(
            f"{spec.name}: its prepare= takes the variant as `model`, and so runs once that is loaded, "
            "on the model's thread. Remove prepare_threads=."
        )
    if (
        spec.example
        and parameter in spec.keyword_only
        and spec.keyword_only[parameter].default is Parameter.empty
    ):
        raise ConfigError(f"{spec.name}: example= needs a variant to run on. Give {parameter} a default.")
