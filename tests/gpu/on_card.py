"""One small model for each framework, and NVML's view of the card that they run on."""

import os
import subprocess
import sys
from functools import cache

import pytest

from tests.support.cards import GiB, MiB
from tests.support.waiting import PATIENCE_SECONDS, until

CAP_BYTES = GiB
DRIFT_BYTES = 64 * MiB
"""What a card's use may move by with nobody on it."""

# Each hook returns a function that needs `size` bytes on the card at once, and returns a true value.
APP = """
MiB = 2**20

@gpu.model(name="torch", memory="1GiB", framework="torch")
def in_torch(slot):
    import torch
    weights = torch.ones(64 * MiB, dtype=torch.uint8, device=slot.device)
    return lambda size: bool(torch.ones(size, dtype=torch.uint8, device=slot.device)[-1] * weights[0])

@gpu.model(name="jax", memory="1GiB", framework="jax")
def in_jax(slot):
    import jax.numpy as jnp
    return lambda size: jnp.ones(size // 4, jnp.float32).block_until_ready().nbytes

@gpu.model(name="tensorflow", memory="1GiB", framework="tensorflow")
def in_tensorflow(slot):
    import tensorflow as tf

    def fill(size):
        with tf.device("/GPU:0"):
            ones = tf.fill([size // 4], 1.0)
            return "GPU" in ones.device and float(tf.reduce_max(ones))

    return fill

@gpu.model(name="onnxruntime", memory="1GiB", framework="onnxruntime")
def in_onnxruntime(slot):
    import numpy, onnxruntime
    from onnx import TensorProto, helper

    graph = helper.make_graph(
        [
            helper.make_node("Expand", ["one", "shape"], ["ones"]),
            helper.make_node("ReduceMax", ["ones"], ["most"]),
        ],
        "fill",
        [
            helper.make_tensor_value_info("one", TensorProto.FLOAT, [1]),
            helper.make_tensor_value_info("shape", TensorProto.INT64, [1]),
        ],
        [helper.make_tensor_value_info("most", TensorProto.FLOAT, [1])],
    )
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 13)], ir_version=8)
    session = onnxruntime.InferenceSession(model.SerializeToString(), **slot.onnxruntime_kwargs())
    one = numpy.ones(1, "float32")
    return lambda size: session.run(None, {"one": one, "shape": numpy.array([size // 4], "int64")})[0].item()

def filler(name):
    @gpu.task(model=name, name=f"fill.{name}")
    def fill(model, size):
        assert model(size)
        return os.getpid()

    return fill

fill = {name: filler(name) for name in ("torch", "jax", "tensorflow", "onnxruntime")}

@gpu.task(model="torch", batch=8)
def fill_together(model, sizes):
    assert model(sum(sizes))
    return sizes

@gpu.task(model="torch", batch=8)
def look_up(model, indices):
    import torch
    note("look_up", indices=indices)
    return torch.arange(10, device="cuda")[torch.tensor(indices, device="cuda")].tolist()

@gpu.model(memory="2GiB", framework="torch")
def convolutions(slot):
    import torch
    layers = [torch.nn.Conv2d(3, 64, 3, padding=1)]
    for _ in range(4):
        layers += [torch.nn.ReLU(), torch.nn.Conv2d(64, 64, 3, padding=1)]
    return torch.nn.Sequential(*layers).eval().to(slot.device)

@gpu.task(model=convolutions, batch=1, example=lambda: 0.5)
def brightness(model, shades):
    import torch
    with torch.inference_mode():
        images = torch.tensor(shades, device="cuda").view(-1, 1, 1, 1).expand(-1, 3, 1024, 1024)
        model(images.contiguous()).mean().item()
    return [len(shades)] * len(shades)
"""


SEES_A_CARD = {
    "torch": "import torch; assert torch.cuda.is_available()",
    "cupy": "import cupy; assert cupy.cuda.is_available()",
    "jax": "import jax; jax.devices('gpu')",
    "tensorflow": (
        "from gpuworkers.frameworks.caps.tensorflow import load_cusolver; load_cusolver(); "
        "import tensorflow as tf; assert tf.config.list_physical_devices('GPU')"
    ),
    "onnxruntime": (
        "import onnx, onnxruntime; assert 'CUDAExecutionProvider' in onnxruntime.get_available_providers()"
    ),
}


@cache
def has_cuda(framework):
    environment = os.environ | {"XLA_PYTHON_CLIENT_PREALLOCATE": "false"}
    command = [sys.executable, "-c", SEES_A_CARD[framework]]
    return not subprocess.run(command, env=environment, capture_output=True).returncode


def require_cuda(framework):
    if not has_cuda(framework):
        pytest.skip(f"needs a CUDA build of {framework}")


def finish(result):
    return result.get(timeout=4 * PATIENCE_SECONDS)


class OnCard:
    def __init__(self, site, inventory, card):
        self.site = site
        self.shop = site.module
        self._inventory = inventory
        self._card = card

    def gained(self):
        """What NVML shows on the card beyond what was there before the test."""
        return self._inventory.cards([self._card.uuid])[0].used - self._card.used

    def held_by(self, pid):
        """None where NVML lists the host's process ids, as it may in a container."""
        return self._inventory.processes(self._card.uuid).get(pid)

    def await_empty(self):
        until(lambda: self.gained() <= DRIFT_BYTES)

    def fill(self, model, size):
        """The id of the process that did it."""
        return finish(self.shop.fill[model].delay(size))
