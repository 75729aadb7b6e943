"""A Dask array as a source: each chunk is reduced where it lies."""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import dask
import numpy as np

from anypca import _tuning
from anypca._backend import Array, Backend, DType, backend_of
from anypca._data.rows import ROWS, Rows

T = TypeVar("T")

_FAN_IN = 4  # Results are combined as a tree, so that few are held at a time.


@dataclasses.dataclass(frozen=True)
class DaskSource:
    x: Any
    weights: Array | None
    dtype: DType

    filled = None
    has_columns = True
    read_cost = _tuning.READ_COST

    @property
    def ops(self) -> Backend:
        return backend_of(self.x._meta)

    @property
    def shape(self) -> tuple[int, ...]:
        return self.x.shape

    def reduce(
        self, function: Callable[[Rows, slice], T], combine: Callable[[T, T], T], cut: int = ROWS
    ) -> T:
        x, whole = self.x, 1 - cut
        if x.numblocks[whole] > 1:
            x = x.rechunk({whole: -1, cut: "auto"})
        # As a task of its own, the function is sent to each worker once.
        shared = dask.delayed(function, traverse=False)
        edges = itertools.pairwise([0, *itertools.accumulate(x.chunks[cut])])
        tasks = [
            dask.delayed(_of_chunk)(
                shared, chunk, self.dtype, *self._share(slice(start, stop), cut)
            )
            for chunk, (start, stop) in zip(x.to_delayed().flat, edges, strict=True)
            if stop > start
        ]
        return _as_tree(tasks, combine).compute()

    def first_bad_row(self) -> int:
        """The first row of nonzero weight that holds NaN or infinity."""
        is_bad = ~np.isfinite(self.x).all(axis=1)
        if self.weights is not None:
            is_bad &= self.weights[:, 0] > 0
        return int(is_bad.argmax().compute())

    def _share(self, span: slice, cut: int) -> tuple[Array | None, slice]:
        """A chunk's weights and columns."""
        if cut != ROWS:
            return self.weights, span
        return None if self.weights is None else self.weights[span, :], slice(None)


def _of_chunk(
    function: Callable[[Rows, slice], T], x: Array, dtype: DType, weights: Array, columns: slice
) -> T:
    with backend_of(x).session():
        return function(Rows.of(x, weights, dtype), columns)


def _as_tree(tasks: Sequence[Any], combine: Callable[[Any, Any], Any]) -> Any:
    while len(tasks) > 1:
        groups = (tasks[i : i + _FAN_IN] for i in range(0, len(tasks), _FAN_IN))
        tasks = [dask.delayed(_combined)(combine, *group) for group in groups]
    return tasks[0]


def _combined(combine: Callable[[T, T], T], *results: T) -> T:
    with np.errstate(all="ignore"):
        return functools.reduce(combine, results)
