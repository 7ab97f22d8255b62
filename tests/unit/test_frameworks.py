"""The adapters and the caps, as far as they go with no card."""

import subprocess
import sys
import textwrap

import numpy as np
import pytest

from gpuworkers import Slot
from gpuworkers.frameworks.base import is_out_of_memory
from gpuworkers.frameworks.caps.environment import narrowed
from gpuworkers.frameworks.cuda import clashing_wheels
from gpuworkers.frameworks.programs import why_uncapped
from gpuworkers.settings.units import GiB


@pytest.mark.parametrize(
    ("wanted", "may_hide", "pin"),
    [
        ("1", False, "GPU-b"),
        ("1, 0", False, "GPU-b,GPU-a"),
        ("GPU-a", False, "GPU-a"),
        ("2", True, None),
        ("0,GPU-c", True, None),
        (None, True, None),
        ("", False, None),
        ("-1", False, None),
        ("-1", True, ""),
    ],
)
def test_a_process_chooses_only_among_the_cards_of_its_slot(wanted, may_hide, pin):
    assert narrowed(["GPU-a", "GPU-b"], wanted, may_hide=may_hide) == pin


def test_held_variables_survive_each_way_of_changing_the_environment_until_they_are_released():
    script = """
        import os, subprocess
        from unittest import mock
        from gpuworkers.frameworks import caps

        held = {"CUDA_VISIBLE_DEVICES": "GPU-a", "KEPT": "1"}
        caps.hold(caps.SlotLimits(["GPU-a"], 1, 0.5, {"KEPT": "1", "BARRED": None}, job=False), [])
        os.environ.update(CUDA_VISIBLE_DEVICES="3", KEPT="2", BARRED="yes", OWN="own")
        os.environ.pop("KEPT")
        assert subprocess.getoutput("echo $CUDA_VISIBLE_DEVICES $KEPT $BARRED $OWN") == "GPU-a 1 own"
        with mock.patch.dict(os.environ, clear=True):
            assert dict(os.environ) == held
        assert os.environ["OWN"] == "own"
        caps.release()
        del os.environ["KEPT"]
        assert "KEPT" not in os.environ
    """
    done = subprocess.run([sys.executable, "-c", textwrap.dedent(script)], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert "CUDA_VISIBLE_DEVICES=3 is ignored" in done.stderr


@pytest.mark.parametrize(
    ("command", "first_lines", "warning"),
    [
        ("python3.12 -u train.py -I", None, None),
        ("python -W ignore::ImportWarning -Ximporttime -m IPython -S", None, None),
        ("python -W error -uI train.py", None, "-I"),
        ("python -E -c pass", None, "-E"),
        ("./tool -I", "#!/usr/bin/env python3", None),
        ("./tool", "#!/bin/sh\n'''exec' /long/path/python", None),
        ("./tool", "#!/usr/bin/python3 -sE", "-E"),
        ("./tool", "#!/bin/sh\npython train.py", "not a Python program"),
        ("./tool", "\x7fELF", "not a Python program"),
    ],
)
def test_run_knows_from_a_command_whether_it_can_be_capped(
    tmp_path, monkeypatch, command, first_lines, warning
):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "tool").write_text(f"{first_lines}\n")
    found = why_uncapped(command.split())
    assert found is None if warning is None else warning in found


def test_wheels_that_have_written_the_same_library_are_found(tmp_path, monkeypatch):
    libraries = {"cudnn_cu12": "libcudnn.so.9", "cudnn_cu13": "libcudnn.so.9", "cufft_cu12": "libcufft.so.11"}
    for name, library in libraries.items():
        (info := tmp_path / f"nvidia_{name}-1.dist-info").mkdir()
        (info / "METADATA").write_text(f"Name: nvidia_{name}\nVersion: 1\n")
        (info / "RECORD").write_text(f"{library},,\n__init__.py,,\n")
        (tmp_path / library).touch()
    (tmp_path / "__init__.py").touch()
    monkeypatch.syspath_prepend(tmp_path)
    assert clashing_wheels() == [("nvidia_cudnn_cu12", "nvidia_cudnn_cu13")]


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
        (Exception("Failed copying input tensor: Dst tensor is not initialized."), True),
        (MemoryError(), True),
        (type("ResourceExhaustedError", (Exception,), {"__module__": "tensorflow.errors"})(), True),
        (type("ResourceExhaustedError", (Exception,), {"__module__": "some_api.errors"})(), False),
        (RuntimeError("CUDA error: device-side assert triggered"), False),
    ],
)
def test_running_out_of_memory_is_told_from_other_errors(error, expected):
    assert is_out_of_memory(error) is expected


@pytest.mark.parametrize(
    "text",
    [
        "CUDA out of memory. Tried to allocate 20.00 MiB.",
        "CUDA error: out of memory",
        "CUDA failed with error out of memory",
        "Triton Error [CUDA]: out of memory",
        "[ONNXRuntimeError] : 1 : FAIL : CUDA failure 2: out of memory ; GPU=0 ; expr=cudaMalloc(&p, size);",
        "Available memory of 1024 is smaller than requested bytes of 4096",
        "Failed to allocate memory for requested buffer of size 4096",
        "cuDNN error: CUDNN_STATUS_INTERNAL_ERROR_DEVICE_ALLOCATION_FAILED",
        "cuDNN error: CUDNN_STATUS_ALLOC_FAILED",
        "cuFFT error: CUFFT_ALLOC_FAILED",
        "cudaErrorMemoryAllocation: out of memory",
        "[2] Call to cuMemAlloc results in CUDA_ERROR_OUT_OF_MEMORY",
        "RESOURCE_EXHAUSTED: Failed to allocate request for 1.00GiB (1073741824B) on device ordinal 0",
        "RESOURCE_EXHAUSTED: Underlying backend ran out of memory trying to instantiate command buffer",
        "RESOURCE_EXHAUSTED: Error allocating device buffer: Attempting to allocate 2.00G.",
    ],
)
def test_each_librarys_words_for_running_out_of_memory_are_known(text):
    assert is_out_of_memory(RuntimeError(text))


@pytest.mark.parametrize(
    "text",
    [
        "429 RESOURCE_EXHAUSTED. {'error': {'code': 429, 'status': 'RESOURCE_EXHAUSTED'}}",
        "RESOURCE_EXHAUSTED: Quota exceeded for requests a minute",
        "status = StatusCode.RESOURCE_EXHAUSTED details = 'Received message larger than max'",
        "out of resource: shared memory, Required: 131072, Hardware limit: 101376.",
        "CUDA failed with error an illegal memory access was encountered",
        "OOM command not allowed when used memory > 'maxmemory'.",
        "ERROR: out of memory DETAIL: Failed on request of size 8 in memory context ExecutorState",
    ],
)
def test_a_quota_or_another_machines_memory_is_not_taken_for_the_cards(text):
    assert not is_out_of_memory(RuntimeError(text))


@pytest.mark.parametrize(
    "name",
    ["onnxruntime", *(pytest.param(name, marks=pytest.mark.slow) for name in ("torch", "jax", "tensorflow"))],
)
def test_the_convolution_that_doctor_tries_is_one_that_the_framework_takes(name):
    script = f"""
        from gpuworkers import Slot
        from gpuworkers.frameworks import ADAPTERS
        ADAPTERS[{name!r}].convolve(Slot(gpu=None, memory_limit=2**27, memory_fraction=None, threads=1))
    """
    done = subprocess.run([sys.executable, "-c", textwrap.dedent(script)], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


def test_an_onnx_runtime_arena_that_holds_the_largest_batch_holds_a_mix_of_all_sizes():
    """The CPU's arena is the same code as the card's. A process has only one that can be configured."""
    script = """
        import os, sys, numpy as np, onnxruntime as ort
        from onnx import TensorProto, helper, numpy_helper

        x, y = (helper.make_tensor_value_info(name, TensorProto.FLOAT, None) for name in "xy")
        steps = [("Tile", "xw", "a"), ("Tile", "at", "b"), ("Tile", "bt", "c"), ("ReduceMax", "c", "y")]
        repeats = [numpy_helper.from_array(np.array([1, n]), name) for name, n in (("w", 4096), ("t", 2))]
        graph = helper.make_graph([helper.make_node(*step) for step in steps], "widen", [x], [y], repeats)
        model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 13)], ir_version=8)
        strategy = ["kNextPowerOfTwo", "kSameAsRequested"].index(sys.argv[1])

        def fits(mib, batches):
            if child := os.fork():
                return not os.waitpid(child, 0)[1]
            kind = ort.OrtAllocatorType.ORT_ARENA_ALLOCATOR
            arena = ort.OrtMemoryInfo("Cpu", kind, 0, ort.OrtMemType.DEFAULT)
            limits = ort.OrtArenaCfg({"max_mem": mib << 20, "arena_extend_strategy": strategy})
            ort.create_and_register_allocator(arena, limits)
            options = ort.SessionOptions()
            options.add_session_config_entry("session.use_env_allocators", "1")
            session = ort.InferenceSession(model.SerializeToString(), options)
            for batch in batches:
                session.run(None, {"x": np.ones((batch, 1), "float32")})
            os._exit(0)

        least = next(mib for mib in range(1, 99) if fits(mib, [32, 32]))
        rising = sorted([*range(1, 33)] * 2)
        print(least > 1, *(fits(least, mix) for mix in (rising, rising[::-1], [1, 2, 4, 8, 16, 32] * 2)))
    """
    slot = Slot(gpu="GPU-0", memory_limit=GiB, memory_fraction=0.1, threads=1)
    strategy = slot.onnxruntime_kwargs()["providers"][0][1]["arena_extend_strategy"]
    command = [sys.executable, "-c", textwrap.dedent(script), strategy]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.stdout.split() == ["True"] * 4, done.stderr
