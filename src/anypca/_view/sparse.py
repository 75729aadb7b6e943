"""Sparse data, centred implicitly: X = S - left·right, a sparse matrix less one of rank one."""

import functools
import math
from collections.abc import Callable
from typing import Any, Self

from anypca._backend import Array, Backend, DType
from anypca._backend.portable import add
from anypca._backend.sparse import Csr
from anypca._linalg.basics import diagonal, nonzero, root, two_floats
from anypca._view.base import Centring, Columns, merge_factors

# A sparse product adds in sequence, and in float32 a longer sum could miss the tolerance.
_BLOCK_ROWS = 2048
# A stored entry costs about as much as this many entries of a dense product.
_ENTRY_COST = 25


class SparseSamples:
    def __init__(self, x: Csr, weights: Array | None, count: float, dtype: DType) -> None:
        ops = self.ops = x.ops
        self.count, self.dtype = count, dtype
        self.x = x.with_data(ops.cast(x.data, dtype))
        self.is_weighted = weights is not None
        if weights is None:
            weights = ops.xp.ones((x.shape[0], 1), dtype=ops.wide, device=ops.device)
        else:
            is_used = ops.xp.take(weights[:, 0] > 0, x.entry_rows())
            self.x = x.with_data(ops.xp.where(is_used, self.x.data, 0.0))
        self.shares = ops.cast(weights, ops.wide) / count

    def survey(self, exact: bool) -> Columns:
        ops, (x, origin) = self.ops, self._shifted
        data = ops.cast(x.data, ops.wide)
        unit = 1.0
        if self.dtype == ops.wide and data.shape[0]:
            unit = nonzero(ops.xp.max(abs(data)))
            data = data / unit
        offset = self._average(x, data)
        spread = unit * root(self._average(x, data * data) - offset**2)
        mean, remainder = two_floats(origin, ops.cast(unit * offset, self.dtype))
        return Columns(
            count=self.count, mean=mean, remainder=remainder, spread=ops.cast(spread, self.dtype)
        )

    def centred(self, centring: Centring) -> "SparseView":
        size = nonzero(centring.size)
        divisor = size if centring.scale is None else size * centring.scale
        if not self.is_weighted:
            return self.less(centring.mean, centring.remainder, divisor * centring.count**0.5)
        roots = self.ops.cast(root(self.shares * (self.count / centring.count)), self.dtype)
        return self.less(centring.mean, centring.remainder, divisor, roots)

    def less(
        self, mean: Array, remainder: Array | None, divisor: Array, roots: Array | None = None
    ) -> "SparseView":
        """The view of (x - mean - remainder) / divisor · roots."""
        xp, (x, origin) = self.ops.xp, self._shifted
        offset = mean - origin if remainder is None else (mean - origin) + remainder
        divisors = divisor[0, :]
        data = x.data / (divisors if divisors.shape[0] == 1 else xp.take(divisors, x.columns))
        if roots is None:
            roots = xp.ones_like(self.shares, dtype=self.dtype)
        else:
            data = data * xp.take(roots[:, 0], x.entry_rows())
        return SparseView(x.with_data(data), roots, offset / divisor)

    def _average(self, x: Csr, data: Array) -> Array:
        return x.with_data(data).transposed_times(self.shares).mT

    @functools.cached_property
    def _shifted(self) -> tuple[Csr, Array]:
        """The data less an origin, and that origin: a typical value in columns over half full.

        Only such a column can have a mean far above its spread, which implicit centring would
        cancel. Filling it in at most doubles its entries.
        """
        ops, x = self.ops, self.x
        xp = ops.xp
        filled = self._average(x, xp.ones_like(x.data, dtype=ops.wide))
        (crowded,) = xp.nonzero(filled[0, :] > 0.5)
        if crowded.shape[0] == 0:
            return x, xp.zeros_like(filled, dtype=self.dtype)
        data, origin = ops.cast(x.data, ops.wide), xp.zeros_like(filled)
        for _ in range(2):  # The second round hits a constant column's value exactly.
            origin = origin + self._average(x, data - xp.take(origin[0, :], x.columns)) / nonzero(
                filled
            )
        origin = ops.cast(xp.where(filled > 0.5, origin, 0.0), self.dtype)
        n, width = x.shape[0], crowded.shape[0]
        filler = x.like(
            xp.tile(-xp.take(origin[0, :], crowded), (n,)),
            xp.tile(crowded, (n,)),
            ops.arange(n + 1) * width,
            x.shape,
        )
        return x.plus(filler), origin


class SparseView:
    def __init__(self, matrix: Csr, left: Array, right: Array) -> None:
        self.matrix, self.left, self.right = matrix, left, right
        self.ops: Backend = matrix.ops
        self.dtype: DType = matrix.dtype
        self.shape: tuple[int, ...] = matrix.shape
        self._filled = (matrix.data.shape[0] + matrix.shape[0]) / math.prod(self.shape)
        self.density = _ENTRY_COST * self._filled

    def transposed(self) -> Self:
        return type(self)(self.matrix.transposed(), self.right.mT, self.left.mT)

    def widened(self) -> Self:
        data, left, right = (
            self.ops.cast(a, self.ops.wide) for a in (self.matrix.data, self.left, self.right)
        )
        return type(self)(self.matrix.with_data(data), left, right)

    def scatter(self) -> tuple[Array, Array]:
        wide, ops = self.widened(), self.ops
        half = ops.xp.sum(wide.left**2) / 2 * wide.right
        cross = (wide.matrix.transposed_times(wide.left) - half.mT) * wide.right
        scatter = ops.cast(wide.matrix.gram() - cross - cross.mT, self.dtype)
        return scatter, diagonal(scatter)

    def rotated_scatter(self, basis: Array) -> Array:
        return self._reduce_scores(self.ops.gram, basis, add)

    def product(self, vectors: Array) -> Array:
        ops = self.ops
        dtype, blocks = self._product_blocks
        columns = ops.copy(ops.cast(vectors, dtype).mT)

        def both_ways(block: SparseView) -> tuple[Array, Array]:
            scores = block._times(columns, shift)
            return block.matrix.transposed_times(scores), ops.inner(scores, block.left)

        shift = ops.matmul(blocks[0].right, columns)
        images, sums = ops.reduce_items(both_ways, blocks, self.shape[1] * vectors.shape[0] * 8)
        return ops.cast(images.mT - sums * blocks[0].right, self.dtype)

    def project(self, vectors: Array) -> Array:
        columns = self.ops.copy(vectors.mT)
        return self._times(columns, self.ops.matmul(self.right, columns))

    def factor(self) -> Array:
        identity = self.ops.eye(self.shape[1], self.dtype)
        return self._reduce_scores(self.ops.triangle, identity, merge_factors)

    def row_blocks(self, rows: int) -> list[Self]:
        return [
            type(self)(block, self.left[i * rows : i * rows + block.shape[0], :], self.right)
            for i, block in enumerate(self.matrix.row_blocks(rows))
        ]

    def _times(self, columns: Array, shift: Array) -> Array:
        scores = self.matrix.times(columns)
        scores -= self.left * shift
        return scores

    def _reduce_scores(
        self, function: Callable[[Array], Array], basis: Array, combine: Callable[..., Any]
    ) -> Array:
        row_bytes = 8 * basis.shape[0]
        rows = self.ops.block_rows(row_bytes, least=4096)
        return self.ops.reduce_items(
            lambda block: function(block.project(basis)),
            self.row_blocks(rows),
            rows * row_bytes,
            combine,
        )

    @functools.cached_property
    def _product_blocks(self) -> tuple[DType, list[Self]]:
        """Each block returns a row per feature, so a very sparse matrix needs long, wide ones."""
        rows = max(_BLOCK_ROWS, math.ceil(4 / self._filled), self.ops.on_gpu * 2**20)
        view = self if rows == _BLOCK_ROWS else self.widened()
        return view.dtype, view.row_blocks(rows)
