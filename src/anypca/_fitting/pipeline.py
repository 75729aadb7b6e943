"""The one way through: accumulate, choose, solve, judge, finish."""

import dataclasses
from collections.abc import Callable

from anypca._backend import DType
from anypca._contract import warn_unless
from anypca._data.centring import Centring, centring_for
from anypca._data.operator import Centred
from anypca._data.rows import Source
from anypca._data.snapshots import statistics_and_gram
from anypca._data.statistics import Statistics, statistics_of
from anypca._fitting.finish import finish
from anypca._fitting.plan import Plan
from anypca._model.model import Model
from anypca._solvers import choice, covariance
from anypca._solvers.leftover import leftover_of
from anypca._solvers.problem import Goal, Solution

Refusal = Callable[[], None]  # Raises for the first value that is not finite.

_ADVICE = {
    "covariance": "it squares the condition number, which solver='auto' makes up for",
    "gram": "it squares the condition number, which solver='auto' makes up for",
    "randomized": "try a larger tol",
}


def fit_source(source: Source, plan: Plan, refuse: Refusal, is_traced: bool = False) -> Model:
    return fit_centred(*prepare(source, plan, refuse, is_traced), plan)


def prepare(
    source: Source, plan: Plan, refuse: Refusal, is_traced: bool
) -> tuple[Centred, Centring, str]:
    """Choose a method, and take the first pass. Where it pays, that forms XᵀX or XXᵀ too."""
    method = plan.request.solver
    if method == "auto":
        can_loop = source.ops.loops_when_traced or not is_traced
        method = choice.first_method(source, plan.goal, can_loop)
    if method == "gram" and source.has_columns and source.read_cost:
        precision = covariance.precisions(source, plan.goal)[0]
        options = plan.center, plan.standardize, plan.request.ddof
        statistics, gram = statistics_and_gram(source, precision, *options)
        operator, centring = centred(source, _checked(statistics, refuse), plan)
        return dataclasses.replace(operator, known_gram=gram), centring, method
    precision = None  # That of XᵀX, which only this method wants from the first pass.
    if method == "covariance":
        precision = covariance.precisions(source, plan.goal)[0]
    is_scaled = plan.standardize is not False  # Then even the smallest spread must be right.
    statistics = checked_statistics(source, precision, is_exact=is_scaled, refuse=refuse)
    return *centred(source, statistics, plan), method


def _checked(statistics: Statistics, refuse: Refusal) -> Statistics:
    ops = statistics.ops
    if not statistics.is_moderate and ops.holds(ops.xp.isfinite(statistics.spread)) is False:
        refuse()
    return statistics


def checked_statistics(
    source: Source, precision: DType | None, is_exact: bool, refuse: Refusal
) -> Statistics:
    return _checked(statistics_of(source, precision, is_exact), refuse)


def centred(source: Source, statistics: Statistics, plan: Plan) -> tuple[Centred, Centring]:
    options = plan.center, plan.standardize, plan.request.ddof, plan.is_single
    centring, scatter = centring_for(statistics, *options, is_sparse=source.filled is not None)
    return Centred(source, centring.terms, plan.n_samples, scatter), centring


def fit_centred(operator: Centred, centring: Centring, method: str, plan: Plan) -> Model:
    solution, method = solve(operator, centring, method, plan.goal)
    return finish(solution, centring, method, plan)


def solve(operator: Centred, centring: Centring, method: str, goal: Goal) -> tuple[Solution, str]:
    """The solution, and the method that found it."""
    goal = goal._replace(tolerance=goal.tolerance._replace(column_sizes=centring.column_sizes))
    solution, method = choice.solve(operator, goal, method)
    if method in _ADVICE and (method == "randomized" or not goal.may_change_method):
        warn_unless(solution.is_right, f"solver={method!r}", _ADVICE[method])
    return solution._replace(leftover=leftover_of(operator, solution, goal)), method
