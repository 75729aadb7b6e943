"""Conjugate gradients (Hestenes and Stiefel, 1952), on many systems that share each product."""

from collections.abc import Callable
from typing import NamedTuple

from anypca._backend import Array, backend_of
from anypca._linalg.basics import length, nonzero

_MOST_STEPS = 10_000  # Enough for a condition number of a million, however the values lie.


class _State(NamedTuple):
    solution: Array
    residual: Array
    direction: Array
    is_active: Array
    steps: Array


def conjugate_gradients(
    product: Callable[[Array], Array], rows: Array, tolerance: float, flat: Array
) -> Array:
    """The rows whose `product` is `rows`, where each row has its own positive definite matrix.

    A row stops when its residual has fallen by `tolerance`, so a row of zeros takes no product.
    It also stops at a direction whose curvature is at most `flat`, which keeps it finite.
    """
    ops = backend_of(rows)
    xp = ops.xp

    def dots(a: Array, b: Array) -> Array:
        return xp.sum(a * b, axis=-1, keepdims=True)

    def advance(state: _State) -> _State:
        solution, residual, direction, is_active, steps = state
        image = product(direction)
        curvature, squares = dots(direction, image), dots(residual, residual)
        is_active = is_active & (curvature > flat * dots(direction, direction))
        distance = xp.where(is_active, squares / nonzero(curvature), 0.0)
        solution = solution + distance * direction
        residual = residual - distance * image
        new_squares = dots(residual, residual)
        is_active = is_active & (new_squares > tolerance**2)
        direction = xp.where(is_active, residual + new_squares / nonzero(squares) * direction, 0.0)
        return _State(solution, residual, direction, is_active, steps + 1)

    def is_done(state: _State) -> Array:
        return ~xp.any(state.is_active) | (state.steps >= _MOST_STEPS)

    lengths = length(rows)
    units = rows / nonzero(lengths)
    no_steps = xp.zeros((), dtype=rows.dtype, device=ops.device)
    start = _State(xp.zeros_like(rows), units, units, lengths > 0, no_steps)
    return lengths * ops.loop(advance, start, is_done).solution
