"""The one accumulator: the sums, squares and products of a block of rows, and what they imply."""

import math
from typing import Any, NamedTuple, Self

from anypca._backend import Array, Backend, DType, Tree, backend_of
from anypca._backend.portable import PRODUCT_TERMS
from anypca._backend.sparse import Csr, arithmetic_of
from anypca._data.rows import row_bytes
from anypca._linalg.basics import diagonal

_ROUNDINGS = 3  # In an entry of XᵀX, beside the size of its columns: several times what is usual.
_HALF_ROUNDING = 2.0**-17  # The same for float16 operands, whose errors mostly cancel.
# Each block adds a d×d result, which is cheap only beside several times d rows.
_ROWS_PER_COLUMN, _FEWEST_PRODUCT_ROWS = 8, 2048
_FEWEST_ROWS = 32


class Sums(NamedTuple):
    """For a block B and a column a. The sums of several blocks add."""

    totals: Array  # aᵀ·B
    squares: Array  # The diagonal of BᵀB, summed apart from it and more accurately.
    products: Array | None  # BᵀB


class Scatter(Tree):
    """A computed XᵀX, and the size of its rounding.

    Entry (i, j) is off by less than √(roundingᵢ·roundingⱼ), and the errors are independent.
    """

    matrix: Array
    rounding: Array  # (..., 1, d)

    def __add__(self, other: Self) -> Self:
        return self._replace(
            matrix=self.matrix + other.matrix, rounding=self.rounding + other.rounding
        )

    def pooled(self, gains: Array, other: Self, other_gains: Array, between: Array) -> Self:
        """The scatter within each of two groups, scaled by its gains, and that between them."""
        return (self.scaled(gains) + other.scaled(other_gains)).moved(between)

    def moved(self, row: Array) -> Self:
        """With one more row, which is what moving the centre by that much adds."""
        rounding = self.ops.epsilon(row.dtype) * row**2
        return self._replace(matrix=self.matrix + row.mT * row, rounding=self.rounding + rounding)

    def scaled(self, gains: Array) -> Self:
        """The scatter of the columns times `gains`, a row."""
        return self._replace(
            matrix=self.matrix * (gains * gains.mT), rounding=self.rounding * gains**2
        )


def accumulate(
    block: Any, column: Array | None, precision: DType | None, half_gains: Array | None = None
) -> Sums:
    """`column` is ones by default. Given a `precision` for their operands, products are taken.

    For float16 operands the columns are first multiplied by `half_gains`, to bring them near 1.
    """
    arithmetic = arithmetic_of(block)
    if column is None:
        totals, squares = arithmetic.column_moments(block)
    else:
        totals, squares = (arithmetic.column_dots(block, other) for other in (column, block))
    if precision is None:
        return Sums(totals, squares, None)
    if precision != block.dtype:
        block = arithmetic.affine(block, half_gains, None, precision)
    return Sums(totals, squares, arithmetic.gram(block))


def accumulate_unshifted(
    x: Array, dtype: DType, precision: DType | None, half_terms: tuple[Array, Array] | None
) -> Sums:
    """The sums of data as it lies, which saves a copy.

    Tensor cores' errors are all of one sign, and would add up along the mean. So float16 operands
    are still centred, by the gains and offsets in `half_terms`, in the pass that rounds them.
    """
    ops = backend_of(x)
    if half_terms is None:
        return accumulate(ops.cast(x, dtype), None, precision)
    return Sums(*ops.moments_in(x, dtype), ops.gram(ops.affine(x, *half_terms, precision)))


def working_dtype(ops: Backend, dtype: DType, precision: DType | None) -> DType:
    """Blocks are centred and summed in the wider of the model's dtype and the product's."""
    return ops.wide if precision is not None and precision == ops.wide else dtype


def rows_per_block(x: Any, dtype: DType, precision: DType | None) -> int:
    if isinstance(x, Csr):
        return x.shape[0]
    least = _FEWEST_ROWS
    if precision is not None:
        least = min(max(_ROWS_PER_COLUMN * x.shape[-1], _FEWEST_PRODUCT_ROWS), 2 * PRODUCT_TERMS)
    rows = backend_of(x).block_rows(row_bytes(x, dtype), least)
    # A product is cut into pieces, and rows that were left over would take one of their own.
    return rows - rows % PRODUCT_TERMS if rows > 2 * PRODUCT_TERMS else rows


def scatter_of(sums: Sums, precision: DType) -> Scatter:
    """BᵀB with an estimate of its rounding, which follows each column's own size."""
    products, squares = sums.products, sums.squares
    ops, size = backend_of(squares), squares.shape[-1]
    xp = ops.xp
    # Copies of a column have the same errors, and those add up.
    copies = ops.cast(
        xp.count_nonzero(squares == squares.mT, axis=-2, keepdims=True), squares.dtype
    )
    copies = xp.minimum(copies, math.sqrt(size))
    unit = ops.epsilon(squares.dtype)
    if precision != squares.dtype:
        unit = _HALF_ROUNDING / _ROUNDINGS
        products = ops.finite(products)  # The diagonal then shows it.
    # The diagonal shows rounding that is biased, as it is for columns of few values.
    bias = abs(diagonal(products)[..., None, :] - squares)
    rounding = (_ROUNDINGS + copies) * unit * squares + (1 + copies) * bias
    return Scatter(matrix=products, rounding=rounding)


def crowding(size: int) -> float:
    """How much further rounding can move the worst of `size` directions than any one of them."""
    return 1 + math.sqrt(size) / 4
