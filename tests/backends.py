"""The array libraries, devices and precisions that every test runs on."""

import contextlib
import dataclasses
import importlib
from collections.abc import Callable

import numpy as np

CPU = ("numpy", "torch", "jax", "jax-x64", "strict", "strict-no-float64")
GPU = ("torch-cuda", "cupy", "jax-gpu")


def precisions(name):
    if name == "jax-x64":
        return (np.float64,)
    single_only = name in ("jax", "jax-gpu", "strict-no-float64")
    return (np.float32,) if single_only else (np.float32, np.float64)


@dataclasses.dataclass
class Library:
    name: str
    dtype: type
    asarray: Callable
    to_numpy: Callable
    context: Callable = contextlib.nullcontext

    @property
    def has_float64(self):
        return np.float64 in precisions(self.name)

    def __call__(self, values, dtype=None):
        return self.asarray(np.array(values, dtype=dtype or self.dtype))

    def read(self, array, dtype=None):
        """The values of a result, after checking its library, device and dtype."""
        like = self(np.zeros(1), dtype)
        assert isinstance(array, (type(like), np.generic) if self.name == "numpy" else type(like))
        assert array.device == like.device
        assert array.dtype == like.dtype
        return np.asarray(self.to_numpy(array), dtype=np.float64)

    def assert_close(self, array, expected, factor=1):
        """Equal to a few digits short of the precision, relative to the largest entry."""
        actual, expected = self.read(array), np.asarray(expected, dtype=float)
        assert actual.shape == expected.shape
        digits = 1e-4 if self.dtype == np.float32 else 1e-10
        np.testing.assert_allclose(
            actual, expected, rtol=0, atol=factor * digits * abs(expected).max(initial=0)
        )


def load(name, dtype=np.float32):
    """The library of this name. Raises if it, or its device, is missing."""
    loaders = {"numpy": _numpy, "torch": _torch, "jax": _jax, "cupy": _cupy, "strict": _strict}
    return Library(name, dtype, *loaders[name.split("-")[0]](name))


def why_missing(name):
    try:
        load(name)
    except Exception as error:  # Each library has its own error for a missing driver.
        return f"{name} is not available: {type(error).__name__}: {error}"
    return None


def _numpy(name):
    return np.asarray, np.asarray


def _torch(name):
    import torch

    # The last GPU, so that a machine with several tests one that is not the default.
    device = f"cuda:{max(torch.cuda.device_count() - 1, 0)}" if name == "torch-cuda" else "cpu"
    torch.zeros(1, device=device)
    return lambda a: torch.from_numpy(a).to(device), lambda a: a.numpy(force=True)


def _jax(name):
    import jax

    device = jax.devices("gpu" if name == "jax-gpu" else "cpu")[-1]
    return lambda a: jax.device_put(a, device), np.asarray, lambda: jax.enable_x64("x64" in name)


def _cupy(name):
    cupy = importlib.import_module("cupy")
    last = cupy.cuda.runtime.getDeviceCount() - 1

    def on_last(a):
        with cupy.cuda.Device(last):
            return cupy.asarray(a)

    return on_last, cupy.asnumpy


def _strict(name):
    import array_api_strict as strict

    device = strict.Device("device1" if name == "strict" else "no_float64")
    return (
        lambda a: strict.asarray(a, device=device),
        lambda a: np.asarray(a.to_device(strict.Device("CPU_DEVICE"))),
    )
