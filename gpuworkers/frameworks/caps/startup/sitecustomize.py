"""Python runs this as it starts. It holds the process to its job's slot, and then steps aside."""

import os
import sys
from importlib.machinery import PathFinder
from importlib.util import module_from_spec, spec_from_file_location
from pathlib import Path

_HERE = Path(__file__).parent


def _hold() -> None:
    # By its path, since this Python need not have gpuworkers installed.
    spec = spec_from_file_location("gpuworkers_caps", _HERE.parent / "__init__.py")
    assert spec is not None and spec.loader is not None
    caps = sys.modules[spec.name] = module_from_spec(spec)
    spec.loader.exec_module(caps)
    if text := os.environ.get(caps.limits.VARIABLE):
        caps.hold(caps.SlotLimits.load(text))


def _run_the_one_that_this_hides() -> None:
    sys.path[:] = [folder for folder in sys.path if Path(folder) != _HERE]
    spec = PathFinder.find_spec(__name__)
    if spec is not None and spec.loader is not None:
        sys.modules[__name__] = module_from_spec(spec)
        spec.loader.exec_module(sys.modules[__name__])


if __name__ == "sitecustomize":
    _hold()
    _run_the_one_that_this_hides()
