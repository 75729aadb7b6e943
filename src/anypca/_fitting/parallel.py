"""Parallel analysis: keep the components that stand out from those of shuffled columns.

From Horn, "A rationale and test for the number of factors in factor analysis" (1965), with the
permutations of Buja and Eyuboglu, "Remarks on parallel analysis" (1992).
"""

import dataclasses
import math

import numpy as np

from anypca._backend import Array, backend_of, map_arrays
from anypca._data.progress import with_progress
from anypca._data.rows import Rows
from anypca._fitting.pipeline import Refusal, fit_source
from anypca._fitting.plan import Plan

_PERCENTILE = 95
_DRAWS = 100
# Large data gets fewer, as its shuffled spectrum hardly varies. 19 still have a 95th percentile.
_DRAWS_IF_LARGE = 19
_LARGE_ENTRIES = 2**20
_FEWEST_DRAWS = 5
# The draws stop once a threshold this many deviations either side of their mean gives one count.
_BEYOND_DOUBT = 8
_FIRST_COUNT, _GROWTH = 32, 4  # Of the components that are compared.
_TOLERANCE = 1e-4
_INDEX_BYTES = 8


def parallel_count(rows: Rows, plan: Plan, refuse: Refusal) -> int:
    """The leading components whose variances are above their thresholds, and at least 1."""
    ops = rows.ops
    if plan.center is not True:
        raise ValueError("n_components='parallel' compares variances, so it needs center=True")
    rows, scale = map_arrays(ops.stop_gradient, (rows, plan.standardize))
    if any(map(ops.is_traced, (rows.x, rows.weights, scale))):
        raise ValueError(
            "n_components='parallel' is not possible under tracing: the shape of the result would "
            "depend on the data. Pass a count"
        )
    x = _rows_that_count(rows)
    goal = plan.goal._replace(tolerance=plan.goal.tolerance._replace(relative=_TOLERANCE))
    rng = np.random.default_rng(goal.seed)
    most_draws = _DRAWS_IF_LARGE if math.prod(x.shape) > _LARGE_ENTRIES else _DRAWS

    def shares(x: Array, count: int) -> np.ndarray:
        leading = dataclasses.replace(
            plan, goal=goal.with_count(count), n_components=count, standardize=scale
        )
        return fit_source(Rows.of(x, None, rows.dtype), leading, refuse)._shares()

    def count_among(count: int) -> int:
        real, draws = shares(x, count), []
        for _ in with_progress(range(most_draws), None, "shuffle"):
            draws.append(shares(_shuffled(x, rng), count))
            if len(draws) >= _FEWEST_DRAWS and _is_beyond_doubt(real, draws):
                break
        # At this rank, a share from the same distribution is higher just 5% of the time.
        return _leading_above(real, np.percentile(draws, _PERCENTILE, axis=0, method="weibull"))

    count = min(_FIRST_COUNT, goal.rank)
    while (kept := count_among(count)) == count < goal.rank:
        count = min(_GROWTH * count, goal.rank)
    return max(kept, 1)


def _rows_that_count(rows: Rows) -> Array:
    ops, x = rows.ops, rows.x[..., 0 : rows.shape[-2], :]  # Pooled rows become one array.
    if rows.weights is None:
        return x
    weights = ops.to_numpy(rows.weights)[:, 0]
    if not np.isin(weights, (0, 1)).all():
        raise ValueError(
            "n_components='parallel' shuffles single rows, so weights must be 0 or 1. "
            "Repeat the rows instead, or pass a count"
        )
    return ops.xp.take(x, ops.from_numpy(np.flatnonzero(weights), ops.arange(1).dtype), axis=0)


def _shuffled(x: Array, rng: np.random.Generator) -> Array:
    """A copy with each column in an order of its own, the same on every backend."""
    ops, (n, d) = backend_of(x), x.shape
    width = max(ops.profile.block_bytes // (_INDEX_BYTES * n), 1)
    parts = []
    for start in range(0, d, width):
        columns = x[:, start : min(start + width, d)].mT
        order = rng.permuted(np.tile(np.arange(n), (columns.shape[0], 1)), axis=-1)
        order = ops.beside(ops.from_numpy(order, ops.arange(1).dtype), x)
        parts.append(ops.xp.take_along_axis(columns, order, axis=-1))
    return ops.xp.concat(parts).mT


def _is_beyond_doubt(real: np.ndarray, draws: list[np.ndarray]) -> bool:
    mean = np.mean(draws, axis=0)
    margin = _BEYOND_DOUBT * np.std(draws, axis=0, ddof=1)
    return _leading_above(real, mean - margin) == _leading_above(real, mean + margin)


def _leading_above(shares: np.ndarray, thresholds: np.ndarray) -> int:
    return int(np.cumprod(shares > thresholds).sum())
