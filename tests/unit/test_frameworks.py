"""The adapters against the real frameworks, as far as that goes with no card."""

import subprocess
import sys

import numpy as np
import pytest

from gpuworkers import Slot
from gpuworkers.frameworks.base import is_out_of_memory
from gpuworkers.settings.units import GiB

ON_A_CARD = "Slot(gpu='GPU-0', memory_limit=3 * 2**30, memory_fraction=0.25, threads=1)"


def test_tensorflow_gets_its_cap_in_mib_and_a_tensor_on_the_cpu_fails_the_check():
    script = f"""
from unittest import mock
import pytest, tensorflow as tf
from gpuworkers import DeviceError, Slot
from gpuworkers.frameworks import ADAPTERS
from gpuworkers.frameworks.base import is_out_of_memory

adapter = ADAPTERS["tensorflow"]
assert not adapter.has_started_cuda()
with mock.patch.object(tf.config, "list_physical_devices", return_value=["card"]):
    with mock.patch.object(tf.config, "set_logical_device_configuration", autospec=True) as configure:
        adapter.cap({ON_A_CARD})
configure.assert_called_once_with("card", [tf.config.LogicalDeviceConfiguration(memory_limit=3072)])
with pytest.raises(DeviceError):
    adapter.verify(None)
assert adapter.has_started_cuda()
assert is_out_of_memory(tf.errors.ResourceExhaustedError(None, None, "OOM"))
"""
    done = subprocess.run(
        [sys.executable, "-c", script], capture_output=True, text=True, env={"CUDA_VISIBLE_DEVICES": ""}
    )
    assert done.returncode == 0, done.stderr


def test_onnx_runtime_takes_its_session_options_from_the_slot():
    import onnxruntime
    from onnx import TensorProto, helper

    x, y = (helper.make_tensor_value_info(name, TensorProto.FLOAT, [2]) for name in "xy")
    graph = helper.make_graph([helper.make_node("Neg", ["x"], ["y"])], "negate", [x], [y])
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8)
    on_cpu = Slot(gpu=None, memory_limit=GiB, memory_fraction=None, threads=3)
    session = onnxruntime.InferenceSession(model.SerializeToString(), **on_cpu.onnxruntime_kwargs())
    assert session.run(None, {"x": np.ones(2, "float32")})[0].tolist() == [-1, -1]
    assert session.get_session_options().intra_op_num_threads == 3

    on_card = Slot(gpu="GPU-0", memory_limit=GiB, memory_fraction=0.1, threads=1)
    provider, options = on_card.onnxruntime_kwargs()["providers"][0]
    assert (provider, options["gpu_mem_limit"]) == ("CUDAExecutionProvider", GiB)


@pytest.mark.parametrize(
    ("error", "expected"),
    [
        (RuntimeError("RESOURCE_EXHAUSTED: Out of memory while trying to allocate 8 bytes"), True),
        (RuntimeError("CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling cublasCreate"), True),
        (MemoryError(), True),
        (RuntimeError("CUDA error: device-side assert triggered"), False),
    ],
)
def test_running_out_of_memory_is_told_from_other_errors(error, expected):
    assert is_out_of_memory(error) is expected
