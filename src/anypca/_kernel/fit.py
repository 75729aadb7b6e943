"""`fit_kernel`."""

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from anypca._backend import Array, backend_of, is_array, map_arrays, opaque, step
from anypca._contract import Tolerance, check_matrix_size, warn_unless
from anypca._data.rows import Rows, subtract
from anypca._data.statistics import Statistics, statistics_about
from anypca._fitting.finish import leading_signs
from anypca._fitting.pipeline import checked_statistics
from anypca._input.data import Data, check_row_count, is_integer
from anypca._input.finite import refuse_non_finite
from anypca._input.request import Request, check_choice, check_number
from anypca._input.weights import check_count
from anypca._kernel import exact, nystrom
from anypca._kernel.expansion import Expansion
from anypca._kernel.functions import KERNELS, WITH_GAMMA, Kernel
from anypca._kernel.model import KernelModel
from anypca._linalg.basics import hypot, length, nonzero, root
from anypca._model.spectrum import solver_code
from anypca._solvers.problem import Goal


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
    feature_axis: int | None = None,
    tol: float | None = None,
    seed: int = 0,
) -> KernelModel:
    """Find the principal components of `x` in a kernel's feature space.

    Args:
        x: Dense samples by features, or the (n, n) kernel matrix if that is "precomputed".
        n_components: A count, a fraction of the trace, or None for all.
        kernel: "rbf", "poly", "cosine", "linear", "sigmoid", "laplacian", "precomputed", or a
            function from two blocks of rows to their kernel matrix.
        gamma, degree, coef0: As in scikit-learn, except that the default gamma follows the
            size of the data, so that its units do not matter.
        landmarks: Approximate the kernel matrix from this many rows, in time linear in n.
        ddof, feature_axis, tol, seed: As in `fit`.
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

    with ops.session(), ops.working_on(4 * n * limit):
        x = ops.xp.reshape(x.dense() if data.is_sparse else x, (n, d))
        columns = _survey(x, dtype, functools.partial(refuse_non_finite, x, None, data.names))
        if ops.is_traced(ops.stop_gradient(columns.mean)):
            request.check_fixed_count("under tracing")
        similarity = Kernel(
            function=kernel,
            origin=ops.stop_gradient(columns.mean),
            unit=_unit(kernel, gamma, x, columns, request.ddof),
            degree=int(degree) if degree == int(degree) else float(degree),
            coef0=float(coef0),
        ).measured(x)
        if landmarks is None:
            rows = None if kernel == "precomputed" else ops.copy(ops.cast(x, dtype))
            expansion, solver = _solve_exactly(
                similarity, ops.cast(x, dtype) if rows is None else rows, goal
            )
        else:
            frozen, x = map_arrays(ops.stop_gradient, (similarity, x))
            rows = nystrom.choose_landmarks(frozen, x, limit, goal.seed)
            _check_finite(frozen.diagonal(rows))
            expansion, solver = nystrom.solve(frozen, x, rows, goal), "nystrom"
        return KernelModel(
            **_arrays(expansion, similarity, x, columns),
            similarity=similarity,
            rows=rows,
            given_gamma=None if is_array(gamma) or kernel not in WITH_GAMMA else gamma,
            count=float(n),
            ddof=request.ddof,
            solver_code=solver_code(solver),
            max_components=float(limit),
            floor=tolerance.floor,
            features=request.features,
        )


def _check_kernel(kernel: Any, gamma: Any, degree: float, coef0: float) -> None:
    if not callable(kernel):
        check_choice("kernel", kernel, KERNELS)
    if gamma is not None and (not is_array(gamma) or not backend_of(gamma).is_traced(gamma)):
        check_number(
            "gamma", backend_of(gamma).to_numpy(gamma).item() if is_array(gamma) else gamma, least=0
        )
    check_number("degree", degree, least=0)
    check_number("coef0", coef0)


def _check_job(data: Data, request: Request, kernel: Any, landmarks: int | None, n: int) -> None:
    shape = tuple(data.array.shape)
    if data.is_lazy:
        raise TypeError("kernel PCA of a Dask array is not supported; fit it to a computed sample")
    if data.is_sparse and math.prod(shape) > 2**28:
        raise MemoryError(
            f"kernel PCA makes sparse rows dense, and {shape} is past the limit of {2**28:,} "
            "entries; reduce the features with anypca.fit first"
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


def _solve_exactly(kernel: Kernel, x: Array, goal: Goal) -> tuple[Expansion, str]:
    ops, solvers = kernel.ops, []

    def route(solve: Callable[..., Any]) -> Callable[..., Expansion]:
        def run(x: Array, origin: Array, unit: Array) -> Expansion:
            operator = exact.operator_of(kernel._replace(origin=origin, unit=unit), x)
            _check_finite(operator.means)
            if ops.holds(operator.asymmetry < 1e-3) is False:
                raise ValueError("the kernel matrix is not symmetric: k(a, b) must equal k(b, a)")
            expansion, solver, converged = solve(operator, goal)
            if converged is not None:
                warn_unless(converged, "kernel PCA", "try a larger tol")
            solvers.append(solver)
            return expansion

        return run

    inputs = (x, kernel.origin, kernel.unit)
    # A kernel function may have parameters of its own.
    probe = kernel.against(x[:1, :])(x[:1, :]) if callable(kernel.function) else None
    if any(map(ops.may_differentiate, (*inputs, probe))):
        expansion = ops.differentiable(
            route(exact.solve), route(exact.solve_with_gradient), *inputs
        )
    else:
        expansion = route(exact.solve)(*inputs)
    return expansion, solvers[0]


def _check_finite(values: Array) -> None:
    ops = backend_of(values)
    if ops.holds(ops.xp.isfinite(values)) is False:
        raise ValueError(
            "the kernel matrix contains NaN or infinity; check the kernel's parameters, or scale x"
        )


@step
def _arrays(expansion: Expansion, kernel: Kernel, x: Array, columns: Statistics) -> dict[str, Any]:
    ops = expansion.ops
    # The linear kernel alone has units, which were divided out.
    size = kernel.unit[0, 0] if kernel.function == "linear" else 1.0
    signs = leading_signs(expansion.scores.mT) + 0 * ops.stop_gradient(length(columns.spread))
    scores, slopes = expansion.scores * signs.mT, None
    if kernel.function != "precomputed":
        sums = ops.reduce_blocks(
            lambda block, z: ops.inner(z, subtract(block, columns.mean)),
            [x, scores / nonzero(expansion.roots) ** 2],
            ops.block_rows(8 * x.shape[1], least=512),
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
