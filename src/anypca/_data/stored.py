"""An array on disk as a source: anything with a shape, a dtype and slices of rows."""

import dataclasses
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Self, TypeAlias, TypeVar

import numpy as np

from anypca import _tuning
from anypca._backend import Array, DType, is_array
from anypca._backend.numpy import NUMPY
from anypca._backend.sparse import as_csr, concat_sparse, is_sparse, readable
from anypca._data.progress import with_progress
from anypca._data.rows import COLUMNS, ROWS, Rows, fold_in_pairs, share_of

T = TypeVar("T")
Box: TypeAlias = tuple[slice, ...]

_SPARSE_ENTRY_BYTES = 32  # With its index, and the copies that a pass makes.
_SAMPLE_ROWS = 256


def is_stored(x: Any) -> bool:
    """Whether `x` is read by slicing it. A vector is small enough to be converted whole."""
    has_slices = hasattr(type(x), "__getitem__") and hasattr(x, "dtype")
    return has_slices and not is_array(x) and not is_sparse(x) and len(getattr(x, "shape", ())) > 1


@dataclasses.dataclass(frozen=True)
class Stored:
    """A user's array on disk, seen as a matrix of samples by features.

    Attributes:
        axes: The array's axes of samples, and those of features.
        chunks: The shape of what has to be read whole.
        grain: The one axis along which the array can be sliced, or None if any will do.
        filled: The share of the entries that are stored, or None for a dense array.
    """

    array: Any
    dtype: np.dtype
    axes: tuple[tuple[int, ...], tuple[int, ...]]
    chunks: tuple[int, ...]
    grain: int | None = None
    filled: float | None = None

    ops = NUMPY

    @classmethod
    def of(cls, x: Any, chunks: Sequence[int] | None = None) -> Self:
        """`chunks` is for an array that does not know its own."""
        *samples, last = range(len(x.shape))
        axes, (n, *others) = (tuple(samples), (last,)), x.shape
        if getattr(x, "format", None) in ("csr", "csc") and hasattr(x, "group"):  # AnnData's.
            filled = (x.group["data"].shape[0] + n) / max(math.prod(x.shape), 1)
            if x.format == "csc":
                return cls(x, x.dtype, axes, (n, 1), COLUMNS, filled)
            return cls(x, x.dtype, axes, (1, *others), ROWS, filled)

        empty = _in_memory(x[0:0])  # An array that is decoded may differ from its stated dtype.
        if is_sparse(empty):
            filled = as_csr(x[0 : min(n, _SAMPLE_ROWS)]).filled
            return cls(x, empty.dtype, axes, (1, *others), ROWS, filled)
        if not hasattr(x, "chunks"):
            return cls(x, empty.dtype, axes, (1, *others), ROWS)
        return cls(x, empty.dtype, axes, tuple(chunks or x.chunks or [1] * len(x.shape)))

    @property
    def shape(self) -> tuple[int, ...]:
        """That of the samples, and then the number of features."""
        return (*self._sizes(self.axes[ROWS]), self.length(COLUMNS))

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def is_small(self) -> bool:
        return math.prod(self.shape) <= self._part_entries

    def length(self, cut: int) -> int:
        """The number of rows, or of columns."""
        return math.prod(self._sizes(self.axes[cut]))

    def with_features(self, axes: Sequence[int]) -> Self:
        ndim = len(self.chunks)
        features = tuple(axis % ndim for axis in axes)
        samples = tuple(axis for axis in range(ndim) if axis not in features)
        return dataclasses.replace(self, axes=(samples, features))

    def load(self) -> Any:
        """All of the array, in its own layout."""
        return self._along(self.grain or 0, slice(0, self.array.shape[self.grain or 0]))

    def map_parts(self, function: Callable[[Any, slice], T], cut: int = ROWS) -> Iterator[T]:
        """`function(matrix, span)` for each span of whole rows or columns, one at a time."""
        start, axes = 0, self.axes[cut]
        spans = map(_spans, [0] * len(axes), self._sizes(axes), self._steps(cut))
        for chosen in with_progress(list(itertools.product(*spans)), None, "block"):
            box = [slice(0, size) for size in self.array.shape]
            for axis, span in zip(axes, chosen, strict=True):
                box[axis] = span
            stop = start + math.prod(map(_length, chosen))
            yield function(self._matrix(tuple(box)), slice(start, stop))
            start = stop

    def rereads(self, cut: int) -> int:
        """How many times a pass reads each chunk."""
        steps = zip(self.axes[cut], self._steps(cut), strict=True)
        return math.prod(
            math.ceil(min(self.chunks[axis], self.array.shape[axis]) / step) for axis, step in steps
        )

    @property
    def _part_entries(self) -> int:
        if self.filled is None:
            return _tuning.PART_BYTES // self.dtype.itemsize
        return int(_tuning.PART_BYTES / _SPARSE_ENTRY_BYTES / max(self.filled, math.ulp(1)))

    def _sizes(self, axes: Sequence[int]) -> list[int]:
        return [int(self.array.shape[axis]) for axis in axes]

    def _steps(self, cut: int) -> list[int]:
        """The extent of a part along each axis that is cut: whole chunks, if they fit."""
        axes = self.axes[cut]
        most = self._part_entries // self.length(1 - cut)
        if self.filled is not None and self.grain not in axes:
            most = max(most, math.ceil(self.length(cut) / _tuning.MOST_SPARSE_REREADS))
        steps, sizes = [], self._sizes(axes)
        for i, axis in enumerate(axes):
            step = max(most // math.prod(sizes[i + 1 :]), 1)
            if self.chunks[axis] <= step < sizes[i]:
                step -= step % self.chunks[axis]
            steps.append(step)
        return steps

    def _matrix(self, box: Box) -> Any:
        values, (samples, features) = self._read(box), self.axes
        if is_sparse(values):
            return values if samples == (0,) else values.T
        width = math.prod(_length(box[axis]) for axis in features)
        return values.transpose(samples + features).reshape(-1, width)

    def _read(self, box: Box) -> Any:
        if self.grain is None:
            return self._read_chunks(box)
        grain, along = self.grain, box[self.grain]
        entries = math.prod(self.shape) // self.array.shape[grain]  # In one step along the grain.
        if math.prod(map(_length, box)) == _length(along) * entries:
            return self._along(grain, along)
        # A part across the grain is gathered from all the parts along it.
        across = (*box[:grain], slice(None), *box[grain + 1 :])
        step = max(self._part_entries // entries, 1)
        spans = _spans(along.start, along.stop, step)
        pieces = [self._along(grain, span)[across].copy() for span in spans]
        if self.filled is None:
            return np.concatenate(pieces, grain)
        return concat_sparse(pieces, grain)

    def _read_chunks(self, box: Box) -> np.ndarray:
        """A few at a time, since each thread of a decompressor keeps the most that it has held."""
        shape = [_length(span) for span in box]
        reads = math.ceil(math.prod(shape) * self.dtype.itemsize / _tuning.READ_BYTES)
        if reads == 1 or math.prod(self.chunks) == 1:
            return _in_memory(self.array[box])
        values = np.empty(shape, self.dtype)
        axis = int(np.argmax(np.divide(values.shape, self.chunks)))
        span, chunk = box[axis], self.chunks[axis]
        step = chunk * math.ceil(_length(span) / chunk / reads)
        for piece in _spans(0, _length(span), step):
            wanted = slice(span.start + piece.start, span.start + piece.stop)
            read = self.array[(*box[:axis], wanted, *box[axis + 1 :])]
            values[(*[slice(None)] * axis, piece)] = _in_memory(read)
        return values

    def _along(self, axis: int, span: slice) -> Any:
        return _in_memory(self.array[span] if axis == ROWS else self.array[:, span])


@dataclasses.dataclass(frozen=True)
class StoredSource:
    x: Stored
    weights: Array | None
    dtype: DType

    ops = NUMPY
    read_cost = _tuning.READ_COST

    @property
    def shape(self) -> tuple[int, ...]:
        return self.x.length(ROWS), self.x.length(COLUMNS)

    @property
    def filled(self) -> float | None:
        return self.x.filled

    @property
    def has_columns(self) -> bool:
        """Columns can always be read, but may cost more than iterating over rows."""
        return self.x.rereads(COLUMNS) <= _tuning.MOST_REREADS * self.x.rereads(ROWS)

    def reduce(
        self, function: Callable[[Rows, slice], T], combine: Callable[[T, T], T], cut: int = ROWS
    ) -> T:
        def of_part(matrix: Any, span: slice) -> T:
            weights, columns = share_of(self.weights, span, cut)
            return function(Rows.of(readable(matrix), weights, self.dtype), columns)

        with self.ops.working_on(self.x.dtype.itemsize * math.prod(self.shape)):
            return fold_in_pairs(self.x.map_parts(of_part, cut), combine)


def _in_memory(values: Any) -> Any:
    if is_sparse(values):
        return values
    if np.ma.is_masked(values):  # As netCDF marks missing values.
        return np.where(values.mask, np.nan, values.data)
    return np.asarray(values)


def _spans(start: int, stop: int, step: int) -> list[slice]:
    return [slice(first, min(first + step, stop)) for first in range(start, stop, step)]


def _length(span: slice) -> int:
    return span.stop - span.start
