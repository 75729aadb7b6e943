"""Data so small that the number of calls matters more than the arithmetic.

It is fitted whole and in float64, as the textbook does it. The rounding then has a bound that takes
no work to find: a sum of n products is off by at most n roundings of its terms' sizes. Where that
bound is not enough, tiny data gets an SVD, and the rest goes through the pipeline after all.
"""

import dataclasses

from anypca import _tuning
from anypca._backend import Array, DType, backend_of, step
from anypca._contract import FLOAT64_EPSILON
from anypca._data.rows import Rows, subtract
from anypca._fitting.finish import model_of
from anypca._fitting.plan import Plan
from anypca._linalg.basics import diagonal, nonzero, root, split_at_float32, two_floats
from anypca._linalg.eigen import LAPACK_ERROR, eigh, squared_svd, sunk
from anypca._model.model import Model, gradient_placeholders
from anypca._model.signs import leading_signs

# Sums of squares in this range have neither overflowed nor lost digits to underflow.
_LEAST_SQUARES, _MOST_SQUARES = 1e-250, 1e250


@dataclasses.dataclass(frozen=True)
class _Job:
    method: str
    count: int
    rank: int
    center: bool
    standardize: bool
    ddof: float
    tol: float
    dtype: DType  # That of the model.


def fit_small(rows: Rows, plan: Plan) -> Model | None:
    """The model, or None if this route is not for these rows or cannot vouch for its result."""
    for method in _methods(rows, plan):
        job = _Job(
            method=method,
            count=plan.goal.count,
            rank=plan.goal.rank,
            center=plan.center,
            standardize=plan.standardize,
            ddof=plan.request.ddof,
            tol=plan.goal.tolerance.relative,
            dtype=rows.dtype,
        )
        arrays, is_right = _attempt(rows.x, job)
        if rows.ops.holds(is_right):
            return model_of(arrays, method, plan)
    return None


def _methods(rows: Rows, plan: Plan) -> list[str]:
    """The methods to try, in order."""
    n, d = rows.shape[-2:]
    work = n * d * min(n, d)
    if work > _tuning.SMALL_WORK or not rows.ops.has_float64 or not _is_plain(rows, plan):
        return []
    product = "covariance" if d <= n else "gram"
    if work > _tuning.TINY_WORK:
        return [product]
    # The last value of a table is often too small for a product.
    return ["svd"] if plan.goal.count == plan.goal.rank else [product, "svd"]


def _is_plain(rows: Rows, plan: Plan) -> bool:
    """Whether this is one dense, unweighted problem, and a count within its rank is wanted."""
    goal = plan.goal
    return (
        len(rows.shape) == 2
        and rows.filled is None
        and rows.weights is None
        and isinstance(plan.center, bool)
        and isinstance(plan.standardize, bool)
        and plan.request.solver == "auto"
        and goal.fraction is None
        and goal.nulls == 0
    )


@step
def _attempt(x: Array, job: _Job) -> tuple[dict[str, Array], Array]:
    """The model's arrays, and whether they are right."""
    ops = backend_of(x)
    arrays, is_right = ops.in_float64(_fit, x, job)
    arrays = {name: ops.cast(array, job.dtype) for name, array in arrays.items()}
    return arrays | gradient_placeholders(arrays["components"]), is_right


def _fit(x: Array, job: _Job) -> tuple[dict[str, Array], Array]:
    ops, (n, d), count = backend_of(x), x.shape, job.count
    xp = ops.xp
    matrix, mean, remainder = _centred(x, job)
    scale, is_right = xp.ones_like(mean), True
    if job.standardize:
        squares = ops.column_dots(matrix, matrix)[0, :]
        is_right = xp.all(_is_in_range(squares))
        scale = nonzero(xp.sqrt(squares / (n - job.ddof)))
        matrix = matrix / scale

    values, vectors, squares = _SOLVERS[job.method](matrix, job)
    total = xp.sum(squares)
    is_right = _is_in_range(total) & is_right
    if job.method != "svd":
        # The first value that is not kept is judged too, for the sake of the leftover.
        least = xp.min(abs(values[: min(count + 1, job.rank)]))
        error = max(n, d) * FLOAT64_EPSILON / 2 + LAPACK_ERROR
        is_right = is_right & (least > error / job.tol * total)

    roots = root(values)
    sizes = xp.sqrt(squares + n * (mean / scale) ** 2) / nonzero(roots[0])
    arrays = {
        "components": leading_signs(vectors) * vectors,
        "singular_values": roots[:count],
        "total_norm": xp.sqrt(total)[...],
        "leftover_norm": xp.sqrt(xp.sum(roots[count : job.rank] ** 2))[...],
        "column_sizes": xp.where(squares > 0, sizes, 1.0),
        "mean": mean,
        "mean_remainder": remainder,
        "scale": scale,
    }
    return arrays, is_right


def _centred(x: Array, job: _Job) -> tuple[Array, Array, Array]:
    """The centred rows in float64, and their mean as two floats of the model's dtype."""
    ops = backend_of(x)
    wide = ops.cast(x, ops.wide)
    if not job.center:
        return wide, ops.xp.zeros_like(wide[0, :]), ops.xp.zeros_like(wide[0, :])
    mean = _mean(wide)
    if job.dtype != ops.wide:
        wide -= mean
        return wide, *split_at_float32(mean)
    # With no digits to spare, the mean's own rounding takes a second round.
    matrix = subtract(x, mean)
    rest = _mean(matrix)
    matrix -= rest
    return matrix, *two_floats(mean, rest)


def _mean(matrix: Array) -> Array:
    """Exact for a constant column of few digits, even where a compiler divides by multiplying."""
    ops, n, first = backend_of(matrix), matrix.shape[0], matrix[0, :]
    sums = ops.column_sums(matrix)[0, :]
    return ops.xp.where(sums == n * first, first, sums / n)


def _is_in_range(squares: Array) -> Array:
    return (squares > _LEAST_SQUARES) & (squares < _MOST_SQUARES)


# Each solver gives all the eigenvalues of XᵀX, the vectors that are wanted, and its diagonal.


def _covariance(matrix: Array, job: _Job) -> tuple[Array, Array, Array]:
    ops = backend_of(matrix)
    products = ops.gram(matrix)
    values, vectors = eigh(ops.finite(sunk(products)[0]))
    return values, vectors[: job.count, :], diagonal(products)


def _gram(matrix: Array, job: _Job) -> tuple[Array, Array, Array]:
    ops = backend_of(matrix)
    values, left = eigh(ops.finite(ops.gram(matrix.mT)))
    roots = nonzero(root(values[: job.count, None]))
    vectors = ops.matmul(left[: job.count, :] / roots, matrix)
    return values, vectors, ops.column_dots(matrix, matrix)[0, :]


def _svd(matrix: Array, job: _Job) -> tuple[Array, Array, Array]:
    ops = backend_of(matrix)
    factor = ops.triangle(matrix, has_spare_digits=job.dtype != ops.wide)
    values, vectors = squared_svd(ops.finite(factor))
    return values, vectors[: job.count, :], ops.column_dots(matrix, matrix)[0, :]


_SOLVERS = {"covariance": _covariance, "gram": _gram, "svd": _svd}
