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
        caps.hold(caps.Limits(["GPU-a"], 1, 0.5, {"KEPT": "1", "BARRED": None}, job=False), [])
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
        (RuntimeError("CUDA error: device-side assert triggered"), False),
    ],
)
def test_running_out_of_memory_is_told_from_other_errors(error, expected):
    assert is_out_of_memory(error) is expected
