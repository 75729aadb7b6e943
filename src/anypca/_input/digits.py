"""Integers past 2⁵³, such as nanosecond timestamps, that must share an array with floats."""

import math
from collections.abc import Callable
from decimal import Decimal
from fractions import Fraction

import numpy as np

from anypca._backend import Backend, DType
from anypca._backend.numpy import TWO_FLOATS, is_two_floats
from anypca._data.rows import subtract

LARGEST_EXACT = 2**53


def has_long_digits(ops: Backend, dtype: DType) -> bool:
    """Whether a cast to floats may lose digits that `subtract` would keep."""
    return ops.is_integer(dtype) or is_two_floats(dtype)


def with_last_digits(
    values: np.ndarray, exact_column: Callable[[int], np.ndarray], span: slice = slice(0, None)
) -> np.ndarray:
    """Rows that were made float64, as `TWO_FLOATS` if that rounded an integer in these columns."""
    if values.dtype != np.float64 or not (values.ndim and values.size):
        return values
    rows, result = values.reshape(-1, values.shape[-1]), values
    # These pass over NaN.
    sizes = np.fmax(np.fmax.reduce(rows[:, span]), -np.fmin.reduce(rows[:, span]))
    for i in (span.start + np.flatnonzero(sizes >= LARGEST_EXACT)).tolist():
        lost = _lost(exact_column(i).ravel(), rows[:, i])
        if lost.any():
            result = result.astype(TWO_FLOATS, copy=False)
            result.imag[..., i] = lost.reshape(values.shape[:-1])
    return result


def _lost(exact: np.ndarray, rounded: np.ndarray) -> np.ndarray:
    if exact.dtype.kind in "iu":
        return np.nan_to_num(subtract(exact, rounded))
    if exact.dtype.kind != "O":
        return np.zeros_like(rounded)
    return np.array([_lost_from(*pair) for pair in zip(exact, rounded, strict=True)])


def _lost_from(exact: object, rounded: float) -> float:
    if isinstance(exact, np.integer):
        exact = int(exact)
    if isinstance(exact, int | Decimal) and math.isfinite(rounded):
        return float(Fraction(exact) - Fraction(rounded))
    return 0.0
