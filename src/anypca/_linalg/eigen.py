"""Eigendecompositions of matrices that fit in memory. Call them where float64 exists."""

import functools

from anypca._backend import Array, Tree, backend_of, step
from anypca._contract import FLOAT64_EPSILON
from anypca._linalg.basics import diagonal, nonzero, root, squared_norms

# LAPACK's eigenvalues and singular values are right to this share of the largest.
LAPACK_ERROR = 8 * FLOAT64_EPSILON
# A turn is small enough to be taken to first order if one singular value is over this power of
# epsilon, as a share of the first, and the other is under this share of that one.
_LARGE_POWER, _FAR_BELOW = 1 / 3, 1e-3
_NEIGHBOURS = 32  # cuSOLVER solves a stack of matrices at once up to this size.


class Eigenpairs(Tree):
    values: Array  # (..., m), descending.
    vectors: Array  # (..., m, size)
    errors: Array  # (..., m), what the solver itself may have added to each value.
    coupling: Array  # (..., m), the most that it may have left between each and another.

    @step
    def first(self, count: int) -> "Eigenpairs":
        return self._replace(
            values=self.values[..., :count],
            vectors=self.vectors[..., :count, :],
            errors=self.errors[..., :count],
            coupling=self.coupling[..., :count],
        )


@step
def eigh(matrix: Array) -> tuple[Array, Array]:
    """Eigenvalues, descending, and eigenvectors as rows, in the device's widest precision."""
    ops = backend_of(matrix)
    return _descending(ops.cast(matrix, ops.wide))


def _descending(matrix: Array) -> tuple[Array, Array]:
    ops = backend_of(matrix)
    values, vectors = ops.factorise("eigh", matrix)
    return ops.xp.flip(values, axis=-1), ops.xp.flip(vectors.mT, axis=-2)


@step
def squared_svd(factor: Array) -> tuple[Array, Array]:
    """The eigenpairs of factorᵀ·factor, found without forming it."""
    ops = backend_of(factor)
    # By way of the transpose, less of the large directions is left in the small ones.
    transposed = ops.cast(factor, ops.wide).mT
    vectors, roots, left = ops.factorise("svd", transposed, full_matrices=False)
    # LAPACK may stop with a hundred roundings of them there, which one more turn takes out.
    remains = ops.matmul(ops.matmul(vectors.mT, transposed), left.mT)
    is_large = (roots > ops.epsilon(ops.wide) ** _LARGE_POWER * roots[..., :1])[..., None, :]
    is_apart = is_large & (roots[..., None] < _FAR_BELOW * roots[..., None, :])
    angles = ops.xp.where(is_apart, remains / nonzero(roots)[..., None, :], 0.0)
    return roots**2, vectors.mT + ops.matmul(angles.mT - angles, vectors.mT)


@step
def graded_eigh(matrix: Array) -> tuple[Array, Array]:
    """`eigh` for a semidefinite matrix whose diagonal spans many orders of magnitude.

    `eigh` loses eigenvalues below ε·λ₁. This keeps them down to ε²·λ₁ where scaling to a unit
    diagonal makes the matrix well conditioned, by taking the SVD of a square root. See Demmel and
    Veselić, "Jacobi's method is more accurate than QR" (1992).
    """
    # Not `squared_svd`: LAPACK has failed on the transpose of such a root, whose rows are graded.
    ops = backend_of(matrix)
    _, roots, vectors = ops.factorise("svd", square_root(matrix), full_matrices=False)
    return roots**2, vectors


@step
def square_root(matrix: Array, least: float = 0.0) -> Array:
    """A matrix F with FᵀF = `matrix`, each column of which is accurate beside its own size.

    A direction that is lost in rounding gets the share `least` of its columns' squares.
    """
    ops = backend_of(matrix)
    xp = ops.xp
    matrix = ops.cast(matrix, ops.wide)
    sizes = root(diagonal(matrix))[..., None, :]
    divisors = nonzero(xp.maximum(sizes, LAPACK_ERROR * xp.max(sizes, axis=-1, keepdims=True)))
    values, vectors = eigh(matrix / divisors / divisors.mT)
    # What is no more than rounding would have a root far above it.
    values = xp.where(values > LAPACK_ERROR * values[..., :1], values, least)
    return root(values)[..., None] * vectors * xp.where(sizes > 0, divisors, 0.0)


@step
def graded_eigenpairs(matrix: Array) -> Eigenpairs:
    values, vectors = graded_eigh(matrix)
    errors = 0 * values
    return Eigenpairs(values=values, vectors=vectors, errors=errors, coupling=errors)


def all_eigenpairs(matrix: Array, count: int | None = None) -> Eigenpairs:
    """The eigenpairs of a semidefinite matrix, or the first `count`, by a whole decomposition in
    the quickest precision that is likely to do for them."""
    ops, size = backend_of(matrix), matrix.shape[-1]
    in_float64 = functools.partial(float64_eigenpairs, matrix, count)
    if size <= ops.profile.largest_float64_eigh or matrix.dtype == ops.wide:
        return in_float64()
    is_even = _is_even(matrix, (count or size) / size)
    return ops.if_all(is_even, lambda: _eigenpairs(matrix, count), in_float64)


@step
def _is_even(matrix: Array, share: float) -> Array:
    """The norm stands for the first value, and what it leaves of the trace for all the others."""
    ops = backend_of(matrix)
    norm = root(ops.xp.sum(squared_norms(matrix), axis=-1))
    rest = ops.xp.sum(diagonal(matrix), axis=-1) - norm
    return share * matrix.shape[-1] * norm <= ops.profile.widest_float32_spectrum * rest


@step
def float64_eigenpairs(matrix: Array, count: int | None = None) -> Eigenpairs:
    ops = backend_of(matrix)
    return _eigenpairs(ops.cast(matrix, ops.wide), count)


def sunk(matrix: Array) -> tuple[Array, Array]:
    """A semidefinite matrix with -trace on the diagonal of its empty columns, and which they are.

    So far below all others, their directions cannot mix with those.
    """
    ops, squares = backend_of(matrix), diagonal(matrix)
    trace = ops.xp.sum(squares, axis=-1, keepdims=True)
    is_empty = squares <= FLOAT64_EPSILON**2 / matrix.shape[-1] * trace
    depths = trace * ops.cast(is_empty, matrix.dtype)
    return matrix - depths[..., None] * ops.eye(matrix.shape[-1], matrix.dtype), is_empty


def polished(matrix: Array, pairs: Eigenpairs) -> Eigenpairs:
    """Better pairs, from all those of a float32 `eigh`, at a small part of a float64 one's cost."""
    return _eigenpairs(matrix, None, pairs.ops.cast(pairs.vectors, matrix.dtype))


def _unmixed(matrix: Array, vectors: Array) -> tuple[Array, Array]:
    """An `eigh` errs most between close neighbours, so each group of those gets one of its own."""
    ops, (*stack, _, size) = backend_of(matrix), matrix.shape
    xp, images = ops.xp, ops.matmul(vectors, matrix)
    for stop in (size, size - _NEIGHBOURS // 2):  # The second round's groups straddle the first's.
        span = slice(stop % _NEIGHBOURS, stop)
        groups, products = (
            xp.reshape(a[..., span, :], (*stack, -1, _NEIGHBOURS, size)) for a in (vectors, images)
        )
        mixing = ops.cast(eigh(ops.inner(groups.mT, products.mT))[1], matrix.dtype)
        mixed = (xp.reshape(ops.matmul(mixing, a), (*stack, -1, size)) for a in (groups, products))
        vectors, images = (
            xp.concat([old[..., : span.start, :], new, old[..., stop:, :]], axis=-2)
            for old, new in zip((vectors, images), mixed, strict=True)
        )
    return xp.sum(vectors * images, axis=-1), vectors


@step
def _eigenpairs(matrix: Array, count: int | None, known: Array | None = None) -> Eigenpairs:
    ops = backend_of(matrix)
    xp = ops.xp
    trace = xp.sum(diagonal(matrix), axis=-1, keepdims=True)
    matrix, is_empty = sunk(matrix)
    values, vectors = _descending(matrix) if known is None else _unmixed(matrix, known)
    is_sunk, count = values < -trace / 2, count or values.shape[-1]
    if matrix.dtype == ops.wide:
        values, vectors = values[..., :count], vectors[..., :count, :]
        coupling = errors = xp.broadcast_to(LAPACK_ERROR * abs(values[..., :1]), values.shape)
    else:
        vectors = xp.where(is_sunk[..., None] == is_empty[..., None, :], vectors, 0.0)
        values, vectors, errors, coupling = _checked(matrix, values, vectors, count)
    return Eigenpairs(
        values=ops.cast(xp.maximum(values, 0.0), ops.wide),
        vectors=ops.cast(vectors, ops.wide),
        errors=ops.cast(xp.where(is_sunk[..., :count], 0.0, errors), ops.wide),
        coupling=ops.cast(coupling, ops.wide),
    )


def _checked(
    matrix: Array, rough: Array, vectors: Array, count: int
) -> tuple[Array, Array, Array, Array]:
    """The first `count` Rayleigh quotients, and their errors by how far those rows of V·A·Vᵀ are
    from a diagonal. `rough` are all the values, as the solver gave them."""
    ops = backend_of(matrix)
    xp, places = ops.xp, ops.arange(matrix.shape[-1])
    vectors = vectors / nonzero(root(squared_norms(vectors)))[..., None]
    projected = ops.matmul(ops.matmul(vectors[..., :count, :], matrix), vectors.mT)
    values = diagonal(projected[..., :count])
    departures = xp.where(places[:count, None] == places, 0.0, abs(projected))
    gaps = values[..., None] - xp.concat([values, rough[..., count:]], axis=-1)[..., None, :]
    # To second order each neighbour pushes a value away, and the two sides partly cancel.
    angles = departures / nonzero(xp.maximum(abs(gaps), departures))
    pushes = angles * departures
    net = xp.sum(xp.where(gaps < 0, -pushes, pushes), axis=-1)
    errors = xp.maximum(abs(net), xp.sum(angles * pushes, axis=-1))
    # Quotients that are closer than their errors may have changed places.
    ordered = xp.flip(xp.sort(values, axis=-1), axis=-1)
    coupling = xp.max(departures, axis=-1)
    return ordered, vectors[..., :count, :], errors + abs(ordered - values), coupling


def unconverged(values: Array, residuals: Array, size: int) -> Array:
    """How far Ritz values are from eigenvalues, given the squared norms of their residuals.

    It is r²/gap, for the gap to the last of `values` (Li and Li, "A note on eigenvalues of
    perturbed Hermitian matrices", 2005). Where there is no gap, an eigenvalue that is higher by δ
    may be hiding among `size` others, and shows as a residual of only δ/√size.
    """
    gaps = values[..., : residuals.shape[-1]] - values[..., -1:]
    return 2 * residuals / nonzero(gaps + root(gaps**2 + 4 * residuals / size))
