"""Small helpers that stay finite, with finite gradients, at zero and at extreme scales."""

from anypca._backend import Array, backend_of


def nonzero(a: Array) -> Array:
    """`a` with ones for its zeros: a safe divisor."""
    return backend_of(a).nonzero(a)


def root(a: Array) -> Array:
    """The square root, and 0 where rounding has made `a` negative."""
    return backend_of(a).root(a)


def length(a: Array) -> Array:
    """The Euclidean norm along the last axis, which is kept. Squares cannot overflow."""
    ops = backend_of(a)
    unit = nonzero(ops.stop_gradient(ops.xp.max(abs(a), axis=-1, keepdims=True)))
    return unit * root(ops.xp.sum((a / unit) ** 2, axis=-1, keepdims=True))


def hypot(*terms: Array) -> Array:
    """The root of the sum of squares, element by element."""
    xp = backend_of(terms[0]).xp
    return length(xp.stack(xp.broadcast_arrays(*terms), axis=-1))[..., 0]


def two_floats(large: Array, small: Array) -> tuple[Array, Array]:
    """`large + small` rounded, and what the rounding lost."""
    rounded = large + small
    return rounded, small - (rounded - large)


def split_at_float32(a: Array) -> tuple[Array, Array]:
    """The part of `a` that float32 can hold, and the rest, both in the dtype of `a`."""
    rounded = backend_of(a).rounded_to_float32(a)
    return rounded, a - rounded


def diagonal(matrix: Array) -> Array:
    return backend_of(matrix).xp.linalg.diagonal(matrix)


def squared_norms(rows: Array) -> Array:
    return backend_of(rows).xp.sum(rows * rows, axis=-1)


def unit_rows(rows: Array) -> Array:
    return rows / nonzero(root(squared_norms(rows)))[..., None]


def padded(a: Array, width: int) -> Array:
    """`a` with zeros added to its last axis."""
    if a.shape[-1] == width:
        return a
    ops = backend_of(a)
    zeros = ops.xp.zeros((*a.shape[:-1], width - a.shape[-1]), dtype=a.dtype, device=ops.device)
    return ops.xp.concat([a, zeros], axis=-1)
