"""CuPy, on one of the machine's GPUs."""

import contextlib
import functools
import os
from collections.abc import Iterator
from typing import Any

import array_api_compat.cupy as xp
import cupy
import cupyx
import numpy as np

from anypca._backend.numpy import NUMPY
from anypca._backend.portable import MEGABYTE, Array, Backend, DType


@functools.cache
def cupy_backend(index: int) -> "CupyBackend":
    return CupyBackend(cupy.cuda.Device(index))


class CupyBackend(Backend):
    on_gpu = True
    block_bytes = most_block_bytes = 256 * MEGABYTE
    wide = np.float64

    def __init__(self, device: Any) -> None:
        super().__init__(xp, device)

    def is_float(self, dtype: DType) -> bool:
        return NUMPY.is_float(dtype)

    def is_integer(self, dtype: DType) -> bool:
        return NUMPY.is_integer(dtype)

    def bits(self, dtype: DType) -> int:
        return NUMPY.bits(dtype)

    def to_numpy(self, a: Array) -> np.ndarray:
        return cupy.asnumpy(a)

    def from_numpy(self, a: np.ndarray, dtype: DType) -> Array:
        with self.session():
            return cupy.asarray(np.array(a, dtype=dtype))

    def copy(self, a: Array) -> Array:
        with self.session():
            return a.copy()

    @contextlib.contextmanager
    def session(self) -> Iterator[None]:
        # A Device object keeps a stack of earlier devices, so threads must not share one.
        # By default CuPy would ignore a solver's failure.
        with cupy.cuda.Device(self.device.id), cupyx.errstate(linalg="raise"):
            yield

    def can_assemble(self, block: Array) -> bool:
        return True

    def matmul(self, a: Array, b: Array) -> Array:
        if a.dtype == np.float32 and int(os.environ.get("CUPY_TF32", "0")) > 0:
            return (a.astype(np.float64) @ b.astype(np.float64)).astype(np.float32)
        return a @ b

    def column_sums(self, a: Array) -> Array:
        # CuPy's reductions add long runs in sequence, so do it in float64.
        return a.sum(axis=-2, keepdims=True, dtype=np.float64).astype(a.dtype)
