"""Tries a framework on a card, in a process of its own, since it may crash and never lets the card go."""

import json
import os
import subprocess
import sys
from dataclasses import asdict
from functools import cache
from importlib import import_module

from ..errors import DeviceError, GpuWorkersError
from ..frameworks import ADAPTERS, cuda
from ..frameworks.pinning import changed, model_environment, slot_on
from ..scheduling.accounting import Card
from ..settings.units import MiB
from ..slot import Slot

TRIAL_BYTES = 128 * MiB
TRIAL_SECONDS = 180
LAST_LINES = 5
_VERDICT = "gpuworkers-trial: "
_REMEDY = "gpuworkers-trial-remedy: "
"""Printed ahead of a step that has a remedy of its own, since the step may crash."""
_TURING = (7, 5)


def try_framework(framework: str, card: Card | None) -> str:
    """The framework's name and version, once it has computed on `card` or, with no card, been imported."""
    verdict = _trial(framework, card)
    if "error" in verdict:
        raise DeviceError(verdict["error"] if card is None else f"On {card.label}: {verdict['error']}")
    return f"{framework} {verdict['version']}".strip()


@cache
def _trial(framework: str, card: Card | None) -> dict[str, str]:
    cards = [card] if card else []
    slot = slot_on(cards, "job", TRIAL_BYTES, 1, framework)
    try:
        done = subprocess.run(
            [sys.executable, "-P", "-m", __name__, json.dumps(asdict(slot))],
            env=changed(os.environ, model_environment(slot, cards)),
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            errors="replace",
            timeout=TRIAL_SECONDS,
        )
    except subprocess.TimeoutExpired:
        return {"error": f"{framework} did not start within {TRIAL_SECONDS} s. Check `nvidia-smi`."}
    output, found, rest = done.stdout.partition(_VERDICT)
    before, _, after = output.partition(_REMEDY)
    remedy, _, after = after.partition("\n")
    output, remedy = before + after, remedy or "Install a build that suits this host."
    crash = f"{framework} crashed with status {done.returncode}. {remedy}"
    verdict: dict[str, str] = json.loads(rest.splitlines()[0]) if found else {"error": crash}
    if "error" in verdict and (last := output.strip().splitlines()[-LAST_LINES:]):
        verdict["error"] += "\nIts last output:\n" + "\n".join(last)
    return verdict


def _attempt(slot: Slot) -> dict[str, str]:
    name = slot.framework
    remedy = "If the card is full, free it. Otherwise install a build that suits this card and driver."
    try:
        if slot.gpu is not None:
            ADAPTERS[name].cap(slot)
            ADAPTERS[name].probe()
            remedy = _cudnn_remedy(cuda.compute_capability())
            print(_REMEDY + remedy, flush=True)
            ADAPTERS[name].convolve(slot)
        return {"version": str(getattr(import_module(name), "__version__", ""))}
    except GpuWorkersError as error:
        return {"error": str(error)}
    except ImportError as error:
        return {"error": f"Cannot import {name}: {error}. Install it for {sys.executable}."}
    except Exception as error:
        return {"error": f"{name} failed with {type(error).__name__}: {str(error).rstrip('.')}. {remedy}"}


def _cudnn_remedy(capability: str | None) -> str:
    if capability is None or tuple(map(int, capability.split("."))) >= _TURING:
        return (
            "A convolution fails on this card. Install the cuDNN that this build of the framework asks for."
        )
    return (
        f"A convolution fails on this card, of compute capability {capability}, and cuDNN 9.11 dropped "
        "those below 7.5. Use a CUDA 12 build, and run: pip install 'nvidia-cudnn-cu12<9.11'"
    )


if __name__ == "__main__":
    print(_VERDICT + json.dumps(_attempt(Slot(**json.loads(sys.argv[1])))), flush=True)
