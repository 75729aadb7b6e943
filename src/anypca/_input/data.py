"""Data as users hold it, read into an array that the core can work on."""

import dataclasses
import math
import os
from typing import Any

import array_api_compat as compat
import numpy as np

from anypca._backend import Array, Backend, DType, backend_of, is_array, is_plain_array
from anypca._backend.sparse import as_csr, is_sparse, readable
from anypca._data.stored import Stored, is_stored
from anypca._input import xarrays
from anypca._input.axes import as_tuple, fitted_axis, gather_features, is_several, read_axis
from anypca._input.features import Axis, FeatureAxis, Features, Names
from anypca._input.frames import Frame, is_frame, is_labelled_row
from anypca._input.plain import as_array


@dataclasses.dataclass(frozen=True)
class Widened:
    """An array, to be treated as if it were float64 but converted a block at a time."""

    array: Any


class Data:
    """A user's array, frame or list.

    Args:
        x: What the user passed.
        wanted: The features of a fit. Labelled data is put in their order.
        name: The argument's name, for errors.
        feature_axis: Where the wanted features lie in `x`, if not where the fit had them.
        stays_on_disk: Whether a large array on disk is left there. Otherwise it is loaded.

    Attributes:
        array: Dense, a `Csr`, a Dask array or a `Stored`, of a real dtype.
        is_lazy: Whether it is one of the last two.
        axis: Where the wanted features lie in `array`.
        frame, xarray: The labelled object that `array` came from, if any.
    """

    def __init__(
        self,
        x: Any,
        wanted: Features | None = None,
        name: str = "x",
        feature_axis: FeatureAxis = None,
        stays_on_disk: bool = False,
    ) -> None:
        if isinstance(x, str | os.PathLike):
            raise TypeError(
                f"{name} is text or a path, {x!r:.60}; open the file, and pass its array"
            )
        self.name = name
        self.frame: Frame | None = None
        self.xarray: Any = None
        self.is_sparse = self.is_lazy = False
        self.is_widened = isinstance(x, Widened)
        if self.is_widened:
            x = x.array
        self._is_list = isinstance(x, list | tuple)
        self.array: Array = self._read(x, wanted)
        self.ops: Backend = backend_of(readable(self.array._meta) if self.is_lazy else self.array)
        _check_dtype(self.ops, self.array.dtype, name)
        self.precision: DType = self.ops.precision(self.array.dtype)
        if self.is_widened:
            self.precision = self.ops.wide
        self.axis: Axis = None
        if wanted is not None and self.frame is None and self.array.ndim:
            self._find(wanted, feature_axis)
        if isinstance(self.array, Stored):
            self.is_lazy = stays_on_disk and not self.array.is_small
            if not self.is_lazy:
                self.array = self._read(self.array.load(), None)

    @property
    def names(self) -> Names | None:
        """The names of a frame's columns."""
        return None if self.frame is None else self.frame.names

    def features(self, feature_axis: FeatureAxis, stacked: bool | None = None) -> Features:
        """What a fit along this axis remembers."""
        axis = None if stacked else self._positions(feature_axis)
        if self.frame is not None:
            return dataclasses.replace(
                self.frame.features(), axis=None if is_several(axis) else axis
            )
        shape = None
        if isinstance(axis, tuple):
            shape = tuple(self.array.shape[position] for position in axis)
        if self.xarray is None:
            return Features(axis, shape, labels=(None,) * len(as_tuple(axis)))
        return xarrays.features_of(self.xarray, axis, shape)

    def features_last(self, feature_axis: FeatureAxis) -> Array:
        axis = self._positions(feature_axis)
        if axis is None or self._is_last(axis):
            return self.array
        if self.frame is not None:
            raise ValueError("a frame's features are its columns; transpose it instead")
        if isinstance(self.array, Stored):
            return self.array.with_features(as_tuple(axis))
        if not self.is_sparse:
            return gather_features(self.array, axis)
        if len(as_tuple(axis)) > 1:
            raise ValueError("a sparse matrix has one axis of features, and one of samples")
        return self.array.mT

    def samples(self, feature_axis: FeatureAxis, stacked: bool | None = None) -> Array:
        """The array to fit, features last. `stacked` is None where stacks are not offered."""
        shape = tuple(self.array.shape)
        if len(shape) < 2:
            raise ValueError(
                f"{self.name} has shape {shape}, but PCA needs (n, d): rows of samples by columns "
                "of features. For a single feature, reshape it to (-1, 1)"
            )
        axis = self._positions(feature_axis)
        if stacked and not self._is_last(axis):
            raise ValueError("with stacked=True, x is (..., n, d), so feature_axis must be None")
        if len(shape) > 2 and axis is None and not stacked:
            advice = "Pass feature_axis to name the axis of features and pool the others as samples"
            if stacked is not None:
                advice += ", or stacked=True for a stack of (n, d) problems"
            if self._is_list:
                advice += ". To fit a list of batches, use fit_stream"
            raise ValueError(f"{self.name} has shape {shape}, which is ambiguous. {advice}")
        if len(as_tuple(axis)) == len(shape):
            raise ValueError(f"feature_axis={feature_axis!r} leaves no axis of {shape} for samples")
        x = self.features_last(axis)
        if x.shape[-1] == 0:
            raise ValueError(f"{self.name} has shape {shape}, but PCA needs (n, d) with d ≥ 1")
        return x

    def _read(self, x: Any, wanted: Features | None) -> Array:
        if is_plain_array(x):
            return x
        if xarrays.is_xarray(x):
            self.xarray, x = x, xarrays.values_of(x)
        elif is_frame(x):
            self.frame = Frame(x, wanted.names if wanted else None)
            x = self.frame.values()
        elif wanted and is_labelled_row(x) and wanted.has_any(x.index):
            return Frame(x.to_frame().T.infer_objects(), wanted.names).values()[0]

        if is_sparse(x):
            if x.ndim != 2:
                raise ValueError(f"sparse {self.name} has shape {tuple(x.shape)}; want (n, d)")
            self.is_sparse = True
            return as_csr(x)
        if isinstance(x, np.ma.MaskedArray) or type(x).__name__ == "MaskedTensor":
            raise TypeError(
                "masked arrays are not supported; fill in the masked values, "
                "or pass a NumPy one to anypca.fit with missing='drop' or missing='em'"
            )
        if compat.is_dask_array(x):
            self.is_lazy = True
            return x.compute_chunk_sizes() if math.isnan(sum(x.shape)) else x
        if isinstance(x, Stored):
            return x
        if is_stored(x):
            return Stored.of(x)
        if is_array(x) and not compat.is_numpy_array(x):
            return x
        return as_array(x, self.name)

    def _find(self, wanted: Features, feature_axis: FeatureAxis) -> None:
        """Find the axis of the wanted features, and put an xarray's coordinates in their order."""
        names: Any = wanted.dimensions
        if feature_axis is not None:
            self.axis = self._positions(feature_axis)
        elif self.xarray is not None and names and set(names) <= set(self.xarray.dims):
            self.axis = self._positions(names if is_several(wanted.axis) else names[0])
        else:
            self.axis = self._positions(fitted_axis(wanted.axis, self.array.ndim))
        if self.xarray is not None:
            self.xarray = xarrays.matched(self.xarray, self.axis, wanted)
            self.array = self._read(self.xarray, None)
        shape = tuple(self.array.shape[position] for position in as_tuple(self.axis))
        if wanted.shape and is_several(self.axis) and shape != wanted.shape:
            raise ValueError(
                f"{self.name} has features of shape {shape} along axes {self.axis}, "
                f"but those of the fit have shape {wanted.shape}"
            )

    def _positions(self, axis: FeatureAxis) -> Axis:
        dimensions = () if self.xarray is None else self.xarray.dims
        return read_axis(axis, tuple(self.array.shape), dimensions)

    def _is_last(self, axis: Axis) -> bool:
        return as_tuple(axis) in ((-1,), (self.array.ndim - 1,))


def read_like(like: Any) -> Data:
    """The argument of `to`, which PyTorch's users will take for a device or a dtype."""
    is_data = hasattr(type(like), "__len__") or is_array(like) or is_stored(like)
    if not is_data or isinstance(like, str | np.dtype):
        raise TypeError(
            f"to() follows the library, device and precision of an array, but got {like!r:.60}. "
            "Pass the data, or an empty array such as torch.empty(0, device='cpu') or np.empty(0)"
        )
    return Data(like, name="like", stays_on_disk=True)


def check_row_count(n: int, shape: tuple[int, ...]) -> None:
    if n < 2 or 0 in shape:
        raise ValueError(
            f"x has shape {tuple(shape)}, with {n} sample(s), but PCA needs (n, d) "
            "with at least 2 rows"
        )


def _check_dtype(ops: Backend, dtype: DType, name: str) -> None:
    if ops.is_float(dtype) or ops.is_integer(dtype) or dtype == ops.xp.bool:
        return
    kind = "text" if getattr(dtype, "kind", "") in ("S", "T", "U") else "of dtype"
    raise TypeError(
        f"{name} is {kind} {dtype}, which is not supported; use real floats, integers or booleans"
    )
