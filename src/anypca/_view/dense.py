"""Dense data, centred one block at a time."""

import functools
from collections.abc import Callable
from typing import Any, Self

from anypca._backend import Array, Backend, DType, Tree, backend_of, map_arrays, static, step
from anypca._backend.portable import PRODUCT_TERMS, add
from anypca._linalg.basics import nonzero, root
from anypca._view.base import Centring, Columns, merge_factors
from anypca._view.survey import Rows, row_bytes, subtract, survey

_KEPT_BYTES = 16 * 2**20  # Data up to this size is centred once, not on every pass.


def scatter_rows(width: int) -> int:
    """Each block adds a d×d result, which is cheap only beside several times d rows."""
    return min(max(8 * width, 2048), 2 * PRODUCT_TERMS)


class DenseSamples(Rows):
    def survey(self, exact: bool) -> Columns:
        return survey(self, exact)

    def centred(self, centring: Centring) -> "DenseView":
        is_small = row_bytes(self.x, self.dtype) * self.x.shape[-2] <= _KEPT_BYTES
        if is_small:
            return _centred_copy(self, centring)
        # The data stays outside the step, which under JAX would return a copy of it.
        is_near = centring.moderate and centring.remainder is None and self.weights is None
        return _centring_terms(centring, self.weights)._replace(x=self.x, is_near=is_near)


@step
def _centring_terms(centring: Centring, weights: Array | None) -> "DenseView":
    size = nonzero(centring.size)
    if centring.moderate:
        divisor, gain = None, 1 / size**2
    else:
        divisor = size if centring.scale is None else size * centring.scale
        gain = centring.ops.xp.ones_like(size)
    return DenseView(
        x=None,
        mean=centring.mean,
        remainder=centring.remainder,
        divisor=divisor,
        roots=None if weights is None else root(weights / centring.count),
        gain=gain / centring.count if weights is None else gain,
        squares=(centring.spread / size)[..., 0, :] ** 2,
    )


@step
def _centred_copy(samples: DenseSamples, centring: Centring) -> "DenseView":
    view = _centring_terms(centring, samples.weights)._replace(x=samples.x)
    return DenseView.of(view._block(*view._operands()), view.gain, view.squares)


class DenseView(Tree):
    """X = (x - mean - remainder) / divisor · roots · √gain, where any term may be absent."""

    x: Array
    mean: Array | None
    remainder: Array | None
    divisor: Array | None
    roots: Array | None  # Of the weights.
    gain: Array  # Applied to the small results, which saves a pass over each block.
    squares: Array | None  # The diagonal of XᵀX, where the survey has found it.
    known: Array | None = None  # XᵀX itself, likewise.
    # Whether only a mean is subtracted, so small that this can be done after a product.
    is_near: bool = static(default=False)

    density = 1.0

    @classmethod
    def of(cls, x: Array, gain: Array, squares: Array | None = None) -> Self:
        """The view of rows that are already centred."""
        terms: dict[str, Any] = dict.fromkeys(("mean", "remainder", "divisor", "roots"))
        return cls(x=x, gain=gain, squares=squares, **terms)

    @property
    def ops(self) -> Backend:
        return backend_of(self.gain)

    @property
    def dtype(self) -> DType:
        return self.gain.dtype

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.x.shape)

    def transposed(self) -> Self:
        flipped = map_arrays(lambda a: a.mT, self._replace(x=None, squares=None, known=None))
        return flipped._replace(x=self.ops.flipped(self.x))

    def widened(self) -> Self:
        terms = self._replace(x=None, squares=None, known=None)
        return map_arrays(lambda a: self.ops.cast(a, self.ops.wide), terms)._replace(x=self.x)

    @step
    def scatter(self) -> tuple[Array, Array]:
        ops, rows = self.ops, scatter_rows(self.shape[-1])
        if self.known is not None:
            return self.known, self.squares
        if self.squares is not None:
            return self.gain * self._reduce(ops.gram, rows), self.squares
        scatter, squares = self._reduce(
            lambda block: (ops.gram(block), ops.column_dots(block, block)), rows
        )
        return self.gain * scatter, (self.gain * squares)[..., 0, :]

    @step
    def rotated_scatter(self, basis: Array) -> Array:
        ops = self.ops
        return self.gain * self._reduce(
            lambda block: ops.gram(ops.matmul(block, basis.mT)), PRODUCT_TERMS
        )

    @step
    def product(self, vectors: Array) -> Array:
        ops, columns = self.ops, self.ops.copy(vectors.mT)
        if self.is_near:
            return self.gain * self._product_of_raw(columns, self.mean).mT
        return (
            self.gain
            * self._reduce(
                lambda block: ops.inner(block, ops.matmul(block, columns)), ops.product_rows
            ).mT
        )

    def _product_of_raw(self, columns: Array, mean: Array) -> Array:
        """The product for X = x - left·right, which reads x as it is."""
        ops, (n, d) = self.ops, self.shape[-2:]
        ones = functools.partial(ops.xp.ones, dtype=self.dtype, device=ops.device)
        is_row = mean.shape[-2] == 1  # In a transposed view the mean is a column.
        left, right = (ones((n, 1)), mean) if is_row else (mean, ones((1, d)))
        shift = ops.inner(right.mT, columns)

        def both_ways(block: Array, left: Array) -> tuple[Array, Array]:
            block = ops.compact(ops.cast(block, self.dtype))
            scores = ops.matmul(block, columns) - left * shift
            return ops.inner(block, scores), ops.inner(left, scores)

        images, sums = ops.reduce_blocks(both_ways, [self.x, left], self._rows(ops.product_rows))
        return images - right.mT * sums

    @step
    def project(self, vectors: Array) -> Array:
        ops = self.ops
        vectors = vectors * ops.xp.sqrt(self.gain)
        return ops.map_blocks(
            lambda *operands: ops.matmul(self._block(*operands), vectors.mT),
            self._operands(),
            self._rows(ops.product_rows),
        )

    @step
    def factor(self) -> Array:
        n, d = self.shape[-2:]
        if n <= max(2 * d, 256):
            return self.ops.xp.sqrt(self.gain) * self._block(*self._operands())
        triangle = self._reduce(self.ops.triangle, max(PRODUCT_TERMS, 8 * d), merge_factors)
        return self.ops.xp.sqrt(self.gain) * triangle

    def _reduce(
        self, function: Callable[[Array], Any], least: int, combine: Callable[..., Any] = add
    ) -> Any:
        return self.ops.reduce_blocks(
            lambda *operands: function(self._block(*operands)),
            self._operands(),
            self._rows(least),
            combine,
        )

    def _rows(self, least: int) -> int:
        if self.mean is None:
            return self.shape[-2]
        return self.ops.block_rows(row_bytes(self.x, self.dtype), least)

    def _operands(self) -> list[Array]:
        return [self.x, self.mean, self.remainder, self.divisor, self.roots]

    def _block(
        self, x: Array, mean: Array, remainder: Array, divisor: Array, roots: Array
    ) -> Array:
        if mean is None:
            return self.ops.cast(x, self.dtype)
        block = subtract(x, mean)
        if roots is not None:
            block = self.ops.xp.where(roots > 0, block, 0.0)
        if remainder is not None:
            block -= remainder
        if divisor is not None:
            block /= divisor
        if roots is not None:
            block *= roots
        return block
