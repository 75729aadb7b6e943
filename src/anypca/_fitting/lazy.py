"""Data to fit that is not in memory: a Dask array, or an array on disk."""

import operator
from typing import Any

from anypca._backend import Array, DType
from anypca._data.rows import Rows, Source
from anypca._data.stored import Stored, StoredSource
from anypca._input.finite import Found, first_non_finite, non_finite_error


def lazy_source(x: Any, weights: Array | None, dtype: DType) -> Source:
    """The source of an array whose last axis is the features."""
    if isinstance(x, Stored):
        return StoredSource(x, weights, dtype)
    from anypca._data.dask import DaskSource

    return DaskSource(x if x.ndim == 2 else x.reshape(-1, x.shape[-1]), weights, dtype)


def refuse_non_finite_in(source: Source, missing: str = "raise") -> None:
    """Raise for the first NaN or infinity in a row of nonzero weight, by its place in the whole."""

    def search(part: Rows, _: slice) -> list[tuple[int, Found | None]]:
        return [(part.shape[-2], first_non_finite(part.x, part.weights, missing))]

    first_row = 0
    for rows, found in source.reduce(search, operator.add):
        if found is not None:
            raise non_finite_error(found, first_row=first_row)
        first_row += rows
