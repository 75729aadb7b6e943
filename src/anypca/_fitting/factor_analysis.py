"""Factor analysis of the entries that are there, by expectation-maximisation.

Each round is one pass: it infers every row's factors, and regresses each feature on them over the
rows that have that feature. The factors are then made white again, which saves most of the rounds
that plain EM would take (Liu, Rubin and Wu, "Parameter expansion to accelerate EM", 1998). Two weak
priors keep a feature with few entries from being fitted exactly. Both vanish with the noise.
"""

import math
from typing import NamedTuple

from anypca._backend import Array, step
from anypca._contract import warn
from anypca._data.holes import Block
from anypca._data.progress import with_progress
from anypca._fitting.expected import ExpectedScatter
from anypca._linalg.basics import root
from anypca._model.imputer import (
    LEAST_NOISE_POWER,
    Imputer,
    as_matrices,
    each_times,
    flattened,
    outer_products,
    positive_inverse,
)

_MOST_ROUNDS = 2000
# The noise falls by no more than this factor in a round, so that small factors form after the large
# ones. Otherwise they can settle on what the filled holes have left of the large ones.
_COOLING = 0.5
_ENTRIES_PER_FACTOR = 4  # A feature that has fewer is made up to this with ones of average noise.


class _Sums(NamedTuple):
    """Weighted sums for z, a row's r factors followed by 1. The first three are by feature."""

    products: Array  # (d, (r + 1)²): of zᵀ·z, over the rows that have the feature.
    targets: Array  # (d, r + 1): of the feature times z.
    squares: Array  # (1, d): of the expected squared residuals.
    moments: Array  # (1, (r + 1)²): of zᵀ·z, over all rows.
    log_likelihood: Array  # (1, 1)


def fit_factors(
    scatter: ExpectedScatter, n: float, fits_mean: bool, tolerance: float
) -> ExpectedScatter:
    """The scatter under the likeliest centre and imputer, which are sought from those it has.

    Against the priors, the data counts as `n` rows.
    It stops when a round adds less than `tolerance` to the log-likelihood of the average entry.
    """
    xp = scatter.source.ops.xp
    previous = -math.inf
    for _ in with_progress(iter(range(_MOST_ROUNDS)), None, "round"):
        sums = scatter.summed(_expect)
        move, imputer = _maximise(scatter.imputer, _as_of(sums, n), fits_mean)
        scatter = scatter._replace(centre=scatter.centre + move * scatter.unit, imputer=imputer)
        likelihood = float(sums.log_likelihood[0, 0] / xp.sum(sums.products[:, -1]))
        if likelihood - previous < tolerance:
            return scatter
        previous = likelihood
    warn(
        f"missing='em' did not converge in {_MOST_ROUNDS} rounds: the entries that are there "
        "hardly determine so many components. Ask for fewer, or for a larger tol"
    )
    return scatter


def _expect(block: Block, imputer: Imputer) -> _Sums:
    ops, (rows, is_seen, weights) = imputer.ops, block
    xp, factors = ops.xp, imputer.factors(rows, is_seen)
    means, covariances = factors
    z = xp.concat([means, xp.ones_like(weights)], axis=-1)
    covariances = xp.concat([covariances, xp.zeros_like(covariances[:, :, :1])], axis=-1)
    covariances = xp.concat([covariances, xp.zeros_like(covariances[:, :1, :])], axis=-2)
    products = weights * flattened(outer_products(z) + covariances)
    residuals = rows - imputer.expected(factors)
    squares = is_seen * (residuals**2 + imputer.doubts(factors))
    return _Sums(
        products=ops.inner(is_seen, products),
        targets=ops.inner(rows, weights * z),
        squares=ops.inner(weights, squares),
        moments=ops.column_sums(products),
        log_likelihood=ops.inner(weights, imputer.log_density_given(factors, rows, is_seen)),
    )


def _as_of(sums: _Sums, n: float) -> _Sums:
    """The sums with weights that add up to `n`."""
    gain = n / sums.moments[:, -1:]
    return _Sums(*(gain * total for total in sums))


@step
def _maximise(imputer: Imputer, sums: _Sums, fits_mean: bool) -> tuple[Array, Imputer]:
    """The move of the mean, and the new model."""
    ops, rank = imputer.ops, imputer.loadings.shape[0]
    new, squares = _regress(imputer, sums, rank + fits_mean)
    noise = _noise(imputer, squares, sums.products[:, -1:].mT)

    moments = as_matrices(sums.moments / sums.moments[:, -1:], rank + 1)[0, ...]
    loadings, covariance = new[:rank, :], moments[:rank, :rank]
    move = 0 * new[:1, :]
    if fits_mean:
        mean = moments[rank:, :rank]
        covariance = covariance - mean.mT * mean
        move = new[rank:, :] + ops.matmul(mean, loadings)
    variances, axes = ops.factorise("eigh", covariance)
    loadings = ops.matmul((axes * root(variances)).mT, loadings)
    # Along these axes each row's system is nearly diagonal, so it is solved well at any noise.
    axes = ops.factorise("svd", loadings / noise, full_matrices=False)[0]
    return move, Imputer(loadings=ops.matmul(axes.mT, loadings), noise=noise)


def _noise(imputer: Imputer, squares: Array, counts: Array) -> Array:
    """Each feature's new noise, from its squared residuals and the number of them."""
    ops, rank = imputer.ops, imputer.loadings.shape[0]
    xp = ops.xp
    average = xp.sum(squares) / xp.sum(counts)
    padded = xp.maximum(counts, xp.full_like(counts, _ENTRIES_PER_FACTOR * rank))
    noise = root((squares + (padded - counts) * average) / padded)
    least = xp.full_like(noise, ops.epsilon(noise.dtype) ** LEAST_NOISE_POWER)
    return xp.maximum(noise, xp.maximum(_COOLING * imputer.noise, least))


def _regress(imputer: Imputer, sums: _Sums, size: int) -> tuple[Array, Array]:
    """The coefficients of the first `size` entries of z, (size, d), and the squares they leave."""
    ops, rank = imputer.ops, imputer.loadings.shape[0]
    xp, count = ops.xp, sums.moments[:, -1:]
    products = as_matrices(sums.products / count, rank + 1)[:, :size, :size]
    old = xp.concat([imputer.loadings, 0 * imputer.loadings[:1, :]])[:size, :].mT
    # The prior shares a feature's unit variance evenly among the factors.
    ridge = rank * imputer.noise.mT**2 / count
    # As a correction, the regression gives the new residuals without cancelling.
    slopes = sums.targets[:, :size] / count - each_times(products, old)
    systems = products + ridge[..., None] * ops.eye(size, old.dtype)
    correction = each_times(positive_inverse(systems), slopes - ridge * old)
    gains = xp.sum(correction * (2 * slopes - each_times(products, correction)), axis=-1)
    return (old + correction).mT, sums.squares - count * gains
