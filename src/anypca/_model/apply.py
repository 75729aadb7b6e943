"""Running a function of rows on the user's data, in its library, layout and labels."""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from anypca._backend import Array, DType, step
from anypca._backend.numpy import is_two_floats
from anypca._data.pooled import as_rows
from anypca._input import xarrays
from anypca._input.axes import as_tuple, fitted_axis, is_several, read_axis, spread_features
from anypca._input.data import Data
from anypca._input.features import Axis, FeatureAxis, Features, Names
from anypca._input.finite import refuse_non_finite
from anypca._input.frames import column_labels, is_frame, labelled_frame
from anypca._input.missing import unmasked
from anypca._model.lazy import map_lazy
from anypca._model.mapping import Mapping

RowFunction = Callable[[Any, Array], Array]

_COMPONENT_DIMENSION = "component"


@dataclasses.dataclass(frozen=True)
class Side:
    """The columns on one side of a map: "features", "components", or one figure per row."""

    kind: str
    width: int = 1
    given: Features | None = None  # Those of the fit, on the side of the features.
    prefix: str = "PC"  # Of the names of components.

    @property
    def is_figure(self) -> bool:
        return self.kind not in ("features", "components")

    @property
    def names(self) -> Names:
        if self.kind == "components":
            return tuple(f"{self.prefix}{i + 1}" for i in range(self.width))
        if self.given is not None:
            return self.given.names or tuple(f"x{i}" for i in range(self.width))
        return (self.kind,)

    def labelled(self) -> Features:
        """These columns, with the labels that a frame or an xarray gives them."""
        if self.given is not None:
            return self.given
        return Features(labels=(self.names,), dimensions=(_COMPONENT_DIMENSION,))


def features(model: Mapping) -> Side:
    return Side("features", model.n_features, model.features)


def apply(
    model: Mapping,
    function: RowFunction,
    x: Any,
    feature_axis: FeatureAxis,
    source: Side,
    target: Side,
    check: bool = True,
) -> Any:
    """`function(model, rows)` for any input. With `check`, infinity is refused.

    So is NaN, unless the model was fitted with missing values.
    """
    x = unmasked(x, model.missing)
    if source.kind == "components":
        data = _read_scores(x, source, model.feature_axis, feature_axis)
    else:
        data = Data(x, source.given, feature_axis=feature_axis, stays_on_disk=not model._stack)
    rows = data.features_last(data.axis)
    _check_shape(model, data, rows, source)

    ops = data.ops
    working, returned = _dtypes(model, data)
    local = model._converted(ops, working)
    if target.is_figure:
        returned = working
    of_rows = functools.partial(_apply_in_memory, function, returned, check)
    if data.is_lazy:
        result = map_lazy(local, of_rows, rows, target.width, returned)
    else:
        with ops.session():
            result = of_rows(ops.beside(local, rows), rows, names=data.names)
    if source.kind == target.kind:
        return _like_input(result, data)
    if target.is_figure:
        return _with_labels(result[..., 0], data, target, None)
    has_several = is_several(model.feature_axis if feature_axis is None else feature_axis)
    if target.kind == "features" and has_several and data.frame is None:
        return _as_points(result, data, target, feature_axis)
    axis = None if is_several(data.axis) else data.axis
    return _with_labels(spread_features(result, axis, None), data, target, axis)


def labelled_loadings(loadings: Array, rows: Features, columns: Side) -> Any:
    """A (d, k) matrix, labelled if it is in NumPy and labelled data was fitted."""
    if rows.library is None or not isinstance(loadings, np.ndarray) or loadings.ndim > 2:
        return loadings
    if rows.library == "xarray":
        return xarrays.labelled_matrix(loadings, rows, columns.labelled())
    return labelled_frame(loadings, rows, columns.labelled())


def _read_scores(z: Any, side: Side, fitted: Axis, given: FeatureAxis) -> Data:
    """Scores lie along the axis of the features, or at the end if those have several."""
    wanted = Features(axis=None if is_several(fitted) else fitted)
    if is_frame(z) or xarrays.is_xarray(z):
        labels = column_labels(z) if is_frame(z) else z.indexes.get(_COMPONENT_DIMENSION, ())
        wanted = dataclasses.replace(side.labelled(), axis=wanted.axis)
        if not wanted.has_any(labels):
            wanted = dataclasses.replace(wanted, labels=(None,))
    if is_several(given):
        return Data(z, dataclasses.replace(wanted, axis=None))
    return Data(z, wanted, feature_axis=given)


def _check_shape(model: Mapping, data: Data, rows: Array, source: Side) -> None:
    shape, stack = tuple(data.array.shape), model._stack
    if not shape or rows.shape[-1] != source.width:
        raise ValueError(
            f"the input, of shape {shape}, has {rows.shape[-1] if shape else 'no'} {source.kind} "
            f"along axis {-1 if data.axis is None else data.axis}, but the model has {source.width}"
        )
    if tuple(rows.shape[:-1][: len(stack)]) != stack:
        raise ValueError(
            f"the model is a stack of shape {stack}, and the input's shape, {shape}, must start so"
        )


def _like_input(rows: Array, data: Data) -> Any:
    """Rows of features, in the shape and with the labels of the input."""
    if data.frame is not None:
        return data.frame.like(rows, data.frame.features())
    shape = tuple(data.array.shape[axis] for axis in as_tuple(data.axis))
    result = spread_features(rows, data.axis, shape)
    return result if data.xarray is None else xarrays.with_values(data.xarray, result)


def _as_points(rows: Array, scores: Data, target: Side, given: FeatureAxis) -> Any:
    """Rows of features, spread over the several axes that they had in the fit."""
    fitted = target.labelled()
    shape, axis = fitted.shape, fitted.axis
    if shape is None or (given is not None and len(as_tuple(given)) != len(shape)):
        raise ValueError(
            f"feature_axis={given!r} does not suit the fitted features, of shape "
            f"{shape or (target.width,)}; leave it out, and reshape the result"
        )
    whole = (*rows.shape[:-1], *shape)
    if given is None or as_tuple(given) == fitted.dimensions:
        given = fitted_axis(axis, len(whole))
    axis = read_axis(given, whole)
    return _with_labels(spread_features(rows, axis, shape), scores, target, axis)


def _with_labels(result: Array, data: Data, target: Side, axis: Axis) -> Any:
    if data.xarray is not None:
        new = dataclasses.replace(target.labelled(), axis=axis)
        return xarrays.labelled_like(data.xarray, data.axis, result, new)
    if data.frame is None:
        return result
    if target.kind == "features" and target.labelled().is_labelled:
        return data.frame.like(result, target.labelled())
    return data.frame.like(result, Features(labels=(target.names,)))


def _dtypes(model: Mapping, data: Data) -> tuple[DType, DType]:
    """The dtype to work in, and the one to return."""
    ops = data.ops
    dtype = data.array.dtype
    if data.is_widened or is_two_floats(dtype):
        return data.precision, data.precision
    if ops.is_float(dtype):
        is_native = getattr(dtype, "isnative", True)
        return data.precision, dtype if is_native else dtype.newbyteorder()
    # Integers take the model's precision, but are worked on in float64 if they need it.
    own = ops.xp.float32 if model.mean.dtype == model.ops.xp.float32 else ops.wide
    working = own if data.precision == ops.xp.float32 else data.precision
    return working, own


def _apply_in_memory(
    function: RowFunction,
    dtype: DType,
    check: bool,
    model: Mapping,
    x: Array,
    first_row: int = 0,
    names: Names | None = None,
) -> Array:
    ops, stack = model.ops, model._stack
    if stack:
        rows = ops.xp.reshape(x, (*stack, math.prod(x.shape[len(stack) : -1]), x.shape[-1]))
    else:
        rows = x if x.ndim == 2 else as_rows(x)
    result, is_finite = _evaluate(model, function, rows, tuple(x.shape[:-1]), dtype)
    if check and not ops.is_capturing() and ops.holds(is_finite) is False:
        refuse_non_finite(rows, None, names, first_row=first_row, missing=model.missing)
    return result


@step
def _evaluate(
    model: Mapping, function: RowFunction, rows: Array, shape: tuple[int, ...], dtype: DType
) -> tuple[Array, Array]:
    ops = model.ops
    result = function(model, rows)
    # A NaN or infinity anywhere in a row reaches every output of that row.
    is_finite = ops.xp.isfinite(result[..., 0])
    return ops.xp.reshape(ops.cast(result, dtype), (*shape, result.shape[-1])), is_finite
