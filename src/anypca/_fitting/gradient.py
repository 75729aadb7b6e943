"""A fit that carries gradients: solved with them stopped, and then given their effect."""

import dataclasses
from collections.abc import Callable
from typing import Any

from anypca._backend import Array, is_array, map_arrays
from anypca._data.rows import Rows
from anypca._data.statistics import statistics_about
from anypca._fitting.finish import finish
from anypca._fitting.pipeline import Refusal, centred, fit_source, prepare, solve
from anypca._fitting.plan import Plan
from anypca._linalg.derivative import perturbation
from anypca._model.model import Model
from anypca._solvers.choice import check_size

_FACTS = ("solver_code", "max_components", "floor", "epsilon")


def fit_differentiably(rows: Rows, plan: Plan, refuse: Refusal) -> Model:
    ops = rows.ops
    inputs = (rows.x, rows.weights, rows.count, plan.center, plan.standardize)
    is_traced = any(ops.is_traced(ops.stop_gradient(a)) for a in filter(is_array, inputs))
    if is_traced:
        plan.request.check_fixed_count("under tracing")
    # Both routes must give the same tree, so what may differ between them is set afterwards.
    facts: list[dict[str, Any]] = []

    def route(method: Callable[..., Model]) -> Callable[..., Model]:
        def run(*arrays: Array) -> Model:
            rest = iter(arrays)
            x, weights, count, center, scale = (next(rest) if is_array(a) else a for a in inputs)
            live = dataclasses.replace(plan, center=center, standardize=scale, n_samples=count)
            model = method(
                rows._replace(x=x, weights=weights, count=count), live, refuse, is_traced
            )
            facts.append({name: getattr(model, name) for name in _FACTS})
            return model._replace(count=None, **dict.fromkeys(_FACTS))

        return run

    model = ops.differentiable(route(fit_source), route(_fit_perturbed), *filter(is_array, inputs))
    count = rows.count[..., 0, 0] if is_array(rows.count) else rows.count
    return model._replace(**facts[0], count=count)


def _fit_perturbed(rows: Rows, plan: Plan, refuse: Refusal, is_traced: bool) -> Model:
    ops, goal = rows.ops, plan.goal
    check_size("svd", rows.shape[-2], rows.shape[-1], goal.rank)
    frozen, center, scale = map_arrays(ops.stop_gradient, (rows, plan.center, plan.standardize))
    # A component's derivative has a term for each of the others, so all are solved for.
    whole_plan = dataclasses.replace(
        plan,
        goal=goal.with_count(goal.rank),
        center=center,
        standardize=scale,
        n_samples=frozen.count,
    )
    operator, centring, method = prepare(frozen, whole_plan, refuse, is_traced)
    whole, method = solve(operator, centring, method, whole_plan.goal)
    whole = map_arrays(lambda a: ops.cast(a, rows.dtype), whole)
    count = goal.count_among(whole.values)

    statistics = statistics_about(rows, centring.terms.shift, centring.terms.unit)
    operator, centring = centred(
        rows, statistics._replace(is_moderate=centring.terms.unit is None), plan
    )
    vectors = whole.vectors[..., :count, :]
    growth, turn, ties = perturbation(
        operator.product(vectors), whole.values, whole.vectors, goal.tolerance
    )
    is_left = ops.cast(ops.arange(whole.values.shape[-1]) >= count, rows.dtype)
    leftover = ops.xp.sum(is_left * whole.values, axis=-1, keepdims=True)
    solution = whole._replace(
        values=whole.values[..., :count] + growth,
        vectors=vectors + turn,
        leftover=leftover - ops.xp.sum(growth, axis=-1, keepdims=True),
        ties=ties,
    )
    return finish(solution, centring, method, plan)
