"""Lists and other plain objects, read as arrays or refused."""

import functools
import numbers
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import array_api_compat as compat
import numpy as np

from anypca._backend import Array, backend_of, is_array
from anypca._input.digits import with_last_digits

_USE_FIT_STREAM = "To fit batches, use fit_stream"
# What NumPy converts whole, and what has the entries of a vector on disk.
_ARRAY_MARKS = ("__array__", "__array_interface__", "__array_struct__", "dtype")


def as_array(x: Any, name: str) -> Array:
    """A list of another library's arrays stays in that library. All else goes to NumPy."""
    check_kind(x, name)
    first = x
    while isinstance(first, list | tuple) and first:
        first = first[0]
    if is_array(first) and not (compat.is_numpy_array(first) or compat.is_dask_array(first)):
        return _stack(x, first, name)
    try:
        array = np.asarray(x)
    except ValueError as error:
        raise ValueError(
            f"the rows of {name} must be of equal length. {_USE_FIT_STREAM} ({error})"
        ) from None
    return with_digits_of_list(x, _unbox(array, name) if array.dtype.kind == "O" else array)


def with_digits_of_list(x: Any, values: Array) -> Array:
    """The values of nested lists or of boxed numbers, with any digits that their integers lost."""
    if not isinstance(x, Sequence) and getattr(x, "dtype", None) != np.dtype(object):
        return values
    boxed = functools.cache(lambda: np.asarray(x, object))
    return with_last_digits(values, lambda i: boxed()[..., i])


def check_kind(x: Any, name: str) -> None:
    """NumPy would walk through anything that has a length, which can take minutes."""
    if x is None or isinstance(x, Sequence | numbers.Number):
        return
    kind = type(x).__name__
    is_array_like = any(hasattr(x, mark) for mark in _ARRAY_MARKS)
    if is_array_like and kind != "AnnData" and not isinstance(x, Mapping | type):
        return
    advice = "Pass an array, a sparse matrix, a frame or nested lists"
    if kind == "AnnData":
        advice = "Pass its .X, or one of its .layers"
    elif isinstance(x, Mapping):
        advice = "Pass one of its arrays"
    elif isinstance(x, Iterable):
        advice += f". {_USE_FIT_STREAM}"
    raise TypeError(f"{name} is of type {kind}, which is not supported. {advice}")


def _stack(x: Any, first: Array, name: str) -> Array:
    ops = backend_of(first)
    if not isinstance(x, list | tuple):
        if not is_array(x) or backend_of(x) is not ops:
            raise TypeError(f"the rows of {name} must be arrays of one library, on one device")
        return x
    rows = [_stack(row, first, name) for row in x]
    if len({tuple(row.shape) for row in rows}) != 1:
        raise ValueError(f"the rows of {name} must be of equal length. {_USE_FIT_STREAM}")
    with ops.session():
        return ops.xp.stack(rows)


def _unbox(x: np.ndarray, name: str) -> np.ndarray:
    for value in x.flat:
        if not isinstance(value, numbers.Number | np.bool_ | None) or isinstance(value, complex):
            kind = "text" if isinstance(value, str | bytes) else type(value).__name__
            raise TypeError(
                f"{name} holds {kind} ({value!r:.40}), which is not supported; use real numbers"
            )
    return x.astype(np.float64)
