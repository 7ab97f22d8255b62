"""NVIDIA Triton, from the `nvidia-pytriton` wheel, which holds a server that runs with or without a card.

It has an environment of its own, since its Python back end needs NumPy 1, and its gRPC client an older
protobuf than TensorFlow does.
"""

import os
import shutil
import subprocess
import sys
import venv
from pathlib import Path

from ..harness.versions import REPOSITORY, site_packages

REQUIREMENTS = ("nvidia-pytriton==0.7.0", "numpy<2", "tritonclient[grpc]")
"""That wheel has Triton 2.51."""
ENVIRONMENT = Path(os.environ.get("BENCHMARK_TRITON", REPOSITORY / "build" / "peers" / "triton")).absolute()
PYTHON = ENVIRONMENT / "bin" / "python"
HOME = site_packages(ENVIRONMENT) / "pytriton" / "tritonserver"
_STUB = HOME / "backends" / "python" / "triton_python_backend_stub"


def install() -> str | None:
    """Does nothing after the first time. Returns why it failed, if it did."""
    if _STUB.exists():
        return None
    print(f"Installing Triton into {ENVIRONMENT}", file=sys.stderr)
    venv.create(ENVIRONMENT, symlinks=True, with_pip=True)
    command = [str(PYTHON), "-m", "pip", "install", "--quiet", "--only-binary=numpy", *REQUIREMENTS]
    if (done := subprocess.run(command, capture_output=True, text=True)).returncode:
        return f"it needs Linux and Python 3.11 or 3.12, and pip said: {done.stderr.strip()}"
    shutil.copy(HOME / "python_backend_stubs" / "{}.{}".format(*sys.version_info) / _STUB.name, _STUB)
    return None


def shared_memory_prefix(port: int) -> str:
    return f"benchmark-triton-{port}-"


def remove_shared_memory(port: int) -> None:
    """A server that is killed leaves it behind."""
    for region in Path("/dev/shm").glob(f"{shared_memory_prefix(port)}*"):
        region.unlink()
