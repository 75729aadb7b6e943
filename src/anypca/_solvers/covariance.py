"""The eigenvectors of XᵀX: one symmetric product, judged, and refined if it falls short."""

import functools

from anypca._backend import Array, backend_of, step
from anypca._contract import Tolerance
from anypca._linalg import chebyshev
from anypca._linalg.basics import diagonal, nonzero
from anypca._linalg.dense import eigh, graded_eigh, rounding_in
from anypca._solvers import randomized
from anypca._solvers.problem import Goal, Solution, exact_solution, leading_part
from anypca._view.base import View


def solve(view: View, goal: Goal) -> Solution:
    scatter, squares = view.scatter()
    quick = solve_scatter(scatter, squares, goal)
    if not goal.may_refine:
        return quick
    return view.ops.unless(quick.accurate, lambda: quick, lambda: _refine(view, scatter, goal))


def solve_scatter(scatter: Array, squares: Array, goal: Goal) -> Solution:
    """Decompose XᵀX, given its diagonal `squares` summed apart, and judge the result."""
    values, vectors, count = _leading_pairs(scatter, goal) or _all_pairs(scatter, goal)
    return _judge(scatter, squares, values, vectors, count, goal.tolerance)


def _all_pairs(scatter: Array, goal: Goal) -> tuple[Array, Array, int]:
    values, vectors = eigh(scatter)
    return values, vectors, goal.count_among(values)


def _leading_pairs(scatter: Array, goal: Goal) -> tuple[Array, Array, int] | None:
    """Only the pairs wanted, where they are few enough for that to be quicker."""
    ops = backend_of(scatter)
    most = most_leading(scatter.shape[-1])
    if ops.on_gpu or ops.compiles or ops.wide == ops.xp.float32 or scatter.ndim > 2:
        return None
    if not most or (goal.fraction is None and goal.count > most) or ops.is_traced(scatter):
        return None
    # Squaring the tolerance makes the directions, and not only the variances, right to it.
    tolerance = Tolerance(relative=goal.tolerance.relative**2, rounding=64 * ops.epsilon(ops.wide))
    iterate = functools.partial(chebyshev.leading_eigenpairs, scatter)
    ritz, count = randomized.search(
        iterate, ops.cast(scatter[:1, :], ops.wide), goal, tolerance, most
    )
    return (ritz.values, ritz.vectors, count) if count and ops.holds(ritz.converged) else None


def most_leading(size: int) -> int:
    return size // 6 if size >= 512 else 0


@step
def _judge(
    scatter: Array, squares: Array, values: Array, vectors: Array, count: int, tolerance: Tolerance
) -> Solution:
    """Bound what rounding in XᵀX, which follows each column's own size, did to its eigenvalues."""
    ops, size = backend_of(scatter), scatter.shape[-1]
    xp, dtype = ops.xp, scatter.dtype
    solution = leading_part(values, vectors, count, dtype)
    kept, is_whole = solution.vectors, values.shape[-1] == size
    doubt = rounding_in(scatter, squares)
    errors = xp.sum(kept**2 * doubt[..., None, :], axis=-1)
    if dtype == ops.wide:
        errors = errors + _eigh_errors(scatter, values, vectors, count, is_whole)
    slack = tolerance.slack(solution.values)
    accurate = xp.all(errors <= slack, axis=-1)

    if count < size:
        # Nor may a discarded direction have been pushed below a kept one. On those directions,
        # diag(doubt) is at most `room`, plus the trace of whatever exceeds `room`.
        gap = ops.cast(values[..., count - 1 : count] - values[..., count : count + 1], dtype)
        room = (gap + slack[..., -1:]) / 2
        outside = abs(1 - xp.sum(kept**2, axis=-2))
        excess = xp.sum(xp.where(doubt > room, doubt - room, 0.0) * outside, axis=-1)
        accurate = accurate & (excess <= room[..., 0])
    if not is_whole:
        rest = xp.sum(ops.cast(diagonal(scatter), values.dtype)) - xp.sum(values[:count])
        solution = solution._replace(leftover=ops.cast(rest, dtype)[None])
    return solution._replace(accurate=accurate)


def _eigh_errors(
    scatter: Array, values: Array, vectors: Array, count: int, is_whole: bool
) -> Array:
    """What the departure of VᵀCV from a diagonal implies for the kept eigenvalues."""
    ops = backend_of(scatter)
    xp = ops.xp
    if not is_whole:
        return 64 * ops.epsilon(scatter.dtype)
    kept = values[..., :count, None]
    images = ops.matmul(vectors[..., :count, :], scatter)
    departure = abs(
        ops.matmul(images, vectors.mT) - kept * ops.eye(values.shape[-1], kept.dtype)[:count, :]
    )
    gaps = abs(kept - values[..., None, :])
    return xp.sum(departure * (departure / nonzero(xp.maximum(gaps, departure))), axis=-1)


def _refine(view: View, scatter: Array, goal: Goal) -> Solution:
    """One more pass, with no branches, that is as accurate as an SVD."""
    ops = view.ops
    if view.dtype != ops.wide and not ops.on_gpu:
        # float32 data, squared, fits in float64. On most GPUs that would be very slow.
        values, vectors = eigh(view.widened().scatter()[0])
    else:
        # Rotated by the rough eigenvectors, each column's rounding is in scale with its variance.
        rough = _rough_basis(scatter)
        values, vectors = _rotate_back(view.rotated_scatter(rough), rough)
    return exact_solution(values, vectors, goal, view.dtype)


@step
def _rough_basis(scatter: Array) -> Array:
    return backend_of(scatter).cast(eigh(scatter)[1], scatter.dtype)


@step
def _rotate_back(rotated: Array, rough: Array) -> tuple[Array, Array]:
    ops = backend_of(rough)
    values, vectors = graded_eigh(rotated)
    return values, ops.matmul(ops.cast(vectors, rough.dtype), rough)
