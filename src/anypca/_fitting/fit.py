"""`fit`, and the calls that fit and transform at once."""

import dataclasses
import functools
import math
from typing import Any

from anypca._backend import Array, opaque
from anypca._data.pooled import as_rows
from anypca._data.rows import Rows, Source
from anypca._fitting.em import fit_em
from anypca._fitting.in_memory import fit_complete
from anypca._fitting.lazy import lazy_source, refuse_non_finite_in
from anypca._fitting.parallel import parallel_count
from anypca._fitting.plan import Plan, make_plan
from anypca._input.data import Data, check_row_count
from anypca._input.features import FeatureAxis
from anypca._input.finite import refuse_non_finite
from anypca._input.missing import unmasked, without_incomplete_rows
from anypca._input.request import MISSING, ArrayLike, ComponentCount, Request, check_choice
from anypca._input.weights import Weights, check_same_index, read_weights
from anypca._model.model import Model
from anypca._solvers.choice import check_size


@opaque
def fit(
    x: ArrayLike,
    n_components: ComponentCount = None,
    *,
    solver: str = "auto",
    center: bool | ArrayLike = True,
    standardize: bool | ArrayLike = False,
    weights: ArrayLike | None = None,
    missing: str = "raise",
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
            "mle" for Minka's rule; "parallel" for Horn's; or None for min(n, d). "parallel" keeps
            the leading components, and one at least, whose variances are above the 95th
            percentile of those with each column shuffled. It makes shuffled copies of `x`, which
            must be dense and in memory, with `center=True` and no weights but 0 and 1.
        solver: "auto" takes the quickest route that meets `tol`. "covariance", "svd", "gram"
            and "randomized" force a method, and warn if it falls short.
        center: Whether to subtract the mean, or (d,) values to subtract.
        standardize: Whether to divide each feature by its root mean square about the centre, and
            a constant one by 1; or (d,) divisors.
        weights: Counts, the same as repeating rows, in x's shape without the feature axis. n is
            their sum, so proportions need `ddof=0`. Rows of weight 0 are ignored, whatever they
            hold.
        missing: What to do about NaN, a frame's nulls and a NumPy masked array's masked entries.
            "raise" refuses them. "drop" leaves out the rows that have any. "em" gives
            the PCA of the covariance that is expected of the complete data, under a factor model
            of the entries that are there. That model, which also fills the holes, does not depend
            on the features' units. "em" needs a count and a dense `x`, and does not work with
            stacks, gradients or tracing. The model remembers the choice. Infinity is always an
            error.
        ddof: Variances, including those that `standardize` takes, divide by n - ddof.
        feature_axis: The axis of features, or several that together are the features. All
            others are pooled as samples. For an xarray, names of dimensions will do.
        stacked: Whether `x` is (..., n, d), a stack of independent problems.
        tol: The relative error allowed in each variance: by default 1e-4 in float32 and 1e-8
            in float64. Where "em" has holes to fill, it is 1e-4 in both, and its rounds stop
            when one adds less than this to the log-likelihood of the average entry.
        seed: For random starts and shuffles. Global random state is neither read nor changed.

    Returns:
        The model, with `components` of shape (k, d), or (..., k, d) for a stack. It is in float32
        for data of at most that precision, and otherwise in float64 if the device has it.

    Raises:
        ValueError: If an argument is out of range, or `x` holds a value that is refused.
        TypeError: If `x` is not real numbers in a supported container.
        MemoryError: If the job needs a matrix of more than 16,384 × 16,384.

    Examples:
        >>> x = np.random.default_rng(0).normal(size=(100, 5))
        >>> anypca.fit(x, 2, standardize=True).components.shape
        (2, 5)
    """
    check_choice("missing", missing, MISSING)
    data = Data(unmasked(x, missing), stays_on_disk=not stacked)
    x, ops, dtype = data.samples(feature_axis, stacked), data.ops, data.precision
    features = dataclasses.replace(data.features(feature_axis, stacked), missing=missing)
    request = Request(n_components, solver, ddof, tol, seed, features, center, standardize)
    stack = tuple(x.shape[:-2]) if stacked else ()
    n, d = math.prod(x.shape[len(stack) : -1]), x.shape[-1]
    check_row_count(n, data.array.shape)
    check_same_index(data, weights)
    _check_combination(request, data, bool(stack))

    with ops.session(), ops.working_on(0 if data.is_lazy else 4 * math.prod(x.shape)):
        read = read_weights(weights, tuple(x.shape[:-1]), stack, ops, dtype)
        if x.ndim > 2 and not (stack or data.is_lazy):
            x = as_rows(x)
        if missing == "drop":
            read = _drop_rows(_source(data, x, read), read)
        source = _source(data, x, read)
        refuse = functools.partial(_refuse, source, data, missing)
        if request.rule == "parallel":
            assert isinstance(source, Rows)
            request = dataclasses.replace(request, n_components=None)
            plan = _beside(source, make_plan(request, read, (*stack, n, d), ops, dtype))
            count = parallel_count(source, plan, refuse)
            request = dataclasses.replace(request, n_components=count)
        plan = _beside(source, make_plan(request, read, (*stack, n, d), ops, dtype))
        check_size(solver, n, d, 1 if request.fraction else plan.n_components)
        if missing == "em":
            return fit_em(source, plan, refuse)
        return fit_complete(source, plan, refuse)


def _check_combination(request: Request, data: Data, is_stack: bool) -> None:
    if is_stack:
        request.check_fixed_count("for a stack")
        if data.is_lazy:
            raise TypeError("stacked=True is not supported for a Dask array; fit each problem")
        if request.features.missing == "em":
            raise ValueError("missing='em' is not possible for a stack; fit each problem")
    if data.is_sparse or data.is_lazy:
        request.refuse_parallel("for data that is sparse, or is not in memory")


def _source(data: Data, x: Array, weights: Weights) -> Source:
    if data.is_lazy:
        return lazy_source(x, weights.values, data.precision)
    rows = Rows(x=x, weights=weights.values, count=weights.count, dtype=data.precision)
    return data.ops.beside(rows, x)


def _beside(source: Source, plan: Plan) -> Plan:
    """The plan with its arrays on the device of the rows."""
    if not isinstance(source, Rows):
        return plan
    center, scale = source.ops.beside((plan.center, plan.standardize), source.x)
    return dataclasses.replace(plan, center=center, standardize=scale, n_samples=source.count)


def _drop_rows(source: Source, weights: Weights) -> Weights:
    kept = without_incomplete_rows(source, weights)
    if kept is not weights and (kept.samples < 2 or kept.least == 0):
        raise ValueError(
            "missing='drop' leaves fewer than the 2 rows that PCA needs; "
            "drop the columns that have most holes, or use missing='em'"
        )
    return kept


def _refuse(source: Source, data: Data, missing: str) -> None:
    if isinstance(source, Rows):
        refuse_non_finite(source.x, source.weights, data.names, missing=missing)
    else:
        refuse_non_finite_in(source, missing)


@opaque
def fit_transform(
    x: ArrayLike, n_components: ComponentCount = None, **options: Any
) -> tuple[Model, ArrayLike]:
    """The model that `fit` gives with these arguments, and the scores of `x`.

    Args:
        x: Samples by features, (n, d), as in `fit`.
        n_components: As in `fit`.
        **options: The other arguments of `fit`.

    Returns:
        The model, and the scores, (n, k), laid out and labelled as `Model.transform` gives them.
        A row that `missing="drop"` left out scores NaN.

    Examples:
        >>> x = np.random.default_rng(0).normal(size=(100, 5))
        >>> model, scores = anypca.fit_transform(x, 2)
        >>> scores.shape
        (100, 2)
    """
    model = fit(x, n_components, **options)
    # A row of weight 0 may hold anything, and then scores NaN.
    return model, model._transform(x, None, check=options.get("weights") is None)


@opaque
def whiten(
    x: ArrayLike,
    method: str = "zca",
    *,
    eps: float = 0,
    n_components: ComponentCount = None,
    feature_axis: FeatureAxis = None,
    weights: ArrayLike | None = None,
) -> ArrayLike:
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
