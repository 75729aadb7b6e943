"""Moving the axes of features to the end, as one, and back."""

import math
from typing import Any

import array_api_compat as compat
import numpy as np

from anypca._backend import Array, backend_of, is_plain_array
from anypca._input.features import Axis, FeatureAxis, Labels


def is_integer(value: object) -> bool:
    return isinstance(value, int | np.integer) and not isinstance(value, bool)


def is_several(axis: FeatureAxis) -> bool:
    return isinstance(axis, tuple | list)


def as_tuple(axis: Any) -> tuple[Any, ...]:
    if is_several(axis):
        return tuple(axis)
    return (-1,) if axis is None else (axis,)


def read_axis(axis: FeatureAxis, shape: tuple[int, ...], dimensions: Labels = ()) -> Axis:
    """The argument `feature_axis` as checked positions. Names count from the end."""
    if axis is None:
        return None
    ndim, positions = len(shape), []
    for given in as_tuple(axis):
        if is_integer(given) and -ndim <= given < ndim:
            positions.append(int(given))
        elif given in dimensions:
            positions.append(dimensions.index(given) - ndim)
        else:
            names = f", or names among {dimensions}" if dimensions else ""
            raise ValueError(
                f"feature_axis={axis!r} is not an axis of an array of shape {shape}; "
                f"use {-ndim} to {ndim - 1}{names}"
            )
    if not positions or len({position % ndim for position in positions}) < len(positions):
        raise ValueError(f"feature_axis={axis!r} must name one axis or more, each of them once")
    if min(positions) < 0 <= max(positions):  # Their order must not depend on the number of axes.
        positions = [position % ndim for position in positions]
    return tuple(positions) if is_several(axis) else positions[0]


def fitted_axis(axis: Axis, ndim: int) -> Axis:
    """Where a fit's features lie in an array, which may be a single sample with no other axes."""
    if not isinstance(axis, tuple):
        return axis if ndim > 1 else None
    if ndim > len(axis):
        return axis
    return tuple(sorted(axis).index(position) for position in axis)


def gather_features(x: Array, axis: Axis) -> Array:
    """`x` with its features along one last axis, in the order of a row-major flattening."""
    axes, xp = as_tuple(axis), _namespace(x)
    last = tuple(range(x.ndim - len(axes), x.ndim))
    if tuple(a % x.ndim for a in axes) != last:
        x = xp.moveaxis(x, axes, last)
    if len(axes) == 1:
        return x
    return xp.reshape(x, (*x.shape[: last[0]], math.prod(x.shape[last[0] :])))


def spread_features(rows: Array, axis: Axis, shape: tuple[int, ...] | None) -> Array:
    """The inverse of `gather_features`, for features of this shape."""
    if axis is None:
        return rows
    axes, xp = as_tuple(axis), _namespace(rows)
    if shape is not None:
        rows = xp.reshape(rows, (*rows.shape[:-1], *shape))
    return xp.moveaxis(rows, tuple(range(-len(axes), 0)), axes)


def _namespace(x: Array) -> Any:
    if is_plain_array(x) or not compat.is_dask_array(x):
        return backend_of(x).xp
    return np  # It hands the work to Dask.
