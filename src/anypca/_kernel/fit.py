"""`fit_kernel`."""

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from anypca._backend import Array, backend_of, is_array, map_arrays, opaque, step
from anypca._contract import Tolerance, check_matrix_size
from anypca._data.rows import Rows, subtract
from anypca._data.statistics import Statistics, statistics_about
from anypca._fitting.pipeline import checked_statistics
from anypca._input.axes import is_integer
from anypca._input.data import Data, check_row_count
from anypca._input.digits import has_long_digits
from anypca._input.features import FeatureAxis
from anypca._input.finite import refuse_non_finite
from anypca._input.request import Request, check_choice, check_number
from anypca._input.weights import check_count
from anypca._kernel import exact, nystrom, precision
from anypca._kernel.expansion import Expansion
from anypca._kernel.functions import KERNELS, WITH_GAMMA, Kernel
from anypca._kernel.model import KernelModel
from anypca._linalg.basics import hypot, length, nonzero, root
from anypca._model.signs import leading_signs
from anypca._model.spectrum import solver_code
from anypca._solvers.problem import Goal

_TYPICAL_ROUNDING = 1 / 4  # Of the step between floats.
_MOST_DENSE_ENTRIES = 2**28  # Of sparse input.
_PRODUCT_ROWS = 512


@opaque
def fit_kernel(
    x: Any,
    n_components: int | float | None = None,
    *,
    kernel: str | Callable[[Any, Any], Any] = "rbf",
    gamma: Any = None,
    degree: float = 3,
    coef0: float = 1,
    landmarks: int | None = None,
    ddof: float = 1,
    feature_axis: FeatureAxis = None,
    tol: float | None = None,
    seed: int = 0,
) -> KernelModel:
    """Find the principal components of `x` in a kernel's feature space.

    Float32 data is fitted in float32, unless that would lose digits of a wanted component. The fit
    and its `transform` then work in float64, and still return float32.

    Args:
        x: Samples by features, (n, d), or the (n, n) kernel matrix if that is "precomputed".
        n_components: A count, a fraction of the trace, or None for all.
        kernel: "rbf", "poly", "cosine", "linear", "sigmoid", "laplacian", "precomputed", or a
            symmetric function from blocks of rows, (p, d) and (q, d), to their (p, q) matrix.
        gamma: The coefficient of the rbf, laplacian, poly and sigmoid kernels. It may be an array
            that carries a gradient. The default follows the data, so that its units do not matter.
        degree: The power of the poly kernel, (gamma·a·b + coef0)^degree.
        coef0: The constant of that and of the sigmoid kernel, tanh(gamma·a·b + coef0).
        landmarks: Approximate the kernel matrix from this many rows, in time linear in n.
        ddof: Variances are eigenvalues over `n - ddof`.
        feature_axis: The axis of features, several axes, or their names in an xarray. All the
            other axes are pooled as samples.
        tol: The relative error allowed in each variance: 1e-4 in float32 and 1e-8 in float64.
        seed: That of the iteration's start and of the landmarks.

    Returns:
        The model, in the library, device and precision of `x`.

    Raises:
        ValueError: If `x` or the kernel matrix is not finite, or the matrix is not symmetric.
            Under tracing, also if float32 data comes with a function that cannot work in float64.
        MemoryError: Before any work, if an exact fit would be too large.

    Examples:
        >>> x = np.random.default_rng(0).normal(size=(200, 5))
        >>> fit_kernel(x, 2, kernel="rbf").transform(x[:10]).shape
        (10, 2)
    """
    data = Data(x)
    request = Request(n_components, "auto", ddof, tol, seed, data.features(feature_axis))
    x, ops, dtype = data.samples(feature_axis), data.ops, data.precision
    n, d = math.prod(x.shape[:-1]), x.shape[-1]
    check_row_count(n, data.array.shape)
    check_count(n, ddof, is_weighted=False)
    gamma = float(gamma) if isinstance(gamma, np.number) else gamma
    _check_kernel(kernel, gamma, degree, coef0)
    _check_job(data, request, kernel, landmarks, n)
    limit = int(min(landmarks or n, n))
    count = limit if request.fraction or n_components is None else request.count(n, "n")
    if landmarks is None:
        exact.check_size(n, 1 if request.fraction else count)
    tolerance = Tolerance.of_fit(tol, ops.epsilon(dtype), 1)
    goal = Goal(count=count, fraction=request.fraction, tolerance=tolerance, seed=int(seed))

    def fit_in_precision(
        similarity: Kernel, columns: Statistics, x: Array
    ) -> tuple[KernelModel, Array]:
        """The model in the precision of `similarity`, and whether float32 is too coarse."""
        if landmarks is None:
            rows, expansion, solver = _fit_all_rows(similarity, x, goal)
        else:
            rows, expansion = nystrom.solve(similarity, x, limit, goal)
            solver = "nystrom"
        model = KernelModel(
            **_arrays(expansion, similarity, x, columns),
            similarity=similarity,
            rows=rows,
            given_gamma=None if is_array(gamma) or kernel not in WITH_GAMMA else gamma,
            count=float(n),
            ddof=request.ddof,
            solver_code=solver_code(solver),
            max_components=float(limit),
            floor=Tolerance.of_fit(tol, similarity.ops.epsilon(similarity.unit.dtype), 1).floor,
            features=request.features,
        )
        # Centring makes the last of n components null, in any precision.
        resolutions = expansion.resolutions[: min(model.n_components, n - 1)]
        return model, expansion._replace(resolutions=resolutions).needs_float64

    with ops.session(), ops.working_on(4 * n * limit):
        x = ops.xp.reshape(x.dense() if data.is_sparse else x, (n, d))
        columns = _survey(x, dtype, functools.partial(refuse_non_finite, x, None, data.names))
        _check_digits(data, columns, tolerance.relative)
        if ops.is_traced(ops.stop_gradient(columns.mean)):
            request.check_fixed_count("under tracing")
        similarity = Kernel(
            function=kernel,
            origin=ops.stop_gradient(columns.mean),
            unit=_unit(kernel, gamma, x, columns, request.ddof),
            degree=int(degree) if degree == int(degree) else float(degree),
            coef0=float(coef0),
        ).measured(x)
        wants_all = count == limit and not request.fraction
        model = precision.resolved(fit_in_precision, similarity.hoisted(x), columns, x, wants_all)
        return model._replace(similarity=similarity)  # With the user's own function.


def _check_kernel(kernel: Any, gamma: Any, degree: float, coef0: float) -> None:
    if not callable(kernel):
        check_choice("kernel", kernel, KERNELS)
    if not is_array(gamma):
        check_number("gamma", 0 if gamma is None else gamma, least=0)
    elif not backend_of(gamma).is_traced(gamma):
        check_number("gamma", backend_of(gamma).to_numpy(gamma).item(), least=0)
    check_number("degree", degree, least=0)
    check_number("coef0", coef0)


def _check_job(data: Data, request: Request, kernel: Any, landmarks: int | None, n: int) -> None:
    shape = tuple(data.array.shape)
    if data.is_lazy:
        raise TypeError("kernel PCA of a Dask array is not supported; fit it to a computed sample")
    if data.is_sparse and math.prod(shape) > _MOST_DENSE_ENTRIES:
        raise MemoryError(
            f"kernel PCA makes sparse rows dense, and {shape} is past the limit of "
            f"{_MOST_DENSE_ENTRIES:,} entries; reduce the features with anypca.fit first"
        )
    if request.rule:
        raise ValueError(
            f"n_components={request.rule!r} is for plain PCA; pass a count, a fraction or None"
        )
    if kernel == "precomputed" and shape != (n, n):
        raise ValueError(f"a precomputed kernel matrix must be (n, n), but has shape {shape}")
    if landmarks is None:
        return
    if not is_integer(landmarks) or landmarks < 1:
        raise ValueError(f"landmarks must be a count of at least 1 or None, but is {landmarks!r}")
    if kernel == "precomputed":
        raise ValueError(
            "landmarks avoid computing the kernel matrix; drop them if it is precomputed"
        )
    check_matrix_size(min(landmarks, n), "use fewer landmarks")


def _survey(x: Array, dtype: Any, refuse: Callable[[], None]) -> Statistics:
    rows = Rows.of(x, None, dtype)
    rough = checked_statistics(map_arrays(rows.ops.stop_gradient, rows), None, False, refuse)
    # Measured again from the mean, the statistics have all their digits, and their gradients.
    return step(statistics_about)(rows, rough.mean, nonzero(rough.spread))


def _check_digits(data: Data, columns: Statistics, tol: float) -> None:
    """A kernel takes its rows as floats, which would lose the differences of very long integers."""
    ops = data.ops
    if not has_long_digits(ops, data.array.dtype):
        return
    steps = ops.epsilon(columns.mean.dtype) * abs(columns.mean)
    is_unseen = _TYPICAL_ROUNDING * steps < tol * columns.spread
    is_kept = (steps <= 1) | (columns.spread == 0) | is_unseen
    if ops.holds(is_kept) is False:
        i = int(np.argmin(ops.to_numpy(is_kept)))
        raise ValueError(
            f"column {data.names[i] if data.names else i!r} holds integers with more digits than "
            "the floats that a kernel takes; subtract its first value"
        )


def _unit(kernel: Any, gamma: Any, x: Array, columns: Statistics, ddof: float) -> Array:
    """The length that the rows are divided by: 1/gamma for laplacian, and otherwise 1/√gamma."""
    ops, one = columns.ops, columns.ops.xp.ones_like(columns.mean[:, :1])
    if gamma is None or kernel not in WITH_GAMMA:
        return one if callable(kernel) else _typical_length(columns, x, kernel, ddof)
    power = -1 if kernel == "laplacian" else -0.5
    if is_array(gamma):
        return one * ops.adopt(gamma, backend_of(gamma), one.dtype) ** power
    return one * (gamma**power if gamma else math.inf)


@step
def _typical_length(columns: Statistics, x: Array, kernel: str, ddof: float) -> Array:
    ops, (n, d) = columns.ops, x.shape
    if kernel in ("poly", "sigmoid"):
        return nonzero(length(hypot(columns.mean, columns.spread)))
    if kernel != "laplacian":
        return nonzero(length(columns.spread) * (n / (n - ddof)) ** 0.5)

    def distances(block: Array) -> Array:
        return ops.column_sums(abs(subtract(block, columns.mean) - columns.remainder) / n)

    total = ops.reduce_blocks(distances, [x], ops.block_rows(8 * d))
    return nonzero(ops.xp.sum(total, axis=-1, keepdims=True))


def _fit_all_rows(kernel: Kernel, x: Array, goal: Goal) -> tuple[Array | None, Expansion, str]:
    x = kernel.ops.cast(x, kernel.unit.dtype)
    if kernel.function == "precomputed":
        return None, *exact.solve(kernel, x, goal)
    rows = kernel.ops.copy(x)
    return rows, *exact.solve(kernel, rows, goal)


@step
def _arrays(expansion: Expansion, kernel: Kernel, x: Array, columns: Statistics) -> dict[str, Any]:
    ops = expansion.ops
    # The linear kernel alone has units, which were divided out.
    size = kernel.unit[0, 0] if kernel.function == "linear" else 1.0
    # A kernel may turn NaN into a finite number. Under tracing, the last term keeps it in sight.
    signs = leading_signs(expansion.scores.mT) + 0 * ops.stop_gradient(length(columns.spread))
    scores = expansion.scores * signs.mT
    slopes = None
    if kernel.function != "precomputed":
        sums = ops.reduce_blocks(
            lambda block, z: ops.inner(z, subtract(block, columns.mean)),
            [x, scores / nonzero(expansion.roots) ** 2],
            ops.block_rows(8 * x.shape[1], least=_PRODUCT_ROWS),
        )
        slopes = sums / size
    return {
        "singular_values": size * expansion.roots * abs(signs[:, 0]),
        "total_norm": size * root(expansion.trace),
        "trace_left_out": expansion.left_out,
        "scores": size * scores,
        "coefficients": size * signs * expansion.coefficients,
        "shift": size * signs.mT * expansion.shift,
        "centre": expansion.centre,
        "slopes": slopes,
        "mean": columns.mean[0, :],
        "mean_remainder": ops.xp.reshape(columns.remainder, (-1,)),
        "scale": ops.xp.ones_like(columns.mean[0, :]),
    }
