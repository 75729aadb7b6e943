"""Running a function of rows on the user's data, in its library, layout and labels."""

import dataclasses
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from anypca._backend import Array, Backend, DType, backend_of, step
from anypca._input.data import Data
from anypca._input.finite import refuse_non_finite
from anypca._input.frames import Names, is_frame
from anypca._model.mapping import Mapping
from anypca._view.pooled import as_rows

RowFunction = Callable[[Any, Array], Array]


@dataclasses.dataclass(frozen=True)
class Side:
    """The columns on one side of a map: "features", "components", or one figure per row."""

    kind: str
    width: int = 1
    given_names: Names | None = None

    @property
    def is_figure(self) -> bool:
        return self.kind not in ("features", "components")

    @property
    def names(self) -> Names:
        if self.kind == "components":
            return tuple(f"PC{i + 1}" for i in range(self.width))
        if self.kind == "features":
            return self.given_names or tuple(f"x{i}" for i in range(self.width))
        return (self.kind,)

    def names_to_match(self, x: Any) -> Names | None:
        if self.kind == "components" and is_frame(x) and not set(x.columns).isdisjoint(self.names):
            return self.names
        return self.given_names


def features(model: Mapping) -> Side:
    return Side("features", model.n_features, model.feature_names)


def apply(
    model: Mapping,
    function: RowFunction,
    x: Any,
    feature_axis: int | None,
    source: Side,
    target: Side,
    check: bool = True,
) -> Any:
    """`function(model, rows)` for any input. With `check`, NaN and infinity are refused."""
    data = Data(x, source.names_to_match(x))
    shape = tuple(data.array.shape)
    axis = model.feature_axis if feature_axis is None and len(shape) > 1 else feature_axis
    if data.frame is not None:
        axis = None
    rows = data.features_last(axis)
    stack = tuple(model.mean.shape[:-1])
    if len(shape) == 0 or rows.shape[-1] != source.width:
        raise ValueError(
            f"the input, of shape {shape}, has {rows.shape[-1] if shape else 'no'} {source.kind} "
            f"along axis {-1 if axis is None else axis}, but the model has {source.width}"
        )
    if tuple(rows.shape[:-1][: len(stack)]) != stack:
        raise ValueError(
            f"the model is a stack of shape {stack}, and the input's shape, {shape}, must start so"
        )

    ops = data.ops
    working, returned = _dtypes(model, data)
    local = model._converted(ops, working)
    if target.is_figure:
        returned = working
    if data.is_lazy:
        result = _apply_lazily(local, function, rows, target.width, returned, check)
    else:
        with ops.session():
            result = _apply_eagerly(
                ops.beside(local, rows), function, rows, returned, check, data.names
            )
    if target.is_figure:
        result = result[..., 0]
    elif axis is not None:
        result = (np if data.is_lazy else ops.xp).moveaxis(result, -1, axis)
    if data.frame is None:
        return result
    keeps_columns = source.kind == target.kind
    return data.frame.like(result, data.frame.names if keeps_columns else target.names)


def _dtypes(model: Mapping, data: Data) -> tuple[DType, DType]:
    """The dtype to work in, and the one to return."""
    ops = data.ops
    if data.is_widened:
        return data.precision, data.precision
    if ops.is_float(data.array.dtype):
        dtype = data.array.dtype
        return data.precision, dtype if getattr(dtype, "isnative", True) else dtype.newbyteorder()
    own = ops.xp.float32 if model.ops.itemsize(model.mean.dtype) == 4 else ops.wide
    return own if data.precision == ops.xp.float32 else data.precision, own


def _apply_eagerly(
    model: Mapping, function: RowFunction, x: Array, dtype: DType, check: bool, names: Names | None
) -> Array:
    ops, stack = model.ops, tuple(model.mean.shape[:-1])
    if stack:
        rows = ops.xp.reshape(x, (*stack, math.prod(x.shape[len(stack) : -1]), x.shape[-1]))
    else:
        rows = x if x.ndim == 2 else as_rows(x)
    result, is_finite = _evaluate(model, function, rows, tuple(x.shape[:-1]), dtype)
    if check and ops.holds(is_finite) is False:
        refuse_non_finite(rows, None, names)
    return result


@step
def _evaluate(
    model: Mapping, function: RowFunction, rows: Array, shape: tuple[int, ...], dtype: DType
) -> tuple[Array, Array]:
    ops: Backend = backend_of(model)
    result = function(model, rows)
    # A NaN or infinity anywhere in a row reaches every output of that row.
    is_finite = ops.xp.isfinite(result[..., 0])
    return ops.xp.reshape(ops.cast(result, dtype), (*shape, result.shape[-1])), is_finite


def _apply_lazily(
    model: Mapping, function: RowFunction, x: Array, width: int, dtype: DType, check: bool
) -> Array:
    import dask

    if x.numblocks[-1] > 1:
        x = x.rechunk({0: "auto", -1: -1})
    # As one task, the model is sent to each worker once, and not with every chunk.
    shared = dask.delayed(model, traverse=False)
    return x.map_blocks(
        _apply_to_chunk,
        shared,
        function,
        dtype,
        check,
        chunks=(*x.chunks[:-1], (width,)),
        meta=x._meta.astype(dtype),
    )


def _apply_to_chunk(
    chunk: Array, model: Mapping, function: RowFunction, dtype: DType, check: bool
) -> Array:
    return _apply_eagerly(model, function, chunk, dtype, check, None)
