"""xarray's labelled arrays, in and out."""

import sys
from typing import Any

from anypca._backend import Array
from anypca._input.axes import as_tuple
from anypca._input.features import Axis, Features, Labels, as_text, find_names


def is_xarray(x: object) -> bool:
    return "xarray" in sys.modules and isinstance(x, sys.modules["xarray"].DataArray)


def dimensions_at(x: Any, axis: Axis) -> Labels:
    return tuple(x.dims[position] for position in as_tuple(axis))


def coordinates(x: Any, dimension: Any) -> Labels | None:
    return tuple(x.indexes[dimension].tolist()) if dimension in x.indexes else None


def matched(x: Any, axis: Axis, wanted: Features) -> Any:
    """`x` with the wanted coordinates, in their order, along each axis where both have some."""
    dimensions = dimensions_at(x, axis)
    labels = (wanted.flat_labels,) if len(dimensions) == 1 else wanted.labels
    if len(labels) != len(dimensions):
        return x
    for dimension, expected in zip(dimensions, labels, strict=True):
        found = coordinates(x, dimension)
        if expected and found and expected != found:
            order = find_names(as_text(expected), as_text(found), f"{dimension} coordinate")
            x = x.isel({dimension: order})
    return x


def check_same_samples(x: Any, weights: Any) -> None:
    """Refuse weights whose dimensions or coordinates are in another order than those of `x`."""
    shared = [dimension for dimension in weights.dims if dimension in x.dims]
    is_in_place = shared == [dimension for dimension in x.dims if dimension in shared]
    indexed = [d for d in shared if d in x.indexes and d in weights.indexes]
    if not (is_in_place and all(x.indexes[d].equals(weights.indexes[d]) for d in indexed)):
        raise ValueError(
            "weights has its dimensions or coordinates in another order than x. Transpose and "
            "reindex it to match, or pass weights.data to match samples by position"
        )


def with_values(x: Any, values: Array) -> Any:
    return type(x)(values, x.coords, x.dims)


def labelled_like(x: Any, old_axis: Axis, values: Array, new: Features) -> Any:
    """`values` with the samples' coordinates of `x`, and other features or a single figure."""
    old = dimensions_at(x, old_axis)
    dimensions = [dimension for dimension in x.dims if dimension not in old]
    kept = x.coords.to_dataset().drop_dims(old, errors="ignore").coords
    if values.ndim == len(dimensions):
        return type(x)(values, kept, dimensions, *(new.names or ()))
    positions = [position % values.ndim for position in as_tuple(new.axis)]
    titles, labels = _axes_of(new, len(positions))
    for position, title in sorted(zip(positions, titles, strict=True)):
        dimensions.insert(position, title)
    return type(x)(values, kept, dimensions).assign_coords(labels)


def labelled_matrix(values: Array, rows: Features, columns: Features) -> Any:
    """A (d, k) matrix with the dimensions of the features, and then that of the columns."""
    import xarray

    shape = rows.shape or values.shape[:1]
    titles, labels = _axes_of(rows, len(shape))
    last_title, last_labels = _axes_of(columns, 1)
    matrix = xarray.DataArray(values.reshape(*shape, -1), dims=titles + last_title)
    return matrix.assign_coords(labels | last_labels)


def _axes_of(features: Features, count: int) -> tuple[Labels, dict[Any, Any]]:
    """The names of `count` dimensions that hold these features, and their coordinates."""
    import pandas

    titles, labels = features.dimensions, features.labels
    if count == 1:
        labels = (features.flat_labels,)
    if len(titles) != count:
        titles = ("feature",) if count == 1 else tuple(f"feature_{i}" for i in range(count))
    return titles, {
        title: (title, pandas.Index(axis_labels, tupleize_cols=False))
        for title, axis_labels in zip(titles, labels, strict=False)
        if axis_labels is not None
    }
