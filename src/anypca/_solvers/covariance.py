"""The eigenvectors of XᵀX (Hotelling, 1933), from the cheapest product that proves good enough.

Forming XᵀX squares the condition number, so the result is judged. Directions that are in doubt are
measured again from the data by one thin product, as in the Rayleigh-Ritz method. If that does not
settle them, XᵀX is formed in the next precision. In the last resort all directions are measured,
which is as accurate as an SVD.
"""

import functools
import math

import numpy as np

from anypca import _tuning
from anypca._backend import Array, DType, Tree, backend_of, step
from anypca._contract import FLOAT64_EPSILON, Tolerance
from anypca._data.accumulator import Scatter, crowding
from anypca._data.operator import Centred
from anypca._data.rows import ROWS, Source
from anypca._linalg import chebyshev, krylov
from anypca._linalg.basics import diagonal, nonzero, root
from anypca._linalg.eigen import (
    Eigenpairs,
    all_eigenpairs,
    float64_eigenpairs,
    graded_eigenpairs,
    polished,
)
from anypca._solvers import cost
from anypca._solvers.judge import outside_shares, with_rounding
from anypca._solvers.problem import Goal, Solution, solution_of

_MOST_MEASURED = 1 / 3  # Of all directions. Measuring more costs as much as a better product.
_ALIGNMENT = 16  # Of the number measured, so that JAX sees few shapes.
# Iterating to the square of the tolerance makes the directions right too, not only the values.
_DIRECTION_SAFETY, _FINEST = 16, 64 * FLOAT64_EPSILON
_MOSTLY = 1 / 4  # Of an error: a part this large is taken for its cause.
_ROUNDS = 2  # Each round of measuring reaches variances smaller by the precision.
_SCORE_ROUNDINGS, _PRODUCT_ROUNDINGS = 2, 8


class _Estimate(Tree):
    """The wanted eigenpairs of a computed XᵀX and some spare ones, and what lies beyond those."""

    pairs: Eigenpairs
    rounding: Array
    edge: Array  # No value beyond is higher.
    rest: Array  # The sum of the values beyond.
    rest_error: Array

    def judged(self, goal: Goal, first_measured: int) -> Solution:
        pairs = with_rounding(self.pairs, self.rounding, self.edge, first_measured)
        return self._solution(pairs, goal.count_among(pairs.values), goal.tolerance)

    @step
    def _solution(self, pairs: Eigenpairs, count: int, tolerance: Tolerance) -> Solution:
        slack = tolerance.slack(pairs.values, pairs.vectors)
        return solution_of(pairs, count, slack, self.rest, self.rest_error)


def precisions(source: Source, goal: Goal) -> list[DType]:
    """The dtypes in which to try XᵀX, cheapest first."""
    ops, dtype, entries = source.ops, source.dtype, math.prod(source.shape)
    if source.filled is not None:
        return [ops.wide]  # A sparse product spends its time on indices.
    if dtype == ops.wide or not goal.may_change_method:
        return [dtype] if not _half_pays(source, goal) else [ops.xp.float16, dtype]
    if ops.profile.quick_float64:
        is_small = entries * min(source.shape[-2:]) <= _tuning.SMALL_WORK
        return [ops.wide] if is_small else [dtype, ops.wide]
    return [ops.xp.float16, dtype] if _half_pays(source, goal) else [dtype]


def _half_pays(source: Source, goal: Goal) -> bool:
    return (
        source.dtype == source.ops.xp.float32
        and goal.may_change_method
        and not goal.is_exact
        and cost.half_products_pay(source, goal)
    )


def solve(operator: Centred, goal: Goal) -> Solution:
    if operator.cut == ROWS:
        goal = goal.with_nulls(operator.shape[-1])
    first, *later = precisions(operator.source, goal)
    # Exact directions cost few more steps, except in a stack or beside a half-precision product.
    if len(operator.shape) == 2 and first in (operator.dtype, operator.ops.wide):
        goal = goal._replace(needs_directions=True)
    return _solve(operator, operator.known_scatter or operator.scatter(first), later, goal)


def _solve(
    operator: Centred,
    scatter: Scatter,
    later: list[DType],
    goal: Goal,
    rough: Eigenpairs | None = None,
) -> Solution:
    """`rough` are all the pairs of an earlier try, which are then polished."""
    ops = operator.ops
    estimate, bounded = ops.in_float64(_decomposed, scatter, goal, rough)
    width, size = estimate.pairs.vectors.shape[-2:]

    def more_precisely() -> Solution:
        if later:
            return _solve(operator, operator.scatter(later[0]), later[1:], goal)
        return _all_measured(operator, scatter, goal)

    def doubtful_measured(solution: Solution) -> Solution:
        if _is_eighs_fault(solution, estimate, scatter):
            if rough is None and width == size:
                return _solve(operator, scatter, later, goal, estimate.pairs)
            wide = scatter._replace(matrix=ops.cast(scatter.matrix, ops.wide))
            return _solve(operator, wide, later, goal)
        first = _first_doubtful(solution, width)
        if not goal.may_change_method:
            return _measured(operator, estimate, first, goal)[1]
        is_many = width - first == size or (later and width - first > _MOST_MEASURED * size)
        # Under tracing every route is compiled, so this one is kept for where it is the usual one.
        if is_many or (ops.is_traced(solution.values) and not later):
            return more_precisely()
        return _measured(operator, estimate, first, goal)[1].or_else(more_precisely)

    def judged() -> Solution:
        solution = ops.in_float64(_Estimate.judged, estimate, goal, size)
        return solution.or_else(lambda: doubtful_measured(solution))

    return bounded.or_else(judged)


def _decomposed(
    scatter: Scatter, goal: Goal, rough: Eigenpairs | None
) -> tuple[_Estimate, Solution]:
    pairs = _leading_pairs(scatter, goal) if rough is None else polished(scatter.matrix, rough)
    return _estimated(scatter, pairs, goal.count_among(pairs.values), goal.tolerance)


@step
def _estimated(
    scatter: Scatter, pairs: Eigenpairs, count: int, tolerance: Tolerance
) -> tuple[_Estimate, Solution]:
    """The estimate, and its solution under a quick bound on the rounding."""
    ops, xp, size = scatter.ops, scatter.ops.xp, scatter.matrix.shape[-1]
    rest = rest_error = 0 * pairs.values[..., :1]
    rounding = ops.cast(scatter.rounding, ops.wide)
    trace = xp.sum(ops.cast(diagonal(scatter.matrix), ops.wide), axis=-1, keepdims=True)
    if pairs.values.shape[-1] < size:
        rest = trace - xp.sum(pairs.values, axis=-1, keepdims=True)
        rest_error = xp.sum(rounding * outside_shares(pairs.vectors), axis=-1)
        rest_error += xp.sum(pairs.errors, axis=-1, keepdims=True)
    # Rounding that all the entries share scales every value.
    scaling = xp.sum(rounding, axis=-1) / nonzero(trace) * pairs.values
    pairs = pairs._replace(errors=pairs.errors + scaling)
    edge = (pairs.values + scaling)[..., -1:]
    estimate = _Estimate(
        pairs=pairs, rounding=scatter.rounding, edge=edge, rest=rest, rest_error=rest_error
    )
    # By Weyl's inequality no value has moved further than this, which mostly settles the matter.
    worst = crowding(size) * xp.max(rounding, axis=-1)
    bounded = pairs._replace(errors=pairs.errors + worst)
    slack = tolerance.relative_slack(pairs.values)
    return estimate, solution_of(bounded, count, slack, rest, rest_error)


def _leading_pairs(scatter: Scatter, goal: Goal) -> Eigenpairs:
    """The pairs that the goal wants and a few more: by iteration, where that is quicker."""
    ops, matrix, size = scatter.ops, scatter.matrix, scatter.matrix.shape[-1]
    most = cost.most_worth_filtering(ops.profile, matrix.shape)
    exactness = 2 if goal.is_exact or goal.needs_directions else 1

    def from_all() -> Eigenpairs:
        pairs = all_eigenpairs(matrix, krylov.block_width(goal.count, size))
        return pairs.first(krylov.block_width(goal.count_among(pairs.values), size))

    def iterate(count: int, tolerance: Tolerance) -> tuple[Eigenpairs, Array]:
        width = chebyshev.block_width(count, size)
        start = ops.random((width, size), (goal.seed,), matrix.dtype)
        relative = max(tolerance.relative**exactness / _DIRECTION_SAFETY, _FINEST)
        target = chebyshev.Target(
            count, relative, budget=cost.filter_budget(ops.profile, matrix.shape, width)
        )
        return chebyshev.leading_eigenpairs(matrix, scatter.rounding, start, target)

    if goal.first_count > most or (ops.is_traced(matrix) and not ops.loops_when_traced):
        return from_all()
    pairs, count, converged = goal.search(iterate, size, most)
    width = krylov.block_width(count, size)
    return backend_of(converged).if_all(converged, lambda: pairs.first(width), from_all)


def _is_eighs_fault(solution: Solution, estimate: _Estimate, scatter: Scatter) -> bool:
    """Whether a float32 `eigh` has caused all the doubt, which the data then need not settle."""
    ops, (size, count) = solution.ops, (scatter.matrix.shape[-1], solution.values.shape[-1])
    if scatter.matrix.dtype == ops.wide or size <= ops.profile.largest_float64_eigh:
        return False
    is_coupled = estimate.pairs.coupling[..., :count] > _MOSTLY * solution.errors
    return bool(ops.holds(solution.is_right | is_coupled))


def _first_doubtful(solution: Solution, width: int) -> int:
    if solution.ops.is_traced(solution.is_right):
        return 0
    ops, shape = solution.ops, (-1, solution.values.shape[-1])
    is_right = ops.read(ops.cast(solution.is_right, ops.xp.float32)).reshape(shape)
    count = width - int(np.argmin(is_right.all(axis=0)))
    # A few more are measured, since a close neighbour would be coupled to the first.
    return max(width - _ALIGNMENT * math.ceil((count + _ALIGNMENT / 4) / _ALIGNMENT), 0)


def _all_measured(operator: Centred, scatter: Scatter, goal: Goal) -> Solution:
    return measure_all(operator, operator.ops.in_float64(all_eigenpairs, scatter.matrix), goal)


def measure_all(operator: Centred, pairs: Eigenpairs, goal: Goal) -> Solution:
    """The solution within the span of `pairs`, whose vectors must span all the rows of X."""
    nothing = 0 * pairs.values[..., :1]
    estimate = _Estimate(
        pairs=pairs._replace(coupling=0 * pairs.values),
        rounding=0 * pairs.vectors[..., :1, :],
        edge=nothing,
        rest=nothing,
        rest_error=nothing,
    )
    unsolved = solution_of(pairs, goal.count, slack=0 * pairs.values - math.inf)

    def advance(state: tuple[_Estimate, Solution]) -> tuple[_Estimate, Solution]:
        again = functools.partial(_measured, operator, state[0], 0, goal)
        return operator.ops.if_all(state[1].is_right, lambda: state, again)

    estimate, solution = operator.ops.repeat(advance, (estimate, unsolved), _ROUNDS)
    if operator.ops.is_traced(solution.values):  # Then every round has had the best solver.
        return solution
    return solution.or_else(lambda: _measured(operator, estimate, 0, goal, is_last=True)[1])


def _measured(
    operator: Centred, estimate: _Estimate, first: int, goal: Goal, is_last: bool = False
) -> tuple[_Estimate, Solution]:
    """With the pairs from `first` on replaced by the best ones in their span."""
    ops = operator.ops
    basis = ops.cast(estimate.pairs.vectors[..., first:, :], operator.dtype)
    projected = operator.projected_scatter(basis)
    return ops.in_float64(_rayleigh_ritz, estimate, basis, projected, goal, is_last)


def _rayleigh_ritz(
    estimate: _Estimate, basis: Array, projected: Array, goal: Goal, is_last: bool
) -> tuple[_Estimate, Solution]:
    ops, first = backend_of(basis), estimate.pairs.values.shape[-1] - basis.shape[-2]

    def by(small: Eigenpairs) -> tuple[_Estimate, Solution]:
        result = _with_ritz_pairs(estimate, basis, projected, small, goal.tolerance)
        return result, result.judged(goal, first)

    if is_last or ops.is_traced(projected):
        return by(graded_eigenpairs(projected))
    # Each of these costs several times the one before, and resolves smaller values.
    solvers = [all_eigenpairs, float64_eigenpairs, graded_eigenpairs]
    for solver in solvers[projected.shape[-1] <= ops.profile.largest_float64_eigh :]:
        small = solver(projected)
        result, solution = by(small)
        kept_errors = small.errors[..., : solution.values.shape[-1] - first]
        is_resolved = kept_errors <= solution.errors[..., first:] / 2
        if ops.holds(solution.is_right[..., first:] | is_resolved):
            break
    return result, solution


@step
def _with_ritz_pairs(
    estimate: _Estimate, basis: Array, projected: Array, small: Eigenpairs, tolerance: Tolerance
) -> _Estimate:
    """With its last pairs replaced, given the pairs `small` of the projected matrix."""
    ops, first = backend_of(basis), estimate.pairs.values.shape[-1] - basis.shape[-2]
    xp, epsilon, kept = ops.xp, ops.epsilon(basis.dtype), estimate.pairs.first(first)
    vectors = ops.matmul(ops.cast(small.vectors, basis.dtype), basis)
    values = xp.concat([ops.cast(kept.values, ops.wide), small.values], axis=-1)
    vectors = xp.concat([ops.cast(a, ops.wide) for a in (kept.vectors, vectors)], axis=-2)
    # Rounding in the scores, and in their product. It follows the rows that were measured.
    shares = small.vectors**2
    reach = tolerance.reach(values, ops.cast(basis, ops.wide)) + 0 * small.values
    scores = _SCORE_ROUNDINGS * epsilon * root(xp.sum(shares * reach[..., None, :] ** 2, axis=-1))
    sizes = xp.sum(shares * ops.cast(diagonal(projected), ops.wide)[..., None, :], axis=-1)
    errors = small.errors + scores * (2 * root(small.values) + scores)
    errors += _PRODUCT_ROUNDINGS * epsilon * sizes
    if first:  # A value that has risen past one that was not measured is that much in doubt.
        ceiling = values[..., first - 1 : first]
        errors += xp.where(small.values > ceiling, small.values - ceiling, 0.0)
        values = xp.concat([values[..., :first], xp.minimum(small.values, ceiling)], axis=-1)
    errors = xp.concat([ops.cast(kept.errors, ops.wide), errors], axis=-1)
    pairs = estimate.pairs._replace(values=values, vectors=vectors, errors=errors)
    return estimate._replace(pairs=pairs)
