"""`svd`: the leading singular triplets of a matrix, from the fit of its uncentred rows."""

import functools
import math

from anypca._backend import Array, backend_of, opaque, step
from anypca._data.rows import Rows
from anypca._fitting.in_memory import fit_rows
from anypca._fitting.plan import make_plan
from anypca._input.axes import is_integer
from anypca._input.data import Data
from anypca._input.finite import refuse_non_finite
from anypca._input.request import ArrayLike, Request
from anypca._input.weights import read_weights
from anypca._linalg.basics import nonzero
from anypca._linalg.orthogonal import orthonormalise
from anypca._model.model import Model
from anypca._solvers.choice import check_size


@opaque
def svd(
    x: ArrayLike, k: int, *, solver: str = "auto", tol: float | None = None, seed: int = 0
) -> tuple[Array, Array, Array]:
    """The k largest singular values of a matrix, and their vectors. Nothing is centred.

    `(U * S[..., None, :]) @ Vh` is the nearest matrix of rank k. The accuracy is that of `fit`,
    with no oversampling or passes to tune, and gradients flow as they do through `fit`.

    Args:
        x: (n, d), dense or sparse, or a dense stack (..., n, d).
        k: A count from 1 to min(n, d).
        solver: As in `fit`.
        tol: The relative error allowed in the square of each singular value, as in `fit`.
        seed: As in `fit`.

    Returns:
        `U`, (..., n, k), with orthonormal columns, also past the rank of `x`; `S`, (..., k),
        descending; and `Vh`, (..., k, d), with orthonormal rows, the largest entry of each being
        positive. They are dense arrays of x's library and device, in float32 at least.

    Examples:
        >>> weight = np.random.default_rng(0).normal(size=(64, 48))
        >>> u, s, vh = anypca.svd(weight, 4)
        >>> ((u * s) @ vh).shape
        (64, 48)
    """
    data = Data(x)
    matrix, ops, dtype, shape = data.array, data.ops, data.precision, tuple(data.array.shape)
    if data.is_lazy:
        raise TypeError("svd needs x in memory; for its S and Vh, use fit(x, k, center=False)")
    if len(shape) < 2 or 0 in shape:
        raise ValueError(f"x has shape {shape}, but svd needs a matrix, or a stack of them")
    *stack, n, d = shape
    if not is_integer(k) or not 1 <= k <= min(n, d):
        raise ValueError(f"k must be a count from 1 to min(n, d) = {min(n, d)}, but is {k!r}")
    request = Request(k, solver, ddof=0, tol=tol, seed=seed, center=False)
    check_size(solver, n, d, k)
    with ops.session(), ops.working_on(4 * math.prod(shape)):
        weights = read_weights(None, shape[:-1], tuple(stack), ops, dtype)
        model = fit_rows(
            Rows.of(matrix, None, dtype),
            make_plan(request, weights, (*stack, n, d), ops, dtype),
            functools.partial(refuse_non_finite, matrix, None, data.names),
        )
        spare = ops.beside(ops.random((k, n), (seed, n), dtype), model.mean)
        rough = _rough_left_vectors(model, matrix, spare)
        return _facing(orthonormalise(rough), rough).mT, model.singular_values, model.components


@step
def _rough_left_vectors(model: Model, x: Array, spare: Array) -> Array:
    """X·v / σ as rows, and spare rows where σ is only rounding."""
    xp, is_null = model.ops.xp, model._is_null()[..., None]
    divisors = xp.where(is_null, 1.0, nonzero(model.singular_values[..., None]))
    return xp.where(is_null, spare, model._scores(x).mT / divisors)


@step
def _facing(rows: Array, targets: Array) -> Array:
    """Each row with the sign that points it along its target. A QR factorisation may not."""
    xp = backend_of(rows).xp
    return xp.where(xp.sum(rows * targets, axis=-1, keepdims=True) < 0, -rows, rows)
