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
from anypca._backend.sparse import is_sparse, readable
from anypca._data.rows import ROWS, Rows, share_of

T = TypeVar("T")

_FAN_IN = 4  # Results are combined as a tree, so that few are held at a time.


@dataclasses.dataclass(frozen=True)
class DaskSource:
    x: Any
    weights: Array | None
    dtype: DType

    has_columns = True
    read_cost = _tuning.READ_COST

    @property
    def ops(self) -> Backend:
        return backend_of(readable(self.x._meta))

    @functools.cached_property
    def filled(self) -> float | None:
        """That of the largest chunk, which is computed to find out."""
        if not is_sparse(self.x._meta):
            return None
        largest = tuple(sizes.index(max(sizes)) for sizes in self.x.chunks)
        chunk = self.x.to_delayed()[largest]
        return dask.delayed(readable)(chunk).filled.compute()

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
                shared, chunk, self.dtype, *share_of(self.weights, slice(start, stop), cut)
            )
            for chunk, (start, stop) in zip(x.to_delayed().flat, edges, strict=True)
            if stop > start
        ]
        return _as_tree(tasks, combine).compute()


def _of_chunk(
    function: Callable[[Rows, slice], T], x: Array, dtype: DType, weights: Array, columns: slice
) -> T:
    x = readable(x)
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
