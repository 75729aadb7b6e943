"""`fit`, and the calls that fit and transform at once."""

import dataclasses
import functools
import math
from typing import Any

from anypca._backend import opaque
from anypca._data.pooled import as_rows
from anypca._data.rows import Rows
from anypca._fitting.in_memory import fit_rows
from anypca._fitting.lazy import fit_lazy
from anypca._fitting.plan import make_plan
from anypca._input.data import Data, check_row_count
from anypca._input.features import FeatureAxis
from anypca._input.finite import refuse_non_finite
from anypca._input.request import Request
from anypca._input.weights import check_same_index, read_weights
from anypca._model.model import Model
from anypca._solvers.choice import check_size


@opaque
def fit(
    x: Any,
    n_components: int | float | str | None = None,
    *,
    solver: str = "auto",
    center: Any = True,
    standardize: Any = False,
    weights: Any = None,
    ddof: float = 1,
    feature_axis: FeatureAxis = None,
    stacked: bool = False,
    tol: float | None = None,
    seed: int = 0,
) -> Model:
    """Find the principal components of `x`, in its own library and on its own device.

    Args:
        x: Samples by features, (n, d): a dense, sparse or Dask array, a frame, nested lists, or
            an array on disk, such as h5py's or Zarr's, which is read a block at a time.
        n_components: A count; a fraction in (0, 1) for the fewest components that explain it;
            "mle" for Minka's rule; or None for min(n, d).
        solver: "auto" takes the quickest route that meets `tol`. "covariance", "svd", "gram"
            and "randomized" force a method, and warn if it falls short.
        center: Whether to subtract the mean, or one value per feature to subtract.
        standardize: Whether to scale features to unit variance, or one divisor per feature.
        weights: Counts, the same as repeating rows, in x's shape without the feature axis.
            Rows of weight 0 are ignored, whatever they hold.
        ddof: Variances divide by n - ddof.
        feature_axis: The axis of features, or several that together are the features. All
            others are pooled as samples. For an xarray, names of dimensions will do.
        stacked: Whether `x` is (..., n, d), a stack of independent problems.
        tol: The relative error allowed in each variance: by default 1e-4 in float32 and 1e-8
            in float64.
        seed: For the random start. Global random state is neither read nor changed.
    """
    data = Data(x, stays_on_disk=not stacked)
    x, ops, dtype = data.samples(feature_axis, stacked), data.ops, data.precision
    features = data.features(feature_axis, stacked)
    request = Request(n_components, solver, ddof, tol, seed, features, center, standardize)
    stack = tuple(x.shape[:-2]) if stacked else ()
    n, d = math.prod(x.shape[len(stack) : -1]), x.shape[-1]
    check_row_count(n, data.array.shape)
    check_same_index(data, weights)
    if stack:
        request.check_fixed_count("for a stack")
        if data.is_lazy:
            raise TypeError("stacked=True is not supported for a Dask array; fit each problem")

    with ops.session(), ops.working_on(0 if data.is_lazy else 4 * math.prod(x.shape)):
        read = read_weights(weights, tuple(x.shape[:-1]), stack, ops, dtype)
        plan = make_plan(request, read, n, d, ops, dtype)
        check_size(solver, n, d, 1 if request.fraction else plan.n_components)
        if data.is_lazy:
            return fit_lazy(x, read.values, dtype, plan)
        if x.ndim > 2 and not stack:
            x = as_rows(x)
        rows = Rows(x=x, weights=read.values, count=read.count, dtype=dtype)
        rows, center, scale = ops.beside((rows, plan.center, plan.standardize), x)
        plan = dataclasses.replace(plan, center=center, standardize=scale, n_samples=rows.count)
        return fit_rows(
            rows, plan, functools.partial(refuse_non_finite, x, rows.weights, data.names)
        )


@opaque
def fit_transform(
    x: Any, n_components: int | float | str | None = None, **options: Any
) -> tuple[Model, Any]:
    """The model that `fit` gives with these arguments, and the scores of `x`."""
    model = fit(x, n_components, **options)
    # A row of weight 0 may hold anything, and then scores NaN.
    return model, model._transform(x, None, check=options.get("weights") is None)


@opaque
def whiten(
    x: Any,
    method: str = "zca",
    *,
    eps: float = 0,
    n_components: int | float | str | None = None,
    feature_axis: FeatureAxis = None,
    weights: Any = None,
) -> Any:
    """Whiten `x` with its own statistics, differentiably.

    Args:
        x: Samples by features, (n, d), as in `fit`.
        method: "zca" keeps the features, and "pca" gives one column for each component.
        eps: Added to each variance. With 0, a direction of no variance whitens to 0.
        n_components: As in `fit`. The other directions are dropped.
        feature_axis: As in `fit`.
        weights: As in `fit`. A row of weight 0 is whitened too, but does not count.

    Returns:
        The white rows, in x's library, dtype and layout.
    """
    model = fit(x, n_components, feature_axis=feature_axis, weights=weights)
    return model.whitening(method, eps)._transform(x, None, check=weights is None)
