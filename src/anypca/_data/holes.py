"""Rows that have NaN for missing values: their columns' statistics, and a source with none."""

import itertools
import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, TypeVar

from anypca._backend import Array, Tree, backend_of, step
from anypca._backend.portable import add
from anypca._data.rows import COLUMNS, ROWS, Rows, Source, fold_in_pairs, row_bytes
from anypca._linalg.basics import nonzero, root

T = TypeVar("T")

FEWEST_ROWS = 64  # In a block, so that the work on its columns alone is shared.
_COPIES = 4  # Of a filled part, that the work on it may hold at once.


class Block(NamedTuple):
    """Some rows, in the widest precision. A row of no weight is all holes."""

    rows: Array  # (x - origin) / unit, and 0 in the holes.
    is_seen: Array  # 0 in the holes, and else 1.
    weights: Array  # (n, 1)


class Extent(Tree):
    """Of each column's entries in rows that have weight, as rows (1, d)."""

    lowest: Array
    highest: Array
    has_holes: Array


def extent_of(source: Source) -> Extent:
    maxima = source.reduce(lambda rows, _: _maxima(rows), source.ops.xp.maximum)
    return Extent(lowest=-maxima[0, ...], highest=maxima[1, ...], has_holes=maxima[2, ...] > 0)


@step
def _maxima(rows: Rows) -> Array:
    """Those of -x, of x, and of whether x is a hole, as a stack of rows."""
    ops = rows.ops
    xp = ops.xp

    def of_block(x: Array, weights: Array | None) -> Array:
        x = ops.cast(x, ops.wide)
        is_hole = is_skipped = xp.isnan(x)
        if weights is not None:
            is_skipped = is_hole | (weights == 0)
            is_hole = is_hole & (weights > 0)
        terms = [xp.where(is_skipped, -math.inf, signed) for signed in (-x, x)]
        terms.append(ops.cast(is_hole, x.dtype))
        return xp.stack([xp.max(term, axis=-2, keepdims=True) for term in terms])

    size = ops.block_rows(row_bytes(rows.x, ops.wide), FEWEST_ROWS)
    return ops.reduce_blocks(of_block, [rows.x, rows.weights], size, xp.maximum)


def observed_in(source: Source, extent: Extent) -> tuple[Array, Array, float]:
    """The mean and the spread of each column's entries, and the number of rows that have weight.

    The first two are (1, d), and a constant column's are exact.
    """
    unit = extent.highest / 2 - extent.lowest / 2
    mean = extent.lowest + unit
    for _ in range(2):  # The second round is about the mean, where the squares do not cancel.
        used, counts, totals, squares = sum_blocks(source, mean, nonzero(unit), _powers)
        offset = totals / counts
        mean = mean + unit * offset
    return mean, unit * root(squares / counts - offset**2), float(used[0, 0])


def _powers(block: Block) -> tuple[Array, ...]:
    ops, (rows, is_seen, weights) = backend_of(block.rows), block
    used = ops.column_sums(ops.cast(weights > 0, weights.dtype))
    return used, *(ops.inner(weights, power) for power in (is_seen, rows, rows**2))


def sum_blocks(
    source: Source,
    origin: Array,
    unit: Array,
    function: Callable[..., T],
    *args: Any,
    width: int = 0,
) -> T:
    """The sum of `function(block, *args)`, whose temporaries are `width` wide."""
    return source.reduce(lambda rows, _: _sum(rows, origin, unit, function, args, width), add)


@step
def _sum(
    rows: Rows, origin: Array, unit: Array, function: Callable[..., T], args: Any, width: int
) -> T:
    ops = rows.ops
    xp = ops.xp

    def of_block(x: Array, weights: Array | None) -> T:
        x = ops.subtract(x, origin)
        x /= unit
        is_seen = ~xp.isnan(x)
        if weights is None:
            weights = xp.ones_like(x[:, :1])
        else:
            is_seen &= weights > 0
        x = xp.where(is_seen, x, 0.0)
        return function(Block(x, ops.cast(is_seen, x.dtype), ops.cast(weights, x.dtype)), *args)

    size = ops.block_rows(ops.itemsize(ops.wide) * max(rows.shape[-1], width), FEWEST_ROWS)
    return ops.reduce_blocks(of_block, [rows.x, rows.weights], size)


class Filled:
    """A dense source with a row of values in its holes, which are filled a part at a time."""

    filled = None

    def __init__(self, source: Source, values: Array) -> None:
        self.ops, self.dtype, self.shape = source.ops, source.dtype, source.shape
        self.has_columns, self.read_cost = source.has_columns, source.read_cost
        self._source, self._values = source, values

    def reduce(
        self, function: Callable[[Rows, slice], T], combine: Callable[[T, T], T], cut: int = ROWS
    ) -> T:
        values = self._values  # Dask sends `of_part` to its workers, so that must not hold `self`.

        def of_part(rows: Rows, columns: slice) -> T:
            parts = _filled_parts(rows, columns, cut, values)
            return fold_in_pairs(itertools.starmap(function, parts), combine)

        return self._source.reduce(of_part, combine, cut)


def _filled_parts(
    rows: Rows, columns: slice, cut: int, values: Array
) -> Iterator[tuple[Rows, slice]]:
    ops, length = rows.ops, rows.shape[cut]
    first = columns.start or 0
    line_bytes = ops.itemsize(rows.dtype) * rows.shape[1 - cut]
    size = max(ops.profile.most_block_bytes // (_COPIES * line_bytes), 1)
    for start in range(0, length, size):
        stop = min(start + size, length)
        weights, span = rows.weights, columns
        if cut == COLUMNS:
            x, span = rows.x[..., :, start:stop], slice(first + start, first + stop)
        else:
            x = rows.x[..., start:stop, :]
            weights = None if weights is None else weights[start:stop, :]
        x = ops.cast(x, rows.dtype)
        x = ops.xp.where(ops.xp.isnan(x), values[:, span], x)
        yield Rows.of(x, weights, rows.dtype), span
