"""CuPy, on one of the machine's GPUs."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import array_api_compat.cupy as xp
import cupy
import cupyx
import cupyx.scipy.linalg
import numpy as np

from anypca import _tuning
from anypca._backend.numpy import NUMPY
from anypca._backend.portable import ELEVEN_BITS, Array, Backend, DType

T = TypeVar("T")


@functools.cache
def cupy_backend(index: int) -> "CupyBackend":
    return CupyBackend(cupy.cuda.Device(index))


class CupyBackend(Backend):
    profile = _tuning.GPU  # CuPy has no half-precision product with a float32 result.
    wide = np.float64

    def __init__(self, device: Any) -> None:
        super().__init__(xp, device)
        self._rounds: bool | None = None

    def is_float(self, dtype: DType) -> bool:
        return NUMPY.is_float(dtype)

    def is_integer(self, dtype: DType) -> bool:
        return NUMPY.is_integer(dtype)

    def bits(self, dtype: DType) -> int:
        return NUMPY.bits(dtype)

    def to_numpy(self, a: Array) -> np.ndarray:
        return cupy.asnumpy(a)

    def from_numpy(self, a: np.ndarray, dtype: DType) -> Array:
        with self._made_current():
            return cupy.asarray(np.array(a, dtype=dtype))

    def describe(self, a: Array) -> str:
        return f"{super().describe(a)} on {a.device}"

    def copy(self, a: Array) -> Array:
        with self._made_current():
            return a.copy()

    @contextlib.contextmanager
    def session(self) -> Iterator[None]:
        self._rounds = None  # Nothing tells when the precision of products has been changed.
        # By default CuPy would ignore a solver's failure.
        with self._made_current(), cupyx.errstate(linalg="raise"):
            yield

    def run(self, function: Callable[..., T], args: tuple[Any, ...], kwargs: dict[str, Any]) -> T:
        with self._made_current():  # CuPy computes on the current device, not on the array's.
            return function(*args, **kwargs)

    def _made_current(self) -> contextlib.AbstractContextManager[Any]:
        # A Device object keeps a stack of earlier devices, so threads must not share one.
        return cupy.cuda.Device(self.device.id)

    def can_assemble(self, block: Array) -> bool:
        return True

    def rounds_products(self) -> bool:
        if self._rounds is None:
            self._rounds = self.probe(self.product)
        return self._rounds

    def leading_bits(self, a: Array) -> Array:
        return (a.view(np.int32) & np.int32(ELEVEN_BITS)).view(np.float32)

    def inverse_cholesky(self, a: Array) -> Array:
        identity = cupy.broadcast_to(self.eye(a.shape[-1], a.dtype), a.shape)
        return cupyx.scipy.linalg.solve_triangular(self.cholesky(a), identity, lower=True)

    def _triangle(self, a: Array) -> Array:
        return cupy.linalg.qr(a, mode="r")
