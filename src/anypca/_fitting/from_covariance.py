"""The model of a mean and a covariance that were gathered elsewhere."""

from anypca._backend import Array, backend_of
from anypca._linalg.basics import diagonal, nonzero, root, squared_norms
from anypca._linalg.eigen import graded_eigh, squared_svd
from anypca._model.assemble import assemble
from anypca._model.model import Model


def model_of_covariance(mean: Array, covariance: Array, rounding: float) -> Model:
    """The model with all d components, in the precision of `mean`.

    Args:
        mean: (d,).
        covariance: (d, d), finite and positive semidefinite up to its rounding.
        rounding: The relative error in each entry of `covariance`.
    """
    ops = backend_of(mean)
    xp = ops.xp
    with ops.session():
        variances, components = graded_eigh(covariance)
        diagonals = ops.cast(diagonal(covariance), variances.dtype)
        # A variance that is lost in the rounding of its own columns is taken to be that rounding.
        variances = xp.maximum(variances, rounding * xp.sum(components**2 * diagonals, axis=-1))
        order = xp.argsort(variances, descending=True)
        return _model(
            mean, xp.take(components, order, axis=0), xp.take(variances, order), diagonals
        )


def model_of_factor(mean: Array, factor: Array) -> Model:
    """The same for the covariance factorᵀ·factor, which is never formed."""
    with backend_of(mean).session():
        variances, components = squared_svd(factor)
        return _model(mean, components, variances, squared_norms(factor.mT))


def _model(mean: Array, components: Array, variances: Array, diagonals: Array) -> Model:
    ops, deviations = backend_of(mean), root(variances)
    sizes = root(diagonals + ops.cast(mean, diagonals.dtype) ** 2) / nonzero(deviations[:1])
    sizes = ops.xp.where(diagonals == 0, 1.0, sizes)
    return assemble(mean, components, deviations, column_sizes=sizes)
