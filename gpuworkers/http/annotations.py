"""Reads a task's annotations, and makes a `Schema` of each."""

import collections.abc
import datetime
import decimal
import enum
import inspect
import os
import pathlib
import sys
import types
import typing
import uuid
from collections.abc import Callable, Iterable, Mapping
from typing import Annotated, Any, ForwardRef, Literal, NotRequired, Required, get_args, get_origin

import msgspec
import numpy as np
import numpy.typing

from . import schemas
from .paths import Roots
from .schemas import Schema

_SCALARS = (type(None), bool, int, float, str, uuid.UUID, decimal.Decimal, datetime.datetime, datetime.date)

# What apps commonly import under `if TYPE_CHECKING:`, and so cannot be found in their modules.
_USUAL_NAMES: dict[str, Any] = {
    **{name: getattr(typing, name) for name in typing.__all__},
    **{name: getattr(collections.abc, name) for name in ("Iterator", "Generator", "Mapping", "Sequence")},
    "os": os,
    "PathLike": os.PathLike,
    "pathlib": pathlib,
    "Path": pathlib.Path,
    "np": np,
    "numpy": np,
    "ndarray": np.ndarray,
    "npt": np.typing,
    "NDArray": np.typing.NDArray,
}


def resolve(annotation: Any, owner: Any) -> Any:
    """An annotation of the function or class `owner` as a type. What cannot be found is `Any`."""
    if isinstance(annotation, ForwardRef):
        annotation = annotation.__forward_arg__
    if annotation is inspect.Parameter.empty:
        return Any
    if not isinstance(annotation, str):
        return annotation
    module = sys.modules.get(getattr(owner, "__module__", ""))
    names = _USUAL_NAMES | getattr(inspect.unwrap(owner), "__globals__", vars(module) if module else {})
    while True:
        try:
            return resolve(eval(annotation, names), owner)  # The app's own source, as `typing` would run it.
        except NameError as error:
            if error.name is None or error.name in names:
                return Any
            names[error.name] = _Unknown
        except Exception:
            return Any


class _UnknownType(type):
    def __getattr__(cls, name: str) -> Any:
        if name.startswith("_") or name == "model_fields":
            raise AttributeError(name)
        return cls

    def __getitem__(cls, _: Any) -> Any:
        return cls


class _Unknown(metaclass=_UnknownType):
    """Stands for a name that is not imported, so that the `Path` in `Path | torch.Tensor` still counts."""


def item_of(annotation: Any, owner: Callable[..., Any]) -> Any:
    """The `T` of `list[T]` or `Iterator[T]`: what one caller gives or gets."""
    annotation = resolve(annotation, owner)
    origin, arguments = get_origin(annotation), get_args(annotation)
    if origin is Annotated:
        return item_of(arguments[0], owner)
    is_collection = isinstance(origin, type) and issubclass(origin, Iterable) and origin is not np.ndarray
    return arguments[0] if is_collection and arguments else Any


def schema_of(annotation: Any, owner: Any, roots: Roots, enclosing: tuple[Any, ...] = ()) -> Schema:
    annotation = resolve(annotation, owner)
    if annotation in enclosing:
        return schemas.Untyped(roots)

    def inner(member: Any, of: Any = owner) -> Schema:
        return schema_of(member, of, roots, (*enclosing, annotation))

    origin, arguments = get_origin(annotation) or annotation, get_args(annotation)
    if origin is Annotated:
        base = get_origin(arguments[0]) or arguments[0]
        constraints = [each for each in arguments[1:] if isinstance(each, msgspec.Meta)]
        if constraints and base in (int, float, str, bytes, list, dict):
            return schemas.Constrained(inner(arguments[0]), base, constraints)
    if origin in (Annotated, Required, NotRequired):
        return inner(arguments[0])
    if origin in (typing.Union, types.UnionType):
        members = [inner(each) for each in arguments if not _is_subclass(each, BaseException)]
        return members[0] if len(members) == 1 else schemas.Union(members)
    if origin is np.typing.NDArray or _is_subclass(origin, np.ndarray):
        return schemas.Array(_dtype_of(arguments))
    for alias in ("__supertype__", "__value__"):  # A NewType, or a `type` statement.
        if hasattr(origin, alias):
            return inner(getattr(origin, alias))
    if origin is None or origin in _SCALARS:
        return schemas.Scalar(origin)
    if origin is Literal or _is_subclass(origin, enum.Enum):
        choices = tuple(getattr(each, "value", each) for each in arguments or origin)
        if choices and all(each is None or type(each) in (int, str) for each in choices):
            return schemas.Scalar(Literal[choices])
    if origin in (bytes, bytearray, memoryview):
        return schemas.Bytes()
    if _is_subclass(origin, os.PathLike):
        return schemas.FilePath(roots)
    if hasattr(origin, "__required_keys__"):  # A TypedDict.
        hints = {name: resolve(hint, origin) for name, hint in origin.__annotations__.items()}
        required = [
            name
            for name, hint in hints.items()
            if name in origin.__required_keys__ and get_origin(hint) is not NotRequired
        ]
        return schemas.Object(
            inner(Any), {name: inner(hint, origin) for name, hint in hints.items()}, required
        )
    if isinstance(getattr(origin, "model_fields", None), dict):  # Pydantic's.
        return schemas.PydanticModel(origin, inner(Any), lambda hint: inner(hint, origin))
    if _is_subclass(origin, Mapping):
        key, member = arguments if len(arguments) == 2 else (Any, Any)
        return schemas.Object(inner(member), {}, key=inner(key))
    if origin is tuple and arguments and arguments[-1] is not ...:
        return schemas.Tuple([inner(each) for each in arguments])
    if origin in (list, tuple, set, frozenset, collections.abc.Sequence, Iterable):
        return schemas.List(inner(arguments[0] if arguments else Any))
    return schemas.Untyped(roots)


def _is_subclass(kind: Any, base: type) -> bool:
    return isinstance(kind, type) and issubclass(kind, base)


def _dtype_of(arguments: tuple[Any, ...]) -> np.dtype[Any] | None:
    """From `NDArray[np.uint8]`, or `np.ndarray[Any, np.dtype[np.uint8]]`."""
    scalar = (get_args(arguments[-1]) or arguments[-1:])[0] if arguments else None
    return np.dtype(scalar) if scalar in np.sctypeDict.values() else None
