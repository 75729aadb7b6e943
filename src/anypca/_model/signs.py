"""The rule that gives each component one sign, whatever found it."""

from anypca._backend import Array, backend_of
from anypca._contract import default_tol
from anypca._data.rows import row_bytes

_FEWEST_ROWS = 64  # Vectors may lie in columns, and a block of fewer would be read in slivers.


def leading_signs(vectors: Array) -> Array:
    """The sign of each row's largest entry. Among entries that tie within rounding, the first."""
    ops = backend_of(vectors)
    rows = ops.block_rows(row_bytes(vectors, vectors.dtype), _FEWEST_ROWS)
    return ops.map_blocks(_leading_signs, [ops.stop_gradient(vectors)], rows)


def _leading_signs(vectors: Array) -> Array:
    ops = backend_of(vectors)
    xp, sizes = ops.xp, abs(vectors)
    level = xp.max(sizes, axis=-1, keepdims=True) * (1 - default_tol(ops.epsilon(vectors.dtype)))
    return 1 - 2 * ops.cast(ops.first_where(sizes >= level, vectors) < 0, vectors.dtype)
