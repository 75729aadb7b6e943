"""A fit that carries gradients: made with them stopped, and then given their effect."""

import dataclasses
import math
from collections.abc import Callable
from typing import Any

from anypca import _tuning
from anypca._backend import Array, is_array, map_arrays, step
from anypca._contract import Tolerance
from anypca._data.rows import Rows
from anypca._fitting.live import Live, live_statistics
from anypca._fitting.plan import Plan
from anypca._linalg.basics import nonzero
from anypca._linalg.derivative import Known, perturbation
from anypca._model.model import Model
from anypca._model.whitening import Span
from anypca._solvers import choice, cost

Fit = Callable[[Rows, Plan], Model]


def fit_differentiably(rows: Rows, plan: Plan, fit: Fit) -> Model:
    """The model of `fit`, with derivatives by the rows, their weights, a centre and a scale."""

    def plan_for(rows: Rows, center: Array, scale: Array) -> Plan:
        return dataclasses.replace(plan, center=center, standardize=scale, n_samples=rows.count)

    def plain(rows: Rows, *options: Array) -> Model:
        return fit(rows, plan_for(rows, *options))

    def with_gradient(rows: Rows, *options: Array) -> Model:
        frozen, fixed = map_arrays(rows.ops.stop_gradient, (rows, options))
        model, known = _fit_for_gradient(frozen, plan_for(frozen, *fixed), fit)
        return _with_derivatives(model, known, rows, *options)

    return rows.ops.differentiable(plain, with_gradient, rows, plan.center, plan.standardize)


def _fit_for_gradient(rows: Rows, plan: Plan, fit: Fit) -> tuple[Model, Known]:
    """The model, and the eigenpairs from which its derivatives follow most cheaply."""
    ops = rows.ops
    if plan.request.fraction or plan.request.is_mle:
        plan = _with_count(plan, fit(rows, plan).n_components)
    count, goal, method = plan.n_components, plan.goal, plan.request.solver
    inputs = (rows.x, rows.weights, plan.center, plan.standardize)
    can_loop = ops.loops_when_traced or not any(map(ops.is_traced, inputs))
    if method == "auto":
        method = choice.first_method(rows, goal, can_loop)

    plan = dataclasses.replace(plan, goal=goal._replace(needs_directions=True))
    is_direct = method != "randomized"
    if is_direct and count < goal.rank and (not can_loop or _whole_pays(rows, count)):
        plan = _with_count(plan, goal.rank)
        # The caller asked for none of the others, so no warning may be about them.
        plan = dataclasses.replace(plan, goal=plan.goal._replace(may_change_method=True))
    model = fit(rows, plan)
    return model.truncate(count), _known(model, goal.tolerance, model.n_components >= goal.rank)


def _with_count(plan: Plan, count: int) -> Plan:
    request = dataclasses.replace(plan.request, n_components=count)
    goal = plan.goal.with_count(min(count, plan.goal.rank))
    return dataclasses.replace(plan, request=request, goal=goal, n_components=count)


def _whole_pays(rows: Rows, count: int) -> bool:
    """Whether a direct method's other eigenpairs cost less than iterating in their place."""
    *stack, n, d = rows.shape
    profile, short = rows.ops.profile, min(n, d)
    if count > cost.most_worth_filtering(profile, (*stack, short, short)):
        return True  # They are found anyway.
    problems = math.prod(stack)
    one_pass = problems * n * d * (4 * count + profile.entry_cost) + profile.step_cost
    return problems * profile.eigh_cost(short) <= _tuning.USUAL_GRADIENT_PASSES * one_pass


@step
def _known(model: Model, tolerance: Tolerance, is_whole: bool) -> Known:
    roots = model.singular_values / nonzero(model.total_norm)[..., None]
    sizes = (model.column_sizes * roots[..., :1])[..., None, :]
    slacks = tolerance._replace(column_sizes=sizes).slack(roots**2, model.components)
    return Known(values=roots**2, vectors=model.components, slacks=slacks, is_whole=is_whole)


def _with_derivatives(model: Model, known: Known, rows: Rows, *options: Array) -> Model:
    live = live_statistics(model, rows, *options)
    n, d = rows.shape[-2:]
    is_formed = rows.filled is None and known.is_whole and d <= n
    is_formed &= model.n_components >= _tuning.FORMED_SCATTER_SHARE * d
    count = rows.count[..., 0, 0] if is_array(rows.count) else rows.count
    return model._replace(**_perturbed(model, known, live, is_formed), count=count)


@step
def _perturbed(model: Model, known: Known, live: Live, is_formed: bool) -> dict[str, Array]:
    xp, count = model.ops.xp, model.n_components
    operator = live.scatter.formed() if is_formed else live.scatter
    growth, turn, ties = perturbation(known, count, operator)

    def grown(norm: Array, growth: Array, is_null: Array) -> Array:
        """A norm whose square grows by this share of the total. A root has no slope at 0."""
        share = xp.where(is_null, 1.0, norm / nonzero(model.total_norm)[..., None]) ** 2
        return norm * xp.sqrt(1 + xp.where(is_null, 0.0, growth) / nonzero(share))

    total_growth, leftover = live.total_growth, model.leftover_norm[..., None]
    is_spent = leftover <= model._floor_of(0 * leftover)
    leftover = grown(leftover, total_growth - xp.sum(growth, axis=-1, keepdims=True), is_spent)
    return {
        "mean": live.mean,
        "scale": live.scale,
        "components": model.components + turn,
        "singular_values": grown(model.singular_values, growth, model._is_null()),
        "total_norm": model.total_norm * xp.sqrt(1 + total_growth)[..., 0],
        "leftover_norm": leftover[..., 0],
        "ties": ties / (1 + total_growth[..., None]),
        "span": _span(model, known, operator),
    }


def _span(model: Model, known: Known, operator: Any) -> Span:
    ops, count = model.ops, model.n_components
    # Null directions are left apart, since a whitening may drop them.
    is_discarded = ops.xp.zeros_like(known.values[..., count:], dtype=ops.xp.bool)
    is_joined = ops.xp.concat([~model._is_null(), is_discarded], axis=-1)
    growth, turn, ties = perturbation(known._replace(is_joined=is_joined), count, operator)
    coupling = ties + growth[..., None] * ops.eye(count, growth.dtype)
    return Span(turn=turn, coupling=coupling, is_given=ops.xp.ones_like(growth[..., :1]))
