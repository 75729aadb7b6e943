"""Moments built batch by batch, with small batches joined so that the d×d work is seldom paid."""

import dataclasses
import functools
import math

from anypca._backend import is_array, map_arrays
from anypca._data.pooled import joined_rows
from anypca._data.rows import row_bytes
from anypca._fitting.batches import Batch
from anypca._fitting.moments import Moments, moments_of
from anypca._input.features import Features

GROUP_BYTES = 96 * 2**20
_MOST_GROUP_BYTES = 2**30
_MOST_WAITING = 4096
_MOST_WAITING_IF_COMPILED = 32
_TELLING_ROWS = 16  # For each feature. If the quick product falls short with these, it will again.


class RunningMoments:
    """`share` is the part of the usual memory that waiting batches may take."""

    def __init__(
        self, tol: float | None = None, total: Moments | None = None, share: float = 1
    ) -> None:
        self.group_bytes = int(share * GROUP_BYTES)
        self.tol = tol
        self._total = Moments() if total is None else total
        self._waiting: list[Batch] = []
        self._waiting_rows = 0

    @property
    def rows(self) -> float:
        """How many rows of nonzero weight have been added."""
        return self._total.rows + sum(batch.used for batch in self._waiting)

    def add(self, batch: Batch) -> None:
        """Take in a batch that has been checked."""
        if not batch.used:
            return
        ops, rows = batch.ops, batch.rows
        size = row_bytes(rows.x, rows.dtype)
        # Very wide rows wait longer, while they are still smaller than their moments.
        most = max(self.group_bytes, min(size * batch.width, _MOST_GROUP_BYTES)) // size
        is_small = rows.filled is None and 2 * rows.shape[-2] <= most
        if self._waiting and not (is_small and _kind(batch) == _kind(self._waiting[0])):
            self.moments()
        if not is_small:
            return self._reduce(batch)
        with ops.session():  # A loader may write its next batch over this one.
            self._waiting.append(dataclasses.replace(batch, rows=map_arrays(ops.copy, rows)))
        self._waiting_rows += rows.shape[-2]
        most_waiting = _MOST_WAITING_IF_COMPILED if ops.profile.fixed_shapes else _MOST_WAITING
        if self._waiting_rows >= most or len(self._waiting) >= most_waiting:
            self.moments()

    def moments(self) -> Moments:
        if self._waiting:
            self._reduce(_joined(self._waiting))
            self._waiting, self._waiting_rows = [], 0
        return self._total

    def _reduce(self, batch: Batch) -> None:
        part = moments_of(batch, self.tol)
        if not part.error and batch.used >= _TELLING_ROWS * batch.width:
            self.tol = 0
        self._total += part


def _kind(batch: Batch) -> tuple[object, ...]:
    x = batch.rows.x
    return batch.ops, x.device, x.dtype, batch.rows.dtype, batch.rows.weights is None


def _joined(batches: list[Batch]) -> Batch:
    first, parts = batches[0], [batch.rows for batch in batches]
    counts = [part.count for part in parts]
    weights = None
    with first.ops.session():
        if first.rows.weights is not None:
            weights = first.ops.xp.concat([part.weights for part in parts], axis=-2)
        count = sum(counts) if is_array(counts[0]) else math.fsum(counts)
        x = joined_rows([part.x for part in parts])
    rows = first.rows._replace(x=x, weights=weights, count=count)
    features = functools.reduce(Features.joined, (batch.features for batch in batches))
    return Batch(rows, sum(batch.used for batch in batches), features)
