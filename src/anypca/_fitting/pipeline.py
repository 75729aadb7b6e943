"""The fit of any kind of samples."""

from collections.abc import Callable

from anypca._backend import Array
from anypca._fitting.finish import finish
from anypca._fitting.plan import Plan, warn_unless
from anypca._model.model import Model
from anypca._solvers import choice
from anypca._solvers.problem import Goal, Solution
from anypca._view.base import Centring, Columns, Samples, centring_for
from anypca._view.digest import Digest


def fit_samples(
    samples: Samples, center: Array, standardize: Array, plan: Plan, refuse: Callable[[], None]
) -> Model:
    """`refuse` raises for the first value that is not finite."""
    columns = checked_survey(samples, standardize is True, refuse)
    centring = centring_for(columns, center, standardize, plan.request.ddof)
    solution, solver = solve(samples, centring, plan, plan.goal)
    return finish(solution, centring, plan, solver)


def checked_survey(samples: Samples, exact: bool, refuse: Callable[[], None]) -> Columns:
    columns = samples.survey(exact)
    ops = columns.ops
    if not columns.moderate and ops.holds(ops.xp.isfinite(columns.spread)) is False:
        refuse()
    return columns


def solve(
    samples: Samples | Digest, centring: Centring, plan: Plan, goal: Goal
) -> tuple[Solution, str]:
    is_traced = centring.ops.is_traced(centring.size)
    if is_traced:
        plan.request.check_fixed_count("under tracing")
    wanted = plan.request.solver
    solution, solver = choice.solve(samples.centred(centring), goal, wanted, is_traced)
    if solver == "randomized":
        warn_unless(solution.accurate, "solver='randomized'", "try a larger tol")
    elif wanted in ("covariance", "gram"):
        advice = "it squares the condition number, which solver='auto' makes up for"
        warn_unless(solution.accurate, f"solver={solver!r}", advice)
    return solution, solver
