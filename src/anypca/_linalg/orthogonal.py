"""Orthonormal bases.

Cholesky QR is made of products and one small factorisation, which suits every device and works on
a whole stack at once. The shifted form, which cannot fail, is from Fukaya and others, "Shifted
Cholesky QR for computing the QR factorization of ill-conditioned matrices" (2020).
"""

import functools

from anypca._backend import Array, backend_of, step
from anypca._linalg.basics import diagonal, nonzero, root, squared_norms

_LEAST_SHIFT = 1e-13  # Above the rounding in a float64 product of unit rows.
_LEAST_SQUARES = {4: 1e-60, 8: 1e-280}  # By bytes: a zero row gets a gain that the dtype can hold.
_SHORTEST_SQUARE = 1e-24  # A shorter row's squares may have underflowed, so it counts as zero.
_ROUNDINGS = 4  # In a cosine. Rows that are this near to orthogonal could not be made more so.
_NEARLY_ORTHOGONAL = 0.25  # Cholesky QR is exact below this squared distance from the identity.
# With this shift, a row keeps most of its length only if a tenth of it was new.
_REVEALING_SHIFT, _MOSTLY_KEPT = 1e-3, 0.9


def project_out(rows: Array, basis: Array) -> Array:
    """What is left of `rows` outside the span of an orthonormal basis."""
    ops = backend_of(rows)
    return rows - ops.matmul(ops.inner(rows.mT, basis.mT), basis)


def cholesky_mixing(rows: Array) -> Array:
    """The lower triangular matrix whose product with `rows` has orthonormal rows.

    They are off by the rounding times the condition number, so a second round makes them exact.
    """
    ops = backend_of(rows)
    return ops.cast(ops.in_float64(_shifted_mixing, rows), rows.dtype)


def cholesky_qr(rows: Array) -> Array:
    return backend_of(rows).matmul(cholesky_mixing(rows), rows)


def _shifted_mixing(rows: Array) -> Array:
    ops = backend_of(rows)
    products = ops.gram(ops.cast(rows, ops.wide).mT)
    least = _LEAST_SQUARES[ops.itemsize(rows.dtype)]
    return _inverse_factor(products, _LEAST_SHIFT * products + least, _LEAST_SHIFT)


def _inverse_factor(products: Array, lift: Array, shift: float) -> Array:
    """With the diagonal raised by `lift`: `shift`, for unit rows, which stay as they are."""
    ops = backend_of(products)
    shifted = products + lift * ops.eye(products.shape[-1], products.dtype)
    return ops.inverse_cholesky(shifted / (1 + shift))


@step
def new_directions(rows: Array, basis: Array) -> Array:
    """Orthonormal rows that span what `rows` add to a basis. Those that add nothing become zero."""
    ops = backend_of(rows)
    rows = project_out(cholesky_qr(project_out(rows, basis)), basis)
    rows = ops.matmul(_inverse_factor(ops.gram(rows.mT), _REVEALING_SHIFT, _REVEALING_SHIFT), rows)
    is_new = squared_norms(rows)[..., None] > _MOSTLY_KEPT
    return cholesky_qr(project_out(ops.xp.where(is_new, rows, 0.0), basis))


def random_basis(like: Array, count: int, seed: int) -> Array:
    """`count` random orthonormal rows, as long as those of `like`, for each of its problems."""
    ops, (*stack, _, size) = backend_of(like), like.shape
    rows = _twice_cholesky_qr(ops.random((count, size), (seed,), like.dtype))
    return ops.xp.broadcast_to(rows, (*stack, count, size))


@step
def _twice_cholesky_qr(rows: Array) -> Array:
    return cholesky_qr(cholesky_qr(rows))


def orthonormalise(rows: Array) -> Array:
    """Orthonormal rows, each in the span of the given rows up to it, whatever their rank."""
    ops = backend_of(rows)
    cosines, gains, is_orthogonal, is_nearly_orthogonal = _overlaps(rows)

    def reflected() -> Array:
        # Copies of a column share their rounding, which can leave dozens of roundings of overlap.
        basis = _householder_qr(rows)
        return _mixed(basis, *_overlaps(basis)[:2])

    def mended() -> Array:
        mixed = functools.partial(_mixed, rows, cosines, gains)
        return ops.if_all(is_nearly_orthogonal, mixed, reflected)

    return ops.if_all(is_orthogonal, lambda: _scaled(rows, gains), mended)


@step
def _overlaps(rows: Array) -> tuple[Array, Array, Array, Array]:
    """The cosines, the gains that give unit rows, and whether those are orthogonal, or nearly."""
    ops = backend_of(rows)
    xp, products = ops.xp, ops.gram(rows.mT)
    squares = diagonal(products)[..., None, :]
    gains = xp.where(squares > _SHORTEST_SQUARE, 1 / nonzero(root(squares)), 0.0)
    cosines = products * gains * gains.mT
    departures = (cosines - ops.eye(rows.shape[-2], rows.dtype)) ** 2
    return (
        cosines,
        gains,
        xp.max(departures, axis=(-2, -1)) <= (_ROUNDINGS * ops.epsilon(rows.dtype)) ** 2,
        xp.sum(departures, axis=(-2, -1)) < _NEARLY_ORTHOGONAL,
    )


@step
def _scaled(rows: Array, gains: Array) -> Array:
    return rows * gains.mT


@step
def _mixed(rows: Array, cosines: Array, gains: Array) -> Array:
    ops = backend_of(rows)
    return ops.matmul(ops.inverse_cholesky(cosines) * gains, rows)


@step
def _householder_qr(rows: Array) -> Array:
    """With the largest columns first. Each reflection spreads rounding to its pivot, so empty
    columns must wait until the others are spanned, and then get exact unit vectors."""
    ops = backend_of(rows)
    xp = ops.xp
    sizes = xp.max(abs(ops.stop_gradient(rows)), axis=-2, keepdims=True)
    order = xp.argsort(-sizes, axis=-1)
    basis = ops.factorise("qr", xp.take_along_axis(rows, order, axis=-1).mT)[0].mT
    return xp.take_along_axis(basis, xp.argsort(order, axis=-1), axis=-1)


def extend_basis(basis: Array, count: int, seed: int) -> Array:
    """An orthonormal basis with random rows added to make `count`."""
    ops = backend_of(basis)
    *stack, have, size = basis.shape
    extra = ops.random((count - have, size), (seed, have), basis.dtype)
    return _appended(basis, ops.xp.broadcast_to(extra, (*stack, *extra.shape)))


@step
def _appended(basis: Array, extra: Array) -> Array:
    ops = backend_of(basis)
    # Each round removes the rounding of the one before.
    extra = ops.repeat(lambda rows: cholesky_qr(project_out(rows, basis)), extra, 3)
    return ops.xp.concat([basis, extra], axis=-2)
