"""Data frames in and out, through narwhals."""

import sys
from typing import Any

import numpy as np

from anypca._extras import require
from anypca._input.features import Features, Names, as_text, check_unique, find_names, list_names

_LARGEST_EXACT = 2**53
_FEWEST_STEPS = 10_000  # Of float64 across a column, for its rounding not to show.


def is_frame(x: object) -> bool:
    return hasattr(type(x), "columns")


def column_labels(frame: Any) -> Any:
    # Arrow's `columns` are the values.
    return frame.column_names if hasattr(type(frame), "column_names") else frame.columns


def is_labelled_row(x: object) -> bool:
    """Whether `x` is like a pandas Series, whose labels may be feature names."""
    return hasattr(type(x), "to_frame") and hasattr(type(x), "index")


class Frame:
    """A user's frame, with its columns in the order `wanted` if that is given."""

    def __init__(self, native: Any, wanted: Names | None = None) -> None:
        self._narwhals = nw = require("narwhals", "frames")
        if "pyarrow" in sys.modules and isinstance(native, sys.modules["pyarrow"].RecordBatch):
            native = sys.modules["pyarrow"].table(native)
        try:
            frame = nw.from_native(native)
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
            if len(kinds) > 1:
                common = np.result_type(*(kind.subtype for kind in kinds))
                native = native.astype(pandas.SparseDtype(common, 0))
            return native.sparse.to_coo()
        native = native.copy(deep=False)
        for i in np.flatnonzero([kind in sparse for kind in native.dtypes]):
            native.isetitem(i, np.asarray(native.iloc[:, i]))
        return self._cast(self._narwhals.from_native(native))

    def check_digits(self, values: Any) -> None:
        """Refuse integers whose differences would be lost beside columns of floats."""
        if not isinstance(values, np.ndarray) or values.dtype != np.float64 or not len(values):
            return
        for i in np.flatnonzero(abs(values[0]) > _LARGEST_EXACT):
            column = self._frame[:, int(i)]
            if not column.dtype.is_integer():
                continue
            if 0 < column.max() - column.min() < _FEWEST_STEPS * np.spacing(abs(values[0, i])):
                raise ValueError(
                    f"column {self.names[i]!r} holds integers with more digits than float64, which "
                    "the other columns need; subtract its first value"
                )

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
