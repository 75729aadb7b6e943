"""Data frames in and out, through narwhals."""

import functools
import re
import sys
from typing import Any

import numpy as np

from anypca._extras import require
from anypca._input.digits import LARGEST_EXACT, with_last_digits
from anypca._input.features import Features, Names, as_text, check_unique, find_names, list_names

# The names, in any library, of the dtypes that can hold integers past 2⁵³.
_MAY_BE_LONG = re.compile("int64|int128|decimal|object", re.IGNORECASE)


def is_frame(x: object) -> bool:
    return hasattr(type(x), "columns")


def column_labels(frame: Any) -> Any:
    # Arrow's `columns` are the values.
    return frame.column_names if hasattr(type(frame), "column_names") else frame.columns


def is_labelled_row(x: object) -> bool:
    """Whether `x` is like a pandas Series, whose labels may be feature names."""
    return hasattr(type(x), "to_frame") and hasattr(type(x), "index")


def with_digits_of(frame: Any, values: Any) -> Any:
    """A frame's values, with any digits that its integers lost beside its other columns."""
    is_arrow = hasattr(type(frame), "column_names")
    kinds = list(frame.schema.types if is_arrow else getattr(frame, "dtypes", ()))
    long = {kind for kind in set(kinds) if _MAY_BE_LONG.search(str(kind))}
    if not long or not isinstance(values, np.ndarray):
        return values
    places = [i for i, kind in enumerate(kinds) if kind in long]
    span = slice(places[0], places[-1] + 1)
    return with_last_digits(values, functools.partial(_exact_column, frame), span)


def _exact_column(frame: Any, i: int) -> np.ndarray:
    """With 0 for nulls, which would make floats of its integers."""
    if hasattr(frame, "iloc"):
        column = frame.iloc[:, i]
        has_nulls = column.dtype.kind in "iu" and column.isna().any()
        return np.asarray(column.fillna(0) if has_nulls else column)
    column = _wrapped(frame)[:, i]
    if str(column.dtype) in ("Int64", "UInt64"):
        return column.fill_null(0).to_numpy()
    return column.to_numpy() if column.dtype.is_float() else np.array(column.to_list(), object)


def _wrapped(native: Any) -> Any:
    if "pyarrow" in sys.modules and isinstance(native, sys.modules["pyarrow"].RecordBatch):
        native = sys.modules["pyarrow"].table(native)
    return require("narwhals", "frames").from_native(native)


class Frame:
    """A user's frame, with its columns in the order `wanted` if that is given."""

    def __init__(self, native: Any, wanted: Names | None = None) -> None:
        self._narwhals = nw = require("narwhals", "frames")
        try:
            frame = _wrapped(native)
        except nw.exceptions.DuplicateError as error:
            raise ValueError(f"column names must be unique. {error}") from None
        if isinstance(frame, nw.LazyFrame):
            raise TypeError("a lazy frame is not supported; collect it, or fit_stream its batches")
        found = as_text(frame.columns)
        check_unique(found, "column")
        if wanted is not None and found != wanted:
            frame = frame[:, find_names(wanted, found, "column")]
        self._frame = frame
        self.names: Names = wanted or found
        self.index: Any = nw.maybe_get_index(frame)
        self.library: str = frame.implementation.value

    def features(self) -> Features:
        levels = () if self.index is None else (tuple(self._frame.to_native().columns.names),)
        return Features(labels=(tuple(self._frame.columns),), levels=levels, library=self.library)

    def values(self) -> Any:
        """The numbers, with NaN for missing values. They are sparse if every column is."""
        return with_digits_of(self._frame.to_native(), self._in_one_dtype())

    def _in_one_dtype(self) -> Any:
        if self.library != "pandas":
            return self._cast(self._frame)
        import pandas

        native = self._frame.to_native()
        kinds = set(native.dtypes)
        sparse = {kind for kind in kinds if isinstance(kind, pandas.SparseDtype)}
        # Plain dtypes need no look at each column, which is slow for wide frames.
        if kinds and all(map(_is_plain, kinds)):
            return native.to_numpy(np.result_type(*kinds))
        if kinds and all(k in sparse and _is_plain(k.subtype) and k.fill_value == 0 for k in kinds):
            if len(kinds) == 1:
                return native.sparse.to_coo()
            common = np.result_type(*(kind.subtype for kind in kinds))
            matrix = native.astype(pandas.SparseDtype(common, 0)).sparse.to_coo()
            # Only a dense array can hold the last digits of long integers beside floats.
            if common != np.float64 or not (abs(matrix.data) >= LARGEST_EXACT).any():
                return matrix
        native = native.copy(deep=False)
        for i in np.flatnonzero([kind in sparse for kind in native.dtypes]):
            native.isetitem(i, np.asarray(native.iloc[:, i]))
        return self._cast(self._narwhals.from_native(native))

    def like(self, values: np.ndarray, columns: Features) -> Any:
        """A frame of the same library and index, or a series for one value per row."""
        nw, names = self._narwhals, list(columns.names or ())
        if values.ndim == 1:
            result = nw.new_series(names[0], values, backend=self.library).to_native()
        else:
            result = nw.from_numpy(values, schema=names, backend=self.library).to_native()
        if self.index is not None:
            result.index = self.index
            if values.ndim > 1:
                result.columns = columns.index()
        return result

    def _cast(self, frame: Any) -> np.ndarray:
        """The columns in one dtype that holds them all."""
        nw, native = self._narwhals, frame.to_native()
        self._check_numeric(frame.schema)
        kinds = set(frame.schema.dtypes())
        if kinds <= {nw.Float32, nw.Boolean, nw.Int8, nw.Int16, nw.UInt8, nw.UInt16}:
            dtype, common = "float32", nw.Float32
        elif kinds == {nw.Int64} and not any(frame.null_count().row(0)):
            return np.asarray(frame.to_numpy(), np.int64)  # Timestamps keep their digits.
        else:
            dtype, common = "float64", nw.Float64
        if self.library == "pandas":
            return native.to_numpy(dtype, na_value=np.nan)
        if self.library == "pyarrow":  # Arrow will not round a long integer unless it is told to.
            return np.array([column.cast(dtype, safe=False) for column in native.columns]).T
        if kinds != {common}:
            frame = frame.select(nw.all().cast(common))
        return frame.to_numpy()

    def _check_numeric(self, schema: Any) -> None:
        refused: dict[str, list[str]] = {}
        for name, dtype in schema.items():
            if not (dtype.is_numeric() or dtype == self._narwhals.Boolean):
                refused.setdefault(str(dtype), []).append(str(name))
        if refused:
            found = (f"{dtype} in column {list_names(names)}" for dtype, names in refused.items())
            raise TypeError(
                f"the frame holds {'; '.join(found)}, which is not supported. "
                "Drop such columns or encode them as numbers"
            )


def labelled_frame(values: np.ndarray, rows: Features, columns: Features) -> Any:
    """A frame with the labels of `rows` as its index, or as a first column if it has no index."""
    nw = require("narwhals", "frames")
    named = dict(zip(columns.names or (), values.T, strict=True))
    frame = nw.from_dict({"feature": list(rows.names or ()), **named}, backend=rows.library)
    if nw.maybe_get_index(frame) is None:
        return frame.to_native()
    index = rows.index()
    if list(index.names) == [None]:
        index = index.rename("feature")
    return frame.drop("feature").to_native().set_index(index)


def _is_plain(dtype: object) -> bool:
    return isinstance(dtype, np.dtype) and dtype.kind in "biuf"
