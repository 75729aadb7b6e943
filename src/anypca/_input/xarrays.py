"""xarray's labelled arrays, in and out."""

import sys
from typing import Any

from anypca._backend import Array, is_array
from anypca._data.stored import Stored
from anypca._input.axes import as_tuple
from anypca._input.features import Axis, Features, Labels, as_text, find_names


def is_xarray(x: object) -> bool:
    return "xarray" in sys.modules and isinstance(x, sys.modules["xarray"].DataArray)


def values_of(x: Any) -> Any:
    """The array inside. One that is still in its file is left there."""
    variable = x.variable
    if variable._in_memory or is_array(variable._data) or x.ndim < 2:
        return x.data
    chunks = x.encoding.get("preferred_chunks", {})
    return Stored.of(variable, [chunks.get(dimension, 1) for dimension in x.dims])


def dimensions_at(x: Any, axis: Axis) -> Labels:
    return tuple(x.dims[position] for position in as_tuple(axis))


def coordinates(x: Any, dimension: Any) -> Labels | None:
    return tuple(x.indexes[dimension].tolist()) if dimension in x.indexes else None


def features_of(x: Any, axis: Axis, shape: tuple[int, ...] | None) -> Features:
    dimensions = dimensions_at(x, axis)
    labels = tuple(coordinates(x, dimension) for dimension in dimensions)
    levels = tuple(tuple(x.get_index(dimension).names) for dimension in dimensions)
    return Features(axis, shape, labels, levels, dimensions, "xarray")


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
    names = _dimension_names(new, len(positions))
    for position, name in sorted(zip(positions, names, strict=True)):
        dimensions.insert(position, name)
    return _with_coordinates(type(x)(values, kept, dimensions), names, new)


def labelled_matrix(values: Array, rows: Features, columns: Features) -> Any:
    """A (d, k) matrix with the dimensions of the features, and then that of the columns."""
    import xarray

    shape = rows.shape or values.shape[:1]
    matrix = xarray.DataArray(values.reshape(*shape, -1), dims=rows.dimensions + columns.dimensions)
    matrix = _with_coordinates(matrix, rows.dimensions, rows)
    return _with_coordinates(matrix, columns.dimensions, columns)


def _dimension_names(features: Features, count: int) -> Labels:
    if len(features.dimensions) == count:
        return features.dimensions
    return ("feature",) if count == 1 else tuple(f"feature_{i}" for i in range(count))


def _with_coordinates(x: Any, dimensions: Labels, features: Features) -> Any:
    import xarray

    if len(dimensions) == len(features.labels):
        labelled = [i for i, labels in enumerate(features.labels) if labels is not None]
        indexes = {dimensions[i]: features.index(i) for i in labelled}
    else:  # Several axes are flattened into one.
        indexes = {dimensions[0]: features.index()} if features.is_labelled else {}
    for dimension, index in indexes.items():
        if index.nlevels > 1:
            x = x.assign_coords(xarray.Coordinates.from_pandas_multiindex(index, dimension))
        else:
            x = x.assign_coords({dimension: (dimension, index)})
    return x
