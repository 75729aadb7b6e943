"""Factorisations of matrices that fit in memory."""

from anypca._backend import Array, backend_of, step
from anypca._linalg.basics import diagonal, nonzero, root


@step
def eigh(matrix: Array) -> tuple[Array, Array]:
    """Eigenvalues, descending, and eigenvectors as rows, in the device's widest precision."""
    ops = backend_of(matrix)
    values, vectors = ops.factorise("eigh", ops.cast(matrix, ops.wide))
    return ops.xp.flip(values, axis=-1), ops.xp.flip(vectors.mT, axis=-2)


def svd(matrix: Array) -> tuple[Array, Array]:
    """Singular values, descending, and right singular vectors as rows."""
    _, values, vectors = backend_of(matrix).factorise("svd", matrix, full_matrices=False)
    return values, vectors


def graded_eigh(matrix: Array) -> tuple[Array, Array]:
    """`eigh` for a semidefinite matrix whose diagonal spans many orders of magnitude.

    `eigh` loses eigenvalues below ε·λ₁. This one keeps them down to ε²·λ₁ where scaling to
    a unit diagonal makes the matrix well conditioned, by taking the SVD of a square root.
    """
    ops = backend_of(matrix)
    xp = ops.xp
    matrix = ops.cast(matrix, ops.wide)
    sizes = root(diagonal(matrix))[..., None, :]
    smallest = 16 * ops.epsilon(ops.wide) * xp.max(sizes, axis=-1, keepdims=True)
    sizes = nonzero(xp.maximum(sizes, smallest))
    values, vectors = eigh(matrix / sizes / sizes.mT)
    roots, vectors = svd(root(values)[..., None] * vectors * sizes)
    return roots**2, vectors


def rounding_in(scatter: Array, squares: Array) -> Array:
    """A diagonal that bounds the rounding in XᵀX, whose own diagonal is `squares` summed apart."""
    epsilon = backend_of(scatter).epsilon(scatter.dtype)
    # The second term catches rounding that is biased, as it is for two-valued columns.
    return (8 + scatter.shape[-1] ** 0.5) * epsilon * squares + 2 * abs(diagonal(scatter) - squares)


def project_out(rows: Array, basis: Array) -> Array:
    """What is left of `rows` outside the span of an orthonormal basis."""
    ops = backend_of(rows)
    return rows - ops.matmul(ops.inner(rows.mT, basis.mT), basis)


def orthonormalise(rows: Array) -> Array:
    """Orthonormal rows, each in the span of the given rows up to it, whatever their rank."""
    cosines, gains, nearly_orthogonal = _overlaps(rows)
    return backend_of(rows).unless(
        nearly_orthogonal, lambda: _cholesky_qr(rows, cosines, gains), lambda: householder_qr(rows)
    )


@step
def _overlaps(rows: Array) -> tuple[Array, Array, Array]:
    ops = backend_of(rows)
    products = ops.gram(rows.mT)
    squares = diagonal(products)[..., None, :]
    # A row so short that its squares may have underflowed counts as zero.
    gains = ops.xp.where(squares > 1e-24, 1 / nonzero(root(squares)), 0.0)
    cosines = products * gains * gains.mT
    departure = cosines - ops.eye(rows.shape[-2], rows.dtype)
    return cosines, gains, ops.xp.sum(departure**2, axis=(-2, -1)) < 0.25


@step
def _cholesky_qr(rows: Array, cosines: Array, gains: Array) -> Array:
    ops = backend_of(rows)
    return ops.matmul(ops.factorise("inv", ops.factorise("cholesky", cosines)) * gains, rows)


@step
def householder_qr(rows: Array) -> Array:
    return backend_of(rows).factorise("qr", rows.mT)[0].mT


def extend_basis(basis: Array, count: int, seed: int) -> Array:
    """An orthonormal basis with random rows added to make `count`."""
    ops = backend_of(basis)
    *stack, have, size = basis.shape
    extra = ops.random((count - have, size), (seed, have), basis.dtype)
    return _append_orthonormal(basis, ops.xp.broadcast_to(extra, (*stack, *extra.shape)))


@step
def _append_orthonormal(basis: Array, extra: Array) -> Array:
    for _ in range(2):  # The second round removes the rounding of the first.
        extra = householder_qr(project_out(extra, basis))
    return backend_of(basis).xp.concat([basis, extra], axis=-2)
