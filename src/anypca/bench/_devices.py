"""Putting data on each library's devices, waiting for them, and reading their memory."""

import contextlib
import importlib
import os
import tracemalloc
from collections.abc import Callable
from typing import Any

import numpy as np

CPU = ("numpy", "torch", "jax")
GPU = ("torch-cuda", "cupy", "jax-gpu")
NAMES = (*CPU, *GPU, "torch-mps")


class Device:
    """NumPy. Creating one of the others raises if its library or hardware is missing."""

    library = "numpy"
    hardware = "CPU"

    def put(self, x: Any, dtype: str) -> Any:
        return self.cast(x, dtype)

    def cast(self, x: Any, dtype: str) -> Any:
        return x.astype(dtype, copy=False)

    def normal(self, shape: tuple[int, ...], seed: int) -> Any:
        """float32 numbers, drawn on the device."""
        return np.random.default_rng(seed).standard_normal(shape, np.float32)

    def context(self, dtype: str) -> contextlib.AbstractContextManager[Any]:
        return contextlib.nullcontext()

    def wait(self, result: Any) -> None:
        pass

    def peak_bytes(self, call: Callable[[], Any]) -> int | None:
        """The most memory that a call adds, where that can be read."""
        tracemalloc.start()
        try:
            call()
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()


class Torch(Device):
    library = "torch"

    def __init__(self, kind: str) -> None:
        self.torch, self.kind = importlib.import_module("torch"), kind
        self.torch.zeros(1, device=kind)
        self.hardware = self.torch.cuda.get_device_name() if kind == "cuda" else kind.upper()

    def put(self, x: np.ndarray, dtype: str) -> Any:
        return self.cast(self.torch.from_numpy(x), dtype).to(self.kind)

    def cast(self, x: Any, dtype: str) -> Any:
        return x.to(getattr(self.torch, dtype))

    def normal(self, shape: tuple[int, ...], seed: int) -> Any:
        generator = self.torch.Generator(self.kind).manual_seed(seed)
        return self.torch.randn(shape, generator=generator, device=self.kind)

    def wait(self, result: Any) -> None:
        getattr(self.torch, self.kind).synchronize()

    def peak_bytes(self, call: Callable[[], Any]) -> int | None:
        if self.kind != "cuda":
            return None
        cuda = self.torch.cuda
        cuda.empty_cache()
        cuda.reset_peak_memory_stats()
        before = cuda.memory_allocated()
        call()
        peak = cuda.max_memory_allocated() - before
        cuda.empty_cache()  # The other libraries need the room.
        return peak


class Jax(Device):
    library = "jax"

    def __init__(self, kind: str) -> None:
        os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
        self.jax = importlib.import_module("jax")
        self.device = self.jax.devices(kind)[0]
        self.hardware = self.device.device_kind

    def put(self, x: np.ndarray, dtype: str) -> Any:
        return self.jax.device_put(x, self.device).astype(dtype)

    def normal(self, shape: tuple[int, ...], seed: int) -> Any:
        key = self.jax.device_put(self.jax.random.key(seed), self.device)
        return self.jax.random.normal(key, shape, "float32")

    def context(self, dtype: str) -> contextlib.AbstractContextManager[Any]:
        return self.jax.enable_x64(dtype == "float64")

    def wait(self, result: Any) -> None:
        self.jax.block_until_ready(result)

    def peak_bytes(self, call: Callable[[], Any]) -> None:
        return None  # JAX's peak cannot be reset between calls.


class Cupy(Device):
    library = "cupy"

    def __init__(self) -> None:
        self.cupy = importlib.import_module("cupy")
        properties = self.cupy.cuda.runtime.getDeviceProperties(self.cupy.cuda.Device().id)
        self.hardware = properties["name"].decode()

    def put(self, x: np.ndarray, dtype: str) -> Any:
        return self.cast(self.cupy.asarray(x), dtype)

    def normal(self, shape: tuple[int, ...], seed: int) -> Any:
        return self.cupy.random.default_rng(seed).standard_normal(shape, np.float32)

    def wait(self, result: Any) -> None:
        self.cupy.cuda.Device().synchronize()

    def peak_bytes(self, call: Callable[[], Any]) -> int:
        pool = self.cupy.get_default_memory_pool()
        pool.free_all_blocks()
        before = pool.total_bytes()
        call()
        peak = pool.total_bytes() - before  # The pool keeps all that it took.
        pool.free_all_blocks()
        return peak


def open_device(name: str) -> Device:
    library, _, kind = name.partition("-")
    if library == "torch":
        return Torch(kind or "cpu")
    if library == "jax":
        return Jax(kind or "cpu")
    return Cupy() if library == "cupy" else Device()
