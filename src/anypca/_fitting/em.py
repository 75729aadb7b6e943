"""Probabilistic PCA of the entries that are there, by expectation-maximisation.

It starts from the ordinary fit of the data with its holes filled. Each round is one pass: it infers
every row's factors, and regresses each feature on them over the rows that have that feature. The
factors are then made white again, which saves most of the rounds that plain EM would take (Liu,
Rubin and Wu, "Parameter expansion to accelerate EM", 1998).
"""

import dataclasses
import functools
import math
import warnings
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from anypca._backend import Array, Tree, backend_of, step
from anypca._contract import MATRIX_LIMIT, AccuracyWarning, _callers_level
from anypca._data.holes import Block, Extent, Filled, extent_of, mean_and_spread, sum_blocks
from anypca._data.progress import with_progress
from anypca._data.rows import Rows, Source
from anypca._fitting.finish import leading_signs
from anypca._fitting.pipeline import Refusal, fit_source
from anypca._fitting.plan import Plan
from anypca._input.features import Names, list_names
from anypca._linalg.basics import diagonal, hypot, length, nonzero, root
from anypca._linalg.eigen import squared_svd
from anypca._model.imputer import (
    LEAST_NOISE_POWER,
    Imputer,
    as_matrices,
    as_rows,
    each_times,
    outer_products,
    positive_inverse,
)
from anypca._model.model import Model

_TOLERANCE = 1e-4  # In any precision, since the holes leave far more doubt than this.
_MOST_ROUNDS = 2000
_FIRST_NOISE, _COOLING = 0.1, 0.5  # A share of the first deviation, and its factor in each round.
_ABOVE_NOISE = 1.5  # A component that sank into the noise could never grow again.
_SLOWEST_RATE = 0.99  # Changes that seem to shrink more slowly than this are mostly rounding.
_ROUNDINGS = 8  # A round may move a deviation by this many of the first one's, to no purpose.


class _Estimate(Tree):
    """In units of the start's first deviation, about the start's centre. Variances divide by n."""

    offset: Array  # (1, d)
    components: Array
    deviations: Array  # (k, 1)
    noise: Array  # (1, 1)


_Round = Callable[[_Estimate], _Estimate]


class _Sums(NamedTuple):
    """Weighted sums for z, a row's factors followed by 1. The first two are for each feature."""

    products: Array  # (d, (k + 1)²): of zᵀ·z, over the rows that have the feature.
    targets: Array  # (d, k + 1): of the feature times z.
    moments: Array  # (1, (k + 1)²): of zᵀ·z, over all rows.
    squares: Array  # (1, 1): of the squared residuals of all entries.


def fit_em(source: Source, plan: Plan, refuse: Refusal) -> Model:
    _check_supported(source, plan)
    ops, extent = source.ops, extent_of(source)
    if ops.holds(~extent.has_holes):
        return fit_source(source, plan, refuse)._imputing()
    if ops.holds((extent.lowest > -math.inf) & (extent.highest < math.inf)) is False:
        refuse()
    _check_columns(extent, plan.request.features.names)
    _check_size(plan.n_components, source.shape[-1])
    return _fit_with_holes(source, plan, refuse, extent)._imputing()


def _fit_with_holes(source: Source, plan: Plan, refuse: Refusal, extent: Extent) -> Model:
    ops, xp = source.ops, source.ops.xp
    centre, scale, spreads = _units(source, plan, extent)
    start = _start(source, plan, refuse, centre, scale)

    first = nonzero(ops.cast(start.singular_values[:1], ops.wide)) / math.sqrt(plan.n_samples)
    spreads = spreads / first
    smallest = xp.min(xp.where((spreads > 0) & (spreads < 1), spreads, 1.0), axis=-1, keepdims=True)
    least = ops.epsilon(ops.wide) ** LEAST_NOISE_POWER * smallest
    advance = functools.partial(_round, source, plan.center is True, centre, first * scale, least)
    estimate = _estimate_of(start)
    if plan.n_components < source.shape[-1]:  # Otherwise no noise lies outside the components.
        estimate = _anneal(advance, estimate, least)
    estimate = _converge(advance, estimate, least, plan.request.tol or _TOLERANCE)
    mean = centre + estimate.offset * first * scale
    return _model_of(estimate, start, first * math.sqrt(plan.n_samples), mean)


def _check_supported(source: Source, plan: Plan) -> None:
    if source.filled is not None:
        raise TypeError("missing='em' needs dense data; make it dense, or use missing='drop'")
    inputs = [plan.center, plan.standardize, plan.n_samples]
    if isinstance(source, Rows):
        inputs.append(source.x)
    if any(map(source.ops.may_differentiate, inputs)):
        raise ValueError(
            "missing='em' repeats until it converges, so it cannot be traced or differentiated. "
            "Fit on plain values; the model's methods can be both"
        )


def _check_columns(extent: Extent, names: Names | None) -> None:
    empty = np.flatnonzero(extent.ops.to_numpy(extent.lowest > extent.highest))
    if empty.size:
        labels: list[Any] = [names[i] for i in empty] if names else empty.tolist()
        raise ValueError(f"x has no values in column {list_names(labels)}; drop such columns")


def _check_size(k: int, d: int) -> None:
    if d * k * k > MATRIX_LIMIT**2:
        raise MemoryError(
            f"missing='em' needs a {k} × {k} matrix for each of {d:,} features; "
            f"ask for at most {int(MATRIX_LIMIT / math.sqrt(d))} components"
        )


def _units(source: Source, plan: Plan, extent: Extent) -> tuple[Array, Array, Array]:
    """The first centre, the scale, and the spread of each column about one and under the other."""
    ops = source.ops
    mean, spread = mean_and_spread(source, extent)
    centre = mean
    if plan.center is not True:
        centre = 0 * mean if plan.center is False else plan.center
        spread = hypot(spread, mean - centre)
    scale = ops.xp.ones_like(mean)
    if plan.standardize is True:
        scale = nonzero(spread * math.sqrt(plan.n_samples / (plan.n_samples - plan.request.ddof)))
    elif plan.standardize is not False:
        scale = plan.standardize
    scale = ops.cast(ops.cast(scale, source.dtype), ops.wide)  # As the model will hold it.
    return centre, scale, spread / scale


def _start(source: Source, plan: Plan, refuse: Refusal, centre: Array, scale: Array) -> Model:
    ops, dtype = source.ops, source.dtype
    tolerance = plan.goal.tolerance._replace(relative=_TOLERANCE)
    plan = dataclasses.replace(
        plan,
        goal=plan.goal._replace(tolerance=tolerance),
        center=centre,
        standardize=ops.cast(scale, dtype),
    )
    return fit_source(Filled(source, ops.cast(centre, dtype)), plan, refuse)


@step
def _estimate_of(model: Model) -> _Estimate:
    ops = model.ops
    model = model._converted(ops, ops.wide)
    first = nonzero(model.singular_values[None, :1])
    return _Estimate(
        offset=0 * model.mean[None, :],
        components=model.components,
        deviations=model.singular_values[:, None] / first,
        noise=model._noise_norm() / first,
    )


def _round(
    source: Source, fits_mean: bool, centre: Array, unit: Array, least: Array, estimate: _Estimate
) -> _Estimate:
    imputer = Imputer.of(estimate.components, estimate.deviations, estimate.noise, least)
    origin = centre + estimate.offset * unit
    sums = sum_blocks(source, _expect, origin, unit, imputer, imputer.width)
    move, loadings, noise = _maximise(imputer, sums, fits_mean)
    values, components = source.ops.in_float64(squared_svd, loadings)
    return _Estimate(
        offset=(origin - centre) / unit + move,
        components=components,
        deviations=root(values[:, None] + noise**2),
        noise=noise,
    )


def _anneal(advance: _Round, estimate: _Estimate, least: Array) -> _Estimate:
    """Take rounds with too much noise, so that small components form after the large ones.

    Otherwise they can settle on what the filled holes have left of the large ones.
    """
    xp, level = estimate.ops.xp, _FIRST_NOISE
    while level > max(_COOLING * float(estimate.deviations[-1, 0]), float(least[0, 0])):
        floor = xp.full_like(estimate.noise, level)
        deviations = xp.maximum(estimate.deviations, _ABOVE_NOISE * floor)
        noise = xp.maximum(estimate.noise, floor)
        estimate = advance(estimate._replace(deviations=deviations, noise=noise))
        level *= _COOLING
    return estimate


def _converge(advance: _Round, estimate: _Estimate, least: Array, tolerance: float) -> _Estimate:
    """Take rounds until the variances are within the tolerance of where they are heading."""
    previous = 0.0
    for _ in with_progress(iter(range(_MOST_ROUNDS)), None, "round"):
        older, estimate = estimate, advance(estimate)
        change = float(_change(older, estimate, least))
        # Changes that shrink at a steady rate add up to a geometric series.
        rate = min(change / previous, _SLOWEST_RATE) if previous else _SLOWEST_RATE
        if change <= (1 - rate) * tolerance:
            return estimate
        previous = change
    warnings.warn(
        f"missing='em' did not converge in {_MOST_ROUNDS} rounds: the entries that are there "
        "hardly determine so many components. Ask for fewer, or for a larger tol",
        AccuracyWarning,
        stacklevel=_callers_level(),
    )
    return estimate


def _expect(block: Block, imputer: Imputer) -> _Sums:
    ops, (rows, is_seen, weights) = imputer.ops, block
    xp, factors = ops.xp, imputer.factors(rows, is_seen)
    means, covariances = factors
    z = xp.concat([means, xp.ones_like(weights)], axis=-1)
    covariances = xp.concat([covariances, xp.zeros_like(covariances[:, :, :1])], axis=-1)
    covariances = xp.concat([covariances, xp.zeros_like(covariances[:, :1, :])], axis=-2)
    products = weights * as_rows(outer_products(z) + covariances)

    residuals = imputer.expected(factors)
    residuals *= is_seen
    residuals -= rows
    # The doubt about the factors adds the noise's variance once for each that the row pins down.
    pinned = xp.sum(1 - diagonal(factors.covariances), axis=-1, keepdims=True)
    squares = xp.sum(residuals**2, axis=-1, keepdims=True) + imputer.noise**2 * pinned
    return _Sums(
        products=ops.inner(is_seen, products),
        targets=ops.inner(rows, weights * z),
        moments=ops.column_sums(products),
        squares=ops.column_sums(weights * squares),
    )


@step
def _maximise(imputer: Imputer, sums: _Sums, fits_mean: bool) -> tuple[Array, Array, Array]:
    """The move of the mean, and the new loadings and noise."""
    ops, k = imputer.ops, imputer.loadings.shape[0]
    xp, count = ops.xp, sums.moments[:, -1:]
    size = k + fits_mean
    products = as_matrices(sums.products / count, k + 1)[:, :size, :size]
    old = xp.concat([imputer.loadings, 0 * imputer.loadings[:1, :]])[:size, :].mT
    # As a correction, the regression gives the new residuals without cancelling.
    slopes = sums.targets[:, :size] / count - each_times(products, old)
    correction = each_times(positive_inverse(products), slopes)
    squares = sums.squares - count * xp.sum(correction * slopes)
    noise = root(squares / xp.sum(sums.products[:, -1]))

    new = (old + correction).mT
    moments = as_matrices(sums.moments / count, k + 1)[0, ...]
    loadings, covariance, move = new[:k, :], moments[:k, :k], 0 * new[:1, :]
    if fits_mean:
        mean = moments[k:, :k]
        covariance = covariance - mean.mT * mean
        move = new[k:, :] + ops.matmul(mean, loadings)
    variances, axes = ops.factorise("eigh", covariance)
    return move, ops.matmul((axes * root(variances)).mT, loadings), noise


@step
def _change(old: _Estimate, new: _Estimate, least: Array) -> Array:
    """The largest relative change in a variance, beyond rounding."""
    ops, (k, d) = old.ops, old.components.shape
    xp = ops.xp
    before, after = (xp.concat([e.deviations, e.noise])[: min(k + 1, d), :] for e in (old, new))
    rounding = _ROUNDINGS * ops.epsilon(after.dtype) * after[:1, :]
    moved = abs(xp.maximum(after, least) - xp.maximum(before, least)) - rounding
    return 2 * xp.max(xp.where(moved > 0, moved, 0.0) / xp.maximum(after, least))


@step
def _model_of(estimate: _Estimate, start: Model, norm: Array, mean: Array) -> Model:
    """`norm` is the singular value of a deviation of 1."""
    ops, dtype, (k, d) = backend_of(start), start.mean.dtype, start.components.shape
    singular_values = norm * estimate.deviations[:, 0]
    leftover = norm * math.sqrt(d - k) * estimate.noise[0, :]
    components = ops.cast(estimate.components, dtype)
    model = start._converted(ops, ops.wide)._replace(
        mean=mean[0, :],
        mean_remainder=0 * mean[0, :],
        components=ops.cast(leading_signs(components), ops.wide) * estimate.components,
        singular_values=singular_values,
        leftover_norm=leftover[0],
        total_norm=length(ops.xp.concat([singular_values, leftover]))[0],
    )
    return model._converted(ops, dtype)
