"""Data as users hold it, read into an array that the core can work on."""

import dataclasses
import math
import numbers
from typing import Any

import array_api_compat as compat
import numpy as np

from anypca._backend import Array, Backend, DType, backend_of, is_array
from anypca._backend.sparse import as_csr, is_sparse
from anypca._input.frames import Frame, Names, is_frame, is_labelled_row


@dataclasses.dataclass(frozen=True)
class Widened:
    """An array in memory, to be treated as if it were float64 but converted a block at a time."""

    array: Any


class Data:
    """`array` is dense, a `Csr` or a Dask array, of a real dtype. A frame's names are kept."""

    def __init__(self, x: Any, wanted: Names | None = None, name: str = "x") -> None:
        self.name = name
        self.frame: Frame | None = None
        self.names: Names | None = None
        self.is_sparse = self.is_lazy = False
        self.is_widened = isinstance(x, Widened)
        if self.is_widened:
            x = x.array
        if type(x) is not np.ndarray:
            x = self._convert(x, wanted)
        if type(x) is np.ndarray and x.dtype.kind == "O":
            x = _unbox(x, name)
        self.array: Array = x
        self.ops: Backend = backend_of(x._meta if self.is_lazy else x)
        _check_dtype(self.ops, x.dtype, name)
        self.precision: DType = self.ops.wide if self.is_widened else self.ops.precision(x.dtype)

    def _convert(self, x: Any, wanted: Names | None) -> Array:
        if is_frame(x):
            self.frame = Frame(x, wanted)
            self.names = self.frame.names
            return self.frame.values()
        if is_labelled_row(x) and wanted and not set(wanted).isdisjoint(map(str, x.index)):
            return Frame(x.to_frame().T.infer_objects(), wanted).values()[0]
        if is_sparse(x):
            if x.ndim != 2:
                raise ValueError(f"sparse {self.name} has shape {tuple(x.shape)}; want (n, d)")
            self.is_sparse = True
            return as_csr(x)
        if isinstance(x, np.ma.MaskedArray) or type(x).__name__ == "MaskedTensor":
            raise TypeError(
                "masked arrays are not supported; fill in the masked values, "
                "or pass weights of 0 for the rows that hold them"
            )
        if compat.is_dask_array(x):
            self.is_lazy = True
            return x.compute_chunk_sizes() if math.isnan(sum(x.shape)) else x
        if is_array(x) and not compat.is_numpy_array(x):
            return x
        try:
            return np.asarray(x)
        except ValueError as error:
            raise ValueError(f"the rows of {self.name} must be of equal length: {error}") from None

    def features_last(self, axis: int | None) -> Array:
        ndim = self.array.ndim
        if axis is None:
            return self.array
        if not is_integer(axis) or not -ndim <= axis < ndim:
            raise ValueError(
                f"feature_axis={axis!r} is not an axis of {self.name}, of shape "
                f"{tuple(self.array.shape)}; use {-ndim} to {ndim - 1}"
            )
        if axis % ndim == ndim - 1:
            return self.array
        if self.frame is not None:
            raise ValueError("a frame's features are its columns; transpose it instead")
        if self.is_sparse:
            return self.array.transposed()
        return (np if self.is_lazy else self.ops.xp).moveaxis(self.array, axis, -1)

    def samples(self, feature_axis: int | None, stacked: bool | None = None) -> Array:
        """The array to fit, features last. `stacked` is None where stacks are not offered."""
        shape = tuple(self.array.shape)
        if len(shape) < 2:
            raise ValueError(
                f"{self.name} has shape {shape}, but PCA needs (n, d): rows of samples by columns "
                "of features. For a single feature, reshape it to (-1, 1)"
            )
        if stacked and feature_axis not in (None, -1, len(shape) - 1):
            raise ValueError("with stacked=True, x is (..., n, d), so feature_axis must be None")
        if len(shape) > 2 and feature_axis is None and not stacked:
            raise ValueError(
                f"{self.name} has shape {shape}, which is ambiguous. Pass feature_axis to name the "
                "axis of features and pool the others as samples"
                + ("" if stacked is None else ", or stacked=True for a stack of (n, d) problems")
            )
        x = self.features_last(feature_axis)
        if x.shape[-1] == 0:
            raise ValueError(f"{self.name} has shape {shape}, but PCA needs (n, d) with d ≥ 1")
        return x


def is_integer(value: object) -> bool:
    return isinstance(value, int | np.integer) and not isinstance(value, bool)


def check_row_count(n: int, shape: tuple[int, ...]) -> None:
    if n < 2 or 0 in shape:
        raise ValueError(
            f"x has shape {tuple(shape)}, with {n} sample(s), but PCA needs (n, d) "
            "with at least 2 rows"
        )


def _unbox(x: np.ndarray, name: str) -> np.ndarray:
    for value in x.flat:
        if not isinstance(value, numbers.Number | np.bool_ | None) or isinstance(value, complex):
            kind = "text" if isinstance(value, str | bytes) else type(value).__name__
            raise TypeError(
                f"{name} holds {kind} ({value!r:.40}), which is not supported; use real numbers"
            )
    return x.astype(np.float64)


def _check_dtype(ops: Backend, dtype: DType, name: str) -> None:
    if ops.is_float(dtype) or ops.is_integer(dtype) or dtype == ops.xp.bool:
        return
    kind = "text" if getattr(dtype, "kind", "") in ("S", "T", "U") else "of dtype"
    raise TypeError(
        f"{name} is {kind} {dtype}, which is not supported; use real floats, integers or booleans"
    )
