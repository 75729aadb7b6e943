"""The eigenvectors of XXᵀ, mapped back: for far more features than rows.

This is the method of snapshots (Sirovich, "Turbulence and the dynamics of coherent structures",
1987). If u is an eigenvector of XXᵀ, then Xᵀu is one of XᵀX, with the same eigenvalue.
"""

import math
from collections.abc import Callable

from anypca._backend import Array, step
from anypca._contract import Tolerance
from anypca._data.operator import Centred
from anypca._linalg.basics import padded
from anypca._linalg.eigen import Eigenpairs
from anypca._linalg.krylov import VERY_SMALL
from anypca._linalg.orthogonal import extend_basis, orthonormalise
from anypca._solvers import covariance
from anypca._solvers.problem import Goal, Solution

Solver = Callable[[Centred, Goal], Solution]

_ROUNDINGS = 2  # In a vector that has been mapped back.
_FEW_ENTRIES, _MOST_GROWTH = 5_000_000, 4


def solve(operator: Centred, goal: Goal) -> Solution:
    return on_transpose(covariance.solve, operator, goal)


def on_transpose(solver: Solver, operator: Centred, goal: Goal) -> Solution:
    """Solve for Xᵀ, and map the vectors back.

    XXᵀ mixes the columns, so that all directions get the rounding of the largest. If smaller
    columns deserve better, the vectors that were mapped back are measured against X itself.
    """
    tolerance = goal.tolerance
    mixed = goal._replace(tolerance=tolerance._replace(column_sizes=None))
    rough = _mapped_back(solver, operator, mixed)

    epsilon = operator.ops.epsilon(operator.dtype)

    def measured(is_right: Array) -> Solution:
        count = rough.values.shape[-1]
        if _can_hold_all(operator, count):
            every = mixed._replace(count=goal.rank, fraction=None, may_change_method=True)
            whole = _mapped_back(covariance.solve, operator, every)
            return covariance.measure_all(
                operator, _as_pairs(whole), goal.with_nulls(operator.shape[-1])
            )
        basis = rough
        if goal.may_change_method:
            lowest = mixed.tolerance._replace(floor=tolerance.floor * tolerance.lowest)
            basis = _mapped_back(
                solver, operator, mixed.with_count(count)._replace(tolerance=lowest)
            )
        better = covariance.measure_all(operator, _as_pairs(basis), goal.with_count(count))
        # Measuring removes rounding, but not what an iteration left in the very small values.
        is_large = rough.values > VERY_SMALL * rough.values[..., :1]
        is_enough = rough.is_right & (is_right | is_large)
        return rough._replace(values=better.values, vectors=better.vectors, is_right=is_enough)

    def judged() -> Solution:
        is_right = _is_right(rough, tolerance, epsilon, has_floor=True)
        return operator.ops.if_all(
            is_right | ~rough.is_right, lambda: rough, lambda: measured(is_right).like(rough)
        )

    # The floors take a pass over the vectors, and are seldom needed.
    is_plain = _is_right(rough, tolerance, epsilon, has_floor=False)
    return operator.ops.if_all(is_plain, lambda: rough, judged)


def _can_hold_all(operator: Centred, count: int) -> bool:
    """Whether all the components would take little memory, or not much more than those wanted."""
    return math.prod(operator.shape) <= _FEW_ENTRIES or _MOST_GROWTH * count >= operator.shape[-2]


def _mapped_back(solver: Solver, operator: Centred, goal: Goal) -> Solution:
    """Mapping back magnifies a small component's error along the large ones, and gives noise where
    the rank runs out. Orthonormalising in order mends both."""
    ops, transposed = operator.ops, operator.transposed()
    solution = solver(transposed, goal)
    vectors = orthonormalise(transposed.scores(ops.cast(solution.vectors, operator.dtype)).mT)
    return _with_nulls(solution._replace(vectors=vectors), goal)


def _with_nulls(solution: Solution, goal: Goal) -> Solution:
    """With the directions that are wanted beyond the rank, so that they are judged too."""
    xp, count = solution.ops.xp, goal.count + goal.nulls
    if not goal.nulls or solution.values.shape[-1] >= count:
        return solution
    values = padded(solution.values, count)
    return solution._replace(
        values=values,
        vectors=extend_basis(solution.vectors, count, goal.seed),
        errors=padded(solution.errors, count),
        is_right=xp.concat([solution.is_right, values[..., goal.count :] == 0], axis=-1),
    )


@step
def _is_right(solution: Solution, tolerance: Tolerance, epsilon: float, has_floor: bool) -> Array:
    values = solution.values
    errors = solution.errors + (_ROUNDINGS * epsilon) ** 2 * values[..., :1]
    if has_floor:
        return errors <= tolerance.slack(values, solution.vectors)
    return errors <= tolerance.relative_slack(values)


def _as_pairs(solution: Solution) -> Eigenpairs:
    values, errors = solution.values, solution.errors
    vectors = solution.ops.cast(solution.vectors, values.dtype)
    return Eigenpairs(values=values, vectors=vectors, errors=errors, coupling=errors)
