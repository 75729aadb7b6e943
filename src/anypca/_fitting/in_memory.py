"""Fitting rows in memory: with gradients if they are wanted, and a large stack in parts."""

import dataclasses
import functools
import math
import operator

from anypca._backend import is_array, map_arrays
from anypca._data.rows import Rows, Source
from anypca._fitting.gradient import fit_differentiably
from anypca._fitting.pipeline import Refusal, fit_source
from anypca._fitting.plan import Plan
from anypca._fitting.small import fit_small
from anypca._model.model import Model
from anypca._solvers.choice import first_method

_WORKING_BYTES = 8  # For each entry of a part of a stack.


def fit_complete(source: Source, plan: Plan, refuse: Refusal) -> Model:
    """The fit of any source that has no holes."""
    if isinstance(source, Rows):
        return fit_rows(source, plan, refuse)
    return fit_source(source, plan, refuse)


def fit_rows(rows: Rows, plan: Plan, refuse: Refusal) -> Model:
    inputs = (rows.x, rows.weights, plan.center, plan.standardize)
    if any(map(rows.ops.may_differentiate, inputs)):
        return fit_differentiably(rows, plan, functools.partial(_fit_plainly, refuse=refuse))
    return _fit_plainly(rows, plan, refuse)


def _fit_plainly(rows: Rows, plan: Plan, refuse: Refusal) -> Model:
    ops = rows.ops
    inputs = (rows.x, rows.weights, plan.center, plan.standardize)
    is_traced = any(map(ops.is_traced, inputs))
    if is_traced:
        plan.request.check_fixed_count("under tracing")
        return fit_source(rows, plan, refuse, is_traced)
    if len(rows.shape) > 2 and math.prod(rows.shape) > ops.profile.stack_entries:
        return _fit_in_parts(rows, plan, refuse)
    model = fit_small(rows, plan)
    return fit_source(rows, plan, refuse) if model is None else model


def _fit_in_parts(rows: Rows, plan: Plan, refuse: Refusal) -> Model:
    ops, (problems, *others) = rows.ops, rows.shape
    entries = int(ops.profile.stack_entries)
    size = max(1, entries // math.prod(others))
    if plan.request.solver == "auto":  # One choice for all the parts.
        method = first_method(rows, plan.goal, can_loop=True)
        plan = dataclasses.replace(plan, request=dataclasses.replace(plan.request, solver=method))

    def fit_part(start: int) -> list[Model]:
        part = map_arrays(lambda a: a[start : min(start + size, problems), ...], rows)
        return [fit_source(part, dataclasses.replace(plan, n_samples=part.count), refuse)]

    models = ops.reduce_items(
        fit_part, range(0, problems, size), _WORKING_BYTES * entries, operator.add
    )
    arrays = (name for name, value in vars(models[0]).items() if is_array(value))
    return models[0]._replace(**{a: ops.xp.concat([getattr(m, a) for m in models]) for a in arrays})
