"""The largest eigenpairs of a semidefinite matrix A that is in memory.

This is Chebyshev-filtered subspace iteration (Rutishauser, "Simultaneous iteration method for
symmetric matrices", 1970). A block of rows is multiplied by a polynomial of A that is small below
the block's eigenvalues and steep above them. It needs only products and Cholesky QR, and then one
small `eigh`. It departs from the usual method in carrying the polynomials' recurrence on through
each QR, by mixing both of its terms alike, so that a steep spectrum does not limit the degree.
"""

import math
from collections.abc import Callable

import numpy as np

from anypca._backend import Array, Tree, backend_of
from anypca._linalg.basics import diagonal, nonzero, squared_norms
from anypca._linalg.eigen import Eigenpairs, eigh, unconverged
from anypca._linalg.orthogonal import cholesky_mixing, cholesky_qr

_SPARE_SHARE, _SPARE_COUNT, _ALIGNMENT = 0.5, 10, 8
_POWER_STEPS = 3  # These give a first idea of where the block's eigenvalues end.
_USUAL_RATE = 2.4  # Factors of e by which a product shrinks an error, if variances fall as 1/j.
_SLOWEST_RATE = 1e-3
_MOST_GROWTH = 1e8  # Between two QRs, of the first direction against the last.
_MOST_DEGREE = 3
_STEEPEST = 1e12
_ROUNDINGS, _RESIDUAL_ROUNDINGS = 4, 8
_PROGRESS = 0.5  # A round of products that leaves more of an error than this has stalled.
_LENGTH_DIGITS = 0.75  # The share of its digits to which a row must have length 1.


def block_width(count: int, size: int) -> int:
    width = (1 + _SPARE_SHARE) * count + _SPARE_COUNT
    return min(size, _ALIGNMENT * math.ceil(width / _ALIGNMENT))


class _State(Tree):
    values: Array
    vectors: Array
    errors: Array
    # On the host, unless traced: the products that convergence still needs, and those spent.
    needed: Array
    spent: Array


def leading_eigenpairs(
    matrix: Array, start: Array, count: int, relative: float, rounding: Array, budget: float
) -> tuple[Eigenpairs, Array]:
    """Iterate from the rows `start`. Returns the block's pairs, and whether `count` converged.

    A value has converged when it is right to `relative`, or its residual is all rounding.
    `rounding` is that of the matrix's entries.
    The search is given up once it looks like taking more than `budget` products.
    """
    ops = backend_of(matrix)
    xp, epsilon, times = ops.xp, ops.epsilon(matrix.dtype), ops.multiplier(matrix)

    def advance(state: _State) -> _State:
        vectors = _filtered(times, state.vectors, state.values, state.needed)
        values, vectors, errors, removable = _rayleigh_ritz(matrix, vectors, times(vectors), count)
        sizes = abs(values[..., :count])
        # An error that is under the value's last bit, and has stopped falling, is rounding too.
        has_settled = (removable <= epsilon * sizes) & (errors > _PROGRESS * state.errors)
        shortfalls = xp.where(has_settled, 0.0, removable / nonzero(relative * sizes))
        needed = ops.read(_products_needed(values, shortfalls))
        spent = state.spent + state.needed
        return _State(values=values, vectors=vectors, errors=errors, needed=needed, spent=spent)

    def is_done(state: _State) -> Array:
        return ~((state.needed > 0) & (state.spent + state.needed <= budget))

    start = start + 0 * matrix[..., :1, :]  # One for each problem, and traced if the matrix is.
    vectors = ops.repeat(lambda rows: cholesky_qr(times(rows)), start, _POWER_STEPS)
    quotients = xp.sum(times(vectors) * vectors, axis=-1)
    usual = min(math.ceil(-math.log(relative) / _USUAL_RATE), math.floor(budget))
    zero = np.zeros((), f"float{8 * ops.itemsize(matrix.dtype)}")
    errors = math.inf + quotients[..., :count]
    state = _State(
        values=quotients, vectors=vectors, errors=errors, needed=zero + usual, spent=zero
    )
    state = ops.loop(advance, state, is_done)

    values, vectors = ops.cast(state.values, ops.wide), ops.cast(state.vectors, ops.wide)
    unit = _ROUNDINGS * epsilon
    # Products with the matrix are rounded about as its own entries were.
    errors = unit * abs(values) + xp.sum(vectors**2 * ops.cast(rounding, ops.wide), axis=-1)
    errors += xp.concat([ops.cast(state.errors, ops.wide), 0 * values[..., count:]], axis=-1)
    pairs = Eigenpairs(values=values, vectors=vectors, errors=errors, coupling=0 * values)
    return pairs, state.needed == 0


def _filtered(
    times: Callable[[Array], Array], vectors: Array, values: Array, products: Array
) -> Array:
    """Orthonormal rows that span vectors·T(A), for a polynomial T of about this degree."""
    ops = backend_of(vectors)
    xp = ops.xp
    largest = nonzero(xp.max(abs(values), axis=-1, keepdims=True))
    edge = xp.maximum(xp.min(values, axis=-1, keepdims=True), largest / _STEEPEST)
    gain = 2 / edge[..., None]  # Maps the unwanted eigenvalues, from 0 to the edge, onto [-1, 1].
    growth = ops.read(xp.log(xp.max(4 * largest / edge)))
    scalars = backend_of(growth).xp
    degree = scalars.floor(math.log(_MOST_GROWTH) / growth)
    degree = scalars.where(degree >= 1, scalars.minimum(degree, _MOST_DEGREE), 1.0)

    def mapped(rows: Array) -> Array:
        return times(rows) * gain - rows

    def recur(terms: tuple[Array, Array]) -> tuple[Array, Array]:
        previous, current = terms
        return current, 2 * mapped(current) - previous

    def orthonormal(terms: tuple[Array, Array]) -> tuple[Array, Array]:
        mixing = cholesky_mixing(terms[1])
        return ops.matmul(mixing, terms[0]), ops.matmul(mixing, terms[1])

    def advance(terms: tuple[Array, Array]) -> tuple[Array, Array]:
        return ops.repeat(recur, orthonormal(terms), degree)

    rounds = scalars.ceil((products - 1) / degree)
    _, vectors = ops.repeat(advance, (vectors, mapped(vectors)), rounds)
    return ops.repeat(cholesky_qr, vectors, 2)


def _rayleigh_ritz(
    matrix: Array, basis: Array, images: Array, count: int
) -> tuple[Array, Array, Array, Array]:
    """The Ritz pairs, the wanted values' errors, and the part of those that products can remove."""
    ops = backend_of(matrix)
    xp = ops.xp
    wide = ops.cast(basis, ops.wide)
    projected = ops.inner(wide.mT, ops.cast(images, ops.wide).mT)
    values, mixing = (ops.cast(a, matrix.dtype) for a in eigh((projected + projected.mT) / 2))
    vectors = ops.matmul(mixing, basis)
    residuals = ops.matmul(mixing[..., :count, :], images)
    residuals -= ops.matmul(ops.inner(residuals.mT, basis.mT), basis)
    squares, size, epsilon = squared_norms(residuals), basis.shape[-1], ops.epsilon(matrix.dtype)
    wanted = vectors[..., :count, :] ** 2
    sizes = xp.sum(wanted * diagonal(matrix)[..., None, :], axis=-1) * values[..., :1]
    beyond_rounding = xp.maximum(squares - (_RESIDUAL_ROUNDINGS * epsilon) ** 2 * sizes, 0.0)
    removable = unconverged(values, beyond_rounding, size)
    # Where the rank has run out, Cholesky QR leaves rows short.
    is_whole = abs(xp.sum(wanted, axis=-1) - 1) < epsilon**_LENGTH_DIGITS
    return (
        values,
        vectors,
        unconverged(values, squares, size),
        xp.where(is_whole, removable, math.inf),
    )


def _products_needed(values: Array, shortfalls: Array) -> Array:
    """Each product shrinks an error by the square of the polynomials' growth at that value."""
    xp = backend_of(values).xp
    edge = xp.maximum(values[..., -1:], nonzero(abs(values[..., :1])) / _STEEPEST)
    mapped = 2 * values[..., : shortfalls.shape[-1]] / edge - 1
    rates = 2 * xp.acosh(xp.where(mapped > 1, mapped, 1.0)) + _SLOWEST_RATE
    needed = xp.ceil(xp.log(nonzero(shortfalls)) / rates) + 2
    return xp.max(xp.where(shortfalls <= 1, 0.0, needed))
