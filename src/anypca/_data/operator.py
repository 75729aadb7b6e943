"""The centred, scaled and weighted matrix X, offered as products. No copy of it is ever whole."""

import dataclasses
import functools
import operator
from collections.abc import Callable
from typing import Any, NamedTuple, Self

from anypca._backend import Array, Backend, DType, backend_of, map_arrays, step
from anypca._backend.portable import PRODUCT_TERMS
from anypca._backend.sparse import Csr, arithmetic_of
from anypca._data.accumulator import (
    Scatter,
    Sums,
    accumulate,
    rows_per_block,
    scatter_of,
    working_dtype,
)
from anypca._data.centring import Terms
from anypca._data.rows import COLUMNS, ROWS, Rows, Source, row_bytes, row_gains, shifted
from anypca._linalg.basics import squared_norms
from anypca._linalg.orthogonal import project_out

_ROWS_PER_COLUMN = 8  # In a block that is reduced to a triangle.
# In a block that is multiplied by vectors. More rows than the most would not make that quicker.
_ROWS_PER_VECTOR, _MOST_ROWS_PER_VECTOR = 2, 16
_THIN = 4  # A thin product has at most one vector for this many dimensions.
_FEW_ROWS = 256  # These are a factor as they are.


@dataclasses.dataclass(frozen=True)
class Centred:
    """X, or its transpose, divided by its Frobenius norm. Each method takes one pass."""

    source: Source
    terms: Terms
    count: Array  # The sum of the weights.
    # XᵀX and XXᵀ, if the pass that found the terms has formed them.
    known_scatter: Scatter | None = None
    known_gram: Scatter | None = None
    cut: int = ROWS  # With COLUMNS this is Xᵀ, whose rows are the source's columns.

    @property
    def ops(self) -> Backend:
        return backend_of(self.terms.gain)

    @property
    def dtype(self) -> DType:
        return self.terms.gain.dtype

    @property
    def shape(self) -> tuple[int, ...]:
        *stack, n, d = self.source.shape
        return (*stack, n, d) if self.cut == ROWS else (*stack, d, n)

    def transposed(self) -> Self:
        return dataclasses.replace(
            self, cut=COLUMNS, known_scatter=self.known_gram, known_gram=None
        )

    def scatter(self, precision: DType) -> Scatter:
        """XᵀX, from operands of this precision."""
        return self._reduce(_scatter, operator.add, precision)

    def product(self, vectors: Array) -> Array:
        """vectors·XᵀX."""
        return self._reduce(_product, operator.add, vectors)

    def projected_scatter(self, basis: Array) -> Array:
        """YᵀY for Y = X·basisᵀ. Its rounding follows the size of Y's columns, not that of X's."""
        return self._reduce(_projected_scatter, operator.add, basis)

    def scores(self, vectors: Array) -> Array:
        """X·vectorsᵀ."""
        parts = self._reduce(_scores, operator.add, vectors)
        return parts[0] if len(parts) == 1 else self.ops.xp.concat(parts, axis=-2)

    def leftover(self, basis: Array) -> Array:
        """The squared norm of what an orthonormal basis leaves of X."""
        return self._reduce(_leftover, operator.add, basis)

    def factor(self) -> Array:
        """A matrix R of few rows with RᵀR = XᵀX, found without squaring."""
        return self._reduce(_factor, merge_factors)

    def _reduce(self, function: Callable[..., Any], combine: Callable[..., Any], *args: Any) -> Any:
        # The source itself stays out of this closure, which may be sent to other machines.
        of_part = functools.partial(_of_part, function, self.terms, self.count, self.cut, args)
        return self.source.reduce(of_part, combine, self.cut)


def merge_factors(first: Array, second: Array) -> Array:
    """The factor of the rows of two matrices together, from the factor of each."""
    ops = backend_of(first)
    return ops.triangle(ops.xp.concat([first, second], axis=-2))


def _of_part(
    function: Callable[..., Any],
    terms: Terms,
    count: Array,
    cut: int,
    args: tuple[Any, ...],
    rows: Rows,
    columns: slice,
) -> Any:
    if columns != slice(None):
        terms = map_arrays(lambda a: a[..., columns], terms)
    return function(rows._replace(count=count), terms, cut, *args)


class _Block(NamedTuple):
    """Some rows of X: gains·matrix·column_gains - left·right. A sparse matrix stays sparse."""

    matrix: Any
    gains: Array
    left: Array


class _Part:
    """A part of X, cut into blocks. What all the blocks share is applied once, outside the loop."""

    def __init__(self, rows: Rows, terms: Terms, cut: int) -> None:
        self.ops = ops = backend_of(terms.gain)
        self.dtype, self.count, self.cut = terms.gain.dtype, rows.count, cut
        self.x, self.column_gains, self.right = rows.x, terms.gain, terms.offset
        vectors = [terms.shift, terms.unit, rows.weights, terms.gain, terms.offset]
        self.even_gain = row_gains(ops.xp.ones_like(terms.gain[..., :1]), rows.count, self.dtype)
        self.is_even = cut == ROWS and rows.weights is None
        if cut == COLUMNS:
            self.x, vectors = ops.flipped(rows.x), [a if a is None else a.mT for a in vectors]
            self.column_gains = self.right = self._row_gains(rows.weights, rows.shape[-2]).mT
        self.operands = [self.x, *vectors]

    def block(
        self, x: Any, shift: Array, unit: Array, weights: Array, gain: Array, offset: Array
    ) -> _Block:
        if shift is None:
            matrix = x.astype(self.dtype) if isinstance(x, Csr) else self.ops.cast(x, self.dtype)
        else:
            matrix = shifted(x, shift, unit, weights)
        if self.cut == COLUMNS:
            return _Block(matrix, gain, offset)
        gains = self._row_gains(weights, x.shape[-2])
        return _Block(matrix, gains, gains)

    def dense(self, block: _Block) -> Array:
        matrix = block.matrix.dense() if isinstance(block.matrix, Csr) else block.matrix
        return matrix * block.gains * self.column_gains - block.left * self.right

    def times(self, vectors: Array) -> Callable[[_Block], Array]:
        """The function from a block to its product with vectorsᵀ."""
        columns = self.ops.copy((vectors * self.column_gains).mT)
        shift = self.ops.column_dots(vectors.mT, self.right.mT)
        if self.is_even:  # All rows have the same terms, so these too are applied here.
            columns, shift = self.even_gain * columns, self.even_gain * shift

        def scores(block: _Block) -> Array:
            matrix = block.matrix
            if self.cut == COLUMNS and not isinstance(matrix, Csr):
                result = self.ops.combinations(matrix.mT, columns).mT
            else:
                result = arithmetic_of(matrix).matmul(matrix, columns)
            if self.is_even:
                result -= shift
            else:
                result *= block.gains
                result -= block.left * shift
            return result

        return scores

    def dense_rows(self, least: int) -> int:
        return self.ops.block_rows(row_bytes(self.x, self.dtype), least)

    def product_rows(self, vectors: Array) -> int:
        width = vectors.shape[-2]
        if isinstance(self.x, Csr):
            rows = self.x.product_rows
            return min(rows, self.ops.block_rows(self.ops.itemsize(self.dtype) * width, rows))
        rows = min(self.ops.profile.product_rows, _MOST_ROWS_PER_VECTOR * width)
        return self.dense_rows(max(rows, _ROWS_PER_VECTOR * width))

    def reduce(self, function: Callable[[_Block], Any], rows: int, **options: Any) -> Any:
        return self.ops.reduce_blocks(
            lambda *operands: function(self.block(*operands)), self.operands, rows, **options
        )

    def _row_gains(self, weights: Array | None, rows: int) -> Array:
        if weights is None:
            return self.ops.xp.broadcast_to(self.even_gain, (*self.even_gain.shape[:-2], rows, 1))
        return row_gains(weights, self.count, self.dtype)


def _for_product(terms: Terms, rows: Rows, vectors: Array) -> Terms:
    """A thin product spends its time reading, so it leaves a small mean for the small side."""
    is_thin = _THIN * vectors.shape[-2] <= vectors.shape[-1]
    return _without_small_shift(terms, rows) if is_thin else terms


def _without_small_shift(terms: Terms, rows: Rows) -> Terms:
    if not terms.is_near_zero or rows.weights is not None:
        return terms
    return terms._replace(shift=None, offset=terms.offset + terms.shift * terms.gain)


@step
def _scatter(rows: Rows, terms: Terms, cut: int, precision: DType) -> Scatter:
    dtype = working_dtype(rows.ops, terms.gain.dtype, precision)
    terms = map_arrays(lambda a: rows.ops.cast(a, dtype), terms)
    if isinstance(rows.x, Csr):
        return _sparse_scatter(_Part(rows, terms, cut), precision)
    part = _Part(rows, _without_small_shift(terms, rows), cut)
    # The rows' gains are kept near 1, within the range of float16, and their level applied last.
    level = part.even_gain
    if rows.weights is not None:
        level = rows.ops.xp.full_like(level, rows.shape[-2] ** -0.5)
    return _dense_scatter(part, level, precision)


def _dense_scatter(part: _Part, level: Array, precision: DType) -> Scatter:
    ops, dtype = part.ops, part.dtype

    def sums(
        x: Array, shift: Array, unit: Array, weights: Array, gain: Array, offset: Array
    ) -> Sums:
        if shift is None:
            block = ops.affine(x, gain, -offset, dtype)
        else:
            block = shifted(x, shift, unit, weights)
            block *= gain
            block -= offset
        if weights is not None:
            block *= row_gains(weights, part.count, dtype) / level
        return Sums(None, ops.column_dots(block, block), ops.gram(ops.cast(block, precision)))

    total = ops.reduce_blocks(sums, part.operands, rows_per_block(part.x, dtype, precision))
    return scatter_of(total, precision).scaled(level)


def _sparse_scatter(part: _Part, precision: DType) -> Scatter:
    """Centring would fill the matrix in, so its effect is taken from the product."""
    ops = part.ops

    def sums(block: _Block) -> tuple[Sums, Array]:
        matrix, gains, left = block
        return accumulate(matrix * gains, left, precision), ops.column_sums(left * left)

    total, weight = part.reduce(sums, part.x.shape[0])
    scatter = scatter_of(total, precision).scaled(part.column_gains)
    across = (part.column_gains * total.totals - weight / 2 * part.right).mT * part.right
    rounding = 4 * ops.epsilon(part.dtype) * weight * part.right**2
    return Scatter(
        matrix=scatter.matrix - (across + across.mT), rounding=scatter.rounding + rounding
    )


@step
def _product(rows: Rows, terms: Terms, cut: int, vectors: Array) -> Array:
    part = _Part(rows, _for_product(terms, rows, vectors), cut)
    times = part.times(vectors)

    def both_ways(block: _Block) -> tuple[Array, Array]:
        scores = times(block)
        sums = part.ops.column_dots(scores, block.left)
        return arithmetic_of(block.matrix).combinations(block.matrix, scores * block.gains), sums

    images, sums = part.reduce(both_ways, part.product_rows(vectors))
    return images * part.column_gains - sums.mT * part.right


@step
def _projected_scatter(rows: Rows, terms: Terms, cut: int, basis: Array) -> Array:
    part = _Part(rows, _for_product(terms, rows, basis), cut)
    times = part.times(basis)
    return part.reduce(lambda block: part.ops.gram(times(block)), part.product_rows(basis))


@step
def _scores(rows: Rows, terms: Terms, cut: int, vectors: Array) -> list[Array]:
    part = _Part(rows, _for_product(terms, rows, vectors), cut)
    times, size = part.times(vectors), part.product_rows(vectors)
    return [part.ops.map_blocks(lambda *cuts: times(part.block(*cuts)), part.operands, size)]


@step
def _leftover(rows: Rows, terms: Terms, cut: int, basis: Array) -> Array:
    part = _Part(rows, terms, cut)

    def squares(block: _Block) -> Array:
        # The second round removes the rounding that the first leaves along the basis.
        rest = project_out(project_out(part.dense(block), basis), basis)
        return part.ops.xp.sum(squared_norms(rest), axis=-1, keepdims=True)

    return part.reduce(squares, part.dense_rows(_ROWS_PER_VECTOR * basis.shape[-2]))


@step
def _factor(rows: Rows, terms: Terms, cut: int) -> Array:
    part = _Part(rows, terms, cut)
    n, d = part.x.shape[-2:]
    if n <= max(2 * d, _FEW_ROWS):
        return part.dense(part.block(*part.operands))
    size = part.dense_rows(max(PRODUCT_TERMS, _ROWS_PER_COLUMN * d))
    return part.reduce(lambda b: part.ops.triangle(part.dense(b)), size, combine=merge_factors)
