"""The largest eigenpairs of a semidefinite matrix A that is in memory.

This is Chebyshev-filtered subspace iteration (Rutishauser, "Simultaneous iteration method for
symmetric matrices", 1970). A block of rows is multiplied by a polynomial of A that is small below
the block's eigenvalues and steep above them. It needs only products and Cholesky QR, and then one
small `eigh`. It departs from the usual method in carrying the polynomials' recurrence on through
each QR, by mixing both of its terms alike, so that a steep spectrum does not limit the degree.
"""

import dataclasses
import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from anypca._backend import Array, Tree, backend_of, step
from anypca._linalg.basics import diagonal, nonzero, padded, squared_norms
from anypca._linalg.eigen import Eigenpairs, eigh, unconverged
from anypca._linalg.orthogonal import cholesky_mixing, cholesky_qr, project_out

_SPARE_SHARE, _SPARE_COUNT, _ALIGNMENT = 0.5, 10, 8
_POWER_STEPS = 3  # These give a first idea of where the block's eigenvalues end.
_USUAL_RATE = 2.4  # Factors of e by which a product shrinks an error, if variances fall as 1/j.
_SLOWEST_RATE = 1e-3
_MOST_GROWTH = 1e8
# With products of eleven bits: the growth that they bear, and the error that they can reach.
_ROUGH_GROWTH, _ROUGH_ERROR = 1e6, 1e-6
_MOST_DEGREE = 3
_STEEPEST = 1e12
_ROUNDINGS, _RESIDUAL_ROUNDINGS = 4, 8
_PROGRESS = 0.5  # A round of products that leaves more of an error than this has stalled.
_LENGTH_DIGITS = 0.75  # The share of its digits to which a row must have length 1.


def block_width(count: int, size: int) -> int:
    width = (1 + _SPARE_SHARE) * count + _SPARE_COUNT
    return min(size, _ALIGNMENT * math.ceil(width / _ALIGNMENT))


@dataclasses.dataclass(frozen=True)
class Target:
    count: int
    # A value has converged when it is right to this, or its residual is all rounding.
    relative: float
    budget: float  # The search is given up once it looks like taking more products.


class _Arithmetic(NamedTuple):
    times: Callable[[Array], Array]  # By the matrix.
    mix: Callable[[Array, Array], Array]
    most_growth: float  # Between two QRs, of the first direction against the last.

    def power_step(self, rows: Array) -> Array:
        rows = self.times(rows)
        return self.mix(cholesky_mixing(rows), rows)


class _State(Tree):
    values: Array
    vectors: Array
    images: Array  # Their products with the matrix.
    # The rest is on the host, unless traced.
    errors: Array
    needed: Array  # The products that convergence still needs.
    spent: Array


@step
def leading_eigenpairs(
    matrix: Array, rounding: Array, start: Array, target: Target
) -> tuple[Eigenpairs, Array]:
    """Iterate from the rows `start`. Returns the block's pairs, and whether they converged.

    `rounding` is that of the matrix's entries.
    """
    ops, count, relative, budget = backend_of(matrix), target.count, target.relative, target.budget
    xp, epsilon, times = ops.xp, ops.epsilon(matrix.dtype), ops.multiplier(matrix)
    exact = rough = _Arithmetic(times, ops.matmul, _MOST_GROWTH)
    if relative > _ROUGH_ERROR and ops.would_round(matrix):
        # Only the verdict needs every digit, so the first round takes products as they come.
        rough = _Arithmetic(lambda rows: ops.product(rows, matrix), ops.product, _ROUGH_GROWTH)

    def advance(state: _State, arithmetic: _Arithmetic = exact) -> _State:
        vectors = _filtered(arithmetic, state)
        values, vectors, images, evidence = _rayleigh_ritz(matrix, vectors, times(vectors), count)
        evidence = ops.read(evidence)
        with backend_of(evidence).session():
            errors, needed = _judged(evidence, state.errors, matrix.shape[-1], relative)
        block = state._replace(values=values, vectors=vectors, images=images)
        return block._replace(errors=errors, needed=needed, spent=state.spent + state.needed)

    def is_done(state: _State) -> Array:
        return ~((state.needed > 0) & (state.spent + state.needed <= budget))

    start = start + 0 * matrix[..., :1, :]  # One for each problem, and traced if the matrix is.
    vectors = ops.repeat(rough.power_step, start, _POWER_STEPS)
    images = rough.times(vectors)
    usual = min(math.ceil(-math.log(relative) / _USUAL_RATE), math.floor(budget))
    zero = np.zeros((), f"float{8 * ops.itemsize(matrix.dtype)}")
    state = _State(
        values=xp.sum(images * vectors, axis=-1),
        vectors=vectors,
        images=images,
        errors=np.full((*matrix.shape[:-2], count), math.inf, zero.dtype),
        needed=zero + usual,
        spent=zero,
    )
    state = ops.loop(advance, state if rough is exact else advance(state, rough), is_done)

    values, vectors = ops.cast(state.values, ops.wide), ops.cast(state.vectors, ops.wide)
    unit = _ROUNDINGS * epsilon
    # Products with the matrix are rounded about as its own entries were.
    errors = unit * abs(values) + xp.sum(vectors**2 * ops.cast(rounding, ops.wide), axis=-1)
    errors += padded(ops.adopt(state.errors, backend_of(state.errors), ops.wide), values.shape[-1])
    pairs = Eigenpairs(values=values, vectors=vectors, errors=errors, coupling=0 * values)
    return pairs, state.needed == 0


def _filtered(arithmetic: _Arithmetic, state: _State) -> Array:
    """Orthonormal rows that span vectors·T(A), for a polynomial T of the degree that is needed."""
    ops, values = state.ops, state.values
    xp = ops.xp
    largest = nonzero(xp.max(abs(values), axis=-1, keepdims=True))
    edge = xp.maximum(xp.min(values, axis=-1, keepdims=True), largest / _STEEPEST)
    gain = 2 / edge[..., None]  # Maps the unwanted eigenvalues, from 0 to the edge, onto [-1, 1].
    growth = ops.read(xp.log(xp.max(4 * largest / edge)))
    scalars = backend_of(growth).xp
    degree = scalars.floor(math.log(arithmetic.most_growth) / growth)
    degree = scalars.where(degree >= 1, scalars.minimum(degree, _MOST_DEGREE), 1.0)

    def recur(terms: tuple[Array, Array]) -> tuple[Array, Array]:
        previous, current = terms
        return current, 2 * (arithmetic.times(current) * gain - current) - previous

    def orthonormal(terms: tuple[Array, Array]) -> tuple[Array, Array]:
        mixing = cholesky_mixing(terms[1])
        return arithmetic.mix(mixing, terms[0]), arithmetic.mix(mixing, terms[1])

    def advance(terms: tuple[Array, Array]) -> tuple[Array, Array]:
        return ops.repeat(recur, orthonormal(terms), degree)

    terms = ops.repeat(recur, (state.vectors, state.images * gain - state.vectors), degree - 1)
    _, vectors = ops.repeat(advance, terms, scalars.ceil(state.needed / degree) - 1)
    return ops.repeat(cholesky_qr, vectors, 2)


def _rayleigh_ritz(
    matrix: Array, basis: Array, images: Array, count: int
) -> tuple[Array, Array, Array, Array]:
    """The Ritz values, vectors and images, and the evidence for `_judged`, to be read at once."""
    ops = backend_of(matrix)
    xp = ops.xp
    wide = ops.cast(basis, ops.wide)
    projected = ops.inner(wide.mT, ops.cast(images, ops.wide).mT)
    values, mixing = (ops.cast(a, matrix.dtype) for a in eigh((projected + projected.mT) / 2))
    vectors, images = ops.matmul(mixing, basis), ops.matmul(mixing, images)
    residuals = project_out(images[..., :count, :], basis)
    wanted = vectors[..., :count, :] ** 2
    sizes = xp.sum(wanted * diagonal(matrix)[..., None, :], axis=-1)
    evidence = [squared_norms(residuals), sizes, xp.sum(wanted, axis=-1), values]
    return values, vectors, images, xp.concat(evidence, axis=-1)


def _judged(
    evidence: Array, earlier_errors: Array, size: int, relative: float
) -> tuple[Array, Array]:
    """The wanted values' errors, and the products that convergence still needs."""
    ops, count = backend_of(evidence), earlier_errors.shape[-1]
    xp, epsilon = ops.xp, ops.epsilon(evidence.dtype)
    squares, sizes, lengths = (evidence[..., i * count : (i + 1) * count] for i in range(3))
    values = evidence[..., 3 * count :]
    errors, wanted = unconverged(values, squares, size), abs(values[..., :count])

    rounding = (_RESIDUAL_ROUNDINGS * epsilon) ** 2 * sizes * values[..., :1]
    removable = unconverged(values, xp.maximum(squares - rounding, 0.0), size)
    # Where the rank has run out, Cholesky QR leaves rows short.
    removable = xp.where(abs(lengths - 1) < epsilon**_LENGTH_DIGITS, removable, math.inf)
    # An error that is under the value's last bit, and has stopped falling, is rounding too.
    has_settled = (removable <= epsilon * wanted) & (errors > _PROGRESS * earlier_errors)
    shortfalls = xp.where(has_settled, 0.0, removable / nonzero(relative * wanted))
    return errors, _products_needed(values, shortfalls)


def _products_needed(values: Array, shortfalls: Array) -> Array:
    """Each product shrinks an error by the square of the polynomials' growth at that value."""
    xp = backend_of(values).xp
    edge = xp.maximum(values[..., -1:], nonzero(abs(values[..., :1])) / _STEEPEST)
    mapped = 2 * values[..., : shortfalls.shape[-1]] / edge - 1
    rates = 2 * xp.acosh(xp.where(mapped > 1, mapped, 1.0)) + _SLOWEST_RATE
    needed = xp.ceil(xp.log(nonzero(shortfalls)) / rates) + 2
    return xp.max(xp.where(shortfalls <= 1, 0.0, needed))
