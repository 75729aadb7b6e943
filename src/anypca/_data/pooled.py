"""Rows that are not one matrix in memory, read as one without a copy of them all."""

import bisect
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

from anypca._backend import Array, Backend, backend_of

_MOST_PARTS = 100  # More are quicker to join at once.
_FEW_ROWS = 256


def as_rows(x: Array) -> Array:
    """`x` with all axes but the last pooled into one."""
    shape = (math.prod(x.shape[:-1]), x.shape[-1])
    if not _is_read_in_blocks(x, shape):
        return backend_of(x).xp.reshape(x, shape)
    return Pooled(x, shape, lambda start, stop: _pieces(x, start, stop))


def joined_rows(parts: Sequence[Array]) -> Array:
    """The rows of several matrices, one after another."""
    edges = [0, *itertools.accumulate(part.shape[-2] for part in parts)]
    shape = (edges[-1], parts[0].shape[-1])
    if parts[0].ndim > 2 or not _is_read_in_blocks(parts[0], shape) or len(parts) > _MOST_PARTS:
        return backend_of(parts[0]).xp.concat(parts, axis=-2)

    def pieces(start: int, stop: int) -> list[Array]:
        touched = range(bisect.bisect(edges, start) - 1, bisect.bisect_left(edges, stop))
        return [parts[i][max(start - edges[i], 0) : stop - edges[i]] for i in touched]

    return Pooled(parts[0], shape, pieces)


def _is_read_in_blocks(like: Array, shape: tuple[int, int]) -> bool:
    ops, (n, d) = backend_of(like), shape
    # Under tracing and differentiation only real arrays will do.
    return (
        4 * n * d > ops.profile.most_block_bytes
        and n > max(2 * d, _FEW_ROWS)
        and ops.can_assemble(like)
    )


class Pooled:
    """Stands in for a matrix that is only ever cut into row blocks."""

    ndim = 2

    def __init__(
        self, like: Array, shape: tuple[int, int], pieces: Callable[[int, int], list[Array]]
    ) -> None:
        self._like, self.dtype, self.shape, self._pieces = like, like.dtype, shape, pieces

    @property
    def ops(self) -> Backend:
        return backend_of(self._like)

    @property
    def mT(self) -> Array:
        return self[..., 0 : self.shape[0], :].mT

    def __getitem__(self, index: tuple[Any, slice, slice]) -> Array:
        rows = index[1]
        if rows.step:
            starts = range(rows.start, rows.stop, rows.step)
            pieces = [piece for start in starts for piece in self._pieces(start, start + 1)]
        else:
            pieces = self._pieces(rows.start, rows.stop)
        return pieces[0] if len(pieces) == 1 else self.ops.xp.concat(pieces)


def _pieces(x: Array, start: int, stop: int) -> list[Array]:
    inner = math.prod(x.shape[1:-1])
    first = math.ceil(start / inner)  # The items from this to `last` are wholly in the range.
    last = stop // inner
    if first > last:
        return _pieces(x[last], start % inner, stop % inner)
    head = _pieces(x[first - 1], start % inner, inner) if start % inner else []
    tail = _pieces(x[last], 0, stop % inner) if stop % inner else []
    middle = backend_of(x).xp.reshape(x[first:last], ((last - first) * inner, x.shape[-1]))
    return [*head, middle, *tail]
