"""A Dask array: each chunk is reduced where it lies by the code for dense data."""

import dataclasses
import itertools
import operator
from collections.abc import Callable, Sequence
from typing import Any, Self

import dask

from anypca._backend import Array, Backend, DType, backend_of, map_arrays
from anypca._view.base import Centring, Columns, merge_factors
from anypca._view.dense import DenseSamples

_FAN_IN = 4


def reduce_tasks(tasks: Sequence[Any], combine: Callable[[Any, Any], Any]) -> Any:
    """One task that combines many as a tree, so that few results are held at a time."""
    while len(tasks) > 1:
        groups = (tasks[i : i + _FAN_IN] for i in range(0, len(tasks), _FAN_IN))
        tasks = [dask.delayed(_combine_all)(combine, *group) for group in groups]
    return tasks[0]


def _combine_all(combine: Callable[[Any, Any], Any], first: Any, *others: Any) -> Any:
    for other in others:
        first = first if other is None else other if first is None else combine(first, other)
    return first


@dataclasses.dataclass(frozen=True)
class DaskSamples:
    x: Any
    weights: Array | None
    dtype: DType

    @property
    def ops(self) -> Backend:
        return backend_of(self.x._meta)

    def whole_along(self, axis: int) -> Self:
        """With one chunk along this axis, and chunks of a usual size."""
        if self.x.numblocks[axis] == 1:
            return self
        return dataclasses.replace(self, x=self.x.rechunk({axis: -1, 1 - axis: "auto"}))

    def chunks(self) -> list[list[tuple[Any, slice]]]:
        """For each band of columns, its chunks as delayed samples, each with the band's slice."""
        grid = self.x.to_delayed()
        rows, columns = (_slices(sizes) for sizes in self.x.chunks)
        weights = [None if self.weights is None else self.weights[part, :] for part in rows]
        return [
            [
                (dask.delayed(_samples)(grid[i, j], weights[i], self.dtype), band)
                for i, part in enumerate(rows)
                if part.stop > part.start
            ]
            for j, band in enumerate(columns)
            if band.stop > band.start
        ]

    def survey(self, exact: bool) -> Columns:
        tasks = [
            reduce_tasks([dask.delayed(_survey)(chunk, exact) for chunk, _ in band], operator.add)
            for band in self.chunks()
        ]
        bands, ops = dask.compute(*tasks), self.ops
        names = ("mean", "remainder", "spread")
        columns = bands[0]._replace(
            **{a: ops.xp.concat([getattr(b, a) for b in bands], axis=1) for a in names}
        )
        return columns.narrowed(self.dtype)

    def centred(self, centring: Centring) -> "DaskView":
        return DaskView(self, centring)


def _slices(sizes: Sequence[int]) -> list[slice]:
    edges = [0, *itertools.accumulate(sizes)]
    return list(itertools.starmap(slice, itertools.pairwise(edges)))


def _samples(x: Array, weights: Array | None, dtype: DType) -> DenseSamples:
    count = x.shape[0] if weights is None else weights.sum(dtype=float)
    return DenseSamples(x=x, weights=weights, count=float(count), dtype=dtype)


def _survey(samples: DenseSamples, exact: bool) -> Columns | None:
    with samples.ops.session():
        return samples.survey(exact).widened() if samples.count else None


@dataclasses.dataclass(frozen=True)
class DaskView:
    samples: DaskSamples
    centring: Centring
    changes: tuple[str, ...] = ()  # The methods that turn each chunk's view into this one's.

    density = 1.0

    @property
    def ops(self) -> Backend:
        return self.samples.ops

    @property
    def dtype(self) -> DType:
        return self.ops.wide if "widened" in self.changes else self.samples.dtype

    @property
    def shape(self) -> tuple[int, ...]:
        return self.samples.x.shape[:: -1 if "transposed" in self.changes else 1]

    def transposed(self) -> Self:
        return dataclasses.replace(self, changes=(*self.changes, "transposed"))

    def widened(self) -> Self:
        return dataclasses.replace(self, changes=(*self.changes, "widened"))

    def scatter(self) -> tuple[Array, Array]:
        return self._reduce("scatter", lambda a, b: (a[0] + b[0], a[1] + b[1]))

    def rotated_scatter(self, basis: Array) -> Array:
        return self._reduce("rotated_scatter", operator.add, basis)

    def product(self, vectors: Array) -> Array:
        return self._reduce("product", operator.add, vectors)

    def project(self, vectors: Array) -> Array:
        return self.ops.xp.concat(dask.compute(*self._tasks("project", vectors)))

    def factor(self) -> Array:
        return self._reduce("factor", merge_factors)

    def _reduce(self, method: str, combine: Callable[[Any, Any], Any], *args: Array) -> Any:
        return reduce_tasks(self._tasks(method, *args), combine).compute()

    def _tasks(self, method: str, *args: Array) -> list[Any]:
        """A task for each block of this view's rows. Shared inputs are sent once to each worker."""
        samples = self.samples.whole_along(0 if "transposed" in self.changes else 1)
        shared = dask.delayed((self.centring, self.changes, args), traverse=False)
        chunks = itertools.chain.from_iterable(samples.chunks())
        return [dask.delayed(_call)(method, chunk, band, shared) for chunk, band in chunks]


def _call(method: str, samples: DenseSamples, band: slice, shared: Any) -> Any:
    centring, changes, args = shared
    centring = map_arrays(lambda a: a[:, band], centring)._replace(size=centring.size)
    view = samples.centred(centring)._replace(squares=None)
    for change in changes:
        view = getattr(view, change)()
    return getattr(view, method)(*args)
