"""Missing values in the input: masks, and leaving out the rows that have any."""

import operator
from typing import Any

import numpy as np

from anypca._backend import Array, backend_of, step
from anypca._backend.sparse import Csr
from anypca._data.rows import Rows, Source, row_bytes
from anypca._input.weights import Weights, read_weights


def unmasked(x: Any, missing: str) -> Any:
    """Where NaN is allowed, a NumPy masked array as a plain one with NaN for what is masked."""
    if missing == "raise" or not isinstance(x, np.ma.MaskedArray):
        return x
    if not np.ma.is_masked(x) or x.dtype.kind not in "biuf":
        return x.data
    return np.where(x.mask, np.asarray(np.nan, backend_of(x.data).precision(x.dtype)), x.data)


def without_incomplete_rows(source: Source, weights: Weights) -> Weights:
    """The weights, with 0 for each row that holds NaN."""
    ops, (*stack, n, _) = source.ops, source.shape
    if n == 0:
        return weights
    is_kept = ops.xp.concat(source.reduce(lambda rows, _: [_is_kept(rows)], operator.add), axis=-2)
    if ops.holds(is_kept):
        return weights
    values = ops.cast(is_kept, source.dtype)
    if weights.values is not None:
        values = values * weights.values
    return read_weights(values[..., 0], (*stack, n), tuple(stack), ops, source.dtype)


@step
def _is_kept(rows: Rows) -> Array:
    """Whether each row has no NaN. One that holds infinity is kept too, so that it is refused."""
    ops = rows.ops
    xp = ops.xp

    def of_dense(block: Array) -> Array:
        block = ops.cast(block, rows.dtype)
        has_hole = xp.any(xp.isnan(block), axis=-1, keepdims=True)
        return ~has_hole | xp.any(xp.isinf(block), axis=-1, keepdims=True)

    def count_stored(flags: Array) -> Array:
        ones = xp.ones((rows.shape[-1], 1), dtype=rows.dtype, device=ops.device)
        return rows.x.with_data(ops.cast(flags, rows.dtype)).matmul(ones)

    if isinstance(rows.x, Csr):
        stored = ops.cast(rows.x.data, rows.dtype)
        return (count_stored(xp.isnan(stored)) == 0) | (count_stored(xp.isinf(stored)) > 0)
    return ops.map_blocks(of_dense, [rows.x], ops.block_rows(row_bytes(rows.x, rows.dtype)))
