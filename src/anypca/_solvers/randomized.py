"""Block Krylov iteration on XᵀX from a random start, until the tolerance is met."""

import functools
import math

from anypca._backend import Array, backend_of, map_arrays, step
from anypca._contract import MATRIX_LIMIT, Tolerance, check_matrix_size
from anypca._data.operator import Centred
from anypca._linalg import krylov
from anypca._linalg.basics import nonzero, root, squared_norms
from anypca._linalg.orthogonal import orthonormalise, random_basis
from anypca._linalg.spectrum import predict_count
from anypca._solvers import cost, covariance, gram
from anypca._solvers.problem import Goal, Solution

_MOST_COMPONENTS = MATRIX_LIMIT // 4  # The basis holds a few blocks.
_FEWEST_BLOCKS = 2  # A smaller space is searched all at once.
_SMALL_RESIDUAL = 0.1  # Beside its value.
# A direction is right only to about the root of its value's error. Twice the digits take twice
# the passes.
_TIGHTER, _LONGER = 1e-4, 2
_TRACE_ERROR = 1 / 4  # Of the floor: how far the sum of all the values is from 1.


def solve(
    operator: Centred, goal: Goal, patience: float = krylov.MOST_PASSES, most: int | None = None
) -> Solution:
    """Gives up after about `patience` passes, or if a fraction needs over `most` components."""
    solver = functools.partial(_solve, patience=patience, most=most)
    if cost.is_wide(*operator.shape[-2:]) and operator.source.has_columns:
        return gram.on_transpose(solver, operator, goal)
    return solver(operator, goal)


def iterate(
    product: krylov.Product,
    like: Array,
    goal: Goal,
    most: int,
    patience: float = krylov.MOST_PASSES,
    narrowest: float = math.inf,
) -> tuple[krylov.Ritz, int, Array]:
    """Leading eigenpairs of an operator on rows `like`, how many to keep, and if they converged.

    A product of fewer rows than `narrowest` would be little quicker.
    """
    size = like.shape[-1]

    if goal.needs_directions:
        tighter = goal.tolerance._replace(relative=_TIGHTER * goal.tolerance.relative)
        goal, patience = goal._replace(tolerance=tighter), _LONGER * patience

    def for_count(count: int, tolerance: Tolerance) -> tuple[krylov.Ritz, Array]:
        width = krylov.block_width(count, size)
        stride = krylov.narrow_width(count, size, narrowest)
        target = krylov.Target(
            count=count, tolerance=tolerance, is_semidefinite=tolerance.floor > 0
        )
        if stride < width:
            start, longer = random_basis(like, stride, goal.seed), cost.slowdown(stride, width)
            ritz, converged = krylov.leading_eigenpairs(product, start, target, longer * patience)
            if krylov.are_apart(ritz.values, count, stride):
                return ritz, converged
        start = random_basis(like, width, goal.seed)
        return krylov.leading_eigenpairs(product, start, target, patience)

    return goal.search(for_count, size, most)


def _solve(operator: Centred, goal: Goal, patience: float, most: int | None) -> Solution:
    ops, (*stack, n, size) = operator.ops, operator.shape
    if krylov.block_width(goal.first_count, size) * _FEWEST_BLOCKS > size:
        return covariance.solve(operator, goal._replace(may_change_method=True))
    goal = goal.with_nulls(size)
    is_limited = most is None and min(n, size) > MATRIX_LIMIT
    like = ops.xp.zeros((*stack, 1, size), dtype=operator.dtype, device=ops.device)
    limit = _MOST_COMPONENTS if is_limited else most or goal.count
    narrowest = cost.narrowest_block(operator.source)
    ritz, count, converged = iterate(operator.product, like, goal, limit, patience, narrowest)
    if is_limited and goal.fraction is not None:
        _check_fraction(ritz.values[:count], goal.fraction, min(n, size))
    solution = _solution(
        ritz,
        count,
        converged * 1.0 if ops.is_traced(converged) else float(converged),
        goal.tolerance,
    )
    solution = solution._replace(vectors=orthonormalise(solution.vectors))
    return map_arrays(lambda a: ops.cast(a, ops.wide), solution)._replace(
        is_right=solution.is_right
    )


def _check_fraction(values: Array, fraction: float, rank: int) -> None:
    shares = backend_of(values).to_numpy(values)
    if math.fsum(shares) < fraction:
        needed = predict_count(shares, fraction, rank)
        advice = (
            f"a share of {fraction} takes about {needed:,} components, so ask for a smaller one"
        )
        check_matrix_size(min(rank, needed * MATRIX_LIMIT // _MOST_COMPONENTS), advice)


@step
def _solution(ritz: krylov.Ritz, count: int, converged: Array, tolerance: Tolerance) -> Solution:
    xp = ritz.ops.xp
    values, errors = ritz.values[..., :count], ritz.errors[..., :count]
    # With its residual a vector is its own image, which has nothing left of the random start along
    # directions of no variance. So equal columns get equal entries, and ties fix the same signs.
    residuals = ritz.residuals[..., :count, :] / nonzero(values)[..., None]
    is_small = root(squared_norms(residuals))[..., None] < _SMALL_RESIDUAL
    return Solution(
        values=xp.where(values < 0, 0.0, values),
        vectors=ritz.vectors[..., :count, :] + xp.where(is_small, residuals, 0.0),
        errors=errors,
        is_right=0 * values + converged == 1,
        leftover=(1 - xp.sum(values, axis=-1, keepdims=True)),
        leftover_error=(xp.sum(errors, axis=-1, keepdims=True) + _TRACE_ERROR * tolerance.floor),
    )
