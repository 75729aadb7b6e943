"""A request made concrete for data of a known shape and precision."""

import dataclasses
import math

from anypca._backend import Array, Backend, DType
from anypca._contract import EXACT_ENTRIES, Tolerance
from anypca._input.request import Request
from anypca._input.weights import Weights, check_count, read_per_feature
from anypca._solvers.problem import Goal


@dataclasses.dataclass(frozen=True)
class Plan:
    request: Request
    goal: Goal
    center: Array  # As `read_per_feature` gives it.
    standardize: Array  # Likewise.
    n_samples: Array  # The sum of the weights: a float, or (..., 1, 1).
    n_components: int  # To return, or the most that a rule may choose.
    max_components: int  # min(n, d)
    is_single: bool  # Whether the model is float32.


def make_plan(
    request: Request, weights: Weights, shape: tuple[int, ...], ops: Backend, dtype: DType
) -> Plan:
    """The plan for data of the shape (..., n, d)."""
    rows, d = shape[-2:]
    request.refuse_parallel("for moments")
    is_weighted = weights.values is not None or weights.least != weights.used
    check_count(weights.least, request.ddof, is_weighted)
    center = read_per_feature(request.center, "center", d, request.features, ops, dtype)
    scale = read_per_feature(request.standardize, "standardize", d, request.features, ops, dtype)
    most = min(weights.samples, d)
    count = request.count(most)
    if request.is_mle and weights.samples < d:
        raise ValueError(
            "n_components='mle' needs at least as many rows as features, "
            f"but has {weights.samples} and {d}"
        )
    rank = max(1, min(min(rows, weights.samples) - (center is True), d))
    goal = Goal(
        count=min(count, rank),
        fraction=request.fraction,
        tolerance=Tolerance.of_fit(request.tol, ops.epsilon(dtype), most),
        seed=int(request.seed),
        rank=rank,
        nulls=0 if request.fraction else max(count - rank, 0),
        may_change_method=request.solver == "auto",
        is_exact=math.prod(shape) <= EXACT_ENTRIES,
    )
    return Plan(request, goal, center, scale, weights.count, count, most, dtype == ops.xp.float32)
