"""Fitting float32 data in float64, where float32 would lose a wanted component.

Rounding in K is in scale with ‖K‖, and centring can leave eigenvalues far smaller: K is nearly
constant far from the origin or with a small gamma, and columns of mixed size grade its spectrum.
"""

from collections.abc import Callable
from typing import Any

from anypca._backend import Array, Tree, is_array, map_arrays
from anypca._contract import warn_unless
from anypca._data.statistics import Statistics
from anypca._kernel.functions import Kernel
from anypca._kernel.model import KernelModel, with_derivative_of

_TRIED_ROWS, _AGREEMENT = 8, 1e-3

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

    if is_single and wants_all and has_float64 and _takes_float64(kernel, x):
        return widely(kernel, columns, x)  # The last of all is null, or nearly.

    model, needs_float64 = fit(kernel, columns, x)
    is_enough = ~needs_float64
    verdict = ops.holds(is_enough)
    if verdict:
        return model
    if not is_single:
        # It will need remainders if it is ever applied in float32.
        return model if verdict is None else model._with_zero_remainders()
    if not _takes_float64(kernel, x):
        if not wants_all:
            advice = "pass float64 data, and a kernel function that keeps it in float64"
            warn_unless(is_enough, "kernel PCA", advice)
        return model

    model = model._with_zero_remainders()

    def again() -> KernelModel:
        if has_float64:
            return widely(kernel, columns, x)
        frozen = map_arrays(ops.stop_gradient, (kernel, columns, ops.cast(x, dtype)))
        precise = ops.in_float64(widely, *frozen)
        is_differentiated = ops.may_differentiate(model.singular_values)
        if is_differentiated and precise.n_components == model.n_components:
            return _with_derivatives_of(model, precise)
        return precise

    return ops.if_all(is_enough, lambda: model, again)


def _takes_float64(kernel: Kernel, x: Array) -> bool:
    """A user's function may hold float32 parameters, which refuse float64 rows or round them."""
    ops = kernel.ops
    if not callable(kernel.function):
        return True
    rows = ops.cast(x[: min(x.shape[0], _TRIED_ROWS), :], kernel.unit.dtype)
    kernel, rows = map_arrays(ops.stop_gradient, (kernel, rows))

    def in_float64(kernel: Kernel, rows: Array) -> tuple[Array, bool]:
        rows = kernel.ops.cast(rows, kernel.ops.wide)
        matrix = kernel.users_matrix(rows, rows)
        return matrix, matrix.dtype == rows.dtype

    try:
        wide, is_kept = ops.in_float64(in_float64, kernel, rows)
    except Exception:  # Each library has its own error for mixed dtypes or devices.
        return False
    # One that draws random numbers would get others in float64, and so be another kernel.
    narrow = kernel.against(rows)(rows)
    is_same = abs(ops.cast(wide, narrow.dtype) - narrow) <= _AGREEMENT * ops.xp.max(abs(narrow))
    return is_kept and ops.holds(is_same) is not False


def _with_derivatives_of(rough: Any, precise: Any) -> Any:
    changes = {}
    for name, value in vars(precise).items():
        if isinstance(value, Tree):
            changes[name] = _with_derivatives_of(getattr(rough, name), value)
        elif is_array(getattr(rough, name)):
            changes[name] = with_derivative_of(getattr(rough, name), value)
    return precise._replace(**changes)
