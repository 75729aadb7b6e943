"""NumPy: threads over row blocks, since its elementwise operations use one core."""

import contextlib
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import numpy as np

from anypca import _tuning
from anypca._backend import threads
from anypca._backend.portable import (
    LONGEST_DIRECT_SUM,
    PRODUCT_TERMS,
    SUM_TERMS,
    Array,
    Backend,
    DType,
    add,
    fold,
)

T = TypeVar("T")

# Numbers with more digits than float64: the real part is rounded, and the other is what that lost.
# NumPy slices, joins and tests them as it does floats. Only `subtract` reads the second part.
# The metadata tells them from a user's complex numbers, which are refused.
TWO_FLOATS = np.dtype(np.complex128, metadata={"anypca": "two floats"})

_THREADED_JOB = 16 * _tuning.MEGABYTE  # Smaller data is done before threads would pay.
# So few blocks are left to BLAS's threads, which may still be spinning from its last call. In a
# long job that is soon over, and it matters more not to set them spinning again.
_FEW_ITEMS, _LONG_JOB = 4, 200 * _tuning.MEGABYTE
_THREADED_MEMORY = 128 * _tuning.MEGABYTE  # The most that all threads' blocks may take.
_LARGE_PRODUCT = 2**27  # Multiplications that are worth a second thread.
_LARGE_CHOLESKY, _LARGE_FACTORISATION = 1500**2, 400**2  # Entries, likewise.
_LONGEST_COLUMN = 2048
_FEWEST_SHARED_ROWS = 2048


def is_two_floats(dtype: DType) -> bool:
    return getattr(dtype, "metadata", None) == TWO_FLOATS.metadata


class NumpyBackend(Backend):
    profile = _tuning.NUMPY
    wide = np.float64

    def is_float(self, dtype: DType) -> bool:
        # NumPy does not know the narrow floats of ml_dtypes, such as bfloat16, as floats.
        is_narrow = dtype.kind == "V" and "float" in dtype.name
        return dtype.kind == "f" or is_narrow or is_two_floats(dtype)

    def is_integer(self, dtype: DType) -> bool:
        return dtype.kind in "iu"

    def bits(self, dtype: DType) -> int:
        return 8 * dtype.itemsize

    def cast(self, a: Array, dtype: DType) -> Array:
        return a.real.astype(dtype) if a.dtype.kind == "c" else a.astype(dtype, copy=False)

    def subtract(self, x: Array, origin: Array) -> Array:
        if x.dtype.kind != "c":
            return super().subtract(x, origin)
        return self.cast((x.real - origin) + x.imag, origin.dtype)

    def to_numpy(self, a: Array) -> np.ndarray:
        return np.asarray(a)

    def holds(self, flags: Array) -> bool:
        return bool(flags.all())

    def working_on(self, size: int) -> contextlib.AbstractContextManager[Any]:
        if size <= _THREADED_JOB:
            return contextlib.nullcontext()
        return threads.taken(is_long=size > _LONG_JOB)

    def even_rows(self, n: int, most: int) -> int:
        team = threads.available()
        if n <= most and not (threads.is_long_job() and n >= team * _FEWEST_SHARED_ROWS):
            return n
        blocks = team * math.ceil(n / most / team)
        return min(most, SUM_TERMS * math.ceil(n / blocks / SUM_TERMS))

    def reduce_items(
        self,
        function: Callable[[Any], T],
        items: Sequence[Any],
        item_bytes: int,
        combine: Callable[[T, T], T] = add,
    ) -> T:
        if len(items) <= (1 if threads.is_long_job() else _FEW_ITEMS):
            return fold(items, function, combine)
        with threads.taken():
            count = min(threads.available(), max(len(items) // 2, 2))
            if count == 1 or count * item_bytes > _THREADED_MEMORY:
                return fold(items, function, combine)
            work = functools.partial(fold, combine=combine)
            return functools.reduce(combine, threads.run(work, items, function, count))

    def product(self, a: Array, b: Array) -> Array:
        if threads.available() == 1 or a.size * b.shape[-1] < _LARGE_PRODUCT:
            return a @ b
        with threads.lent():
            return a @ b

    matmul = product

    def gram(self, a: Array) -> Array:
        width = a.shape[-1]
        if a.ndim > 2 or width % 256 or len(a) > 2 * PRODUCT_TERMS:
            return self.inner(a, a)
        # NumPy mirrors the triangle, which thrashes the cache if the rows are 2^k bytes apart.
        with threads.lent():
            return np.matmul(a.T, a, out=np.empty((width, width + 16), a.dtype)[:, :width])

    def factorise(self, name: str, a: Array, **options: Any) -> Any:
        is_large = a.size > (_LARGE_CHOLESKY if name == "cholesky" else _LARGE_FACTORISATION)
        with threads.lent() if is_large else contextlib.nullcontext():
            return getattr(np.linalg, name)(a, **options)

    def can_assemble(self, block: Array) -> bool:
        return True

    def column_sums(self, a: Array) -> Array:
        n = a.shape[-2]
        if a.ndim > 2 or not (a.flags.c_contiguous or _has_short_columns(a)):
            return super().column_sums(a)
        if n <= LONGEST_DIRECT_SUM or _has_short_columns(a):
            return np.ones((1, n), a.dtype) @ a  # BLAS is several times as quick as `sum`.
        pieces, rest = self._pieces(a, n // SUM_TERMS)
        total = np.ones(len(pieces), a.dtype) @ pieces.reshape(len(pieces), -1)
        total = self.column_sums(total.reshape(pieces.shape[1:]))
        return total if rest is None else total + self.column_sums(rest)

    def column_dots(self, a: Array, b: Array) -> Array:
        n = a.shape[-2]
        if _has_short_columns(a):
            return np.vecdot(a.mT, b.mT)[..., None, :]
        if n <= LONGEST_DIRECT_SUM:
            return np.einsum("...ij,...ij->...j", a, b)[..., None, :]
        (a_pieces, a_rest), (b_pieces, b_rest) = (self._pieces(m, n // SUM_TERMS) for m in (a, b))
        total = self.column_sums(np.einsum("...kij,...kij->...ij", a_pieces, b_pieces))
        return total if a_rest is None else total + self.column_dots(a_rest, b_rest)

    def nonzero(self, a: Array) -> Array:
        return a + (a == 0)

    def root(self, a: Array) -> Array:
        return np.sqrt(np.maximum(a, 0))

    def exp(self, scratch: Array) -> Array:
        return np.exp(scratch, out=scratch)

    def _triangle(self, a: Array) -> Array:
        return self.factorise("qr", a, mode="r")


def _has_short_columns(a: np.ndarray) -> bool:
    """BLAS sums a contiguous column in many lanes at once, so each lane's sum stays short."""
    return a.strides[-2] == a.itemsize and a.shape[-2] <= _LONGEST_COLUMN


NUMPY = NumpyBackend(np, "cpu")
