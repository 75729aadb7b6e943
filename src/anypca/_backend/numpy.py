"""NumPy: threads over row blocks, since its elementwise operations use one core."""

import functools
import threading
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import numpy as np

from anypca._backend.portable import MEGABYTE, Array, Backend, DType

T = TypeVar("T")

_THREADED_BYTES = 96 * MEGABYTE
# The limit on BLAS threads is process-wide, so one loop at a time may hold it.
_threads_taken = threading.Lock()


@functools.cache
def _blas() -> Any:
    from threadpoolctl import ThreadpoolController

    return ThreadpoolController().select(user_api="blas")


class NumpyBackend(Backend):
    block_bytes = MEGABYTE
    wide = np.float64

    def is_float(self, dtype: DType) -> bool:
        # NumPy does not know the narrow floats of ml_dtypes, such as bfloat16, as floats.
        return dtype.kind == "f" or (dtype.kind == "V" and "float" in dtype.name)

    def is_integer(self, dtype: DType) -> bool:
        return dtype.kind in "iu"

    def bits(self, dtype: DType) -> int:
        return 8 * dtype.itemsize

    def cast(self, a: Array, dtype: DType) -> Array:
        return a.astype(dtype, copy=False)

    def to_numpy(self, a: Array) -> np.ndarray:
        return np.asarray(a)

    def holds(self, flags: Array) -> bool:
        return bool(flags.all())

    def spread_over_threads(
        self, work: Callable[[Sequence[Any]], T], items: Sequence[Any], item_bytes: int
    ) -> list[T]:
        if len(items) < 4 or not _threads_taken.acquire(blocking=False):
            return [work(items)]
        try:
            # As many threads as the user allows BLAS, which meanwhile gets one in each.
            count = min((blas.num_threads for blas in _blas().lib_controllers), default=1)
            count = min(count, len(items) // 2)
            if count == 1 or count * item_bytes > _THREADED_BYTES:
                return [work(items)]
            with _blas().limit(limits=1):
                return self._run_shares(work, items, count)
        finally:
            _threads_taken.release()

    def _run_shares(
        self, work: Callable[[Sequence[Any]], T], items: Sequence[Any], count: int
    ) -> list[T]:
        from concurrent.futures import ThreadPoolExecutor

        def run_share(i: int) -> T:
            with self.session():
                return work(items[i * len(items) // count : (i + 1) * len(items) // count])

        with ThreadPoolExecutor(count - 1) as pool:
            others = pool.map(run_share, range(1, count))
            return [run_share(0), *others]

    def can_assemble(self, block: Array) -> bool:
        return True

    def exp(self, scratch: Array) -> Array:
        return np.exp(scratch, out=scratch)

    def is_definite(self, a: Array) -> bool:
        try:
            return self.holds(np.isfinite(np.linalg.cholesky(a)[-1, -1]))
        except np.linalg.LinAlgError:
            return False

    def _triangle(self, a: Array) -> Array:
        return np.linalg.qr(a, mode="r")


NUMPY = NumpyBackend(np, "cpu")
