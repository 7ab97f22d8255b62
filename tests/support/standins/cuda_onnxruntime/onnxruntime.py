"""Stands in for the part of `onnxruntime-gpu` that chooses a provider.

Like the real one with CUDA from pip, it finds CUDA only after `preload_dlls`. And a session whose provider
fails goes to the CPU for good, unless its fallback is off.
"""

from types import SimpleNamespace

CUDA, CPU = "CUDAExecutionProvider", "CPUExecutionProvider"
state = SimpleNamespace(preloaded=False)

SessionOptions = SimpleNamespace
OrtValue = SimpleNamespace(ortvalue_from_numpy=lambda array, *_: SimpleNamespace(numpy=lambda: array))


class EPFail(Exception):
    pass


def get_available_providers():
    return [CUDA, CPU]


def preload_dlls():
    state.preloaded = True


class InferenceSession:
    def __init__(self, path, providers, enable_fallback=True, **_):
        self._providers = dict(providers[:1]) if state.preloaded else {CPU: {}}
        self._falls_back = enable_fallback

    def get_providers(self):
        return list(self._providers)

    def get_provider_options(self):
        return self._providers

    def disable_fallback(self):
        self._falls_back = False

    def run(self, fail=False):
        """The provider that ran it."""
        if fail and not self._falls_back:
            raise EPFail("CUDNN failure 5000")
        if fail:
            self._providers = {CPU: {}}
        return self.get_providers()[0]
