"""The Open Inference Protocol's messages, as `tritonclient` writes and reads them."""

import numpy as np
import pytest
from tritonclient.http import InferenceServerClient, InferInput, InferRequestedOutput
from tritonclient.utils import np_to_triton_dtype

from gpuworkers.http.tensors import DTYPES
from tests.http.shop import received

HEADER = "Inference-Header-Content-Length"


def infer(http, task, inputs, binary=True, outputs=(), **options):
    tensors = [
        InferInput(name, list(array.shape), np_to_triton_dtype(array.dtype)).set_data_from_numpy(
            array, binary
        )
        for name, array in inputs.items()
    ]
    wanted = [InferRequestedOutput(name, binary) for name in outputs]
    body, length = InferenceServerClient.generate_request_body(tensors, wanted, **options)
    answer = http.post(
        f"/v2/models/{task}/infer", content=body, headers={HEADER: str(length)} if length else {}
    )
    assert answer.is_success, answer.text
    return InferenceServerClient.parse_response_body(answer.content, header_length=answer.headers.get(HEADER))


def texts(*values):
    return np.array(values, dtype=object)


@pytest.mark.parametrize("binary", [True, False])
@pytest.mark.parametrize("dtype", DTYPES.values(), ids=list(DTYPES))
def test_every_datatype_reaches_an_unbatched_task_whole_and_comes_back(http, dtype, binary):
    array = np.arange(6).reshape(2, 3).astype(dtype)
    if dtype.kind in "iu":
        array[0, 0] = np.iinfo(dtype).max
    got = infer(http, "echo", {"value": array}, binary, ["output"]).as_numpy("output")
    np.testing.assert_array_equal(received[0][0], array, strict=True)
    np.testing.assert_array_equal(got, array, strict=True)


@pytest.mark.parametrize("binary", [True, False])
def test_each_row_is_a_call_of_a_batch_task_and_each_key_is_an_output(http, binary):
    x = np.arange(12, dtype=np.float32).reshape(3, 2, 2)
    labels = texts(["a"], ["/b"], ["é"])
    result = infer(http, "double", {"x": x, "label": labels}, binary, ["label", "y", "more"], request_id="7")
    np.testing.assert_array_equal(result.as_numpy("y"), 2 * x, strict=True)
    as_sent = str.encode if binary else str
    assert result.as_numpy("label").tolist() == [*map(as_sent, ["A", "/B", "É"])]
    assert result.as_numpy("more").tolist() == [as_sent("[{}]")] * 3
    assert result.get_response()["id"] == "7"


@pytest.mark.parametrize("binary", [True, False])
def test_bytes_are_not_base64_here_and_parameters_are_keyword_arguments(http, binary):
    result = infer(http, "measure", {"data": texts(b"aGk=", b"")}, binary, parameters={"unit": "kB"})
    assert result.as_numpy("output").tolist() == [4, 0]
    assert sorted(received) == [([b""], "kB"), ([b"aGk="], "kB")]


def test_a_tensor_becomes_one_value_or_a_list_where_the_parameter_takes_that(http):
    inputs = {"text": texts("hi"), "count": np.array([3]), "tags": texts("a"), "size": np.array([4, 5])}
    assert infer(http, "typed", inputs).as_numpy("output").tolist() == [b"hi"]
    assert received[0].items() >= {"count": 3, "tags": ["a"], "size": [4, 5]}.items()


@pytest.mark.parametrize(
    ("what", "expected"),
    [("bytes", b"\xff\x00"), ("ragged", b"[[1],[2,3]]"), ("masked", b"[1,null]"), ("scalar", 0.5)],
)
def test_a_value_that_is_no_array_is_one_element(http, what, expected):
    assert infer(http, "make", {"what": texts(what)}).as_numpy("output").tolist() == [expected]


def tensor(name="x", datatype="FP32", shape=(1, 1), **rest):
    return {"name": name, "datatype": datatype, "shape": shape, **(rest or {"data": [1]})}


LABEL = tensor("label", "BYTES", [1], data=["a"])


@pytest.mark.parametrize(
    ("inputs", "status", "said"),
    [
        ([LABEL], 422, "'x': it is missing"),
        ([LABEL, tensor(), tensor()], 422, "more than once"),
        ([LABEL, tensor(datatype="FP64")], 422, "float32, not of float64"),
        ([LABEL, tensor(datatype="BF16")], 422, "datatype must be"),
        ([LABEL, tensor(shape=[1, 2])], 422, "do not fill"),
        ([LABEL, tensor(shape=[1, -1])], 422, "shape"),
        ([LABEL, tensor(shape=[2], data=[1, 2])], 422, "first axis"),
        ([LABEL, tensor(parameters={"binary_data_size": 4})], 422, "4 bytes, not 0"),
        ([LABEL, tensor(parameters={"shared_memory_region": "a"})], 422, "shared_memory_region"),
        ([tensor(), tensor("label", "BYTES", [1], data=[1])], 422, "must be texts"),
        ([tensor(shape=[10**9, 0], data=[])], 413, "1024 items"),
        ([tensor("label", "FP32", [1, 10**9, 0], data=[])], 413, "1,000,000 elements"),
    ],
)
def test_a_wrong_tensor_is_refused(http, inputs, status, said):
    answer = http.post("/v2/models/double/infer", json={"inputs": inputs})
    assert (answer.status_code, said in answer.json()["error"]) == (status, True), answer.text


def test_a_tensor_is_no_way_around_the_media_roots(http):
    inputs = [tensor("source", "BYTES", [1], data=["/etc/passwd"])]
    assert "media_roots" in http.post("/v2/models/plain.read/infer", json={"inputs": inputs}).json()["error"]


def test_a_models_metadata_comes_from_its_annotations(http):
    described = http.get("/v2/models/measure/versions/1").json()
    assert described["inputs"] == [{"name": "data", "datatype": "BYTES", "shape": [-1]}]
    assert described["outputs"] == [{"name": "output", "datatype": "INT64", "shape": [-1]}]
    assert http.get("/v2/models/double").json()["inputs"][0] == {
        "name": "x",
        "datatype": "FP32",
        "shape": [-1, -1],
    }
    assert http.get("/v2/models/measure/versions/2").status_code == 404
