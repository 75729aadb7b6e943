"""The mean and spread of dense columns: one pass for everyday data, more where it needs them."""

import math

from anypca._backend import Array, Backend, DType, Tree, backend_of, static, step
from anypca._linalg.basics import nonzero, root, two_floats
from anypca._view.base import Columns


def subtract(x: Array, origin: Array) -> Array:
    """`x - origin` as a new array of the origin's dtype, exact even for large integers."""
    ops = backend_of(origin)
    if ops.is_integer(x.dtype) and ops.bits(x.dtype) >= 8 * ops.itemsize(origin.dtype):
        # A timestamp has more digits than the float, but each of these two parts fits.
        low = x & 4095
        return (ops.cast(x ^ low, origin.dtype) - origin) + ops.cast(low, origin.dtype)
    return ops.cast(x, origin.dtype) - origin


def row_bytes(x: Array, dtype: DType) -> int:
    """The size of one row of every problem in a stack, once converted to `dtype`."""
    return math.prod(x.shape) // max(x.shape[-2], 1) * backend_of(x).itemsize(dtype)


class Rows(Tree):
    """Dense rows, with weights of shape (..., n, 1) if any."""

    x: Array
    weights: Array | None
    count: Array
    dtype: DType = static()

    @property
    def ops(self) -> Backend:
        return backend_of(self.x)


def survey(rows: Rows, exact: bool) -> Columns:
    ops = rows.ops
    columns, sound = measure(rows, None, None, exact)
    verdict = ops.holds(sound)
    if verdict is None:
        chosen = ops.unless(sound, lambda: columns, lambda: _survey_carefully(rows))
        return chosen._replace(count=rows.count)
    if verdict:
        return columns._replace(count=rows.count, remainder=None, moderate=True)
    # Weights have cost a wait for the device already, and on a GPU passes are cheaper than waits.
    if rows.weights is None or not ops.on_gpu:
        columns, sound = measure(rows, columns.mean, None, exact)
        if ops.holds(sound):
            return columns._replace(count=rows.count, moderate=True)
    return _survey_carefully(rows)._replace(count=rows.count)


@step
def measure(
    rows: Rows, origin: Array | None, unit: Array | None, exact: bool = False
) -> tuple[Columns, Array]:
    """Statistics from the sums of (x - origin) / unit, and whether they can be trusted."""
    ops, dtype = rows.ops, rows.dtype
    xp = ops.xp

    def sums(x: Array, weights: Array | None) -> tuple[Array, Array]:
        block = ops.cast(x, dtype) if origin is None else subtract(x, origin)
        if weights is not None:
            block = xp.where(weights > 0, block, 0.0)
        if unit is not None:
            block = block / unit
        weighted = block if weights is None else block * (weights / rows.count)
        return ops.column_sums(weighted), ops.column_dots(weighted, block)

    size = ops.block_rows(row_bytes(rows.x, dtype), least=32)
    offset, square = ops.reduce_blocks(sums, [rows.x, rows.weights], size)
    if rows.weights is None:
        offset, square = offset / rows.count, square / rows.count
    return columns_from(origin, offset, square, unit, rows.count, exact)


def columns_from(
    origin: Array | None,
    offset: Array,
    square: Array,
    unit: Array | None,
    count: Array,
    exact: bool,
) -> tuple[Columns, Array]:
    """From the mean and the mean square of (x - origin) / unit."""
    xp = backend_of(offset).xp
    spread = root(square - offset * offset)

    # Sound: the subtraction above lost few digits, and no square overflowed or vanished.
    in_range = (spread > 1e-10) & (spread < 1e12)
    sound = (abs(offset) <= (1 if exact else 6) * spread) & (
        in_range if exact else in_range | (square == 0) & xp.any(in_range, axis=-1, keepdims=True)
    )
    if unit is not None:
        offset, spread = offset * unit, spread * unit
    mean, remainder = (offset, 0 * offset) if origin is None else two_floats(origin, offset)
    return Columns(count=count, mean=mean, remainder=remainder, spread=spread), sound


@step
def _survey_carefully(rows: Rows) -> Columns:
    """Right at any scale and offset. A constant column gets a spread of exactly zero."""
    ops = rows.ops
    xp = ops.xp

    def extremes(x: Array, weights: Array | None) -> Array:
        low = high = ops.cast(x, rows.dtype)
        if weights is not None:
            low, high = xp.where(weights > 0, low, math.inf), xp.where(weights > 0, high, -math.inf)
        return xp.stack(
            [-xp.min(low, axis=-2, keepdims=True), xp.max(high, axis=-2, keepdims=True)]
        )

    size = ops.block_rows(row_bytes(rows.x, rows.dtype), least=32)
    bounds = ops.reduce_blocks(extremes, [rows.x, rows.weights], size, xp.maximum) / 2
    low, high = -bounds[0, ...], bounds[1, ...]
    unit = nonzero(high - low)
    rough, _ = measure(rows, high + low, unit)
    return measure(rows, rough.mean, unit)[0]
