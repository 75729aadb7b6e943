"""The thin SVD of X, which never squares the condition number.

X = QR has the singular values and right singular vectors of R (Chan, "An improved algorithm for
computing the singular value decomposition", 1982), and R is found a block of rows at a time.
"""

import math

from anypca._backend import Array, backend_of
from anypca._contract import EXACT_ENTRIES
from anypca._data.operator import Centred
from anypca._linalg.basics import root
from anypca._linalg.eigen import squared_svd
from anypca._solvers import cost, gram
from anypca._solvers.problem import Goal, Solution

_ROUNDINGS = 2


def solve(operator: Centred, goal: Goal) -> Solution:
    if cost.is_wide(*operator.shape[-2:]) and math.prod(operator.shape) > EXACT_ENTRIES:
        return gram.on_transpose(_solve_tall, operator, goal._replace(may_change_method=True))
    return _solve_tall(operator, goal)


def _solve_tall(operator: Centred, goal: Goal) -> Solution:
    return operator.ops.in_float64(_of_factor, operator.factor(), goal)


def _of_factor(factor: Array, goal: Goal) -> Solution:
    ops = backend_of(factor)
    values, vectors = squared_svd(factor)
    count = goal.count_among(values)
    kept = values[..., :count]
    leftover = 0 * values[..., :1]
    if count < values.shape[-1]:
        leftover = ops.xp.sum(values[..., count:], axis=-1, keepdims=True)
    return Solution(
        values=kept,
        vectors=vectors[..., :count, :],
        errors=2 * _ROUNDINGS * ops.epsilon(factor.dtype) * root(kept * kept[..., :1]),
        is_right=kept == kept,  # Unless it is NaN.
        leftover=leftover,
        leftover_error=0 * leftover,
    )
