"""The function under Triton: dynamic batching, gRPC on loopback, and no other port."""

import os
import sysconfig
import tempfile
from pathlib import Path

from ..harness.redis_server import LOOPBACK
from ..harness.versions import REPOSITORY
from . import triton
from .server_config import ServerConfig

_CONFIG = """
backend: "python"
max_batch_size: {batch}
input [{{ name: "item", data_type: TYPE_UINT8, dims: [-1], allow_ragged_batch: true }}]
output [{{ name: "answer", data_type: TYPE_UINT8, dims: [-1] }}]
instance_group [{{ kind: KIND_CPU, count: {workers} }}]
dynamic_batching {{ max_queue_delay_microseconds: {max_queue_delay_microseconds} }}
"""
# The back end ignores PYTHONPATH. Our packages go last, so that it finds PyTorch, and keeps its own NumPy.
_MODEL = """
import sys
sys.path += {paths!r}
from benchmarks.systems.triton_model import TritonPythonModel
"""

if __name__ == "__main__":
    config = ServerConfig.inherited()
    repository = Path(tempfile.mkdtemp())
    (model := repository / "function" / "1").mkdir(parents=True)
    (model / "model.py").write_text(_MODEL.format(paths=[str(REPOSITORY), sysconfig.get_path("purelib")]))
    (model.parent / "config.pbtxt").write_text(
        _CONFIG.format(batch=config.workload.batch, workers=config.workers, **config.setting)
    )
    # These two decide which Python the back end embeds.
    for name, folder in (
        ("PATH", triton.PYTHON.parent),
        ("LD_LIBRARY_PATH", sysconfig.get_config_var("LIBDIR")),
    ):
        os.environ[name] = os.pathsep.join(filter(None, [str(folder), os.environ.get(name)]))
    program = str(triton.HOME / "bin" / "tritonserver")
    flags = [
        f"--model-repository={repository}",
        f"--backend-directory={triton.HOME / 'backends'}",
        f"--backend-config=python,shm-region-prefix-name={triton.shared_memory_prefix(config.port)}",
        f"--grpc-address={LOOPBACK}",
        f"--grpc-port={config.port}",
        *(f"--allow-{service}=false" for service in ("http", "metrics", "sagemaker", "vertex-ai")),
        "--disable-auto-complete-config",
    ]
    os.execv(program, [program, *flags])
