"""Turns a request of the Open Inference Protocol into calls, and their values into its response.

An input is the argument of that name. For a batch task, the first axis of each positional input counts the
items, as for a batching model in Triton, and each item is a call of its own.
"""

import math
from collections.abc import Sequence
from typing import Annotated, Any

import msgspec
import numpy as np
from numpy.typing import NDArray
from starlette.responses import Response

from ..errors import suggest
from . import tensors
from .errors import HttpError, Mismatch, wrong_argument
from .json_values import dumps, loads_with_nan
from .limits import BATCH_ITEMS, BYTES_A_CALL, BYTES_A_VALUE, JSON_DEPTH, JSON_VALUES
from .schema import Takes
from .served import CallArgs, ServedTask

HEADER_LENGTH = "Inference-Header-Content-Length"
ONLY_OUTPUT = "output"
"""The name of a value that is not a dict."""

_DATATYPES = {"boolean": "BOOL", "integer": "INT64", "number": "FP64"} | {
    dtype.name: datatype for datatype, dtype in tensors.DTYPES.items()
}
"""By the name of a JSON type or a dtype."""

_Size = Annotated[int, msgspec.Meta(ge=0, le=2**40)]


class _Options(msgspec.Struct, forbid_unknown_fields=True):
    """MLServer's clients send these with a request and with each tensor. The annotation decides here."""

    content_type: str | None = None
    headers: dict[str, Any] | None = None


class _InputOptions(_Options):
    binary_data_size: _Size | None = None


class _Input(msgspec.Struct):
    name: str
    datatype: str
    shape: Annotated[list[_Size], msgspec.Meta(max_length=JSON_DEPTH)]
    parameters: _InputOptions = msgspec.field(default_factory=_InputOptions)
    data: list[Any] | None = None


class _OutputOptions(_Options):
    binary_data: bool | None = None


class _Output(msgspec.Struct):
    name: str
    parameters: _OutputOptions = msgspec.field(default_factory=_OutputOptions)


class InferenceRequest(msgspec.Struct):
    inputs: list[_Input]
    id: str | None = None
    parameters: dict[str, bool | int | float | str | dict[str, Any]] = {}
    outputs: list[_Output] = []

    def timeout(self) -> float | None:
        microseconds = self.parameters.get("timeout")
        if microseconds is not None and not (type(microseconds) is int and 0 <= microseconds < 2**63):
            raise HttpError(422, "The parameter `timeout` must be a whole number of microseconds.")
        return max(0.001, microseconds / 1e6) if microseconds else None

    def weight(self, served: ServedTask) -> int:
        """The bytes that its calls will take beyond its body, found before any is made."""
        values, items, shared = 0, 1, len(dumps(self.parameters))
        for each in self.inputs:
            elements = _elements(each.shape)
            if each.datatype == tensors.BYTES or not served.schema(each.name).takes.tensor:
                values += elements
            if served.is_batched and each.name in served.positional:
                items = max([items, *each.shape[:1]])
            elif served.is_batched:
                shared += each.parameters.binary_data_size or len(dumps(each.data))
        if values > JSON_VALUES:
            raise HttpError(413, f"The inputs have over {JSON_VALUES:,} elements that are not for an array.")
        if items > BATCH_ITEMS:
            raise HttpError(413, f"A request may have {BATCH_ITEMS} items, and this has {items}. Split it.")
        return values * BYTES_A_VALUE + (items - 1) * (BYTES_A_CALL + shared)  # Each call has a copy.


def _elements(shape: Sequence[int]) -> int:
    """An axis of 0 counts as 1, since an empty array still becomes a list for each row."""
    return math.prod(max(1, size) for size in shape)


def parse_request(header: bytes) -> InferenceRequest:
    given = _without_nulls(loads_with_nan(header))
    try:
        return msgspec.convert(given, InferenceRequest)
    except msgspec.ValidationError as error:
        raise HttpError(422, f"This is not an inference request: {error}.") from None


def _without_nulls(given: Any, depth: int = 4) -> Any:
    """Generated clients write `null` for each field that is not set. A tensor's `data` is left as it is."""
    if type(given) is list and depth:
        return [_without_nulls(each, depth - 1) for each in given]
    if type(given) is not dict:
        return given
    return {
        key: _without_nulls(value, depth - 1)
        if depth and key in ("inputs", "outputs", "parameters")
        else value
        for key, value in given.items()
        if value is not None
    }


def calls_of(
    request: InferenceRequest, binary: memoryview, served: ServedTask, tenant: str | None
) -> list[CallArgs]:
    inputs = _tensors_of(request, binary)
    shared = {
        name: value
        for name, value in request.parameters.items()
        if name not in ("binary_data_output", "priority", "timeout")
        and (name not in _Options.__struct_fields__ or name in served.parameters)
    }
    for name in shared.keys() & inputs.keys():
        raise wrong_argument(name, "it is given more than once.")
    columns = {name: inputs.pop(name) for name in served.positional if served.is_batched and name in inputs}
    shared |= {name: _argument(served, name, tensor) for name, tensor in inputs.items()}
    if not columns:
        return [served.bind(shared, tenant)]
    items = next(iter(columns.values())).shape[:1]
    for name, column in columns.items():
        if column.shape[:1] != items or items in ((), (0,)):
            raise wrong_argument(name, "its first axis must count the items, as that of each input does.")
    rows = (
        {name: _argument(served, name, column[item, ...]) for name, column in columns.items()}
        for item in range(items[0])
    )
    return [served.bind(shared | row, tenant) for row in rows]


def _tensors_of(request: InferenceRequest, binary: memoryview) -> dict[str, NDArray[Any]]:
    found = {}
    for each in request.inputs:
        size = each.parameters.binary_data_size
        try:
            if each.name in found:
                raise Mismatch("it is given more than once.")
            if (size is None) == (each.data is None):
                raise Mismatch("give it either `data` or a `binary_data_size`.")
            if each.data is not None:
                found[each.name] = tensors.from_json(each.datatype, each.shape, each.data)
            else:
                found[each.name] = tensors.from_binary(each.datatype, each.shape, binary[:size])
                binary = binary[size:]
        except Mismatch as mismatch:
            raise wrong_argument(each.name, str(mismatch)) from None
    if len(binary):
        raise HttpError(400, f"{len(binary)} bytes of the body belong to no input.")
    return found


def _argument(served: ServedTask, name: str, tensor: NDArray[Any]) -> Any:
    """The tensor as an array, a list or one value: whichever the parameter takes."""
    takes = served.schema(name).takes
    if tensor.dtype != object and tensor.ndim and takes.tensor:
        return tensor
    if tensor.dtype == object and _wants_bytes(takes):
        encoded = [each.encode() if isinstance(each, str) else each for each in tensor.ravel()]
        tensor = np.array(encoded, dtype=object).reshape(tensor.shape)
    if tensor.size == 1 and not (tensor.ndim and takes.sequence):
        return tensor.item()
    return tensor.tolist()


def _wants_bytes(takes: Takes) -> bool:
    """The protocol's JSON gives bytes as they are, where ours would take a text for base64."""
    return _wants_bytes(takes.item) if takes.item else takes.file and not takes.path


def response(request: InferenceRequest, served: ServedTask, values: Sequence[Any]) -> Response:
    """`values` has the value of each call. There is no `model_version`, since a reply does not give one."""
    keys = values[0].keys() if isinstance(values[0], dict) else None
    if keys and all(isinstance(value, dict) and value.keys() == keys for value in values):
        columns = {str(key): [value[key] for value in values] for key in keys}
    else:
        columns = {ONLY_OUTPUT: list(values)}
    outputs, blocks = [], []
    for wanted in {each.name: each for each in request.outputs or map(_Output, columns)}.values():
        if wanted.name not in columns:
            hint = suggest(wanted.name[:99], columns)
            raise HttpError(422, f"{served.name} gave no output {wanted.name!r:.200}. {hint}")
        tensor = tensors.to_tensor(columns[wanted.name])
        if not served.is_batched and tensor.ndim > 1:
            tensor = tensor[0]
        output: dict[str, Any] = {
            "name": wanted.name,
            "datatype": tensors.DATATYPES.get(tensor.dtype, tensors.BYTES),
            "shape": tensor.shape,
        }
        as_binary = wanted.parameters.binary_data
        if request.parameters.get("binary_data_output") if as_binary is None else as_binary:
            blocks.append(tensors.to_binary(tensor))
            output["parameters"] = {"binary_data_size": len(blocks[-1])}
        else:
            try:
                output["data"] = tensors.to_json(tensor)
            except UnicodeDecodeError:
                raise HttpError(
                    422, f"The output {wanted.name!r} is not text. Ask for binary data."
                ) from None
        outputs.append(output)
    echoed = {} if request.id is None else {"id": request.id}
    header = dumps({"model_name": served.name, **echoed, "outputs": outputs})
    if not blocks:
        return Response(header, media_type="application/json")
    headers = {HEADER_LENGTH: str(len(header))}
    return Response(b"".join([header, *blocks]), headers=headers, media_type="application/octet-stream")


def describe_tensor(name: str, takes: Takes, is_batched: bool) -> dict[str, Any]:
    """An annotation gives no shape, so one axis of any length stands for all. Untyped input may be any."""
    shape = [-1] * is_batched
    while takes.item:
        shape, takes = [*shape, -1], takes.item
    if takes.tensor and not takes.file:
        shape = [*shape, -1]
        datatype = next((_DATATYPES[each] for each in takes.dtypes if each in _DATATYPES), "FP32")
    else:
        datatype = _DATATYPES.get(next(iter(takes.types), ""), tensors.BYTES)
    return {"name": name, "datatype": datatype, "shape": shape or [1]}
