"""A request made concrete for data of a known shape and precision."""

import dataclasses
import sys
import traceback
import warnings

from anypca._backend import Array, backend_of
from anypca._contract import AccuracyWarning, Tolerance
from anypca._input.request import Request
from anypca._solvers.problem import Goal


@dataclasses.dataclass(frozen=True)
class Plan:
    request: Request
    goal: Goal
    count: int  # The components to return, or the most that a rule may choose.
    limit: int  # min(n, d)
    rank: int  # The most components that can have any variance.


def make_plan(
    request: Request, rows: int, samples: int, d: int, epsilon: float, is_centred: bool
) -> Plan:
    """Plan for `rows` rows that stand for `samples` samples."""
    limit = min(samples, d)
    count = request.count(limit)
    if request.is_mle and samples < d:
        raise ValueError(
            f"n_components='mle' needs at least as many rows as features, but has {samples} and {d}"
        )
    rank = max(1, min(min(rows, samples) - is_centred, d))
    tolerance = Tolerance.of_fit(request.tol, epsilon, limit)
    goal = Goal(
        count=min(count, rank),
        fraction=request.fraction,
        tolerance=tolerance,
        seed=int(request.seed),
        may_refine=request.solver == "auto",
        nulls=0 if request.fraction else max(count - rank, 0),
    )
    return Plan(request, goal, count, limit, rank)


def warn_unless(accurate: Array, subject: str, advice: str) -> None:
    if backend_of(accurate).holds(accurate) is False:
        warnings.warn(
            f"{subject} could not certify the smaller variances to the tolerance; {advice}",
            AccuracyWarning,
            stacklevel=_callers_level(),
        )


def _callers_level() -> int:
    """The stack level of the first frame outside this package."""
    frames = (frame for frame, _ in traceback.walk_stack(sys._getframe(1)))
    packages = (frame.f_globals.get("__name__", "").split(".")[0] for frame in frames)
    return next((i + 1 for i, package in enumerate(packages) if package != "anypca"), 1)
