"""Weights of rows, and values given per feature."""

import dataclasses
import math
from typing import Any

import numpy as np

from anypca._backend import Array, Backend, DType, backend_of, step
from anypca._data.rows import subtract
from anypca._input.data import Data
from anypca._input.digits import has_long_digits
from anypca._input.features import Features
from anypca._input.frames import is_labelled_row
from anypca._input.xarrays import check_same_samples, is_xarray

_LEAST_SUM, _MOST_SUM = 1e-20, 1e30  # Of the weights, so that float32 can divide by it.
_SUM_ROUNDING = 1e-5  # Proportions may add up to a little over 1.


@dataclasses.dataclass(frozen=True)
class Weights:
    values: Array | None  # (..., n, 1)
    count: Array  # Their sum: a float, or (..., 1, 1) if stacked, traced or differentiated.
    least: float  # The smallest sum in a stack, or NaN under tracing.
    used: int  # The rows of nonzero weight.
    samples: int  # How many samples they stand for.

    @classmethod
    def of_counts(cls, count: Array, least: float, used: int, values: Array = None) -> "Weights":
        """For rows that are no longer at hand, or whose weights have been checked."""
        # Counts stand for as many rows as their sum, and proportions for the rows that have one.
        return cls(values, count, least, used, max(used, int(least)))


def read_weights(
    weights: Any, shape: tuple[int, ...], stack: tuple[int, ...], ops: Backend, dtype: DType
) -> Weights:
    """Weights for data whose shape, without the feature axis, is `shape`."""
    n = math.prod(shape[len(stack) :])
    if weights is None:
        return Weights(None, float(n), n, n, n)
    data = Data(weights, name="weights")
    given = tuple(data.array.shape)
    if given != shape and not (stack and _spans_rows(given, shape)):
        raise ValueError(
            f"weights have shape {given}; they need x's shape without the feature axis, "
            f"which is {shape}"
        )
    is_narrow = data.precision == data.ops.xp.float32
    values = ops.xp.broadcast_to(_adopt(data, ops, dtype if is_narrow else ops.wide), shape)
    values = ops.xp.reshape(values, (*stack, n, 1))
    if n == 0:
        return Weights(None, 0.0, 0, 0, 0)
    values, counts, facts = _facts(values, dtype)
    if ops.is_traced(facts):
        return Weights(values, counts, math.nan, n, n)
    smallest, least, most, used = ops.to_numpy(facts).tolist()
    if not math.isfinite(smallest + most):
        raise ValueError("weights contain NaN or infinity; they must be finite counts")
    if smallest < 0:
        raise ValueError(f"weights must not be negative, but one is {smallest:g}")
    if least and not _LEAST_SUM < least <= most < _MOST_SUM:
        raise ValueError(
            f"weights sum to {least if least < 1 else most:g}; rescale that to [1e-20, 1e30]"
        )
    if stack:
        return Weights(values, counts, least, n, n)
    count = counts if ops.may_differentiate(values) else least
    return Weights.of_counts(count, least, int(used), values)


def _spans_rows(given: tuple[int, ...], shape: tuple[int, ...]) -> bool:
    """Whether weights of the given shape have one for each row, and broadcast over a stack."""
    sizes = zip(reversed(given), reversed(shape), strict=False)
    is_broadcast = all(size in (1, wanted) for size, wanted in sizes)
    return 0 < len(given) <= len(shape) and given[-1] == shape[-1] and is_broadcast


@step
def _facts(values: Array, dtype: DType) -> tuple[Array, Array, Array]:
    ops = backend_of(values)
    xp = ops.xp
    rows = ops.block_rows(8 * math.prod(values.shape[:-2]))
    counts = ops.reduce_blocks(
        lambda part: ops.column_sums(ops.cast(part, ops.wide)), [values], rows
    )
    used = xp.asarray(xp.count_nonzero(values))  # Before 2.3, NumPy gives a Python int.
    smallest, used = (ops.cast(a, ops.wide) for a in (xp.min(values), used))
    facts = xp.stack([smallest, xp.min(counts), xp.max(counts), used])
    return ops.cast(values, dtype), ops.cast(counts, dtype), ops.stop_gradient(facts)


def check_same_index(data: Data, weights: Any) -> None:
    """Labels in another order could mean either that they matter, or that they do not."""
    if data.xarray is not None and is_xarray(weights):
        check_same_samples(data.xarray, weights)
    index = data.frame.index if data.frame else None
    if index is not None and is_labelled_row(weights) and not index.equals(weights.index):
        raise ValueError(
            "weights has another index than x. Pass weights.loc[x.index] to match rows by label, "
            "or weights.to_numpy() to match them by position"
        )


def check_count(count: float, ddof: float, is_weighted: bool) -> None:
    if not is_weighted and count <= ddof:
        raise ValueError(f"ddof={ddof} must be less than the number of rows, {count:g}")
    if is_weighted and count <= ddof * (1 + _SUM_ROUNDING):
        raise ValueError(
            f"weights sum to {count:g}, but variances divide by that sum less ddof={ddof}, so it "
            "must be larger. Weights are counts; proportions need ddof=0"
        )


def read_per_feature(
    value: Any, name: str, d: int, features: Features, ops: Backend, dtype: DType
) -> Array:
    """The argument `center` or `standardize`: a bool, or an array of one value per feature.

    Divisors are a row. A centre is two: its values in the widest dtype, and what that lost.
    """
    if isinstance(value, bool | np.bool_):
        return bool(value)
    if is_xarray(value) and value.ndim == len(features.labels):
        matched = Data(value, features, name)
        value = matched.features_last(matched.axis)
    data = Data(value, dataclasses.replace(features, axis=None), name)
    shape = tuple(data.array.shape)
    is_laid_out = d in shape or shape[-len(features.labels) :] == features.shape
    if math.prod(shape) != d or not is_laid_out:
        raise ValueError(
            f"{name} must be True, False or one value for each of the {d} features, "
            f"but has shape {shape}"
        )
    values = ops.xp.reshape(_adopt(data, ops, ops.wide), (1, d))
    if name == "center":
        _check_each(values, ops.xp.isfinite(values), f"{name} must be finite")
        return ops.xp.concat([values, ops.xp.reshape(_lost_by_floats(data, ops, values), (1, d))])
    is_valid = ops.xp.isfinite(values) & (values > 0)
    _check_each(values, is_valid, f"{name} must be finite and positive")
    return ops.cast(values, dtype)


def _check_each(values: Array, is_valid: Array, rule: str) -> None:
    ops = backend_of(values)
    if ops.holds(is_valid) is False:
        column = int(np.argmin(ops.to_numpy(is_valid)))
        raise ValueError(f"{rule}, but is {ops.to_numpy(values)[0, column]:g} for column {column}")


def _lost_by_floats(data: Data, ops: Backend, values: Array) -> Array:
    """The last digits of long integers, which `values` lack."""
    source = data.ops
    if data.is_lazy or not has_long_digits(source, data.array.dtype):
        return ops.xp.zeros_like(values)
    with source.session():
        lost = subtract(data.array, source.cast(data.array, source.wide))
    return ops.adopt(lost, source, ops.wide)


def _adopt(data: Data, ops: Backend, dtype: DType) -> Array:
    return ops.adopt(data.array.compute() if data.is_lazy else data.array, data.ops, dtype)
