"""Any number of rows reduced to d×d numbers that give the same fit.

Each feature is divided by its own spread, so that no scale can overflow. There are two forms:

- float32 rows, on a device with float64, keep their correlation matrix in float64.
- All others keep a factor F of it, with FᵀF the matrix, since squaring would lose half the digits.
"""

from typing import Self

from anypca._backend import Array, Backend, DType, Tree, backend_of, map_arrays, static, step
from anypca._linalg.basics import diagonal, nonzero, root, squared_norms
from anypca._linalg.dense import eigh, rounding_in
from anypca._view.base import Centring, Columns, Samples, centring_for
from anypca._view.dense import DenseView


class Digest(Tree):
    columns: Columns
    matrix: Array
    is_factor: bool = static()

    @property
    def ops(self) -> Backend:
        return backend_of(self.matrix)

    def __add__(self, other: Self) -> Self:
        columns = self.columns + other.columns
        share = other.columns.count / columns.count
        return self._replace(columns=columns, matrix=_pool(self, other, columns, share))

    def converted(self, ops: Backend, dtype: DType) -> Self:
        """The digest that data of this dtype would have on this backend."""
        source, digest = self.ops, self
        is_factor = dtype == ops.wide
        if source is ops and self.is_factor == is_factor and self.matrix.dtype == ops.wide:
            return self
        with source.session():
            if is_factor:
                digest = digest._replace(matrix=_factor(digest), is_factor=True)
            if ops.itemsize(ops.wide) < source.itemsize(self.matrix.dtype):
                digest = digest._replace(columns=digest.columns.narrowed(source.xp.float32))
            digest = map_arrays(lambda a: ops.adopt(a, source, ops.wide), digest)
        with ops.session():
            if digest.is_factor and not is_factor:
                return digest._replace(matrix=ops.gram(digest.matrix), is_factor=False)
            return digest._replace(matrix=_compact(digest.matrix)) if is_factor else digest

    def reordered(self, order: Array) -> Self:
        take = self.ops.xp.take
        digest = map_arrays(lambda a: take(a, order, axis=1), self)
        return (
            digest if self.is_factor else digest._replace(matrix=take(digest.matrix, order, axis=0))
        )

    def statistics(self) -> Columns:
        """The columns, with each spread as accurate as the matrix."""
        return self.columns._replace(spread=_spread(self), moderate=False)

    @step
    def scatter(self, centring: Centring) -> Array:
        """XᵀX for the view X that `centring` describes."""
        gains, offset = self._terms(centring)
        matrix = self.ops.gram(self.matrix) if self.is_factor else self.matrix
        return matrix * gains * gains.mT + offset * offset.mT

    @step
    def centred(self, centring: Centring) -> DenseView:
        """A matrix of about d rows that has the same XᵀX."""
        gains, offset = self._terms(centring)
        xp = self.ops.xp
        rows = xp.concat([_factor(self) * gains, offset])
        return DenseView.of(rows, xp.ones_like(centring.size))

    def _terms(self, centring: Centring) -> tuple[Array, Array]:
        size = nonzero(centring.size)
        divisor = size if centring.scale is None else size * centring.scale
        offset = self.columns.offset_from(centring.mean, centring.remainder)
        return self.columns.spread / divisor, offset / divisor


def digest_of(samples: Samples, columns: Columns, tol: float) -> tuple[Digest, float]:
    """The digest of surveyed samples, and the relative error it may leave: `tol` or 0."""
    ops = columns.ops
    is_factor = columns.mean.dtype == ops.wide
    centring = centring_for(columns, True, not columns.moderate, 0.0)
    view = samples.centred(centring)
    digest = Digest(columns=columns.widened(), matrix=None, is_factor=is_factor)

    # The quick product will do if its rounding is small beside the variance in every direction.
    if tol and view.shape[0] >= 4 * view.shape[1]:
        matrix, margin = _correlations(*view.scatter(), centring, tol)
        if ops.is_definite(margin):
            matrix = _cholesky_factor(matrix) if is_factor else matrix
            return digest._replace(matrix=matrix), tol
    if is_factor:
        return digest._replace(matrix=_compact(view.factor() * _gains(centring))), 0.0
    gains = _gains(centring)
    return digest._replace(matrix=view.widened().scatter()[0] * gains * gains.mT), 0.0


@step
def _gains(centring: Centring) -> Array:
    """What gives each column of the view unit length."""
    ops = centring.ops
    return ops.cast(centring.size, ops.wide) / ops.cast(nonzero(centring.spread), ops.wide)


@step
def _correlations(
    scatter: Array, squares: Array, centring: Centring, tol: float
) -> tuple[Array, Array]:
    """The correlation matrix, and one that is definite if rounding has left that right to `tol`."""
    ops, gains = centring.ops, _gains(centring)
    doubt = ops.cast(rounding_in(scatter, squares), ops.wide) * gains**2
    matrix = ops.cast(scatter, ops.wide) * gains
    matrix *= gains.mT
    # A constant column is exact, and must not count as a direction of no variance.
    lowered = ops.xp.where(centring.spread == 0, -1.0, doubt / (0.75 * tol))
    return matrix, matrix - lowered * ops.eye(matrix.shape[0], ops.wide)


@step
def _cholesky_factor(matrix: Array) -> Array:
    ops = backend_of(matrix)
    is_constant = ops.cast(diagonal(matrix) == 0, matrix.dtype)
    padding = is_constant * ops.eye(matrix.shape[0], matrix.dtype)
    return ops.factorise("cholesky", matrix + padding).mT - padding


@step
def _factor(digest: Digest) -> Array:
    if digest.is_factor:
        return digest.matrix
    values, vectors = eigh(digest.matrix)
    return root(values)[:, None] * vectors


@step
def _compact(factor: Array) -> Array:
    """A factor of few rows: exactly d where shapes are compiled, and otherwise at most 2d."""
    ops, (rows, d) = backend_of(factor), factor.shape
    if not ops.compiles:
        return ops.triangle(factor) if rows > 2 * d else factor
    if rows > d:
        return ops.triangle(factor)
    return ops.xp.concat([factor, ops.xp.zeros((d - rows, d), dtype=factor.dtype)])


@step
def _spread(digest: Digest) -> Array:
    matrix = digest.matrix
    squares = squared_norms(matrix.mT) if digest.is_factor else diagonal(matrix)
    return digest.columns.spread * root(squares)


@step
def _pool(first: Digest, second: Digest, columns: Columns, share: float) -> Array:
    """Chan's update: the scatter within each group, and that between their means."""
    unit, rest = nonzero(columns.spread), 1 - share
    gap = second.columns.offset_from(first.columns.mean, first.columns.remainder)
    between = (share * rest) ** 0.5 * gap / unit
    a, b = rest**0.5 * first.columns.spread / unit, share**0.5 * second.columns.spread / unit
    if first.is_factor:
        return _compact(first.ops.xp.concat([first.matrix * a, second.matrix * b, between]))
    return first.matrix * (a * a.mT) + second.matrix * (b * b.mT) + between * between.mT
