"""Data frames in and out, through narwhals."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from anypca._extras import require

Names = tuple[str, ...]


def is_frame(x: object) -> bool:
    return hasattr(type(x), "columns")


def is_labelled_row(x: object) -> bool:
    """Whether `x` is like a pandas Series, whose labels may be feature names."""
    return hasattr(type(x), "to_frame") and hasattr(type(x), "index")


def list_names(names: Sequence[str]) -> str:
    more = f" and {len(names) - 5} more" if len(names) > 5 else ""
    return ", ".join(map(repr, names[:5])) + more


class Frame:
    """A user's frame, with its columns in the order `wanted` if that is given."""

    def __init__(self, native: Any, wanted: Names | None = None) -> None:
        self._narwhals = nw = require("narwhals", "frames")
        try:
            frame = nw.from_native(native)
        except nw.exceptions.DuplicateError as error:
            raise ValueError(f"column names must be unique. {error}") from None
        if isinstance(frame, nw.LazyFrame):
            raise TypeError("a lazy frame is not supported; collect it, or fit_stream its batches")
        labels = dict(zip(map(str, frame.columns), frame.columns, strict=True))
        if len(labels) < len(frame.columns):
            raise ValueError("column names must be unique, also when they are read as text")
        if wanted is not None and tuple(labels) != wanted:
            if missing := [name for name in wanted if name not in labels]:
                raise ValueError(
                    f"missing column {list_names(missing)}; found {list_names(list(labels))}"
                )
            frame = frame[:, [frame.columns.index(labels[name]) for name in wanted]]
        self._frame = frame
        self.names: Names = tuple(map(str, frame.columns))
        self.index: Any = nw.maybe_get_index(frame)
        self.library: str = frame.implementation.value

    def values(self) -> np.ndarray:
        """The numbers, with NaN for missing values."""
        nw, frame = self._narwhals, self._frame
        native = frame.to_native()
        # pandas' own plain dtypes need no look at each column, which is slow for wide frames.
        if self.library == "pandas":
            kinds = set(native.dtypes)
            if kinds and all(isinstance(kind, np.dtype) and kind.kind in "biuf" for kind in kinds):
                return native.to_numpy(np.result_type(*kinds))
        schema = frame.schema
        for name, dtype in schema.items():
            if not (dtype.is_numeric() or dtype == nw.Boolean):
                raise TypeError(
                    f"column {str(name)!r} holds {dtype}, which is not supported; "
                    "drop it or encode it as numbers"
                )
        kinds = set(schema.dtypes())
        if kinds <= {nw.Float32, nw.Boolean, nw.Int8, nw.Int16, nw.UInt8, nw.UInt16}:
            dtype, common = np.float32, nw.Float32
        elif kinds == {nw.Int64} and not any(frame.null_count().row(0)):
            dtype, common = np.int64, nw.Int64  # Timestamps keep their digits.
        else:
            dtype, common = np.float64, nw.Float64
        if self.library == "pandas":
            return native.to_numpy(dtype, **({} if dtype is np.int64 else {"na_value": np.nan}))
        return (frame if kinds == {common} else frame.select(nw.all().cast(common))).to_numpy()

    def like(self, values: np.ndarray, names: Names) -> Any:
        """A frame of the same library and index, or a series for one value per row."""
        nw = self._narwhals
        if values.ndim == 1:
            result = nw.new_series(names[0], values, backend=self.library).to_native()
        else:
            result = nw.from_numpy(values, schema=list(names), backend=self.library).to_native()
        if self.index is not None:
            result.index = self.index
        return result


def labelled(values: np.ndarray, rows: Names, columns: Names, library: str) -> Any:
    """A frame with `rows` as its index, or as a first column where there is no index."""
    nw = require("narwhals", "frames")
    frame = nw.from_dict(
        {"feature": list(rows), **dict(zip(columns, values.T, strict=True))}, backend=library
    )
    if nw.maybe_get_index(frame) is None:
        return frame.to_native()
    return frame.to_native().set_index("feature")
