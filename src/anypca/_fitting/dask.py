"""Fitting a Dask array on its workers, in as few passes as the solver needs."""

import functools
import operator
from typing import Any

import dask
import numpy as np

from anypca._backend import Array, DType
from anypca._contract import MATRIX_LIMIT
from anypca._fitting.moments import Moments, moments
from anypca._fitting.pipeline import fit_samples
from anypca._fitting.plan import Plan
from anypca._input.finite import refuse_non_finite
from anypca._model.model import Model
from anypca._solvers.choice import first_choice
from anypca._view.dask import DaskSamples, reduce_tasks
from anypca._view.dense import DenseSamples

# A pass may mean reading from storage, so up to this width the single one of the moments wins.
_ONE_PASS_WIDTH = 2048


def fit_dask(
    x: Any, weights: Array | None, dtype: DType, center: Array, standardize: Array, plan: Plan
) -> Model:
    samples = DaskSamples(x if x.ndim == 2 else x.reshape(-1, x.shape[-1]), weights, dtype)
    refuse = functools.partial(_refuse_non_finite, samples)
    if not _takes_one_pass(samples, plan):
        return fit_samples(samples, center, standardize, plan, refuse)
    (chunks,) = samples.whole_along(1).chunks()
    tasks = [dask.delayed(_moments)(chunk, plan.request.tol) for chunk, _ in chunks]
    try:
        total = reduce_tasks(tasks, operator.add).compute()
    except ValueError:
        refuse()  # A worker knows a value's place only within its own chunk.
        raise
    return total._fit(center, standardize, plan)


def _takes_one_pass(samples: DaskSamples, plan: Plan) -> bool:
    n, d = samples.x.shape
    if plan.request.solver != "auto":
        return plan.request.solver == "covariance"
    if d > min(n, MATRIX_LIMIT):
        return False
    return d <= _ONE_PASS_WIDTH or first_choice((n, d), samples.ops, 1.0, plan.goal) == "covariance"


def _moments(samples: DenseSamples, tol: float | None) -> Moments:
    weights = None if samples.weights is None else samples.weights[:, 0]
    return moments(samples.x, weights=weights, tol=tol)


def _refuse_non_finite(samples: DaskSamples) -> None:
    is_bad = ~np.isfinite(samples.x).all(axis=1)
    if samples.weights is not None:
        is_bad &= samples.weights[:, 0] > 0
    row = int(is_bad.argmax().compute())
    weights = None if samples.weights is None else samples.weights[row : row + 1]
    refuse_non_finite(samples.x[row : row + 1].compute(), weights, None, first_row=row)
