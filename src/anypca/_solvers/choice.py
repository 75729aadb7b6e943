"""Choosing a method by the count of its operations, and running it."""

import functools
import math

import numpy as np

from anypca import _tuning
from anypca._contract import MATRIX_LIMIT, check_matrix_size
from anypca._data.operator import Centred
from anypca._data.rows import Source
from anypca._linalg import krylov
from anypca._linalg.eigen import Eigenpairs
from anypca._solvers import cost, covariance, gram, randomized, svd
from anypca._solvers.problem import Goal, Solution

_BASIS_PER_COMPONENT = 4  # Rows of a Krylov basis.


def first_method(source: Source, goal: Goal, can_loop: bool) -> str:
    """The method that `auto` tries first."""
    n, d = source.shape[-2:]
    entries = math.prod(source.shape)
    if entries * min(n, d) <= _tuning.TINY_WORK and not source.read_cost:
        return "svd"
    if not can_loop or goal.is_exact:
        return _direct(source)
    usual = _tuning.USUAL_PASSES if goal.fraction is None else _tuning.USUAL_PASSES_FOR_FRACTION
    if not _has_direct(source) or cost.passes_worth_direct(source, goal.first_count) >= usual:
        return "randomized"
    return _direct(source)


def solve(operator: Centred, goal: Goal, method: str) -> tuple[Solution, str]:
    """The solution, and the name of the method that found it."""
    source = operator.source
    if (axes := _varying_axes(operator, goal)) is not None:
        return covariance.measure_all(operator, axes, goal.with_nulls(operator.shape[-1])), method
    if method == "covariance":
        return covariance.solve(operator, goal), method
    if method == "gram":
        return gram.solve(operator, goal), method
    if method == "svd":
        return svd.solve(operator, goal), method
    if not goal.may_change_method or not _has_direct(source):
        return randomized.solve(operator, goal._replace(may_change_method=False)), method

    # Iterate only for as long as that looks quicker than the direct method.
    patience = cost.passes_worth_direct(source, goal.first_count)
    most = goal.count
    if goal.fraction is not None:
        most = cost.most_worth_iterating(source, goal.first_count)
    attempt = randomized.solve(operator, goal._replace(may_change_method=False), patience, most)
    direct = functools.partial(solve, operator, goal, _direct(source))
    if attempt.ops.is_traced(attempt.is_right):
        return attempt.or_else(lambda: direct()[0].like(attempt)), method
    return (attempt, method) if attempt.ops.holds(attempt.is_right) else direct()


def _varying_axes(operator: Centred, goal: Goal) -> Eigenpairs | None:
    """A block of axes that holds every column that varies, if hardly more vary than are wanted.

    The usual methods leave too much rounding in the directions that lie in constant columns.
    """
    ops, sizes, size = operator.ops, goal.tolerance.column_sizes, operator.shape[-1]
    width = krylov.block_width(goal.first_count + goal.nulls, size)
    if operator.terms.all_vary or width == size or ops.is_traced(sizes):
        return None
    sizes = ops.read(sizes)
    varying = np.count_nonzero(sizes, axis=-1)
    if varying.max() > width or not varying.all():
        return None
    places = np.argsort(-sizes, axis=-1)[..., :width]
    axes = ops.from_numpy(places.mT == np.arange(size), ops.wide)
    zeros = 0 * axes[..., 0]
    return Eigenpairs(values=zeros, vectors=axes, errors=zeros, coupling=zeros)


def check_size(solver: str, n: int, d: int, count: int) -> None:
    """Refuse a job whose matrix would be past the limit."""
    short = min(n, d)
    advice = "ask for fewer components, with solver='auto' or solver='randomized'"
    if short <= MATRIX_LIMIT:
        direct = "covariance" if d <= n else "gram"
        advice = f"solver='auto' or solver={direct!r} needs only {short:,} × {short:,}"
    sizes = {"covariance": d, "gram": n, "svd": short}
    check_matrix_size(sizes.get(solver, min(short, _BASIS_PER_COMPONENT * count)), advice)


def _has_direct(source: Source) -> bool:
    n, d = source.shape[-2:]
    return min(n, d) <= MATRIX_LIMIT and (d <= n or source.has_columns)


def _direct(source: Source) -> str:
    n, d = source.shape[-2:]
    return "covariance" if d <= n else "gram"
