"""Fitting float32 data in float64, where float32 would lose a wanted component.

Rounding in K is in scale with ‖K‖, and centring can leave eigenvalues far smaller: K is nearly
constant far from the origin or with a small gamma, and columns of mixed size grade its spectrum.
"""

import math
from collections.abc import Callable
from typing import Any

from anypca._backend import Array, Tree, is_array, map_arrays
from anypca._contract import warn_unless
from anypca._data.statistics import Statistics
from anypca._fitting.live import change_in
from anypca._kernel.functions import Kernel
from anypca._kernel.model import KernelModel

_TRIED_ROWS, _AGREEMENT = 8, 1e-3
_BOUND_TO_FLOAT32 = (
    "a traced fit cannot tell whether float32 loses a component, so its kernel function must also "
    "work in float64, and this one does not. Have it follow the dtype of its rows and draw any "
    "random numbers outside it, or pass its matrix with kernel='precomputed'"
)

# A fit in the precision of the kernel. It returns the model, and whether float32 is too coarse.
Fit = Callable[[Kernel, Statistics, Array], tuple[KernelModel, Array]]


def resolved(
    fit: Fit, kernel: Kernel, columns: Statistics, x: Array, wants_all: bool
) -> KernelModel:
    """The model of `fit`, with every wanted component that float64 can find."""
    ops, dtype = kernel.ops, kernel.unit.dtype
    is_single = dtype == ops.xp.float32
    has_float64 = ops.wide != ops.xp.float32

    def widely(kernel: Kernel, columns: Statistics, x: Array) -> KernelModel:
        """A float32 model with remainders, from a fit in float64."""
        there = kernel.ops
        wide = map_arrays(lambda a: there.cast(a, there.wide), (kernel, columns))
        model = fit(*wide, x)[0]._with_zero_remainders()._with_split_mean()
        return map_arrays(lambda a: there.cast(a, there.xp.float32), model)

    if is_single and wants_all and has_float64:  # The last of all are seldom far from null.
        checked = _statistics_for_float64(columns, kernel, x)
        if checked is not None:
            return widely(kernel, checked, x)

    model, needs_float64 = fit(kernel, columns, x)
    is_enough = ~needs_float64
    verdict = ops.holds(is_enough)
    if verdict:
        return model
    if not is_single:
        # It will need remainders if it is ever applied in float32.
        return model if verdict is None else model._with_zero_remainders()
    checked = _statistics_for_float64(columns, kernel, x)
    if checked is None:
        if verdict is None:
            raise ValueError(_BOUND_TO_FLOAT32)
        advice = "pass float64 data, and a kernel function that keeps it in float64"
        warn_unless(is_enough, "kernel PCA", advice)
        return model

    model = model._with_zero_remainders()

    def again() -> KernelModel:
        if has_float64:
            return widely(kernel, checked, x)
        frozen = map_arrays(ops.stop_gradient, (kernel, checked, ops.cast(x, dtype)))
        precise = ops.in_float64(widely, *frozen)
        is_differentiated = ops.may_differentiate(model.singular_values)
        if is_differentiated and precise.n_components == model.n_components:
            return _with_derivatives_of(model, precise)
        return precise

    return ops.if_all(is_enough, lambda: model, again)


def _statistics_for_float64(columns: Statistics, kernel: Kernel, x: Array) -> Statistics | None:
    """The statistics for a fit in float64, or None if the kernel allows no such fit.

    A user's function may hold float32 parameters, which refuse float64 rows or round them.
    """
    ops = kernel.ops
    if not callable(kernel.function):
        return columns
    rows = ops.cast(x[: min(x.shape[0], _TRIED_ROWS), :], kernel.unit.dtype)
    kernel, rows = map_arrays(ops.stop_gradient, (kernel, rows))

    def in_float64(kernel: Kernel, rows: Array) -> tuple[Array, bool]:
        rows = kernel.ops.cast(rows, kernel.ops.wide)
        matrix = kernel.users_matrix(rows, rows)
        return matrix, matrix.dtype == rows.dtype

    try:
        wide, is_kept = ops.in_float64(in_float64, kernel, rows)
    except Exception:  # Each library has its own error for mixed dtypes or devices.
        return None
    # One that draws random numbers would get others in float64, and so be another kernel.
    narrow = kernel.against(rows)(rows)
    is_same = abs(ops.cast(wide, narrow.dtype) - narrow) <= _AGREEMENT * ops.xp.max(abs(narrow))
    if not is_kept or ops.holds(is_same) is False:
        return None
    # Under tracing that cannot be read, so it gives NaN, as bad data does.
    return columns._replace(spread=ops.xp.where(ops.xp.all(is_same), columns.spread, math.nan))


def _with_derivatives_of(rough: Any, precise: Any) -> Any:
    changes = {}
    for name, value in vars(precise).items():
        if isinstance(value, Tree):
            changes[name] = _with_derivatives_of(getattr(rough, name), value)
        elif is_array(getattr(rough, name)):
            changes[name] = value + change_in(getattr(rough, name))
    return precise._replace(**changes)
