"""`fit`, and the calls that fit and transform at once."""

import functools
import math
from typing import Any

from anypca._fitting.dense import fit_dense
from anypca._fitting.pipeline import fit_samples
from anypca._fitting.plan import make_plan
from anypca._input.data import Data, check_row_count
from anypca._input.features import FeatureAxis
from anypca._input.finite import refuse_non_finite
from anypca._input.request import Request
from anypca._input.weights import check_count, check_same_index, read_per_feature, read_weights
from anypca._model.model import Model
from anypca._solvers.choice import check_size
from anypca._view.dense import DenseSamples
from anypca._view.pooled import as_rows
from anypca._view.sparse import SparseSamples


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
        x: Samples by features, (n, d): a dense, sparse or Dask array, a frame, or nested lists.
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
    data = Data(x)
    x, ops, dtype = data.samples(feature_axis, stacked), data.ops, data.precision
    request = Request(n_components, solver, ddof, tol, seed, data.features(feature_axis, stacked))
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
        check_count(read.least, ddof, weights is not None)
        center = read_per_feature(center, "center", d, request.features, ops, dtype)
        standardize = read_per_feature(standardize, "standardize", d, request.features, ops, dtype)
        plan = make_plan(request, n, read.samples, d, ops.epsilon(dtype), center is True)
        check_size(solver, n, d, 1 if request.fraction else plan.count)

        if data.is_lazy:
            from anypca._fitting.dask import fit_dask

            return fit_dask(x, read.values, dtype, center, standardize, plan)
        rows = x if stack or x.ndim == 2 else as_rows(x)
        refuse = functools.partial(refuse_non_finite, rows, read.values, data.names)
        if data.is_sparse:
            sparse = SparseSamples(rows, read.values, float(read.count), dtype)
            return fit_samples(sparse, center, standardize, plan, refuse)
        weights, center, standardize = ops.beside((read.values, center, standardize), rows)
        count = ops.beside(read.count, rows)
        samples = DenseSamples(x=rows, weights=weights, count=count, dtype=dtype)
        return fit_dense(samples, center, standardize, plan, refuse)


def fit_transform(
    x: Any, n_components: int | float | str | None = None, **options: Any
) -> tuple[Model, Any]:
    """The model that `fit` gives with these arguments, and the scores of `x`."""
    model = fit(x, n_components, **options)
    # A row of weight 0 may hold anything, and then scores NaN.
    return model, model._transform(x, None, check=options.get("weights") is None)


def whiten(
    x: Any,
    method: str = "zca",
    *,
    eps: float = 0,
    n_components: int | float | str | None = None,
    feature_axis: FeatureAxis = None,
) -> Any:
    """Whiten `x` with its own statistics, differentiably. See `Model.whitening`."""
    return fit(x, n_components, feature_axis=feature_axis).whitening(method, eps).transform(x)
