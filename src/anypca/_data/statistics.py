"""The mean, spread and covariance of the columns: in one pass, unless the data needs more.

Sums are taken about a shift near the mean, and groups of rows are pooled by the update of Chan,
Golub and LeVeque, "Algorithms for computing the sample variance" (1983).
"""

import functools
import math
from typing import Any, Self

from anypca._backend import Array, DType, Tree, backend_of, map_arrays, static, step
from anypca._backend.sparse import Csr, arithmetic_of
from anypca._data.accumulator import (
    Sums,
    accumulate,
    accumulate_unshifted,
    rows_per_block,
    scatter_of,
    working_dtype,
)
from anypca._data.rows import COLUMNS, Rows, Source, row_bytes, row_gains, shifted
from anypca._linalg.basics import hypot, nonzero, root, split_at_float32, two_floats

NEAR = 6  # A shift within this many spreads of the mean cancels few digits.
_SAMPLE_ROWS, _FEWEST_SAMPLE_ROWS = 64, 8
_SMALL = 1.2  # Of a sample's range. A mean under this is likely to be near zero.
# Mean squares in this range can be summed in float32 with no scaling.
_SMALLEST_SQUARE, _LARGEST_SQUARE = 1e-33, 1e24
_NEGLIGIBLE_SQUARE = 1e-28  # Beside the largest: such a column is below every floor.
_SMALLEST_LARGEST_SQUARE = 1e-20


class Statistics(Tree):
    """The weighted statistics of each column, as rows of shape (..., 1, d)."""

    count: Array
    mean: Array
    remainder: Array  # What rounding took from `mean`.
    spread: Array  # The root mean square deviation from the mean.
    # If it was asked for, the covariance over n is this scatter with its columns times `unit`.
    scatter: Any = None  # A `Scatter`, or something that stands for one.
    unit: Array | None = None
    is_moderate: bool = static(default=False)  # Known to be finite, and safe to square unscaled.
    is_near_zero: bool = static(default=False)  # Known also to have a mean that cancels few digits.
    all_vary: bool = static(default=False)  # Known to have no constant column.

    def offset_from(self, mean: Array, remainder: Array | None = None) -> Array:
        """This mean less another, accurately even where both are far larger than the result."""
        rest = self.remainder if remainder is None else self.remainder - remainder
        return (self.mean - mean) + rest

    def widened(self) -> Self:
        ops = self.ops
        wide = map_arrays(lambda a: ops.cast(a, ops.wide), self)
        mean, remainder = two_floats(wide.mean, wide.remainder)
        return wide._replace(mean=mean, remainder=remainder)

    def rounded_mean(self, dtype: DType) -> tuple[Array, Array]:
        """The part of the mean that `dtype` can hold, and the rest."""
        if dtype == self.mean.dtype:
            return self.mean, self.remainder
        mean, lost = split_at_float32(self.mean)
        return mean, lost + self.remainder


def statistics_of(source: Source, precision: DType | None, is_exact: bool) -> Statistics:
    """With a `precision`, the same pass forms XᵀX. `is_exact` if the least spread matters."""
    of_part = functools.partial(_of_part, precision=precision, is_exact=is_exact)
    n, d = source.shape[-2:]
    if precision is None and source.has_columns and d > n:
        return source.reduce(of_part, side_by_side, COLUMNS)
    return source.reduce(of_part, pooled)


def _of_part(rows: Rows, _: slice, precision: DType | None, is_exact: bool) -> Statistics:
    ops = rows.ops
    statistics, evidence = _about_a_sample(rows, precision)
    mean, offset, spread, extent = ops.read(evidence)
    with backend_of(spread).session():
        is_sound = _is_sound(offset, spread, extent, is_exact)
    if ops.is_traced(is_sound):
        if precision is not None:  # Both branches must give the same shapes.
            statistics = statistics._replace(unit=statistics.unit + 0 * statistics.spread)
        return ops.if_all(is_sound, lambda: statistics, lambda: _carefully(rows, precision))
    if not is_sound:
        return _carefully(rows, precision)
    is_near_zero = bool((abs(mean) <= NEAR * spread).all())
    return statistics._replace(
        is_moderate=True, is_near_zero=is_near_zero, all_vary=bool(spread.all())
    )


@step
def _about_a_sample(rows: Rows, precision: DType | None) -> tuple[Statistics, Array]:
    shift, extent = _first_guess(rows, precision)
    is_unshifted = _copy_matters(rows, precision) and rows.ops.holds(abs(shift) <= _SMALL * extent)
    statistics = statistics_about(rows, shift, None, precision, extent, bool(is_unshifted))
    offset = statistics.mean if is_unshifted else statistics.offset_from(shift)
    return statistics, rows.ops.xp.stack([statistics.mean, offset, statistics.spread, extent])


def _copy_matters(rows: Rows, precision: DType | None) -> bool:
    """Whether much of the pass would go on writing the shifted rows and reading them again."""
    ops, profile = rows.ops, rows.ops.profile
    if math.prod(rows.shape) < profile.unshifted_entries or rows.weights is not None:
        return False
    if precision == rows.dtype:
        is_thin = profile.scatter_cost * rows.shape[-1] < profile.entry_cost
        return is_thin and rows.filled is None and not ops.rounds_products()
    return precision != ops.wide and rows.filled is None


def _is_sound(offset: Array, spread: Array, extent: Array, is_exact: bool) -> Array:
    """Whether the subtraction has lost few digits, and no square has overflowed or vanished."""
    squares, is_constant = spread**2, extent + abs(offset) + spread == 0
    largest = backend_of(squares).xp.max(squares, axis=-1, keepdims=True)
    is_fine = is_constant | (abs(offset) <= NEAR * spread) & (squares > _SMALLEST_SQUARE)
    if not is_exact:
        is_fine |= squares + offset**2 + _SMALLEST_SQUARE < _NEGLIGIBLE_SQUARE * largest
    return (is_fine & (largest > _SMALLEST_LARGEST_SQUARE) & (largest < _LARGEST_SQUARE)).all()


def _first_guess(rows: Rows, precision: DType | None) -> tuple[Array, Array]:
    """The mean and the range of a few rows. For a constant column both are exact."""
    ops = rows.ops
    xp = ops.xp
    if isinstance(rows.x, Csr):
        zeros = xp.zeros((1, rows.shape[1]), dtype=ops.wide, device=ops.device)
        return zeros, zeros
    dtype = working_dtype(ops, rows.dtype, precision)
    size = min(_SAMPLE_ROWS, ops.block_rows(row_bytes(rows.x, dtype), _FEWEST_SAMPLE_ROWS))
    sample = ops.cast(ops.sample(rows.x, size), dtype)
    if rows.weights is None:
        highest = xp.max(sample, axis=-2, keepdims=True)
        below, count = sample - highest, sample.shape[-2]
    else:
        counts = ops.sample(rows.weights, size) > 0
        highest = xp.max(xp.where(counts, sample, -math.inf), axis=-2, keepdims=True)
        highest = xp.where(highest == -math.inf, 0.0, highest)
        below = xp.where(counts, sample - highest, 0.0)
        count = nonzero(xp.sum(ops.cast(counts, dtype), axis=-2, keepdims=True))
    mean = highest + xp.sum(below, axis=-2, keepdims=True) / count
    return mean, -xp.min(below, axis=-2, keepdims=True)


def statistics_about(
    rows: Rows,
    shift: Array,
    unit: Array | None,
    precision: DType | None = None,
    extent: Array | None = None,
    is_unshifted: bool = False,
) -> Statistics:
    """One pass, which sums (x - shift) / unit, or x itself if `is_unshifted`.

    `extent` is the size of the shifted entries, if it is not 1.
    """
    ops, dtype, n = rows.ops, shift.dtype, rows.shape[-2]
    ones = ops.xp.ones_like(shift[..., :1])
    half_gains, half_terms = ones, None
    is_half = precision is not None and precision != dtype
    if is_half and extent is not None:
        half_gains = 1 / nonzero(extent)
    if is_half and rows.weights is not None:  # Their roots make the rows smaller by about this.
        half_gains = half_gains * math.sqrt(n)
    if is_unshifted and is_half:
        half_terms = half_gains, -shift * half_gains
    elif is_unshifted:
        shift = ops.xp.zeros_like(shift)

    def sums(x: Array, weights: Array | None) -> tuple[Sums, Array | None]:
        if is_unshifted:
            return accumulate_unshifted(x, dtype, precision, half_terms), None
        block = shifted(x, shift, unit, weights)
        if weights is None:
            return accumulate(block, None, precision, half_gains), None
        gains = row_gains(weights, rows.count, dtype)
        block *= gains
        return accumulate(block, gains, precision, half_gains), ops.column_sums(gains * gains)

    size = rows_per_block(rows.x, dtype, precision)
    size *= 1 if half_terms is None else 2  # The only copy is then of half the width.
    total, weight = ops.reduce_blocks(sums, [rows.x, rows.weights], size)
    if half_terms is not None:
        totals = total.totals - n * shift
        total = Sums(totals, total.squares - shift * (total.totals + totals), total.products)
    # The weights that were used sum to 1 only within rounding, which the subtraction would magnify.
    weight = n if weight is None else nonzero(weight)
    offset = total.totals / weight
    spread = root(total.squares / weight - offset**2)

    scatter = scatter_unit = None
    if precision is not None:
        if is_half:
            total = Sums(total.totals * half_gains, total.squares * half_gains**2, total.products)
        scatter = scatter_of(total, precision)
        scatter = scatter._replace(
            matrix=scatter.matrix - total.totals.mT * (total.totals / weight)
        )
        scatter_unit = (1.0 if unit is None else unit) / (weight**0.5 * half_gains)
    if unit is not None:
        offset, spread = offset * unit, spread * unit
    mean, remainder = two_floats(shift, offset)
    return Statistics(
        count=ones * rows.count,
        mean=mean,
        remainder=remainder,
        spread=spread,
        scatter=scatter,
        unit=scatter_unit,
    )


@step
def _carefully(rows: Rows, precision: DType | None) -> Statistics:
    """Right at any scale and offset. A constant column gets a spread of exactly zero."""
    xp = rows.ops.xp
    shift, _ = _first_guess(rows, precision)
    shift = xp.where(xp.isfinite(shift), shift, 0.0)
    unit = nonzero(_mean_distance(rows, shift))

    def nearer(shift: Array) -> Array:
        rough = statistics_about(rows, shift, unit)
        is_near = abs(rough.offset_from(shift)) < NEAR * rough.spread
        return xp.where(is_near, shift, rough.mean)  # Sparse columns stay sparse if they can.

    # The second round hits a constant column's value exactly.
    return statistics_about(rows, rows.ops.repeat(nearer, shift, 2), unit, precision)


def _mean_distance(rows: Rows, shift: Array) -> Array:
    """The size of each column about `shift`, found with no squares."""
    ops, n = rows.ops, rows.shape[-2]

    def distances(x: Array, weights: Array | None) -> Array:
        block = shifted(x, shift, None, weights)
        if isinstance(block, Csr):
            return block.with_data(abs(block.data) / n).column_sums()
        return arithmetic_of(block).column_sums(abs(block) / n)

    size = rows_per_block(rows.x, shift.dtype, None)
    return ops.reduce_blocks(distances, [rows.x, rows.weights], size)


@step
def pooled(first: Statistics, second: Statistics) -> Statistics:
    """The statistics of two groups of rows together, in the device's widest precision."""
    first, second = first.widened(), second.widened()
    xp, count = first.ops.xp, first.count + second.count
    shares = first.count / nonzero(count), second.count / nonzero(count)
    gap = second.offset_from(first.mean, first.remainder)
    # From the larger group's mean the step is shorter, and so is its rounding.
    from_first = first.count >= second.count
    start = xp.where(from_first, first.mean, second.mean)
    move = xp.where(
        from_first, first.remainder + shares[1] * gap, second.remainder - shares[0] * gap
    )
    mean, remainder = two_floats(start, move)

    gains = root(shares[0]), root(shares[1])
    between = gains[0] * gains[1] * gap
    spread = hypot(gains[0] * first.spread, gains[1] * second.spread, between)
    whole = Statistics(count=count, mean=mean, remainder=remainder, spread=spread)
    if first.scatter is None or second.scatter is None:
        return whole
    unit = nonzero(spread)
    scatter = first.scatter.pooled(
        _in_unit(first, gains[0], unit),
        second.scatter,
        _in_unit(second, gains[1], unit),
        between / unit,
    )
    return whole._replace(scatter=scatter, unit=unit)


def _in_unit(statistics: Statistics, gain: Array, unit: Array) -> Array:
    """What takes a group's scatter to another unit. That of a constant column means nothing."""
    return statistics.ops.xp.where(statistics.spread == 0, 0.0, gain * statistics.unit / unit)


def side_by_side(first: Statistics, second: Statistics) -> Statistics:
    """The statistics of two groups of columns."""
    concat = functools.partial(first.ops.xp.concat, axis=-1)
    return Statistics(
        count=first.count,
        mean=concat([first.mean, second.mean]),
        remainder=concat([first.remainder, second.remainder]),
        spread=concat([first.spread, second.spread]),
        is_moderate=first.is_moderate and second.is_moderate,
    )
