"""Tall dense data whose survey and XᵀX share one pass, centred on the mean of a sample."""

from anypca._backend import Array
from anypca._view.base import Centring, Columns
from anypca._view.dense import DenseSamples, DenseView, scatter_rows
from anypca._view.survey import columns_from, row_bytes, subtract

_SAMPLE_ROWS = 1024


class FusedSamples:
    """For unweighted rows that are centred but not scaled, when `covariance` will solve them."""

    def __init__(self, samples: DenseSamples) -> None:
        self.samples = samples
        self.scatter: Array | None = None

    def survey(self, exact: bool) -> Columns:
        ops, x, dtype, n = self.samples.ops, self.samples.x, self.samples.dtype, self.samples.count
        # Measured from a row, the sample's mean is exact for a constant column.
        first = ops.cast(x[:1, :], dtype)
        sample = subtract(x[:: max(x.shape[0] // _SAMPLE_ROWS, 1), :], first)
        origin = first + ops.column_sums(sample) / sample.shape[0]

        def sums(rows: Array) -> tuple[Array, Array, Array]:
            block = subtract(rows, origin)
            return ops.column_sums(block), ops.column_dots(block, block), ops.gram(block)

        rows = ops.block_rows(row_bytes(x, dtype), scatter_rows(x.shape[1]))
        total, squares, scatter = ops.reduce_blocks(sums, [x], rows)
        offset = total / n
        columns, sound = columns_from(origin, offset, squares / n, None, n, exact)
        # If the sample misled, correcting for it would add more rounding than the judge allows for.
        misses = ops.xp.where(offset == 0, 0.0, offset / columns.spread)
        if not ops.holds(sound & (ops.xp.sum(misses**2) <= 8)):
            return self.samples.survey(exact)
        self.scatter = scatter - total.mT * offset
        return columns._replace(moderate=True)

    def centred(self, centring: Centring) -> DenseView:
        view = self.samples.centred(centring)
        return view if self.scatter is None else view._replace(known=view.gain * self.scatter)
