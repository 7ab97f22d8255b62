"""Tensors as the Open Inference Protocol writes them. A `BYTES` tensor is an array of objects here."""

import contextlib
import math
import struct
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .errors import Mismatch
from .json_values import as_float, dumps

BYTES = "BYTES"
DTYPES: dict[str, np.dtype[Any]] = {
    "BOOL": np.dtype(bool),
    **{f"UINT{bits}": np.dtype(f"<u{bits // 8}") for bits in (8, 16, 32, 64)},
    **{f"INT{bits}": np.dtype(f"<i{bits // 8}") for bits in (8, 16, 32, 64)},
    **{f"FP{bits}": np.dtype(f"<f{bits // 8}") for bits in (16, 32, 64)},
}
DATATYPES = {dtype: name for name, dtype in DTYPES.items()}

_LENGTH = struct.Struct("<I")
_NUMBERS = frozenset({bool, int, float})


def as_array(value: Any, dtype: np.dtype[Any] | None) -> NDArray[Any]:
    """From a tensor, or from nested lists whose numbers `dtype` holds. Pydantic has no arrays."""
    if type(value) is np.ndarray:
        if dtype is not None and value.dtype != dtype:
            raise Mismatch(f"Input should be an array of {dtype}, not of {value.dtype}.")
        return value
    # As objects first, since one long text among many values would make NumPy widen them all.
    with contextlib.suppress(ValueError, OverflowError, RuntimeError), np.errstate(all="ignore"):
        given = np.array(value, dtype=object)
        are_numbers = _NUMBERS.issuperset(map(type, given.flat))
        if type(value) is list and not are_numbers and (dtype is None or dtype.kind == "f"):
            given = np.frompyfunc(as_float, 1, 1)(given)
            value, are_numbers = given.tolist(), _NUMBERS.issuperset(map(type, given.flat))
        if type(value) is list and are_numbers:
            array = np.array(value, dtype=dtype)
            may_round = dtype is not None
            # A number that is too large for the type would become an infinity.
            fits = array.dtype.kind == "f" and all(map(math.isinf, given[np.isinf(array)]))
            if fits and (may_round or _keeps_integers(array, given)):
                return array
            if array.dtype.kind in "biu" and np.array_equal(array, given):
                return array
    name = "numbers" if dtype is None else dtype
    raise Mismatch(
        f"Input should be an array of {name}: lists of equal length, with values that fit the type."
    )


def _keeps_integers(array: NDArray[Any], given: NDArray[Any]) -> bool:
    """Whether `array` has each integer of the objects in `given` exactly. NumPy rounds them among floats."""
    if array.dtype.kind != "f":
        return True
    large = np.abs(array.astype(np.float64)) >= 2**53
    pairs = zip(given[large], array[large].tolist(), strict=True)
    return all(int(each) == kept for each, kept in pairs if isinstance(each, int | np.integer))


def _dtype(datatype: str) -> np.dtype[Any]:
    if datatype not in DTYPES:
        raise Mismatch(f"its datatype must be one of {', '.join(DTYPES)} or {BYTES}, not {datatype!r:.40}.")
    return DTYPES[datatype]


def from_binary(datatype: str, shape: Sequence[int], data: memoryview) -> NDArray[Any]:
    count = math.prod(shape)
    if datatype == BYTES:
        return _shaped(np.array(_split(data, count), dtype=object), shape)
    dtype = _dtype(datatype)
    if len(data) != count * dtype.itemsize:
        raise Mismatch(f"{datatype} of shape {shape} has {count * dtype.itemsize} bytes, not {len(data)}.")
    # Any byte but 0 is true, and NumPy assumes that a true one is 1.
    array = np.frombuffer(data, np.uint8) != 0 if datatype == "BOOL" else np.frombuffer(data, dtype)
    return _shaped(array, shape)


def _split(data: memoryview, count: int) -> list[bytes]:
    """Each element follows its length."""
    elements: list[bytes] = []
    start = 0
    while len(elements) < count and start + _LENGTH.size <= len(data):
        end = start + _LENGTH.size + _LENGTH.unpack_from(data, start)[0]
        elements.append(bytes(data[start + _LENGTH.size : end]))
        start = end
    if start != len(data):
        raise Mismatch(f"its binary data is not {count} elements, each after its length in four bytes.")
    return elements


def from_json(datatype: str, shape: Sequence[int], data: list[Any]) -> NDArray[Any]:
    """`data` may be flat or nested."""
    if datatype != BYTES:
        return _shaped(as_array(data, _dtype(datatype)), shape)
    with contextlib.suppress(ValueError):
        array = np.array(data, dtype=object)
        if all(isinstance(each, str) for each in array.ravel()):
            return _shaped(array, shape)
    raise Mismatch(f"the data of {BYTES} must be texts.")


def _shaped(array: NDArray[Any], shape: Sequence[int]) -> NDArray[Any]:
    try:
        return array.reshape(shape)
    except ValueError:
        raise Mismatch(f"its {array.size} elements do not fill the shape {shape}.") from None


def to_tensor(values: Sequence[Any]) -> NDArray[Any]:
    """One row for each value. Where the rows are not all numbers or texts in one shape, each is its JSON.

    So it is where no one datatype holds all the numbers exactly.
    """
    with contextlib.suppress(ValueError, TypeError):
        if all(type(each) is np.ndarray or isinstance(each, np.generic) for each in values):
            stacked = np.stack(values)
            is_exact = all(
                _keeps_integers(stacked[row, ...], np.asarray(each).astype(object))
                for row, each in enumerate(values)
                if each.dtype.kind in "iu" and stacked.dtype.kind == "f"
            )
            if is_exact and stacked.dtype.newbyteorder("<") in DATATYPES:
                return stacked.astype(stacked.dtype.newbyteorder("<"), copy=False)
        if not any(map(np.ma.isMaskedArray, values)):
            objects = np.array(values, dtype=object)
            if objects.size and all(isinstance(each, str | bytes) for each in objects.ravel()):
                return objects
            if all(isinstance(each, int | float | np.number | np.bool_) for each in objects.ravel()):
                numbers = np.array(values)
                if numbers.dtype in DATATYPES and _keeps_integers(numbers, objects):
                    return numbers
    return np.array([dumps(each) for each in values], dtype=object)


def to_binary(tensor: NDArray[Any]) -> bytes:
    if tensor.dtype != object:
        return tensor.tobytes()
    elements = (each.encode() if isinstance(each, str) else each for each in tensor.ravel())
    return b"".join(part for each in elements for part in (_LENGTH.pack(len(each)), each))


def to_json(tensor: NDArray[Any]) -> list[Any]:
    """Flat. Raises `UnicodeDecodeError` for bytes that are not text.

    NaN becomes `null`, as in MLServer. An infinity becomes its name, since clients read `null` as NaN.
    """
    flat: list[Any] = tensor.ravel().tolist()
    if tensor.dtype.kind == "f":
        for place in np.flatnonzero(np.isinf(tensor)):
            flat[place] = "Infinity" if flat[place] > 0 else "-Infinity"
    if tensor.dtype != object:
        return flat
    return [each.decode() if isinstance(each, bytes) else each for each in flat]
