"""Fitting dense arrays: with gradients if they are wanted, and a large stack in parts."""

import math
from collections.abc import Callable, Sequence

from anypca._backend import Array, is_array, map_arrays
from anypca._fitting.finish import finish
from anypca._fitting.pipeline import checked_survey, fit_samples, solve
from anypca._fitting.plan import Plan
from anypca._linalg.basics import nonzero
from anypca._linalg.derivative import perturbation
from anypca._model.model import Model
from anypca._solvers.choice import check_size, first_choice
from anypca._solvers.problem import leading_part
from anypca._view.base import centring_for
from anypca._view.dense import DenseSamples
from anypca._view.fused import FusedSamples
from anypca._view.survey import measure

_STACK_PART = 3 * 2**20  # Entries of a stack that stay in cache through all the passes.
_FACTS = ("solver_code", "max_components", "floor", "epsilon")


def fit_dense(
    samples: DenseSamples, center: Array, standardize: Array, plan: Plan, refuse: Callable[[], None]
) -> Model:
    ops = samples.ops
    inputs = (samples.x, samples.weights, samples.count, center, standardize)
    if not any(map(ops.may_differentiate, inputs)):
        return _fit_plain(samples, center, standardize, plan, refuse)

    # Both routes must give the same tree, so what may differ between them is set afterwards.
    facts = []

    def route(method: Callable[..., Model]) -> Callable[..., Model]:
        def run(*arrays: Array) -> Model:
            rest = iter(arrays)
            x, weights, count, *options = (next(rest) if is_array(a) else a for a in inputs)
            model = method(
                samples._replace(x=x, weights=weights, count=count), *options, plan, refuse
            )
            facts.append({name: getattr(model, name) for name in _FACTS})
            return model._replace(count=None, **dict.fromkeys(_FACTS))

        return run

    model = ops.differentiable(route(_fit_plain), route(_fit_ruled), *filter(is_array, inputs))
    count = samples.count[..., 0, 0] if is_array(samples.count) else samples.count
    return model._replace(**facts[0], count=count)


def _fit_plain(
    samples: DenseSamples, center: Array, standardize: Array, plan: Plan, refuse: Callable[[], None]
) -> Model:
    ops, x = samples.ops, samples.x
    if center is True and standardize is False and _takes_one_pass(samples, plan):
        return fit_samples(FusedSamples(samples), center, standardize, plan, refuse)
    size = max(1, _STACK_PART // math.prod(x.shape[1:]))
    if x.ndim == 2 or x.shape[0] <= size or ops.on_gpu or ops.compiles:
        return fit_samples(samples, center, standardize, plan, refuse)

    def fit_part(start: int) -> Model:
        part = map_arrays(lambda a: a[start : min(start + size, x.shape[0]), ...], samples)
        return fit_samples(part, center, standardize, plan, refuse)

    def fit_parts(starts: Sequence[int]) -> list[Model]:
        return list(map(fit_part, starts))

    shares = ops.spread_over_threads(fit_parts, range(0, x.shape[0], size), 8 * _STACK_PART)
    models = [model for share in shares for model in share]
    arrays = (name for name, value in vars(models[0]).items() if is_array(value))
    return models[0]._replace(**{a: ops.xp.concat([getattr(m, a) for m in models]) for a in arrays})


def _takes_one_pass(samples: DenseSamples, plan: Plan) -> bool:
    """Whether this is a large covariance fit on a CPU, for which reading the data is dear."""
    ops, x, solver = samples.ops, samples.x, plan.request.solver
    if math.prod(x.shape) < 2**22 or x.ndim > 2 or samples.weights is not None or ops.on_gpu:
        return False
    if solver == "auto":
        solver = first_choice(tuple(x.shape), ops, 1.0, plan.goal)
    return solver == "covariance" and is_array(x) and ops.can_assemble(x)


def _fit_ruled(
    samples: DenseSamples, center: Array, standardize: Array, plan: Plan, refuse: Callable[[], None]
) -> Model:
    """Solve with gradients stopped, then add their first-order effect."""
    ops, ddof = samples.ops, plan.request.ddof
    check_size("svd", samples.x.shape[-2], samples.x.shape[-1], plan.rank)
    frozen, fixed_center, fixed_scale = map_arrays(
        ops.stop_gradient, (samples, center, standardize)
    )
    columns = checked_survey(frozen, standardize is True, refuse)
    # A component's derivative has a term for each of the others, so all are solved for.
    whole, solver = solve(
        frozen,
        centring_for(columns, fixed_center, fixed_scale, ddof),
        plan,
        plan.goal.with_count(plan.rank),
    )
    count = plan.goal.count_among(whole.values)
    solution = leading_part(whole.values, whole.vectors, count, samples.dtype)

    live, _ = measure(samples, columns.mean, nonzero(columns.spread))
    centring = centring_for(live._replace(count=samples.count), center, standardize, ddof)
    images = samples.centred(centring).product(solution.vectors)
    growth, turn, ties = perturbation(images, whole.values, whole.vectors, plan.goal.tolerance)
    solution = solution._replace(
        values=solution.values + growth,
        vectors=solution.vectors + turn,
        leftover=solution.leftover - ops.xp.sum(growth, axis=-1, keepdims=True),
        ties=ties,
    )
    return finish(solution, centring, plan, solver)
