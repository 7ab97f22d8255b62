"""What Keras leaves to each framework: compiling, caching what was compiled, and borrowing GPU memory."""

from __future__ import annotations

import os
from abc import ABC, abstractmethod
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeAlias

from gpuworkers import ConfigError

Tensor: TypeAlias = Any
"""A tensor of whichever framework is in use."""


class Backend(ABC):
    fixed_shapes: bool
    """Whether each new input shape costs a compilation, so that inputs are padded to a few shapes."""
    compiles_every_op = False
    """Whether that holds outside `compile` too."""

    def __init__(self, *, on_gpu: bool, exact: bool, cache_dir: Path) -> None:
        self.on_gpu = on_gpu
        self.fixed_shapes = on_gpu
        self._configure(cache_dir)
        if exact:
            self._forbid_tf32()

    @abstractmethod
    def _configure(self, cache_dir: Path) -> None: ...

    @abstractmethod
    def _forbid_tf32(self) -> None:
        """Recent cards otherwise round the inputs of float32 products to 10 bits."""

    @abstractmethod
    def compile(self, layer: Any) -> Callable[..., Tensor]:
        """The fastest way to call a layer on arrays or tensors. It may return before the GPU is done."""

    @abstractmethod
    def borrow(self, array: Any) -> Tensor:
        """A tensor on the memory of another library's array, through DLPack."""


class TensorFlow(Backend):
    def _configure(self, cache_dir: Path) -> None:
        """XLA compiles only on a card, where the worker has given it a cache for that kind of card."""

    def _forbid_tf32(self) -> None:
        import tensorflow as tf

        tf.config.experimental.enable_tensor_float_32_execution(False)

    def compile(self, layer: Any) -> Callable[..., Tensor]:
        import tensorflow as tf

        function = tf.function(lambda *inputs: layer(*inputs), jit_compile=self.fixed_shapes, autograph=False)
        if self.fixed_shapes:
            return lambda *inputs: function(*map(tf.convert_to_tensor, inputs))

        def call(*inputs: Any) -> Tensor:
            # One graph serves every batch and image size; TensorFlow keeps it after the first call.
            specs = [tf.TensorSpec([None] * (x.ndim - 1) + [x.shape[-1]], x.dtype) for x in inputs]
            return function.get_concrete_function(*specs)(*map(tf.convert_to_tensor, inputs))

        return call

    def borrow(self, array: Any) -> Tensor:
        import tensorflow as tf

        return tf.experimental.dlpack.from_dlpack(array.__dlpack__())


class Jax(Backend):
    compiles_every_op = True

    def _configure(self, cache_dir: Path) -> None:
        import jax

        self.fixed_shapes = True
        if not jax.config.jax_compilation_cache_dir:
            jax.config.update("jax_compilation_cache_dir", str(cache_dir / "jax"))
            jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.1)
            # JAX decides once whether it has a cache, and the worker's device check may have come first.
            from jax.experimental.compilation_cache.compilation_cache import reset_cache

            reset_cache()

    def _forbid_tf32(self) -> None:
        import jax

        jax.config.update("jax_default_matmul_precision", "highest")

    def compile(self, layer: Any) -> Callable[..., Tensor]:
        import jax

        # As arguments, the weights exist once. Captured, they would be copied into every compiled shape.
        trainable = [variable.value for variable in layer.trainable_variables]
        frozen = [variable.value for variable in layer.non_trainable_variables]
        function = jax.jit(
            lambda *arguments: layer.stateless_call(*arguments)[0],
            # cuBLAS does the products, since tuning a kernel for each one takes minutes of a first load.
            compiler_options={"xla_gpu_enable_triton_gemm": False},
        )
        return lambda *inputs: function(trainable, frozen, *inputs)

    def borrow(self, array: Any) -> Tensor:
        import jax

        return jax.dlpack.from_dlpack(array)


class Torch(Backend):
    """Does without `torch.compile`, which needs a C compiler on the worker's host."""

    def _configure(self, cache_dir: Path) -> None:
        os.environ["KERAS_TORCH_DEVICE"] = "cuda" if self.on_gpu else "cpu"

    def _forbid_tf32(self) -> None:
        import torch

        torch.backends.cudnn.allow_tf32 = False

    def compile(self, layer: Any) -> Callable[..., Tensor]:
        import torch
        from keras import ops
        from torch.fx.experimental.proxy_tensor import make_fx

        traces: dict[tuple[torch.Size, ...], Callable[..., Tensor]] = {}

        def call(*inputs: Any) -> Tensor:
            tensors = [ops.convert_to_tensor(each).contiguous() for each in inputs]
            shapes = tuple(each.shape for each in tensors)
            with torch.no_grad():
                if self.fixed_shapes and shapes not in traces:
                    # On a card, Keras's own Python takes far longer than the operations that it starts.
                    traces[shapes] = make_fx(lambda *each: layer(*each))(*tensors)
                return traces.get(shapes, layer)(*tensors)

        return call

    def borrow(self, array: Any) -> Tensor:
        import torch

        return torch.from_dlpack(array)


_BACKENDS: dict[str, type[Backend]] = {"tensorflow": TensorFlow, "jax": Jax, "torch": Torch}


def start_backend(framework: str, *, on_gpu: bool, exact: bool, cache_dir: Path) -> Backend:
    """Point Keras at `framework`. Call it before importing anything that imports Keras."""
    if framework not in _BACKENDS:
        raise ConfigError(
            f"The ready-made models cannot run on {framework!r}. "
            f"Set KERAS_BACKEND, or the model's `framework`, to one of {', '.join(_BACKENDS)}."
        )
    os.environ["KERAS_BACKEND"] = framework
    backend = _BACKENDS[framework](on_gpu=on_gpu, exact=exact, cache_dir=cache_dir)

    import keras

    if (running := keras.backend.backend()) != framework:
        raise ConfigError(
            f"Keras was imported on {running} before this model could choose {framework}. "
            f"Start the worker with KERAS_BACKEND={framework}."
        )
    keras.config.set_image_data_format("channels_last")
    return backend
