"""Moments built batch by batch, with small batches joined so that the d×d work is seldom paid."""

import dataclasses
import math

from anypca._backend.sparse import Csr
from anypca._fitting.batches import Batch
from anypca._fitting.moments import Moments, moments_of
from anypca._view.pooled import joined_rows

GROUP_BYTES = 96 * 2**20
_MOST_GROUP_BYTES = 2**30


class Gatherer:
    def __init__(
        self, tol: float | None = None, total: Moments | None = None, share: float = 1
    ) -> None:
        self.group_bytes = int(share * GROUP_BYTES)
        self.tol, self.total = tol, total or Moments()
        self.waiting: list[Batch] = []
        self.count = self.total.n_samples
        self._rows = 0

    def add(self, batch: Batch) -> None:
        """Take in a batch that has been checked."""
        if not batch.count:
            return
        ops, d = batch.ops, batch.width
        row_bytes = ops.itemsize(batch.dtype) * d
        # Very wide rows wait longer, while they are still smaller than their moments.
        most = max(self.group_bytes, min(row_bytes * d, _MOST_GROUP_BYTES)) // row_bytes
        is_small = not isinstance(batch.x, Csr) and 2 * batch.x.shape[0] <= most
        if self.waiting and not (is_small and _kind(batch) == _kind(self.waiting[0])):
            self.moments()
        if is_small:
            self.waiting.append(_copied(batch))  # A loader may write its next batch over this one.
            self._rows += batch.x.shape[0]
        else:
            self._reduce(batch)
        self.count += batch.count
        if self._rows >= most or len(self.waiting) >= (32 if ops.compiles else 4096):
            self.moments()

    def moments(self) -> Moments:
        if self.waiting:
            self._reduce(self._joined())
            self.waiting, self._rows = [], 0
        return self.total

    def _joined(self) -> Batch:
        """The waiting batches as one."""
        batches, first = self.waiting, self.waiting[0]
        concat = first.ops.xp.concat
        with first.ops.session():
            return dataclasses.replace(
                first,
                x=joined_rows([batch.x for batch in batches]),
                weights=None if first.weights is None else concat([b.weights for b in batches]),
                count=math.fsum(batch.count for batch in batches),
                used=sum(batch.used for batch in batches),
            )

    def _reduce(self, batch: Batch) -> None:
        part = moments_of(batch, self.tol)
        if not part.error and batch.used >= 16 * batch.width:
            self.tol = 0  # The quick product fell short, and is likely to again.
        self.total += part


def _kind(batch: Batch) -> tuple[object, ...]:
    return batch.ops, getattr(batch.x, "device", None), batch.x.dtype, batch.weights is None


def _copied(batch: Batch) -> Batch:
    ops = batch.ops
    with ops.session():
        weights = None if batch.weights is None else ops.copy(batch.weights)
        return dataclasses.replace(batch, x=ops.copy(batch.x), weights=weights)
