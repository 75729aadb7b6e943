"""An array of many axes read as rows, where reshaping it could copy it all."""

import math
from typing import Any

from anypca._backend import Array, Backend, backend_of


def as_rows(x: Array) -> Array:
    """`x` with all axes but the last pooled into one."""
    ops = backend_of(x)
    n, d = math.prod(x.shape[:-1]), x.shape[-1]
    is_large = 4 * n * d > 2 * ops.most_block_bytes and n > 2 * d
    # Under tracing and differentiation only real arrays will do.
    if is_large and ops.can_assemble(x):
        return Pooled(x)
    return ops.xp.reshape(x, (n, d))


class Pooled:
    """Stands in for a matrix that is only ever cut into row blocks."""

    ndim = 2

    def __init__(self, x: Array) -> None:
        self.x = x
        self.dtype = x.dtype
        self.shape = (math.prod(x.shape[:-1]), x.shape[-1])

    @property
    def ops(self) -> Backend:
        return backend_of(self.x)

    @property
    def mT(self) -> Array:
        return self[..., 0 : self.shape[0], :].mT

    def __getitem__(self, index: tuple[Any, slice, slice]) -> Array:
        pieces = self._pieces(self.x, index[1].start, index[1].stop)
        return pieces[0] if len(pieces) == 1 else self.ops.xp.concat(pieces)

    def _pieces(self, x: Array, start: int, stop: int) -> list[Array]:
        inner = math.prod(x.shape[1:-1])
        first, last = math.ceil(start / inner), stop // inner  # The items wholly in the range.
        if first > last:
            return self._pieces(x[last], start % inner, stop % inner)
        head = self._pieces(x[first - 1], start % inner, inner) if start % inner else []
        tail = self._pieces(x[last], 0, stop % inner) if stop % inner else []
        return [
            *head,
            self.ops.xp.reshape(x[first:last], ((last - first) * inner, x.shape[-1])),
            *tail,
        ]
