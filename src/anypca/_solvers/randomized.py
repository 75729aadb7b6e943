"""Block Krylov iteration on XᵀX from a random start, until the tolerance is met."""

import functools
import math
from collections.abc import Callable

from anypca._backend import Array, backend_of, step
from anypca._contract import Tolerance
from anypca._linalg.dense import householder_qr, orthonormalise
from anypca._linalg.krylov import (
    MOST_PASSES,
    Ritz,
    Target,
    block_width,
    leading_eigenpairs,
    narrow_width,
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
    if goal.nulls:  # Being orthogonal to approximate components would not make a direction null.
        goal, most = goal.with_count(min(goal.count + goal.nulls, size)), None
    like = ops.xp.zeros((*stack, 1, size), dtype=view.dtype, device=ops.device)
    iterate = functools.partial(krylov, view.product, patience=patience)
    ritz, count = search(iterate, like, goal, goal.tolerance, most or goal.count)
    solution = _solution(ritz, count or 1, count is not None)
    return solution._replace(vectors=orthonormalise(solution.vectors))


def first_count(goal: Goal) -> int:
    return goal.count if goal.fraction is None else min(FIRST_GUESS, goal.count)


def krylov(
    product: Callable[[Array], Array], start: Array, target: Target, patience: float = MOST_PASSES
) -> Ritz:
    """Krylov iteration by the quickest block that is safe."""
    ops = backend_of(start)
    if start.ndim > 2:
        # The small factorisations of a stack cost more than its products, so take some without.
        for _ in range(3):
            start = householder_qr(product(start))
    elif not (ops.compiles or ops.on_gpu) and (
        stride := narrow_width(target.count, start.shape[-1])
    ):
        ritz = leading_eigenpairs(product, start[-stride:, :], target, min(2 * patience, 20))
        if ops.holds(ritz.converged):
            return ritz
    return leading_eigenpairs(product, start, target, patience)


def search(
    iterate: Callable[[Array, Target], Ritz],
    like: Array,
    goal: Goal,
    tolerance: Tolerance,
    most: int,
) -> tuple[Ritz, int | None]:
    """Leading eigenpairs of an operator on rows `like`, and how many of them the goal keeps.

    For a fraction, a rough look predicts the count, which then grows until the fraction is
    reached. The count is None if it would pass `most`.
    """
    ops, size = backend_of(like), like.shape[-1]
    count, is_rough = first_count(goal), goal.fraction is not None
    while True:
        start = start_block(like, block_width(count, size), goal.seed)
        wanted = tolerance._replace(relative=0.2) if is_rough else tolerance
        ritz = iterate(start, Target(count=count, tolerance=wanted, graded=tolerance.floor > 0))
        if goal.fraction is None:
            return ritz, count
        values = ritz.values[:count]
        enough = goal.count_for(values)
        if enough and not is_rough:
            return ritz, enough
        needed = enough or min(predict_count(ops.to_numpy(values), goal.fraction, size), goal.count)
        if needed > most or (most < goal.count and not ops.holds(ritz.converged)):
            return ritz, None
        count, is_rough = min(math.ceil(1.15 * needed) + 2, 16 * count, goal.count), False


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
