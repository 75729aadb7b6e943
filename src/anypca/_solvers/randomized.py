"""Block Krylov iteration on XᵀX from a random start, until the tolerance is met."""

import math
from collections.abc import Callable

from anypca._backend import Array, backend_of, step
from anypca._contract import Tolerance
from anypca._linalg.dense import orthonormalise
from anypca._linalg.krylov import (
    MOST_PASSES,
    Ritz,
    Target,
    block_width,
    leading_eigenpairs,
    start_block,
)
from anypca._linalg.spectrum import predict_count
from anypca._solvers.problem import Goal, Solution
from anypca._view.base import View

FIRST_GUESS = 22  # The components first sought for a fraction.


def solve(
    view: View, goal: Goal, patience: float = MOST_PASSES, most: int | None = None
) -> Solution:
    ops = view.ops
    *stack, _, size = view.shape
    like = ops.xp.zeros((*stack, 1, size), dtype=view.dtype, device=ops.device)
    ritz, count = search(view.product, like, goal, goal.tolerance, patience, most or goal.count)
    solution = _solution(ritz, count or 1, count is not None)
    return solution._replace(vectors=orthonormalise(solution.vectors))


def first_count(goal: Goal) -> int:
    return goal.count if goal.fraction is None else min(FIRST_GUESS, goal.count)


def search(
    product: Callable[[Array], Array],
    like: Array,
    goal: Goal,
    tolerance: Tolerance,
    patience: float,
    most: int,
) -> tuple[Ritz, int | None]:
    """Leading eigenpairs of an operator on rows `like`, and how many of them the goal keeps.

    For a fraction the block grows until that is reached. The count is None if it would pass `most`.
    """
    ops, size = backend_of(like), like.shape[-1]
    count, found = first_count(goal), None
    while True:
        start = start_block(like, block_width(count, size), goal.seed, found)
        target = Target(count=count, tolerance=tolerance, graded=tolerance.floor > 0)
        ritz = leading_eigenpairs(product, start, target, patience)
        if goal.fraction is None:
            return ritz, count
        values = ritz.values[:count]
        if enough := goal.count_for(values):
            return ritz, enough
        needed = min(predict_count(ops.to_numpy(values), goal.fraction, size), goal.count)
        if needed > most or (patience < MOST_PASSES and not ops.holds(ritz.converged)):
            return ritz, None
        count, found = min(math.ceil(1.1 * needed) + 4, 8 * count, goal.count), ritz.vectors


@step
def _solution(ritz: Ritz, count: int, is_complete: bool) -> Solution:
    xp = ritz.ops.xp
    values, (width, size) = ritz.values[..., :count], ritz.vectors.shape[-2:]
    leftover = xp.zeros_like(values[..., :1])
    if count < width:
        # The subtraction cancels when little is left, where the spare pairs bound the answer.
        spare = abs(ritz.values[..., count:])
        least = xp.sum(spare, axis=-1, keepdims=True)
        most = least + 2 * (size - width) * spare[..., :1]
        leftover = xp.minimum(xp.maximum(1 - xp.sum(values, axis=-1, keepdims=True), least), most)
    return Solution(
        values=values,
        vectors=ritz.vectors[..., :count, :],
        leftover=leftover,
        accurate=xp.all(ritz.errors <= 1, axis=(-2, -1)) & is_complete,
    )
