"""The PCA of the covariance that is expected of the complete data, given the entries it has.

The expectation is under a factor model of the standardised columns, so what fills the holes does
not depend on the columns' units. Only the PCA does.
"""

import dataclasses
import math
from typing import Any

import numpy as np

from anypca._backend import Array, map_arrays
from anypca._backend.numpy import is_two_floats
from anypca._contract import MATRIX_LIMIT, warn_unless
from anypca._data.holes import Extent, Filled, extent_of, observed_in
from anypca._data.rows import Rows, Source, subtract
from anypca._fitting.expected import ExpectedScatter
from anypca._fitting.factor_analysis import fit_factors
from anypca._fitting.in_memory import fit_complete
from anypca._fitting.pipeline import Refusal, fit_source
from anypca._fitting.plan import Plan
from anypca._input.features import Names, list_names
from anypca._linalg import krylov
from anypca._linalg.basics import hypot, length, nonzero, root, two_floats
from anypca._linalg.eigen import graded_eigh
from anypca._linalg.orthogonal import extend_basis, orthonormalise
from anypca._model.imputer import Imputer
from anypca._model.model import Model
from anypca._model.signs import leading_signs

_TOLERANCE = 1e-4  # In any precision, since the holes leave far more doubt than this.
# As many factors as components would understate the correlations, so there are twice as many, or
# this many more, where there are the rows to determine them.
_FEWEST_SPARE_FACTORS = 6
_ROWS_PER_FACTOR = 10
_FIRST_NOISE = 0.5  # A share of each feature's spread.
_FEWEST_BLOCKS = 4  # With no more features than so many blocks of vectors, iterating saves nothing.


def fit_em(source: Source, plan: Plan, refuse: Refusal) -> Model:
    _check_supported(source, plan)
    ops, extent = source.ops, extent_of(source)
    if ops.holds(~extent.has_holes):
        return fit_complete(source, plan, refuse)._imputing()
    if ops.holds((extent.lowest > -math.inf) & (extent.highest < math.inf)) is False:
        refuse()
    _check_columns(extent, plan.request.features.names)
    if isinstance(source, Rows) and is_two_floats(source.x.dtype) and plan.center is not False:
        return _fit_near(extent.lowest, source, plan, refuse)
    tolerance = plan.goal.tolerance._replace(relative=plan.request.tol or _TOLERANCE)
    plan = dataclasses.replace(plan, goal=plan.goal._replace(tolerance=tolerance))
    centre, spread, used = observed_in(source, extent)
    if plan.center is not True:  # The spread is then about the given centre.
        given = 0 * centre if plan.center is False else plan.center[:1, :]
        centre, spread = given, hypot(spread, centre - given)
    n = max(float(plan.n_samples), used)  # Weights that are proportions make the rows no fewer.
    start = _first_guess(source, plan, refuse, centre, nonzero(spread), n)
    scatter = fit_factors(start, n, plan.center is True, tolerance.relative)
    return _model_of(scatter, spread, plan, refuse)


def _fit_near(origin: Array, rows: Rows, plan: Plan, refuse: Refusal) -> Model:
    """The rounds keep the centre in one float, so long integers are measured from an origin."""
    if plan.center is not True:
        center = (plan.center[:1] - origin) + plan.center[1:]
        plan = dataclasses.replace(plan, center=np.concat([center, 0 * center]))
    model = fit_em(rows._replace(x=subtract(rows.x, origin)), plan, refuse)
    mean, remainder = two_floats(origin[0], model.mean)
    return model._replace(mean=mean, mean_remainder=remainder)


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


def _count_factors(plan: Plan, n: float, d: int) -> int:
    k = plan.n_components
    supported = min(int(n / _ROWS_PER_FACTOR), plan.max_components)
    count = max(k, min(k + max(k, _FEWEST_SPARE_FACTORS), supported))
    count = min(count, max(d - 1, 1))  # With the noise, d - 1 factors give any covariance.
    if d * count**2 > MATRIX_LIMIT**2:
        raise MemoryError(
            f"missing='em' needs a {count} × {count} matrix for each of {d:,} features; "
            f"ask for at most {int(MATRIX_LIMIT / math.sqrt(d) / 2)} components"
        )
    return count


def _first_guess(
    source: Source, plan: Plan, refuse: Refusal, centre: Array, unit: Array, n: float
) -> ExpectedScatter:
    """The loadings are those of the standardised data, with the centre in its holes."""
    count = _count_factors(plan, n, source.shape[-1])
    found = min(count, plan.goal.rank)
    goal = plan.goal._replace(count=found, nulls=count - found)
    wider = dataclasses.replace(plan, goal=goal, n_components=count)
    start = _fit_filled(source, wider, refuse, centre, unit)
    loadings = start.components * start.singular_values[:, None] / math.sqrt(plan.n_samples)
    imputer = Imputer(loadings=loadings, noise=source.ops.xp.full_like(unit, _FIRST_NOISE))
    return ExpectedScatter(source, centre, unit, imputer)


def _fit_filled(source: Source, plan: Plan, refuse: Refusal, centre: Array, scale: Array) -> Model:
    """The ordinary fit with the centre in the holes, in the widest precision."""
    ops, dtype = source.ops, source.dtype
    exact = ops.xp.concat([centre, 0 * centre])
    plan = dataclasses.replace(plan, center=exact, standardize=ops.cast(scale, dtype))
    model = fit_source(Filled(source, ops.cast(centre, dtype)), plan, refuse)
    return model._converted(ops, ops.wide)


def _model_of(scatter: ExpectedScatter, spread: Array, plan: Plan, refuse: Refusal) -> Model:
    source, ops = scatter.source, scatter.source.ops
    norms = root(scatter.diagonal())
    scale = _scale(source, plan, spread * (norms / math.sqrt(plan.n_samples - plan.request.ddof)))
    gains = spread / scale  # From the scatter's units to the model's, and 0 for a constant column.
    total = length(gains * norms)[0, :]
    start = _fit_filled(source, plan, refuse, scatter.centre, scale)
    shares, components, leftover = _eigenpairs(scatter, gains / nonzero(total), start, plan)
    signs = leading_signs(ops.cast(components, source.dtype))
    model = start._replace(
        features=dataclasses.replace(start.features, missing="em"),
        mean=scatter.centre[0, :],
        mean_remainder=0 * start.mean,
        components=ops.cast(signs, ops.wide) * components,
        singular_values=total * root(shares),
        leftover_norm=(total * root(leftover))[0],
        total_norm=total[0],
        imputer=map_arrays(lambda a: a * gains, scatter.imputer),
    )
    return model._converted(ops, source.dtype)


def _scale(source: Source, plan: Plan, deviations: Array) -> Array:
    """Each column's divisor, rounded as the model will hold it."""
    ops, scale = source.ops, plan.standardize
    if scale is True:
        scale = nonzero(deviations)
    elif scale is False:
        scale = ops.xp.ones_like(deviations)
    return ops.cast(ops.cast(scale, source.dtype), ops.wide)


def _eigenpairs(
    scatter: ExpectedScatter, gains: Array, start: Model, plan: Plan
) -> tuple[Array, Array, Array]:
    """The leading values, their vectors and the sum of the rest. The gains give a trace of 1."""
    ops, (k, d) = start.ops, start.components.shape
    xp, width = ops.xp, krylov.block_width(k, d)

    def product(vectors: Array) -> Array:
        return scatter.product(vectors * gains) * gains

    if d <= _FEWEST_BLOCKS * width:
        values, vectors = ops.in_float64(graded_eigh, product(ops.eye(d, ops.wide)))
        values, vectors = ops.cast(values, ops.wide), ops.cast(vectors, ops.wide)
        return values[:k], vectors[:k, :], xp.sum(values[k:])
    basis = extend_basis(orthonormalise(start.components), width, plan.goal.seed)
    target = krylov.Target(count=k, tolerance=plan.goal.tolerance, is_semidefinite=True)
    ritz, is_converged = krylov.leading_eigenpairs(product, basis, target)
    warn_unless(is_converged, "missing='em'", "try a larger tol")
    # The subtraction can cancel, but what is left is no less than the spare values.
    leftover = xp.maximum(1 - xp.sum(ritz.values[:k]), xp.sum(ritz.values[k:]))
    return ritz.values[:k], orthonormalise(ritz.vectors[:k, :]), leftover
