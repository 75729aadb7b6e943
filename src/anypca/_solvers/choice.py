"""Choosing a solver by the count of its operations, and running it."""

import functools
import math
from collections.abc import Callable

from anypca._backend import Backend
from anypca._contract import MATRIX_LIMIT
from anypca._linalg.krylov import block_width
from anypca._solvers import covariance, gram, randomized, svd
from anypca._solvers.problem import Goal, Solution, check_matrix_size
from anypca._view.base import View

Shape = tuple[int, ...]

_USUAL_PASSES = 5
_TINY = 2**16  # Below this n·d², the number of calls matters more than the arithmetic.


def first_choice(
    shape: Shape, ops: Backend, density: float, goal: Goal, can_loop: bool = True
) -> str:
    n, d = shape[-2:]
    if math.prod(shape) * min(n, d) <= _TINY:
        return "svd"
    if can_loop and (min(n, d) > MATRIX_LIMIT or _would_iterate(shape, ops, density, goal)):
        return "randomized"
    return _direct(n, d)


def solve(view: View, goal: Goal, solver: str, is_traced: bool) -> tuple[Solution, str]:
    """The solution, and the name of the method that found it."""
    job, (n, d) = (view.shape, view.ops, view.density), view.shape[-2:]
    if solver != "auto":
        return _named(solver, view, goal), solver
    solver = first_choice(*job, goal, can_loop=not is_traced or view.ops.loops_when_traced)
    if solver != "randomized" or min(n, d) > MATRIX_LIMIT:
        return _named(solver, view, goal), solver

    # Iterate only for as long as that looks quicker than the direct route.
    direct = _direct(n, d)
    patience = _passes_worth_direct(*job, randomized.first_count(goal))
    most = goal.count if goal.fraction is None else _most_worth_iterating(*job)
    iterate = functools.partial(randomized.solve, patience=patience, most=most)
    attempt = _on_short_side(iterate, view, goal)
    if is_traced:
        fallback = functools.partial(_named, direct, view, goal)
        return view.ops.unless(attempt.accurate, lambda: attempt, fallback), "randomized"
    if view.ops.holds(attempt.accurate):
        return attempt, "randomized"
    return _named(direct, view, goal), direct


def _is_wide(n: int, d: int) -> bool:
    return d > 1.5 * n


def _direct(n: int, d: int) -> str:
    return "covariance" if d <= n else "gram"


def _would_iterate(shape: Shape, ops: Backend, density: float, goal: Goal) -> bool:
    passes = _passes_worth_direct(shape, ops, density, randomized.first_count(goal))
    # A fraction first takes a rough look, which may be wasted.
    return passes >= _USUAL_PASSES * (1 if goal.fraction is None else 2.5)


def check_size(solver: str, n: int, d: int, count: int) -> None:
    """Refuse a job whose matrix is past the limit, before any work."""
    short = "solver='covariance'" if d <= n else "solver='gram'"
    advice = "ask for fewer components, with solver='auto' or solver='randomized'"
    if min(n, d) <= MATRIX_LIMIT:
        advice = f"solver='auto' or {short} needs only {min(n, d):,} × {min(n, d):,}"
    sizes = {"covariance": d, "gram": n, "svd": min(n, d)}
    check_matrix_size(sizes.get(solver, min(n, d, 4 * count)), advice)


def _named(solver: str, view: View, goal: Goal) -> Solution:
    if solver == "covariance":
        return covariance.solve(view, goal)
    if solver == "gram":
        return gram.solve(view, goal)
    return _on_short_side(svd.solve if solver == "svd" else randomized.solve, view, goal)


def _on_short_side(solver: Callable[[View, Goal], Solution], view: View, goal: Goal) -> Solution:
    n, d = view.shape[-2:]
    return gram.on_transpose(solver, view, goal) if _is_wide(n, d) else solver(view, goal)


def _most_worth_iterating(shape: Shape, ops: Backend, density: float) -> int:
    count = randomized.FIRST_GUESS
    while _passes_worth_direct(shape, ops, density, 2 * count) >= _USUAL_PASSES:
        count *= 2
    return count


def _passes_worth_direct(shape: Shape, ops: Backend, density: float, count: int) -> float:
    """How many Krylov passes cost as much as the direct route. The unit is a product's flop."""
    *stack, n, d = shape
    long, short, problems = max(n, d), min(n, d), math.prod(stack)
    width = block_width(count, short)
    on_gpu = ops.on_gpu

    # Reading and centring an entry costs as much as 80 flops. A GPU has no symmetric product.
    one_pass = long * short * density * (4 * width + 80) + 60 * short * width**2
    one_pass = problems * (one_pass + _eigh_cost(3 * width, on_gpu) + 2 * _eigh_cost(width, on_gpu))
    one_pass *= 1.25 if _is_wide(n, d) else 1  # Blocks of columns are slower to read.
    one_pass += 2e10 if on_gpu else 1.5e8  # The calls themselves.

    solve = _eigh_cost(short, on_gpu)
    if not on_gpu and not stack and count <= covariance.most_leading(short):
        solve = min(solve, 8 * (12 * short**2 * width + _eigh_cost(3 * width, on_gpu)))
    product = long * short * min(density, density**2) * ((1 + on_gpu) * short + 80)
    return problems * (product + solve) / one_pass


def _eigh_cost(size: int, on_gpu: bool) -> float:
    """`eigh` runs far below a product's rate, and on a GPU takes about 20 µs a row."""
    return 15 * size**3 + (1e9 * size if on_gpu else 2e4 * size**2)
