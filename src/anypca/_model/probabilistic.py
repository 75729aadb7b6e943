"""A model read as a normal distribution: the density of rows, and what is expected in their holes.

Its covariance has the model's variances along the components, and `noise_variance` in all other
directions. See Tipping and Bishop, "Probabilistic principal component analysis" (1999).
"""

import math
from typing import TYPE_CHECKING

from anypca._backend import Array, backend_of, step
from anypca._linalg.basics import length, root, squared_norms
from anypca._linalg.orthogonal import project_out
from anypca._model.imputer import LEAST_NOISE_POWER, Imputer

if TYPE_CHECKING:
    from anypca._model.model import Model


@step
def imputer_of(model: "Model") -> Imputer:
    ops, xp = model.ops, model.ops.xp
    deviations = model._deviations()[..., None]
    live = xp.where(model._is_null()[..., None], deviations[..., :1, :], deviations)
    least = ops.epsilon(ops.wide) ** LEAST_NOISE_POWER * xp.min(live, axis=-2, keepdims=True)
    noise = _noise_deviation(model)
    if model.n_components == model.n_features:
        noise = deviations[..., -1:, :]
    noise = xp.where(noise > least, noise, least)
    lengths = root(deviations - noise) * root(deviations + noise)
    return Imputer(loadings=lengths * model.components, noise=noise)


def imputed(model: "Model", x: Array) -> Array:
    """The rows with their holes filled, by a model that has an imputer."""
    ops, xp = model.ops, model.ops.xp

    def of_block(block: Array) -> Array:
        completed = model._uncentre(model._centre(block))
        block = ops.cast(block, model.mean.dtype)
        filled = xp.where(xp.isnan(block), completed, block)
        # As in every method, infinity spoils its whole row, which is how it is noticed.
        return xp.where(xp.any(xp.isinf(block), axis=-1, keepdims=True), math.nan, filled)

    return model._each_block(x, of_block)


def log_likelihood(model: "Model", x: Array) -> Array:
    if model.missing == "em":
        density = model._each_block(x, lambda block: _density_of_entries(model, block))
    else:
        density = _density_of_rows(model, x)
    return model.ops.xp.where(is_singular(model)[..., None, None], math.nan, density)


def is_singular(model: "Model") -> Array:
    """Whether any direction, kept or not, has no variance."""
    ops, discarded = model.ops, model.n_features - model.n_components
    has_null = ops.xp.any(model._is_null(), axis=-1)
    if not discarded:
        return has_null
    noise = model._noise_norm()[..., None]
    if not ops.is_capturing() and ops.holds(noise > model._highest_floor()):
        return has_null
    size = length(_axis_distances(model.components) * model.column_sizes) / math.sqrt(discarded)
    return has_null | (noise <= model._floor_of(size))[..., 0]


def _density_of_entries(model: "Model", block: Array) -> Array:
    ops, xp = model.ops, model.ops.xp
    if model._is_complete(block):
        return _density_of_rows(model, block)
    log_scales = xp.where(xp.isnan(block), 0.0, xp.log(model.scale)[..., None, :])
    density = model._with_holes(block, Imputer.log_density, imputer_of(model))
    return density - ops.cast(xp.sum(log_scales, axis=-1, keepdims=True), density.dtype)


def _density_of_rows(model: "Model", x: Array) -> Array:
    xp, (k, d) = model.ops.xp, model.components.shape[-2:]
    deviations = model._deviations()[..., None, :]
    noise = _noise_deviation(model)
    log_volume = xp.sum(xp.log(deviations), axis=-1, keepdims=True)
    log_volume = log_volume + xp.sum(xp.log(model.scale), axis=-1)[..., None, None]
    if k < d:
        log_volume = log_volume + (d - k) * xp.log(noise)

    def distance(block: Array) -> Array:
        scores, rest = model._split(block)
        squares = squared_norms(scores / deviations)
        if k < d:
            squares = squares + squared_norms(rest / noise)
        return squares[..., None]

    return -(model._each_block(x, distance) + d * math.log(2 * math.pi)) / 2 - log_volume


def _noise_deviation(model: "Model") -> Array:
    return model._deviation_of(model._noise_norm())[..., None, None]


def _axis_distances(components: Array) -> Array:
    """How far each feature's unit vector is from the span of the components."""
    ops, (k, d) = backend_of(components), components.shape[-2:]
    xp = ops.xp
    leverages = squared_norms(components.mT)
    # 1 - leverage cancels for the k nearest axes, and for no others, so those are projected.
    nearest = xp.argsort(-leverages, axis=-1)[..., :k, None]
    is_nearest = nearest == ops.arange(d, nearest.dtype)
    axes = ops.cast(is_nearest, components.dtype)
    rest = project_out(project_out(axes, components), components)
    exact = xp.sum(axes * length(rest), axis=-2)
    return xp.where(xp.any(is_nearest, axis=-2), exact, root(1 - leverages))
