"""Sources of rows. Each supplies a map-reduce over parts that are in memory, and nothing else."""

import math
from collections.abc import Callable, Iterable
from typing import Any, Protocol, TypeVar

from anypca import _tuning
from anypca._backend import Array, Backend, DType, Tree, backend_of, static
from anypca._backend.sparse import Csr
from anypca._linalg.basics import nonzero, root

T = TypeVar("T")

ROWS, COLUMNS = 0, 1
_LOW_BITS = 2**12 - 1  # A float holds these bits of an integer, and also all the others.


class Source(Protocol):
    @property
    def ops(self) -> Backend: ...

    @property
    def dtype(self) -> DType:
        """That of the model, and of the arithmetic unless another is named."""

    @property
    def shape(self) -> tuple[int, ...]: ...

    @property
    def filled(self) -> float | None:
        """The share of the entries that are stored, or None for dense data."""

    @property
    def has_columns(self) -> bool:
        """Whether it can also be read in parts of whole columns."""

    @property
    def read_cost(self) -> float:
        """What a pass costs for each entry, beyond its cost in memory."""

    def reduce(
        self, function: Callable[["Rows", slice], T], combine: Callable[[T, T], T], cut: int = ROWS
    ) -> T:
        """Combine, in order, `function(part, columns)` over parts of whole rows or columns."""


class Rows(Tree):
    """Rows in memory, dense or sparse: the source that has one part."""

    x: Any
    weights: Array | None  # (..., n, 1)
    count: Array  # The sum of the weights: a float, or (..., 1, 1).
    dtype: DType = static()

    has_columns = True
    read_cost = 0.0

    @classmethod
    def of(cls, x: Any, weights: Array | None, dtype: DType) -> "Rows":
        if weights is None:
            return cls(x=x, weights=None, count=float(x.shape[-2]), dtype=dtype)
        ops = backend_of(weights)
        count = float(ops.xp.sum(ops.cast(weights, ops.wide)))
        return cls(x=x, weights=weights, count=count, dtype=dtype)

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.x.shape)

    @property
    def filled(self) -> float | None:
        return self.x.filled if isinstance(self.x, Csr) else None

    def reduce(
        self, function: Callable[["Rows", slice], T], combine: Callable[[T, T], T], cut: int = ROWS
    ) -> T:
        return function(self, slice(None))


def fold_in_pairs(items: Iterable[T], combine: Callable[[T, T], T]) -> T:
    """Combine any number of items in order as a binary tree, so that rounding cannot build up."""
    pending: list[T] = []
    for number, item in enumerate(items, start=1):
        while number % 2 == 0:
            item, number = combine(pending.pop(), item), number // 2
        pending.append(item)
    total = pending.pop()
    while pending:
        total = combine(pending.pop(), total)
    return total


def share_of(weights: Array | None, span: slice, cut: int) -> tuple[Array | None, slice]:
    """The weights and the columns of the part that has this span of rows, or of columns."""
    if cut == COLUMNS:
        return weights, span
    return None if weights is None else weights[span, :], slice(None)


def relative_cost(source: Source) -> float:
    """The cost of a thin product, as a share of its cost for dense data."""
    return 1.0 if source.filled is None else _tuning.SPARSE_ENTRY_COST * source.filled


def subtract(x: Any, origin: Array) -> Any:
    """`x - origin` in the origin's dtype, exact even for large integers. If dense, it is new."""
    ops, dtype = backend_of(origin), origin.dtype
    is_long = ops.is_integer(x.dtype) and ops.bits(x.dtype) >= 8 * ops.itemsize(dtype)
    if isinstance(x, Csr):
        if not is_long or ops.holds(origin == 0):
            return x.astype(dtype) - origin
        high, low = map(x.with_data, _high_and_low(x.data, dtype))
        return (high - origin) + low
    if not is_long:
        return ops.subtract(x, origin)
    high, low = _high_and_low(x, dtype)
    return (high - origin) + low


def _high_and_low(integers: Array, dtype: DType) -> tuple[Array, Array]:
    """Two floats that add up to each integer. Both have its sign, so that they do not cancel."""
    ops, low = backend_of(integers), integers & _LOW_BITS
    high, low = ops.cast(integers ^ low, dtype), ops.cast(low, dtype)
    carry = (_LOW_BITS + 1) * ops.cast(high < 0, dtype)
    return high + carry, low - carry


def shifted(x: Any, shift: Array, unit: Array | None, weights: Array | None) -> Any:
    """(x - shift) / unit, in the dtype of the shift. Rows of no weight are made finite."""
    ops = backend_of(shift)
    if weights is not None and isinstance(x, Csr) and ops.is_float(x.dtype):
        x = x.with_data(ops.xp.where(x.at_entries(weights) > 0, x.data, 0.0))
    block = subtract(x, shift)
    if weights is not None and not isinstance(x, Csr):
        block = ops.xp.where(weights > 0, block, 0.0)
    if unit is not None:
        block /= unit
    return block


def row_gains(weights: Array, count: Array, dtype: DType) -> Array:
    """What rows are multiplied by, so that their sums of squares are weighted means."""
    ops = backend_of(weights)
    weights = ops.cast(weights, dtype)
    return root(weights / nonzero(ops.cast(count + 0 * weights[..., :1, :], dtype)))


def row_bytes(x: Array, dtype: DType) -> int:
    """The size of one row of every problem in a stack, once converted to `dtype`."""
    return math.prod(x.shape) // max(x.shape[-2], 1) * backend_of(x).itemsize(dtype)
