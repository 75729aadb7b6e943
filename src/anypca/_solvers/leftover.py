"""The variance that the components leave, from which a model has its `noise_variance`."""

from anypca._backend import Array
from anypca._contract import NOISE_TOLERANCE
from anypca._data.operator import Centred
from anypca._linalg.basics import nonzero
from anypca._linalg.orthogonal import orthonormalise
from anypca._solvers.problem import Goal, Solution

_SMALL = NOISE_TOLERANCE / 2


def leftover_of(operator: Centred, solution: Solution, goal: Goal) -> Array:
    """As a share of the whole. Where little is left, a subtraction is not enough to find it."""
    ops = operator.ops
    xp = ops.xp
    if solution.values.shape[-1] >= goal.rank:
        return 0 * solution.leftover

    def left_by(basis: Array) -> Array:
        return ops.cast(operator.leftover(basis), ops.wide)

    def measured() -> Array:
        basis = ops.cast(solution.vectors, operator.dtype)
        leftover = left_by(basis)
        # An error e in XᵀX turns a direction by e/λ, which spills e²/λ of its variance into the
        # leftover. One more product turns it back.
        error = xp.max(solution.errors, axis=-1, keepdims=True)
        spills = xp.minimum(error, error**2 / nonzero(solution.values))
        return ops.if_all(
            xp.sum(spills, axis=-1, keepdims=True) <= _SMALL * leftover,
            lambda: leftover,
            lambda: xp.minimum(leftover, left_by(orthonormalise(operator.product(basis)))),
        )

    is_enough = solution.leftover_error <= _SMALL * solution.leftover
    return ops.if_all(is_enough, lambda: solution.leftover, measured)
